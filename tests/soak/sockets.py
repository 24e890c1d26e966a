"""As little HTTP/1.1 as the soak needs. With httpx and h11 it would be slower than the gateway."""

import gzip
from contextlib import suppress
from typing import NamedTuple

import trio

from tests.support.upstream import CUT, HANG


class Closed(Exception):
    """The connection ended in the middle of something."""


class Message(NamedTuple):
    first_line: list[str]
    headers: dict[str, str]
    body: bytes = b""

    @property
    def status(self):
        return int(self.first_line[1])

    @property
    def is_gzipped(self):
        return self.headers.get("content-encoding") == "gzip"

    @property
    def path(self):
        return self.first_line[1].partition("?")[0]


def _head(first_line, headers):
    lines = [first_line, *(f"{name}: {value}" for name, value in headers.items() if value)]
    return "\r\n".join([*lines, "", ""]).encode()


class Connection:
    def __init__(self, stream):
        self.received = 0  # bytes
        self._stream, self._unread = stream, bytearray()

    @classmethod
    async def open(cls, port):
        socket = trio.socket.socket()
        try:
            await socket.connect(("127.0.0.1", port))
        except BaseException:
            socket.close()
            raise
        return cls(trio.SocketStream(socket))

    @property
    def is_stale(self):
        """Between exchanges there is nothing to read, unless the other end has closed."""
        return self._stream.socket.is_readable()

    def close(self):
        self._stream.socket.close()

    async def send(self, data):
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError:
            raise Closed from None

    async def request(self, method, path, headers, body=b""):
        headers = {"host": "localhost", "content-length": str(len(body))} | headers
        await self.send(_head(f"{method} {path} HTTP/1.1", headers) + body)

    async def read_more(self):
        with suppress(trio.BrokenResourceError):
            if data := await self._stream.receive_some(1 << 18):
                self._unread += data
                self.received += len(data)
                return
        raise Closed

    async def _take(self, size):
        while len(self._unread) < size:
            await self.read_more()
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

    async def _take_up_to(self, end):
        while (at := self._unread.find(end)) < 0:
            await self.read_more()
        return (await self._take(at + len(end)))[:at]

    async def read_head(self):
        first, *lines = (await self._take_up_to(b"\r\n\r\n")).decode().split("\r\n")
        pairs = (line.partition(":") for line in lines)
        return Message(first.split(), {name.lower(): value.strip() for name, _, value in pairs})

    async def read_body(self, head):
        if "transfer-encoding" not in head.headers:
            return head._replace(body=await self._take(int(head.headers.get("content-length", 0))))
        chunks = []
        while size := int(await self._take_up_to(b"\r\n"), 16):
            chunks.append((await self._take(size + 2))[:size])
        await self._take(2)
        return head._replace(body=b"".join(chunks))

    async def read(self):
        message = await self.read_body(await self.read_head())
        return (
            message._replace(body=gzip.decompress(message.body)) if message.is_gzipped else message
        )


class Server:
    """`handler(request)` gives an `Answer` or `CUT`, as for `tests.support.upstream`."""

    def __init__(self, handler):
        self.url = None
        self.connections = 0  # that are open
        self._handler = handler

    async def serve(self, task_status):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        task_status.started(self)
        await trio.serve_listeners(self._converse, [listener])

    async def _converse(self, stream):
        connection = Connection(stream)
        self.connections += 1
        with suppress(Closed):
            while (answer := await self._handler(await connection.read())) is not CUT:
                if answer.converse:
                    await connection.send(_head("HTTP/1.1 101 Mock", answer.headers))
                    await answer.converse(stream)
                    break
                await _perform(answer, connection)
        self.connections -= 1


async def _perform(answer, connection):
    first_line = f"HTTP/1.1 {answer.status} Mock"
    if isinstance(answer.script, bytes):
        await connection.send(_head(first_line, dict(answer.head())) + answer.script)
        return
    ready = _head(first_line, answer.headers | {"transfer-encoding": "chunked"})
    for step in answer.script:
        if isinstance(step, bytes):
            ready += b"%x\r\n%b\r\n" % (len(step), step)
            continue
        await connection.send(ready)
        ready = b""
        if step is CUT:
            raise Closed
        if step == HANG:
            await connection.read_more()  # which ends when the gateway gives up
        else:
            await trio.sleep(step)
    await connection.send(ready + b"0\r\n\r\n")
