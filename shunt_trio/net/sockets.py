"""A TCP stream that lets other tasks run only when it has to wait.

trio's own yields after every write, and tries a read that is bound to fail before it waits. On a
turn's path that comes to several passes of the scheduler. Every read here is still a checkpoint,
so a loop that reads and writes stays fair and can be cancelled.
"""

import os

import trio

_READ_BYTES = 256 << 10


class TcpStream(trio.abc.Stream):
    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = stream.socket
        self._fd = stream.socket.fileno()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._fd)
            try:
                return os.read(self._fd, max_bytes or _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error

    def send_some(self, data: memoryview) -> memoryview:
        """Gives what the socket would not take just now."""
        try:
            return data[os.write(self._fd, data) :] if data else data
        except BlockingIOError:
            return data
        except OSError as error:
            raise trio.BrokenResourceError from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """A break is left for the next read to find.

        A server may refuse, say why and close before it has read everything, and TLS would not
        read its answer after a failed write.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        try:
            while rest := self.send_some(rest):
                await self.wait_send_all_might_not_block()
        except trio.BrokenResourceError:
            return

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._fd)

    def close(self) -> None:
        self.socket.close()
        self._fd = -1  # its number may be given to another connection

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
