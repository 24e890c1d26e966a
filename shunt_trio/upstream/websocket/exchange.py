"""One frame and its answer, on one WebSocket.

A request may be sent again only if the server cannot have begun work that it bills. `NotBegun` is
raised in the four cases where that is known:

- The server has refused the frame in a way that sending everything anew may cure.
- The frame could not be written whole.
- The server has closed the socket with a code that says that it cannot take such a frame.
- The socket was closed at once, and the ping that goes in front of every frame got no answer.

Any other loss of a socket is reported as the loss of an HTTP connection would be.
"""

from collections.abc import AsyncIterator, Awaitable, Callable

import httpx
import trio
from wsproto.frame_protocol import CloseReason

from shunt_trio.net import transport
from shunt_trio.net.client import Incoming, TooSlow, WaitLimits
from shunt_trio.net.transport import ROUND_TRIP_SECONDS
from shunt_trio.net.websocket import Closed
from shunt_trio.upstream.failures import needs_new_socket
from shunt_trio.upstream.websocket.continuation import Sending
from shunt_trio.upstream.websocket.events import Progress
from shunt_trio.upstream.websocket.pool import Line
from shunt_trio.wire.headers import EVENT_STREAM, JSON
from shunt_trio.wire.response import Response

_FRAME_REFUSED = (CloseReason.UNSUPPORTED_DATA, CloseReason.MESSAGE_TOO_BIG)

# It is called once, when the answer is over. It gets the line if that can serve another turn.
Release = Callable[[Line | None], Awaitable[None]]


class NotBegun(Exception):
    """The server has not begun work on the frame. The message says how that is known."""


class Stale(NotBegun):
    """The server will not go on from what this socket has, but a new socket may do."""


class SocketRequest(httpx.AsyncByteStream):
    """A request on a line. Once it has begun, this is also the stream of its server-sent events."""

    def __init__(self, line: Line, sending: Sending, limits: WaitLimits) -> None:
        self._line = line
        self._sending = sending
        self._limits = limits
        self._progress = Progress()
        self._unread = b""
        self._deadline = 0.0  # for what would be the response's headers
        self._release: Release | None = None

    async def begin(self, frame: str, on_sent: Callable[[], None]) -> None:
        """Send `frame`, call `on_sent`, and wait for the first event of its answer.

        Raises `NotBegun`, `httpx.TransportError` or `TooSlow`. The socket must then be closed.
        """
        self._line.socket.queue_ping()
        try:
            await self._line.socket.send(frame, self._limits.upload)
        except Closed:
            raise NotBegun("the WebSocket did not take the whole request") from None
        on_sent()
        await self._read_opening()

    async def _read_opening(self) -> None:
        """Wait for the first event of the answer. Raises as `begin` does."""
        socket, progress = self._line.socket, self._progress
        sent_at = trio.current_time()
        self._deadline = sent_at + self._limits.headers
        try:
            with trio.move_on_at(self._deadline):
                while not progress.opening:
                    self._unread = progress.feed(await socket.receive())
        except Closed as closed:
            is_at_once = trio.current_time() - sent_at < ROUND_TRIP_SECONDS
            if closed.code in _FRAME_REFUSED or (is_at_once and not socket.has_answered_ping):
                raise NotBegun(str(closed)) from None
            raise httpx.ReadError(str(closed)) from None
        if not progress.opening:
            raise TooSlow(f"sent no event in {self._limits.headers:g} s")

        opening = progress.opening
        if opening.type == "error" and needs_new_socket(
            bytes(opening.error), opening.refusal(), is_continued=self._sending.is_continued
        ):
            raise Stale("the upstream asked for a new WebSocket")

    async def response(self, release: Release, *, is_streamed: bool) -> Incoming:
        """Return the answer that has begun, as HTTP would give it. Raises `TooSlow`."""
        self._release = release
        try:
            await self._finish_if_over()
            assert self._progress.opening
            refusal = self._progress.opening.refusal()
            if refusal:
                return _incoming(refusal)
            if not is_streamed:
                return await self._read_whole()
        except BaseException:
            await self.aclose()
            raise
        return Incoming(transport.Response(200, [EVENT_STREAM], self, has_begun=True))

    async def _read_whole(self) -> Incoming:
        """Wait for the end of the answer, and return it as one response that is not streamed."""
        try:
            with trio.move_on_at(self._deadline):
                while not self._progress.ending:
                    await self._read()
        except httpx.ReadError:
            # A response that breaks off is counted as billed, and this one had surely begun.
            return Incoming(transport.Response(200, [JSON], _BrokenBody()))
        if not self._progress.ending:
            raise TooSlow(f"did not finish its answer in {self._limits.headers:g} s")
        return _incoming(self._progress.whole())

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._unread:
            frames, self._unread = self._unread, b""
            return frames
        if self._progress.ending:
            raise StopAsyncIteration
        return await self._read()

    async def _read(self) -> bytes:
        """Wait for more events, and return them. Raises `httpx.ReadError`."""
        try:
            frames = self._progress.feed(await self._line.socket.receive())
            if self._progress.is_oversized:
                raise Closed
        except Closed as closed:
            await self.aclose()
            raise httpx.ReadError(str(closed)) from None
        await self._finish_if_over()
        return frames

    async def _finish_if_over(self) -> None:
        """If the answer has ended, give the line back, or close it if it cannot be used again.

        This happens before the client sees the end, since its next turn may follow at once.
        """
        progress, line = self._progress, self._line
        if not progress.ending:
            return
        if not (self._release and progress.has_ended_cleanly and line.socket.is_quiet):
            await self.aclose()
            return
        response_id = progress.continuable_id()
        line.previous = None
        if response_id:
            line.previous = self._sending.answered(response_id, progress.output)
        release, self._release = self._release, None
        await release(line)

    async def aclose(self) -> None:
        """Close the socket unless it has been given back. Nothing else stops an answer."""
        release, self._release = self._release, None
        if release:
            await release(None)
            await self._line.socket.aclose()


class _BrokenBody(httpx.AsyncByteStream):
    """A body whose connection breaks before its first byte."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        raise httpx.ReadError("the WebSocket was closed")


def _incoming(response: Response) -> Incoming:
    """Wrap a response that is already in memory, so that it reads like one from the network."""
    body = httpx.ByteStream(response.body)
    return Incoming(transport.Response(response.status, response.headers, body))
