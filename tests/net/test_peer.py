"""Who is at the other end of a connection."""

import os
import socket

import pytest

from shunt_trio.net import peer

pytestmark = pytest.mark.skipif(not peer.is_possible(), reason="this system cannot say")


def test_a_peer_is_known_while_it_holds_its_socket_and_not_after():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = server.getsockname()
        with socket.create_connection(ours) as client, server.accept()[0]:
            theirs = client.getsockname()
            assert peer.uid_of(theirs, ours) == os.geteuid()
            mapped = [(f"::ffff:{host}", port) for host, port in (theirs, ours)]
            assert peer.uid_of(*mapped) == os.geteuid()
            client.close()  # the kernel now gives the socket's owner as root
            assert peer.uid_of(theirs, ours) is None


def test_a_listener_on_the_peers_port_does_not_pass_for_the_peer():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert peer.uid_of(server.getsockname(), ("127.0.0.1", 9)) is None
