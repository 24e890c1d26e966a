"""One client connection, spoken by hypercorn's protocol objects over a socket that we own.

`hypercorn.trio.serve` lets a fault in one connection end them all, and cannot cancel a write. So
this file takes the place of its `TCPServer`: it feeds the protocol what the socket brings, writes
what the protocol gives back, and runs the app in a task for each request.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.events import Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from shunt_trio.net.peer import Peer
from shunt_trio.net.sockets import TcpStream
from shunt_trio.report.log import log
from shunt_trio.server.exchange import PEER, Message, Scope, Send
from shunt_trio.server.http2 import Http2
from shunt_trio.wire.response import ApiError

IDLE_SECONDS = 120  # from one request's end until the next one's headers are in
BODY_IDLE_SECONDS = 60
STALLED_SECONDS = 60  # for a client that has stopped reading
LAST_CALL_SECONDS = 0.2  # at shutdown, for a request that is already on its way
MAX_HEADER_BYTES = 64 << 10

_MESSAGES_AHEAD = 4  # pieces of a body that may wait for the app to read them
_END_OF_BODY = {"type": "http.request", "body": b"", "more_body": False}


class _Settings(Config):
    errorlog = log
    include_date_header = False
    include_server_header = False
    h11_max_incomplete_size = MAX_HEADER_BYTES
    h11_pass_raw_headers = True  # quicker, even with the names put in lower case here
    keep_alive_max_requests = 1 << 62


class Connections:
    """All open client connections, and the ASGI app that answers their requests."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.settings = _Settings()
        self.context = WorkerContext(None)
        self._open: set[_Connection] = set()

    async def serve(self, accepted: trio.SocketStream) -> None:
        """Serve one connection until it ends. A fault in it is logged, and ends no other."""
        stream = TcpStream(accepted)
        connection = _Connection(stream, self)
        self._open.add(connection)
        try:
            await connection.serve()
        except* Exception as errors:  # their text may quote the request
            log.warning("a connection failed with %s", type(errors.exceptions[0]).__name__)
        finally:
            self._open.remove(connection)
            stream.close()

    async def drain(self) -> None:
        """Close each connection as soon as it has no request."""
        self.settings.keep_alive_max_requests = 0  # later answers say `connection: close`
        await self.context.terminated.set()
        for connection in self._open:
            connection.set_idle(connection.is_idle)


class _Inbox:
    """A request's messages on their way to the app.

    Unlike a memory channel, it lets other tasks run only when one end has to wait for the other.
    """

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._waiting = trio.lowlevel.ParkingLot()
        self._is_in_body = True
        self._is_closed = False

    async def put(self, message: Message) -> None:
        while message.get("body") and len(self._messages) >= _MESSAGES_AHEAD:
            await self._waiting.park()
        if self._is_closed:
            return
        self._is_in_body = message.get("more_body", False)
        if self._messages and message == _END_OF_BODY:
            self._messages[-1]["more_body"] = False
            return
        self._messages.append(message)
        if self._waiting:
            self._waiting.unpark_all()

    async def get(self) -> Message:
        while not self._messages:
            if not self._is_in_body:
                await self._waiting.park()
                continue
            with trio.move_on_after(BODY_IDLE_SECONDS) as stall:
                await self._waiting.park()
            if stall.cancelled_caught:
                raise ApiError(408, f"nothing more of the body came for {BODY_IDLE_SECONDS} s")
        if self._waiting:
            self._waiting.unpark_all()
        return self._messages.popleft()

    def close(self) -> None:
        self._is_closed = True
        self._messages.clear()
        self._waiting.unpark_all()


class _Connection:
    """One client's socket. It is also hypercorn's task group, with `spawn` and `spawn_app`."""

    def __init__(self, stream: TcpStream, shared: Connections) -> None:
        self.is_idle = True
        self._stream = stream
        self._shared = shared
        self._alive = trio.CancelScope()  # cancelled when the client has gone
        self._head: bytes | None = None  # of a response, while it waits for the body's first piece
        self._backlog = trio.StrictFIFOLock()
        self._waiting_writes = 0  # stays above 0 after a write is cut short, so none follows it

    def set_idle(self, is_idle: bool) -> None:
        self.is_idle = is_idle
        seconds = LAST_CALL_SECONDS if self._shared.context.terminated.is_set() else IDLE_SECONDS
        self._alive.deadline = trio.current_time() + seconds if is_idle else math.inf

    async def serve(self) -> None:
        shared, socket = self._shared, self._stream.socket
        try:
            ends = (socket.getpeername()[:2], socket.getsockname()[:2])
        except OSError:  # the client has gone already
            return
        about = (ConnectionState({PEER: Peer(*ends)}), False, *ends)
        arguments = (shared.app, shared.settings, shared.context, self, *about, self._act)
        self.set_idle(True)
        with self._alive:
            async with trio.open_nursery() as self._nursery:
                with suppress(trio.BrokenResourceError):
                    await self._speak(arguments)
                self._alive.cancel()

    async def _speak(self, arguments: tuple[Any, ...]) -> None:
        """Speak HTTP/1 until the client leaves. If it asks for HTTP/2, switch to that."""
        try:
            await self._feed(H11Protocol(*arguments))
            return
        except H2ProtocolAssumedError as preface:
            headers, settings, unread = None, None, preface.data
        except H2CProtocolRequiredError as upgrade:
            headers, settings, unread = upgrade.headers, upgrade.settings, upgrade.data
        protocol = Http2(*arguments, stalled_seconds=STALLED_SECONDS)
        await protocol.initiate(headers, settings)
        await protocol.handle(RawData(unread))
        await self._feed(protocol)

    async def _feed(self, protocol: H11Protocol | Http2) -> None:
        while data := await self._stream.receive_some():
            await protocol.handle(RawData(data))

    def spawn(self, function: Callable[..., Awaitable[None]], *arguments: object) -> None:
        self._nursery.start_soon(function, *arguments)

    async def spawn_app(self, app: Any, config: Config, scope: Scope, send: Any) -> Send:
        scope["headers"] = [(name.lower(), value) for name, value in scope["headers"]]
        inbox = _Inbox()
        self.spawn(self._run_app, scope, inbox, send)
        return inbox.put

    async def _run_app(self, scope: Scope, inbox: _Inbox, send: Any) -> None:
        async def send_in_one_write(message: Message) -> None:
            """ASGI lets a response's head wait for the first piece of its body."""
            if message["type"] == "http.response.start":
                self._head = b""
            await send(message)
            if self._head and message["type"] != "http.response.start":  # the piece was empty
                await self._act(RawData(b""))

        is_http1 = scope["http_version"] != "2"
        await self._shared.app(scope, inbox.get, send_in_one_write if is_http1 else send)
        inbox.close()
        await send(None)

    async def _act(self, event: Event) -> None:
        if type(event) is RawData:
            data = event.data
            if self._head == b"":
                self._head = data
                return
            if self._head:
                data, self._head = self._head + data, None
            try:
                # Nearly always the socket takes it all at once.
                sent = 0 if self._waiting_writes else self._stream.send_some(data)
                if sent < len(data):
                    await self._write_slowly(memoryview(data)[sent:])
            except (trio.BrokenResourceError, trio.TooSlowError):
                self._alive.cancel()
        elif isinstance(event, Updated):
            self.set_idle(event.idle)
        else:
            self._alive.cancel()

    async def _write_slowly(self, rest: memoryview) -> None:
        self._waiting_writes += 1
        try:
            async with self._backlog:
                while rest:
                    with trio.fail_after(STALLED_SECONDS):
                        await self._stream.wait_send_all_might_not_block()
                    rest = rest[self._stream.send_some(rest) :]
        finally:
            if rest:
                self._alive.cancel()
            else:
                self._waiting_writes -= 1
