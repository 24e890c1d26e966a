"""An upstream's response as the client's answer: whole, or as events that are still arriving."""

import math
from typing import Self

import trio
from msgspec import Raw, Struct

from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.net.client import Cut, Incoming, Oversized
from shunt_trio.upstream.accounts import rotation_for
from shunt_trio.upstream.call import Attempted, Call, Caller, with_prompt
from shunt_trio.upstream.responses_monitor import ResponsesMonitor, usage_of_response
from shunt_trio.upstream.stamps import Stamper
from shunt_trio.upstream.translate.errors import (
    error_message,
    hidden_cause,
    meant_status,
    overflow,
    translate_error,
)
from shunt_trio.upstream.translate.translator import Translator
from shunt_trio.wire import sse
from shunt_trio.wire.assemble import Assembler
from shunt_trio.wire.headers import EVENT_STREAM, JSON, Headers, find
from shunt_trio.wire.monitor import Ending, Monitor, renamed, usage_of
from shunt_trio.wire.needs import Need, media_refused
from shunt_trio.wire.rawjson import mend_surrogates, view
from shunt_trio.wire.response import TOO_LONG, ApiError, Response
from shunt_trio.wire.usage import Usage

MAX_ERROR_BYTES = 1 << 20
# After the last event, the body's end is worth a short wait: the connection can then be reused.
LINGER_SECONDS = 1
# How much of a stream is kept from the client, and for how long, in case it opens with an error.
MAX_OPENING_BYTES = 64 << 10
MAX_OPENING_SECONDS = 5


class _Failed(Struct):
    error: dict[str, Raw] | None = None
    success: bool | None = None


class Events:
    """Whole frames of events. The last is the protocol's ending or an `error`, come what may."""

    def __init__(
        self,
        incoming: Incoming,
        filter: Translator | Stamper | None,
        monitor: Monitor,
        call: Call,
        backend: Backend,
    ):
        self.monitor = monitor
        self.has_begun = incoming.has_begun
        self.one_deadline = incoming.one_deadline
        self._incoming = incoming
        self._filter = filter
        self._translator = filter if isinstance(filter, Translator) else None
        self._call = call
        self._idle = call.idle_seconds
        self._backend = backend
        self._leave_at = math.inf
        self._is_over = False
        self._opening = b""  # read by `hidden_error`, and not yet passed on

    @property
    def pending(self) -> int:
        return self.monitor.pending + (self._filter.pending if self._filter else 0)

    @property
    def usage(self) -> Usage:
        """What to pay for. A stream that failed before any content costs only what it reported.

        A translator's own events cannot say, since they open with an estimate for the client.
        """
        monitor = self.monitor
        used = (self._translator.answer if self._translator else monitor).used
        has_failed = monitor.ending in (Ending.ERROR_EVENT, Ending.UPSTREAM_CUT)
        is_refused = has_failed and not (monitor.has_content or used.output)
        return used if is_refused else with_prompt(used, self._call, self._backend)

    @property
    def ending(self) -> Ending:
        """For when no more will be read."""
        return self.monitor.ending or Ending.CLIENT_DISCONNECT

    def note_dropped(self) -> None:
        """No reply will hold these events, but the provider may bill them."""
        if (usage := self.usage) != Usage():
            self._call.note_answer(self._backend, usage, self.ending)

    async def hidden_error(self) -> "Reply | None":
        """Read on to the first block. If an error comes before it, give that as a refusal."""
        is_dropped = True
        try:
            await self._read_opening()
            refusal = self._opening_error()
            if refusal and self._call.is_responses:  # relayed, unless another account may do better
                is_final = rotation_for(refusal.raw_status, self._backend.upstream) is None
                refusal = None if is_final else refusal
            is_dropped = refusal is not None
            return refusal
        finally:
            if is_dropped:  # also if the client has left
                self.note_dropped()

    async def _read_opening(self) -> None:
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

    def _opening_error(self) -> "Reply | None":
        monitor, translator = self.monitor, self._translator
        if monitor.has_content or monitor.ending in (None, Ending.COMPLETED):
            return None
        if translator and translator.reported:
            return Reply.hidden(translator.reported, is_translated=True)
        if translator or monitor.ending is Ending.UPSTREAM_CUT:
            return Reply.error(ApiError(502, error_message(monitor.error)))
        return Reply.hidden(monitor.error, is_translated=False)

    async def read(self) -> bytes | None:
        """What one read of the socket completes, which may be nothing. None at the end."""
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
            is_cut = self._call.is_turn or monitor.has_content or monitor.usage != Usage()
        except (Cut, sse.FrameTooLarge) as error:
            last, why, is_cut = b"", str(error), True
        self._is_over = True
        return last + monitor.end(f"{self._backend}: {why}", is_cut=is_cut)

    async def aclose(self) -> None:
        await self._incoming.aclose()


class Reply(Struct):
    response: Response  # with `events`, its body is empty
    raw_status: int  # what the upstream meant, which is what failover goes by
    events: Events | None = None
    is_unreached: bool = False  # there was no response at all
    # Two reasons why a 2xx may have given no answer.
    is_oversized: bool = False
    is_garbled: bool = False
    whole_usage: Usage = Usage()
    attempt: Call | None = None  # that an upstream gave it for

    @classmethod
    def error(cls, error: ApiError) -> Self:
        return cls(Response(error.status, [JSON], error.body(), error), error.status)

    @classmethod
    def hidden(cls, body: bytes, *, is_translated: bool) -> Self:
        """An error that came inside a 200, with the status that it stands for."""
        status = meant_status(None, body)
        if is_translated or hidden_cause(body) or "error" not in (view(body, dict[str, Raw]) or {}):
            return cls(Response.error(translate_error(status, body)), status)
        return cls(Response(status, [JSON], body), status)

    @property
    def is_success(self) -> bool:
        return 200 <= self.response.status < 300

    @property
    def is_overflow(self) -> bool:
        return self.response.status in (400, 413) and overflow(self.response.body) is not None

    def refused_media(self, call: Call, chain: Chain, backend: Backend) -> frozenset[Need]:
        """What to leave out and try again without, there being no other tier to take it."""
        if self.is_success or call.is_responses or backend.is_claude or self.is_overflow:
            return frozenset()
        tried = (
            f.backend for f in call.facts if isinstance(f, Attempted) and f.caller is call.caller
        )
        if call.has_other_tier and all(each in chain for each in tried):  # its turn is yet to come
            return frozenset()
        error = error_message(self.response.body)
        return media_refused(self.raw_status, error, call.request.messages) - backend.lacks

    @property
    def usage(self) -> Usage:
        return self.events.usage if self.events else self.whole_usage


async def receive(
    incoming: Incoming,
    call: Call,
    backend: Backend,
    translator: Translator | None,
    *,
    can_move_on: bool,
) -> Reply:
    """Takes `incoming` over: it is closed here, or with the reply's `events`.

    If the turn `can_move_on` to somewhere else, a 200 that opens with an error counts as a refusal.
    """
    reply = None
    try:
        if not 200 <= incoming.status < 300:
            reply = await _refusal(incoming, call, backend)
        elif translator:
            reply = await _translated(incoming, call, backend, translator, can_move_on)
        elif call.is_responses:
            reply = await _responses(incoming, call, backend, can_move_on)
        else:
            reply = await _relayed(incoming, call, backend, can_move_on)
    except Cut as cut:
        error = Response.error(ApiError(502, f"{backend}: {cut}"))
        reply = Reply(error, incoming.status, is_oversized=isinstance(cut, Oversized))
        reply.whole_usage = Usage() if translator else with_prompt(Usage(), call, backend)
    finally:
        if reply is None or reply.events is None:
            await incoming.aclose()
    reply.attempt = call
    return reply


async def _refusal(incoming: Incoming, call: Call, backend: Backend) -> Reply:
    status = incoming.status
    try:
        body = await incoming.read_all(call.idle_seconds, MAX_ERROR_BYTES)
    except Cut as cut:
        error = ApiError(status if status >= 400 else 502, f"status {status}, and then {cut}")
    else:
        if call.is_responses:
            return Reply(Response(status, incoming.headers, body), meant_status(status, body))
        is_obscure = hidden_cause(body) or (not backend.is_claude and overflow(body))
        if backend.kind == "anthropic" and not is_obscure:
            meant = meant_status(status, body)
            return Reply(Response(429 if meant == 429 else status, incoming.headers, body), meant)
        error, status = translate_error(status, body), meant_status(status, body)
    retry_after = [pair for pair in incoming.headers if pair[0] == b"retry-after"]
    return Reply(Response(error.status, [JSON, *retry_after], error.body(), error), status)


async def _relayed(incoming: Incoming, call: Call, backend: Backend, can_move_on: bool) -> Reply:
    status, headers = incoming.status, incoming.headers
    asked = call.request.model
    stamper = Stamper(call.request, backend) if call.is_turn and not backend.is_claude else None
    if _is_plain(headers, EVENT_STREAM):
        monitor = Monitor(None if asked == backend.model else asked)
        return await _streamed(
            incoming, Events(incoming, stamper, monitor, call, backend), can_move_on
        )
    body = await incoming.read_all(call.idle_seconds, call.max_bytes)
    if call.caller is Caller.CLIENT and _is_plain(headers, JSON) and (body or call.is_turn):
        body = _whole_json(body)
    failed = (view(body, _Failed) if can_move_on or stamper else None) or _Failed()
    if failed.error or failed.success is False:
        return Reply.hidden(body, is_translated=bool(stamper and overflow(body)))
    try:
        body = stamper.whole(body) if stamper else body
    except ApiError as error:
        call.note_answer(backend, usage_of(body, Usage()))
        return Reply.error(error)
    response = Response(status, headers, body if asked == backend.model else renamed(body, asked))
    return Reply(response, status, whole_usage=usage_of(body, Usage()))


async def _responses(incoming: Incoming, call: Call, backend: Backend, can_move_on: bool) -> Reply:
    status, headers = incoming.status, incoming.headers
    if _is_plain(headers, EVENT_STREAM):
        events = Events(incoming, None, ResponsesMonitor(None), call, backend)
        return await _streamed(incoming, events, can_move_on)
    body = await incoming.read_all(call.idle_seconds, call.max_bytes)
    body = _whole_json(body) if _is_plain(headers, JSON) else body
    used = usage_of_response(body)
    if not (view(body, _Failed) or _Failed()).error:  # one in the `background` reports nothing
        used = with_prompt(used, call, backend)
    return Reply(Response(status, headers, body), status, whole_usage=used)


async def _streamed(incoming: Incoming, events: Events, can_move_on: bool) -> Reply:
    refusal = await events.hidden_error() if can_move_on else None
    return refusal or Reply(
        Response(incoming.status, incoming.headers, b""), incoming.status, events
    )


def _is_plain(headers: Headers, content_type: tuple[bytes, bytes]) -> bool:
    """A body that is compressed, though we asked for none, can only be passed on whole."""
    name, wanted = content_type
    is_encoded = find(headers, b"content-encoding").lower() not in (b"", b"identity")
    return not is_encoded and find(headers, name).partition(b";")[0].strip().lower() == wanted


def _whole_json(body: bytes) -> bytes:
    """Where the end of a body is only the connection closing, nothing else shows a cut."""
    if view(body, Raw) is None and view(body := mend_surrogates(body), Raw) is None:
        raise Cut("the upstream's answer is not complete JSON")
    return body


async def _translated(
    incoming: Incoming, call: Call, backend: Backend, translator: Translator, can_move_on: bool
) -> Reply:
    events = Events(incoming, translator, Monitor(None), call, backend)
    if can_move_on and (refusal := await events.hidden_error()):
        refusal.is_garbled = translator.is_garbled
        return refusal
    if call.request.stream:
        headers = [EVENT_STREAM, (b"cache-control", b"no-cache")]
        return Reply(Response(200, headers, b""), incoming.status, events)
    assembler = Assembler()
    try:
        while (frames := await events.read()) is not None:
            assembler.feed(frames)
            if assembler.size + events.pending > call.max_bytes:
                raise Oversized(call.max_bytes)
    except BaseException:
        events.note_dropped()
        raise
    if assembler.error is None:
        response = Response(200, [JSON], assembler.message())
    else:
        response = Response(
            400 if TOO_LONG.encode() in assembler.error else 502, [JSON], assembler.error
        )
    usage = events.usage
    return Reply(response, incoming.status, is_garbled=translator.is_garbled, whole_usage=usage)
