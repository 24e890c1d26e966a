"""The WebSocket client on real sockets, against the server of the library `websockets`."""

import threading
from contextlib import aclosing

import pytest
import trio
from websockets.sync.server import serve

from shunt_trio.config.secrets import Secret
from shunt_trio.net import Network
from shunt_trio.net.transport import open_transport
from shunt_trio.net.websocket import Closed, HandshakeFailed, WebSocket
from shunt_trio.wire.sse import MAX_FRAME_BYTES
from tests.net.test_transport import authority, listen, tls_for, tunnel  # noqa: F401


@pytest.fixture(params=["plain", "tls", "tls through a proxy"])
async def connect(request, nursery, authority):  # noqa: F811
    """`await connect(handler)` gives a `WebSocket` to a server that runs `handler` in a thread."""
    proxy = Secret(await listen(nursery, tunnel)) if "proxy" in request.param else None
    tls, servers = tls_for(authority) if "tls" in request.param else None, []

    async def connect(handler, trusted=authority.path):
        servers.append(serve(handler, "127.0.0.1", 0, ssl=tls, max_size=None, close_timeout=1))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        address = f"{'https' if tls else 'http'}://127.0.0.1:{servers[-1].socket.getsockname()[1]}/"
        transport = open_transport(Network(proxy, trusted))
        return await WebSocket.connect(transport, address, [(b"authorization", b"Bearer key")])

    yield connect
    for server in servers:
        await trio.to_thread.run_sync(server.shutdown)


def echo(peer):
    for message in peer:
        peer.send([message[:3], message[3:]])  # in two frames


@pytest.mark.parametrize("size", [10, 600_000])
async def test_a_message_arrives_whole_in_both_directions(connect, size):
    async with aclosing(await connect(echo)) as socket:
        assert await socket.check_alive(30)
        await socket.send("é😀x" * size)
        assert await socket.receive() == ["é😀x".encode() * size]


async def test_what_came_before_a_closing_frame_is_delivered(connect):
    def handler(peer):
        peer.send(peer.request.headers["authorization"])
        peer.close(1011)

    async with aclosing(await connect(handler)) as socket:
        assert await socket.receive() == [b"Bearer key"]
        with pytest.raises(Closed, match="1011"):
            await socket.receive()


async def test_standing_by_answers_pings_and_can_be_cancelled(connect):
    has_pong = threading.Event()

    def handler(peer):
        peer.ping().wait()
        has_pong.set()
        echo(peer)

    async with aclosing(await connect(handler)) as socket:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(socket.stand_by)
            assert await trio.to_thread.run_sync(has_pong.wait, 30)
            nursery.cancel_scope.cancel()
        await socket.send("still here")
        assert await socket.receive() == [b"still here"]


@pytest.mark.parametrize("connect", ["plain"], indirect=True)
async def test_a_message_past_the_limit_ends_the_socket(connect):
    async with aclosing(await connect(echo)) as socket:
        await socket.send("x" * (MAX_FRAME_BYTES + 1))
        with pytest.raises(Closed):
            await socket.receive()


@pytest.mark.parametrize("connect", ["tls", "tls through a proxy"], indirect=True)
async def test_a_certificate_that_is_not_trusted_fails_the_handshake(connect):
    with pytest.raises(HandshakeFailed, match="ConnectError"):
        await connect(echo, trusted=None)
