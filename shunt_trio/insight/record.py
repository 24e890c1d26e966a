"""All that is known of a turn when it is over."""

from typing import TypeVar

from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Tiers
from shunt_trio.routing.base import Decision, Tier, Turn
from shunt_trio.upstream.facts import Answered, Caller
from shunt_trio.wire.facts import Fact

F = TypeVar("F", bound=Fact)

CLIENT_LEFT = 499


class Record(Struct):
    config: Config
    turn: Turn
    client: str | None = None  # the name of its inbound token
    algorithm: str = ""
    tiers: Tiers | None = None
    decision: Decision | None = None
    status: int = CLIENT_LEFT
    first_event_seconds: float | None = None
    seconds: float = 0.0

    def facts(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.turn.facts if type(fact) is kind]

    @property
    def served(self) -> Answered | None:
        """The answer that the client got, as against a judge's or one that was discarded."""
        answers = [fact for fact in self.facts(Answered) if fact.caller is Caller.CLIENT]
        return answers[-1] if answers and 200 <= self.status < 300 else None

    @property
    def target(self) -> str:
        return self.decision.target if self.decision else self.turn.model

    @property
    def tier(self) -> Tier | None:
        tiers = self.tiers
        return (
            next((tier for tier in Tier if tier.of(tiers) == self.target), None) if tiers else None
        )
