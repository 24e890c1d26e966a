"""HTTP/1.1 on trio and h11, behind httpx's transport interface.

It hands over all that one socket read brought and never waits for more. That, and a turn
that takes few `await`s, is why it stands in for httpx's own, which serves behind a proxy.

A connection is kept through a user's pause, so that the next turn need not wait for DNS, TCP and
TLS. But a kept connection can die silently, and silence looks just like a slow model. So it is kept
for long only if the kernel can say whether the upstream has acknowledged a request.
"""

import select
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Self

import h11
import httpx
import trio
from msgspec import Struct

from shunt_trio.net import Network, heads
from shunt_trio.net.sockets import TcpStream, Unacknowledged
from shunt_trio.wire.headers import Headers, find

CONNECT_SECONDS = 10
IDLE_SECONDS = 330  # a pause of five minutes, and a little more
UNWATCHED_IDLE_SECONDS = 60  # where acknowledgements cannot be seen, as through a proxy
ACKNOWLEDGE_SECONDS = 3
ROUND_TRIP_SECONDS = 2
MAX_IDLE_CONNECTIONS = 64
MAX_HEADER_BYTES = 100 << 10  # as in httpx's own
# An upload shows progress a write at a time, and TLS encrypts a whole one without yielding.
WRITE_BYTES = 256 << 10

# A response extension, as in httpx: after a 101, the connection itself.
NETWORK_STREAM = "network_stream"

_READ_BYTES = 64 << 10
_NOT_HTTP = "the response is cut short or is not HTTP"
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)

_Origin = tuple[bytes, bytes, int | None]


class Request(Struct, frozen=True):
    """A request whose headers are as they go out, with `host` and the body's length."""

    method: str
    url: httpx.URL
    headers: Headers
    body: httpx.AsyncByteStream


class Response(Struct, frozen=True):
    """The head of a response, with the stream of its body, which must be closed."""

    status: int
    headers: Headers  # with their names as they came
    body: httpx.AsyncByteStream
    has_begun: bool = False  # Some of the body came with the head, so one read will not wait.

    @classmethod
    def of(cls, response: httpx.Response) -> Self:
        """Return httpx's form of a response in ours."""
        assert isinstance(response.stream, httpx.AsyncByteStream)
        return cls(response.status_code, response.headers.raw, response.stream)


async def send(transport: httpx.AsyncBaseTransport, request: Request) -> Response:
    """Send a request through any transport. Raises `httpx.TransportError`.

    Ours is spared httpx's own objects, which take time to build for each header.
    """
    if isinstance(transport, H11Transport):
        return await transport.send(request)
    response = await transport.handle_async_request(
        httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.body,
            extensions={"timeout": {"connect": CONNECT_SECONDS}},
        )
    )
    return Response.of(response)


def open_transport(network: Network) -> httpx.AsyncBaseTransport:
    """Return a new transport that reaches upstreams in the way that `network` says."""
    if network.proxy is None:
        return H11Transport(partial(_tls_context, network.ca_file, network.extra_ca_file))
    limits = httpx.Limits(
        max_connections=None,
        max_keepalive_connections=MAX_IDLE_CONNECTIONS,
        keepalive_expiry=UNWATCHED_IDLE_SECONDS,
    )
    verify = _tls_context(network.ca_file, network.extra_ca_file)
    is_tls = network.proxy.lower().startswith("https:")
    proxy = httpx.Proxy(network.proxy, ssl_context=verify if is_tls else None)
    return _Proxied(proxy=proxy, verify=verify, limits=limits)


class _Proxied(httpx.AsyncHTTPTransport):
    """httpx's own transport, for use behind a proxy, with errors that name the proxy."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send a request. An error in connecting says that it happened through the proxy."""
        try:
            return await super().handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise type(error)(f"through the proxy: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Return in words why a connection failed, from the innermost of the wrapped errors."""
    while not isinstance(error, ssl.SSLError):
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
            continue
        inner = error.__cause__ or next(filter(_is_error, error.args), None)
        if not inner:
            break
        error = inner
    if isinstance(error, socket.gaierror):
        return f"DNS failed: {error.strerror}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error}"
    if isinstance(error, trio.TooSlowError | trio.Cancelled):
        return f"no connection in {CONNECT_SECONDS} s"
    return str(error) or type(error).__name__


def _is_error(value: object) -> bool:
    """Return whether `value` is an exception."""
    return isinstance(value, BaseException)


@cache
def _tls_context(ca_file: str | None, extra_ca_file: str | None) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or else the system, and also `extra_ca_file`."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise httpx.ConnectError(f"SSL_CERT_FILE cannot be used: {error}") from None
    if extra_ca_file:
        with suppress(OSError):  # the config warns of it
            context.load_verify_locations(extra_ca_file)
    return context


class _Connection:
    """One connection to an upstream, which carries one request at a time."""

    def __init__(self, origin: _Origin, stream: TcpStream) -> None:
        self.origin = origin
        self.http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEADER_BYTES)
        self.expires = 0.0
        self._is_watched = False  # whether the kernel says what the upstream has acknowledged
        self._has_answered = False
        self._sent_at = 0.0
        self._stream = stream

    @property
    def is_stale(self) -> bool:
        """Whether this idle connection has ended. If it has not, there is nothing to read."""
        poll = select.poll()
        poll.register(self._stream.socket, select.POLLIN)
        return bool(poll.poll(0))

    @property
    def was_already_closed(self) -> bool:
        """Whether the request that has just failed met a connection that the server had closed.

        If it did not, the server may have begun work that it bills.
        """
        return not self._has_answered and trio.current_time() - self._sent_at < ROUND_TRIP_SECONDS

    def close(self) -> None:
        """Close the socket."""
        self._stream.close()

    def become_idle(self) -> None:
        """Get ready for another request, and set the time until which that may come."""
        self.http.start_next_cycle()
        self._is_watched = self._stream.keep_alive()
        seconds = IDLE_SECONDS if self._is_watched else UNWATCHED_IDLE_SECONDS
        self.expires = trio.current_time() + seconds

    async def exchange(self, request: Request) -> h11.Response | h11.InformationalResponse:
        """Send a request, and return its response's head.

        Raises `httpx.TransportError`, or `Unacknowledged` if this connection died while idle.
        """
        self._has_answered = False
        if self._is_watched:
            self._stream.expect_acknowledgement(ACKNOWLEDGE_SECONDS)
        await trio.lowlevel.checkpoint_if_cancelled()
        # A server may refuse, say why, and close before it has read everything.
        with suppress(*_BROKEN):
            await self._send(request)
        self._sent_at = trio.current_time()
        while True:
            event = self.next_event()
            if event is h11.NEED_DATA:
                await self.read()
                continue
            if isinstance(event, h11.Response):
                return event
            if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                return event

    def switched(self) -> "_Switched":
        """Return this connection for another protocol's use, after a 101."""
        return _Switched(self._stream, self.http.trailing_data[0])

    async def _send(self, request: Request) -> None:
        """Send the request in as few writes as its length allows."""
        try:
            headers, lines = heads.split(request.headers)
            event = h11.Request(method=request.method, target=request.url.raw_path, headers=headers)
            batch = [heads.joined(self.http.send(event), lines)]
        except h11.LocalProtocolError:  # its text may quote a key
            raise httpx.LocalProtocolError("a header of the request is not valid HTTP") from None
        length = int(find(headers, b"content-length") or 0)
        taken = written = 0
        async for piece in request.body:
            batch += self.http.send_with_data_passthrough(h11.Data(piece)) or ()
            taken += len(piece)
            # The last piece is written before the stream ends, which tells that it has been sent.
            if taken >= length or taken - written >= WRITE_BYTES:
                if written:
                    await trio.lowlevel.checkpoint()
                await self._stream.send_parts(batch)
                batch, written = [], taken
        batch += self.http.send_with_data_passthrough(h11.EndOfMessage()) or ()
        if batch:
            await self._stream.send_parts(batch)

    def next_event(self) -> object:
        """Return h11's next event. Raises `httpx.RemoteProtocolError` if the answer is not HTTP."""
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError as error:  # its text may quote the answer
            error.__traceback__ = None  # h11 makes a cycle of it, which would keep the request
            raise httpx.RemoteProtocolError(_NOT_HTTP) from None

    async def read(self) -> None:
        """Read from the socket once, and give the bytes to h11. Raises `httpx.ReadError`."""
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except _BROKEN:
            raise httpx.ReadError("the connection broke") from None
        self._has_answered = self._has_answered or bool(data)
        self.http.receive_data(data)


class _Switched(httpx.AsyncByteStream):
    """A connection that has left HTTP. It also stands for the body of the 101, which closes it."""

    def __init__(self, stream: TcpStream, unread: bytes) -> None:
        self._stream = stream
        self._unread = unread

    async def read(self, max_bytes: int) -> bytes:
        """Return some bytes, or none at the end of the stream."""
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data or await self._stream.receive_some(max_bytes)

    async def write(self, buffer: bytes) -> None:
        """Send all of `buffer`."""
        await self._stream.send_all(buffer)

    async def aclose(self) -> None:
        """Close the connection."""
        self._stream.close()


class _Body(httpx.AsyncByteStream):
    """A response's body. When it has been read to its end, its connection is passed to `keep`."""

    def __init__(self, connection: _Connection, keep: Callable[[_Connection], None]) -> None:
        self._connection: _Connection | None = connection
        self._keep = keep
        self._pieces: list[bytes] = []
        self._is_broken = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        while not self._pieces:
            if self._is_broken:
                raise httpx.RemoteProtocolError(_NOT_HTTP)
            if self._connection is None:
                raise StopAsyncIteration
            await self._connection.read()
            self.gather()
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def gather(self) -> bool:
        """Collect the pieces of the body that have arrived, and return whether there are any."""
        while connection := self._connection:
            try:
                event = connection.next_event()
            except httpx.RemoteProtocolError:
                self._is_broken = True  # what came before it is good, and goes first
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
        """Close the connection, unless the body was read to its end."""
        if self._connection:
            self._connection.close()
            self._connection = None


class H11Transport(httpx.AsyncBaseTransport):
    """A pool of HTTP/1.1 connections that go straight to their upstreams."""

    def __init__(self, tls_context: Callable[[], ssl.SSLContext]) -> None:
        self._tls_context = tls_context
        self._idle: list[_Connection] = []  # oldest first

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Do what `send` does, with httpx's forms of a request and a response."""
        assert isinstance(request.stream, httpx.AsyncByteStream)
        ours = Request(request.method, request.url, request.headers.raw, request.stream)
        response = await self.send(ours)
        body = response.body
        extensions = {NETWORK_STREAM: body} if isinstance(body, _Switched) else {}
        return httpx.Response(
            response.status, headers=response.headers, stream=body, extensions=extensions
        )

    async def send(self, request: Request) -> Response:
        """Send a request on a kept connection, or on a new one if that turns out to be dead."""
        url = request.url
        origin = (url.raw_scheme, url.raw_host, url.port)
        connection = self._take_idle(origin)
        if connection:
            try:
                return await self._exchange(connection, request)
            except Unacknowledged:
                await self.aclose()  # what killed it has probably killed the other idle ones too
            except httpx.TransportError:
                if not connection.was_already_closed:
                    raise
        return await self._exchange(await self._connect(origin), request)

    async def aclose(self) -> None:
        """Close the idle connections."""
        while self._idle:
            self._idle.pop().close()

    async def _exchange(self, connection: _Connection, request: Request) -> Response:
        """Send `request` on `connection`, and return the response once its headers have come.

        The connection is closed if that fails. A 101 response carries the switched connection.
        """
        try:
            response = await connection.exchange(request)
        except BaseException:
            connection.close()
            raise
        headers = response.headers.raw_items()
        if response.status_code == 101:
            return Response(101, headers, connection.switched())
        body = _Body(connection, self._keep)
        return Response(response.status_code, headers, body, has_begun=body.gather())

    async def _connect(self, origin: _Origin) -> _Connection:
        """Open a new connection, with TLS for `https`. Raises an httpx error that says why not."""
        scheme, host, port = origin
        is_tls = scheme == b"https"
        try:
            with trio.fail_after(CONNECT_SECONDS):
                port = port or (443 if is_tls else 80)
                stream = TcpStream(await trio.open_tcp_stream(host, port))
                if is_tls:
                    await self._secure(stream, host)
                return _Connection(origin, stream)
        except trio.TooSlowError:
            raise httpx.ConnectTimeout(f"no connection in {CONNECT_SECONDS} s") from None
        except OSError as error:
            raise httpx.ConnectError(_cause(error)) from None

    async def _secure(self, stream: TcpStream, host: bytes) -> None:
        """Start TLS with `host` on `stream`, and close the stream if that does not succeed.

        Raises `httpx.ConnectError` if the handshake fails.
        """
        with ExitStack() as on_failure:
            on_failure.callback(stream.close)
            try:
                await stream.start_tls(self._tls_context(), host.decode())
            except OSError as error:
                raise httpx.ConnectError(f"TLS failed: {error}") from None
            on_failure.pop_all()

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        """Take the newest live idle connection to `origin` out of the pool, if there is one."""
        self._trim()
        for connection in self._idle[::-1]:
            if connection.origin != origin:
                continue
            self._idle.remove(connection)
            if not connection.is_stale:
                return connection
            connection.close()
        return None

    def _keep(self, connection: _Connection) -> None:
        """Put a connection back in the pool if it can carry another request, or else close it."""
        http = connection.http
        if (
            http.our_state is h11.DONE
            and http.their_state is h11.DONE
            and not http.trailing_data[0]
        ):
            connection.become_idle()
            self._idle.append(connection)
            self._trim()
        else:
            connection.close()

    def _trim(self) -> None:
        """Close the idle connections that have expired, and the oldest if there are too many."""
        idle, now = self._idle, trio.current_time()
        while idle and (len(idle) > MAX_IDLE_CONNECTIONS or idle[0].expires < now):
            idle.pop(0).close()
