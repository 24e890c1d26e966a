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
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.events import Request
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from shunt_trio.insight.journal import log
from shunt_trio.server.exchange import CORK, Scope, Send
from shunt_trio.upstream.eager import EagerStream

IDLE_SECONDS = 120  # from one request's end until the next one's headers are in
STALLED_SECONDS = 60  # for a client that has stopped reading
LAST_CALL_SECONDS = 0.2  # at shutdown, for a request that is already on its way
MAX_HEADER_BYTES = 64 << 10

_INBOX_SIZE = 8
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
        self.stream = HTTPStream(*shared, False, None, None, self.stream_send, STREAM_ID)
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


class _Inbox:
    """Unlike a channel it yields only to wait, which spares each turn several task switches."""

    def __init__(self) -> None:
        self._messages: deque[dict[str, Any]] = deque()
        self._waiting = trio.lowlevel.ParkingLot()

    async def put(self, message: dict[str, Any]) -> None:
        if self._messages and message == _END_OF_BODY:
            self._messages[-1]["more_body"] = False
            return
        while len(self._messages) >= _INBOX_SIZE and message["type"] != "http.disconnect":
            await self._waiting.park()
        self._messages.append(message)
        self._waiting.unpark_all()

    async def get(self) -> dict[str, Any]:
        while not self._messages:
            await self._waiting.park()
        self._waiting.unpark_all()
        return self._messages.popleft()


class Connections:
    def __init__(self, app: Any) -> None:
        self.app = app
        self.settings = _Settings()
        self.context = WorkerContext(None)
        self._open: set[_Connection] = set()

    async def serve(self, stream: trio.SocketStream) -> None:
        connection = _Connection(stream, self)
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
    def __init__(self, stream: trio.SocketStream, shared: Connections) -> None:
        self.is_idle = True
        self._stream = EagerStream(stream)
        self._shared = shared
        self._alive = trio.CancelScope()
        self._corked: bytes | None = None
        self._backlog = trio.StrictFIFOLock()

    def set_idle(self, is_idle: bool) -> None:
        self.is_idle = is_idle
        seconds = LAST_CALL_SECONDS if self._shared.context.terminated.is_set() else IDLE_SECONDS
        self._alive.deadline = trio.current_time() + seconds if is_idle else math.inf

    async def serve(self) -> None:
        shared, state = self._shared, ConnectionState({})
        tasks: Any = self  # of hypercorn's task group, HTTP/1.1 needs only `spawn_app`
        protocol = _Http1(
            shared.app, shared.settings, shared.context, tasks, state, False, None, None, self._act
        )
        async with trio.open_nursery() as self._requests:
            self.set_idle(True)
            with self._alive, suppress(trio.BrokenResourceError):
                while data := await self._stream.receive_some():
                    await protocol.handle(RawData(data))
            await protocol.handle(Closed())

    async def spawn_app(self, app: Any, config: Config, scope: Scope, send: Any) -> Send:
        async def run() -> None:
            await app(scope, inbox.get, send)
            await send(None)

        inbox = _Inbox()
        scope["extensions"][CORK] = self._cork
        self._requests.start_soon(run)
        return inbox.put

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
