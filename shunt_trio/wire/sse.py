"""Splits a stream of bytes into server-sent events. Only CR, LF and CRLF end a line.

A *frame* is the bytes of one event, with the blank line that ends it.
"""

import re
from collections.abc import Iterator

MAX_FRAME_BYTES = 16 << 20

PING = b'event: ping\ndata: {"type": "ping"}\n\n'

_BLANK_LINE = re.compile(rb"(?:\n|\r(?!\n))(?:\r\n|\n|\r)")


class FrameTooLarge(Exception):
    """Raised when one event of a stream is longer than `MAX_FRAME_BYTES`."""

    def __init__(self) -> None:
        super().__init__(f"the upstream sent an event of more than {MAX_FRAME_BYTES} bytes")


def frame(event: str, data: bytes) -> bytes:
    """Return the bytes of one server-sent event. `data` must have no line break in it."""
    return b"event: %b\ndata: %b\n\n" % (event.encode(), data)


def parse(frames: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the data of each event in a run of whole frames."""
    name, data = b"", []
    for line in frames.splitlines():
        if line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
        elif line.startswith(b"event:"):
            name = line[6:].strip()
        elif not line:
            if data:
                yield name, b"\n".join(data)
            name, data = b"", []


def _last_boundary(data: bytes | bytearray, start: int, end: int) -> int:
    """Return the position after the last blank line between `start` and `end`, or 0 if none."""
    at = data.rfind(b"\n\n", start, end)
    start = max(start, at)
    at = max(at, data.rfind(b"\n\r", start, end), data.rfind(b"\r\r", start, end))
    if at < 0:
        return 0
    return at + (3 if data[at + 1 : at + 3] == b"\r\n" else 2)


def frame_around(frames: bytes, position: int, since: int) -> slice:
    """Return the slice of `frames` that is the frame around `position`.

    `since` is the start of that frame or of an earlier one, and the search goes no further back.
    """
    blank = _BLANK_LINE.search(frames, position)
    start = _last_boundary(frames, since, position) or since
    return slice(start, blank.end() if blank else len(frames))


class Framer:
    """Buffers a stream's chunks, which may be cut anywhere, and returns only whole frames."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def __len__(self) -> int:
        return len(self._pending)

    def feed(self, chunk: bytes) -> bytes:
        """Add a chunk, and return the frames that are now complete. Raises `FrameTooLarge`."""
        pending = self._pending
        if not pending and chunk.endswith(b"\n\n"):
            return chunk
        searched = max(len(pending) - 2, 0)
        pending += chunk
        # A CR at the very end may be half of a CRLF.
        cut = _last_boundary(pending, searched, len(pending) - pending.endswith(b"\r"))
        frames = bytes(pending[:cut])
        del pending[:cut]
        if len(pending) > MAX_FRAME_BYTES:
            raise FrameTooLarge
        return frames

    def end(self) -> bytes:
        """Empty the buffer at the end of the stream, and return any whole frame that was in it."""
        pending, self._pending = self._pending, bytearray()
        spare_blank_lines = len(pending) - len(pending.lstrip(b"\r\n"))
        return bytes(pending[: max(spare_blank_lines, _last_boundary(pending, 0, len(pending)))])
