"""Watches a streamed answer on its way to the client, to learn its usage and how it ended.

Frames pass through as they came. One regular expression finds the few that carry the model's id,
the usage or the ending, and only those are parsed.
"""

import re
from enum import StrEnum, auto

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.wire import sse
from shunt_trio.wire.rawjson import ABSENT, elements, encode, updated, view
from shunt_trio.wire.response import ApiError, broken_stream
from shunt_trio.wire.usage import BYTES_PER_TOKEN, Usage

MAX_RENAMED_FRAME = 64 << 10

_DELTA_FRAMING_BYTES = 110  # the rough size of a `content_block_delta` frame without its text
# A safety refusal before any output is not billed if it has one of these categories.
_FREE_REFUSALS = ("cyber", "cryptanalysis", "general_harms", None)
_NOTABLE = re.compile(rb"event: ?(message_start|message_delta|message_stop|error)[ \t]*[\r\n]")


class Ending(StrEnum):
    """How a streamed answer ended."""

    COMPLETED = auto()
    ERROR_EVENT = auto()
    UPSTREAM_CUT = auto()
    CLIENT_DISCONNECT = auto()


class _Metered(Struct):
    """The fields of a message or an event that may hold usage."""

    usage: Raw = ABSENT
    message: Raw = ABSENT
    delta: Raw = ABSENT


class _StopDetails(Struct):
    category: str | None = None


class _Stopped(Struct):
    """The fields of a message or a delta that say why the answer stopped."""

    stop_reason: str | None = None
    stop_details: Raw = ABSENT
    content: Raw = ABSENT

    @property
    def is_free_refusal(self) -> bool:
        """Whether it is a refusal that Anthropic does not bill, unless output came before it."""
        if self.stop_reason != "refusal" or elements(self.content):
            return False
        return (view(self.stop_details, _StopDetails) or _StopDetails()).category in _FREE_REFUSALS


def usage_of(message: Raw | bytes, before: Usage) -> Usage:
    """Return `before` with the figures that a whole message reports."""
    usage = before.updated((view(message, _Metered) or _Metered()).usage)
    return replace(usage, is_free_refusal=True) if _stopped(message).is_free_refusal else usage


def stop_reason_of(message: Raw | bytes) -> str | None:
    """Return the `stop_reason` of a whole message, or of the delta that ends a stream."""
    return _stopped(message).stop_reason


def _stopped(message: Raw | bytes) -> _Stopped:
    """Return the fields of a message or a delta that say why it stopped, empty if unreadable."""
    return view(message, _Stopped) or _Stopped()


def renamed(message: Raw | bytes, model: str) -> bytes:
    """Return a message's JSON with its `model` set to `model`, if it has that field.

    The client must get back the id that it asked for, or it cannot resume the session.
    """
    fields = view(message, dict[str, Raw]) or {}
    return encode(updated(fields, {"model": model})) if "model" in fields else bytes(message)


class Monitor:
    """Passes a Messages stream on in whole frames, and notes its usage and how it ended.

    If the stream breaks off, the monitor ends it with an `error` event.
    """

    error_body = staticmethod(ApiError.body)

    def __init__(self, model: str | None) -> None:
        self._usage = Usage()
        self._unread: _Metered | None = None  # an event whose figures `_usage` still lacks
        self.ending: Ending | None = None
        self._model = model  # to put in `message_start`, if the upstream knows another
        self._framer = sse.Framer()
        self.stop_reason: str | None = None
        self.has_content = False  # a block has begun
        self.error = b""  # the data of the `error` event, or of the one that we made for a cut
        self._deltas = self._delta_bytes = 0

    @property
    def usage(self) -> Usage:
        """What the stream has reported. It is read only now, so the first event does not wait."""
        if self._unread is not None:
            event, self._unread = self._unread, None
            self._usage = usage_of(event.message, self._usage.updated(event.usage))
        return self._usage

    @usage.setter
    def usage(self, usage: Usage) -> None:
        """The usage that the stream has reported so far, without any estimate."""
        self._usage, self._unread = usage, None

    @property
    def used(self) -> Usage:
        """The answer's usage so far.

        Until the stream's end reports the output, that is estimated.
        """
        is_reported = self.usage.prompt and (self.stop_reason or self.ending is Ending.COMPLETED)
        if is_reported or not self.has_content:
            return self.usage
        written = self._delta_bytes - self._deltas * _DELTA_FRAMING_BYTES
        return self.usage.with_output_of(max(written // BYTES_PER_TOKEN, self._deltas))

    @property
    def pending(self) -> int:
        """The number of bytes that are held back because their frame is not yet complete."""
        return len(self._framer)

    def feed(self, chunk: bytes) -> bytes:
        """Take a chunk from the upstream, and return the whole frames to send to the client.

        Raises `sse.FrameTooLarge`.
        """
        return self._inspect(self._framer.feed(chunk))

    def end(self, why: str, *, is_cut: bool = True) -> bytes:
        """Note that the upstream will send no more, and return the last bytes for the client.

        If the answer is unfinished and `is_cut`, they end in an `error` event whose message is
        `why`.
        """
        frames = self._inspect(self._framer.end())
        if not is_cut:
            self.ending = self.ending or Ending.COMPLETED
        if self.ending:
            return frames
        self.ending = Ending.UPSTREAM_CUT
        self.error = self.error_body(broken_stream(why, after_content=self.has_content))
        return frames + sse.frame("error", self.error)

    def _inspect(self, frames: bytes) -> bytes:
        """Note the usage and the ending in `frames`, and return them with the model renamed."""
        self.has_content = self.has_content or b"content_block_" in frames
        for block in frames.split(b"content_block_start"):  # which may hold a search's results
            deltas = block.count(b'"content_block_delta"')
            if deltas:
                self._deltas += deltas
                self._delta_bytes += len(block) - block.find(b"content_block_delta")
        result, read_to = frames, 0
        for match in _NOTABLE.finditer(frames):
            at = match.start()
            if at < read_to or (at and frames[at - 1] not in b"\r\n"):
                continue
            if match[1] in (b"message_stop", b"error"):
                seen = Ending.ERROR_EVENT if match[1] == b"error" else Ending.COMPLETED
                if seen is Ending.ERROR_EVENT and not self.ending:
                    self.error = _data(frames[sse.frame_around(frames, at, since=read_to)])
                self.ending = self.ending or seen
                continue
            span = sse.frame_around(frames, at, since=read_to)
            read_to = span.stop
            data = _data(frames[span])
            event = view(data, _Metered) or _Metered()
            self._usage, self._unread = self.usage, event
            if event.delta:
                self._note_stop(_stopped(event.delta))
            if self._model and match[1] == b"message_start":
                start = _renamed_start(frames[span], data, event.message, self._model)
                result = b"".join((frames[: span.start], start, frames[span.stop :]))
                self._model = None
        return result

    def _note_stop(self, stopped: _Stopped) -> None:
        """Record the stop reason, and mark the usage as free for a refusal that is not billed."""
        self.stop_reason = stopped.stop_reason or self.stop_reason
        if stopped.is_free_refusal and not self.has_content:
            self.usage = replace(self.usage, is_free_refusal=True)


def _data(frame: bytes) -> bytes:
    """Return the data of a frame's event."""
    return next(sse.parse(frame), (b"", b""))[1]


def _renamed_start(frame: bytes, data: bytes, message: Raw, model: str) -> bytes:
    """Return a `message_start` frame with `model` as the id in its message."""
    if len(frame) > MAX_RENAMED_FRAME or not message:
        return frame
    old, new = bytes(message), renamed(message, model)
    if b"\n" in old:  # it spans several `data:` lines
        return sse.frame("message_start", data.replace(old, new, 1).replace(b"\n", b" "))
    return frame.replace(old, new, 1)
