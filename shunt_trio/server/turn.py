"""A turn, from top to bottom: read, plan, admit, settle, send, relay, record."""

import trio
from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.routers import public_id
from shunt_trio.insight.record import CLIENT_LEFT, Record
from shunt_trio.routing.base import Decision, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.server import faults
from shunt_trio.server.admission import admits, identify, require_token
from shunt_trio.server.calls import Calls
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.upstream.call import COUNT_TOKENS, Call
from shunt_trio.upstream.offload import by_size
from shunt_trio.upstream.reply import Events
from shunt_trio.wire.errors import ApiError
from shunt_trio.wire.headers import legal
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response
from shunt_trio.wire.tap import Ending


async def serve_turn(gateway: Gateway, exchange: Exchange) -> None:
    config, dispatcher = gateway.runtime.config, gateway.runtime.dispatcher
    limits, headers = config.server.limits, exchange.headers
    with gateway.buffers.share(limits.max_buffered_bytes) as reserve:
        body = await exchange.read_body(limits.max_request_bytes, reserve)
        request = await by_size(len(body), lambda: Request.parse(body))
        model, hints = public_id(request.model), Hints.read(headers)
        is_probe = exchange.path == COUNT_TOKENS
        turn = Turn(model, hints, request, trio.current_time(), is_probe=is_probe)

        plan = dispatcher.plan(turn)

        record = Record(config, turn, identify(config, headers))
        target = plan.target if plan else model
        reaches = plan.reaches if plan and not is_probe else (target,)
        if not admits(config, record.client, reaches, is_probe=is_probe):
            require_token(config, record.client)

        call = Call(config, model, request, headers, exchange.target, hints.session, turn.facts)
        calls = Calls(gateway.upstreams, call, exchange)
        delivery = _Delivery(exchange, calls, dispatcher, record)
        try:
            async with exchange.attended(config.server.sse_keepalive_seconds):
                if plan and not is_probe:
                    record.algorithm = dispatcher.algorithm(turn)
                    record.tiers = dispatcher.tiers(model)
                    await delivery.carry_out(await plan.settle(calls))
                elif plan and plan.answer:
                    await delivery.begin(plan.answer)
                else:
                    async with calls.send(target) as reply:
                        await delivery.begin(reply.response, reply.events)
                        await delivery.relay(reply.events)
        except Exception as error:
            _note_own_error(record, faults.for_client(error))
            raise
        finally:
            if exchange.running.cancel_called:
                _note_own_error(record, faults.SHUTTING_DOWN)
            if not is_probe:
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record)


def _note_own_error(record: Record, error: ApiError) -> None:
    """Lower layers take every turn that is cut short for one whose client left."""
    if record.status == CLIENT_LEFT:
        record.status = error.status
    elif (served := record.served) and served.ending is Ending.CLIENT_DISCONNECT:
        facts = record.turn.facts
        facts[facts.index(served)] = replace(served, ending=Ending.ERROR_EVENT)


class _Delivery(Struct):
    exchange: Exchange
    calls: Calls
    dispatcher: Dispatcher
    record: Record

    async def carry_out(self, decision: Decision) -> None:
        dispatcher, turn, target = self.dispatcher, self.record.turn, decision.target
        self.record.decision = decision
        if decision.answer:
            if decision.answer.status < 300:
                dispatcher.served(turn, target)(self.calls.held_usage)
            await self.begin(decision.answer)
            return
        request, bookmark = dispatcher.outbound(turn, decision)
        async with self.calls.send(target, request=request) as reply:
            if reply.is_success:
                await self.begin(reply.response, reply.events)
                billed = dispatcher.served(turn, target, bookmark)
                try:
                    await self.relay(reply.events)
                finally:  # a client may leave as soon as it has the last event
                    billed(reply.usage)
                return
        roomier = dispatcher.roomier(turn, target) if reply.is_overflow else None
        if roomier and admits(self.record.config, self.record.client, [roomier.target]):
            dispatcher.overflowed(turn, target)
            await self.carry_out(roomier)
        else:
            await self.begin(reply.response)

    async def begin(self, response: Response, events: Events | None = None) -> None:
        """Send the head, and as much of the body as is at hand."""
        if decision := self.record.decision:
            why = {
                b"x-gateway-routed-model": decision.target,
                b"x-gateway-route-source": decision.source,
            }
            response = response.with_headers(legal(why.items()))
        self.record.status = response.status
        if events is None:
            await self.exchange.respond(response)
            return
        first = (await events.read() if events.has_begun else None) or b""
        await self.exchange.begin_events(response.status, response.headers, first)
        self._note(first)

    async def relay(self, events: Events | None) -> None:
        while events and (frames := await events.read()) is not None:
            if frames:
                await self.exchange.write(frames)
                self._note(frames)

    def _note(self, frames: bytes) -> None:
        if frames and self.record.first_event_seconds is None:
            self.record.first_event_seconds = trio.current_time() - self.exchange.arrived
