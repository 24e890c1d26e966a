"""The one way in which any router calls a judge: within its bounds, with the outcome noted."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from shunt_trio.config.routers import Bounded, ModelId
from shunt_trio.routing.base import Bounds, Held, Models, Outcome, Turn
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.state import JudgeCalls
from shunt_trio.routing.state.table import SessionTable
from shunt_trio.wire.request import Request

V = TypeVar("V")


@cache
def packaged_prompt(name: str) -> str:
    return (Path(__file__).with_name("prompts") / f"{name}.txt").read_text("utf-8").strip()


class Judge:
    def __init__(
        self,
        table: Bounded,
        calls: SessionTable[JudgeCalls],
        forget_after: float | None = None,
    ) -> None:
        self._table = table
        self._calls = calls
        self._forget_after = forget_after
        # What a turn that may be judged must be admitted to.
        self.reaches: tuple[ModelId, ...] = (*table.answerers, *table.judges)

    def calls(self, turn: Turn) -> JudgeCalls:
        """The conversation's count, renewed. Without a session, each request has its own."""
        calls = self._calls.get(turn.conversation_key)
        if calls is None or calls.router != self._table or self._has_lapsed(calls, turn):
            calls = JudgeCalls(self._table, turn.now)
        calls.last_turn = turn.now
        return self._calls.put(turn.conversation_key, calls)

    def _has_lapsed(self, calls: JudgeCalls, turn: Turn) -> bool:
        return self._forget_after is not None and turn.now - calls.last_turn > self._forget_after

    def refuses(self, turn: Turn) -> bool:
        """Whether `max_judge_calls` is spent. If so, that is this turn's outcome."""
        calls = self.calls(turn)
        if calls.made < self._table.max_judge_calls:
            return False
        turn.facts.append(Judged(Outcome.BUDGET_EXHAUSTED, is_first_refusal=not calls.was_refused))
        calls.was_refused = True
        return True

    async def ask(
        self,
        turn: Turn,
        models: Models,
        question: Callable[[], Request],
        read_verdict: Callable[[str], V | None],
    ) -> V | None:
        """None for any failure. The question is built only if it is to be sent."""
        if self.refuses(turn):
            return None
        self.calls(turn).made += 1  # no `await` since the check, so racing turns cannot overspend
        table = self._table
        bounds = Bounds(table.judge_timeout_ms / 1000, table.judge_max_response_bytes)
        reply = await models.ask(table.judges[0], question(), bounds)
        if isinstance(reply, Outcome):
            turn.facts.append(Judged(reply))
            return None
        verdict = read_verdict(reply)
        turn.facts.append(Judged(Outcome.INVALID_REPLY if verdict is None else Outcome.DECIDED))
        return verdict

    async def hold(self, models: Models, target: ModelId) -> Held | None:
        """Get the answer that is to be judged."""
        table = self._table
        seconds, idle = table.gated_max_duration_ms / 1000, table.gated_idle_ms / 1000
        return await models.hold(target, Bounds(seconds, table.gated_max_bytes, idle))
