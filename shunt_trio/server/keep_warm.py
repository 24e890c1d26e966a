"""Keep-warm: reading a paused conversation's prompt cache again, before it expires.

A read costs a small part of the write that would follow an expiry, and changes no answer. But it
spends the user's money unasked, so most of this is about when not to. `cost/keep_warm.py` has the
policy, which replay shares, and `refresh.py` sends one refresh. This module keeps the requests,
waits for their times, and adds the reasons to stop that only a running gateway has.

What is refreshed is the last request that the API accepted, so a turn that fails changes nothing.
After a turn that failed over, the request before it is kept too, and only the one whose backend and
account the next turn would try first is refreshed.

A request's bytes and its key are kept in memory only, and go as soon as refreshing stops. A login
is never kept, and never sent. Whenever a conversation gets no further refresh, the reason is noted
in the model of its prompt cache, to explain the miss that may follow.
"""

import math
from collections.abc import Callable, Collection, Iterator

import trio
from msgspec import Struct

from shunt_trio import clock
from shunt_trio.attempts.pools import Pools
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId
from shunt_trio.cost.keep_warm import Policy, Warming, why_not_kept
from shunt_trio.cost.prompt_cache import NotKept
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import LedgerRow
from shunt_trio.report.log import log
from shunt_trio.routing.base import Key, Source
from shunt_trio.routing.caching import Cached
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.server import faults, refresh
from shunt_trio.server.refresh import Refreshed, Result
from shunt_trio.text import duration, printable
from shunt_trio.upstream.call import Attempted
from shunt_trio.upstream.failures import Concern
from shunt_trio.upstream.sender import Sender
from shunt_trio.wire.request import Request

MAX_CONVERSATIONS = 32
MAX_BYTES = 64 << 20
MAX_PAUSES = 1024  # the most conversations whose pauses are timed at once
RETRY_SECONDS = 10  # after an error that may pass, or while a turn is running

_ROUNDING = 0.001  # seconds by which the two clocks may disagree that a time has come

Who = tuple[bytes, bytes]  # the digests of a session and of an agent


class Kept(Struct, eq=False):
    """A request that the API has accepted, and that can be sent again as a refresh."""

    key: Key  # of its conversation
    warming: Warming
    attempt: Attempted
    size: int  # in bytes
    target: ModelId  # the router's choice, even if the other tier stood in
    client: str | None  # the name of the caller's token
    credential: bytes  # a digest of the caller's credential
    slept: float  # `clock.slept` when it was accepted
    retry_at: float = 0.0
    has_failed: bool = False  # since its last hit
    is_refreshing: bool = False

    @property
    def due(self) -> float:
        """The time for the next try at a refresh."""
        return max(self.warming.due, self.retry_at)


class Surroundings(Struct, frozen=True):
    """What keep-warm needs from the rest of the gateway."""

    dispatcher: Callable[[], Dispatcher]  # of the config in force
    sender: Sender
    pools: Pools
    running: Collection[TurnRecord]  # a live view of the turns in progress
    is_over_budget: Callable[[], bool]
    enter: Callable[[LedgerRow], None]  # takes a refresh into the ledger, the metrics and the log
    changed: Callable[[Key], None]  # asks for a conversation's state to be saved


class KeepWarm:
    """Refreshes the caches of paused conversations, for as long as `run` runs."""

    def __init__(self, policy: Policy, surroundings: Surroundings) -> None:
        self.policy = policy
        self._around = surroundings
        # Each conversation's pause is timed to its end, also after refreshing has stopped.
        self._paused: dict[Who, tuple[Key, Warming]] = {}  # oldest first
        self._kept: dict[Who, list[Kept]] = {}  # oldest first; one or two for a conversation
        self._ended_at: dict[bytes, float] = {}  # by session
        self._is_closed = False
        self._wait = trio.CancelScope()

    @property
    def _config(self) -> Config:
        """The config that is in force now. A reload replaces it."""
        return self._around.dispatcher().config

    @property
    def problem(self) -> str | None:
        """Which backends get no refreshes at present and why, in words. None if all do."""
        now = clock.now()
        problems = [
            f"keep-warm is suspended for {printable(backend)}, and resumes in"
            f" {duration(misses.suspended_until - now)}: {misses.count} refreshes in a row missed,"
            f" and the last {misses.last}"
            for backend, misses in self.policy.suspended(now).items()
        ]
        return "; ".join(problems) or None

    # What the gateway tells it.

    def turn_ended(self, record: TurnRecord) -> float:
        """End a conversation's pause and start its next. Return the dollars that refreshes spared.

        A turn that the API did not accept does neither. Nor does one that the model has refused
        for safety: the gateway must not send that prompt again under the user's key.
        """
        turn, served = record.turn, record.served
        cached = next(iter(record.facts(Cached)), None)
        if served is None or served.stop_reason == "refusal":
            return 0.0
        is_compaction = turn.hints.request_class == b"compaction" and served.is_whole
        if not cached and not is_compaction:
            return 0.0
        who = (turn.hints.session, turn.hints.agent)
        spared = 0.0
        if who in self._paused:
            _, ended = self._paused[who]
            for kept in self._kept.get(who, ()):  # After a failover, an earlier one may be warm.
                if kept.warming.backend.id == served.backend.id:
                    ended = kept.warming
            spared = self.policy.resumed(ended, turn.now, served.backend, served.used.cache_read)
        if not cached:
            self._forget(who, NotKept.COMPACTED)
            return spared
        self._paused.pop(who, None)
        earlier = self._kept.pop(who, [])
        warming = Warming(cached.cache, served.backend, cached.prefix)
        cached.cache.not_kept = self._why_not_kept(record, warming)
        if cached.cache.not_kept is None:
            self._keep(who, record, warming, earlier)
        return spared

    def session_ended(self, session: bytes) -> None:
        """Stop refreshing a session's conversations."""
        for who in [who for who in self._paused if who[0] == session]:
            self._forget(who, NotKept.SESSION_ENDED)
        # Its last turn may be recorded only after this, so the time is kept for a while.
        ended = [*self._ended_at.items(), (session, clock.now())]
        self._ended_at = dict(ended[-MAX_CONVERSATIONS:])

    def reloaded(self, old: Config) -> None:
        """Let go of each request that the config in force, unlike `old`, would not send."""
        self.policy.forget_misses()
        config = self._config
        for who, kept in self._all_kept():
            if not config.server.keep_warm:
                self._stop(who, kept, NotKept.TURNED_OFF)
            elif not _is_still_allowed(old, config, kept.warming, kept.client):
                self._stop(who, kept, NotKept.RELOADED)

    def close(self) -> None:
        """Begin no more refreshes. `run` returns once those under way are in the ledger."""
        self._is_closed = True
        self._wait.cancel()

    # Which requests are kept.

    def _why_not_kept(self, record: TurnRecord, warming: Warming) -> NotKept | None:
        """Return why the prefix that a turn has just left gets no refresh, or None if it may."""
        turn, hints, config = record.turn, record.turn.hints, self._config
        backend = warming.backend
        if not config.server.keep_warm:
            return NotKept.TURNED_OFF
        if not hints.session:
            return NotKept.OTHER_CLIENT
        if turn.wallet.is_guest:
            return NotKept.GUEST
        if backend.is_passthrough and hints.is_login:
            return NotKept.LOGIN
        awaits_tool = record.stop_reason == "tool_use"
        reason = why_not_kept(hints, backend, warming.prefix, awaits_tool=awaits_tool)
        if reason:
            return reason
        if not turn.wallet.spends_own_key(backend):
            return NotKept.UNPRICED
        if turn.now <= self._ended_at.get(hints.session, -math.inf):
            return NotKept.SESSION_ENDED
        if not _is_still_allowed(record.config, config, warming, record.client):
            return NotKept.RELOADED
        return None

    def _keep(self, who: Who, record: TurnRecord, warming: Warming, earlier: list[Kept]) -> None:
        """Keep a turn's request. `earlier` are the conversation's requests that were kept."""
        turn, attempt = record.turn, record.served
        assert turn.conversation_key and attempt and attempt.sent
        if len(self._paused) >= MAX_PAUSES:
            self._forget(next(iter(self._paused)), NotKept.NO_ROOM)
        self._paused[who] = (turn.conversation_key, warming)
        target = self._target_to_return_to(record)
        kept = Kept(
            turn.conversation_key,
            warming,
            attempt,
            sum(map(len, attempt.sent.body)),
            target,
            record.client,
            turn.hints.credential,
            clock.slept(),
        )
        # If this turn failed over, the next may well return to where an earlier one was served.
        passed_over = [
            each
            for each in earlier
            if (each.key, each.target, each.credential) == (kept.key, target, kept.credential)
            and each.warming.backend.id != warming.backend.id
            and not turn.hints.compacted
        ]
        self._kept[who] = [*passed_over[:1], kept]
        while len(self._kept) > MAX_CONVERSATIONS or self._size() > MAX_BYTES:
            oldest = next(iter(self._kept))
            self._stop(oldest, self._kept[oldest][0], NotKept.NO_ROOM)
        due = trio.current_time() + kept.due - clock.now()
        if due < self._wait.deadline:
            self._wait.deadline = due

    def _target_to_return_to(self, record: TurnRecord) -> ModelId:
        """Return the target that served a turn, unless it only stood in for a tier in trouble.

        One that stood in because of the history, as for an image, will do so on the next turn too.
        """
        tiers, decision, turn = record.tiers, record.decision, record.turn
        if not (tiers and decision and decision.source is Source.FALLBACK):
            return record.target
        chosen = tiers.other(record.target)
        has_failed = any(
            each.failure and each.failure.concern is not Concern.CONVERSATION
            for each in record.attempts
        )
        chain, other = record.config.chain(chosen), record.config.chain(record.target)
        is_out = self._around.pools.is_better_left(chain, other, turn.hints.credential, turn.now)
        return chosen if has_failed or is_out else record.target

    def _size(self) -> int:
        """Return the total size in bytes of the requests that are kept for refreshing."""
        return sum([kept.size for requests in self._kept.values() for kept in requests])

    def _all_kept(self) -> list[tuple[Who, Kept]]:
        """Return every request that is kept for refreshing, each with its conversation."""
        return [(who, kept) for who, requests in self._kept.items() for kept in requests]

    def _stop(self, who: Who, kept: Kept, reason: NotKept) -> None:
        """Let go of a request, unless a later turn has replaced it, and note the reason."""
        requests = self._kept.get(who, [])
        if kept not in requests:
            return
        requests.remove(kept)
        if not requests:
            del self._kept[who]
        if kept.warming is self._paused[who][1]:
            kept.warming.cache.not_kept = reason
            self._around.changed(kept.key)

    def _forget(self, who: Who, reason: NotKept) -> None:
        """Stop refreshing a conversation, and stop timing its pause."""
        for kept in list(self._kept.get(who, ())):
            self._stop(who, kept, reason)
        self._paused.pop(who, None)

    # When they are sent.

    async def run(self) -> None:
        """Send each refresh when it is due, until `close` is called."""
        async with trio.open_nursery() as refreshes:
            while not self._is_closed:
                self._wait = trio.CancelScope()
                now = clock.now() + _ROUNDING
                for who, kept, request in self._due(now):
                    kept.is_refreshing = True
                    refreshes.start_soon(self._refresh, who, kept, request)
                for who, (key, warming) in list(self._paused.items()):
                    if now >= warming.abandoned_at:
                        self._forget(who, NotKept.HORIZON)
                        self.policy.abandoned(warming)
                        self._around.changed(key)
                self._schedule()
                with self._wait:
                    await trio.sleep_forever()

    def _schedule(self) -> None:
        """Have `run` wake at the next time that something is due."""
        times = [warming.abandoned_at for _, warming in self._paused.values()]
        times += [kept.due for _, kept in self._all_kept() if not kept.is_refreshing]
        self._wait.deadline = trio.current_time() + min(times, default=math.inf) - clock.now()

    def _due(self, now: float) -> Iterator[tuple[Who, Kept, Request]]:
        """Yield the refreshes to send now, and stop or put off the others that are due."""
        for who, kept in self._all_kept():
            if kept.is_refreshing or now < kept.due:
                continue
            reason = self._why_stop(kept, now)
            if reason:
                self._stop(who, kept, reason)
            elif self._has_running_turn(who):
                # If the API accepts that turn, it renews the cache by itself.
                kept.retry_at = now + RETRY_SECONDS
            elif not self._goes_first(kept, now):
                self._stop(who, kept, NotKept.FAILED if kept.has_failed else NotKept.ELSEWHERE)
            else:
                request = refresh.as_refresh(kept.attempt)
                if request:
                    yield who, kept, request
                else:
                    self._stop(who, kept, NotKept.UNSUPPORTED_REQUEST)

    def _why_stop(self, kept: Kept, now: float) -> NotKept | None:
        """Return why a refresh that is due should not be sent, or None if it should."""
        if clock.slept() != kept.slept:
            return NotKept.SLEPT
        if self._around.is_over_budget():
            return NotKept.BUDGET
        reason = self.policy.why_stop(kept.warming, now)
        return NotKept.FAILED if reason is NotKept.TOO_LATE and kept.has_failed else reason

    def _goes_first(self, kept: Kept, now: float) -> bool:
        """Return whether a turn would now try the backend and account of `kept` first."""
        dispatcher, pools, config = self._around.dispatcher(), self._around.pools, self._config
        targets = dispatcher.next_targets(kept.key, now)
        if kept.target not in targets and len(targets) != 1:
            return False  # A reload has changed the router.
        target = kept.target if kept.target in targets else targets[0]
        tiers = dispatcher.tiers(kept.key.model)
        chain = config.chain(target)
        if tiers and target in tiers and tiers.other(target) in targets:
            other = config.chain(tiers.other(target))
            if pools.is_better_left(chain, other, kept.credential, now):
                chain = other
        backend = pools.in_order(chain, kept.credential, now)[0]
        if backend.id != kept.warming.backend.id:
            return False
        threshold = config.server.pool.hard_threshold
        return pools.accounts(backend, kept.key.session, threshold, now)[0] == kept.attempt.account

    def _has_running_turn(self, who: Who) -> bool:
        """Return whether the conversation has a turn or a compaction in progress."""
        turns = (record.turn for record in self._around.running)
        return any(
            (turn.hints.session, turn.hints.agent) == who
            and not turn.is_probe
            and (not turn.is_side or turn.hints.request_class == b"compaction")
            for turn in turns
        )

    async def _refresh(self, who: Who, kept: Kept, request: Request) -> None:
        """Send one refresh. A turn neither waits for it nor cancels it: it is paid for anyway."""
        began, tokens = clock.now(), kept.warming.prefix.cached
        around, config, last = self._around, self._config, kept.attempt
        refreshed = refresh.unanswered(tokens)  # This stands if the gateway stops meanwhile.
        try:
            may_gzip = around.pools.cooldowns.allows_gzip(last.backend.upstream, began)
            try:
                refreshed = await refresh.send(
                    around.sender, config, last, request, tokens, may_gzip=may_gzip
                )
            finally:
                around.enter(refresh.row_for(config, kept.key, last, refreshed))
        except Exception as error:  # This task must not take the process with it.
            faults.log_fault(error)
            refreshed = Refreshed(Result.REFUSED, 500)
        kept.is_refreshing = False
        self._learn(who, kept, refreshed, began)
        self._schedule()

    def _learn(self, who: Who, kept: Kept, refreshed: Refreshed, began: float) -> None:
        """Renew the prefix, plan a retry or stop refreshing, according to how a refresh went."""
        now = clock.now()
        kept.has_failed = refreshed.result is not Result.HIT
        match refreshed.result:
            case Result.HIT:
                self.policy.hit(kept.warming, began)
                self._around.changed(kept.key)
            case Result.TRY_AGAIN:
                kept.retry_at = now + max(refreshed.retry_in or 0, RETRY_SECONDS)
                if kept.retry_at > kept.warming.deadline:
                    self._stop(who, kept, NotKept.FAILED)
            case Result.REFUSED:
                self._stop(who, kept, NotKept.FAILED)
            case Result.MISSED:
                self._stop(who, kept, NotKept.MISSED)
                if self.policy.missed(kept.warming.backend, refreshed.how, now):
                    log.warning("%s", self.problem)


def _is_still_allowed(old: Config, new: Config, warming: Warming, client: str | None) -> bool:
    """Return whether a reload has left the upstream, its keys and the caller's rights alone."""
    if new is old:
        return True
    upstream = warming.backend.upstream
    is_same_upstream = new.upstreams.get(upstream.name) == upstream
    return is_same_upstream and _rights(old, client) == _rights(new, client)


def _rights(config: Config, client: str | None) -> object:
    """Return all that a config says about the caller with this token's name, for comparison."""
    auth = config.server.auth
    if auth is None:
        return None
    return (config.tokens.get(client), auth.models.get(client)) if client else ()
