"""One turn's calls to upstreams, and its answer's way to the client.

A turn may make three kinds of call: its own, which is relayed as it arrives; a judge's; and one
whose answer is *held*, so that a judge can read it first.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.ledger.record import Record
from shunt_trio.routing.base import Bounds, Decision, Held, Outcome, Refusal
from shunt_trio.routing.dispatch import Answer
from shunt_trio.routing.fallback import SHORT_LIMIT_SECONDS
from shunt_trio.server.admission import Visitor
from shunt_trio.server.exchange import Exchange
from shunt_trio.upstream.call import MESSAGES, Call, Caller
from shunt_trio.upstream.chain import Responded, Upstreams
from shunt_trio.upstream.credentials import for_judge
from shunt_trio.upstream.reply import Events, Reply
from shunt_trio.upstream.translate.errors import error_message, overflow
from shunt_trio.wire.assemble import Assembler
from shunt_trio.wire.headers import back_in, legal
from shunt_trio.wire.message import read_message, text_of
from shunt_trio.wire.monitor import Ending, stop_reason_of
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ERROR_TYPES, ApiError, Response

# Claude Code gives up on a stream after 300 silent seconds.
MAX_SILENT_HOLD_SECONDS = 240


class _Whole(Struct):
    """What makes a JSON body a message."""

    content: list[Raw]
    stop_reason: str | None = None


class LiveDelivery:
    def __init__(
        self,
        upstreams: Upstreams,
        exchange: Exchange,
        visitor: Visitor,
        record: Record,
        nursery: trio.Nursery,
        path: str,
        cached_at: Callable[[Backend], int],
    ) -> None:
        turn = record.turn
        self._upstreams = upstreams
        self._exchange = exchange
        self._record = record
        self._visitor = visitor
        self._wallet = turn.wallet
        self._call = Call(
            record.config,
            turn.model,
            turn.request,
            exchange.headers,
            path,
            turn.hints.session,
            turn.hints.credential,
            turn.facts,
            nursery,
            exchange.method,
            cached_at,
        )

    def admits(self, target: ModelId) -> bool:
        return self._visitor.may_reach([target])

    def affords(self, target: ModelId) -> bool:
        return bool(self._backends(target))

    def _backends(self, target: ModelId) -> Chain:
        """Less those that cost money, once a budget is used up."""
        return tuple(each for each in self._record.chain(target) if not self._wallet.bars(each))

    def _over_budget(self, target: ModelId) -> Refusal:
        backend = self._record.chain(target)[0]
        self._record.is_over_budget = True
        why = self._wallet.refusal(backend)
        error = ApiError(self._exchange.protocol.over_budget_status, why, ERROR_TYPES[402])
        response = Response.error(error).with_headers([(b"x-should-retry", b"false")])
        return Refusal(response, 402, backend)

    async def serve(
        self,
        decision: Decision,
        request: Request,
        commit: Callable[[Answer], None],
        *,
        has_other_tier: bool,
    ) -> Refusal | None:
        if decision.answer:
            self._record.status = decision.answer.status
            if held := self._record.served:
                commit(Answer(held.backend, held.usage, held.ending in (None, Ending.COMPLETED)))
            await self._begin(decision.answer)
            return None
        if not self.affords(decision.target):
            return self._over_budget(decision.target)
        earlier = len(self._record.facts(Responded))
        sending = self._send(decision.target, request=request, has_other_tier=has_other_tier)
        async with sending as (backend, reply):
            if not reply.is_success:
                return _refusal(backend, reply, self._record.facts(Responded)[earlier:])
            if reply.events:
                await self._relay(backend, reply, reply.events, commit)
            else:
                self._record.stop_reason = stop_reason_of(reply.response.body)
                commit(Answer(backend, reply.usage, is_whole=True))
                await self._begin(reply.response)
        return None

    async def refuse(self, response: Response) -> None:
        await self._begin(response)

    async def _begin(self, response: Response, first: bytes | None = None) -> None:
        """Send a whole response, or the head of a stream with its `first` frames."""
        if (decision := self._record.decision) and decision.source:
            why = {
                b"x-gateway-routed-model": decision.target,
                b"x-gateway-route-source": decision.source,
            }
            response = response.with_headers(legal(why.items()))
        self._record.status = response.status
        if first is None:
            await self._exchange.respond(response)
        else:
            await self._exchange.begin_events(response.status, response.headers, first)

    async def _relay(
        self, backend: Backend, reply: Reply, events: Events, commit: Callable[[Answer], None]
    ) -> None:
        """The client may send its next turn as soon as it has the last event, so commit first."""
        record, exchange, monitor, is_committed = (
            self._record,
            self._exchange,
            events.monitor,
            False,
        )

        async def pass_on(frames: bytes, *, with_head: bool = False) -> None:
            nonlocal is_committed
            if monitor.ending is Ending.COMPLETED and not is_committed:
                is_committed, record.stop_reason = True, monitor.stop_reason
                commit(Answer(backend, reply.usage, is_whole=True))
            if with_head:
                await self._begin(reply.response, frames)
            elif frames:
                await exchange.write(frames)
            if frames and record.first_event_seconds is None:
                record.first_event_seconds = trio.current_time() - exchange.arrived

        try:
            await pass_on((events.has_begun and await events.read()) or b"", with_head=True)
            with events.one_deadline():
                while (frames := await events.read()) is not None:
                    await pass_on(frames)
            await pass_on(await events.read() or b"")  # the error, if the upstream fell silent
        finally:
            if not is_committed:
                commit(Answer(backend, reply.usage, is_whole=False))

    def _send(
        self, target: ModelId, **changes: object
    ) -> AbstractAsyncContextManager[tuple[Backend, Reply]]:
        call = replace(self._call, **changes)
        return self._upstreams.send(call, self._backends(target))

    async def ask(self, judge: ModelId, request: Request, bounds: Bounds) -> str | Outcome:
        model = public_id(judge)
        if not self.affords(judge):
            return Outcome.BUDGET_EXHAUSTED
        try:
            with trio.fail_after(bounds.seconds):
                async with self._send(
                    judge,
                    model=model,
                    request=request.replace(model=model),
                    headers=for_judge(self._call.headers),
                    path=MESSAGES,
                    caller=Caller.ROUTER,
                    cached_at=None,
                    max_bytes=bounds.max_bytes,
                ) as (_, reply):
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

    async def hold(self, target: ModelId, request: Request, bounds: Bounds) -> Held | None:
        if not self.affords(target):
            refusal = self._over_budget(target)
            return Held(refusal.response, refusal=refusal)
        if self._call.request.stream:
            self._exchange.begin_events_at(self._exchange.arrived + MAX_SILENT_HOLD_SECONDS)
        with trio.move_on_after(bounds.seconds):
            async with self._send(
                target,
                request=request,
                max_bytes=bounds.max_bytes,
                max_idle_seconds=bounds.idle_seconds,
            ) as (backend, reply):
                held = await _keep(backend, reply, bounds)
                self._record.stop_reason = held.stop_reason if held else None
                return held
        return None


def _refusal(backend: Backend, reply: Reply, attempts: Sequence[Responded] = ()) -> Refusal:
    """If any key or backend failed in a way that may pass, so has the target as a whole."""
    response = reply.response
    status = reply.raw_status if reply.raw_status >= 400 else response.status
    if status in (402, 403, 404, 429) and len(attempts) > 1 and any(map(_may_pass, attempts)):
        status = 503
    return Refusal(response, status, backend, error_message(response.body), reply.is_overflow)


def _may_pass(attempt: Responded) -> bool:
    is_short = attempt.status == 429 and (back_in(attempt.headers) or 0) <= SHORT_LIMIT_SECONDS
    return is_short or attempt.status >= 500


async def _keep(backend: Backend, reply: Reply, bounds: Bounds) -> Held | None:
    response, message = reply.response, reply.response.body
    if not reply.is_success:
        was_cut = reply.raw_status < 300 and not reply.is_overflow
        return None if was_cut else Held(response, refusal=_refusal(backend, reply))
    if reply.events:
        frames = await _read_within(reply.events, bounds)
        if frames is None:
            return None
        assembler = Assembler()
        assembler.feed(frames)
        response, message = replace(response, body=frames), assembler.message()
        if reply.events.monitor.ending is not Ending.COMPLETED:
            refusal = Refusal(response, 400, backend, is_overflow=True)
            return Held(response, refusal=refusal) if overflow(assembler.error or b"") else None
    whole = view(message, _Whole)
    return Held(response, read_message(message), whole.stop_reason) if whole else None


async def _read_within(events: Events, bounds: Bounds) -> bytes | None:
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
