"""Finds and explains the cache miss of a turn, once its answer is over.

To name a cause takes the conversation's previous request. So the body of each conversation's last
request is kept, as a reference to the bytes that were sent: nothing is copied, hashed or parsed
unless the next turn misses. Bodies stay in memory only, and within a limit. Without one, as after
a restart, a miss gets only the causes that the model of the prompt cache shows.
"""

from collections import OrderedDict
from typing import NamedTuple

from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.upstreams import Account
from shunt_trio.cost.causes import Detour, Finding, Switch, find_miss
from shunt_trio.cost.changes import first_change
from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.pauses import ENDLESS
from shunt_trio.cost.prompt_cache import LastTurn, NotKept, PromptCache
from shunt_trio.inbound.relayed_responses import NAMELESS_SESSION
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.report.misses import describe
from shunt_trio.routing.base import Key, Source, Turn, whole_session
from shunt_trio.routing.caching import Cached
from shunt_trio.routing.state.table import SessionTable
from shunt_trio.wire.hints import COMPACTION, account_of

MAX_BYTES = 32 << 20  # of all bodies; the conversation that has waited longest loses its own first
MAX_BODIES = 256
LARGEST_BODY = 8 << 20  # to compare larger ones would hold up other streams
COSTLY_DOLLARS = 0.10  # the status line shows a miss from this price on


class _Signer(NamedTuple):
    """Tells one credential from another, and holds no secret."""

    account: str | None  # its name in the config; None if the credential is the client's
    checksum: int


class _LastRequest(NamedTuple):
    """What is remembered of a history's last request, also when its body has gone."""

    model: str  # the id that it asked for
    cache: PromptCache  # of the conversation under that id
    upstream: str
    signer: _Signer
    slept: float  # `clock.slept` when it ended
    answered_at: float  # when its answer began, from which time on its prompt could be read
    stood_in_for: str | None  # the target that its router had chosen, if the other tier served
    was_summarised: bool = False  # the client has since had a summary of the history written


class _Body(NamedTuple):
    parts: list[memoryview]
    size: int
    sent_at: float


class MissFinder:
    """Remembers the last request of each history, whichever model id it asked for."""

    def __init__(self) -> None:
        self._last: SessionTable[_LastRequest] = SessionTable()
        self._bodies: OrderedDict[Key, _Body] = OrderedDict()  # oldest first
        self._size = 0
        self._costly: SessionTable[Miss] = SessionTable()

    def explain(self, record: TurnRecord, entry: TimelineEntry) -> Miss | None:
        """Return the miss of a finished turn, or None if it had none. Call once for each turn."""
        turn, miss = record.turn, self._find(record, entry)
        if miss and turn.wallet.is_guest:  # A guest's tools are not for the owner to read of.
            miss = replace(miss, names=())
        session = whole_session(turn.hints.session)
        shown = self._costly.get(session)
        if shown and not turn.is_side and not turn.hints.delegated and turn.history.is_human_turn:
            self._costly.drop(session)
            shown = None
        least = shown.dollars if shown and shown.dollars else COSTLY_DOLLARS
        if miss and miss.dollars and miss.dollars >= least:
            self._costly.put(session, miss)
        return miss

    def costly_miss(self, session: bytes) -> Miss | None:
        """Return a session's costliest miss since its last prompt, if that is worth showing."""
        return self._costly.get(whole_session(session))

    def _find(self, record: TurnRecord, entry: TimelineEntry) -> Miss | None:
        """Return a turn's miss, and keep its request for the sake of the next turn."""
        turn, served, key = record.turn, record.served, record.turn.history_key
        cached, previous = next(iter(record.facts(Cached)), None), self._last.get(key)
        if previous and _has_written_summary(record):
            self._last.put(key, previous._replace(was_summarised=True))
        # Conversations without an id cannot be told apart, so none has a known last turn.
        is_nameless = turn.is_nameless_child or turn.hints.session_id == NAMELESS_SESSION
        if served is None or cached is None or key is None or is_nameless:
            return None
        assert served.sent
        upstream, signer = served.backend.upstream.name, _signer(turn, served.account)
        this = _LastRequest(
            model=turn.model,
            cache=cached.cache,
            upstream=upstream,
            signer=signer,
            slept=clock.slept(),
            answered_at=served.began + served.seconds,
            stood_in_for=_stood_in_for(record),
        )
        body = _Body(served.sent.body, sum(map(len, served.sent.body)), turn.now)
        previous_body = self._drop_body(key)
        self._last.put(key, this)
        self._keep_body(key, body)

        has_asked = previous is not None and previous.model != this.model
        last = previous.cache.last_turn if previous and has_asked else cached.last
        if last is None:
            return None
        if previous and previous.answered_at > turn.now:
            return None  # The two ran side by side, so this one had no prefix of the other to read.

        def compare(miss: Finding) -> Finding:
            changed = miss
            if previous_body and body.size <= LARGEST_BODY:
                before, after = b"".join(previous_body.parts), b"".join(body.parts)
                changed = first_change(
                    miss,
                    before,
                    after,
                    has_longer_life=cached.prefix.life > last.prefix.life,
                    follows_summary=previous is not None and previous.was_summarised,
                )
            if changed.cause is Cause.COMPACTED or previous is None:
                return changed
            return _account_change(miss, previous, this) or changed

        found = find_miss(
            last,
            served.backend,
            cached.prompt,
            served.used,
            had_cache=cached.had_cache,
            compare=compare,
        )
        if found is None:
            return None
        if found.cause is Cause.EXPIRED and found.not_kept is None:
            found = replace(found, not_kept=_interruption(previous, this))
        if previous and has_asked:
            was_held = previous.cache.find(served.backend, cached.prompt) is not None
            found = replace(found, detour=Detour.ASKED, had_cache=found.had_cache or was_held)
        elif found.cause in (Cause.MODEL_CHANGED, Cause.ACCOUNT_CHANGED):
            has_returned = previous is not None and previous.stood_in_for == record.target
            detour = Detour.RETURNED if has_returned else _detour(found, last, record)
            found = replace(found, detour=detour)
        return describe(found, entry)

    def _keep_body(self, key: Key, body: _Body) -> None:
        """Keep a body, and let go of those that are over the limits or older than any cache."""
        if body.size > LARGEST_BODY:
            return
        self._bodies[key] = body
        self._size += body.size
        while self._bodies:
            oldest_key, oldest = next(iter(self._bodies.items()))
            has_room = self._size <= MAX_BYTES and len(self._bodies) <= MAX_BODIES
            if has_room and body.sent_at - oldest.sent_at <= ENDLESS:
                break
            self._drop_body(oldest_key)

    def _drop_body(self, key: Key) -> _Body | None:
        """Remove and return the request body that is kept under `key`, or None if there is none."""
        body = self._bodies.pop(key, None)
        self._size -= body.size if body else 0
        return body


def _signer(turn: Turn, account: Account | None) -> _Signer:
    """Return what tells whose cache a request used. A login keeps its cache with a new token."""
    if account:
        return _Signer(account.name, hash(account.key))
    identity = account_of(turn.request) if turn.hints.is_login else turn.hints.credential
    return _Signer(None, hash(identity))


def _account_change(miss: Finding, previous: _LastRequest, this: _LastRequest) -> Finding | None:
    """Return `miss` as a change of credential at one upstream, or None if there was none."""
    before, after = previous.signer, this.signer
    if before == after or previous.upstream != this.upstream:
        return None
    if before.account is None and after.account is None:
        switch = Switch.CLIENT_CREDENTIAL
    elif before.account and after.account and before.account != after.account:
        switch = Switch.POOL_ACCOUNT
    else:
        switch = Switch.CONFIGURED_KEY
    changed = replace(miss, cause=Cause.ACCOUNT_CHANGED, switch=switch)
    return replace(changed, before=before.account or "", after=after.account or "")


def _has_written_summary(record: TurnRecord) -> bool:
    """Return whether a request asked for a summary of its history, and got the whole of it."""
    turn, served = record.turn, record.served
    if not (turn.is_side and served and served.is_whole):
        return False
    system = turn.request.system
    kind = turn.hints.class_of(system[0].text) if system else turn.hints.request_class
    return kind == COMPACTION


def _stood_in_for(record: TurnRecord) -> str | None:
    """Return the target that a turn's router chose, if the other tier had to serve instead."""
    is_fallback = record.decision and record.decision.source is Source.FALLBACK
    return record.tiers.other(record.target) if record.tiers and is_fallback else None


def _detour(found: Finding, last: LastTurn, record: TurnRecord) -> Detour | None:
    """Return why a turn did not first try the last turn's backend or account.

    Returns None for a change of model that the turn's own reason explains, such as a router's.
    """
    if found.switch not in (None, Switch.UPSTREAM):
        return Detour.PASSED_OVER
    assert record.served
    chain = record.config.chain(record.target)
    ids = [backend.id for backend in chain]
    if last.holder not in ids or record.served.backend.id not in ids:
        return Detour.REROUTED if found.switch else None
    place = ids.index(last.holder)
    if ids.index(record.served.backend.id) < place:
        return Detour.RETURNED
    return Detour.OVER_BUDGET if record.turn.wallet.bars(chain[place]) else Detour.PASSED_OVER


def _interruption(previous: _LastRequest | None, this: _LastRequest) -> NotKept | None:
    """Return what ended keep-warm in a pause without giving it the time to note a reason."""
    if previous is None:
        return NotKept.RESTARTED
    return NotKept.SLEPT if previous.slept != this.slept else None
