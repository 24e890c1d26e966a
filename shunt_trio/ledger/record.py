"""All that is known of a turn when it is over."""

from typing import TypeVar

from msgspec import Struct

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import Tiers
from shunt_trio.cost.prices import Dollars, plus, price
from shunt_trio.routing.base import Decision, Tier, Turn
from shunt_trio.routing.facts import Baseline
from shunt_trio.upstream.call import Answered, Caller
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.usage import Usage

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
        total: Dollars = 0.0
        for answer in self.facts(Answered):
            total = plus(total, self.price(answer.backend, answer.usage))
        return total

    @property
    def baseline(self) -> Dollars:
        """A request that no router with two tiers handled is its own baseline."""
        if (served := self.served) is None:
            return 0.0
        billed: Answered | Baseline = next(iter(self.facts(Baseline)), served)
        return self.price(billed.backend, billed.usage)

    @property
    def unpriced(self) -> list[str]:
        billed: list[Answered | Baseline] = [*self.facts(Answered), *self.facts(Baseline)]
        models = (b.backend.model for b in billed if self.price(b.backend, b.usage) is None)
        return list(dict.fromkeys(models))

    def price(self, backend: Backend, usage: Usage) -> Dollars:
        return price(backend.catalog, usage, self.turn.cache_life)

    @property
    def target(self) -> str:
        return self.decision.target if self.decision else self.turn.model

    @property
    def tier(self) -> Tier | None:
        tiers = self.tiers
        return (
            next((tier for tier in Tier if tier.of(tiers) == self.target), None) if tiers else None
        )
