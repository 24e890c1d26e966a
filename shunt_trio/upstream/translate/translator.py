"""The base class of both stream translators, which handles framing, limits and failures."""

from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.json import Decoder

from shunt_trio.upstream.error_body import member_at
from shunt_trio.upstream.failures import error_message, overflow
from shunt_trio.upstream.translate.answer import (
    AnswerBuilder,
    Malformed,
    Overflowed,
    StopSequenceMet,
    Unfinished,
)
from shunt_trio.wire import sse
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.rawjson import UNREADABLE, encode, mend_surrogates
from shunt_trio.wire.response import TOO_LONG, ApiError, broken_stream
from shunt_trio.wire.usage import MAX_COUNT, Usage

T = TypeVar("T")

MAX_PENDING_BYTES = 32 << 20
DONE = b"[DONE]"

_MAX_PREAMBLE = 8192


def decode(decoder: Decoder[T], data: bytes) -> T:
    """Decode an event's JSON, or raise `Malformed`.

    Half a character, left where a server cut its text between tokens, becomes U+FFFD.
    """
    try:
        return decoder.decode(data)
    except UNREADABLE:
        mended = mend_surrogates(data.decode(errors="replace").encode())
    try:
        return decoder.decode(mended)
    except UNREADABLE as error:
        raise Malformed(f"sent an event that cannot be read: {error}") from None


_PROMPT_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_OUTPUT_DETAILS = ("completion_tokens_details", "output_tokens_details")


def _token_count(usage: Any, names: str, details: tuple[str, ...] = ()) -> int:
    """Return the first positive token count under any of the space-separated `names`, or 0.

    The objects named in `details` are searched first. A count that makes no sense is skipped, since
    it is no reason to lose the answer.
    """
    places = [*((detail,) for detail in details), ()]
    counts = (member_at(usage, (*place, name)) for place in places for name in names.split())
    numbers = (count for count in counts if type(count) in (int, float))
    return next((int(count) for count in numbers if 0 < count <= MAX_COUNT), 0)


def usage_in(report: Any) -> Usage:
    """Convert a provider's `usage` object, in either of OpenAI's protocols, into a `Usage`.

    OpenAI's prompt figure includes the cached tokens, while `Usage.input` leaves them out.
    """
    prompt = _token_count(report, "prompt_tokens input_tokens")
    output = _token_count(report, "completion_tokens output_tokens")
    read = "cached_tokens prompt_cache_hit_tokens cache_read_input_tokens num_cached_tokens"
    cached = _token_count(report, read, _PROMPT_DETAILS)
    written = _token_count(
        report, "cache_write_tokens cache_creation_input_tokens", _PROMPT_DETAILS
    )
    reasoning = _token_count(report, "reasoning_tokens", _OUTPUT_DETAILS)
    # Gemini and xAI leave reasoning out of the output, and some leave the cache out of the prompt.
    uncounted = _token_count(report, "total_tokens") - prompt - output if prompt else 0
    if uncounted > 0 and uncounted == cached + written != reasoning:
        prompt += uncounted
    elif uncounted > 0:
        output += uncounted
    elif reasoning > output:
        output += reasoning
    cached = min(cached, prompt)
    written = min(written, prompt - cached)
    return Usage(prompt - cached - written, output, cached, written)


def arguments_text(arguments: Any) -> str:
    """Return a tool call's arguments as JSON text. Some servers send them as an object."""
    if isinstance(arguments, str):
        return arguments
    return encode(arguments).decode() if arguments else ""


class Translator(ABC):
    """Turns one 2xx event stream into whole frames of Anthropic events, and never raises.

    Whatever goes wrong, the last frame is `message_stop` or an `error` event. A subclass says what
    its protocol's events mean.
    """

    def __init__(self, answer: AnswerBuilder) -> None:
        self.answer = answer
        self.hung_up = False  # the answer is over, though the upstream goes on: close the call
        self.is_garbled = False  # the stream ended in an error because it made no sense
        self.reported = b""  # the error that the upstream sent, in its own form
        self._framer = sse.Framer()
        self._preamble = b""  # the start of the body, in case it holds no event at all
        self._framed = False

    @abstractmethod
    def read(self, name: bytes, data: bytes) -> None:
        """Translate one server-sent event, given its name and its data."""

    def read_end(self, *, is_done: bool) -> None:
        """Handle the end of a stream whose answer is not finished. By default that is an error.

        `is_done` is true if the upstream sent `[DONE]`, and false if the body simply ended.
        """
        if not self.answer.events.started and self._preamble.lstrip().startswith((b"{", b"[")):
            self.report(self._preamble, "the upstream answered without an event stream: ")
        else:
            raise Unfinished("ended its stream before the answer was complete")

    @property
    def pending(self) -> int:
        """About how many bytes have been read and not yet passed on."""
        return len(self._framer) + self.answer.pending

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes of the upstream's body, and return the frames that are ready."""
        return self._translate(chunk, last=False)

    def end(self) -> bytes:
        """Return the last frames, once the upstream's body has ended normally."""
        # Some servers leave out the last blank line. An event that was cut short will not parse.
        return self._translate(b"\n\n", last=True)

    def report(self, error: bytes, preface: str = "") -> None:
        """End the answer with the upstream's `error`, putting `preface` before its text."""
        self.reported = error
        too_long = overflow(error)
        if too_long:
            self.answer.events.fail(too_long)
        else:
            self._fail(preface + (error_message(error) or "the upstream failed"))

    def _fail(self, message: str) -> None:
        """End the answer with an error event that says `message`, and mark the call for closing."""
        events = self.answer.events
        events.fail(broken_stream(message, after_content=events.blocks > 0))
        self.hung_up = True

    def _translate(self, chunk: bytes, *, last: bool) -> bytes:
        """Read a chunk of the upstream's stream, and return the frames now ready for the client.

        `last` says that the stream has ended. A malformed stream gives an error event, not an
        exception.
        """
        events = self.answer.events
        if events.ended:
            return b""
        if not events.started:
            self._preamble += chunk[: _MAX_PREAMBLE - len(self._preamble)]
        try:
            self._read_frames(self._framer.feed(chunk))
            if last and not events.ended:
                self.read_end(is_done=False)
        except StopSequenceMet:
            self.hung_up = True
        except Overflowed:
            self.report(ApiError(400, TOO_LONG).body())
        except Malformed as fault:
            self.is_garbled = not isinstance(fault, Unfinished)
            self._fail(f"the upstream {fault}")
        except RecursionError:
            self._fail("the upstream sent an event that is nested too deeply")
        except sse.FrameTooLarge as fault:
            self._fail(str(fault))
        return events.take()

    def _read_frames(self, frames: bytes) -> None:
        """Pass each event in `frames` to its handler, until the answer ends.

        Raises `Malformed` if more than `MAX_PENDING_BYTES` are then being held back.
        """
        if frames and not self._framed:
            frames, self._framed = frames.removeprefix(BOM_UTF8), True
        answer, events, read = self.answer, self.answer.events, self.read
        for name, data in sse.parse(frames):
            if name == b"error":
                self.report(data)
            elif data.startswith(DONE):
                self.read_end(is_done=True)
            elif data:
                read(name, data)
            if events.ended:
                return
        if answer.pending > MAX_PENDING_BYTES:
            raise Malformed(f"sent more than {MAX_PENDING_BYTES} bytes that had to be held back")


class Translation(Struct, frozen=True):
    """A request in the upstream's protocol, with a factory for translators of its answer."""

    path: str  # follows `base_url`
    headers: Headers  # the protocol's own; no content type and no credential
    body: bytearray
    translator: Callable[[], Translator]  # a new one for each key that is tried
