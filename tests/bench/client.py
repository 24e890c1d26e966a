"""A keep-alive client that only notes when bytes arrive, and reads them once the clock is off."""

import gzip
import json
import socket
import ssl
import time
from functools import cached_property

import h11

from tests.bench.mock import AUTHORITY
from tests.support.conversation import headers

_LAST_CHUNK = b"\r\n0\r\n\r\n"


class Wrong(Exception):
    """An answer was not the one that the mock gave."""


class Answer:
    def __init__(self):
        self.sent_at = time.monotonic_ns()
        self.reads = []  # of (nanoseconds, bytes)
        self._tail = b""

    def add(self, data):
        self.reads.append((time.monotonic_ns(), data))
        if not data or not self.reads[0][1].startswith(b"HTTP/1.1 200"):
            raise Wrong(b"".join(data for _, data in self.reads)[:2000] or "no answer")
        self._tail = (self._tail + data[-len(_LAST_CHUNK) :])[-len(_LAST_CHUNK) :]

    @property
    def is_whole(self):
        return self._tail == _LAST_CHUNK

    @cached_property
    def events(self):
        """Each with the time at which its last byte came."""
        http, events, rest = h11.Connection(h11.CLIENT), [], b""
        http.send(h11.Request(method="GET", target="/", headers=[("host", "mock")]))
        for at, data in self.reads:
            http.receive_data(data)
            while isinstance(event := http.next_event(), h11.Response | h11.Data):
                if isinstance(event, h11.Response):
                    self.headers = dict(event.headers)
                    continue
                *frames, rest = (rest + event.data).split(b"\n\n")
                events += [(at, json.loads(each.partition(b"data:")[2])) for each in frames]
        if events[0][1]["type"] != "message_start" or events[-1][1]["type"] != "message_stop":
            raise Wrong(f"the answer runs from {events[0][1]} to {events[-1][1]}")
        return events

    @property
    def deltas(self):
        deltas = (pair for pair in self.events if pair[1]["type"] == "content_block_delta")
        return [(at, event["delta"]["text"]) for at, event in deltas]

    @property
    def first_event_ms(self):
        return (self.events[0][0] - self.sent_at) / 1e6


class Client:
    """One connection. If it `gzips`, it compresses each body before the clock starts."""

    def __init__(self, port, prefix="", *, has_tls=False, gzips=False):
        self._gzips = gzips
        self._opening = (
            f"POST {prefix}/v1/messages?beta=true HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\n"
        )
        self.sock = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if has_tls:
            AUTHORITY.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            self.sock = context.wrap_socket(self.sock, server_hostname="127.0.0.1")

    def send(self, turn):
        body, fields = turn.body, headers(turn.session, request_class="main")
        if self._gzips:
            body, fields["content-encoding"] = gzip.compress(body, 6), "gzip"
        fields["content-length"] = len(body)
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        request = f"{self._opening}{lines}\r\n".encode() + body
        self.answer = Answer()
        self.sock.sendall(request)

    def receive(self):
        # Switchyard leaves Nagle's algorithm on, so a delayed ACK would charge it 40 ms.
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self.answer.add(self.sock.recv(65536))

    def ask(self, turn):
        self.send(turn)
        while not self.answer.is_whole:
            self.receive()
        return self.answer

    def close(self):
        self.sock.close()
