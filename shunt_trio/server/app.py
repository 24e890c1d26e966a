"""The ASGI app: the table of endpoints, and what every request goes through."""

import math
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qs

import trio

from shunt_trio import __version__
from shunt_trio.inbound import other_paths
from shunt_trio.inbound.messages import Messages
from shunt_trio.inbound.openai.protocols import ChatCompletions, Responses
from shunt_trio.inbound.protocol import Protocol
from shunt_trio.inbound.relayed_responses import OtherResponsesPaths, RelayWriter
from shunt_trio.report.log import log
from shunt_trio.server import (
    capture_endpoint,
    codex,
    control,
    faults,
    model_list,
    report_endpoints,
    status,
)
from shunt_trio.server.admission import keep_out_web_pages
from shunt_trio.server.exchange import ClientLeft, Exchange, Receive, Scope, Send
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.reload import Reloader
from shunt_trio.server.turn import serve_turn
from shunt_trio.text import printable
from shunt_trio.upstream.call import COUNT_TOKENS, MESSAGES
from shunt_trio.wire.headers import JSON
from shunt_trio.wire.response import ApiError, Response


class Endpoint(NamedTuple):
    """One row of the table of endpoints: its method, its handler and who may call it."""

    method: str
    serve: Callable[[Gateway, Exchange], Awaitable[None]]
    needs_trust: bool = False  # a turn decides that for itself, by what it reaches
    takes_slot: bool = True


def _turns(protocol: Protocol, method: str = "POST") -> Endpoint:
    """Return an endpoint that serves requests of `protocol` as turns."""
    return Endpoint(method, partial(serve_turn, protocol=protocol))


async def _banner(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the version and the list of endpoints."""
    paths = " ".join([*ENDPOINTS, RESPONSES_PATHS[0], CHAT_PATH])
    text = f"shunt-trio {__version__}: {paths}\n"
    await exchange.respond(Response(200, [(b"content-type", b"text/plain")], text.encode()))


ENDPOINTS = {
    MESSAGES: _turns(Messages()),
    COUNT_TOKENS: _turns(Messages()),
    "/v1/models": Endpoint("GET", model_list.list_models, needs_trust=True),
    "/routes": Endpoint("GET", model_list.list_routes),
    "/status": Endpoint("GET", status.status, needs_trust=True),
    "/usage": Endpoint("GET", report_endpoints.usage, needs_trust=True),
    "/why": Endpoint("GET", report_endpoints.why, needs_trust=True),
    "/statusline": Endpoint("POST", status.statusline, needs_trust=True),
    "/hooks": Endpoint("POST", control.hooks, needs_trust=True),
    "/capture": Endpoint("POST", capture_endpoint.capture),
    "/pin": Endpoint("POST", control.pin, needs_trust=True),
    "/stop": Endpoint("POST", control.stop, takes_slot=False),
    "/ui": Endpoint("GET", status.page),
    "/ui/": Endpoint("GET", status.to_page),
    "/metrics": Endpoint("GET", status.prometheus, needs_trust=True),
    "/health": Endpoint("GET", status.health, takes_slot=False),
    "/": Endpoint("GET", _banner, takes_slot=False),
}

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATHS = ("/v1/responses", "/responses", "/backend-api/codex/responses")
_UNDER_RESPONSES = tuple(f"{path}/" for path in RESPONSES_PATHS)

_NO_MODELS = Endpoint("GET", codex.no_models)
_ANALYTICS = Endpoint("POST", codex.drop_analytics)
CODEX_ENDPOINTS = {
    "/models": _NO_MODELS,
    "/backend-api/codex/models": _NO_MODELS,
    "/codex/analytics-events/events": _ANALYTICS,
    "/backend-api/codex/analytics-events/events": _ANALYTICS,
}
_OPENAI_PATHS = {CHAT_PATH, *RESPONSES_PATHS, *CODEX_ENDPOINTS}

QUIET_SECONDS = 3600  # between the log's lines about a page that polls without a token


class App:
    """The ASGI app, which passes each request to its endpoint and turns errors into responses."""

    def __init__(self, gateway: Gateway, reloader: Reloader | None = None) -> None:
        self._gateway = gateway
        self._reloader = reloader
        self._endpoints = ENDPOINTS | _openai_endpoints()
        self._running: set[trio.CancelScope] = set()
        self._quiet_until = -math.inf

    def abort(self) -> None:
        """End every running request with an error that tells its client to try again."""
        for scope in self._running:
            scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI scope: an HTTP request, a WebSocket to decline, or the lifespan."""
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                event = await receive()
                await send({"type": f"{event['type']}.complete"})
        elif scope["type"] == "websocket":
            await _decline_websocket(send)
        else:
            exchange = Exchange(scope, receive, send)
            try:
                error = await self._attempt(exchange)
                if error:
                    await exchange.respond(Response.error(error))
                await exchange.finish()
            except ClientLeft:
                return

    async def _attempt(self, exchange: Exchange) -> ApiError | None:
        """Run a request's endpoint, and return the error to answer with if it failed."""
        self._running.add(exchange.running)
        try:
            with exchange.running:
                await self._dispatch(exchange)
                return None
            return faults.SHUTTING_DOWN
        except ClientLeft:
            raise
        except Exception as error:
            if self._is_repeated_poll(error, exchange):
                return faults.for_client(error)
            return _explain(error, exchange)
        finally:
            self._running.remove(exchange.running)

    def _is_repeated_poll(self, error: Exception, exchange: Exchange) -> bool:
        """Return whether this refuses a caller of `/status`, as the log has said only lately.

        An open page that lacks its token polls for ever, and would push all else out of the log.
        """
        is_unwelcome = isinstance(error, ApiError) and error.status in (401, 403)
        if exchange.path != "/status" or not is_unwelcome:
            return False
        if trio.current_time() < self._quiet_until:
            return True
        self._quiet_until = trio.current_time() + QUIET_SECONDS
        return False

    async def _dispatch(self, exchange: Exchange) -> None:
        """Check that a request is allowed and that there is room for it, and call its endpoint."""
        gateway = self._gateway
        if self._reloader:
            await self._reloader.catch_up()
        method = "GET" if exchange.method == "HEAD" else exchange.method
        is_for_our_page = exchange.path == "/pin"
        if exchange.path in _OPENAI_PATHS or exchange.path.startswith(_UNDER_RESPONSES):
            exchange.writer = RelayWriter()
        keep_out_web_pages(exchange.headers, gateway.listening, is_for_our_page=is_for_our_page)
        endpoint = _find(exchange, method, self._endpoints)
        if endpoint.method != method:
            raise ApiError(405, f"this endpoint takes {endpoint.method}")
        with gateway.slots.share(gateway.started_with.max_concurrent_requests) as take:
            if endpoint.takes_slot:
                take(1)
            if endpoint.needs_trust:
                visitor = gateway.visitor(exchange)
                if not visitor.is_trusted:
                    raise visitor.refusal()
            await endpoint.serve(gateway, exchange)


async def _decline_websocket(send: Send) -> None:
    """Refuse a WebSocket with a 426, which makes Codex CLI fall back to POST."""
    body = ApiError(426, "there is no WebSocket here; use POST").openai_body()
    await send({"type": "websocket.http.response.start", "status": 426, "headers": [JSON]})
    await send({"type": "websocket.http.response.body", "body": body})


def _openai_endpoints() -> dict[str, Endpoint]:
    """Return the endpoints for OpenAI's clients. They remember turns, so each app has its own."""
    responses = dict.fromkeys(RESPONSES_PATHS, _turns(Responses()))
    return {CHAT_PATH: _turns(ChatCompletions()), **responses, **CODEX_ENDPOINTS}


def _find(exchange: Exchange, method: str, endpoints: dict[str, Endpoint]) -> Endpoint:
    """Return the endpoint for a request's path. Raises a 404 if there is none."""
    path = exchange.path
    if path == "/v1/models" and "client_version" in parse_qs(exchange.query):
        return _NO_MODELS
    if path in endpoints:
        return endpoints[path]
    if path.startswith(_UNDER_RESPONSES):
        other_paths.check(path)
        return _turns(OtherResponsesPaths(), method)
    if path.startswith(other_paths.PREFIX):
        other_paths.check(path)
        return _turns(other_paths.OtherPaths(), method)
    raise ApiError(404, "there is no such endpoint; GET / lists them")


def _explain(error: Exception, exchange: Exchange) -> ApiError:
    """Log why a request failed, and return the error to send to its client."""
    told = faults.for_client(error)
    if told is faults.FAULT:
        faults.log_fault(error)
    elif exchange.path in ENDPOINTS or exchange.path in _OPENAI_PATHS:
        # Later lines are for the caller alone: they may list the titles of sessions.
        # The first may quote the caller, who must not be able to write a field.
        why = printable(told.message.partition("\n")[0], 300)
        why = re.sub(r"(?<! )=", "%3D", why)
        log.warning("%s refused: status=%d %s", exchange.path, told.status, why)
    return told
