"""Our stream keeps trio's contract for one."""

import socket
import ssl
from contextlib import suppress

import pytest
import trio
import trio.testing
import trustme

from shunt_trio.net.sockets import TcpStream


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "TLS"])
async def test_it_passes_trios_checks(has_tls):
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("localhost").configure_cert(server)
    authority.configure_trust(client)

    async def connected():
        near, far = (TcpStream(trio.SocketStream(end)) for end in trio.socket.socketpair())
        if has_tls:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(near.start_tls, client, "localhost")
                nursery.start_soon(far.start_tls, server, None)
        return near, far

    async def clogged():
        ends = await connected()
        for end in ends:
            with suppress(BlockingIOError):
                while True:
                    socket.socket.send(end.socket, bytes(65536))
        return ends

    # Bytes that go around TLS would break it, so only the plain stream can be clogged.
    await trio.testing.check_two_way_stream(connected, None if has_tls else clogged)
