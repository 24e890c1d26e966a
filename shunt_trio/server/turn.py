"""A turn, from top to bottom: read, plan, admit, settle, send, relay, commit, record.

The four steps in the middle are `Dispatcher.carry_out`, since replay runs them too.
"""

import time

import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.routers import public_id
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.rows import CLIENT_LEFT
from shunt_trio.routing.base import Turn
from shunt_trio.server import faults, other_paths
from shunt_trio.server.delivery import LiveDelivery
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.upstream.call import COUNT_TOKENS, MESSAGES, by_size
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError


async def serve_turn(gateway: Gateway, exchange: Exchange) -> None:
    config, dispatcher = gateway.runtime.config, gateway.runtime.dispatcher
    limits, headers = config.server.limits, exchange.headers
    with gateway.buffers.share(limits.max_buffered_bytes) as reserve:
        # Read.
        body = await exchange.read_body(limits.max_request_bytes, reserve)
        is_other_path = exchange.path not in (MESSAGES, COUNT_TOKENS)
        parse = other_paths.parse if is_other_path else Request.parse
        request = await by_size(len(body), lambda: parse(body))
        model, hints = public_id(request.model), Hints.read(headers)
        turn = Turn(model, hints, request, clock.now(), is_probe=exchange.path == COUNT_TOKENS)
        turn.unix_time, turn.headers = time.time(), headers

        # Plan, and admit. Nothing has been called or written before this check.
        turn.budget, chain = gateway.budget(), None
        if is_other_path:
            plan, chain = other_paths.plan(config, dispatcher, turn)
        else:
            plan = dispatcher.plan(turn)
        visitor = gateway.visitor(exchange, config)
        is_admitted = (
            visitor.may_use(chain)
            if chain
            else visitor.may_reach(plan.reaches, is_probe=turn.is_probe)
        )
        if not is_admitted:
            gateway.refused_turns += 1
            raise visitor.refusal()

        record = Record(
            config, turn, visitor.name, dispatcher.algorithm(turn), dispatcher.tiers(model)
        )
        pause = gateway.keep_warm.turn_began(turn)
        gateway.running[id(record)] = record
        try:
            # Settle, send, relay and commit.
            async with exchange.attended(config.server.sse_keepalive_seconds) as nursery:
                delivery = LiveDelivery(
                    gateway.upstreams, exchange, visitor, record, nursery, chain
                )
                await dispatcher.carry_out(turn, plan, delivery)
        except Exception as error:
            _note_own_error(record, faults.for_client(error))
            raise
        finally:
            # Record.
            del gateway.running[id(record)]
            if exchange.running.cancel_called:
                _note_own_error(record, faults.SHUTTING_DOWN)
            if other_paths.was_billed(record) if is_other_path else not turn.is_probe:
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record, pause)


def _note_own_error(record: Record, error: ApiError) -> None:
    """Lower layers take every turn that is cut short for one whose client left."""
    if record.status == CLIENT_LEFT:
        record.status = error.status
    elif (served := record.served) and served.ending is Ending.CLIENT_DISCONNECT:
        facts = record.turn.facts
        facts[facts.index(served)] = replace(served, ending=Ending.ERROR_EVENT)
