"""The report of `shunt why` and `GET /why`: where one session's money went."""

import time
from collections.abc import Callable, Iterator
from datetime import date

from msgspec import Struct

from shunt_trio.config.resolved import Config
from shunt_trio.cost.miss import Cause
from shunt_trio.cost.parts import Parts
from shunt_trio.cost.prices import Dollars
from shunt_trio.ledger import finding, queries
from shunt_trio.ledger.finding import Sessions
from shunt_trio.ledger.private import Private
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.ledger.sessions import Session
from shunt_trio.ledger.store import Store
from shunt_trio.report import spending, words
from shunt_trio.routing.base import Source
from shunt_trio.text import counted, dollars, printable, short_id
from shunt_trio.wire.hints import digest

MAX_TURNS = 10_000  # that are listed; the sums count them all
MISSES_SHOWN = 5
FAILURES_SHOWN = 5


class Question(Struct, frozen=True):
    """Which session the user means. The first field that is not empty decides."""

    session: str = ""  # the start of an id, or a project
    session_id: str = ""  # a whole id
    folder: str = ""


class NoSuchSession(Exception):
    """The question matches no session. The message lists the latest ones."""


class SeveralSessions(Exception):
    """The question matches several sessions, which the message lists."""


class WhyMiss(Struct):
    """A turn's cache miss."""

    cause: Cause
    tokens: int
    dollars: Dollars
    detail: str  # in sentences


class WhyTurn(Struct):
    """One turn of a session."""

    number: int  # counts the session's turns from 1
    at: float  # Unix time
    model: str
    source: Source | None
    agent: str | None
    status: int
    cost: Dollars
    prompt: int
    output: int
    cache_read: int
    cache_write: int
    request_id: str | None
    error: str | None  # why it failed, for people
    error_type: str | None
    miss: WhyMiss | None


class Why(Struct):
    """Where a session's money went."""

    session: str  # its name
    id: str  # as `/status` gives it
    project: str
    turn_count: int
    spend: float  # the sum of `parts`, whoever paid
    paid: float
    subscription: float
    parts: Parts
    misses: int
    keep_warm_spared: float
    limit_use: dict[str, float]
    limit_words: str
    notes: list[str]
    turns: list[WhyTurn]


def read_why(
    store: Store,
    config: Config,
    question: Question,
    in_use: Sessions,
    private: Callable[[TimelineEntry], Private] = lambda entry: Private(),
) -> Why:
    """Return the report on the session that `question` means. It blocks.

    `in_use` are the sessions that a running gateway knows to be open. `private` gives the details
    that only the gateway's owner may see. Raises `NoSuchSession` or `SeveralSessions`.
    """
    with store.reading():
        stored = {key: Session(short_id(key), names=names) for key, names in store.names().items()}
        sessions = stored | dict(in_use)
        matches = _matches(question, sessions, in_use)
        key = queries.last_to_have_a_turn(store, matches)
        used = queries.session_use(store, config, key, MAX_TURNS)
    session, use, parts = sessions[key], used.use, used.breakdown.parts
    notes = [*_notes(used), *spending.notes(used.breakdown)]
    if store.may_lack_turns:
        notes.append(spending.MAY_LACK_TURNS)
    if len(matches) > 1:
        notes.append(
            f"This is the latest of {len(matches):,} sessions that match."
            " `shunt usage --by session` lists others."
        )
    return Why(
        session=session.names.name or session.id,
        id=session.id,
        project=session.names.project,
        turn_count=use.turns,
        spend=parts.total,
        paid=use.paid,
        subscription=use.subscription,
        parts=parts,
        misses=sum(each.misses for each in used.breakdown.spendings),
        keep_warm_spared=use.refresh_spared,
        limit_use=use.limit_use,
        limit_words=spending.limit_words(use.limit_use),
        notes=notes,
        turns=[_turn(entry, private(entry)) for entry in used.entries],
    )


def _matches(question: Question, sessions: Sessions, in_use: Sessions) -> list[bytes]:
    """Return the key of the session that is meant, or of several of which the latest is meant.

    A session is found as `shunt pin` finds it. But a project or a folder that has no session in
    use stands for all its ended ones.
    """
    wanted, own_id = question.session.strip(), question.session_id.strip()
    if own_id and not wanted:
        if digest(own_id.encode()) not in sessions:
            raise NoSuchSession("this session has had no turn through the gateway")
        return [digest(own_id.encode())]
    found = finding.matching(sessions, sessions, wanted, question.folder)
    is_by_id = found == finding.matching(sessions, {}, wanted, question.folder)
    candidates = found if is_by_id else [key for key in found if key in in_use]
    if not found or len(candidates) > 1:
        matches = [sessions[key] for key in candidates]
        message = finding.why_not_one(matches, list(sessions.values()), wanted)
        raise SeveralSessions(message) if matches else NoSuchSession(message)
    return candidates or found


def _notes(used: queries.SessionUse) -> Iterator[str]:
    """Yield the sentences that say what the session's figures leave out or estimate."""
    use = used.use
    if use.subscription:
        yield spending.AT_LIST_PRICES
    if use.unpriced_turns:
        yield spending.unpriced_note(use.unpriced_turns)
    if use.estimated_turns:
        yield spending.estimated_note(use.estimated_turns)
    if use.turns > MAX_TURNS:
        yield f"The sums count every turn, but only the last {MAX_TURNS:,} are listed."


def _turn(entry: TimelineEntry, private: Private) -> WhyTurn:
    """Return a ledger's entry as the report lists it, with the details in `private` added."""
    miss = None
    if entry.miss:
        detail = entry.miss.detail
        if private.names:
            detail = f"{detail.removesuffix('.')} ({', '.join(private.names)})."
        miss = WhyMiss(entry.miss.cause, entry.miss.tokens, entry.miss.dollars, detail)
    return WhyTurn(
        number=entry.n,
        at=entry.at,
        model=entry.backend or entry.target,
        source=entry.source,
        agent=entry.agent,
        status=entry.status,
        cost=entry.cost,
        prompt=entry.prompt,
        output=entry.output,
        cache_read=entry.cache_read,
        cache_write=entry.cache_write,
        request_id=entry.request_id,
        error=_error(entry, private.error_text) if entry.has_failed else None,
        error_type=entry.error_type,
        miss=miss,
    )


def _error(entry: TimelineEntry, text: str) -> str:
    """Return what a failed turn met: the provider's own words if they are kept, or its code."""
    said = f'"{text}"' if text else entry.error_type
    if entry.error_status:
        refusal = f"{entry.upstream} answered {entry.error_status}"
        return f"{refusal}: {said}" if said else refusal
    if said:
        return f"The answer from {entry.upstream} ended in an error: {said}"
    return words.reason(entry).sentence


def why_lines(why: Why) -> Iterator[str]:
    """Yield the report as lines for a terminal."""
    name = f"{why.project} {why.session}".strip()
    heading = (name, counted(why.turn_count, "turn"), _spend(why), why.limit_words)
    yield printable("   ".join(heading).rstrip(), 300)
    if why.spend:
        yield ""
        yield from spending.parts_lines(why.parts, rewrites=why.misses, spared=why.keep_warm_spared)

    missed = [(turn, turn.miss) for turn in why.turns if turn.miss]
    missed.sort(key=lambda pair: -(pair[1].dollars or 0))
    rows = [(turn, f"{_extra(miss)}  {miss.detail}") for turn, miss in missed[:MISSES_SHOWN]]
    yield from _section("Costliest misses", rows, len(missed))

    failed = [turn for turn in why.turns if turn.error]
    rows = [(turn, _with_request_id(turn)) for turn in failed[-FAILURES_SHOWN:]]
    yield from _section("Failed turns", rows, len(failed))
    yield from spending.note_lines(why.notes)


def _spend(why: Why) -> str:
    """Return the session's spend, with what was paid kept apart from a subscription's use."""
    if not why.subscription:
        return dollars(why.spend)
    covered = f"{dollars(why.subscription)} of subscription use"
    return f"{dollars(why.paid)} paid, and {covered}" if why.paid else covered


def _extra(miss: WhyMiss) -> str:
    """Return what a miss cost: in dollars, or in tokens if it has no price."""
    return counted(miss.tokens, "token") if miss.dollars is None else f"+{dollars(miss.dollars)}"


def _with_request_id(turn: WhyTurn) -> str:
    """Return a failed turn's error, followed by the upstream's request id if there is one."""
    return f"{turn.error} (request {turn.request_id})" if turn.request_id else f"{turn.error}"


def _section(title: str, rows: list[tuple[WhyTurn, str]], count: int) -> Iterator[str]:
    """Yield a title and a line for each of `rows`, which are some of `count` such turns."""
    if not rows:
        return
    yield ""
    yield title
    today = date.fromtimestamp(time.time())
    are_of_today = all(date.fromtimestamp(turn.at) == today for turn, _ in rows)
    width = max(len(str(turn.number)) for turn, _ in rows)
    for turn, text in rows:
        when = time.strftime("%H:%M" if are_of_today else "%F %H:%M", time.localtime(turn.at))
        yield printable(f"  turn {turn.number:<{width}}  {when}  {text}", 2000)
    if count > len(rows):
        yield f"  and {count - len(rows):,} more, which --json lists"
