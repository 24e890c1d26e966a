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
from collections.abc import Awaitable, Callable
from typing import NamedTuple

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


class _Expectation(NamedTuple):
    deadline: float
    acknowledged_before: int


class TcpStream(trio.abc.Stream):
    """A trio stream over a connected TCP socket."""

    def __init__(self, stream: trio.SocketStream) -> None:
        """Takes the socket over from `stream`."""
        self.socket = socket.socket(fileno=stream.socket.detach())
        self.socket.setblocking(False)
        self._fd = self.socket.fileno()
        self._has_unread = False  # TLS has decrypted more than was asked for
        self._is_sending = False
        self._expectation: _Expectation | None = None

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

    def keep_alive(self) -> None:
        """Probe the peer while the connection is idle. It needs `acknowledged_bytes` to work."""
        if sys.platform == "linux":
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_AFTER_SECONDS)
            self.socket.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_RETRY_SECONDS
            )
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_TRIES)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def expect_acknowledgement(self, seconds: float) -> None:
        """End `keep_alive`, and give the peer `seconds` to acknowledge some of what is sent next.

        If it does not, the stream is closed, and the read or write that is waiting then raises
        `Unacknowledged`. Probes end so that a short outage cannot cut off a slow answer.
        """
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        self._expectation = _Expectation(trio.current_time() + seconds, self.acknowledged_bytes())

    async def _wait(self, until_ready: Callable[[int], Awaitable[None]]) -> None:
        """Wait for the socket to be ready, and meanwhile check the `_expectation`, if any."""
        expectation = self._expectation
        if expectation and self.acknowledged_bytes() == expectation.acknowledged_before:
            with trio.move_on_at(expectation.deadline):
                await until_ready(self._fd)
                return
            if self.acknowledged_bytes() == expectation.acknowledged_before:
                # After an ordinary close, the kernel would go on trying to deliver the data.
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                self.close()
                raise Unacknowledged
        self._expectation = None
        await until_ready(self._fd)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is None:
            max_bytes = READ_BYTES
        elif operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        while True:
            if self._has_unread or self._fd < 0:
                await trio.lowlevel.checkpoint()
            elif self._expectation:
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
        self._begin_sending()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            rest = memoryview(data).cast("B")
            while rest:
                sent = self.send_some(rest)
                rest = rest[sent:]
                if not sent:
                    await self._wait(wait_writable)
            await trio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self._is_sending = False

    async def wait_send_all_might_not_block(self) -> None:
        self._begin_sending()
        try:
            await wait_writable(self._fd)
        finally:
            self._is_sending = False

    def _begin_sending(self) -> None:
        if self._fd < 0:
            raise trio.ClosedResourceError
        if self._is_sending:
            raise trio.BusyResourceError("another task is sending on this stream")
        self._is_sending = True

    def _failure(self) -> Exception:
        return trio.ClosedResourceError() if self._fd < 0 else trio.BrokenResourceError()

    def close(self) -> None:
        """Close the socket, and wake any task that is waiting for it."""
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            self.socket.close()
            self._fd = -1  # its number may be given to another connection

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
