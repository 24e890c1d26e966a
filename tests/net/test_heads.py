"""A head that is partly ours is what h11 alone would have allowed, and reads the same."""

import itertools

import h11

from shunt_trio.net import heads

NAMES = [b"a", b"X-b", b"", b"a b", b"a: b", b"a\0b", b"a\r\nb", b"\xff", b"Connection"]
PIECES = [b"", b"v", b" ", b"\t", b"\0", b"\r", b"\n", b"\r\n", b"\x0b", b"\xff", b"\r\nb\0"]


def by_h11(headers):
    return h11.Connection(h11.CLIENT).send(h11.Request(method="GET", target="/", headers=headers))


def by_both(headers):
    for_h11, lines = heads.split(headers)
    return heads.joined(by_h11(for_h11), lines)


def outcome(write, headers):
    try:
        return write(headers)
    except h11.LocalProtocolError:
        return None


def test_a_header_is_written_or_refused_just_as_by_h11():
    written = 0
    for name, *pieces in itertools.product(NAMES, PIECES, PIECES, PIECES):
        headers = [(b"host", b"h"), (name, b"".join(pieces)), (b"last", b"1")]
        expected = outcome(by_h11, headers)
        assert outcome(by_both, headers) == expected, headers
        written += expected is not None
    assert written > 50
