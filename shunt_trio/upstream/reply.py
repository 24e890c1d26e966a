"""The outcome of an attempt: a whole answer, a stream of events, or a failure."""

import math
from collections.abc import Callable

import trio
from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend
from shunt_trio.config.secrets import Secret
from shunt_trio.net.client import Cut, Incoming
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Call
from shunt_trio.upstream.failures import Failure, Gzip
from shunt_trio.upstream.stamps import Stamper
from shunt_trio.upstream.translate.translator import Translator
from shunt_trio.wire import sse
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.monitor import Ending, Monitor, stop_reason_of
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response
from shunt_trio.wire.usage import Usage

# After the last event, the body's end is worth a short wait: the connection can then be reused.
LINGER_SECONDS = 1
# How much of a stream is kept from the client, and for how long, in case it opens with an error.
MAX_OPENING_BYTES = 64 << 10
MAX_OPENING_SECONDS = 5

AT_WORK_SECONDS = 1  # An upstream that has not refused a request by then has begun to answer it.

_NOTHING_YET = Response(0, [], b"")


class Events:
    """A streamed answer, read as whole frames. The last is the protocol's ending or an `error`."""

    def __init__(
        self,
        incoming: Incoming,
        filter: Translator | Stamper | None,
        monitor: Monitor,
        call: Call,
        backend: Backend,
        *,
        must_end: bool = True,
    ):
        """Read `incoming`, through `filter` if there is one, and then through `monitor`.

        If `must_end` is false, a stream that stops before any content does not count as cut.
        """
        self.monitor = monitor
        self.has_begun = incoming.has_begun  # The first read will not have to wait.
        self.one_deadline = incoming.one_deadline
        self._incoming = incoming
        self._filter = filter
        self._translator = filter if isinstance(filter, Translator) else None
        self._call = call
        self._idle = call.idle_seconds
        self._backend = backend
        self._must_end = must_end
        self._leave_at = math.inf
        self._is_over = False
        self._opening = b""  # read by `read_opening`, and not yet passed on

    @property
    def pending(self) -> int:
        """About how many bytes have been read and not yet passed on."""
        return self.monitor.pending + (self._filter.pending if self._filter else 0)

    @property
    def used(self) -> Usage:
        """The tokens that the stream has reported, or has been seen to use.

        A translator's own events cannot say, since they open with an estimate for the client.
        """
        return (self._translator.answer if self._translator else self.monitor).used

    @property
    def has_failed(self) -> bool:
        """Whether the stream has ended with an error, or was cut."""
        return self.monitor.ending in (Ending.ERROR_EVENT, Ending.UPSTREAM_CUT)

    @property
    def was_refused(self) -> bool:
        """Whether the stream failed before the model had written anything."""
        return self.has_failed and not self.monitor.has_content

    def error(self) -> Failure | None:
        """Return the failure with which the stream has ended, or None if it has not failed."""
        if not self.has_failed:
            return None
        monitor, translator = self.monitor, self._translator
        backend, request = self._backend, self._call.request
        if translator and translator.reported:
            reported = translator.reported
            return failures.of_hidden_error(reported, backend, request, is_translated=True)
        if translator or monitor.ending is Ending.UPSTREAM_CUT:
            return failures.of_broken_stream(monitor.error)
        return failures.of_hidden_error(monitor.error, backend, request)

    async def read_opening(self) -> Failure | None:
        """Read on to the first block, and return the error if one comes before it.

        What has been read is kept for the next `read`.
        """
        monitor, nursery = self.monitor, self._call.nursery
        deadline = trio.current_time() + MAX_OPENING_SECONDS
        opening = b""
        while not (monitor.has_content or monitor.ending):
            seconds = deadline - trio.current_time()
            if seconds <= 0 or len(opening) + self.pending >= MAX_OPENING_BYTES:
                break
            if seconds < self._idle and not await self._incoming.wait(seconds, nursery):
                break
            opening += await self.read() or b""
        self._opening, self.has_begun = opening, bool(opening)
        return self.error() if self.was_refused else None

    async def read(self) -> bytes | None:
        """Read the socket once, and return the frames that are now complete, or None at the end.

        The result may be empty. A stream that breaks off gets an `error` event as its last frame.
        """
        if self._opening:
            opening, self._opening = self._opening, b""
            return opening
        if self._is_over:
            return None
        monitor, filter, idle = self.monitor, self._filter, self._idle
        if monitor.ending:
            now = trio.current_time()
            self._leave_at = min(self._leave_at, now + LINGER_SECONDS)
            idle = max(self._leave_at - now, 0)
        try:
            chunk = await self._incoming.read(idle)
            if chunk is not None:
                frames = monitor.feed(filter.feed(chunk) if filter else chunk)
                self._is_over = bool(filter and filter.hung_up)
                return frames
            last = monitor.feed(filter.end()) if filter and not monitor.ending else b""
            why = "the upstream ended its stream before the answer was complete"
            # On a path that we do not know, a stream need not be a message's.
            is_cut = self._must_end or monitor.has_content or monitor.usage != Usage()
        except (Cut, sse.FrameTooLarge) as error:
            last, why, is_cut = b"", str(error), True
        self._is_over = True
        return last + monitor.end(f"{self._backend}: {why}", is_cut=is_cut)


class Reply(Struct):
    """One attempt's outcome. It is filled in as the response arrives.

    So however the attempt ends, even by the client leaving, it says what there is to pay for.
    """

    call: Call
    backend: Backend
    estimate_tokens: Callable[[Request], int] | None  # for a prompt whose size is never reported
    response: Response = _NOTHING_YET  # for the client; with `events`, its body is empty
    failure: Failure | None = None
    events: Events | None = None
    headers: Headers = []  # as the upstream sent them
    token: Secret | None = None  # of the login that the request was signed with
    gzip: Gzip = Gzip.NOT_USED  # how the request was sent
    received: bytearray | None = None  # the upstream's body so far, if the call keeps answers
    sent_at: float = math.inf  # when the upload ended, by trio's clock
    whole_usage: Usage | None = None  # of an answer that is not streamed to the client

    @property
    def usage(self) -> Usage | None:
        """The tokens to pay for, or None if the upstream has not taken the request."""
        usage = self.usage_of(self.events) if self.events else self.whole_usage
        return None if self.failure and usage == Usage() else usage

    @property
    def ending(self) -> Ending | None:
        """How the stream has ended, or None if there is no stream.

        A stream that has no ending yet counts as left by its client, so ask only when reading is
        over.
        """
        return (self.events.monitor.ending or Ending.CLIENT_DISCONNECT) if self.events else None

    @property
    def is_whole(self) -> bool:
        """Whether the answer has come to its proper end."""
        return self.failure is None and self.ending in (None, Ending.COMPLETED)

    @property
    def stop_reason(self) -> str | None:
        """Why the model stopped, if the answer has said so."""
        if self.events:
            return self.events.monitor.stop_reason
        return stop_reason_of(self.response.body)

    def note_sent(self) -> None:
        """Note that the upstream has been sent the whole request."""
        self.sent_at = trio.current_time()

    def give_up(self) -> bool:
        """Note that no response is waited for any more, and return whether that costs money.

        A refusal comes quickly. So an upstream that has been silent for a while is at work, and
        its prompt is counted as an estimate.
        """
        if self.estimate_tokens is None or trio.current_time() - self.sent_at < AT_WORK_SECONDS:
            return False
        self.whole_usage = self.with_prompt(Usage())
        return True

    def usage_of(self, events: Events) -> Usage:
        """Return the tokens to pay for `events`, with the prompt estimated if it was not reported.

        A stream that failed before any content costs only what it reported.
        """
        used = events.used
        return used if events.was_refused and not used.output else self.with_prompt(used)

    def with_prompt(self, used: Usage) -> Usage:
        """Return `used`, with an estimate of the prompt if the backend has reported none."""
        if used.prompt or self.estimate_tokens is None:
            return used
        tokens, cached_at = self.estimate_tokens(self.call.request), self.call.cached_at
        cached = min(cached_at(self.backend), tokens) if cached_at else 0
        return replace(used, input=tokens - cached, cache_read=cached, is_estimate=True)
