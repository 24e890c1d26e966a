"""Server-sent events, framed from bytes. Only CR, LF and CRLF end a line."""

import re
from collections.abc import Iterator

MAX_FRAME_BYTES = 16 << 20

PING = b'event: ping\ndata: {"type": "ping"}\n\n'

_BLANK_LINE = re.compile(rb"(?:\n|\r(?!\n))(?:\r\n|\n|\r)")


class FrameTooLarge(Exception):
    def __init__(self) -> None:
        super().__init__(f"the upstream sent an event of more than {MAX_FRAME_BYTES} bytes")


def frame(event: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.encode(), data)


def parse(frames: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The name and data of each event in a run of whole frames."""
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
    """Where the last frame that ends between `start` and `end` ends, or 0."""
    at = data.rfind(b"\n\n", start, end)
    start = max(start, at)
    at = max(at, data.rfind(b"\n\r", start, end), data.rfind(b"\r\r", start, end))
    if at < 0:
        return 0
    return at + (3 if data[at + 1 : at + 3] == b"\r\n" else 2)


def frame_around(frames: bytes, position: int, since: int) -> slice:
    """The frame that holds `position`, in a run of whole frames. One begins at `since`."""
    blank = _BLANK_LINE.search(frames, position)
    start = _last_boundary(frames, since, position) or since
    return slice(start, blank.end() if blank else len(frames))


class Framer:
    """Takes chunks cut anywhere and gives runs of whole frames."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def __len__(self) -> int:
        return len(self._pending)

    def feed(self, chunk: bytes) -> bytes:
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
        """The frame, if any, that the end of the stream shows to be whole."""
        pending, self._pending = self._pending, bytearray()
        spare_blank_lines = len(pending) - len(pending.lstrip(b"\r\n"))
        return bytes(pending[: max(spare_blank_lines, _last_boundary(pending, 0, len(pending)))])
