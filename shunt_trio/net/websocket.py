"""A WebSocket client for text messages, on wsproto.

The handshake is an ordinary HTTP request through the upstream's transport, so it takes the same
proxy and trusts the same certificates as any other call. After a 101, both transports hand over
the connection in the response extension `network_stream`, which httpx documents for this purpose.
"""

import math
from contextlib import suppress
from functools import cache
from typing import Protocol, Self

import httpx
import trio
from wsproto import events
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import generate_accept_token, generate_nonce

from shunt_trio import clock
from shunt_trio.net.transport import CONNECT_SECONDS, NETWORK_STREAM
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.sse import MAX_FRAME_BYTES

HANDSHAKE_SECONDS = CONNECT_SECONDS + 5
IDLE_PING_SECONDS = 45  # often enough that a home router does not forget the connection

_READ_BYTES = 64 << 10
_SLICE_BYTES = 256 << 10  # TLS encrypts a whole write without yielding
_MASK_INLINE_BYTES = 1 << 20  # masking this much takes a few milliseconds
_CONTROL_SECONDS = 1  # to write a pong or a closing frame, which normally does not wait at all

_NOT_FOR_A_HANDSHAKE = (b"accept", b"content-", b"sec-websocket-")


class HandshakeFailed(Exception):
    """No WebSocket could be opened. The message says why, and quotes nothing of the response."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"the WebSocket handshake {problem}")


class Closed(Exception):
    """The WebSocket is no longer open. `code` is that of the peer's closing frame, if any came."""

    def __init__(self, code: int = CloseReason.ABNORMAL_CLOSURE) -> None:
        super().__init__(f"the WebSocket was closed with code {code:d}")
        self.code = code


@cache
def _stream_errors() -> tuple[type[Exception], ...]:
    """Return what a broken or stalled `_Stream` raises, whichever transport it is from."""
    import httpcore  # It is slow to import, and httpx too leaves that until there is a proxy.

    of_trio = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError)
    return (*of_trio, httpcore.NetworkError, OSError)


class _Stream(Protocol):
    """The part of httpcore's network stream that is needed here."""

    async def read(self, max_bytes: int) -> bytes:
        """Return at most `max_bytes`, or nothing at the end of the stream."""

    async def write(self, buffer: bytes) -> None:
        """Send all of `buffer`."""


class WebSocket:
    """An open WebSocket, for one task at a time. It must be closed with `aclose`.

    Pings are answered only during a read, so some task must `stand_by` while it is not in use.
    """

    def __init__(self, response: httpx.Response) -> None:
        self.opened_at = self.heard_at = clock.now()
        self._response = response
        self._stream: _Stream = response.extensions[NETWORK_STREAM]
        self._protocol = Connection(ConnectionType.CLIENT)
        self._messages: list[bytes] = []  # received whole, and not yet asked for
        self._partial = bytearray()  # the message that is arriving
        self._control_frames = b""  # pings and pongs that go out with the next write
        self._pings = 0
        self._awaited_pong: bytes | None = None
        self._close_code: int | None = None
        self._can_write = True  # False after a write that broke off, perhaps inside a frame

    @classmethod
    async def connect(
        cls, transport: httpx.AsyncBaseTransport, address: str, headers: Headers
    ) -> Self:
        """Open a WebSocket at an `http` or `https` address. Raises `HandshakeFailed`.

        `headers` may be those of a POST: the ones that describe a body are left out.
        """
        url, nonce = httpx.URL(address), generate_nonce()
        handshake = [
            (b"host", url.netloc),
            (b"connection", b"Upgrade"),
            (b"upgrade", b"websocket"),
            (b"sec-websocket-version", b"13"),
            (b"sec-websocket-key", nonce),
            *(pair for pair in headers if not pair[0].startswith(_NOT_FOR_A_HANDSHAKE)),
        ]
        timeout = {"connect": CONNECT_SECONDS}
        request = httpx.Request("GET", url, headers=handshake, extensions={"timeout": timeout})
        try:
            with trio.fail_after(HANDSHAKE_SECONDS):
                response = await transport.handle_async_request(request)
        except trio.TooSlowError:
            raise HandshakeFailed(f"took more than {HANDSHAKE_SECONDS} s") from None
        except httpx.TransportError as error:  # Its text may quote the response.
            raise HandshakeFailed(f"met a connection error ({type(error).__name__})") from None

        if response.status_code != httpx.codes.SWITCHING_PROTOCOLS:
            problem = f"got status {response.status_code}"
        elif response.headers.get("sec-websocket-accept") != generate_accept_token(nonce).decode():
            problem = "got a wrong Sec-WebSocket-Accept"
        else:
            return cls(response)
        with trio.CancelScope(shield=True):
            await response.aclose()
        raise HandshakeFailed(problem)

    @property
    def is_quiet(self) -> bool:
        """Whether the socket is open, and has received nothing that has not been asked for."""
        is_open = self._close_code is None and self._can_write
        return is_open and not self._messages and not self._partial

    @property
    def has_answered_ping(self) -> bool:
        """Whether the peer has answered the latest ping, and so has read that far."""
        return self._awaited_pong is None

    def queue_ping(self) -> None:
        """Put a ping in front of whatever is written next."""
        self._pings += 1
        self._awaited_pong = b"%d" % self._pings
        self._control_frames += self._protocol.send(events.Ping(self._awaited_pong))

    async def check_alive(self, seconds: float) -> bool:
        """Ping the peer, and return whether it answers within `seconds` and says nothing else."""
        self.queue_ping()
        with trio.move_on_after(seconds), suppress(Closed):
            while self.is_quiet and not self.has_answered_ping:
                await self._write()
                await self._read()
        return self.is_quiet and self.has_answered_ping

    async def send(self, text: str, stall_seconds: float = math.inf) -> None:
        """Send `text` in one frame.

        Raises `Closed` if the connection breaks, or takes nothing for `stall_seconds`. The peer
        then cannot have the whole message.
        """
        message = events.TextMessage(text)
        if len(text) <= _MASK_INLINE_BYTES:
            frame = self._protocol.send(message)
        else:
            frame = await trio.to_thread.run_sync(self._protocol.send, message)
        await self._write(frame, stall_seconds)

    async def receive(self) -> list[bytes]:
        """Wait for a message, and return all that have arrived, in UTF-8. Raises `Closed`."""
        while not self._messages:
            if self._close_code is not None:
                raise Closed(self._close_code)
            with suppress(Closed):  # What has already arrived can still be read.
                await self._write()
            await self._read()
        messages, self._messages = self._messages, []
        return messages

    async def stand_by(self) -> None:
        """Answer and send pings, until the socket closes or a message arrives.

        Cancelling this leaves the socket fit for use.
        """
        with suppress(Closed):
            while self.is_quiet:
                with trio.CancelScope(shield=True):
                    await self._write(stall_seconds=_CONTROL_SECONDS)
                with trio.move_on_after(IDLE_PING_SECONDS) as silence:
                    await self._read()
                if silence.cancelled_caught:
                    self.queue_ping()

    async def aclose(self) -> None:
        """Send a closing frame if that is still possible, and close the connection."""
        with trio.CancelScope(shield=True):
            may_say_so = (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING)
            if self._can_write and self._protocol.state in may_say_so:
                frame = self._protocol.send(events.CloseConnection(CloseReason.NORMAL_CLOSURE))
                with suppress(Closed):
                    await self._write(frame, _CONTROL_SECONDS)
            self._can_write = False
            await self._response.aclose()

    async def _write(self, frame: bytes = b"", stall_seconds: float = math.inf) -> None:
        """Write the control frames that are waiting, and then `frame`. Raises `Closed`."""
        data, self._control_frames = self._control_frames + frame, b""
        if not self._can_write:
            raise Closed
        self._can_write = False
        try:
            for at in range(0, len(data), _SLICE_BYTES):
                with trio.fail_after(stall_seconds):
                    await self._stream.write(data[at : at + _SLICE_BYTES])
        except _stream_errors():
            raise Closed from None
        self._can_write = True

    async def _read(self) -> None:
        """Wait for one read of the connection, and take in the frames that it brings."""
        try:
            data = await self._stream.read(_READ_BYTES)
        except _stream_errors():
            data = b""
        self.heard_at = clock.now()
        self._protocol.receive_data(data or None)
        for event in self._protocol.events():
            self._take_in(event)
            if self._close_code is not None:
                break

    def _take_in(self, event: events.Event) -> None:
        """Act on one event of wsproto: gather a message, answer a ping, or note the closing."""
        match event:
            case events.TextMessage():
                self._partial += event.data.encode()
                if len(self._partial) > MAX_FRAME_BYTES:
                    self._close_code = CloseReason.ABNORMAL_CLOSURE
                elif event.message_finished:
                    self._messages.append(bytes(self._partial))
                    self._partial.clear()
            case events.Ping():
                self._control_frames += self._protocol.send(event.response())
            case events.Pong():
                if event.payload == self._awaited_pong:
                    self._awaited_pong = None
            case events.CloseConnection():
                self._close_code = event.code
            case _:  # Binary messages are not expected.
                self._close_code = CloseReason.ABNORMAL_CLOSURE
