"""All that is known of a turn when it is over, and the row that is made of it."""

import re
import time
from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Backend, Chain, Config
from shunt_trio.config.routers import Tiers
from shunt_trio.cost import allowances
from shunt_trio.cost.prices import Payer, by_model
from shunt_trio.ledger.limit_use import WindowReading
from shunt_trio.ledger.rows import (
    CLIENT_LEFT,
    CallBill,
    FailedAttempt,
    LedgerRow,
    Purpose,
    Stay,
    Subtotal,
    TimelineEntry,
    agent_name,
)
from shunt_trio.routing.base import Decision, Source, Tier, Turn
from shunt_trio.routing.facts import Baseline, Bookmarked, Detail, Judged, Scored, Stayed
from shunt_trio.routing.pace import Room
from shunt_trio.text import printable, tier_names
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempted, Caller
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.hints import account_of, digest
from shunt_trio.wire.markers import LONG_LIFE
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.usage import Usage

F = TypeVar("F", bound=Fact)

MAX_FAILURES = 4  # named for one turn

# A provider's id or code is stored and logged only if it looks like one, and not like a quotation.
_IDENTIFIER = re.compile(r"[\w.:-]{1,100}", re.ASCII)


class TurnRecord(Struct):
    """All that is known of a turn while it runs, its request included. It is never stored."""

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
        """Return the turn's facts of one kind, in the order in which they came."""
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
                return fact if fact.status < 300 else None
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
        """Return the backends that could have served the turn as `target`."""
        fixed = self.decision.backend if self.decision else None
        return (fixed,) if fixed else self.config.chain(target)

    @property
    def target(self) -> str:
        """The model id that a router picked, or else the one that the client asked for."""
        decision = self.decision
        return decision.target if decision and decision.source else self.turn.model

    @property
    def tier(self) -> Tier | None:
        """The tier of `target`, if its router has tiers."""
        tiers = self.tiers
        return (
            next((tier for tier in Tier if tier.of(tiers) == self.target), None) if tiers else None
        )

    def row(self, at: float) -> LedgerRow:
        """Return what the ledger keeps of the turn, which ended at Unix time `at`."""
        turn, hints, served = self.turn, self.turn.hints, self.served
        bills = [bill.priced(self.config) for bill in self._bills(served)]
        judged = next(iter(self.facts(Judged)), None)
        subtotal = Subtotal(
            tier=None if turn.is_side else self.tier,
            judge=judged.outcome if judged else None,
            bookmark_hit=next((fact.hit for fact in self.facts(Bookmarked)), None),
        )
        subtotal.take_amounts(bills)
        model = served.backend.model if served else self.target
        failed = self._failures()
        scored = next(iter(self.facts(Scored)), None)
        pace = scored.pace if scored else None
        entry = TimelineEntry(
            n=0,
            at=at,
            target=printable(self.target),
            status=self.status,
            prompt=served.used.prompt if served else 0,
            output=served.used.output if served else 0,
            cache_read=served.used.cache_read if served else 0,
            cache_write=served.used.cache_creation if served else 0,
            cost=subtotal.cost,
            baseline=subtotal.baseline,
            backend=printable(model) if model != self.target else None,
            side=turn.is_side,
            ending=served.ending if served and served.ending is not Ending.COMPLETED else None,
            tier=self.tier,
            source=self.decision.source if self.decision else None,
            agent=agent_name(hints),
            detail=self._detail(scored),
            pace=pace if pace and pace.room is not Room.NOT_PACED else None,
            tier_names=tier_names(*self.tiers) if self.tiers else None,
            signals=scored.signals if scored else None,
            judge=subtotal.judge,
            judge_failed_before=bool(judged and judged.has_failed_before),
            stay=self._stay(),
            failures=failed,
            upstream=served.backend.upstream.name if served and failed else None,
            payer=self._payer(served),
            console_login=bool(served and turn.wallet.is_console(served.backend)),
            spilled=bool(served and self._has_spilled(served.backend)),
            over_budget=bool(self.failure and self.failure.kind is failures.Kind.OVER_BUDGET),
            estimated=any(bill.usage.is_estimate for bill in bills),
        )
        is_main = not hints.delegated and not turn.is_side
        row = LedgerRow(hints.session, printable(turn.model), is_main, entry, subtotal, bills)
        self._add_ending(row, served)
        if served and entry.payer is Payer.SUBSCRIPTION and not turn.wallet.is_guest:
            row.readings = self._readings(served)
        return row

    def _payer(self, served: Attempted | None) -> Payer:
        """Return who paid for the turn's answer, or would have if it had got one."""
        if served:
            return self.turn.wallet.paid_by(served.backend, served.headers)
        return self.turn.wallet.paid_by(self.chain(self.target)[0])

    def _stay(self) -> Stay | None:
        """Return why the turn kept its conversation's tier, if that is all that decided it."""
        stayed = next(iter(self.facts(Stayed)), None)
        if stayed is None:
            return None
        moved_at = round(stayed.moved_at - self.turn.now + self.turn.unix_time)
        return Stay(stayed.moved_by, moved_at, stayed.release, stayed.batches_left)

    def _detail(self, scored: Scored | None) -> Detail | None:
        """Return what was behind the turn's source, where that has several causes."""
        if self.tiers and self.decision and self.decision.source is Source.FALLBACK:
            chosen = self.config.chain(self.tiers.other(self.target))
            return Detail.BUDGET if all(map(self.turn.wallet.bars, chosen)) else None
        return scored.detail if scored else None

    def _add_ending(self, row: LedgerRow, served: Attempted | None) -> None:
        """Note the id of the request that ended the turn, and the provider's error if it failed."""
        entry, last = row.entry, served or self._attempt_told_of()
        if last is None:
            return
        entry.request_id = _identifier(last.request_id)
        error = last.error
        if error is None or error.cause or not entry.has_failed:
            return  # With a `cause`, the provider said nothing.
        entry.upstream, entry.error_type = last.backend.upstream.name, _identifier(error.code)
        if not served and not error.is_paid_for:
            entry.error_status = last.status if last.status >= 400 else error.status
        if not self.turn.wallet.is_guest:  # what a guest has sent is not for the owner to read
            row.error_text = error.message

    def _attempt_told_of(self) -> Attempted | None:
        """Return the attempt whose failure the client was told of, or else its last attempt."""
        attempts = [each for each in self.attempts if each.caller is Caller.CLIENT]
        if self.failure is None:
            return attempts[-1] if attempts else None
        for each in reversed(self.attempts):
            if each.error and each.error.message == self.failure.message:
                return each
        return None

    def _readings(self, served: Attempted) -> list[WindowReading]:
        """Return how full a subscription's answer says that its windows are."""
        upstream = served.backend.upstream.name
        owner = served.account_name.encode() or account_of(self.turn.request)
        account, sent_at = digest(b"%b\n%b" % (upstream.encode(), owner)), clock.unix(served.began)
        return [
            WindowReading(account, window.name, window.used, window.resets_at, sent_at)
            for window in allowances.of_subscription(served.headers, time.time())
        ]

    def _bills(self, served: Attempted | None) -> Iterator[CallBill]:
        """Yield the bills of each call that used tokens, and then those of the baseline.

        If no attempt `served` the turn, an empty bill for the answer takes the baseline's place.
        """
        for answer in self.attempts:
            if answer.usage is None:
                continue
            purpose = Purpose.JUDGE if answer.caller is Caller.ROUTER else Purpose.DISCARDED
            purpose = Purpose.ANSWER if answer is served else purpose
            yield from self._bills_of(purpose, answer.backend, answer.usage, answer)
        if served is None:
            yield CallBill(
                Purpose.ANSWER, printable(self.target), "", "", Payer.NOBODY, Usage(), 0.0
            )
            return
        # A request that no router with two tiers handled is its own baseline.
        baseline = next(reversed(self.facts(Baseline)), Baseline(served.backend, served.used))
        # A refusal that is free would have been free on the capable tier too, and saves nothing.
        used = Usage() if _is_free(served.backend, served.used) else baseline.usage
        yield from self._bills_of(Purpose.BASELINE, baseline.backend, used)

    def _bills_of(
        self, purpose: Purpose, backend: Backend, usage: Usage, answer: Attempted | None = None
    ) -> Iterator[CallBill]:
        """Yield a bill for each separately priced part of `usage`. A baseline has no answer."""
        payer = self.turn.wallet.paid_by(backend, answer.headers if answer else None)
        account = answer.account_name if answer else ""
        for model, used in by_model(backend.priced_as, usage):
            if used.cache_creation_1h is None:
                is_long = used.cache_creation and self.turn.cache_life == LONG_LIFE
                used = replace(used, cache_creation_1h=used.cache_creation if is_long else 0)
            cost = 0.0 if _is_free(backend, used) else None
            yield CallBill(
                purpose, printable(model), backend.upstream.name, account, payer, used, cost
            )
            purpose = purpose if purpose is Purpose.BASELINE else Purpose.PASS

    def _failures(self) -> tuple[FailedAttempt, ...]:
        """Return the backend and status of the failed attempts, each once, up to `MAX_FAILURES`.

        Only attempts at the client's own request count. Status 0 means the upstream was not
        reached.
        """
        failed = (
            FailedAttempt(printable(each.backend.id), 0 if failure.is_unreached else failure.status)
            for each in self.attempts
            if (failure := each.failure) and each.caller is Caller.CLIENT
        )
        return tuple(dict.fromkeys(failed))[:MAX_FAILURES]

    def _has_spilled(self, backend: Backend) -> bool:
        """Return whether a key pays for `backend` though the turn was meant for a subscription."""
        wallet, decision = self.turn.wallet, self.decision
        if wallet.paid_by(backend) is not Payer.KEY:
            return False
        is_stand_in = decision and decision.source in (Source.FALLBACK, Source.CONTEXT_WINDOW)
        meant = self.tiers.other(self.target) if self.tiers and is_stand_in else self.target
        return wallet.paid_by(self.chain(meant)[0]) is Payer.SUBSCRIPTION


def _identifier(text: str) -> str | None:
    """Return `text` if it looks like an id or an error code, and so is safe to store, or None."""
    return text if _IDENTIFIER.fullmatch(text) else None


def _is_free(backend: Backend, usage: Usage) -> bool:
    """Return whether an answer is a refusal that Anthropic does not bill."""
    return usage.is_free_refusal and backend.is_claude
