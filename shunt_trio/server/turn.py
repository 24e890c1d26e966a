"""A turn, from top to bottom: read, plan, admit, settle, send, relay, record."""

import trio
from msgspec import Struct

from shunt_trio.config.routers import public_id
from shunt_trio.insight.record import Record
from shunt_trio.routing.base import Decision, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.server.admission import identify, require_token, spends_our_keys
from shunt_trio.server.calls import Calls
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.upstream.call import COUNT_TOKENS, Call
from shunt_trio.upstream.offload import by_size
from shunt_trio.upstream.reply import Events, Reply
from shunt_trio.wire.headers import legal
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response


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
        if config.tokens and spends_our_keys(config, reaches, is_probe=is_probe):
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
                    await delivery.relay(plan.answer)
                else:
                    async with calls.send(target) as reply:
                        await delivery.relay(reply.response, reply.events)
        finally:
            if not is_probe:
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record)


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
            await self.relay(decision.answer)
            return
        request, bookmark = dispatcher.outbound(turn, decision)
        async with self.calls.send(target, request=request) as reply:
            roomier = self._second_try(reply, decision)
            if roomier is None:
                billed = dispatcher.served(turn, target, bookmark) if reply.is_success else None
                try:
                    await self.relay(reply.response, reply.events)
                finally:  # a client may leave as soon as it has the last event
                    if billed:
                        billed(reply.usage)
                return
        dispatcher.overflowed(turn, target)
        await self.carry_out(roomier)

    def _second_try(self, reply: Reply, decision: Decision) -> Decision | None:
        """The other tier, if the prompt was too long and this client may use that one too."""
        record, config = self.record, self.record.config
        other = self.dispatcher.roomier(record.turn, decision.target) if reply.is_overflow else None
        if (
            other
            and config.tokens
            and not record.client
            and spends_our_keys(config, [other.target])
        ):
            return None
        return other

    async def relay(self, response: Response, events: Events | None = None) -> None:
        exchange, record = self.exchange, self.record
        if decision := record.decision:
            why = {
                b"x-gateway-routed-model": decision.target,
                b"x-gateway-route-source": decision.source,
            }
            response = response.with_headers(legal(why.items()))
        record.status = response.status
        if events is None:
            await exchange.respond(response)
            return
        frames = await events.read() if events.has_begun else b""
        await exchange.begin_events(response.status, response.headers, frames or b"")
        while frames is not None:
            if frames and record.first_event_seconds is None:
                record.first_event_seconds = trio.current_time() - exchange.arrived
            if frames := await events.read():
                await exchange.write(frames)
