"""A TCP stream, with or without TLS, that costs one pass of trio's scheduler for each read.

trio's own try a read that is bound to fail before they wait, and its TLS stream adds two locks and
several passes more. That is most of the cost of relaying an event. Its TLS stream also cannot be
read after a failed write, so the answer of a server that refuses an upload early would be lost.
"""

import operator
import socket
import ssl

import trio
from trio.lowlevel import wait_readable, wait_writable

READ_BYTES = 256 << 10


class TcpStream(trio.abc.Stream):
    def __init__(self, stream: trio.SocketStream) -> None:
        """Takes the socket over from `stream`."""
        self.socket = socket.socket(fileno=stream.socket.detach())
        self.socket.setblocking(False)
        self._fd = self.socket.fileno()
        self._has_unread = False  # TLS has decrypted more than was asked for
        self._is_sending = False

    async def start_tls(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        """Without a name, this end is the server. Raises `OSError`."""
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

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is None:
            max_bytes = READ_BYTES
        elif operator.index(max_bytes) < 1:
            raise ValueError("max_bytes must be at least 1")
        while True:
            if self._has_unread or self._fd < 0:
                await trio.lowlevel.checkpoint()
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
        """Never waits. Gives the number of bytes that the socket took."""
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
                    await wait_writable(self._fd)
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
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            self.socket.close()
            self._fd = -1  # its number may be given to another connection

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
