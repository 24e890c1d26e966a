"""One request and its response, over ASGI: the body, pings, and a client that leaves."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from shunt_trio.inbound.protocol import Head, Writer
from shunt_trio.net.peer import Peer
from shunt_trio.server import content_coding
from shunt_trio.wire.headers import CONTENT_ENCODING, EVENT_STREAM, Headers, find
from shunt_trio.wire.request import Buffer
from shunt_trio.wire.response import ApiError, Response

Scope = dict[str, Any]
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

PEER = "peer"  # the key of a connection's `Peer` in ASGI's `state`

# A client may not read a refusal until it has sent its whole body, so some of that is drained.
DRAIN_SECONDS = 5
DRAIN_BYTES = 64 << 20
_ALLOTTED_BYTES = 4 << 20  # the most that is allocated for a body before it has come


class ClientLeft(Exception):
    """The client closed its connection while its request's body was being read."""


class Exchange:
    """One HTTP request from a client, and the means to write its response."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers: Headers = scope["headers"]
        known = scope.get("state", {}).get(PEER)
        self.peer: Peer = known or Peer(scope.get("client", ("", 0)), scope.get("server", ("", 0)))
        self.arrived = trio.current_time()
        self.status: int | None = None  # once the response has begun
        self.running = trio.CancelScope()  # cancelled only by a shutdown
        self.writer = Writer()  # until the endpoint, or the request's protocol, gives its own
        self._receive = receive
        self._send = send
        self._has_body_to_read = True
        self._is_event_stream = False
        self._keepalive = math.inf
        self._ping_at = math.inf
        self._watch = trio.CancelScope()

    @property
    def head(self) -> Head:
        """All of the request but its body."""
        return Head(self.method, self.path, self.query, self.headers)

    async def read_body(self, max_bytes: int, reserve: Callable[[int], None]) -> Buffer:
        """Return the request's body, inflated if it came gzipped. Raises `ApiError`.

        `reserve` is told of the bytes before they are kept, and may refuse them.
        """
        room = 0

        def make_room(size: int) -> None:
            nonlocal room
            if size > max_bytes:
                raise ApiError(413, f"the request body is larger than {max_bytes} bytes")
            if size > room:
                reserve(size - room)
                room = size

        if not content_coding.is_gzipped(self.headers):
            return await self._read_as_sent(make_room)
        # The headers are passed on to an upstream, which gets the inflated body.
        self.headers = [pair for pair in self.headers if pair[0] != CONTENT_ENCODING]
        return await content_coding.inflate(await self._read_as_sent(make_room), make_room)

    async def _read_as_sent(self, make_room: Callable[[int], None]) -> Buffer:
        """Return the whole body without inflating it. `make_room` may refuse each new size."""
        announced = int(find(self.headers, b"content-length") or 0)
        make_room(announced)
        body, size = bytearray(), 0
        while self._has_body_to_read:
            piece = await self._read_piece()
            make_room(size + len(piece))
            if not size and not self._has_body_to_read:
                return piece
            # A buffer that grows is copied again and again, and each time into fresh pages.
            body = body or bytearray(min(announced, _ALLOTTED_BYTES))
            body[size : size + len(piece)] = piece
            size += len(piece)
        return body

    async def _read_piece(self) -> bytes:
        """Return the next piece of the request's body. Raises `ClientLeft` on a disconnect."""
        message = await self._receive()
        self._has_body_to_read = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise ClientLeft
        piece: bytes = message["body"]
        return piece

    @asynccontextmanager
    async def attended(self, keepalive_seconds: float) -> AsyncIterator[trio.Nursery]:
        """Cancel this block if the client leaves, and meanwhile ping a stream that is quiet.

        Yields a nursery whose tasks end with the block. A `keepalive_seconds` of 0 turns pings off.
        """
        self._keepalive = keepalive_seconds or math.inf
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._attend, nursery.cancel_scope)
            yield nursery
            nursery.cancel_scope.cancel()

    async def _attend(self, work: trio.CancelScope) -> None:
        """Cancel `work` when the client disconnects, and until then send each ping that is due."""
        while True:
            with trio.move_on_at(self._next_look()) as self._watch:
                if (await self._receive())["type"] == "http.disconnect":
                    work.cancel()
                    return
            if trio.current_time() >= self._ping_at:
                await self.begin_events(200, [EVENT_STREAM], self.writer.ping)

    def _next_look(self) -> float:
        """Return the time on trio's clock at which to check again whether a ping is due."""
        # Writes move the time of the next ping, but do not pay for moving a deadline.
        return min(self._ping_at, trio.current_time() + self._keepalive)

    def begin_events_at(self, deadline: float) -> None:
        """Begin an event stream at `deadline` if no response has, so that the client waits on."""
        self._ping_at = deadline
        self._watch.deadline = self._next_look()

    async def begin(self, status: int, headers: Headers, first: bytes = b"") -> None:
        """Send the response's status and headers, and `first` as the start of its body."""
        self.status, self._ping_at = status, math.inf
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self.write(first)

    async def begin_events(self, status: int, headers: Headers, first: bytes = b"") -> None:
        """Begin an event stream with `first`.

        If a response has begun already, just write `first`.
        """
        if self.status is None:
            self._is_event_stream = True
            await self.begin(status, headers, first)
        else:
            await self.write(first)

    async def write(self, data: bytes) -> None:
        """Send more of the response's body, and put off the next ping."""
        self._ping_at = math.inf
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        if self._is_event_stream:
            self._ping_at = trio.current_time() + self._keepalive

    async def respond(self, response: Response) -> None:
        """Write a whole response. On a stream that has begun, an error becomes its last event."""
        if self.status is None:
            response = self.writer.whole(response)
            length = (b"content-length", b"%d" % len(response.body))
            is_bodiless = response.status in (204, 304)
            headers = response.headers if is_bodiless else [*response.headers, length]
            await self.begin(response.status, headers, response.body)
        elif self._is_event_stream:
            await self.write(self.writer.rest_of_stream(response))

    async def finish(self) -> None:
        """End the response, after reading some of any request body that is still unread.

        Do not call this within `attended`: the server reports a disconnect when a response is
        complete.
        """
        if self.status is None:
            return
        last_frames = self.writer.end_of_stream() if self._is_event_stream else b""
        if last_frames:
            await self.write(last_frames)
        drained = 0
        with trio.move_on_after(DRAIN_SECONDS):
            while self._has_body_to_read and drained < DRAIN_BYTES:
                drained += len(await self._read_piece())
        await self._send({"type": "http.response.body", "body": b"", "more_body": False})
