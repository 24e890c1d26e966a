"""`[server.codex_endpoint]`: OpenAI's Responses API, for Codex CLI and OpenAI's SDKs.

Its turns are turns like any other. No router sees them, and only their `model` may change.
"""

from msgspec.structs import replace

from shunt_trio.config.resolved import SERVICE_TIERS, Chain
from shunt_trio.routing.base import Decision, Plan, Turn
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway, Runtime
from shunt_trio.server.turn import TurnKind
from shunt_trio.upstream.call import RESPONSES
from shunt_trio.wire.headers import Headers, find
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response

# Requests that name no session count as one. They then keep to one key of a pool, which is the
# only one that knows their `previous_response_id` or can read their reasoning.
_NAMELESS = b"openai-sdk"


def _hints(headers: Headers) -> Hints:
    session_id = find(headers, b"session-id").strip() or _NAMELESS
    kind = find(headers, b"x-openai-subagent")
    return Hints(
        session_id=session_id,
        session=digest(session_id),
        agent=digest(find(headers, b"thread-id") or kind) if kind else b"",
        agent_type=kind.decode(errors="replace"),
    )


def _plan(runtime: Runtime, turn: Turn) -> tuple[Plan, Chain]:
    config, model = runtime.config, turn.request.model
    table = config.server.codex_endpoint
    assert table  # the endpoints do not exist without it
    route = next((route for route in table.routes if route.model == model), None)
    backend = config.backend((route or table).provider, (route and route.upstream_model) or model)
    tier = SERVICE_TIERS.get(turn.request.get("service_tier", str))  # the client's alone is sent
    return Plan.fixed(Decision(turn.model, None)), (
        config.priced(replace(backend, service_tier=tier)),
    )


KIND = TurnKind(Request.parse, _hints, _plan, upstream_path=RESPONSES)


async def no_models(gateway: Gateway, exchange: Exchange) -> None:
    """Codex CLI then goes by the list that it was built with."""
    await exchange.respond(Response.json({"models": []}))


async def drop_analytics(gateway: Gateway, exchange: Exchange) -> None:
    await exchange.respond(Response.json({}))
