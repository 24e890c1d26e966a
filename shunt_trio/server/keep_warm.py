"""Keep-warm: reading a paused conversation's prompt cache again, before it expires.

A read costs a small part of the write that would follow an expiry, and changes no answer. But it
spends the user's money unasked, so most of this is about when not to. `cost/pauses.py` says for how
long it pays.

A request's bytes and its key are kept in memory only, and go as soon as refreshing stops. A
subscription's login is never kept, and never sent.
"""

import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import httpx
import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Backend
from shunt_trio.cost.pauses import ENDLESS, INTERVAL, Pause, Pauses, rewrite_cost
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.rows import Bill, Entry, Figures, Purpose, Row
from shunt_trio.net.client import Cut, TooSlow, WaitLimits
from shunt_trio.report.log import log
from shunt_trio.routing.base import Key, Turn
from shunt_trio.server import faults
from shunt_trio.text import dollars, printable, short_id
from shunt_trio.upstream.call import Attempted
from shunt_trio.upstream.credentials import signed
from shunt_trio.wire.markers import SHORT_LIFE
from shunt_trio.wire.monitor import Ending, usage_of
from shunt_trio.wire.rawjson import members, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage

if TYPE_CHECKING:
    from shunt_trio.server.gateway import Gateway

MAX_CONVERSATIONS = 32
MAX_BYTES = 64 << 20
MAX_PAUSES = 1024  # that are being timed
MISSES_IN_A_ROW = 2
MARGIN_SECONDS = 15  # for a refresh to reach the provider before the cache expires
REFRESH_SECONDS = 60
MAX_ANSWER_BYTES = 1 << 20

_ROUNDING = 0.001  # seconds by which the two clocks may disagree that a time has come

Who = tuple[bytes, bytes]  # the digests of a session and of an agent


class Paused(Struct):
    """A conversation between two turns."""

    key: Key
    backend: Backend
    tokens: int
    since: float  # the start of its last turn
    warmed_at: float  # the same, or that of the last refresh
    slept: float
    last: Attempted | None  # its request; None once refreshing has stopped
    refreshes: int = 0
    is_refreshing: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.last.sent.body)) if self.last and self.last.sent else 0


class _Options(Struct):
    type: str = ""
    format: Raw = Raw()


class KeepWarm:
    def __init__(self, gateway: "Gateway") -> None:
        self.pauses = Pauses()
        self.problem: str | None = None  # why it is off until a reload
        self._gateway = gateway
        self._paused: dict[Who, Paused] = {}  # oldest first
        self._warm: dict[Who, Paused] = {}  # those of them that are being refreshed
        self._ended_at: dict[bytes, float] = {}
        self._misses = 0
        self._is_closed = False
        self._wait = trio.CancelScope()

    def turn_began(self, turn: Turn) -> Paused | None:
        """Gives the pause that the turn ends."""
        who = (turn.hints.session, turn.hints.agent)
        if turn.is_probe or who not in self._paused:
            return None
        if turn.is_side and turn.hints.request_class != b"compaction":
            return None
        return self._forget(who)

    def turn_ended(self, record: Record, ended: Paused | None) -> float:
        """Start on the next pause. Gives the dollars that refreshes in the `ended` one spared."""
        turn, served = record.turn, record.served
        if served and self._may_keep(record):
            self._keep(record, served.backend, served.used)
        if ended is None:
            return 0.0
        pause, read = Pause(min(turn.now - ended.since, ENDLESS), ended.tokens), 0
        if served and pause.is_bridged(ended.refreshes):
            if served.backend.place == ended.backend.place:
                read = min(served.used.cache_read, ended.tokens)
            pause = replace(pause, share_read=read / ended.tokens)
        self.pauses.add(pause)
        return rewrite_cost(ended.backend.prices, read)

    def session_ended(self, session: bytes) -> None:
        """Its last turn may be recorded only after this, so the time is kept for a while."""
        for who in [who for who in self._paused if who[0] == session]:
            self._forget(who)
        self._ended_at = dict(
            [*self._ended_at.items(), (session, clock.now())][-MAX_CONVERSATIONS:]
        )

    def reloaded(self) -> None:
        """A request is not sent again to an upstream, or with a key, that the config has lost."""
        self.problem, self._misses = None, 0
        config = self._gateway.runtime.config
        for who, paused in list(self._warm.items()):
            upstream = paused.backend.upstream
            if not config.server.keep_warm or config.upstreams.get(upstream.name) != upstream:
                self._stop(who)

    def _may_keep(self, record: Record) -> bool:
        turn, hints, served = record.turn, record.turn.hints, record.served
        assert served
        backend, usage = served.backend, served.used
        is_work = hints.from_claude_code and hints.session and not turn.is_side
        is_attended = not hints.is_unattended and not hints.delegated
        return bool(
            is_work
            and self._gateway.runtime.config.server.keep_warm
            and backend.is_claude
            and turn.wallet.spends_own_key(backend)
            and served.ending in (None, Ending.COMPLETED)
            and (is_attended or record.stop_reason == "tool_use")
            and usage.prompt > usage.input
            and not usage.is_estimate
            and turn.cache_life == SHORT_LIFE
            and turn.now > self._ended_at.get(hints.session, -math.inf)
        )

    def _keep(self, record: Record, backend: Backend, usage: Usage) -> None:
        turn = record.turn
        who, last = (turn.hints.session, turn.hints.agent), record.served
        assert last and turn.conversation_key
        if who in self._paused:  # turns that overlapped
            self._forget(who)
        elif len(self._paused) >= MAX_PAUSES:
            self._forget(next(iter(self._paused)))
        tokens = usage.prompt - usage.input
        paused = self._paused[who] = Paused(
            turn.conversation_key, backend, tokens, last.began, last.began, clock.slept(), None
        )
        is_current = self._gateway.runtime.config.upstreams.get(backend.upstream.name)
        if not self.problem and is_current == backend.upstream:
            paused.last, self._warm[who] = last, paused
        while len(self._warm) > MAX_CONVERSATIONS or (
            sum([each.size for each in self._warm.values()]) > MAX_BYTES
        ):
            self._stop(next(iter(self._warm)))
        due = trio.current_time() + last.began + INTERVAL - clock.now()
        if due < self._wait.deadline:
            self._wait.deadline = due

    def _stop(self, who: Who) -> None:
        if paused := self._warm.pop(who, None):
            paused.last = None

    def _forget(self, who: Who) -> Paused:
        self._stop(who)
        return self._paused.pop(who)

    def close(self) -> None:
        """No more refreshes begin, and `run` returns once those under way are in the ledger."""
        self._is_closed = True
        self._wait.cancel()

    async def run(self) -> None:
        async with trio.open_nursery() as refreshes:
            while not self._is_closed:
                self._wait = trio.CancelScope()
                now = clock.now() + _ROUNDING
                for who, paused in list(self._paused.items()):
                    if now - paused.since >= ENDLESS:
                        self._forget(who)
                        self.pauses.add(Pause(ENDLESS, paused.tokens))
                        self._gateway.saving.changed()
                    elif paused.last and not paused.is_refreshing and now >= _due(paused):
                        if request := self._next_refresh(paused, now):
                            paused.is_refreshing = True
                            refreshes.start_soon(self._refresh, who, paused, paused.last, request)
                        else:
                            self._stop(who)
                self._schedule()
                with self._wait:
                    await trio.sleep_forever()

    def _schedule(self) -> None:
        times = [paused.since + ENDLESS for paused in self._paused.values()]
        times += [_due(paused) for paused in self._warm.values() if not paused.is_refreshing]
        self._wait.deadline = trio.current_time() + min(times, default=math.inf) - clock.now()

    def _next_refresh(self, paused: Paused, now: float) -> Request | None:
        """None if there is to be none."""
        may_have_expired = now - paused.warmed_at > SHORT_LIFE - MARGIN_SECONDS
        if may_have_expired or clock.slept() != paused.slept:
            return None
        if any(window.used >= 1 for window in self._gateway.budget()):
            return None
        if paused.refreshes >= self.pauses.horizon(paused.backend.prices):
            return None
        runtime = self._gateway.runtime
        chains = map(runtime.config.chain, runtime.dispatcher.next_targets(paused.key, now))
        if not any(each.place == paused.backend.place for chain in chains for each in chain):
            return None  # a pin by hand or a reload has sent the next turn elsewhere
        assert paused.last and paused.last.sent
        return _as_refresh(Request(members(b"".join(paused.last.sent.body))))

    async def _refresh(self, who: Who, paused: Paused, last: Attempted, request: Request) -> None:
        """The next turn neither waits for it nor cancels it, since it is paid for either way."""
        began = clock.now()
        # If no answer comes in time, or before the gateway stops, the read is still likely billed.
        status, usage = 504, Usage(cache_read=paused.tokens, is_estimate=True)
        try:
            try:
                with suppress(TooSlow, Cut):
                    status, usage = await self._send(last, request)
            finally:
                self._enter(paused, last, status, usage)
        except Exception as error:  # this task must not take the process with it
            faults.log_fault(error)
            status, usage = 500, Usage()
        paused.is_refreshing = False
        if why := _why_missed(status, usage):
            self._missed(who, paused, why)
        else:
            self._misses, paused.refreshes, paused.warmed_at = 0, paused.refreshes + 1, began
            conversation = self._gateway.state.conversations.get(paused.key)
            last_turn = conversation.cache.last_turn if conversation else None
            if conversation and last_turn and self._paused.get(who) is paused:
                conversation.cache.renew(last_turn.prefix, began)
                self._gateway.saving.changed(paused.key)
        self._schedule()

    def _missed(self, who: Who, paused: Paused, why: str) -> None:
        if self._paused.get(who) is paused:
            self._stop(who)
        self._misses += 1
        if self._misses >= MISSES_IN_A_ROW and not self.problem:
            self.problem = f"keep-warm is off until a reload: two refreshes missed; the last {why}"
            log.warning("%s", self.problem)
            for each in list(self._warm):
                self._stop(each)

    async def _send(self, last: Attempted, request: Request) -> tuple[int, Usage]:
        assert last.sent
        upstream, http = last.backend.upstream, self._gateway.sender.http
        headers = signed(last.sent.headers, upstream, last.account)
        address, wait_limits = (
            upstream.base_url + last.sent.path,
            WaitLimits(*[REFRESH_SECONDS] * 2),
        )
        try:
            incoming = await http.call(
                upstream.network, address, headers, request.parts(), wait_limits, "POST"
            )
            try:
                body = await incoming.read_all(REFRESH_SECONDS, MAX_ANSWER_BYTES)
            finally:
                await incoming.aclose()
        except httpx.TransportError:
            return 502, Usage()
        return incoming.status, usage_of(body, Usage())

    def _enter(self, paused: Paused, last: Attempted, status: int, usage: Usage) -> None:
        gateway, backend = self._gateway, paused.backend
        model, account = printable(backend.model), last.account.name if last.account else ""
        usage = replace(usage, cache_creation_1h=usage.cache_creation_1h or 0)
        bill = Bill(Purpose.REFRESH, model, backend.upstream.name, account, Payer.KEY, usage)
        figures = Figures(is_refresh=True)
        figures.take_amounts([bill.priced(gateway.runtime.config)])
        cost = figures.baseline = figures.cost  # or it would count against routing's saving
        entry = Entry(
            n=0,
            at=round(time.time(), 1),
            target=model,
            status=status,
            prompt=usage.prompt,
            output=usage.output,
            cost=cost,
            baseline=cost,
            estimated=usage.is_estimate,
        )
        gateway.enter(
            Row(paused.key.session, printable(paused.key.model), False, entry, figures, [bill])
        )
        gateway.metrics.add_refresh(gateway.runtime.config, paused.key.model, entry)
        log.info(
            "refresh backend=%s status=%d cached=%d written=%d cost=%s session=%s",
            *(model, status, usage.cache_read, usage.cache_creation, dollars(cost, 4)),
            short_id(paused.key.session),
        )


def _due(paused: Paused) -> float:
    return paused.warmed_at + INTERVAL


def _why_missed(status: int, usage: Usage) -> str | None:
    """None for a refresh that only read the cache."""
    if status != 200:
        return f"failed with status {status}"
    if usage.output:  # a proxy may take `max_tokens: 0` for no limit
        return "was answered in full"
    return None if usage.cache_read and not usage.cache_creation else "found no cache to read"


def _as_refresh(request: Request) -> Request | None:
    """None for a request that the API would refuse with `max_tokens: 0`."""
    thinking, choice, output = (
        view(request.raw(name), _Options) or _Options()
        for name in ("thinking", "tool_choice", "output_config")
    )
    is_refused = thinking.type == "enabled" or choice.type in ("any", "tool") or output.format
    if is_refused or request.fields.keys() & {"compaction", "thread"}:
        return None
    return request.replace(max_tokens=0, stream=None)
