"""What is kept of a turn, and the sums of that. No text of a conversation is stored.

A finished turn becomes one `LedgerRow`, which has three sides:

| Type | Holds | For |
|---|---|---|
| `TimelineEntry` | Where the turn went, why, and how it ended | The status line, the page, `why` |
| `CallBill` | The tokens and dollars of one call. A turn has several if it had a judge | Pricing |
| `Subtotal` | What the turn adds to `Totals` | Sums and budgets |
"""

import re
from datetime import date
from enum import StrEnum, auto
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.catalog import BUDGETED_AS
from shunt_trio.config.resolved import Config
from shunt_trio.cost.miss import Miss
from shunt_trio.cost.parts import Parts, split
from shunt_trio.cost.prices import Dollars, Payer, plus, price
from shunt_trio.ledger.limit_use import WindowReading
from shunt_trio.routing.base import Outcome, Release, Source, Tier
from shunt_trio.routing.facts import Detail
from shunt_trio.routing.pace import Pace
from shunt_trio.routing.signals import Signals
from shunt_trio.text import model_name, printable, short_id
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.markers import SHORT_LIFE
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.usage import Usage

CLIENT_LEFT = 499
NAME_LENGTH = 8


class Purpose(StrEnum):
    """Why a call was made."""

    ANSWER = auto()  # every turn has one, of no tokens if it got none
    PASS = auto()  # a compaction or an advisor's pass, inside another call
    JUDGE = auto()
    DISCARDED = auto()
    REFRESH = auto()
    BASELINE = auto()  # no call, but what the capable model would have used


class CallBill(Struct):
    """What one call used."""

    purpose: Purpose
    model: str
    upstream: str
    account: str
    payer: Payer
    usage: Usage  # with its cache writes split by their life
    dollars: Dollars = None
    budgeted: float = 0.0
    parts: Parts | None = None  # of `dollars`, if it had a price when its turn ended

    def priced(self, config: Config) -> Self:
        """Give this bill a price, if it has none yet and the catalog has one. Return the bill."""
        if self.dollars is None:
            self.dollars = price(config.catalog_entry(self.model), self.usage, SHORT_LIFE)
        if self.payer.is_budgeted:
            self.budgeted = self.dollars or 0.0
            if self.dollars is None:
                self.budgeted = price(config.catalog[BUDGETED_AS], self.usage, SHORT_LIFE) or 0.0
        return self

    def split(self, config: Config, miss: Miss | None) -> Parts:
        """Return what this call's dollars paid for. `miss` is its turn's."""
        dollars = self.dollars or 0.0
        if self.purpose is Purpose.ANSWER:
            return split(config.catalog_entry(self.model), self.usage, dollars, miss)
        return Parts(keep_warm=dollars) if self.purpose is Purpose.REFRESH else Parts(other=dollars)


class Stay(Struct, frozen=True, omit_defaults=True):
    """Why a conversation is on the tier that it kept."""

    moved_by: Source
    moved_at: float
    release: Release
    batches_left: int = 0  # without a failure, for `Release.CLEAN_BATCHES`


class FailedAttempt(Struct, frozen=True):
    """A backend that was tried, and gave no answer."""

    backend: str
    status: int  # 0 for no response at all


_starts_with_time = re.compile(rb"ses_|[0-9a-f]{8}-[0-9a-f]{4}-7").match  # the latter is UUIDv7


def session_name(session_id: bytes) -> str:
    """Return the eight characters by which the log, the commands and the page name a session.

    They are the start of the client's own id. The start of the id's digest is used instead if the
    id is so short that it would be given away whole, if it would not read as one word, or if it
    starts with the time, which sessions of Codex CLI or opencode that began together would share.
    """
    start = session_id[:NAME_LENGTH]
    if (
        len(session_id) > NAME_LENGTH
        and not _starts_with_time(session_id)
        and re.fullmatch(rb"[\w.:-]+", start)
    ):
        return start.decode()
    return short_id(digest(session_id))


def agent_name(hints: Hints) -> str | None:
    """Return how a sub-agent is shown, or None for the main conversation."""
    return (printable(hints.agent_type, 40) or short_id(hints.agent)) if hints.agent else None


class TimelineEntry(Struct, gc=False, omit_defaults=True, kw_only=True):
    """One turn of a timeline."""

    n: int  # counts the turns of all sessions
    at: float  # Unix time
    target: str
    status: int
    prompt: int
    output: int
    cost: Dollars
    baseline: Dollars
    backend: str | None = None  # the model that answered, if that is not `target`
    side: bool = False
    ending: Ending | None = None  # of a stream that did not complete
    tier: Tier | None = None
    source: Source | None = None
    detail: Detail | None = None
    pace: Pace | None = None  # under `adaptive`, if allowances had a say
    tier_names: tuple[str, str] | None = None  # of its router's capable and efficient models
    agent: str | None = None
    signals: Signals | None = None
    judge: Outcome | None = None
    judge_failed_before: bool = False
    stay: Stay | None = None
    failures: tuple[FailedAttempt, ...] = ()
    upstream: str | None = None  # that had the last word, if any attempt failed
    payer: Payer = Payer.KEY
    console_login: bool = False  # it was paid for with a Console sign-in, and not with a key
    spilled: bool = False  # a subscription could not serve it, so a key paid
    over_budget: bool = False
    estimated: bool = False  # a call did not report all that it used
    cache_read: int = 0  # the tokens of `prompt` that were read from the cache
    cache_write: int = 0  # and those that were written to it
    miss: Miss | None = None
    request_id: str | None = None  # the provider's id for the request that ended the turn
    error_type: str | None = None  # the provider's code for the error that ended the turn
    error_status: int = 0  # the status with which the provider refused the turn
    private_id: int = 0  # finds its details in `private.py`, if it had any

    @property
    def answerer(self) -> str:
        """The name of the model that answered, such as "Opus 5.6"."""
        return model_name(self.backend or self.target)

    @property
    def has_failed(self) -> bool:
        """Whether the turn ended in an error. A client that leaves, as on Esc, is no failure."""
        is_error = self.status >= 400 and self.status != CLIENT_LEFT
        return is_error or self.ending in (Ending.ERROR_EVENT, Ending.UPSTREAM_CUT)


class Subtotal(Struct, gc=False):
    """What one turn adds to the sums, or `count` turns that differ only in their amounts."""

    cost: Dollars = 0.0
    baseline: Dollars = 0.0
    paid: float = 0.0  # this and the next leave out calls that have no price
    subscription: float = 0.0
    budgeted: float = 0.0
    spared: float = 0.0  # by the refreshes before it
    tier: Tier | None = None
    judge: Outcome | None = None
    bookmark_hit: bool | None = None
    is_refresh: bool = False
    count: int = 1

    def take_amounts(self, bills: list[CallBill]) -> None:
        """Set the dollar amounts to the sums of a turn's `bills`."""
        self.cost = self.paid = self.subscription = self.budgeted = 0.0
        if any(bill.purpose is Purpose.BASELINE for bill in bills):
            self.baseline = 0.0
        for bill in bills:
            if bill.purpose is Purpose.BASELINE:
                self.baseline = plus(self.baseline, bill.dollars)
                continue
            self.cost = plus(self.cost, bill.dollars)
            self.budgeted += bill.budgeted
            if bill.payer is Payer.SUBSCRIPTION:
                self.subscription += bill.dollars or 0
            elif bill.payer is not Payer.NOBODY:
                self.paid += bill.dollars or 0


class LedgerRow(Struct, gc=False):
    """A turn, or a refresh of a prompt cache."""

    session: bytes  # a digest, or empty
    model: str  # as requested
    is_main: bool  # a step of the main conversation
    entry: TimelineEntry
    subtotal: Subtotal
    bills: list[CallBill] = []
    readings: list[WindowReading] = []  # of the subscription that answered it
    error_text: str = ""  # the provider's. It may quote the prompt, so it is never stored or logged

    def split_bills(self, config: Config) -> None:
        """Work out the parts of each bill that has a price."""
        miss = self.entry.miss
        for bill in self.bills:
            if bill.purpose is not Purpose.BASELINE and bill.dollars is not None:
                bill.parts = bill.split(config, miss)
            if miss and bill.parts and bill.purpose is Purpose.ANSWER:
                # An answer that was not billed in full has not lost the full price of its miss.
                self.entry.miss = replace(miss, dollars=bill.parts.rewrites)

    @property
    def day(self) -> int:
        """The ordinal of its calendar day, in the present time zone."""
        return date.fromtimestamp(self.entry.at).toordinal()


class Totals(Struct, kw_only=True):
    """The sums of a session, of a project's day, or of all recent turns."""

    turns: int = 0
    spend: Dollars = 0.0
    baseline: Dollars = 0.0
    unpriced_turns: int = 0
    paid: float = 0.0
    subscription: float = 0.0
    # Over the turns that have both a cost and a baseline, for when the sums above are unknown.
    priced_spend: float = 0.0
    priced_baseline: float = 0.0
    tiered_turns: int = 0
    capable_turns: int = 0
    judge_outcomes: dict[Outcome, int] = {}
    bookmark_hits: int = 0
    bookmark_misses: int = 0
    refreshes: int = 0
    refresh_cost: float = 0.0  # it is in `spend` and in `baseline` alike
    refresh_spared: float = 0.0

    def add(self, subtotal: Subtotal) -> None:
        """Add a turn, or a group of like turns."""
        count = subtotal.count
        if subtotal.is_refresh:
            self.refreshes += count
            self.refresh_cost += subtotal.cost or 0
        else:
            self.turns += count
        self.spend = plus(self.spend, subtotal.cost)
        self.baseline = plus(self.baseline, subtotal.baseline)
        self.paid += subtotal.paid
        self.subscription += subtotal.subscription
        self.refresh_spared += subtotal.spared
        if subtotal.cost is None:
            self.unpriced_turns += count
        elif subtotal.baseline is not None:
            self.priced_spend += subtotal.cost
            self.priced_baseline += subtotal.baseline
        if subtotal.tier:
            self.tiered_turns += count
            self.capable_turns += count * (subtotal.tier is Tier.CAPABLE)
        if judge := subtotal.judge:
            self.judge_outcomes[judge] = self.judge_outcomes.get(judge, 0) + count
        self.bookmark_hits += count * (subtotal.bookmark_hit is True)
        self.bookmark_misses += count * (subtotal.bookmark_hit is False)


class Names(Struct, kw_only=True):
    """How a person knows a session."""

    name: str = ""  # the start of Claude Code's own id
    project: str = ""
    folder: bytes = b""  # a digest of its path
