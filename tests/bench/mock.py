"""The benchmark's upstream, a process of its own that does as little as it can before answering.

The tests' mock parses and validates, which takes longer than the gateways do. This one sends the
opening of a ready-made answer as soon as the body is in. After a pause it sends the rest, which
ends in a receipt for the request. Under /paced/STREAMS/EVENTS/MILLISECONDS it waits for that many
streams and then sends each the time, at that pace. Under /judge it gives a verdict.

A gzipped request is inflated only for the receipt, so no contender waits for that.
"""

import gzip
import heapq
import itertools
import json
import re
import selectors
import socket
import ssl
import time

import trustme

from tests.support import openai_streams
from tests.support.anthropic_streams import compact, frames, message, text

EVENTS = 200
PIECE = 7  # characters to a delta
PAUSE = 0.002
AUTHORITY = trustme.CA()
# As in a running session, so that keep-warm holds each request and bookmarks count as hits.
_USAGE = {"input_tokens": 5, "cache_read_input_tokens": 30_000, "output_tokens": 200}
_STAND_IN = b"@" * PIECE
_RULE = {"primary_rule": "SUP-1", "capability_boundary": "supported"}
_VERDICT = compact(message(json.dumps({"crux": "An edit.", **_RULE, "p_solve": 0.9})))
_JUDGED = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
WORDS = "".join(f"w{n:05} " for n in range(EVENTS - 6))


def _chunks(frames):
    return b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in frames)


class _Dialect:
    def __init__(self, frames):
        first = next(at for at, each in enumerate(frames) if WORDS[:PIECE].encode() in each)
        last = next(at for at, each in enumerate(frames) if _STAND_IN in each)
        self.opening = _HEAD + _chunks(frames[: first + 1])
        self.middle = _chunks(frames[first + 1 : last])
        self._delta, self._closing = frames[last], frames[last + 1 :]

    def say(self, words):
        return _chunks([self._delta.replace(_STAND_IN, words)])

    def close(self, words):
        return _chunks(each.replace(_STAND_IN, words) for each in self._closing) + _END


def _dialects():
    content = [text(WORDS + _STAND_IN.decode())]
    return {
        b"messages": _Dialect(frames(message(content, usage=_USAGE), PIECE)),
        b"completions": _Dialect(openai_streams.chat_stream(content)),
        b"responses": _Dialect(openai_streams.responses_stream(content)),
    }


class _Peer:
    def __init__(self, sock):
        self.sock, self.buffer = sock, bytearray(32 << 10)
        self.filled, self.length = 0, None

    def read(self):
        """Gives the path once a request is whole. Raises EOFError when the peer has left."""
        count = self.sock.recv_into(memoryview(self.buffer)[self.filled :])
        if not count:
            raise EOFError
        self.filled += count
        if self.length is None and (end := self.buffer.find(b"\r\n\r\n", 0, self.filled)) > 0:
            head = bytes(self.buffer[:end])
            self.path = head.split(b" ", 2)[1].partition(b"?")[0]
            self.body_start = end + 4
            self.is_gzipped = b"\r\ncontent-encoding: gzip" in head.lower()
            self.length = end + 4 + int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
            if self.length > len(self.buffer):
                self.buffer += bytes(self.length)
        if self.filled != self.length:
            return None
        self.received, self.filled, self.length = self.length, 0, None
        return self.path

    def receipt(self):
        """Return the model, the last ticket and the size of the request that was read last."""
        request, size = self.buffer, self.received
        if self.is_gzipped:
            request = gzip.decompress(request[self.body_start : size])
            size = len(request)
        model = request.find(b'"model":"', 0, size) + len(b'"model":"')
        ticket = request.rfind(b"ticket-", 0, size)
        return b"%b %b %d" % (
            request[model : request.find(b'"', model)],
            request[ticket : ticket + len("ticket-01234567-01234")],
            size,
        )


class _Mock:
    def __init__(self):
        self._dialects = _dialects()
        self._due, self._order, self._waiting = [], itertools.count(), []

    def answer(self, peer, path):
        if path.startswith(b"/judge/"):
            peer.sock.sendall(_JUDGED % (len(_VERDICT), _VERDICT))
            return
        dialect = self._dialects[path.rpartition(b"/")[2]]
        peer.sock.sendall(dialect.opening)
        if path.startswith(b"/paced/"):
            self._gather(peer, dialect, *map(int, path.split(b"/")[2:5]))
        else:
            self._at(time.monotonic(), self._finish(peer, dialect))

    def _finish(self, peer, dialect):
        yield PAUSE
        receipt = peer.receipt()
        peer.sock.sendall(dialect.middle + dialect.say(receipt) + dialect.close(receipt))

    def _gather(self, peer, dialect, streams, events, milliseconds):
        self._waiting.append(self._tick(peer, dialect, events, milliseconds / 1000))
        if len(self._waiting) == streams:
            start = time.monotonic() + 0.1
            for at, task in enumerate(self._waiting):
                self._at(start + milliseconds / 1000 * at / streams, task)
            self._waiting = []

    def _tick(self, peer, dialect, events, seconds):
        for _ in range(events):
            peer.sock.sendall(dialect.say(b"<%d>" % time.monotonic_ns()))
            yield seconds
        peer.sock.sendall(dialect.close(b""))

    def _at(self, when, task):
        heapq.heappush(self._due, (when, next(self._order), task))

    def run_due(self):
        """Gives the seconds until there is more to do."""
        while self._due and self._due[0][0] <= time.monotonic():
            when, _, task = heapq.heappop(self._due)
            if seconds := next(task, None):
                self._at(when + seconds, task)
        return self._due[0][0] - time.monotonic() if self._due else None


def serve(listener, tls_listener):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.num_tickets = 0
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(tls)
    mock, selector = _Mock(), selectors.DefaultSelector()
    for each in (listener, tls_listener):
        selector.register(each, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select(mock.run_due()):
            if key.data is None:
                sock, _ = key.fileobj.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if key.fileobj is tls_listener:
                    sock = tls.wrap_socket(sock, server_side=True)
                selector.register(sock, selectors.EVENT_READ, _Peer(sock))
                continue
            try:
                if path := key.data.read():
                    mock.answer(key.data, path)
            except (EOFError, OSError):
                selector.unregister(key.fileobj)
                key.fileobj.close()
