"""One client connection, spoken by hypercorn's HTTP/1.1 protocol over a socket that we own.

`hypercorn.trio.serve` lets a fault in one connection end them all, and cannot cancel a write.
Driving the protocol ourselves takes hypercorn's internals; all use of them is in this file.
"""

import math
from collections import deque
from contextlib import suppress
from typing import Any

import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Event, RawData, Updated
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.events import Request, Response
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.worker_context import EventWrapper, WorkerContext
from hypercorn.typing import ConnectionState

from shunt_trio.net.sockets import TcpStream
from shunt_trio.report.log import log
from shunt_trio.server.exchange import CORK, Scope, Send
from shunt_trio.wire.headers import render
from shunt_trio.wire.response import ApiError

IDLE_SECONDS = 120  # from one request's end until the next one's headers are in
BODY_IDLE_SECONDS = 60
STALLED_SECONDS = 60  # for a client that has stopped reading
LAST_CALL_SECONDS = 0.2  # at shutdown, for a request that is already on its way
MAX_HEADER_BYTES = 64 << 10

_AHEAD_BYTES = 64 << 10
_MESSAGES_BETWEEN_YIELDS = 64
_END_OF_BODY = {"type": "http.request", "body": b"", "more_body": False}


class _Settings(Config):
    errorlog = log
    include_date_header = False
    include_server_header = False
    h11_max_incomplete_size = MAX_HEADER_BYTES


class _Http1(H11Protocol):
    """Declines HTTP/2 and WebSocket, by answering as if they had not been offered."""

    async def _check_protocol(self, event: h11.Request) -> None:
        pass

    async def _create_stream(self, request: h11.Request) -> None:
        shared = (self.app, self.config, self.context, self.task_group)
        ends = (self.client, self.server)
        self.stream = HTTPStream(*shared, False, *ends, self.stream_send, STREAM_ID)
        await self.stream.handle(
            Request(
                stream_id=STREAM_ID,
                headers=[(name.lower(), value) for name, value in request.headers.raw_items()],
                http_version=request.http_version.decode(),
                method=request.method.decode(),
                raw_path=request.target,
                state=self.connection_state,
            )
        )

    async def stream_send(self, event: StreamEvent) -> None:
        """h11 gets only the header that frames the body: it would check the rest three times."""
        if not isinstance(event, Response):
            await super().stream_send(event)
            return
        framing = [pair for pair in event.headers if pair[0] == b"content-length"]
        others = [pair for pair in event.headers if pair[0] != b"content-length"]
        head = self.connection.send(h11.Response(status_code=event.status_code, headers=framing))
        await self.send(RawData(b"%b%b\r\n" % (head.removesuffix(b"\r\n"), render(others))))


class _Paused(Exception):
    """The next request has come before this one was answered."""


class _Pause(EventWrapper):
    """hypercorn would wait here for the response, which the very same task is to write."""

    async def wait(self) -> None:
        raise _Paused


class Connections:
    def __init__(self, app: Any) -> None:
        self.app = app
        self.settings = _Settings()
        self.context = WorkerContext(None)
        self._open: set[_Connection] = set()

    async def serve(self, stream: trio.SocketStream) -> None:
        try:
            connection = _Connection(stream, self)
        except OSError:  # the client has gone already
            stream.socket.close()
            return
        self._open.add(connection)
        try:
            await connection.serve()
        except Exception as error:  # its text may quote the request
            log.warning("a connection failed with %s", type(error).__name__)
        finally:
            self._open.remove(connection)
            stream.socket.close()

    async def drain(self) -> None:
        """Close each connection as soon as it has no request."""
        await self.context.terminated.set()
        for connection in self._open:
            connection.set_idle(connection.is_idle)


class _Connection:
    """One task, which runs the app itself. The socket is read when the app asks for a message."""

    def __init__(self, stream: trio.SocketStream, shared: Connections) -> None:
        self.is_idle = True
        self._stream = TcpStream(stream)
        self._shared = shared
        self._alive = trio.CancelScope()
        self._request: tuple[Scope, Any] | None = None
        self._inbox: deque[dict[str, Any]] = deque()
        self._is_paused = False
        self._corked: bytes | None = None
        self._backlog = trio.StrictFIFOLock()
        tasks: Any = self  # of hypercorn's task group, HTTP/1.1 needs only `spawn_app`
        ends = (stream.socket.getpeername()[:2], stream.socket.getsockname()[:2])
        about = (ConnectionState({}), False, *ends)
        self._protocol = _Http1(
            shared.app, shared.settings, shared.context, tasks, *about, self._act
        )
        self._protocol.can_read = _Pause()

    def set_idle(self, is_idle: bool) -> None:
        self.is_idle = is_idle
        seconds = LAST_CALL_SECONDS if self._shared.context.terminated.is_set() else IDLE_SECONDS
        self._alive.deadline = trio.current_time() + seconds if is_idle else math.inf

    async def serve(self) -> None:
        self.set_idle(True)
        with self._alive:
            while True:
                while self._request is None:
                    await self._read()
                (scope, send), self._request = self._request, None
                await self._shared.app(scope, self._receive, send)
                await send(None)
                self._inbox.clear()
                if self._is_paused:
                    self._is_paused = False
                    await trio.lowlevel.checkpoint()
                    await self._parse()

    async def _read(self) -> None:
        """When the client has gone, this cancels all that is being done for it."""
        data = b""
        with suppress(trio.BrokenResourceError):
            data = await self._stream.receive_some()
        if data:
            self._protocol.connection.receive_data(data)
            await self._parse()
        else:
            self._alive.cancel()

    async def _parse(self) -> None:
        try:
            await self._protocol._handle_events()
        except _Paused:
            self._is_paused = True

    async def spawn_app(self, app: Any, config: Config, scope: Scope, send: Any) -> Send:
        scope["extensions"][CORK] = self._cork
        self._request = (scope, send)
        return self._put

    async def _put(self, message: dict[str, Any]) -> None:
        if self._inbox and message == _END_OF_BODY:
            self._inbox[-1]["more_body"] = False
            return
        self._inbox.append(message)
        if len(self._inbox) % _MESSAGES_BETWEEN_YIELDS == 0:  # a body in very small chunks
            await trio.lowlevel.checkpoint()

    async def _receive(self) -> dict[str, Any]:
        while not self._inbox:
            # Only a read shows that the client has left, so a pause stops reading at a bound.
            if self._is_paused and len(self._protocol.connection.trailing_data[0]) > _AHEAD_BYTES:
                await trio.sleep_forever()
            if self._protocol.connection.their_state is not h11.SEND_BODY:
                await self._read()
                continue
            with trio.move_on_after(BODY_IDLE_SECONDS) as stall:
                await self._read()
            if stall.cancelled_caught:
                raise ApiError(408, f"nothing more of the body came for {BODY_IDLE_SECONDS} s")
        return self._inbox.popleft()

    def _cork(self) -> None:
        self._corked = b""

    async def _act(self, event: Event) -> None:
        if isinstance(event, RawData):
            if self._corked == b"":
                self._corked = event.data
            else:
                held, self._corked = self._corked or b"", None
                await self._write(held + event.data)
        elif isinstance(event, Updated):
            self.set_idle(event.idle)
        else:
            self._alive.cancel()

    async def _write(self, data: bytes) -> None:
        """Nearly always the socket takes it all at once. If not, writers queue."""
        rest = memoryview(data)
        try:
            if not self._backlog.locked() and not self._alive.cancel_called:
                rest = self._stream.send_some(rest)
            if rest:
                async with self._backlog:
                    while rest and not self._alive.cancel_called:
                        with trio.fail_after(STALLED_SECONDS):
                            await self._stream.wait_send_all_might_not_block()
                        rest = self._stream.send_some(rest)
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        finally:
            if rest:  # nothing can follow half a write
                self._alive.cancel()
