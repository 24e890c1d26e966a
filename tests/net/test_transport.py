"""One contract for both transports: our own, and httpx's behind a proxy."""

import ctypes
import random
import socket
import ssl
import struct
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest
import trio
import trio.testing
import trustme

from shunt_trio.config.network import network_for
from shunt_trio.config.secrets import Secret
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient, Incoming, TooSlow, WaitLimits
from shunt_trio.net.sockets import TcpStream
from shunt_trio.net.transport import ACKNOWLEDGE_SECONDS, Response, open_transport
from tests.support.gateway import playing
from tests.support.upstream import CUT, HANG, Answer, Upstream


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca = trustme.CA()
    ca.path = str(tmp_path_factory.mktemp("ca") / "ca.pem")
    ca.cert_pem.write_to_path(ca.path)
    return ca


def tls_for(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


async def listen(nursery, handler):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, handler, [listener])
    return f"http://127.0.0.1:{listener.socket.getsockname()[1]}"


async def tunnel(client):
    async def pump(source, sink):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        pumps.cancel_scope.cancel()

    if not (connect := await client.receive_some()):
        return
    port = int(connect.split()[1].rpartition(b":")[2])
    async with await trio.open_tcp_stream("127.0.0.1", port) as server:
        with suppress(trio.BrokenResourceError):
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        async with trio.open_nursery() as pumps:
            pumps.start_soon(pump, client, server)
            pumps.start_soon(pump, server, client)


async def post(transport, url, body=b"{}"):
    return await transport.handle_async_request(httpx.Request("POST", url, content=body))


@pytest.fixture(params=["plain", "tls", "tls through a proxy"])
async def line(request, serve, nursery, authority):
    """`await line(handler)` gives the transport and the upstream."""
    proxy = Secret(await listen(nursery, tunnel)) if "proxy" in request.param else None
    tls = tls_for(authority) if "tls" in request.param else None
    async with open_transport(Network(proxy, authority.path)) as transport:

        async def connect(script):
            async def handler(seen):
                return Answer(script(seen) if callable(script) else script)

            return transport, await serve(handler, tls)

        yield connect


@pytest.mark.parametrize("size", [2, 300_000, 5_000_000])
async def test_a_body_arrives_whole_in_both_directions(line, size):
    transport, upstream = await line(lambda seen: seen.body)
    body = bytes(range(256)) * (size // 256) + b"{}"
    assert await (await post(transport, upstream.url, body)).aread() == body


async def test_turns_share_one_connection(line):
    transport, upstream = await line([b"a", b"b"])
    for _ in range(3):
        assert await (await post(transport, upstream.url)).aread() == b"ab"
    assert [seen.connection for seen in upstream.seen] == [0, 0, 0]


async def test_a_chunk_is_handed_over_without_waiting_and_closing_hangs_up(line):
    transport, upstream = await line([b"first", HANG])
    response = await post(transport, upstream.url)
    chunks = aiter(response.stream)
    assert await anext(chunks) == b"first"
    await response.aclose()
    await upstream.seen[0].closed.wait()


async def test_what_came_before_a_cut_is_delivered_and_then_it_fails(line):
    transport, upstream = await line([b"first", 0.01, CUT])
    chunks = aiter((await post(transport, upstream.url)).stream)
    assert await anext(chunks) == b"first"
    with pytest.raises(httpx.TransportError):
        await anext(chunks)


async def test_cancelled_requests_leave_the_transport_usable(line):
    transport, upstream = await line(lambda seen: [HANG] if seen.body == b"hang" else b"ok")
    for attempt in range(40):
        with trio.move_on_after(attempt / 4000):
            await (await post(transport, upstream.url, b"hang")).aread()
    assert await (await post(transport, upstream.url)).aread() == b"ok"


@pytest.mark.parametrize("fault", ["unknown authority", "another name", "unreadable CA file"])
async def test_a_certificate_that_does_not_check_out_fails_to_connect(serve, authority, fault):
    name = "example.invalid" if fault == "another name" else "127.0.0.1"
    issuer = trustme.CA() if fault == "unknown authority" else authority
    upstream = await serve(None, tls_for(issuer, name))
    ca_file = authority.path + "x" * (fault == "unreadable CA file")
    async with open_transport(Network(None, ca_file)) as transport:
        with pytest.raises(httpx.ConnectError, match=r"CERTIFICATE_VERIFY_FAILED|SSL_CERT_FILE"):
            await post(transport, upstream.url)
    assert upstream.seen == []


async def test_extra_certificates_are_trusted_beside_the_others(serve, authority, tmp_path):
    extra, path = trustme.CA(), str(tmp_path / "extra.pem")
    extra.cert_pem.write_to_path(path)
    environ = {"SSL_CERT_FILE": authority.path, "NODE_EXTRA_CA_CERTS": path}
    for issuer in authority, extra:
        upstream = await serve(playing(lambda seen: Answer(b"ok")), tls_for(issuer))
        async with open_transport(network_for(urlsplit(upstream.url), environ)) as transport:
            assert await (await post(transport, upstream.url)).aread() == b"ok"


class NoNames(trio.abc.HostnameResolver):
    async def getaddrinfo(self, *question, **more):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    async def getnameinfo(self, *question):
        raise NotImplementedError


async def test_a_failure_to_connect_names_its_cause(serve, nursery, authority):
    async def refuse(client):
        await client.receive_some()
        await client.send_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")

    untrusted = (await serve(None, tls_for(trustme.CA()))).url
    refusing, tunnelling = await listen(nursery, refuse), await listen(nursery, tunnel)
    trio.socket.set_custom_hostname_resolver(NoNames())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for proxy, url, cause in [
            (None, "https://a.invalid", "^DNS failed: Name or service not known"),
            (None, nobody, "Connection refused"),
            (None, untrusted, "^TLS failed: .*CERTIFICATE_VERIFY_FAILED"),
            (nobody, untrusted, "^through the proxy: .*Connection refused"),
            ("http://proxy.invalid", untrusted, "^through the proxy: DNS failed"),
            (refusing, untrusted, "^through the proxy: 407"),
            (tunnelling, untrusted, "^through the proxy: TLS failed"),
        ]:
            async with open_transport(Network(proxy, authority.path)) as transport:
                with pytest.raises(httpx.TransportError, match=cause):
                    await post(transport, url)


OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
DELAYED_ACK_SECONDS = 0.25  # the kernel acknowledges in real time, so the mock clock waits for it


async def scripted(nursery, *connections):
    """Each connection answers its requests with these bytes in turn, and then closes."""
    scripts = list(connections)

    async def handler(stream):
        for answer in scripts.pop(0):
            await stream.receive_some()
            await stream.send_all(answer)

    return await listen(nursery, handler)


@pytest.mark.parametrize("first", [[OK], [OK, b""], [OK + b"extra"]], ids=str)
async def test_a_kept_connection_that_went_bad_is_replaced_at_once(nursery, first):
    url = await scripted(nursery, first, [OK])
    async with open_transport(Network()) as transport:
        for _ in range(2):
            assert await (await post(transport, url)).aread() == b"ok"


async def test_a_request_that_got_part_of_an_answer_is_never_sent_again(nursery):
    url = await scripted(nursery, [OK, b"HTTP/1.1 2"], [OK])
    async with open_transport(Network()) as transport:
        await (await post(transport, url)).aread()
        with pytest.raises(httpx.RemoteProtocolError):
            await post(transport, url)


async def test_a_request_that_the_server_has_worked_on_is_never_sent_again(serve, mock_clock):
    async def handler(seen):
        if seen.body == b"slow":
            await trio.testing.wait_all_tasks_blocked(DELAYED_ACK_SECONDS)
            mock_clock.jump(30)
            return CUT
        return Answer(b"ok")

    upstream = await serve(handler)
    async with open_transport(Network()) as transport:
        await (await post(transport, upstream.url)).aread()
        with pytest.raises(httpx.TransportError):
            await post(transport, upstream.url, b"slow")
    assert [seen.body for seen in upstream.seen] == [b"{}", b"slow"]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refusal_that_comes_before_the_body_is_read_is_heard(nursery, authority, scheme):
    async def refuse(stream):
        if scheme == "https":
            stream = trio.SSLStream(stream, tls_for(authority), server_side=True)
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 413 No\r\ncontent-length: 0\r\n\r\n")

    url = (await listen(nursery, refuse)).replace("http", scheme)
    async with open_transport(Network(None, authority.path)) as transport:
        assert (await post(transport, url, bytes(20 << 20))).status_code == 413


@pytest.mark.parametrize("size", [50_000, 300_000])
async def test_long_response_headers_are_taken_up_to_a_limit(line, size):
    transport, upstream = await line(b"ok")
    upstream.handler = playing(lambda seen: Answer(b"ok", headers={"x-a": "a" * size}))
    status = None
    with suppress(httpx.RemoteProtocolError):
        response = await post(transport, upstream.url)
        status = response.status_code
        await response.aclose()
    assert status == (200 if size < 100_000 else None)


@pytest.mark.parametrize("header", [{"a": "b\nc: d"}, {"a": "b\0"}, {"a b": "c"}, {"a:": "b"}])
async def test_a_header_that_is_not_legal_is_never_sent(nursery, header):
    request = httpx.Request("POST", await scripted(nursery, [OK]), headers=header)
    async with open_transport(Network()) as transport:
        with pytest.raises(httpx.LocalProtocolError, match="not valid HTTP"):
            await transport.handle_async_request(request)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports what is acked")


async def connections_after(pauses, serve, mock_clock):
    """Return the number of the connection that served a request after each pause."""
    upstream = await serve(playing(lambda seen: Answer(b"ok")))
    async with open_transport(Network()) as transport:
        for pause in pauses:
            mock_clock.jump(pause)
            await (await post(transport, upstream.url)).aread()
    return [seen.connection for seen in upstream.seen]


@on_linux
async def test_a_connection_is_kept_through_a_pause_of_five_minutes(serve, mock_clock):
    assert await connections_after([0, 300, 300, 360], serve, mock_clock) == [0, 0, 0, 1]


async def test_a_connection_is_kept_for_a_minute_where_acknowledgements_cannot_be_seen(
    serve, mock_clock, monkeypatch
):
    monkeypatch.setattr(TcpStream, "acknowledged_bytes", lambda stream: 0)
    assert await connections_after([0, 59, 61], serve, mock_clock) == [0, 0, 1]


@on_linux
async def test_a_connection_is_probed_only_while_it_is_idle(serve, monkeypatch):
    streams, while_busy = [], []

    class Noted(TcpStream):
        def __init__(self, stream):
            super().__init__(stream)
            streams.append(self)

    def is_probed():
        return bool(streams[0].socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))

    monkeypatch.setattr("shunt_trio.net.transport.TcpStream", Noted)
    upstream = await serve(playing(lambda seen: while_busy.append(is_probed()) or Answer(b"ok")))
    async with open_transport(Network()) as transport:
        for _ in range(2):
            await (await post(transport, upstream.url)).aread()
            assert is_probed()
    assert while_busy == [False, False]


def drop_all_packets(stream):
    """Make a server's socket ignore all that arrives, as if a router had forgotten the way."""
    so_attach_filter = 26
    accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF's `ret #0`
    program = struct.pack("HP", 1, ctypes.addressof(accept_nothing))
    stream.setsockopt(socket.SOL_SOCKET, so_attach_filter, program)


@on_linux
@pytest.mark.parametrize("size", [2, 20 << 20], ids=["all in the kernel", "stuck in the upload"])
async def test_a_request_on_a_connection_that_died_silently_is_sent_again(
    nursery, mock_clock, size
):
    accepted, upstream = [], Upstream(playing(lambda seen: Answer(b"ok")))

    async def accept(stream):
        accepted.append(stream)
        await upstream._converse(stream)

    async def wait_it_out():
        await trio.testing.wait_all_tasks_blocked(0.05)
        mock_clock.jump(ACKNOWLEDGE_SECONDS)

    upstream.url = await listen(nursery, accept)
    async with open_transport(Network()) as transport:
        await (await post(transport, upstream.url)).aread()
        drop_all_packets(accepted[0])
        nursery.start_soon(wait_it_out)
        assert await (await post(transport, upstream.url, bytes(size))).aread() == b"ok"
    assert [(seen.connection, len(seen.body)) for seen in upstream.seen] == [(0, 2), (1, size)]
    # The kernel has forgotten the dead connection, so it cannot deliver the request a second time.
    dead_port = accepted[0].socket.getpeername()[1]
    sockets = (await trio.Path("/proc/net/tcp").read_text()).splitlines()
    assert f"0100007F:{dead_port:04X}" not in [line.split()[1] for line in sockets]


async def test_a_slow_answer_on_a_kept_connection_is_waited_for(line, mock_clock):
    async def handler(seen):
        await trio.testing.wait_all_tasks_blocked(DELAYED_ACK_SECONDS)
        mock_clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
        return Answer(b"ok")

    transport, upstream = await line(b"ok")
    await (await post(transport, upstream.url)).aread()
    upstream.handler = handler
    assert await (await post(transport, upstream.url)).aread() == b"ok"
    assert [seen.connection for seen in upstream.seen] == [0, 0]


async def test_mangled_replies_give_a_response_or_a_transport_error_that_quotes_nothing(nursery):
    rng = random.Random(7)
    good = (
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nx-a: SECRET\r\n"
        b"transfer-encoding: chunked\r\n\r\n6;x=y\r\nSECRET\r\n2\r\nok\r\n0\r\nt: u\r\n\r\n"
    )
    replies = []
    for _ in range(300):
        at = rng.randrange(len(good))
        junk = rng.choice([b"", b"\r\n", b"\xff", b"-1", b"101", b"f" * 30, rng.randbytes(3)])
        replies.append(good[:at] + junk + good[at + rng.randrange(4) :])
    url = await scripted(nursery, *([reply] for reply in replies))
    errors = []
    for _ in replies:
        async with open_transport(Network()) as transport:
            try:
                await (await post(transport, url)).aread()
            except httpx.TransportError as error:
                errors.append(str(error))
    assert 0 < len(errors) < len(replies)
    assert "SEC" not in "".join(errors)


@pytest.mark.parametrize("is_proxied", [False, True])
async def test_a_connection_is_not_used_again_after_a_sleep(
    is_proxied, serve, nursery, authority, suspend
):
    upstream = await serve(playing(lambda seen: Answer(b"ok")), tls_for(authority))
    network = Network(await listen(nursery, tunnel) if is_proxied else None, authority.path)
    client = HttpClient(open_transport)
    for asleep in (0, 0, 30):
        suspend(asleep)
        incoming = await client.call(network, upstream.url, [])
        await incoming.read_all(10, 10)
        await incoming.aclose()
    await client.aclose()
    assert [seen.connection for seen in upstream.seen] == [0, 0, 1]


class SlowLine(httpx.AsyncBaseTransport):
    def __init__(self, seconds_a_slice, seconds_to_answer):
        self.slice, self.answer = seconds_a_slice, seconds_to_answer

    async def handle_async_request(self, request):
        async for _ in request.stream:
            await trio.sleep(self.slice)
        await trio.sleep(self.answer)
        return httpx.Response(200)


async def upload(line):
    body, patience = [memoryview(bytes(20 << 20))], WaitLimits(upload=60, headers=120)
    return await HttpClient(lambda network: line).call(Network(), "http://up", [], body, patience)


async def test_the_wait_for_headers_starts_when_a_slow_upload_has_ended(autojump_clock):
    assert (await upload(SlowLine(59, 119))).status == 200


@pytest.mark.parametrize(
    ("line", "why"), [(SlowLine(61, 0), "took no more"), (SlowLine(1, 121), "no response headers")]
)
async def test_a_stalled_upload_and_late_headers_are_told_apart(line, why, autojump_clock):
    with pytest.raises(TooSlow, match=why):
        await upload(line)


async def test_to_give_up_waiting_for_a_chunk_does_not_lose_it(line, nursery):
    go_on = trio.Event()
    transport, upstream = await line([go_on, b"late"])
    incoming = Incoming(Response.of(await post(transport, upstream.url)))
    assert not await incoming.wait(0.01, nursery)
    go_on.set()
    assert await incoming.read_all(10, 10) == b"late"
    await incoming.aclose()
