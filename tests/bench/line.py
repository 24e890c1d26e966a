"""A home internet line on loopback: a relay that limits the upload's rate and adds a round trip.

It runs as a process of its own in front of the mock, and relays TCP without reading it, so TLS
handshakes cross it too. Each piece of data is due at a time that is worked out when it arrives. A
late wake-up therefore delays that piece alone, and does not add up over an upload.

It has no loss, no slow start and no packet headers. All three would cost the larger upload more.
"""

import heapq
import itertools
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

MEGABITS = 20  # a second, for all uploads together; downloads are not limited
ROUND_TRIP_MS = 30

_ROUND_TRIP = ROUND_TRIP_MS / 1000
_PIECE_BYTES = 16 << 10


@dataclass
class _Direction:
    """Where the data that is read from one socket goes."""

    to: socket.socket
    is_upload: bool
    opens_at: float = 0  # when TCP's handshake would be over


class _Line:
    def __init__(self, listener, far_port):
        self._listener, self._far_port = listener, far_port
        self._directions = {}
        self._in_flight, self._order = [], itertools.count()
        self._uplink_free_at = 0

    def run(self):
        while True:
            patience = self._deliver()
            # Unlike epoll, `select` can wait for less than a millisecond.
            readable, _, _ = select.select([self._listener, *self._directions], [], [], patience)
            for sock in readable:
                if sock is self._listener:
                    self._accept()
                else:
                    self._read(sock)

    def _accept(self):
        near, _ = self._listener.accept()
        far = socket.create_connection(("127.0.0.1", self._far_port))
        for sock in near, far:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._directions[near] = _Direction(far, True, time.monotonic() + _ROUND_TRIP)
        self._directions[far] = _Direction(near, False)

    def _read(self, sock):
        direction, data = self._directions[sock], b""
        with suppress(ConnectionError):
            # A sender that leaves Nagle's algorithm on is not made to wait for a delayed ACK.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            data = sock.recv(_PIECE_BYTES)
        if not data:
            del self._directions[sock]
        leaves_at = max(time.monotonic(), direction.opens_at)
        if direction.is_upload:
            leaves_at = max(leaves_at, self._uplink_free_at) + 8 * len(data) / (MEGABITS * 1e6)
            self._uplink_free_at = leaves_at
        arrives_at = leaves_at + _ROUND_TRIP / 2
        heapq.heappush(self._in_flight, (arrives_at, next(self._order), direction.to, data))

    def _deliver(self):
        """Pass on all that is due, and return the seconds until more is."""
        while self._in_flight:
            patience = self._in_flight[0][0] - time.monotonic()
            if patience > 0:
                return patience
            _, _, to, data = heapq.heappop(self._in_flight)
            with suppress(OSError):
                if data:
                    to.sendall(data)
                else:
                    to.shutdown(socket.SHUT_WR)
        return None


def serve(listener, far_port):
    """Relay each connection to `listener` over the line to `far_port`, for ever."""
    _Line(listener, far_port).run()
