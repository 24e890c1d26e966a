"""Writing the head of an HTTP/1 message, most of whose headers are only being passed on.

h11 checks each header by itself, and those of a streamed response three times over. For the twenty
or so that a turn carries each way, that takes longer than routing it. So h11 gets only the headers
that it acts on. The others are checked all at once, by the same grammar, and follow h11's lines.
"""

import re

import h11

from shunt_trio.wire.headers import NAME, Headers

_FOR_H11 = frozenset(b"host content-length transfer-encoding connection upgrade expect".split())

# Neither a name nor a value may hold a NUL, so one can stand between them during the check.
_are_lines = re.compile(
    rb"(?:%b+\0(?:[^\0\s]++(?:[ \t]++[^\0\s]++)*+)?\r\n)*+" % NAME.encode()
).fullmatch


def split(headers: Headers) -> tuple[Headers, bytes]:
    """Return the headers that h11 must know of, and the others as lines for `joined`.

    Raises `h11.LocalProtocolError` if one of the others is not valid HTTP.
    """
    for_h11, lines = [], []
    for header in headers:
        if header[0].lower() in _FOR_H11:
            for_h11.append(header)
        else:
            lines.append(b"%b\0%b\r\n" % header)
    text = b"".join(lines)
    if text.count(b"\n") != len(lines) or not _are_lines(text):
        raise h11.LocalProtocolError("a header is not valid HTTP")
    return for_h11, text.replace(b"\0", b": ")


def joined(head: bytes, lines: bytes) -> bytes:
    """Return a head that h11 has written, with `lines` before the blank line that ends it."""
    return head[:-2] + lines + b"\r\n"
