"""HTTP/1 toward a client: h11 on one side, and an ASGI app on the other.

The app runs in the connection's own task, and the socket is read only when the app asks for a
message. So a request gets to its upstream without a new task or a pass of the scheduler. It also
means that an app learns that its client has gone only while it reads or writes.
"""

from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

import h11
import trio

from shunt_trio.net import heads
from shunt_trio.server.client_socket import BODY_IDLE_SECONDS, ClientSocket, body_stalled
from shunt_trio.server.exchange import AsgiApp, Message, Scope
from shunt_trio.wire.headers import Headers

MAX_HEADER_BYTES = 64 << 10

_CLOSE = (b"connection", b"close")
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\n"  # the part of it that reads as an HTTP/1 request
_TO_HTTP2 = [(b"connection", b"upgrade"), (b"upgrade", b"h2c")]
_BODILESS_STATUSES = (204, 304)
_PIECES_AT_A_TIME = 16  # so that a body in tiny chunks does not hold up other streams


class Http2Wanted(NamedTuple):
    """How a client has asked for HTTP/2."""

    unread: bytes  # what it has sent in that protocol so far
    # The request that asked for an upgrade, which is to be answered in HTTP/2.
    headers: Headers | None = None
    settings: bytes | None = None


class Http1:
    """Serves the requests of one connection, one after another."""

    def __init__(
        self, client: ClientSocket, app: AsgiApp, about: Scope, may_stay_open: Callable[[], bool]
    ) -> None:
        """Serve `client` with `app`. `about` is the part of the ASGI scope that never changes."""
        self._client = client
        self._app = app
        self._about = about
        self._may_stay_open = may_stay_open
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEADER_BYTES)
        self._head = b""  # of a response, while it waits for the body's first piece
        self._sends_body = True

    async def serve(self) -> Http2Wanted | None:
        """Serve until the connection is to be closed, or the client asks for HTTP/2."""
        client, http = self._client, self._http
        while True:
            request = await self._next_event()
            while not isinstance(request, h11.Request):
                http.receive_data(await client.read())
                request = await self._next_event()
            client.set_idle(False)
            wanted = await self._serve_request(request)
            is_complete = http.our_state is h11.DONE and http.their_state is h11.DONE
            if wanted or not is_complete or client.is_draining:
                return wanted
            http.start_next_cycle()
            client.set_idle(True)
            await trio.lowlevel.checkpoint()  # The next request may be in the buffer already.

    async def _serve_request(self, request: h11.Request) -> Http2Wanted | None:
        """Run the app on one request. If the request asks for HTTP/2, return that wish instead."""
        http = self._http
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        named = dict(headers)
        upgrade = named.get(b"upgrade", b"").lower()
        if (request.method, request.target, request.http_version) == (b"PRI", b"*", b"2.0"):
            return Http2Wanted(_HTTP2_PREFACE + http.trailing_data[0])
        # A body would have to be read in HTTP/1 first, so a request that has one is not upgraded.
        if upgrade == b"h2c" and not named.keys() & {b"content-length", b"transfer-encoding"}:
            await self._inform(101, _TO_HTTP2)
            return _upgraded(request, headers, http.trailing_data[0])
        if http.they_are_waiting_for_100_continue:
            await self._inform(100, [])

        method = request.method.decode().upper()
        path, _, query = request.target.partition(b"?")
        scope = {
            **self._about,
            "type": "websocket" if upgrade == b"websocket" and method == "GET" else "http",
            "http_version": request.http_version.decode(),
            "method": method,
            "path": unquote(path.decode()),
            "query_string": query,
            "headers": headers,
        }
        self._sends_body = method != "HEAD"
        await self._app(scope, self._receive, self._send)
        await self._refuse(500)
        return None

    async def _receive(self) -> Message:
        """Return the next piece of the body. After the last, wait for the client to leave."""
        pieces: list[bytes] = []
        while True:
            event = await self._next_event()
            if type(event) is h11.Data:
                pieces.append(event.data)
                if len(pieces) % _PIECES_AT_A_TIME == 0:
                    await trio.lowlevel.checkpoint()
            elif pieces or type(event) is h11.EndOfMessage:
                body = pieces[0] if len(pieces) == 1 else b"".join(pieces)
                return {"type": "http.request", "body": body, "more_body": event is h11.NEED_DATA}
            elif event is h11.PAUSED:  # The next request has begun, and must wait its turn.
                await trio.sleep_forever()
            elif self._http.their_state is h11.SEND_BODY:
                await self._read_body()
            else:
                self._http.receive_data(await self._client.read())

    async def _read_body(self) -> None:
        """Read more of the request's body from the client, and feed it to h11.

        Raises the error of `body_stalled` if nothing comes for `BODY_IDLE_SECONDS`.
        """
        with trio.move_on_after(BODY_IDLE_SECONDS):
            self._http.receive_data(await self._client.read())
            return
        raise body_stalled()

    async def _next_event(self) -> object:
        """Return h11's next event. A client that breaks the protocol is told so, and dropped."""
        try:
            return self._http.next_event()
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint
        await self._refuse(status)
        return await self._client.drop()

    async def _send(self, message: Message) -> None:
        """Send a part of a response, or of the refusal of a WebSocket, which has the same form."""
        http = self._http
        if "status" in message:
            status = message["status"]
            headers, lines = heads.split(message["headers"])
            if not self._may_stay_open():
                headers.append(_CLOSE)
            head = http.send(h11.Response(status_code=status, headers=headers))
            # ASGI lets the head wait for the first piece of the body, so they share one write.
            self._head = heads.joined(head, lines)
            self._sends_body = self._sends_body and status not in _BODILESS_STATUSES
            return
        if "body" not in message:  # `websocket.close`, for which ASGI names this status
            await self._refuse(403)
            return
        data, self._head = self._head, b""
        if message["body"] and self._sends_body:
            data += http.send(h11.Data(message["body"]))
        if not message.get("more_body"):
            data += http.send(h11.EndOfMessage())
        if data:
            await self._client.write(data)

    async def _inform(self, status: int, headers: Headers) -> None:
        """Send an interim (1xx) response, such as `100 Continue`."""
        interim = h11.InformationalResponse(status_code=status, headers=headers)
        await self._client.write(self._http.send(interim))

    async def _refuse(self, status: int) -> None:
        """Answer with `status` alone, unless a response has begun."""
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await self._send({"status": status, "headers": [(b"content-length", b"0"), _CLOSE]})
            await self._send({"body": b""})


def _upgraded(request: h11.Request, headers: Headers, unread: bytes) -> Http2Wanted:
    """Return a request for an upgrade in the form that HTTP/2 gives it."""
    named = dict(headers)
    pseudo = [(b":method", request.method), (b":path", request.target)]
    if b"host" in named:
        pseudo.append((b":authority", named[b"host"]))
    return Http2Wanted(unread, [*pseudo, *headers], named.get(b"http2-settings", b""))
