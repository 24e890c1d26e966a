"""A turn, from top to bottom: read, plan, admit, settle, send, relay, commit, record.

The four steps in the middle are `Dispatcher.carry_out`, since replay runs them too. All that
differs between Anthropic's Messages, its other paths and OpenAI's Responses is in a `TurnKind`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Chain
from shunt_trio.config.routers import public_id
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.rows import CLIENT_LEFT
from shunt_trio.routing.base import Plan, Turn
from shunt_trio.server import faults
from shunt_trio.server.delivery import LiveDelivery
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway, Runtime
from shunt_trio.text import printable
from shunt_trio.upstream.call import COUNT_TOKENS, by_size
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.request import Buffer, Request
from shunt_trio.wire.response import ApiError


def _by_router(runtime: Runtime, turn: Turn) -> tuple[Plan, Chain | None]:
    return runtime.dispatcher.plan(turn), None


class TurnKind(NamedTuple):
    """The defaults are those of Messages."""

    parse: Callable[[Buffer], Request] | None = None  # if not with the help of earlier turns
    hints: Callable[[Headers], Hints] = Hints.read
    # With a chain, that serves whatever the plan's target is.
    plan: Callable[[Runtime, Turn], tuple[Plan, Chain | None]] = _by_router
    is_for_ledger: Callable[[Record], bool] = lambda record: not record.turn.is_probe
    upstream_path: str | None = None  # if it is not the client's


async def serve_turn(gateway: Gateway, exchange: Exchange, kind: TurnKind) -> None:
    runtime = gateway.runtime
    config, dispatcher, limits = runtime.config, runtime.dispatcher, runtime.config.server.limits
    with gateway.buffers.share(limits.max_buffered_bytes) as reserve:
        # Read.
        hints = kind.hints(exchange.headers)
        body = await exchange.read_body(limits.max_request_bytes, reserve)
        conversation = (hints.session, hints.agent)
        parse = kind.parse or partial(gateway.parse_cache.parse, conversation)
        request = await by_size(len(body), lambda: parse(body))
        model = public_id(request.model)
        visitor, now = gateway.visitor(exchange, config), clock.now()
        wallet = gateway.wallet(exchange, visitor, hints, request, now)
        turn = Turn(model, hints, request, now, wallet, is_probe=exchange.path == COUNT_TOKENS)
        turn.unix_time, turn.headers = time.time(), exchange.headers

        # Plan, and admit. Nothing has been called or written before these checks.
        if not visitor.may_ask_for(model):
            asked = f"`{printable(model)}`" if model else "a request without a model"
            why = f"the token `{visitor.name}` may not ask for {asked}; see [server.auth.models]"
            raise ApiError(403, why)
        plan, chain = kind.plan(runtime, turn)
        is_admitted = (
            visitor.may_use(chain)
            if chain
            else visitor.may_reach(plan.reaches, is_probe=turn.is_probe)
        )
        if not is_admitted:
            gateway.refused_turns += 1
            raise visitor.refusal()

        tiers = dispatcher.tiers(model)
        record = Record(config, turn, visitor.name, dispatcher.algorithm(turn), tiers, chain)
        pause = gateway.keep_warm.turn_began(turn)
        gateway.running[id(record)] = record
        try:
            # Settle, send, relay and commit.
            async with exchange.attended(config.server.sse_keepalive_seconds) as nursery:
                path = exchange.target(kind.upstream_path)
                cached_at = partial(gateway.ledger.last_prompt, turn)
                delivery = LiveDelivery(
                    gateway.upstreams, exchange, visitor, record, nursery, path, cached_at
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
            gateway.learn_who_pays(record, exchange)
            if kind.is_for_ledger(record):
                record.seconds = trio.current_time() - exchange.arrived
                gateway.record(record, pause)
                if record.served and not turn.is_side:
                    gateway.parse_cache.keep(conversation, request)


def _note_own_error(record: Record, error: ApiError) -> None:
    """Lower layers take every turn that is cut short for one whose client left."""
    if record.status == CLIENT_LEFT:
        record.status = error.status
    elif (served := record.served) and served.ending is Ending.CLIENT_DISCONNECT:
        facts = record.turn.facts
        facts[facts.index(served)] = replace(served, ending=Ending.ERROR_EVENT)
