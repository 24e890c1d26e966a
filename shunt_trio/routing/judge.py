"""The one way in which any router calls a judge: within a budget, with its outcome noted."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from shunt_trio.config.routers import Bounded, ModelId
from shunt_trio.routing.base import Held, Limits, Models, Outcome, Turn
from shunt_trio.routing.facts import Judged
from shunt_trio.routing.store import Store
from shunt_trio.wire.request import Request

V = TypeVar("V")


@cache
def packaged_prompt(name: str) -> str:
    return (Path(__file__).with_name("prompts") / f"{name}.txt").read_text("utf-8").strip()


class Budget(Struct):
    fingerprint: Bounded
    last_turn: float
    spent: int = 0
    refused: bool = False


class Judge:
    def __init__(
        self,
        table: Bounded,
        budgets: Store[Budget] | None = None,
        forget_after: float | None = None,
    ) -> None:
        self._table = table
        self._budgets: Store[Budget] = Store() if budgets is None else budgets
        self._forget_after = forget_after
        # What a turn that may be judged must be admitted to.
        self.reaches: tuple[ModelId, ...] = (*table.answerers, *table.judges)

    def budget(self, turn: Turn) -> Budget:
        """Without a session it is new each time, and so limits only this request."""
        budget = self._budgets.get(turn.conversation_key)
        if budget is None or budget.fingerprint != self._table or self._has_lapsed(budget, turn):
            budget = Budget(self._table, turn.now)
        budget.last_turn = turn.now
        return self._budgets.put(turn.conversation_key, budget)

    def _has_lapsed(self, budget: Budget, turn: Turn) -> bool:
        return self._forget_after is not None and turn.now - budget.last_turn > self._forget_after

    def refuses(self, turn: Turn) -> bool:
        """Whether the budget is spent. If so, that is this turn's outcome."""
        budget = self.budget(turn)
        if budget.spent < self._table.max_judge_calls:
            return False
        turn.facts.append(Judged(Outcome.BUDGET_EXHAUSTED, is_first_refusal=not budget.refused))
        budget.refused = True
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
        self.budget(turn).spent += 1  # no `await` since the check, so racing turns cannot overspend
        table = self._table
        limits = Limits(table.judge_timeout_ms / 1000, table.judge_max_response_bytes)
        reply = await models.ask(table.judges[0], question(), limits)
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
        return await models.hold(target, Limits(seconds, table.gated_max_bytes, idle))
