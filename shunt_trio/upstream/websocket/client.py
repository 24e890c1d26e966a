"""Sends a turn over its conversation's WebSocket, or says that it must go over HTTP."""

from collections.abc import Callable
from enum import StrEnum, auto
from functools import partial

import httpx
from msgspec import Struct

from shunt_trio import clock
from shunt_trio.config.upstreams import Upstream
from shunt_trio.net.client import HttpClient, Incoming, WaitLimits
from shunt_trio.net.transport import ACKNOWLEDGE_SECONDS
from shunt_trio.net.websocket import HandshakeFailed, WebSocket
from shunt_trio.upstream.call import RESPONSES, Call, Caller, Outbound, by_size
from shunt_trio.upstream.websocket.continuation import Body
from shunt_trio.upstream.websocket.exchange import NotBegun, SocketRequest, Stale
from shunt_trio.upstream.websocket.pool import Line, SocketKey, SocketPool
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.hints import digest

# A socket that has been silent for longer may have died unnoticed, and is tested before it is used.
TRUSTED_SECONDS = 5
COOLDOWN_SECONDS = 300  # of HTTP only, after a new socket has failed
MAX_COOLDOWNS = 256

# The headers that say who is asking, and for which version of the API. Others vary with the turn.
_IDENTIFYING = (b"authorization", b"openai-")


class Sent(StrEnum):
    """How a turn went to an upstream that has `websocket = true`."""

    CONTINUED = auto()  # only its new items, on a WebSocket
    WHOLE = auto()  # everything, on a WebSocket
    HTTP = auto()


class SocketTurn(Fact):
    """An attempt that was meant for a WebSocket."""

    upstream: str
    sent: Sent
    trouble: str  # If this attempt began a cooldown, the reason.


class _Job(Struct):
    """What one call is to send, and how it has gone so far."""

    key: SocketKey
    upstream: Upstream
    address: str
    headers: Headers
    limits: WaitLimits
    size: int
    identity: bytes
    on_sent: Callable[[], None]
    sent: Sent = Sent.HTTP
    trouble: str = ""


class SocketClient:
    """Sends turns over WebSockets. It outlives a reload, and works while its `pool` is running."""

    def __init__(self, http: HttpClient) -> None:
        self.pool = SocketPool()
        self._http = http
        self._http_only_until: dict[bytes, float] = {}  # by a line's identity

    async def call(
        self,
        call: Call,
        upstream: Upstream,
        request: Outbound,
        headers: Headers,
        on_sent: Callable[[], None],
    ) -> Incoming | None:
        """Send `request` with these signed `headers`, or return None if it must go over HTTP.

        Like `HttpClient.call`, it calls `on_sent` when the whole request has been sent, and it
        raises `httpx.TransportError` or `TooSlow`.
        """
        is_step = call.conversation and call.caller is Caller.CLIENT
        if not is_step or request.path.partition("?")[0] != RESPONSES:
            return None
        address = upstream.base_url + request.path
        identifying = [pair for pair in headers if pair[0].startswith(_IDENTIFYING)]
        job = _Job(
            key=SocketKey(call.owner, call.conversation, upstream.name),
            upstream=upstream,
            address=address,
            headers=headers,
            limits=call.wait_limits,
            size=sum(map(len, request.body)),
            identity=digest(repr((address, identifying)).encode()),
            on_sent=on_sent,
        )
        try:
            if clock.now() < self._http_only_until.get(job.identity, 0):
                return None
            body = await by_size(job.size, lambda: Body.parse(request.body))
            return await self._send(job, body) if body else None
        finally:
            call.facts.append(SocketTurn(upstream.name, job.sent, job.trouble))

    async def _send(self, job: _Job, body: Body) -> Incoming | None:
        """Reserve the conversation's socket, and hold it until the answer is over."""
        if not self.pool.reserve(job.key):
            return None
        release, exchange = partial(self.pool.release, job.key), None
        try:
            exchange = await self._begin_on_any_line(job, body)
        finally:
            if not exchange:
                await release(None)
        if not exchange:
            job.sent = Sent.HTTP
            return None
        return await exchange.response(release, is_streamed=body.is_streamed)

    async def _begin_on_any_line(self, job: _Job, body: Body) -> SocketRequest | None:
        """Send the turn on the kept socket, or else on a new one. Return None if neither works."""
        kept = await self.pool.take(job.key, job.upstream, job.identity)
        if kept:
            try:
                return await _begin(job, body, kept)
            except Stale:
                pass
            except NotBegun:
                return None
        try:
            transport = self._http.transport_for(job.upstream.network)
            socket = await WebSocket.connect(transport, job.address, job.headers)
            return await _begin(job, body, Line(socket, job.upstream, job.identity))
        except (HandshakeFailed, NotBegun) as error:
            self._cool_down(job, str(error))
            return None
        except httpx.ReadError as error:  # The client's retry must not meet the same fate.
            self._cool_down(job, str(error))
            raise

    def _cool_down(self, job: _Job, trouble: str) -> None:
        """Use HTTP for a while, so that an upstream without WebSockets does not slow every turn."""
        job.trouble = trouble
        self._http_only_until.pop(job.identity, None)
        self._http_only_until[job.identity] = clock.now() + COOLDOWN_SECONDS
        if len(self._http_only_until) > MAX_COOLDOWNS:
            del self._http_only_until[next(iter(self._http_only_until))]


async def _begin(job: _Job, body: Body, line: Line) -> SocketRequest:
    """Send `body` on `line`, and wait until its answer begins. If that fails, close the socket."""
    socket = line.socket
    try:
        is_trusted = clock.now() - socket.heard_at <= TRUSTED_SECONDS
        if not is_trusted and not await socket.check_alive(ACKNOWLEDGE_SECONDS):
            raise NotBegun("the WebSocket did not answer a ping")
        frame, sending = await by_size(job.size, lambda: body.frame(line.previous))
        job.sent = Sent.CONTINUED if sending.is_continued else Sent.WHOLE
        exchange = SocketRequest(line, sending, job.limits)
        await exchange.begin(frame, job.on_sent)
    except BaseException:
        await socket.aclose()
        raise
    return exchange
