"""Reads from the store what was spent in a period or by a session, and what it was spent on.

`shunt usage`, `shunt why` and the page all get their figures here, so they always agree. Call each
function that reads inside `Store.reading`.
"""

import time
from collections.abc import Sequence
from datetime import date
from enum import StrEnum, auto
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, field

from shunt_trio.config.resolved import Config
from shunt_trio.cost.miss import Cause
from shunt_trio.cost.parts import Parts
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import CallBill, Names, Purpose, TimelineEntry
from shunt_trio.ledger.sessions import MAX_SESSIONS
from shunt_trio.ledger.store import LocalDay, Store
from shunt_trio.text import short_id
from shunt_trio.wire.rawjson import encode, view
from shunt_trio.wire.usage import Usage

LARGE_PROMPT = 300_000  # tokens
DAYS_SUMMED_AT_ONCE = 20

# The columns of these two queries are a key, and then the arguments of `Use.add`.
_USE_OF_TURNS = """
SELECT session, SUM(NOT is_refresh), TOTAL(paid), TOTAL(subscription), SUM(cost IS NULL),
    TOTAL(IIF(is_refresh, cost, 0)), TOTAL(spared), TOTAL(is_estimate)
FROM turns WHERE {where} {grouping}
"""
_USE_OF_MODELS = """
SELECT model, SUM(purpose = 'answer'),
    TOTAL(IIF(payer IN ('subscription', 'nobody'), 0, dollars)),
    TOTAL(IIF(payer = 'subscription', dollars, 0)),
    COUNT(DISTINCT IIF(dollars IS NULL, turn, NULL)),
    TOTAL(IIF(purpose = 'refresh', dollars, 0)), 0,
    COUNT(DISTINCT IIF(is_estimate, turn, NULL))
FROM bills WHERE {where} AND purpose != 'baseline' GROUP BY model
"""
_STORED_PARTS = f"""
SELECT payer, cause, prompt > {LARGE_PROMPT}, COUNT(*), SUM(completes_turn),
    TOTAL(cache_reads), TOTAL(new_input), TOTAL(rewrites), TOTAL(output), TOTAL(keep_warm),
    TOTAL(other)
FROM parts WHERE {{where}} GROUP BY 1, 2, 3
"""
_CALLS_WITHOUT_PARTS = f"""
SELECT payer, purpose, model, input + cache_read + cache_creation > {LARGE_PROMPT}, COUNT(*),
    TOTAL(dollars), SUM(input), SUM(output), SUM(cache_read), SUM(cache_creation),
    SUM(cache_creation_1h), SUM(searches)
FROM bills WHERE {{where}} AND dollars > 0 AND purpose != 'baseline'
    AND NOT EXISTS (SELECT 1 FROM parts WHERE parts.turn = bills.turn AND parts.n = bills.n)
GROUP BY 1, 2, 3, 4
"""

_Sums = tuple[int, float, float, int, float, float, float]  # the arguments of `Use.add`


class Grouping(StrEnum):
    """What one row of `shunt usage` stands for."""

    DAY = auto()
    PROJECT = auto()
    MODEL = auto()
    SESSION = auto()
    CAUSE = auto()


class Use(Struct):
    """What some turns used: one row of `shunt usage`."""

    key: str
    turns: int = 0
    paid: float = 0.0
    subscription: float = 0.0  # at list prices
    unpriced_turns: int = 0
    refresh_cost: float = 0.0
    refresh_spared: float = 0.0
    estimated_turns: int = 0
    limit_use: dict[str, float] = {}  # the estimated fraction of each window, such as `7d`
    limit_words: str = ""  # the same for people, such as "about 9% of the week"

    def add(
        self,
        turns: int,
        paid: float,
        subscription: float,
        unpriced_turns: int,
        refresh_cost: float,
        refresh_spared: float,
        estimated_turns: float,
    ) -> None:
        """Add the sums of some more turns."""
        self.turns += turns
        self.paid += paid
        self.subscription += subscription
        self.unpriced_turns += unpriced_turns
        self.refresh_cost += refresh_cost
        self.refresh_spared += refresh_spared
        self.estimated_turns += int(estimated_turns)

    def add_limit_use(self, window: str, fraction: float) -> None:
        """Add a share in a rise of one of a subscription's windows."""
        self.limit_use[window] = self.limit_use.get(window, 0.0) + fraction


class Spending(NamedTuple):
    """The parts of some calls that are alike in who paid, how they missed, and their size."""

    payer: Payer
    cause: Cause | None
    is_large: bool  # their prompts had more than `LARGE_PROMPT` tokens
    misses: int
    parts: Parts


class Breakdown(Struct):
    """What some turns were spent on."""

    spendings: list[Spending] = []
    turns_without_causes: int = 0  # written in format 1, or before they had a price

    def add(self, more: "Breakdown") -> None:
        """Add what some other turns were spent on."""
        self.spendings += more.spendings
        self.turns_without_causes += more.turns_without_causes

    @property
    def parts(self) -> Parts:
        """The parts of all the spend, whoever paid."""
        return sum((each.parts for each in self.spendings), Parts())


class PeriodUse(Struct):
    """What was used in a period."""

    total: Use
    used_elsewhere: Use  # it has only `limit_use`
    rows: list[Use] = []  # but not by cause
    breakdown: Breakdown = field(default_factory=Breakdown)  # only by cause


class SessionUse(Struct):
    """What one session used."""

    use: Use
    breakdown: Breakdown
    entries: list[TimelineEntry] = []  # of its latest turns, oldest first


class _DaySums(Struct):
    """A row of the table `day_sums`."""

    total: _Sums
    breakdown: Breakdown


class _Selection(NamedTuple):
    """Some turns, as a condition on `bills` or `parts`."""

    where: str
    values: tuple[object, ...]
    turn_count: int


def period_use(store: Store, config: Config, since: float, by: Grouping) -> PeriodUse:
    """Return what was used from Unix time `since` on."""
    used, names, rows = PeriodUse(Use("total"), Use("elsewhere")), store.names(), dict[str, Use]()

    def row(key: str) -> Use:
        return rows.setdefault(key, Use(key))

    def key_of(day: date, session: bytes) -> str:
        known_as = names.get(session, Names())
        if by is Grouping.SESSION:
            return f"{known_as.project} {known_as.name or short_id(session)}".strip()
        return known_as.project if by is Grouping.PROJECT else day.isoformat()

    for day in store.days_since(since):
        if by is Grouping.CAUSE:
            turns = _turns_of(store, day)
            sums = _stored_sums(store, day, turns) or _day_sums(store, config, day, turns)
            used.total.add(*sums.total)
            used.breakdown.add(sums.breakdown)
        elif by is Grouping.MODEL:
            turns = _turns_of(store, day)
            for model, *of in store.execute(
                _USE_OF_MODELS.format(where=turns.where), *turns.values
            ):
                row(model).add(*of)
                used.total.add(*of)
        else:
            query = _USE_OF_TURNS.format(where="at >= ? AND at < ?", grouping="GROUP BY +session")
            for session, *of in store.execute(query, day.start, day.end):
                row(key_of(day.day, session)).add(*of)
                used.total.add(*of)

    query = "SELECT at, session, name, share FROM limit_use WHERE at >= ?"
    for at, session, window, fraction in store.execute(query, since):
        (used.used_elsewhere if session is None else used.total).add_limit_use(window, fraction)
        if session is not None and by not in (Grouping.CAUSE, Grouping.MODEL):
            row(key_of(date.fromtimestamp(at), session)).add_limit_use(window, fraction)

    used.rows = list(rows.values())
    if by is not Grouping.DAY:
        used.rows.sort(key=lambda use: (-use.paid, -use.subscription))
    return used


def sum_some_days(store: Store, config: Config, since: float) -> float | None:
    """Store the sums of a few finished days from Unix time `since` on, where they are missing.

    Returns the time from which to go on, or None if there are no more days.
    """
    days = list(islice(store.days_since(since), DAYS_SUMMED_AT_ONCE))
    for day in days:
        if day.end > time.time() or _stored_sums(store, day, _turns_of(store, day)):
            continue
        with store.writing():
            turns = _turns_of(store, day)
            sums = encode(_day_sums(store, config, day, turns)).decode()
            query = "REPLACE INTO day_sums VALUES (?, ?, ?, ?)"
            store.execute(query, day.start, day.end, turns.turn_count, sums)
    return days[-1].end if days else None


def _turns_of(store: Store, day: LocalDay) -> _Selection:
    """Select a day's turns. The range of their ids spares a search of all the other calls."""
    query = "SELECT MIN(+id), MAX(+id), COUNT(*) FROM turns WHERE at >= ? AND at < ?"
    first, last, count = store.execute(query, day.start, day.end).fetchone()
    where = "turn BETWEEN ? AND ? AND at >= ? AND at < ?"
    return _Selection(where, (first, last, day.start, day.end), count)


def _stored_sums(store: Store, day: LocalDay, turns: _Selection) -> _DaySums | None:
    """Return the stored sums of exactly these turns, if there are any."""
    query = "SELECT MAX(sums) FROM day_sums WHERE (start, end, turn_count) = (?, ?, ?)"
    text = store.one(query, day.start, day.end, turns.turn_count)
    return view(text.encode(), _DaySums) if text else None


def _day_sums(store: Store, config: Config, day: LocalDay, turns: _Selection) -> _DaySums:
    """Add up one day's `turns` afresh: their total use, and what it was spent on."""
    query = _USE_OF_TURNS.format(where="at >= ? AND at < ?", grouping="")
    total = store.execute(query, day.start, day.end).fetchone()[1:]
    return _DaySums(total, _breakdown(store, config, turns))


def session_use(store: Store, config: Config, session: bytes, most_turns: int) -> SessionUse:
    """Return what a session used, with the entries of its last `most_turns` turns."""
    query = "SELECT id FROM turns WHERE session = ? ORDER BY id"
    ids = [id for (id,) in store.execute(query, session)]
    listed, among = encode(ids).decode(), "IN (SELECT value FROM json_each(?))"

    use = Use(short_id(session))
    for _, *sums in store.execute(
        _USE_OF_TURNS.format(where=f"id {among}", grouping="GROUP BY +session"), listed
    ):
        use.add(*sums)
    query = "SELECT name, TOTAL(share) FROM limit_use WHERE session = ? GROUP BY name"
    use.limit_use = dict(store.execute(query, session).fetchall())

    breakdown = _breakdown(store, config, _Selection(f"turn {among}", (listed,), len(ids)))
    found = SessionUse(use, breakdown)
    # An entry of format 1 lacks the cache's figures, but its answer's bill has them.
    query = f"""SELECT entry, cost, cache_read, cache_creation
        FROM turns JOIN bills ON turn = id AND purpose = 'answer'
        WHERE id {among} ORDER BY id DESC LIMIT ?"""
    rows = store.execute(query, listed, most_turns).fetchall()
    for number, (text, cost, read, written) in enumerate(reversed(rows), use.turns - len(rows) + 1):
        entry = view(text.encode(), TimelineEntry)
        if entry:
            entry.n, entry.cost, entry.cache_read, entry.cache_write = number, cost, read, written
            found.entries.append(entry)
    return found


def last_to_have_a_turn(store: Store, sessions: Sequence[bytes]) -> bytes:
    """Return the one of `sessions` that had a turn last, or else the last one that is listed."""
    latest = sessions[-MAX_SESSIONS:]
    places = ", ".join("?" * len(latest))
    query = f"SELECT session FROM turns WHERE session IN ({places}) ORDER BY id DESC LIMIT 1"
    return next((key for (key,) in store.execute(query, *latest)), latest[-1])


def _breakdown(store: Store, config: Config, turns: _Selection) -> Breakdown:
    """Return what the selected turns were spent on, by payer and by cause of cache miss.

    Calls that were stored without the parts of their cost are split by today's prices.
    """
    found, complete_turns = Breakdown(), 0
    rows = store.execute(_STORED_PARTS.format(where=turns.where), *turns.values)
    for payer, cause, is_large, calls, completed, *parts in rows:
        misses = calls if cause else 0
        spending = Spending(
            Payer(payer), cause and Cause(cause), bool(is_large), misses, Parts(*parts)
        )
        found.spendings.append(spending)
        complete_turns += completed
    if complete_turns != turns.turn_count:  # the search for calls without parts is slow
        _add_calls_without_parts(store, config, turns, found)
    return found


def _add_calls_without_parts(
    store: Store, config: Config, turns: _Selection, found: Breakdown
) -> None:
    """Split the calls that were stored without parts, in the proportions of today's prices."""
    rows = store.execute(_CALLS_WITHOUT_PARTS.format(where=turns.where), *turns.values)
    for payer, purpose, model, is_large, count, dollars, *tokens in rows:
        plain, output, read, written, written_1h, searches = tokens
        usage = Usage(
            input=plain,
            output=output,
            cache_read=read,
            cache_creation=written,
            cache_creation_1h=written_1h,
            searches=searches,
        )
        calls = CallBill(Purpose(purpose), model, "", "", Payer(payer), usage, dollars)
        found.spendings.append(
            Spending(calls.payer, None, bool(is_large), 0, calls.split(config, None))
        )
        if calls.purpose is Purpose.ANSWER:
            found.turns_without_causes += count
