"""A turn, from top to bottom: read, plan, admit, settle, attempt, relay, commit, record."""

import time
from functools import partial

import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.attempts.machine import Attempts
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import public_id
from shunt_trio.cost.wallet import Wallet
from shunt_trio.inbound.protocol import Arrival, Protocol
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.report.capture import captured
from shunt_trio.routing import caching
from shunt_trio.routing.base import Decision, Turn
from shunt_trio.routing.dispatch import Dispatcher, RoutedRequest
from shunt_trio.server import faults
from shunt_trio.server.admission import Visitor
from shunt_trio.server.background_jobs import model_to_serve
from shunt_trio.server.control import learn_folder
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.relay import Relay
from shunt_trio.server.router_calls import RouterCalls
from shunt_trio.upstream.call import Call, by_size
from shunt_trio.wire.usage import Usage


async def serve_turn(gateway: Gateway, exchange: Exchange, protocol: Protocol) -> None:
    """Answer one request of `protocol` from an upstream. Raises `ApiError` to refuse it."""
    config, dispatcher = gateway.runtime.config, gateway.runtime.dispatcher
    limits, sender = config.server.limits, gateway.sender
    with gateway.buffers.share(limits.max_buffered_bytes) as reserve:
        # Read.
        body = await exchange.read_body(limits.max_request_bytes, reserve)
        read = partial(protocol.read, exchange.head, body, config, gateway.parse_cache)
        arrival = await by_size(len(body), read)
        exchange.writer = arrival.writer
        visitor = gateway.visitor(exchange, config)
        if arrival.hints.folder and visitor.is_trusted:  # A project's pin holds from turn one.
            learn_folder(gateway, arrival.hints)
        turn = _turn(gateway, config, exchange, arrival, visitor)

        # Plan, and admit. Nothing has been called or written before these checks.
        visitor.require_model(turn.model)
        plan = arrival.plan(dispatcher, turn)
        if not visitor.may_follow(plan, is_probe=turn.is_probe):
            gateway.refused_turns += 1
            raise visitor.refusal()

        tiers = dispatcher.tiers(turn.model)
        record = TurnRecord(config, turn, visitor.name, dispatcher.algorithm(turn), tiers)
        relay = Relay(exchange, record)
        attempts = Attempts(
            turn,
            config,
            dispatcher.state,
            gateway.pools,
            clock.now,
            visitor.may_reach,
            teaches=arrival.api.is_turn,
        )
        captures = gateway.captures.claim(turn, visitor)
        gateway.running[id(record)] = record
        try:
            async with exchange.attended(config.server.sse_keepalive_seconds) as nursery:
                call = _call(gateway, exchange, arrival, visitor, record, nursery)
                if captures:
                    call = replace(call, keeps_answers=True)

                # Settle.
                calls = RouterCalls(turn, call, attempts, sender, dispatcher, exchange)
                decision = await dispatcher.settle(turn, plan, calls)

                # Attempt, until there is an answer or nothing is left to try.
                for attempt in attempts.of_turn(decision, dispatcher.alternatives(turn, decision)):
                    record.decision = attempts.decision
                    routed = dispatcher.prepare(turn, attempts.decision)
                    call = replace(call, request=routed.request)
                    async with sender.send(arrival.api, call, attempt) as reply:
                        attempts.ended(reply.failure, reply.headers)
                        if reply.failure:
                            continue

                        # Relay, and commit before the client has the end.
                        try:
                            end = await relay.all_but_the_end(reply)
                        finally:
                            dispatcher.commit(
                                turn,
                                routed,
                                reply.backend,
                                reply.usage or Usage(),
                                is_whole=reply.is_whole,
                            )
                        await relay.the_end(reply, end)

                record.decision = attempts.decision
                if attempts.failure:
                    record.failure = attempts.failure
                    await relay.respond(attempts.failure.response)
                elif attempts.decision.answer:  # a held answer, or the router's own
                    _commit_held(dispatcher, record, attempts.decision)
                    await relay.respond(attempts.decision.answer)
        except Exception as error:
            record.end_with(faults.for_client(error))
            raise
        finally:
            # Record.
            del gateway.running[id(record)]
            if exchange.running.cancel_called:
                record.end_with(faults.SHUTTING_DOWN)
            for capture in captures:
                capture.deliver(captured(record, exchange.head, body))
            gateway.learn_who_pays(record, is_turn=arrival.api.is_turn)
            if arrival.api.is_turn or record.has_used_tokens:
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record)
                if record.served and not turn.is_side:
                    conversation = (arrival.caller, turn.hints.session, turn.hints.agent)
                    gateway.parse_cache.keep(conversation, turn.request)


def _turn(
    gateway: Gateway, config: Config, exchange: Exchange, arrival: Arrival, visitor: Visitor
) -> Turn:
    """Return the request as the `Turn` that routers see, with its wallet."""
    hints, request, now = arrival.hints, arrival.request, clock.now()
    wallet = Wallet(
        gateway.state,
        hints,
        request,
        now,
        gateway.budget(),
        is_guest=visitor.is_guest,
        may_spend=arrival.may_spend,
    )
    asked = public_id(request.model)
    return Turn(
        model_to_serve(asked, hints, arrival.headers, config, gateway.ledger),
        hints,
        request,
        now,
        wallet,
        unix_time=time.time(),
        headers=exchange.headers,
        is_probe=arrival.is_probe,
        is_side=arrival.is_side,
    )


def _call(
    gateway: Gateway,
    exchange: Exchange,
    arrival: Arrival,
    visitor: Visitor,
    record: TurnRecord,
    nursery: trio.Nursery,
) -> Call:
    """Return the turn as the `Call` that the sender takes."""
    turn = record.turn
    owner = (visitor.is_trusted, visitor.name, arrival.caller, turn.hints.session)
    history = None if turn.is_side else turn.history_key
    return Call(
        record.config,
        turn.model,
        turn.request,
        arrival.headers,
        arrival.path,
        turn.facts,
        nursery,
        exchange.method,
        cached_at=partial(caching.likely_cached, gateway.state, turn),
        owner=repr(owner).encode(),
        conversation=history.session + history.agent if history else b"",
    )


def _commit_held(dispatcher: Dispatcher, record: TurnRecord, decision: Decision) -> None:
    """Learn from the held answer that `decision` gives the client, if that is what it gives."""
    assert decision.answer
    record.status = decision.answer.status
    held = record.served
    if held:
        routed = RoutedRequest(decision, record.turn.request)
        dispatcher.commit(record.turn, routed, held.backend, held.used, is_whole=held.is_whole)
