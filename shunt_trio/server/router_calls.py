"""The calls that a router makes while it decides: to its judge, and for an answer to be judged.

Such an answer is *held*: the client gets it only once the judge has read it.
"""

import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.attempts.machine import Attempts
from shunt_trio.config.routers import ModelId, Tiers, public_id
from shunt_trio.routing.base import Bounds, HeldAnswer, Outcome, Source, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.server.exchange import Exchange
from shunt_trio.upstream.apis import MESSAGES_API
from shunt_trio.upstream.call import MESSAGES, Call, Caller
from shunt_trio.upstream.credentials import for_judge
from shunt_trio.upstream.failures import Kind
from shunt_trio.upstream.reply import Events, Reply
from shunt_trio.upstream.sender import Sender
from shunt_trio.wire.assemble import Assembler
from shunt_trio.wire.message import read_message, text_of
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError

# Claude Code gives up on a stream after 300 silent seconds.
MAX_SILENT_HOLD_SECONDS = 240

_OUTCOMES = {
    Kind.OVER_BUDGET: Outcome.BUDGET_EXHAUSTED,
    Kind.GARBLED: Outcome.TRANSLATION_FAILED,
    Kind.OVERSIZED: Outcome.OVERSIZED,
}


class _Whole(Struct):
    """What makes a JSON body a message."""

    content: list[Raw]
    stop_reason: str | None = None


class RouterCalls(Struct):
    """Makes the calls to models that a router needs in one turn. `call` is the turn's own."""

    turn: Turn
    call: Call
    attempts: Attempts
    sender: Sender
    dispatcher: Dispatcher
    exchange: Exchange

    def is_unusable(self, target: ModelId, tiers: Tiers) -> bool:
        """Return whether `target` is already known to need the other tier as a stand-in."""
        return self.attempts.reason_to_avoid(target, tiers) is Source.FALLBACK

    async def ask(self, judge: ModelId, request: Request, bounds: Bounds) -> str | Outcome:
        """Send `request` to the model `judge`. Return the reply's text, or how the call failed."""
        model = public_id(judge)
        call = replace(
            self.call,
            model=model,
            request=request.replace(model=model),
            headers=for_judge(self.call.headers),
            path=MESSAGES,
            caller=Caller.ROUTER,
            cached_at=None,
            max_bytes=bounds.max_bytes,
        )
        try:
            with trio.fail_after(bounds.seconds):
                for attempt in self.attempts.of_call(judge, call.request, is_work=False):
                    async with self.sender.send(MESSAGES_API, call, attempt) as reply:
                        self.attempts.ended(reply.failure, reply.headers)
        except trio.TooSlowError:
            return Outcome.TIMEOUT
        except ApiError:
            return Outcome.TRANSLATION_FAILED
        if self.attempts.failure:
            return _OUTCOMES.get(self.attempts.failure.kind, Outcome.UPSTREAM_ERROR)
        return text_of(read_message(reply.response.body).blocks, separator="")

    async def hold(self, target: ModelId, bounds: Bounds) -> HeldAnswer | None:
        """Send the client's request to `target`, and return the answer without passing it on.

        Returns None if the answer breaks off, or exceeds `bounds` in size or time.
        """
        request = self.dispatcher.with_earlier_notes(self.turn)
        call = replace(
            self.call,
            request=request,
            max_bytes=bounds.max_bytes,
            max_idle_seconds=bounds.idle_seconds,
        )
        if request.stream:
            self.exchange.begin_events_at(self.exchange.arrived + MAX_SILENT_HOLD_SECONDS)
        held = None
        with trio.move_on_after(bounds.seconds) as in_time:
            for attempt in self.attempts.of_call(target, request, is_work=True):
                async with self.sender.send(MESSAGES_API, call, attempt) as reply:
                    self.attempts.ended(reply.failure, reply.headers)
                    held = None if reply.failure else await _keep(reply, bounds)
        failure = self.attempts.failure
        if in_time.cancelled_caught or (failure and failure.is_paid_for):
            return None
        if failure:
            return HeldAnswer(failure.response, is_too_long=failure.kind is Kind.TOO_LONG)
        return held


async def _keep(reply: Reply, bounds: Bounds) -> HeldAnswer | None:
    """Read an answer to its end, and return it to be held.

    Returns None if it breaks off, unless the error says that the prompt was too long.
    """
    response, message = reply.response, reply.response.body
    if reply.events:
        frames = await _read_within(reply.events, bounds)
        if frames is None:
            return None
        response, error = replace(response, body=frames), reply.events.error()
        if error:
            return HeldAnswer(response, is_too_long=True) if error.kind is Kind.TOO_LONG else None
        assembler = Assembler()
        assembler.feed(frames)
        message = assembler.message()
    whole = view(message, _Whole)
    return HeldAnswer(response, read_message(message), whole.stop_reason) if whole else None


async def _read_within(events: Events, bounds: Bounds) -> bytes | None:
    """Return a stream's frames up to its ending, or None if it grows too large or falls silent."""
    kept = bytearray()
    with trio.move_on_after(bounds.idle_seconds) as silence:
        while (frames := await events.read()) is not None:
            kept += frames
            if len(kept) + events.pending > bounds.max_bytes:
                return None
            if events.monitor.ending:
                break
            if frames:
                silence.relative_deadline = bounds.idle_seconds
        return bytes(kept)
    return None
