"""All that is known of a turn when it is over, and the row that is made of it."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend, Chain, Config
from shunt_trio.config.routers import Tiers
from shunt_trio.cost.prices import Payer, by_model
from shunt_trio.ledger.rows import (
    CLIENT_LEFT,
    Bill,
    Entry,
    Failure,
    Figures,
    Purpose,
    Row,
    Stay,
    agent_name,
)
from shunt_trio.routing.base import Decision, Source, Tier, Turn
from shunt_trio.routing.facts import Baseline, Bookmarked, Judged, Scored, Stayed
from shunt_trio.text import printable
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempted, Caller
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.markers import LONG_LIFE
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.usage import Usage

F = TypeVar("F", bound=Fact)

MAX_FAILURES = 4  # named for one turn


class Record(Struct):
    config: Config
    turn: Turn
    client: str | None = None  # the name of its inbound token
    algorithm: str = ""
    tiers: Tiers | None = None
    decision: Decision | None = None  # once the turn has been settled
    failure: failures.Failure | None = None  # that the client was told of
    status: int = CLIENT_LEFT
    first_event_seconds: float | None = None
    seconds: float = 0.0

    def facts(self, kind: type[F]) -> list[F]:
        """The turn's facts of one kind, in the order in which they came."""
        return [fact for fact in self.turn.facts if type(fact) is kind]

    @property
    def attempts(self) -> list[Attempted]:
        """Every attempt that was made for the turn, a judge's included."""
        return self.facts(Attempted)

    @property
    def served(self) -> Attempted | None:
        """The attempt whose answer the client got, as against a judge's or a discarded one."""
        if not 200 <= self.status < 300:
            return None
        for fact in reversed(self.turn.facts):
            if type(fact) is Attempted and fact.usage and fact.caller is Caller.CLIENT:
                return fact
        return None

    @property
    def stop_reason(self) -> str | None:
        """Why the model stopped, in the answer that the client got."""
        served = self.served
        return served.stop_reason if served else None

    @property
    def has_used_tokens(self) -> bool:
        """Whether the answer that the client got has reported any."""
        served = self.served
        return bool(served and served.used.prompt + served.used.output)

    def end_with(self, error: ApiError) -> None:
        """Note that the gateway has cut the turn short, where it seemed that the client left."""
        served, facts = self.served, self.turn.facts
        if self.status == CLIENT_LEFT:
            self.status = error.status
        elif served and served.ending is Ending.CLIENT_DISCONNECT:
            facts[facts.index(served)] = replace(served, ending=Ending.ERROR_EVENT)

    def chain(self, target: str) -> Chain:
        """The backends that could have served the turn as `target`."""
        fixed = self.decision.backend if self.decision else None
        return (fixed,) if fixed else self.config.chain(target)

    @property
    def target(self) -> str:
        decision = self.decision
        return decision.target if decision and decision.source else self.turn.model

    @property
    def tier(self) -> Tier | None:
        tiers = self.tiers
        return (
            next((tier for tier in Tier if tier.of(tiers) == self.target), None) if tiers else None
        )

    def row(self, at: float) -> Row:
        """`at` is the Unix time."""
        turn, hints, served = self.turn, self.turn.hints, self.served
        bills = [bill.priced(self.config) for bill in self._bills(served)]
        judged = next(iter(self.facts(Judged)), None)
        figures = Figures(
            tier=None if turn.is_side else self.tier,
            judge=judged.outcome if judged else None,
            bookmark_hit=next((fact.hit for fact in self.facts(Bookmarked)), None),
        )
        figures.take_amounts(bills)
        model = served.backend.model if served else self.target
        stayed, failed = next(iter(self.facts(Stayed)), None), self._failures()
        ahead = turn.now - turn.unix_time
        entry = Entry(
            n=0,
            at=at,
            target=printable(self.target),
            status=self.status,
            prompt=served.used.prompt if served else 0,
            output=served.used.output if served else 0,
            cache_read=served.used.cache_read if served else 0,
            cache_write=served.used.cache_creation if served else 0,
            cost=figures.cost,
            baseline=figures.baseline,
            backend=printable(model) if model != self.target else None,
            side=turn.is_side,
            ending=served.ending if served and served.ending is not Ending.COMPLETED else None,
            tier=self.tier,
            source=self.decision.source if self.decision else None,
            agent=agent_name(hints),
            signals=next((fact.signals for fact in self.facts(Scored)), None),
            judge=figures.judge,
            judge_failed_before=bool(judged and judged.has_failed_before),
            stay=Stay(stayed.moved_by, round(stayed.moved_at - ahead), stayed.release)
            if stayed
            else None,
            failures=failed,
            upstream=served.backend.upstream.name if served and failed else None,
            payer=self.turn.wallet.paid_by(
                served.backend if served else self.chain(self.target)[0]
            ),
            spilled=bool(served and self._has_spilled(served.backend)),
            over_budget=bool(self.failure and self.failure.kind is failures.Kind.OVER_BUDGET),
            estimated=any(bill.usage.is_estimate for bill in bills),
        )
        is_main = not hints.delegated and not turn.is_side
        return Row(hints.session, printable(turn.model), is_main, entry, figures, bills)

    def _bills(self, served: Attempted | None) -> Iterator[Bill]:
        for answer in self.attempts:
            if answer.usage is None:
                continue
            purpose = Purpose.JUDGE if answer.caller is Caller.ROUTER else Purpose.DISCARDED
            purpose = Purpose.ANSWER if answer is served else purpose
            yield from self._bills_of(purpose, answer.backend, answer.usage, answer.account_name)
        if served is None:
            yield Bill(Purpose.ANSWER, printable(self.target), "", "", Payer.NOBODY, Usage(), 0.0)
            return
        # A request that no router with two tiers handled is its own baseline.
        baseline = next(reversed(self.facts(Baseline)), Baseline(served.backend, served.used))
        yield from self._bills_of(Purpose.BASELINE, baseline.backend, baseline.usage)

    def _bills_of(
        self, purpose: Purpose, backend: Backend, usage: Usage, account: str = ""
    ) -> Iterator[Bill]:
        payer = self.turn.wallet.paid_by(backend)
        for model, used in by_model(backend.priced_as, usage):
            if used.cache_creation_1h is None:
                is_long = used.cache_creation and self.turn.cache_life == LONG_LIFE
                used = replace(used, cache_creation_1h=used.cache_creation if is_long else 0)
            yield Bill(purpose, printable(model), backend.upstream.name, account, payer, used)
            purpose = purpose if purpose is Purpose.BASELINE else Purpose.PASS

    def _failures(self) -> tuple[Failure, ...]:
        failed = (
            Failure(printable(each.backend.id), 0 if failure.is_unreached else failure.status)
            for each in self.attempts
            if (failure := each.failure) and each.caller is Caller.CLIENT
        )
        return tuple(dict.fromkeys(failed))[:MAX_FAILURES]

    def _has_spilled(self, backend: Backend) -> bool:
        wallet, decision = self.turn.wallet, self.decision
        if wallet.paid_by(backend) is not Payer.KEY:
            return False
        is_stand_in = decision and decision.source in (Source.FALLBACK, Source.CONTEXT_WINDOW)
        meant = self.tiers.other(self.target) if self.tiers and is_stand_in else self.target
        return wallet.paid_by(self.chain(meant)[0]) is Payer.SUBSCRIPTION
