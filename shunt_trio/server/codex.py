"""The endpoints that Codex CLI asks for beside its turns."""

from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.wire.response import Response


async def no_models(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with an empty list of models. Codex CLI then goes by the one it was built with."""
    await exchange.respond(Response.json({"models": []}))


async def drop_analytics(gateway: Gateway, exchange: Exchange) -> None:
    """Accept Codex CLI's analytics, and send them nowhere."""
    await exchange.respond(Response.json({}))
