"""One client connection, spoken by hypercorn's HTTP/1.1 protocol over a socket that we own.

`hypercorn.trio.serve` lets a fault in one connection end them all, and cannot cancel a write.
Driving the protocol ourselves takes hypercorn's internals; all use of them is in this file.
"""

import math
import os
from typing import Any

import h11
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from shunt_trio.insight.journal import log

IDLE_SECONDS = 120  # from one request's end until the next one's headers are in
STALLED_SECONDS = 60  # for a client that has stopped reading
LAST_CALL_SECONDS = 0.2  # at shutdown, for a request that is already on its way
MAX_HEADER_BYTES = 64 << 10

_READ_BYTES = 256 << 10


class _Settings(Config):
    errorlog = log
    include_date_header = False
    include_server_header = False
    h11_max_incomplete_size = MAX_HEADER_BYTES
    keep_alive_max_requests = 1 << 62
    # A full queue would block the news of a disconnect. The app reads as fast as it fills.
    max_app_queue_size = math.inf  # type: ignore[assignment]


class _Http1(H11Protocol):
    """Declines HTTP/2 and WebSocket, by answering as if they had not been offered."""

    async def _check_protocol(self, event: h11.Request) -> None:
        pass

    async def _create_stream(self, request: h11.Request) -> None:
        if request.method.upper() == b"GET":
            request = h11.Request(
                method=request.method,
                target=request.target,
                headers=[pair for pair in request.headers if pair[0] != b"upgrade"],
                http_version=request.http_version,
            )
        await super()._create_stream(request)


class Connections:
    def __init__(self, app: Any) -> None:
        self.app = ASGIWrapper(app)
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
        self._socket = stream.socket
        self._shared = shared
        self._alive = trio.CancelScope()
        self._backlog = trio.StrictFIFOLock()

    def set_idle(self, is_idle: bool) -> None:
        self.is_idle = is_idle
        seconds = LAST_CALL_SECONDS if self._shared.context.terminated.is_set() else IDLE_SECONDS
        self._alive.deadline = trio.current_time() + seconds if is_idle else math.inf

    async def serve(self) -> None:
        shared, state = self._shared, ConnectionState({})
        async with TaskGroup() as tasks:
            protocol = _Http1(
                shared.app,
                shared.settings,
                shared.context,
                tasks,
                state,
                False,
                None,
                None,
                self._act,
            )
            self.set_idle(True)
            with self._alive:
                while data := await self._read():
                    await protocol.handle(RawData(data))
            await protocol.handle(Closed())

    async def _read(self) -> bytes:
        try:
            return await self._socket.recv(_READ_BYTES)
        except OSError:
            return b""

    async def _act(self, event: Event) -> None:
        if isinstance(event, RawData):
            await self._write(event.data)
        elif isinstance(event, Updated):
            self.set_idle(event.idle)
        else:
            self._alive.cancel()

    async def _write(self, data: bytes) -> None:
        """Nearly always the socket takes it all at once, and no other task need run first."""
        rest = memoryview(data) if self._backlog.locked() else self._write_some(memoryview(data))
        try:
            if rest:
                async with self._backlog:
                    while rest and not self._alive.cancel_called:
                        with trio.move_on_after(STALLED_SECONDS) as stall:
                            await self._socket.wait_writable()
                        if stall.cancelled_caught:
                            break
                        rest = self._write_some(rest)
        finally:
            if rest:  # nothing can follow half a write
                self._alive.cancel()

    def _write_some(self, data: memoryview) -> memoryview:
        try:
            if data and not self._alive.cancel_called:
                return data[os.write(self._socket.fileno(), data) :]
        except BlockingIOError:
            return data
        except OSError:
            self._alive.cancel()
        return data[:0]
