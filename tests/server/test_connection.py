"""Whatever one client does on its socket, the stream beside it goes on."""

import itertools
import json
import socket
from contextlib import suppress
from functools import partial

import h2.connection
import h2.events
import httpx
import hypercorn.trio
import pytest
import trio
import trio.testing

from shunt_trio.server.client_socket import BODY_IDLE_SECONDS, IDLE_SECONDS, STALLED_SECONDS
from shunt_trio.server.connection import Connections
from shunt_trio.server.exchange import DRAIN_SECONDS
from tests.support import configs
from tests.support.anthropic_streams import frames, message
from tests.support.conversation import headers, request
from tests.support.gateway import gateway_with
from tests.support.inprocess import InProcess
from tests.support.process import PATIENCE
from tests.support.upstream import HANG, Upstream, sse_answer

LIMIT = 1 << 20
CONFIG = configs.table(
    "[server]",
    sse_keepalive_seconds=0,
    limits={"max_request_bytes": LIMIT},
    timeouts={"upstream_idle_ms": 0},
) + configs.router("noop", "claude-noop")
NOOP = b'{"model":"claude-noop"}'
FILLER = b": %b\n\n" % (b"x" * 60_000)


def head(*lines, start=b"POST /v1/messages HTTP/1.1"):
    return b"\r\n".join([start, b"host: localhost", *lines, b"", b""])


def post(body, *lines):
    return head(b"content-length: %d" % len(body), *lines) + body


async def read_until(stream, end=None):
    """To the end of the connection, if `end` is not seen before."""
    data = b""
    with suppress(trio.BrokenResourceError):
        while (end is None or end not in data) and (more := await stream.receive_some()):
            data += more
    return data


class Site:
    def __init__(self):
        self.release = trio.Event()
        self.upstream = Upstream(self._answer)
        self.shunt = InProcess(CONFIG, self.upstream)

    async def _answer(self, seen):
        first, *rest = frames(message())
        if seen.method == "GET":
            return sse_answer([HANG])
        if seen.model == "endless":
            return sse_answer(itertools.repeat(FILLER))
        if seen.model == "long":
            return sse_answer([first, *[FILLER] * 20, *rest])
        return sse_answer([first, self.release, *rest])

    async def send(self, data):
        stream = await trio.testing.open_stream_to_socket_listener(self.listener)
        self.streams.append(stream)
        with suppress(trio.BrokenResourceError):
            await stream.send_all(data)
        return stream


@pytest.fixture
async def site(nursery):
    """A stream runs beside the test, and must finish whole after it."""
    site = Site()
    serve = partial(trio.serve_tcp, Connections(site.shunt.app).serve, 0, host="127.0.0.1")
    [site.listener], site.streams = await nursery.start(serve), []
    bystander = await site.send(post(b'{"model":"m","stream":true}'))
    await read_until(bystander, b"message_start")
    yield site
    site.release.set()
    assert b"message_stop" in await read_until(bystander, b"\r\n0\r\n\r\n")
    for stream in site.streams:
        await stream.aclose()
    await trio.testing.wait_all_tasks_blocked()
    assert (site.shunt.gateway.slots.in_use, site.shunt.gateway.buffers.in_use) == (0, 0)


UPGRADE = (b"connection: upgrade", b"upgrade: websocket", b"sec-websocket-version: 13")
ODD = {
    "too large by its length": (head(b"content-length: 99999999999"), b" 413 "),
    "too large, and all sent first": (post(bytes(20 * LIMIT)), b" 413 "),
    "too deep": (post(b'{"model":"m","x":' + b"[" * 100_000), b"nested too deeply"),
    "not HTTP": (b"\x16\x03\x01 hello\r\n\r\n", b" 400 "),
    "endless headers": (head(*[b"x-a: " + b"a" * 1000] * 600)[:-2], b" 431 "),
    "a bad chunk": (head(b"transfer-encoding: chunked") + b"zz\r\n", b" 400 "),
    "a host that is not UTF-8": (post(NOOP).replace(b"localhost", b"\xff\xfe"), b" 403 "),
    "hints that are not UTF-8": (
        post(NOOP, b"x-claude-code-session-id: \xff", b"x-claude-code-agent-type: \xfe"),
        b"msg_noop_",
    ),
    "an offer of HTTP/2": (head(b"upgrade: h2c", start=b"GET /health HTTP/1.1"), b'"ok"'),
    "a WebSocket": (
        head(
            *UPGRADE,
            b"sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==",
            start=b"GET /v1/responses HTTP/1.1",
        ),
        b" 426 ",
    ),
    "a wait for 100 Continue": (post(NOOP, b"expect: 100-continue")[: -len(NOOP)], b" 100 "),
    "HTTP/1.0": (post(NOOP).replace(b"HTTP/1.1", b"HTTP/1.0"), b"msg_noop_"),
    "HTTP/1.0 without a host": (
        post(NOOP).replace(b"HTTP/1.1\r\nhost: localhost", b"HTTP/1.0"),
        b"msg_noop_",
    ),
}


@pytest.mark.parametrize(("sent", "expected"), ODD.values(), ids=ODD)
async def test_an_odd_request_gets_its_own_answer(site, sent, expected):
    assert expected in await read_until(await site.send(sent), expected)


async def test_a_websocket_upgrade_with_a_stray_byte_ends_only_its_connection(site):
    stream = await site.send(ODD["a WebSocket"][0] + b"x")
    await stream.send_eof()
    assert b" 101 " not in await read_until(stream)


async def test_an_endless_body_is_refused_and_then_cut_off(site):
    stream = await site.send(head(b"transfer-encoding: chunked"))
    async with trio.open_nursery() as nursery:

        async def pour():
            with pytest.raises(trio.BrokenResourceError):
                for _ in range(4000):
                    await stream.send_all(b"10000\r\n%b\r\n" % bytes(0x10000))

        nursery.start_soon(pour)
        assert b"request_too_large" in await read_until(stream, b"}}")


UNREAD = {
    "a body": head(
        b"transfer-encoding: chunked", b"x-api-key: dummy", start=b"GET /v1/models HTTP/1.1"
    ),
    "after a request": post(b'{"model":"m","stream":true}'),
}


@pytest.mark.parametrize("opening", UNREAD.values(), ids=UNREAD)
async def test_bytes_that_nobody_reads_do_not_pile_up(site, mock_clock, opening):
    stream = await site.send(opening)
    poured = []

    async def pour():
        for _ in range(100):
            poured.append(await stream.send_all(b"100000\r\n%b\r\n" % bytes(0x100000)))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pour)
        await trio.testing.wait_all_tasks_blocked(0.1)
        nursery.cancel_scope.cancel()
    assert len(poured) < 100
    mock_clock.jump(3)
    await stream.aclose()


async def test_pipelined_requests_are_answered_in_order(site):
    stream = await site.send(post(NOOP) + post(b"{") + post(NOOP, b"connection: close"))
    answers = (await read_until(stream)).split(b"HTTP/1.1 ")[1:]
    assert [answer[:3] for answer in answers] == [b"200", b"400", b"200"]


async def test_a_body_in_tiny_chunks_is_read_whole(site):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in NOOP + b" " * 100)
    stream = await site.send(head(b"transfer-encoding: chunked") + chunks + b"0\r\n\r\n")
    assert b"msg_noop_" in await read_until(stream, b"msg_noop_")


async def test_the_answer_to_head_has_no_body_and_its_connection_goes_on(site):
    asked = head(start=b"HEAD /health HTTP/1.1") + post(NOOP, b"connection: close")
    first, second = (await read_until(await site.send(asked))).split(b"HTTP/1.1 200")[1:]
    assert first.endswith(b"\r\n\r\n") and b"msg_noop_" in second


async def test_a_connection_is_idle_only_from_the_end_of_its_last_request(site, mock_clock):
    stream = await site.send(b"")
    for _ in range(3):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(IDLE_SECONDS - 1)
        await trio.testing.wait_all_tasks_blocked()
        await stream.send_all(post(NOOP))
        assert b"msg_noop_" in await read_until(stream, b"msg_noop_")
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(IDLE_SECONDS)
    assert b"HTTP/1.1" not in await read_until(stream)


async def test_headers_that_never_end_lose_their_connection(site, mock_clock):
    stream = await site.send(b"POST /v1/messages HTTP/1.1\r\n")
    for _ in range(2):
        await trio.testing.wait_all_tasks_blocked()
        await stream.send_all(b"x-a: b\r\n")
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(IDLE_SECONDS / 2 + 1)
    assert await read_until(stream) == b""


async def test_a_body_that_stalls_gets_408(site, mock_clock):
    stream = await site.send(post(NOOP)[:-1])
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(BODY_IDLE_SECONDS + 1)
    answer = await read_until(stream, b"}}")
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["type"] == "timeout_error"


async def test_a_client_that_stops_reading_is_dropped_with_its_upstream_call(site, mock_clock):
    await site.send(post(b'{"model":"endless","stream":true}'))
    seen = await site.upstream.request(1)
    await trio.testing.wait_all_tasks_blocked(0.1)
    assert not seen.closed.is_set()
    mock_clock.jump(STALLED_SECONDS + 1)
    await seen.closed.wait()


@pytest.mark.parametrize("linger", [b"\1\0\0\0\0\0\0\0", bytes(8)], ids=["reset", "closed"])
@pytest.mark.parametrize(
    ("model", "after"),
    # Behind bytes that wait for their turn, only a write can show that the client has gone.
    [(b"m", b""), (b"endless", b""), (b"endless", b"\r\n"), (b"endless", post(NOOP))],
    ids=["silent", "alone", "stray", "pipelined"],
)
async def test_a_client_that_leaves_closes_its_upstream_call(site, linger, model, after):
    stream = await site.send(post(b'{"model":"%b","stream":true}' % model) + after)
    seen = await site.upstream.request(1)
    await trio.testing.wait_all_tasks_blocked()
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    await stream.aclose()
    with trio.fail_after(PATIENCE):
        await seen.closed.wait()


async def test_a_client_that_insists_on_http2_gets_its_turn(site):
    url = f"http://localhost:{site.listener.socket.getsockname()[1]}/v1/messages"
    async with httpx.AsyncClient(http1=False, http2=True, trust_env=False, verify=False) as client:
        answer = await client.post(url, content=NOOP + b" " * 200_000)
    assert (answer.http_version, answer.json()["type"]) == ("HTTP/2", "message")


class Http2Client:
    """An HTTP/2 client that makes room for a stream's answer only while it reads that stream."""

    def __init__(self, stream):
        self._stream, self._events = stream, []
        self._http = h2.connection.H2Connection()
        self._http.initiate_connection()
        self._http.increment_flow_control_window(1 << 30)

    async def begin(self, *headers):
        number = self._http.get_next_available_stream_id()
        target = {":method": "POST", ":path": "/v1/messages", ":scheme": "http"}
        self._http.send_headers(number, [*target.items(), (":authority", "localhost"), *headers])
        await self._flush()
        return number

    async def send(self, number, data, *, is_last=True):
        while self._http.local_flow_control_window(number) < len(data):
            await self._receive()
        self._http.send_data(number, data, end_stream=is_last)
        await self._flush()

    async def post(self, body):
        number = await self.begin()
        await self.send(number, body)
        return number

    async def read(self, number, until):
        """Return the stream's body from here up to `until`, which is bytes or a type of event."""
        body = b""
        while True:
            own = [event for event in self._events if getattr(event, "stream_id", 0) == number]
            for event in own:
                self._events.remove(event)
                if isinstance(event, h2.events.DataReceived):
                    body += event.data
                    self._http.acknowledge_received_data(len(event.data), number)
                if type(event) is until or (isinstance(until, bytes) and until in body):
                    await self._flush()
                    return body
            await self._flush()
            await self._receive()

    async def _receive(self):
        data = await self._stream.receive_some()
        assert data, "the gateway closed the connection"
        self._events += self._http.receive_data(data)

    async def _flush(self):
        await self._stream.send_all(self._http.data_to_send())


async def test_an_http2_client_that_stops_reading_holds_up_and_then_loses_that_stream(
    site, mock_clock
):
    client = Http2Client(await site.send(b""))
    beside = await client.post(b'{"model":"m","stream":true}')
    await client.read(beside, b"message_start")
    stalled = await client.post(b'{"model":"long","stream":true}')
    seen = await site.upstream.request(2)
    await trio.testing.wait_all_tasks_blocked(0.1)
    assert not seen.finished and not seen.closed.is_set()
    mock_clock.jump(STALLED_SECONDS + 1)
    await seen.closed.wait()
    assert len(await client.read(stalled, h2.events.StreamReset)) < 1 << 16
    site.release.set()
    assert b"message_stop" in await client.read(beside, h2.events.StreamEnded)


async def test_an_http2_client_that_reads_gets_all_of_a_long_answer(site):
    client = Http2Client(await site.send(b""))
    number = await client.post(b'{"model":"long","stream":true}')
    body = await client.read(number, h2.events.StreamEnded)
    assert (body.count(FILLER), b"message_stop" in body) == (20, True)


async def test_an_http2_client_that_sends_on_after_a_413_keeps_its_other_streams(site, mock_clock):
    client = Http2Client(await site.send(b""))
    beside = await client.post(b'{"model":"m","stream":true}')
    refused = await client.begin(("content-length", str(100 * LIMIT)))
    await client.read(refused, b"request_too_large")
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(DRAIN_SECONDS + 1)
    await client.read(refused, h2.events.StreamEnded)
    for _ in range(20):  # more than the connection's window, which must be given back
        await client.send(refused, bytes(16_000), is_last=False)
    assert b"msg_noop_" in await client.read(await client.post(NOOP), h2.events.StreamEnded)
    site.release.set()
    assert b"message_stop" in await client.read(beside, h2.events.StreamEnded)


async def test_the_app_serves_a_turn_under_stock_hypercorn(nursery):
    shunt, _ = gateway_with(configs.tiers())
    settings = hypercorn.Config.from_mapping(bind="127.0.0.1:0")
    [url] = await nursery.start(hypercorn.trio.serve, shunt.app, settings)
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        answer = await client.post(f"{url}/v1/messages", json=request(), headers=headers())
    assert answer.headers["x-gateway-routed-model"] == configs.EFFICIENT
    assert "message_stop" in answer.text
