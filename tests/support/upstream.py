"""The one mock upstream: an async handler turns each recorded request into a scripted answer.

    upstream = Upstream(handler)           # an httpx transport, for tests on the mock clock
    await nursery.start(upstream.serve)    # or a server at `upstream.url`, for real sockets

It knows HTTP and no API. `anthropic_api.Anthropic` is the handler that speaks Messages.
"""

import gzip
import itertools
import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import h11
import httpx
import trio
import trio.testing

HANG = math.inf
CUT = object()
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


@dataclass
class Seen:
    """A request as it arrived. `body` has been inflated if it came gzipped, and `sent` has not."""

    method: str
    url: httpx.URL
    headers: httpx.Headers
    body: bytes = field(repr=False)
    connection: int | None = None  # counts from 0; None without sockets
    closed: trio.Event = field(default_factory=trio.Event)  # the peer let go of the exchange
    at: float = field(default_factory=trio.current_time)
    answer: "Answer | None" = None
    finished: bool = False  # the whole script was sent

    def __post_init__(self):
        self.sent = self.body
        if self.is_gzipped:
            assert int(self.headers["content-length"]) == len(self.sent)
            self.body = gzip.decompress(self.sent)

    @property
    def is_gzipped(self):
        return self.headers.get("content-encoding") == "gzip"

    @property
    def path(self):
        return self.url.path

    @cached_property
    def json(self):
        return json.loads(self.body)

    @property
    def model(self):
        return self.json["model"]


@dataclass
class Answer:
    """`script` is a whole body, or steps: bytes to send, seconds to sleep, `HANG`, `CUT`, or a
    `trio.Event` to wait for. A handler that returns `CUT` drops the line before any header.

    With status 101, `await converse(stream)` then has the connection to itself."""

    script: bytes | Iterable = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    converse: Callable | None = None

    def head(self):
        sized = {"content-length": str(len(self.script))} if isinstance(self.script, bytes) else {}
        return list((sized | self.headers).items())


def json_answer(value, status=200, headers=None):
    headers = {"content-type": "application/json"} | (headers or {})
    return Answer(json.dumps(value).encode(), status, headers)


def sse_answer(script, headers=None):
    return Answer(script, 200, {"content-type": "text/event-stream"} | (headers or {}))


def refusing_gzip(handler, refusal):
    """Return `handler` behind something that answers every gzipped request with `refusal`."""

    async def refuse(seen):
        return refusal if seen.is_gzipped else await handler(seen)

    return refuse


def paced(chunks, seconds):
    return [step for chunk in chunks for step in (seconds, chunk)][1:]


class _Performance(httpx.AsyncByteStream):
    def __init__(self, seen):
        script = seen.answer.script
        self._seen, self._steps = seen, iter([script] if isinstance(script, bytes) else script)

    def __aiter__(self):
        return self

    async def __anext__(self):
        await trio.lowlevel.checkpoint()
        for step in self._steps:
            if step is CUT:
                raise httpx.ReadError("the script cut the answer")
            if isinstance(step, bytes):
                return step
            if isinstance(step, trio.Event):
                await step.wait()
            else:
                await trio.sleep(step)
        self._seen.finished = True
        raise StopAsyncIteration

    async def aclose(self):
        self._seen.closed.set()


class _Switched(httpx.AsyncByteStream):
    """The client's end of a connection in memory, as httpx gives it after a 101."""

    def __init__(self, stream):
        self.read, self.write, self.aclose = stream.receive_some, stream.send_all, stream.aclose


class Upstream(httpx.AsyncBaseTransport):
    def __init__(self, handler):
        self.handler = handler
        self.seen = []
        self.url = None
        self.nursery = None  # without sockets, where a connection is served after a 101
        self._arrival = trio.Event()
        self._connections = itertools.count()

    @property
    def models(self):
        return [seen.model for seen in self.seen]

    async def request(self, index):
        """Waits for `seen[index]`."""
        while len(self.seen) <= index:
            await self._arrival.wait()
        return self.seen[index]

    async def _perform(self, seen):
        self.seen.append(seen)
        self._arrival.set()
        self._arrival = trio.Event()
        answer = await self.handler(seen)
        if answer is CUT:
            raise httpx.ReadError("the script cut the connection")
        seen.answer = answer
        return _Performance(seen)

    async def handle_async_request(self, request):
        body = b"".join([bytes(part) async for part in request.stream])
        seen = Seen(request.method, request.url, request.headers, body)
        try:
            stream = await self._perform(seen)
        except BaseException:
            seen.closed.set()
            raise
        extensions = {}
        if seen.answer.converse:
            ours, theirs = trio.testing.memory_stream_pair()
            self.nursery.start_soon(seen.answer.converse, ours)
            stream = extensions["network_stream"] = _Switched(theirs)
        status, headers = seen.answer.status, seen.answer.head()
        return httpx.Response(status, headers=headers, stream=stream, extensions=extensions)

    async def serve(self, tls=None, task_status=trio.TASK_STATUS_IGNORED):
        """`tls` is a server's `ssl.SSLContext`."""
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.socket.getsockname()[1]}"
        if tls:
            listener = trio.SSLListener(listener, tls, https_compatible=True)
        task_status.started(self)
        await trio.serve_listeners(self._converse, [listener])

    async def _converse(self, stream):
        """Reading never stops, so that a peer who leaves in mid-answer is noticed."""
        line = _Line(stream, next(self._connections), httpx.URL(self.url).scheme)
        upgraded = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(line.listen, nursery.cancel_scope)
            with suppress(httpx.ReadError, h11.RemoteProtocolError, *_GONE):
                while line.is_open():
                    seen = await line.receive()
                    chunks = await self._perform(seen)
                    if seen.answer.converse:
                        upgraded = seen.answer
                        break
                    await line.send(seen, chunks)
            nursery.cancel_scope.cancel()
        if upgraded:
            with suppress(*_GONE):
                await line.switch(upgraded)
                await upgraded.converse(stream)


class _Line:
    def __init__(self, stream, number, scheme):
        self._stream, self._number, self._scheme = stream, number, scheme
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20)
        self._readable, self._closed = trio.Event(), trio.Event()

    async def listen(self, scope):
        with suppress(*_GONE):
            while data := await self._stream.receive_some(2**20):
                self._http.receive_data(data)
                self._readable.set()
        self._closed.set()
        scope.cancel()

    def is_open(self):
        if self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        return self._http.our_state is h11.IDLE

    async def _event(self):
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._readable = trio.Event()
            await self._readable.wait()
        return event

    async def receive(self):
        head, body = await self._event(), bytearray()
        while isinstance(event := await self._event(), h11.Data):
            body += event.data
        headers = httpx.Headers(head.headers.raw_items())
        url = httpx.URL(f"{self._scheme}://{headers['host']}").join(head.target.decode())
        return Seen(head.method.decode(), url, headers, bytes(body), self._number, self._closed)

    async def send(self, seen, chunks):
        await self._write(h11.Response(status_code=seen.answer.status, headers=seen.answer.head()))
        async for chunk in chunks:
            await self._write(h11.Data(chunk))
        await self._write(h11.EndOfMessage())

    async def switch(self, answer):
        await self._write(h11.InformationalResponse(status_code=101, headers=answer.head()))

    async def _write(self, event):
        await self._stream.send_all(self._http.send(event))
