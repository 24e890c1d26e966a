"""What each session spent, against what it would have spent on the capable model alone."""

import itertools
import time
from collections import Counter, OrderedDict, deque
from typing import Self

from msgspec import Struct, field

from shunt_trio.cost.prices import Dollars, plus
from shunt_trio.ledger.record import CLIENT_LEFT, Record
from shunt_trio.routing.base import Outcome, Source, Tier
from shunt_trio.routing.facts import Bookmarked, Judged, Staged
from shunt_trio.routing.signals import Signals
from shunt_trio.text import printable
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.monitor import Ending

MAX_SESSIONS = 200
MAX_TURNS = 500
MAX_UNPRICED = 20


class Entry(Struct, gc=False, omit_defaults=True, kw_only=True):
    """One turn of a timeline. It holds no text of the conversation."""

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
    agent: str | None = None
    signals: Signals | None = None
    judge: Outcome | None = None

    @classmethod
    def of(cls, record: Record, n: int, at: float) -> Self:
        served = record.served
        model = served.backend.model if served else record.target
        return cls(
            n=n,
            at=at,
            target=printable(record.target),
            status=record.status,
            prompt=served.usage.prompt if served else 0,
            output=served.usage.output if served else 0,
            cost=record.cost,
            baseline=record.baseline,
            backend=printable(model) if model != record.target else None,
            side=record.turn.is_side,
            ending=served.ending if served and served.ending is not Ending.COMPLETED else None,
            tier=record.tier,
            source=record.decision.source if record.decision else None,
            agent=agent_name(record.turn.hints),
            signals=next((fact.signals for fact in record.facts(Staged)), None),
            judge=next((fact.outcome for fact in record.facts(Judged)), None),
        )

    @property
    def answerer(self) -> str:
        return (self.backend or self.target).removeprefix("claude-")

    @property
    def failure(self) -> str | None:
        """A client that leaves, as on Esc, is none."""
        if self.status >= 400 and self.status != CLIENT_LEFT:
            return f"error {self.status}"
        return "stream failed" if self.ending in (Ending.ERROR_EVENT, Ending.UPSTREAM_CUT) else None


class Totals(Struct, kw_only=True):
    turns: int = 0
    spend: Dollars = 0.0
    baseline: Dollars = 0.0
    # The same over the turns whose prices are known, for when the sums above are not.
    priced_spend: float = 0.0
    priced_baseline: float = 0.0
    judge_outcomes: dict[Outcome, int] = {}
    bookmark_hits: int = 0
    bookmark_misses: int = 0

    def add(self, entry: Entry, bookmark_hit: bool | None = None) -> None:
        self.turns += 1
        self.spend = plus(self.spend, entry.cost)
        self.baseline = plus(self.baseline, entry.baseline)
        if entry.cost is not None and entry.baseline is not None:
            self.priced_spend += entry.cost
            self.priced_baseline += entry.baseline
        if entry.judge:
            self.judge_outcomes[entry.judge] = self.judge_outcomes.get(entry.judge, 0) + 1
        self.bookmark_hits += bookmark_hit is True
        self.bookmark_misses += bookmark_hit is False


class Session(Struct):
    id: str  # the start of its id's digest
    model: str
    totals: Totals = field(default_factory=Totals)
    latest: Entry | None = None  # of the main conversation
    timeline: deque[Entry] = field(default_factory=lambda: deque(maxlen=MAX_TURNS))


def short_id(digest: bytes) -> str:
    return digest[:4].hex()


def agent_name(hints: Hints) -> str | None:
    """A sub-agent's type, or the start of its id's digest."""
    return (printable(hints.agent_type, 40) or short_id(hints.agent)) if hints.agent else None


class Ledger:
    """In memory, from the start of the process."""

    def __init__(self) -> None:
        self.started_at = time.time()
        self.totals = Totals()
        self.sessions: OrderedDict[bytes, Session] = OrderedDict()  # least recent first
        self.unpriced: Counter[str] = Counter()
        self._numbers = itertools.count(1)

    def add(self, record: Record) -> Entry:
        turn, hints = record.turn, record.turn.hints
        entry = Entry.of(record, n=next(self._numbers), at=round(time.time(), 1))
        if entry.cost is None or entry.baseline is None:
            for name in map(printable, record.unpriced):
                if name in self.unpriced or len(self.unpriced) < MAX_UNPRICED:
                    self.unpriced[name] += 1
        hit = next((fact.hit for fact in record.facts(Bookmarked)), None)
        self.totals.add(entry, hit)
        if hints.session:
            session = self._session(hints.session, printable(turn.model))
            session.totals.add(entry, hit)
            session.timeline.append(entry)
            if not hints.delegated and not turn.is_side:
                session.model, session.latest = printable(turn.model), entry
        return entry

    def _session(self, digest: bytes, model: str) -> Session:
        if digest not in self.sessions:
            self.sessions[digest] = Session(short_id(digest), model)
            if len(self.sessions) > MAX_SESSIONS:
                self.sessions.popitem(last=False)
        self.sessions.move_to_end(digest)
        return self.sessions[digest]
