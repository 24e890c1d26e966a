"""All that is known of a turn when it is over."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Tiers
from shunt_trio.cost.prices import Dollars, by_model, plus, price
from shunt_trio.routing.base import Decision, Tier, Turn
from shunt_trio.routing.facts import Baseline
from shunt_trio.upstream.call import Answered, Caller
from shunt_trio.wire.facts import Fact

F = TypeVar("F", bound=Fact)

CLIENT_LEFT = 499


class Record(Struct):
    config: Config
    turn: Turn
    client: str | None = None  # the name of its inbound token
    algorithm: str = ""
    tiers: Tiers | None = None
    status: int = CLIENT_LEFT
    first_event_seconds: float | None = None
    seconds: float = 0.0

    @property
    def decision(self) -> Decision | None:
        return self.turn.decision

    def facts(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.turn.facts if type(fact) is kind]

    @property
    def served(self) -> Answered | None:
        """The answer that the client got, as against a judge's or one that was discarded."""
        answers = [fact for fact in self.facts(Answered) if fact.caller is Caller.CLIENT]
        return answers[-1] if answers and 200 <= self.status < 300 else None

    @property
    def cost(self) -> Dollars:
        """Of every answer, a judge's and a discarded one's too."""
        return self._total(self.facts(Answered))

    @property
    def baseline(self) -> Dollars:
        """A request that no router with two tiers handled is its own baseline."""
        served = self.served
        return self._total(self.facts(Baseline) or [served]) if served else 0.0

    @property
    def unpriced(self) -> list[str]:
        prices = self._prices([*self.facts(Answered), *self.facts(Baseline)])
        return list(dict.fromkeys(model for model, cost in prices if cost is None))

    def _total(self, billed: Sequence[Answered | Baseline]) -> Dollars:
        total: Dollars = 0.0
        for _, cost in self._prices(billed):
            total = plus(total, cost)
        return total

    def _prices(self, billed: Sequence[Answered | Baseline]) -> Iterator[tuple[str, Dollars]]:
        for each in billed:
            for model, usage in by_model(each.backend.model, each.usage):
                yield model, price(self.config.catalog_entry(model), usage, self.turn.cache_life)

    @property
    def target(self) -> str:
        return self.decision.target if self.decision else self.turn.model

    @property
    def tier(self) -> Tier | None:
        tiers = self.tiers
        return (
            next((tier for tier in Tier if tier.of(tiers) == self.target), None) if tiers else None
        )
