"""HTTP/1.1 on trio and h11, behind httpx's transport interface.

It hands over all that one socket read brought and never waits for more. That, and a turn
that takes few `await`s, is why it stands in for httpx's own, which serves behind a proxy.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from functools import cache, partial

import h11
import httpx
import trio

from shunt_trio.config.upstreams import Network

CONNECT_SECONDS = 10
IDLE_SECONDS = 60
MAX_IDLE_CONNECTIONS = 64
JOINED_BYTES = 256 << 10  # to copy this much is cheaper than one more write

# A response extension: some of the body came with the headers, so one read will not wait.
HAS_BEGUN = "has_begun"

_READ_BYTES = 64 << 10
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)

_Origin = tuple[bytes, bytes, int | None]


def open_transport(network: Network) -> httpx.AsyncBaseTransport:
    if network.proxy is None:
        return H11Transport(partial(_tls_context, network.ca_file))
    limits = httpx.Limits(
        max_connections=None,
        max_keepalive_connections=MAX_IDLE_CONNECTIONS,
        keepalive_expiry=IDLE_SECONDS,
    )
    verify = _tls_context(network.ca_file)
    return httpx.AsyncHTTPTransport(proxy=network.proxy, verify=verify, limits=limits)


@cache
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise httpx.ConnectError(f"SSL_CERT_FILE cannot be used: {error}") from None


class _Connection:
    def __init__(self, origin: _Origin, tcp: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self.origin = origin
        self.http = h11.Connection(h11.CLIENT)
        self.has_answered = False
        self.expires = 0.0
        self._socket = tcp.socket
        self._stream = stream

    @property
    def is_stale(self) -> bool:
        """An idle connection has nothing to read unless the server has closed it."""
        return self._socket.is_readable()

    def close(self) -> None:
        self._socket.close()

    async def exchange(self, request: h11.Request, body: list[bytes]) -> h11.Response:
        self.has_answered = False
        writes = [self.http.send(request)]
        for piece in body:
            writes += self.http.send_with_data_passthrough(h11.Data(piece)) or ()
        writes += self.http.send_with_data_passthrough(h11.EndOfMessage()) or ()
        if len(writes) > 1 and len(writes[1]) <= 2 * JOINED_BYTES:
            writes[:2] = [writes[0] + writes[1]]
        try:
            for data in writes:
                await self._stream.send_all(data)
        except _BROKEN:
            pass  # a server may refuse, and say why, before it has read everything
        while not isinstance(event := self.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                await self.read()
        return event

    def next_event(self) -> object:
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError:  # its text may quote the answer
            raise httpx.RemoteProtocolError("the response is cut short or is not HTTP") from None

    async def read(self) -> None:
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except _BROKEN:
            raise httpx.ReadError("the connection broke") from None
        self.has_answered = self.has_answered or bool(data)
        self.http.receive_data(bytes(data))


class _Body(httpx.AsyncByteStream):
    def __init__(self, connection: _Connection, keep: Callable[[_Connection], None]) -> None:
        self._connection: _Connection | None = connection
        self._keep = keep
        self._pieces: list[bytes] = []
        self._fault: Exception | None = None

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        while not self._pieces and not self.gather():
            if self._fault:
                raise self._fault
            if self._connection is None:
                raise StopAsyncIteration
            await self._connection.read()
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def gather(self) -> bool:
        """Take in all that has been read. True if there is something to hand over."""
        while connection := self._connection:
            try:
                event = connection.next_event()
            except httpx.RemoteProtocolError as fault:
                self._fault = fault  # what came before it is good, and goes first
                break
            if type(event) is h11.Data:
                self._pieces.append(event.data)
            elif event is h11.NEED_DATA:
                break
            else:
                self._connection = None
                self._keep(connection)
        return bool(self._pieces)

    async def aclose(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class H11Transport(httpx.AsyncBaseTransport):
    def __init__(self, tls_context: Callable[[], ssl.SSLContext]) -> None:
        self._tls_context = tls_context
        self._idle: list[_Connection] = []  # oldest first

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        head = h11.Request(method=request.method, target=url.raw_path, headers=request.headers.raw)
        assert isinstance(request.stream, httpx.AsyncByteStream)
        body = [piece async for piece in request.stream]
        origin = (url.raw_scheme, url.raw_host, url.port)
        if connection := self._take_idle(origin):
            try:
                return await self._exchange(connection, head, body)
            except httpx.TransportError:
                if connection.has_answered:
                    raise  # otherwise the server had closed it, unseen, and a new one takes over
        return await self._exchange(await self._connect(origin), head, body)

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _exchange(
        self, connection: _Connection, head: h11.Request, body: list[bytes]
    ) -> httpx.Response:
        try:
            response = await connection.exchange(head, body)
        except BaseException:
            connection.close()
            raise
        stream = _Body(connection, self._keep)
        return httpx.Response(
            response.status_code,
            headers=response.headers.raw_items(),
            stream=stream,
            extensions={HAS_BEGUN: stream.gather()},
        )

    async def _connect(self, origin: _Origin) -> _Connection:
        scheme, host, port = origin
        is_tls = scheme == b"https"
        try:
            with trio.fail_after(CONNECT_SECONDS):
                tcp = await trio.open_tcp_stream(host, port or (443 if is_tls else 80))
                return _Connection(origin, tcp, await self._secure(tcp, host) if is_tls else tcp)
        except trio.TooSlowError:
            raise httpx.ConnectTimeout(f"no connection in {CONNECT_SECONDS} s") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from None
        except trio.BrokenResourceError as error:
            raise httpx.ConnectError(f"TLS failed: {error.__cause__}") from None

    async def _secure(self, tcp: trio.SocketStream, host: bytes) -> trio.abc.Stream:
        try:
            context = self._tls_context()
            tls = trio.SSLStream(tcp, context, server_hostname=host, https_compatible=True)
            await tls.do_handshake()
        except BaseException:
            tcp.socket.close()
            raise
        return tls

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        self._trim()
        for connection in [each for each in reversed(self._idle) if each.origin == origin]:
            self._idle.remove(connection)
            if not connection.is_stale:
                return connection
            connection.close()
        return None

    def _keep(self, connection: _Connection) -> None:
        http = connection.http
        if (
            http.our_state is h11.DONE
            and http.their_state is h11.DONE
            and not http.trailing_data[0]
        ):
            http.start_next_cycle()
            connection.expires = trio.current_time() + IDLE_SECONDS
            self._idle.append(connection)
            self._trim()
        else:
            connection.close()

    def _trim(self) -> None:
        idle, now = self._idle, trio.current_time()
        while idle and (len(idle) > MAX_IDLE_CONNECTIONS or idle[0].expires < now):
            idle.pop(0).close()
