"""Reading a request body that the client has compressed. The only coding taken is gzip."""

import zlib
from collections.abc import Callable

import trio

from shunt_trio.text import printable
from shunt_trio.wire.headers import CONTENT_ENCODING, Headers
from shunt_trio.wire.request import Buffer
from shunt_trio.wire.response import ApiError

MAX_MEMBERS = 4096  # An empty one takes time and adds nothing, so the body's limit is not enough.

_GZIP = 16 + zlib.MAX_WBITS  # asks zlib for gzip's header and checksum
# One step takes about a millisecond, and other streams run between the steps.
_STEP_INPUT_BYTES = 64 << 10
_STEP_OUTPUT_BYTES = 256 << 10


def is_gzipped(headers: Headers) -> bool:
    """Return whether a request's body is gzipped. Raises `ApiError` for any other coding."""
    named = b",".join([value for name, value in headers if name == CONTENT_ENCODING])
    if not named:
        return False
    codings = [each.strip() for each in named.lower().split(b",")]
    codings = [each for each in codings if each not in (b"", b"identity")]
    if codings not in ([], [b"gzip"], [b"x-gzip"]):
        coding = printable(named.decode("latin-1"))
        raise ApiError(415, f"content-encoding `{coding}` is not supported; use gzip or none")
    return bool(codings)


async def inflate(data: Buffer, make_room: Callable[[int], None]) -> Buffer:
    """Return the content of gzip `data`. Raises `ApiError` if it is damaged or incomplete.

    `make_room` is told each size that the result is about to grow to, and may refuse it.
    """
    body = bytearray()
    inflater = zlib.decompressobj(_GZIP)
    unread, members = memoryview(data), 1
    while unread or not inflater.eof:
        if inflater.eof:  # gzip allows one member after another
            members += 1
            if members > MAX_MEMBERS:
                raise ApiError(400, f"the request body has more than {MAX_MEMBERS} gzip members")
            inflater = zlib.decompressobj(_GZIP)
        step = unread[:_STEP_INPUT_BYTES]
        try:
            piece = inflater.decompress(step, _STEP_OUTPUT_BYTES)
        except zlib.error as error:
            raise ApiError(400, f"the request body is not valid gzip: {error}") from None
        if not step and not piece:
            raise ApiError(400, "the request body is not valid gzip: it is cut short")
        left_over = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        unread = unread[len(step) - len(left_over) :]
        make_room(len(body) + len(piece))
        body += piece
        await trio.lowlevel.checkpoint()
    return body
