"""The endpoints that tell how the gateway is doing."""

import math
from urllib.parse import parse_qs

import trio

from shunt_trio import __version__
from shunt_trio.insight import metrics
from shunt_trio.insight.status import CoolingKey, status_json
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.wire.errors import ApiError
from shunt_trio.wire.headers import JSON
from shunt_trio.wire.response import Response


async def health(gateway: Gateway, exchange: Exchange) -> None:
    await exchange.respond(Response.json({"status": "ok", "version": __version__}))


async def prometheus(gateway: Gateway, exchange: Exchange) -> None:
    headers = [(b"content-type", metrics.CONTENT_TYPE)]
    await exchange.respond(Response(200, headers, gateway.metrics.render()))


async def status(gateway: Gateway, exchange: Exchange) -> None:
    try:
        since = int(parse_qs(exchange.query).get("since", ["0"])[0])
    except ValueError:
        raise ApiError(400, "since: an integer is required") from None
    cooling = [
        CoolingKey(upstream, account, math.ceil(seconds))
        for (upstream, account), seconds in gateway.upstreams.pools.cooling(
            trio.current_time()
        ).items()
    ]
    await exchange.begin(200, [JSON, (b"cache-control", b"no-store")])
    for piece in status_json(gateway.ledger, gateway.config_status, cooling, since):
        await exchange.write(piece)
        await trio.lowlevel.checkpoint()
