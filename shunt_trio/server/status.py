"""The endpoints that tell how the gateway is doing."""

import codecs
import math
from urllib.parse import parse_qs

import trio
from msgspec import Struct

from shunt_trio import __version__
from shunt_trio.report import metrics
from shunt_trio.report.page import live_page
from shunt_trio.report.status import RestingAccount, status_json, status_line
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.wire.headers import JSON
from shunt_trio.wire.hints import digest
from shunt_trio.wire.rawjson import mend_surrogates, view
from shunt_trio.wire.response import ApiError, Response

MAX_STATUSLINE_BYTES = 64 << 10

_GUARDS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_TEXT = [(b"content-type", b"text/plain; charset=utf-8"), *_GUARDS]
_PAGE = [
    (b"content-type", b"text/html; charset=utf-8"),
    # The rest of the policy is in the document, where it holds for a saved report too.
    (b"content-security-policy", b"frame-ancestors 'none'"),
    *_GUARDS,
]


class _StatusLineInput(Struct):
    session_id: str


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
    resting = [
        RestingAccount(upstream, account, math.ceil(seconds))
        for (upstream, account), seconds in gateway.upstreams.pools.resting().items()
    ]
    await exchange.begin(200, [JSON, *_GUARDS])
    for piece in status_json(gateway.ledger, gateway.config_status, resting, since):
        await exchange.write(piece)
        await trio.lowlevel.checkpoint()


async def page(gateway: Gateway, exchange: Exchange) -> None:
    await exchange.respond(Response(200, _PAGE, live_page().encode()))


async def statusline(gateway: Gateway, exchange: Exchange) -> None:
    """Bad input gets a line of text too, since Claude Code shows whatever comes back."""
    try:
        session = gateway.ledger.sessions.get(await _read_session(exchange))
        code, line = 200, status_line(session, gateway.config_status)
    except ApiError as error:
        code, line = error.status, f"shunt · {error.message}"
    await exchange.respond(Response(code, _TEXT, f"{line}\n".encode()))


async def _read_session(exchange: Exchange) -> bytes:
    body = await exchange.read_body(MAX_STATUSLINE_BYTES, reserve=lambda size: None)
    given = view(mend_surrogates(body.removeprefix(codecs.BOM_UTF8)), _StatusLineInput)
    if given is None:
        raise ApiError(400, "the input must be a JSON object with a session_id")
    return digest(given.session_id.encode().strip())
