"""`llm_classifier`, in its three modes.

In `capability` and `custom` mode a judge decides before the turn runs. Whatever the judge does
wrong, the default target serves and the client sees no error.

In `escalation` mode the weak model answers, and the judge reads the answer before the client does.
When it finds the work stuck often enough in a row, the session moves up for good.
"""

from abc import ABC, abstractmethod

import msgspec

from shunt_trio.config.routers import Capability, Classifying, Custom, Escalation, ModelId
from shunt_trio.config.verdict_schema import compile_schema
from shunt_trio.routing.base import Decision, HeldAnswer, Models, Outcome, Plan, Source, Turn
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.judging import judge_input
from shunt_trio.routing.judging.capability import CapabilityQuestion
from shunt_trio.routing.judging.judge import Judge, packaged_prompt
from shunt_trio.routing.judging.verdict_cache import VerdictCache
from shunt_trio.routing.judging.verdicts import follow, last_object, object_schema
from shunt_trio.routing.state import Context, Overflow, Streak
from shunt_trio.wire.message import Block, Message
from shunt_trio.wire.request import Request


class Classifier(ABC):
    """The base of the modes in which a judge picks the target before the turn runs."""

    def __init__(self, table: Classifying, context: Context, fail_open: ModelId) -> None:
        self.default = Decision(fail_open, Source.CLASSIFIER_DEFAULT)
        self._judge = Judge(table, context.own.judge_calls)
        self._verdicts = VerdictCache(
            context.own.judged_targets,
            table.classify_trigger,
            hash_fallback=table.message_hash_fallback,
        )

    @abstractmethod
    async def classify(self, turn: Turn, models: Models) -> ModelId | None:
        """Ask the judge which target should serve the turn. Return None if it gives no verdict."""

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that reuses the last verdict, or asks the judge if a new one is due."""
        retained = self._verdicts.get(turn)

        async def settle(models: Models) -> Decision:
            if retained and not self._verdicts.is_due(turn):
                has_failed = retained.source is Source.CLASSIFIER_FAIL_OPEN
                turn.facts.append(Judged(Outcome.RETAINED, has_failed_before=has_failed))
                self._verdicts.keep(turn, retained)
                return Decision(retained.target, Source.CLASSIFIER_RETAINED)
            target = await self.classify(turn, models)
            if target:
                decision = Decision(target, Source.JUDGE)
            else:
                decision = Decision(self.default.target, Source.CLASSIFIER_FAIL_OPEN)
            self._verdicts.keep(turn, decision)
            return decision

        return Plan((retained or self.default).target, self._judge.reaches, settle)


class CapabilityClassifier(Classifier):
    """Picks the weak or the strong target, by the judge's estimate of the weak one's chances."""

    def __init__(self, table: Capability, context: Context) -> None:
        super().__init__(table, context, table.strong_target)
        self._tiers = table.tiers
        self._question = CapabilityQuestion(
            table.base_threshold,
            table.threshold_step,
            table.recent_turn_window,
            table.prompt,
            table.max_output_tokens,
        )

    async def classify(self, turn: Turn, models: Models) -> ModelId | None:
        """Return the target of the tier that the judge picks, or None if it gives no verdict."""
        tier = await self._question.ask(self._judge, turn, models)
        return tier and tier.of(self._tiers)


class CustomClassifier(Classifier):
    """Picks a group of targets by asking the judge with the user's own prompt and schema."""

    def __init__(self, table: Custom, context: Context) -> None:
        super().__init__(table, context, table.groups[table.default_target][0])
        self._table = table
        self._schema = msgspec.json.decode(table.response_schema)
        self._is_valid = compile_schema(table.response_schema)

    async def classify(self, turn: Turn, models: Models) -> ModelId | None:
        """Return the first target of the group that the judge names, or None if it names none."""
        table = self._table

        def question() -> Request:
            messages = judge_input.task_messages(turn.history, table.recent_turn_window)
            return judge_input.question(
                table.prompt, messages, table.max_output_tokens, self._schema
            )

        return await self._judge.ask(turn, models, question, self._read)

    def _read(self, reply: str) -> ModelId | None:
        """Return the first model of the group that a judge's reply selects, or None if invalid."""
        verdict = last_object(reply)
        name = follow(self._table.policy.selector, verdict)
        group = self._table.groups.get(name) if isinstance(name, str) else None
        return group[0] if group and self._is_valid(verdict) else None


IDLE_SECONDS = 3600
SYSTEM_CHARS, TASK_CHARS, INPUT_CHARS = 1000, 4000, 18_000

# The reason comes first, so that the judge has thought before it says yes or no.
_SCHEMA = object_schema(reason={"type": "string"}, escalate={"type": "boolean"})


class EscalationRouter:
    """Lets the weak model answer, and moves to the strong one when a judge finds the work stuck.

    After `confirmations` such verdicts in a row the session is *latched*, and stays on the strong
    model.
    """

    def __init__(self, table: Escalation, context: Context) -> None:
        self.default = Decision(table.weak_target, Source.CLASSIFIER_DEFAULT)
        self._table = table
        self._judge = Judge(table, context.own.judge_calls)
        self._streaks = context.own.streaks
        self._state = context.state

    def plan(self, turn: Turn) -> Plan:
        """Return a plan that gets the weak model's answer and has it judged, unless it is
        latched.
        """
        streak = self._streaks.get(turn.session_key)
        if streak is None or turn.now - streak.last_turn > IDLE_SECONDS:
            streak = Streak(turn.now)

        async def settle(models: Models) -> Decision:
            streak.last_turn = turn.now
            self._streaks.put(turn.session_key, streak)
            return await self._settle(turn, streak, models)

        target = self._table.strong_target if self._is_latched(streak) else self._table.weak_target
        return Plan(target, self._judge.reaches, settle)

    def _is_latched(self, streak: Streak) -> bool:
        """Return whether enough verdicts in a row said to escalate that the strong tier is kept."""
        return streak.length >= self._table.escalation.confirmations

    async def _settle(self, turn: Turn, streak: Streak, models: Models) -> Decision:
        """Get the weak tier's answer and have it judged, then decide to send it or to escalate.

        Once the streak has latched, the strong tier is chosen without either call.
        """
        strong, weak = self._table.tiers
        if self._is_latched(streak):
            turn.facts.append(Judged(Outcome.RETAINED))
            return Decision(strong, Source.ESCALATION_LATCH)
        # If the weak tier is unusable, the strong one will stand in for it.
        if models.is_unusable(weak, self._table.tiers) or self._judge.refuses(turn):
            return Decision(weak, Source.CLASSIFIER_FAIL_OPEN)
        held = await self._hold_weak(turn, models)
        if held is None:
            return Decision(strong, Source.ESCALATION_FALLBACK)
        answer = held.message
        if answer is None:
            return Decision(weak, Source.GATED_ERROR, answer=held.response, has_failed=True)
        escalate = await self._judge.ask(turn, models, lambda: self._question(turn, answer), _read)
        if escalate is None:
            return Decision(weak, Source.CLASSIFIER_FAIL_OPEN, answer=held.response)
        if not self._is_latched(streak):  # a racing turn may have latched it meanwhile
            streak.length = streak.length + 1 if escalate else 0
        if escalate and self._is_latched(streak):
            return Decision(strong, Source.ESCALATION_LATCH)
        return Decision(weak, Source.ESCALATION_WEAK, answer=held.response)

    async def _hold_weak(self, turn: Turn, models: Models) -> HeldAnswer | None:
        """Return the weak model's answer, or None if it broke off or the prompt is too long
        for it.
        """
        weak = self._table.weak_target
        if self._state.too_small_for(turn) == weak:
            return None
        held = await self._judge.hold(models, weak)
        if held and held.is_too_long:
            self._state.overflows.put(turn.conversation_key, Overflow(weak, turn.size))
            return None
        return held

    def _question(self, turn: Turn, answer: Message) -> Request:
        """Build the judge's request from the task, the latest messages and the new `answer`."""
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

        def text() -> str:
            shown = f"The last {len(window)} of {len(others)} messages follow the task."
            return "\n".join(
                [f"The assistant has answered {answers} times. {shown}", *opening, *window]
            )

        excess = len(text()) - INPUT_CHARS
        while excess > 0 and len(window) > 1:
            excess -= len(window.pop(0)) + 1
        prompt = table.prompt or packaged_prompt("escalation")
        messages = [{"role": "user", "content": judge_input.cut(text(), INPUT_CHARS)}]
        return judge_input.question(prompt, messages, table.max_output_tokens, _SCHEMA)


def _line(label: str, blocks: list[Block], length: int) -> str:
    """Return `[label] text` for a judge's transcript, with the blocks' text cut to `length`."""
    text = judge_input.cut(" ".join(judge_input.words(blocks, labelled=False)), length)
    # On one line, so that no tool result can pose as another message.
    return " ".join(f"[{label}] {text}".splitlines())


def _read(reply: str) -> bool | None:
    """Return the `escalate` flag in a judge's reply, or None if the reply has no such boolean."""
    escalate = (last_object(reply) or {}).get("escalate")
    return escalate if isinstance(escalate, bool) else None
