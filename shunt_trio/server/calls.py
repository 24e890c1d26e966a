"""The calls that one turn makes: its own, a judge's, and one whose answer is held back."""

from contextlib import AbstractAsyncContextManager

import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.routing.base import Held, Limits, Outcome
from shunt_trio.server.exchange import Exchange
from shunt_trio.upstream.adapters.failures import overflow
from shunt_trio.upstream.call import MESSAGES, Call
from shunt_trio.upstream.chain import Upstreams
from shunt_trio.upstream.credentials import for_judge
from shunt_trio.upstream.facts import Caller
from shunt_trio.upstream.reply import Events, Reply
from shunt_trio.wire.errors import ApiError
from shunt_trio.wire.fold import Fold
from shunt_trio.wire.message import read_message, text_of
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.request import Request
from shunt_trio.wire.tap import Ending
from shunt_trio.wire.usage import Usage

# Claude Code gives up on a stream after 300 silent seconds.
MAX_SILENT_HOLD_SECONDS = 240


class _Whole(Struct):
    """What makes a JSON body a message."""

    content: list[Raw]
    stop_reason: str | None = None


class Calls:
    """The network, as routers' `Models`."""

    def __init__(self, upstreams: Upstreams, call: Call, exchange: Exchange) -> None:
        self.held_usage = Usage()
        self._upstreams = upstreams
        self._call = call
        self._exchange = exchange

    def send(self, target: ModelId, **changes: object) -> AbstractAsyncContextManager[Reply]:
        call = replace(self._call, **changes)
        return self._upstreams.send(call, call.config.chain(target))

    async def ask(self, judge: ModelId, request: Request, limits: Limits) -> str | Outcome:
        model = public_id(judge)
        try:
            with trio.fail_after(limits.seconds):
                async with self.send(
                    judge,
                    model=model,
                    request=request.replace(model=model),
                    headers=for_judge(self._call.headers),
                    path=MESSAGES,
                    caller=Caller.ROUTER,
                    max_bytes=limits.max_bytes,
                ) as reply:
                    pass
        except trio.TooSlowError:
            return Outcome.TIMEOUT
        except ApiError:
            return Outcome.TRANSLATION_FAILED
        if reply.is_garbled:
            return Outcome.TRANSLATION_FAILED
        if reply.is_oversized:
            return Outcome.OVERSIZED
        if not reply.is_success:
            return Outcome.UPSTREAM_ERROR
        return text_of(read_message(reply.response.body).blocks, separator="")

    async def hold(self, target: ModelId, limits: Limits) -> Held | None:
        if self._call.request.stream:
            self._exchange.begin_events_at(self._exchange.arrived + MAX_SILENT_HOLD_SECONDS)
        with trio.move_on_after(limits.seconds):
            async with self.send(
                target, max_bytes=limits.max_bytes, max_idle_seconds=limits.idle_seconds
            ) as reply:
                held = await _keep(reply, limits)
                self.held_usage = reply.usage
                return held
        return None


async def _keep(reply: Reply, limits: Limits) -> Held | None:
    response, message = reply.response, reply.response.body
    if not reply.is_success:
        was_cut = reply.raw_status < 300 and not reply.is_overflow
        return None if was_cut else Held(response, is_overflow=reply.is_overflow)
    if reply.events:
        frames = await _read_within(reply.events, limits)
        if frames is None:
            return None
        fold = Fold()
        fold.feed(frames)
        response, message = replace(response, body=frames), fold.message()
        if reply.events.tap.ending is not Ending.COMPLETED:
            return Held(response, is_overflow=True) if overflow(fold.error or b"") else None
    whole = view(message, _Whole)
    return Held(response, read_message(message), whole.stop_reason) if whole else None


async def _read_within(events: Events, limits: Limits) -> bytes | None:
    kept = bytearray()
    with trio.move_on_after(limits.idle_seconds) as silence:
        while not events.tap.ending and (frames := await events.read()) is not None:
            kept += frames
            if len(kept) + events.pending > limits.max_bytes:
                return None
            if frames:
                silence.relative_deadline = limits.idle_seconds
        return bytes(kept)
    return None
