"""One HTTP call through whichever transport reaches an upstream."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache

import httpx
import trio

from shunt_trio import clock
from shunt_trio.net import Network
from shunt_trio.net.transport import CONNECT_SECONDS, HAS_BEGUN
from shunt_trio.wire.headers import HOP_BY_HOP, Headers

OpenTransport = Callable[[Network], httpx.AsyncBaseTransport]

_SLICE_BYTES = 1 << 20  # TLS encrypts a whole write before it lets another task run

_url = lru_cache(maxsize=256)(httpx.URL)


class Cut(Exception):
    """A response's body did not reach its end."""


class Oversized(Cut):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the upstream's answer is larger than {max_bytes} bytes")


class _Outgoing(httpx.AsyncByteStream):
    def __init__(self, parts: Sequence[memoryview]) -> None:
        self._parts = parts

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self._parts:
            for at in range(0, len(part), _SLICE_BYTES):
                yield part[at : at + _SLICE_BYTES]  # type: ignore[misc]


class Incoming:
    """A response whose body is yet to be read. It must be closed."""

    def __init__(self, response: httpx.Response) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self.status = response.status_code
        self.has_begun: bool = response.extensions.get(HAS_BEGUN, False)
        pairs = ((name.lower(), value) for name, value in response.headers.raw)
        self.headers = [pair for pair in pairs if pair[0] not in HOP_BY_HOP]
        self._stream = response.stream
        self._chunks = aiter(response.stream)

    async def read(self, idle_seconds: float) -> bytes | None:
        """None at the end. The bytes are as sent: nothing is ever inflated."""
        try:
            if self.has_begun:  # no wait, so no scope, on the way to the first event
                self.has_begun = False
                return await anext(self._chunks)
            with trio.move_on_after(idle_seconds):
                return await anext(self._chunks, None)
        except httpx.TransportError:
            raise Cut("the upstream's connection broke before its answer was complete") from None
        raise Cut(f"the upstream sent nothing for {idle_seconds:g} s")

    async def read_all(self, idle_seconds: float, max_bytes: int) -> bytes:
        body = bytearray()
        while (chunk := await self.read(idle_seconds)) is not None:
            body += chunk
            if len(body) > max_bytes:
                raise Oversized(max_bytes)
        return bytes(body)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._stream.aclose()


class HttpClient:
    """The transports, and so the open connections. They outlive a reload."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self._open_transport = open_transport
        self._transports: dict[Network, httpx.AsyncBaseTransport] = {}
        self._slept = clock.slept()

    async def call(
        self, network: Network, address: str, headers: Headers, body: Sequence[memoryview] = ()
    ) -> Incoming:
        """POST, or GET if there is no body. Raises `httpx.TransportError`."""
        if (slept := clock.slept()) != self._slept:
            # A connection that was kept through a sleep is dead, and only a timeout would show it.
            # The old transports close theirs when the last call that uses them lets go.
            self._transports, self._slept = {}, slept
        if network not in self._transports:
            self._transports[network] = self._open_transport(network)
        url = _url(address)
        length = [(b"content-length", b"%d" % sum(map(len, body)))] if body else []
        request = httpx.Request(
            "POST" if body else "GET",
            url,
            headers=[(b"host", url.netloc), *headers, *length],
            stream=_Outgoing(body),
            extensions={"timeout": {"connect": CONNECT_SECONDS}},
        )
        return Incoming(await self._transports[network].handle_async_request(request))

    async def aclose(self) -> None:
        while self._transports:
            await self._transports.popitem()[1].aclose()
