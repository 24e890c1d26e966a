"""A TCP stream, with or without TLS, that costs one pass of trio's scheduler for each read.

trio's own try a read that is bound to fail before they wait, and its TLS stream adds two locks and
several passes more. That is most of the cost of relaying an event. Its TLS stream also cannot be
read after a failed write, so the answer of a server that refuses an upload early would be lost.
"""

import operator
import socket
import ssl
import struct
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import trio
from trio.lowlevel import wait_readable, wait_writable

READ_BYTES = 256 << 10

# Probes of an idle connection. They keep a home router from forgetting it, and show if it has died.
KEEPALIVE_AFTER_SECONDS = 45
KEEPALIVE_RETRY_SECONDS = 5
KEEPALIVE_TRIES = 3

_BYTES_ACKED = struct.Struct("120xQ")  # `tcpi_bytes_acked` in Linux's `struct tcp_info`
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # a `struct linger` of 0 seconds


class Unacknowledged(Exception):
    """The peer acknowledged nothing in the time that `TcpStream.expect_acknowledgement` gave."""


class TcpStream(trio.abc.Stream):
    """A trio stream over a connected TCP socket."""

    def __init__(self, stream: trio.SocketStream) -> None:
        """Take the socket over from `stream`, which can no longer be used."""
        self.socket = socket.socket(fileno=stream.socket.detach())
        self.socket.setblocking(False)
        self._fd = self.socket.fileno()
        self._has_unread = False  # TLS has decrypted more than was asked for
        self._is_sending = False
        self._acknowledged_when_idle = 0
        self._acknowledge_by: float | None = None

    async def start_tls(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        """Do the TLS handshake, as the server if there is no name. Raises `OSError`."""
        self.socket = context.wrap_socket(
            self.socket,
            server_side=server_hostname is None,
            server_hostname=server_hostname,
            do_handshake_on_connect=False,
        )
        while True:
            try:
                return self.socket.do_handshake()
            except ssl.SSLWantReadError:
                await wait_readable(self._fd)
            except ssl.SSLWantWriteError:
                await wait_writable(self._fd)

    def acknowledged_bytes(self) -> int:
        """Return how many bytes the peer has acknowledged, or 0 if this system does not say."""
        if sys.platform != "linux":
            return 0
        try:
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            count: int = _BYTES_ACKED.unpack(info)[0]
        except (OSError, struct.error):  # something that only imitates Linux, such as WSL 1
            return 0
        return count

    def keep_alive(self) -> bool:
        """Probe the peer while the connection is idle. Return False if this system cannot."""
        self._acknowledged_when_idle = self.acknowledged_bytes()
        if sys.platform != "linux" or not self._acknowledged_when_idle:
            return False
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_AFTER_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_RETRY_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_TRIES)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return True

    def expect_acknowledgement(self, seconds: float) -> None:
        """End `keep_alive`, and give the peer `seconds` to acknowledge some of what is sent next.

        If it does not, the stream is closed, and the read or write that is waiting then raises
        `Unacknowledged`. Probes end so that a short outage cannot cut off a slow answer.
        """
        self._acknowledge_by = trio.current_time() + seconds

    async def _wait(self, until_ready: Callable[[int], Awaitable[None]]) -> None:
        """Wait for the socket to be ready, and meanwhile for an acknowledgement if one is due."""
        if self._acknowledge_by is not None:
            # The probes end only here, so that the request does not wait for a system call.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
            if self.acknowledged_bytes() == self._acknowledged_when_idle:
                with trio.move_on_at(self._acknowledge_by):
                    await until_ready(self._fd)
                    return
                self._require_acknowledgement()
            self._acknowledge_by = None
        await until_ready(self._fd)

    def _require_acknowledgement(self) -> None:
        """Reset the connection and raise `Unacknowledged` if the peer acknowledged nothing new."""
        if self.acknowledged_bytes() == self._acknowledged_when_idle:
            # After an ordinary close, the kernel would go on trying to deliver the data.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.close()
            raise Unacknowledged

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Wait for data, and return at most `max_bytes` of it, or nothing at the stream's end."""
        if max_bytes is None:
            max_bytes = READ_BYTES
        elif operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        while True:
            if self._has_unread or self._fd < 0:
                await trio.lowlevel.checkpoint()
            elif self._acknowledge_by is not None:
                await self._wait(wait_readable)
            else:
                await wait_readable(self._fd)
            try:
                data = self.socket.recv(max_bytes)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                self._has_unread = False
                continue
            except OSError as error:
                raise self._failure() from error
            if isinstance(self.socket, ssl.SSLSocket):
                self._has_unread = self.socket.pending() > 0
            return data

    def send_some(self, data: bytes | memoryview) -> int:
        """Send what the socket takes without waiting, and return the number of bytes."""
        try:
            return self.socket.send(data)
        except (BlockingIOError, ssl.SSLWantWriteError):
            return 0
        except OSError as error:
            raise self._failure() from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """Send all of `data`, waiting for room in the socket if need be."""
        self._begin_sending()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._send_rest(memoryview(data).cast("B"))
            await trio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self._is_sending = False

    async def send_parts(self, parts: Sequence[bytes]) -> None:
        """Send all of `parts`, in one write if the socket takes that. Then it is no checkpoint."""
        self._begin_sending()
        try:
            sent = 0
            if not isinstance(self.socket, ssl.SSLSocket):  # TLS takes only one buffer at a time
                with suppress(OSError):  # `_send_rest` meets it again, and knows what it means
                    sent = self.socket.sendmsg(parts)
            if sent < sum(map(len, parts)):
                whole = parts[0] if len(parts) == 1 else b"".join(parts)
                await self._send_rest(memoryview(whole)[sent:])
        finally:
            self._is_sending = False

    async def _send_rest(self, rest: memoryview) -> None:
        """Send all of `rest`, and wait whenever the socket has no room for more."""
        while rest:
            sent = self.send_some(rest)
            rest = rest[sent:]
            if not sent:
                await self._wait(wait_writable)

    async def wait_send_all_might_not_block(self) -> None:
        """Wait until the socket has room for more data."""
        self._begin_sending()
        try:
            await wait_writable(self._fd)
        finally:
            self._is_sending = False

    def _begin_sending(self) -> None:
        """Mark a send as under way. Raises if the stream is closed or another task is sending."""
        if self._fd < 0:
            raise trio.ClosedResourceError
        if self._is_sending:
            raise trio.BusyResourceError("another task is sending on this stream")
        self._is_sending = True

    def _failure(self) -> Exception:
        """Return trio's error for a failed call: "closed" if we closed the stream, or "broken"."""
        return trio.ClosedResourceError() if self._fd < 0 else trio.BrokenResourceError()

    def close(self) -> None:
        """Close the socket, and wake any task that is waiting for it."""
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            self.socket.close()
            self._fd = -1  # its number may be given to another connection

    async def aclose(self) -> None:
        """Close the socket, as `close` does."""
        self.close()
        await trio.lowlevel.checkpoint()
