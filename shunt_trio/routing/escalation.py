"""`llm_classifier` in `escalation` mode: the weak model answers, and a judge reads along.

When the judge finds the work stuck often enough in a row, the session moves up for good.
"""

from msgspec import Struct

from shunt_trio.config.routers import Escalation
from shunt_trio.routing import briefs
from shunt_trio.routing.base import Decision, Held, Models, Outcome, Plan, Source, Turn
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.judge import Judge, packaged_prompt
from shunt_trio.routing.memory import Context
from shunt_trio.routing.store import Store
from shunt_trio.routing.trails import Trail
from shunt_trio.routing.verdicts import last_object, object_schema
from shunt_trio.wire.message import Block, Message
from shunt_trio.wire.request import Request

IDLE_SECONDS = 3600
SYSTEM_CHARS, TASK_CHARS, BRIEF_CHARS = 1000, 4000, 18_000

# The reason comes first, so that the judge has thought before it says yes or no.
_SCHEMA = object_schema(reason={"type": "string"}, escalate={"type": "boolean"})


class _Streak(Struct):
    last_turn: float
    length: int = 0


class EscalationRouter:
    def __init__(self, table: Escalation, context: Context) -> None:
        self.default = Decision(table.weak_target, Source.CLASSIFIER_DEFAULT)
        self._table = table
        self._judge = Judge(table)
        self._streaks: Store[_Streak] = Store()
        self._trails = context.memory.trails

    def plan(self, turn: Turn) -> Plan:
        streak = self._streaks.get(turn.session_key)
        if streak is None or turn.now - streak.last_turn > IDLE_SECONDS:
            streak = _Streak(turn.now)

        async def settle(models: Models) -> Decision:
            streak.last_turn = turn.now
            self._streaks.put(turn.session_key, streak)
            return await self._settle(turn, streak, models)

        target = self._table.strong_target if self._is_latched(streak) else self._table.weak_target
        return Plan(target, self._judge.reaches, settle)

    def _is_latched(self, streak: _Streak) -> bool:
        return streak.length >= self._table.escalation.confirmations

    async def _settle(self, turn: Turn, streak: _Streak, models: Models) -> Decision:
        strong, weak = self._table.tiers
        if self._is_latched(streak):
            turn.facts.append(Judged(Outcome.RETAINED))
            return Decision(strong, Source.ESCALATION_LATCH)
        if self._judge.refuses(turn):
            return Decision(weak, Source.CLASSIFIER_FAIL_OPEN)
        held = await self._hold_weak(turn, models)
        if held is None:
            return Decision(strong, Source.ESCALATION_FALLBACK)
        if (answer := held.message) is None:
            return Decision(weak, Source.GATED_ERROR, answer=held.response)
        escalate = await self._judge.ask(turn, models, lambda: self._question(turn, answer), _read)
        if escalate is None:
            return Decision(weak, Source.CLASSIFIER_FAIL_OPEN, answer=held.response)
        if not self._is_latched(streak):  # a racing turn may have latched it meanwhile
            streak.length = streak.length + 1 if escalate else 0
        if escalate and self._is_latched(streak):
            return Decision(strong, Source.ESCALATION_LATCH)
        return Decision(weak, Source.ESCALATION_WEAK, answer=held.response)

    async def _hold_weak(self, turn: Turn, models: Models) -> Held | None:
        """None if the answer was cut, or if the prompt is too long for one."""
        weak, trail = self._table.weak_target, self._trails.touch(turn.conversation_key, Trail)
        if trail.too_small_for(turn) == weak:
            return None
        held = await self._judge.hold(models, weak)
        if held and held.is_overflow:
            trail.overflowed(weak, turn)
            return None
        return held

    def _question(self, turn: Turn, answer: Message) -> Request:
        table, rules = self._table, self._table.escalation
        task = turn.history.first("user")
        spoken = [m for m in (*turn.history.messages, answer) if m.role in ("user", "assistant")]
        others = [message for message in spoken if message is not task]
        answers = sum(message.role == "assistant" for message in spoken)
        opening = [
            _line("system", turn.request.system, SYSTEM_CHARS),
            _line("user (task)", task.blocks, TASK_CHARS),
        ]
        window = [
            _line(message.role, message.blocks, rules.window_message_chars)
            for message in others[-rules.recent_turn_window :]
        ]

        def brief() -> str:
            shown = f"The last {len(window)} of {len(others)} messages follow the task."
            return "\n".join(
                [f"The assistant has answered {answers} times. {shown}", *opening, *window]
            )

        excess = len(brief()) - BRIEF_CHARS
        while excess > 0 and len(window) > 1:
            excess -= len(window.pop(0)) + 1
        prompt = table.prompt or packaged_prompt("escalation")
        messages = [{"role": "user", "content": briefs.cut(brief(), BRIEF_CHARS)}]
        return briefs.question(prompt, messages, table.max_output_tokens, _SCHEMA)


def _line(label: str, blocks: list[Block], length: int) -> str:
    text = briefs.cut(" ".join(briefs.words(blocks, labelled=False)), length)
    # On one line, so that no tool result can pose as another message.
    return " ".join(f"[{label}] {text}".splitlines())


def _read(reply: str) -> bool | None:
    escalate = (last_object(reply) or {}).get("escalate")
    return escalate if isinstance(escalate, bool) else None
