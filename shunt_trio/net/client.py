"""Makes one HTTP call, with limits on each wait, through the transport that reaches an upstream."""

import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import httpx
import trio

from shunt_trio import clock
from shunt_trio.net import Network
from shunt_trio.net.transport import WRITE_BYTES, Request, Response, send
from shunt_trio.wire.headers import HOP_BY_HOP, Headers

OpenTransport = Callable[[Network], httpx.AsyncBaseTransport]

_SLACK = 0.01  # a deadline may be this much late, so that few reads have to move it

_url = lru_cache(maxsize=256)(httpx.URL)


class WaitLimits(NamedTuple):
    """How many seconds a call may wait at each step before its response begins."""

    upload: float = math.inf  # for each slice of the body, so a slow line is no fault
    headers: float = math.inf  # from the end of the upload


_ENDLESS = WaitLimits()


class TooSlow(Exception):
    """A wait passed one of the `WaitLimits`. The message completes "the upstream ..."."""


class Cut(Exception):
    """A response's body did not reach its end."""


class Oversized(Cut):
    """A response's body is longer than the caller allows."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the upstream's answer is larger than {max_bytes} bytes")


class _Outgoing(httpx.AsyncByteStream):
    """A request's body, which extends the call's deadline each time a slice has been sent."""

    def __init__(
        self, parts: Sequence[memoryview], wait_limits: WaitLimits, on_sent: Callable[[], None]
    ) -> None:
        self._on_sent = on_sent
        self.deadline = trio.move_on_after(wait_limits.upload)
        self.is_sent = False
        self._has_begun = False
        self._parts = parts
        self._wait_limits = wait_limits

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._has_begun:  # A transport may begin again on a new connection.
            self.deadline.relative_deadline = self._wait_limits.upload
        self.is_sent, self._has_begun = False, True
        room = WRITE_BYTES
        for part in self._parts:
            rest = part
            while rest:
                if not room:
                    self.deadline.relative_deadline = self._wait_limits.upload
                    room = WRITE_BYTES
                piece, rest = rest[:room], rest[room:]
                room -= len(piece)
                yield piece  # type: ignore[misc]
        self.is_sent = True
        self._on_sent()
        self.deadline.relative_deadline = self._wait_limits.headers


class _ReadAhead:
    """Reads the next chunk in a task of its own, so that a wait for it can be given up.

    httpx closes a connection whose read is cancelled.
    """

    def __init__(self, chunks: AsyncIterator[bytes], nursery: trio.Nursery) -> None:
        self.scope = trio.CancelScope()
        self.is_done = trio.Event()
        self._outcome: bytes | httpx.TransportError | None = None
        nursery.start_soon(self._read, chunks)

    async def _read(self, chunks: AsyncIterator[bytes]) -> None:
        """Keep the next chunk, a transport error or None at the end, and then set `is_done`."""
        try:
            with self.scope:
                self._outcome = await anext(chunks, None)
        except httpx.TransportError as error:
            self._outcome = error
        finally:
            self.is_done.set()

    async def result(self) -> bytes | None:
        """Wait for the chunk and return it, or None at the body's end. Raises what the read did."""
        await self.is_done.wait()
        if isinstance(self._outcome, httpx.TransportError):
            raise self._outcome
        return self._outcome


class _Copying:
    """Gives a body's chunks, and appends the first `max_bytes` of them to `copy`."""

    def __init__(self, chunks: AsyncIterator[bytes], max_bytes: int) -> None:
        self.copy = bytearray()
        self._chunks = chunks
        self._max_bytes = max_bytes

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self.copy += chunk[: self._max_bytes - len(self.copy)]
        return chunk


class Incoming:
    """A response whose body is yet to be read. It must be closed."""

    def __init__(self, response: Response) -> None:
        self.status = response.status
        self.has_begun = response.has_begun
        self.headers: Headers = []
        for name, value in response.headers:
            if name.lower() not in HOP_BY_HOP:
                self.headers.append((name.lower(), value))
        self._stream = response.body
        self._chunks = aiter(response.body)
        self._ahead: _ReadAhead | None = None
        self._silence: trio.CancelScope | None = None  # within `one_deadline`
        self._fell_silent = False

    def keep_copy(self, max_bytes: int) -> bytearray:
        """Return a buffer that is filled with the body as it is read, up to `max_bytes`."""
        copying = _Copying(self._chunks, max_bytes)
        self._chunks = copying
        return copying.copy

    @contextmanager
    def one_deadline(self) -> Iterator[None]:
        """Make the reads in this block share one cancel scope, which is quicker than one each.

        A scope for each read is a quarter of an event's cost. If a read waits too long, the block
        ends, and the next read raises `Cut`.
        """
        try:
            with trio.CancelScope() as self._silence:
                yield
            self._fell_silent = self._silence.cancelled_caught
        finally:
            self._silence = None

    async def wait(self, seconds: float, nursery: trio.Nursery) -> bool:
        """Wait up to `seconds` for the body's next chunk or its end, and return whether it came."""
        if self.has_begun:
            return True
        self._ahead = self._ahead or _ReadAhead(self._chunks, nursery)
        with trio.move_on_after(seconds):
            await self._ahead.is_done.wait()
        return self._ahead.is_done.is_set()

    async def read(self, idle_seconds: float) -> bytes | None:
        """Return the body's next chunk as it was sent, never inflated, or None at the end.

        Raises `Cut` if the connection breaks, or nothing comes for `idle_seconds`.
        """
        try:
            if self.has_begun:  # no wait, so no scope, on the way to the first event
                self.has_begun = False
                return await anext(self._chunks)
            silence = self._silence
            if silence and self._ahead is None:
                due = trio.current_time() + idle_seconds
                if silence.deadline < due:
                    silence.deadline = due + idle_seconds * _SLACK
                elif silence.deadline > due + idle_seconds * _SLACK:
                    silence.deadline = due
                return await anext(self._chunks, None)
            if not self._fell_silent:
                with trio.move_on_after(idle_seconds):
                    if self._ahead is None:
                        return await anext(self._chunks, None)
                    chunk, self._ahead = await self._ahead.result(), None
                    return chunk
        except httpx.TransportError:
            raise Cut("the upstream's connection broke before its answer was complete") from None
        raise Cut(f"the upstream sent nothing for {idle_seconds:g} s")

    async def read_all(self, idle_seconds: float, max_bytes: int) -> bytes:
        """Return the rest of the body.

        Raises `Cut` as `read` does, or `Oversized` past `max_bytes`.
        """
        body = bytearray()
        while (chunk := await self.read(idle_seconds)) is not None:
            body += chunk
            if len(body) > max_bytes:
                raise Oversized(max_bytes)
        return bytes(body)

    async def aclose(self) -> None:
        """Stop reading, and release the connection. This works even under cancellation."""
        with trio.CancelScope(shield=True):
            if self._ahead:
                self._ahead.scope.cancel()
                await self._ahead.is_done.wait()
            await self._stream.aclose()


class HttpClient:
    """Makes HTTP calls, and keeps their transports and connections open, also across a reload."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self._open_transport = open_transport
        self._transports: dict[Network, httpx.AsyncBaseTransport] = {}
        self._slept = clock.slept()

    def transport_for(self, network: Network) -> httpx.AsyncBaseTransport:
        """Return the transport that reaches upstreams in the way that `network` says."""
        slept = clock.slept()
        if slept != self._slept:
            # A connection that was kept through a sleep is dead, and only a timeout would show it.
            # The old transports close theirs when the last call that uses them lets go.
            self._transports, self._slept = {}, slept
        if network not in self._transports:
            self._transports[network] = self._open_transport(network)
        return self._transports[network]

    async def call(
        self,
        network: Network,
        address: str,
        headers: Headers,
        body: Sequence[memoryview] = (),
        wait_limits: WaitLimits = _ENDLESS,
        method: str = "GET",
        on_sent: Callable[[], None] = lambda: None,
    ) -> Incoming:
        """Send a request, and return its response. Raises `httpx.TransportError` or `TooSlow`.

        `on_sent` is called when the whole body has been sent.
        """
        transport = self.transport_for(network)
        url = _url(address)
        size, outgoing = sum(map(len, body)), _Outgoing(body, wait_limits, on_sent)
        length = [(b"content-length", b"%d" % size)] if size or method != "GET" else []
        request = Request(method, url, [(b"host", url.netloc), *headers, *length], outgoing)
        with outgoing.deadline:
            return Incoming(await send(transport, request))
        if outgoing.is_sent:
            raise TooSlow(f"sent no response headers in {wait_limits.headers:g} s")
        raise TooSlow(f"took no more of the request for {wait_limits.upload:g} s")

    async def aclose(self) -> None:
        """Close every transport, with its idle connections."""
        while self._transports:
            await self._transports.popitem()[1].aclose()
