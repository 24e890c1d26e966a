"""A turn, from top to bottom: read, plan, admit, settle, send, relay, record."""

import trio

from shunt_trio.config.routers import public_id
from shunt_trio.insight.record import Record
from shunt_trio.routing.base import Decision, Turn
from shunt_trio.server.admission import identify, require_token, spends_our_keys
from shunt_trio.server.calls import Calls
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway, Runtime
from shunt_trio.upstream.call import COUNT_TOKENS, Call
from shunt_trio.upstream.reply import Reply
from shunt_trio.wire.headers import legal
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.request import Request


async def serve_turn(gateway: Gateway, exchange: Exchange) -> None:
    runtime = gateway.runtime
    config, dispatcher, limits = runtime.config, runtime.dispatcher, runtime.config.server.limits
    with gateway.buffers.share(limits.max_buffered_bytes) as reserve:
        request = Request.parse(await exchange.read_body(limits.max_request_bytes, reserve))
        hints, is_probe = Hints.read(exchange.headers), exchange.path == COUNT_TOKENS
        turn = Turn(
            public_id(request.model), hints, request, trio.current_time(), is_probe=is_probe
        )

        plan = dispatcher.plan(turn)

        record = Record(config, turn, identify(config, exchange.headers))
        reaches = (turn.model,) if plan is None else (plan.target,) if is_probe else plan.reaches
        if config.tokens and spends_our_keys(config, reaches, is_probe=is_probe):
            require_token(config, record.client)

        path = f"{exchange.path}?{exchange.query}" if exchange.query else exchange.path
        call = Call(config, turn.model, request, exchange.headers, path, hints.session, turn.facts)
        calls = Calls(gateway.upstreams, call, exchange)
        try:
            async with exchange.attended(config.server.sse_keepalive_seconds):
                if plan and not is_probe:
                    record.algorithm, record.tiers = (
                        dispatcher.algorithm(turn),
                        dispatcher.tiers(turn.model),
                    )
                    await _deliver(await plan.settle(calls), runtime, calls, exchange, record)
                elif plan and plan.answer:
                    await exchange.respond(plan.answer)
                else:
                    async with calls.send(reaches[0]) as reply:
                        await _relay(reply, exchange, record)
        finally:
            if not is_probe:
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record)


async def _deliver(
    decision: Decision, runtime: Runtime, calls: Calls, exchange: Exchange, record: Record
) -> None:
    turn, dispatcher, target = record.turn, runtime.dispatcher, decision.target
    record.decision = decision
    if decision.answer:
        if decision.answer.status < 300:
            dispatcher.served(turn, target)(calls.held_usage)
        await _relay(Reply(decision.answer, decision.answer.status), exchange, record)
        return
    request, bookmark = dispatcher.outbound(turn, decision)
    async with calls.send(target, request=request) as reply:
        roomier = dispatcher.roomier(turn, target) if reply.is_overflow else None
        if roomier is None or not _is_admitted(roomier, record):
            billed = dispatcher.served(turn, target, bookmark) if reply.is_success else None
            try:
                await _relay(reply, exchange, record)
            finally:
                if billed:
                    billed(reply.usage)
            return
    dispatcher.overflowed(turn, target)
    await _deliver(roomier, runtime, calls, exchange, record)


def _is_admitted(decision: Decision, record: Record) -> bool:
    config = record.config
    return (
        not config.tokens or bool(record.client) or not spends_our_keys(config, [decision.target])
    )


async def _relay(reply: Reply, exchange: Exchange, record: Record) -> None:
    response = reply.response
    if decision := record.decision:
        why = [
            (b"x-gateway-routed-model", decision.target),
            (b"x-gateway-route-source", decision.source),
        ]
        response = response.with_headers(legal(why))
    record.status = response.status
    if reply.events is None:
        await exchange.respond(response)
        return
    await exchange.begin_events(response.status, response.headers)
    while (frames := await reply.events.read()) is not None:
        if frames:
            await exchange.write(frames)
            if record.first_event_seconds is None:
                record.first_event_seconds = trio.current_time() - exchange.arrived
