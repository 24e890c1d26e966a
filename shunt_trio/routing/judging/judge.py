"""Calls a judge for any router, within the router's limits, and records the outcome."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from shunt_trio.config.routers import Bounded, ModelId
from shunt_trio.routing.base import Bounds, HeldAnswer, Models, Outcome, Turn
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.state import JudgeCalls
from shunt_trio.routing.state.table import SessionTable
from shunt_trio.wire.request import Request

V = TypeVar("V")


@cache
def packaged_prompt(name: str) -> str:
    """Return the text of the built-in prompt `prompts/NAME.txt`."""
    return (Path(__file__).with_name("prompts") / f"{name}.txt").read_text("utf-8").strip()


class Judge:
    """Makes one router's calls to its judge model, and enforces `max_judge_calls`.

    A conversation's count of calls starts again after `forget_after` idle seconds, if that is
    given.
    """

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
        """Return the conversation's count of judge calls, and mark it as used now.

        A request without a session gets a fresh count of its own.
        """
        calls = self._calls.get(turn.conversation_key)
        if calls is None or calls.router != self._table or self._has_lapsed(calls, turn):
            calls = JudgeCalls(self._table, turn.now)
        calls.last_turn = turn.now
        return self._calls.put(turn.conversation_key, calls)

    def _has_lapsed(self, calls: JudgeCalls, turn: Turn) -> bool:
        """Return whether the conversation was idle so long that its count of calls starts again."""
        return self._forget_after is not None and turn.now - calls.last_turn > self._forget_after

    def refuses(self, turn: Turn) -> bool:
        """Return whether the conversation has used up `max_judge_calls`, and if so record that."""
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
        """Send `question()` to the judge, and return what `read_verdict` makes of its reply.

        Return None if no calls are left, the call fails or the reply is invalid. The question is
        built only if it will be sent.
        """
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

    async def hold(self, models: Models, target: ModelId) -> HeldAnswer | None:
        """Get `target`'s whole answer for the judge to read, without relaying it to the client.

        Return None if the answer broke off or exceeded one of the router's `gated_*` limits.
        """
        table = self._table
        seconds, idle = table.gated_max_duration_ms / 1000, table.gated_idle_ms / 1000
        return await models.hold(target, Bounds(seconds, table.gated_max_bytes, idle))
