"""Gzip for request bodies, which compresses only what an earlier request did not have.

Every turn uploads the whole conversation, and zlib needs about 26 ms for a megabyte. But a turn
adds only a few kilobytes, so nearly all of that work has been done before. This module reuses it:

1. The body is cut into *pieces* of about 16 KiB. The cuts depend on the text around them, so the
   next turn is cut in the same places, even behind an edit such as a moved cache marker.
2. Each piece is deflated by itself, and may refer back to the two before it. Its output ends on
   a byte boundary, so the outputs can simply be joined into one ordinary gzip member.
3. The output is cached under a digest of the piece, the two before it, and the caller.

The result depends on the body alone, and never on what is in the cache. A poor cut can cost time,
but cannot change what the upstream inflates.
"""

import hashlib
import os
import re
import struct
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import trio

SMALLEST_BODY = 16 << 10  # a smaller body goes out in the first few packets anyway
MAX_CACHED_BYTES = 16 << 20

_LEVEL = 6
_WINDOW_BYTES = 1 << zlib.MAX_WBITS  # how far back deflate can refer
_PIECE_BYTES = _WINDOW_BYTES // 2  # a piece is of this size to twice this, unless it is the last
_ENTRY_BYTES = 300  # what a cache entry takes in memory, besides its data

# Each of these is about a millisecond or two of work. More than that is done in a thread.
_CUT_INLINE_BYTES = 2 << 20
_DEFLATE_INLINE_BYTES = 64 << 10

_THREADS = min(os.cpu_count() or 1, 4)  # zlib lets go of the interpreter, so they run in parallel
_BATCH_PIECES = 4  # for one call to a thread; requests take turns, and can be cancelled, in between

_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # deflate, with no name and no time (RFC 1952)
_LAST_BLOCK = b"\x03\0"  # an empty deflate block that ends the stream

_HISTORY = re.compile(rb'"(?:messages|input)": ?\[')
_FIELDS_AFTER_HISTORY = (b'],"system":', b'"tools":[')
_BETWEEN_OBJECTS = re.compile(rb'\}, ?\{"')


class _Piece(NamedTuple):
    """A stretch of a body, with the text that its deflated form may refer back to."""

    text: memoryview
    window: memoryview
    key: bytes


class Compressor:
    """Compresses request bodies, and keeps a bounded cache of their deflated pieces."""

    def __init__(self, max_cached_bytes: int = MAX_CACHED_BYTES) -> None:
        self.cached_bytes = 0
        self._max_cached_bytes = max_cached_bytes
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._threads = trio.CapacityLimiter(_THREADS)

    async def gzip(self, parts: Sequence[memoryview], owner: bytes) -> bytes:
        """Return the body that `parts` make up as one gzip member.

        `owner` identifies the caller. Owners share no cached piece, so that one caller cannot tell
        from the speed of a request whether another has sent the same text.
        """
        if sum(map(len, parts)) <= _CUT_INLINE_BYTES:
            pieces, trailer = _take_apart(parts, owner)
        else:
            pieces, trailer = await trio.to_thread.run_sync(_take_apart, parts, owner)

        # Other turns may evict pieces while this one waits for a thread, so it collects its own.
        deflated: dict[bytes, bytes] = {}
        new = []
        for piece in pieces:
            if piece.key in self._cache:
                self._cache.move_to_end(piece.key)
                deflated[piece.key] = self._cache[piece.key]
            else:
                new.append(piece)

        if sum(len(piece.text) for piece in new) <= _DEFLATE_INLINE_BYTES:
            results = _deflate_all(new)
        else:
            results = await self._deflate_in_threads(new)
        deflated.update(results)
        self._remember(results)

        blocks = [deflated[piece.key] for piece in pieces]
        return b"".join([_GZIP_HEADER, *blocks, _LAST_BLOCK, trailer])

    async def _deflate_in_threads(self, pieces: list[_Piece]) -> dict[bytes, bytes]:
        """Do what `_deflate_all` does, on several cores and without holding up other streams."""
        results: dict[bytes, bytes] = {}
        starts = iter(range(0, len(pieces), _BATCH_PIECES))

        async def work() -> None:
            for start in starts:
                batch = pieces[start : start + _BATCH_PIECES]
                done = await trio.to_thread.run_sync(_deflate_all, batch, limiter=self._threads)
                results.update(done)

        async with trio.open_nursery() as nursery:
            for _ in range(_THREADS):
                nursery.start_soon(work)
        return results

    def _remember(self, results: dict[bytes, bytes]) -> None:
        """Add deflated pieces to the cache, and evict the least recently used to make room."""
        for key, data in results.items():
            if key not in self._cache:
                self._cache[key] = data
                self.cached_bytes += len(data) + _ENTRY_BYTES
        while self.cached_bytes > self._max_cached_bytes:
            _, data = self._cache.popitem(last=False)
            self.cached_bytes -= len(data) + _ENTRY_BYTES


def _take_apart(parts: Sequence[memoryview], owner: bytes) -> tuple[list[_Piece], bytes]:
    """Return a body's pieces, and the trailer of its gzip member.

    The trailer's checksum is taken from the body itself and not from the cache. So if a cached
    piece were ever wrong, the upstream would refuse the request, and not read another prompt.
    """
    body = b"".join(parts)
    owner_digest = hashlib.sha256(owner).digest()
    pieces = []
    for section in _sections(body):
        # Two pieces are at least as long as the window, so the last three digests cover a piece
        # and all that it may refer back to.
        digests: deque[bytes] = deque(maxlen=3)
        for start, end in _cut(section):
            text = section[start:end]
            window = section[max(start - _WINDOW_BYTES, 0) : start]
            digests.append(hashlib.sha256(text).digest())
            pieces.append(_Piece(text, window, b"".join([owner_digest, *digests])))
    return pieces, struct.pack("<II", zlib.crc32(body), len(body) & 0xFFFFFFFF)


def _sections(body: bytes) -> list[memoryview]:
    """Split a body where its history, its system prompt and its tools begin.

    No piece refers back into another section. So a new `model` before the history, or a new message
    at its end, does not make the unchanged text after it new.
    """
    starts = {body.rfind(field) for field in _FIELDS_AFTER_HISTORY} - {-1}
    history = _HISTORY.search(body)
    if history:
        starts.add(history.start())
    edges = sorted({0, *starts, len(body)})
    return [memoryview(body)[start:end] for start, end in pairwise(edges)]


def _cut(section: memoryview) -> Iterator[tuple[int, int]]:
    """Yield where each piece of a section starts and ends: between JSON objects, if possible."""
    start = 0
    while start < len(section):
        earliest, latest = start + _PIECE_BYTES, start + 2 * _PIECE_BYTES
        boundary = _BETWEEN_OBJECTS.search(section, earliest, latest)
        end = boundary.end() if boundary else latest
        yield start, end
        start = end


def _deflate_all(pieces: list[_Piece]) -> dict[bytes, bytes]:
    """Return each piece's deflate blocks by its key. They leave the stream open for more."""
    results = {}
    for piece in pieces:
        deflater = zlib.compressobj(_LEVEL, wbits=-zlib.MAX_WBITS, zdict=piece.window)
        results[piece.key] = deflater.compress(piece.text) + deflater.flush(zlib.Z_SYNC_FLUSH)
    return results
