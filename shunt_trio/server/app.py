"""The ASGI app: the table of endpoints, and what every request goes through."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from shunt_trio import __version__
from shunt_trio.report.log import log
from shunt_trio.server import control, faults, model_list, other_paths, status
from shunt_trio.server.admission import keep_out_web_pages
from shunt_trio.server.exchange import ClientLeft, Exchange, Receive, Scope, Send
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.turn import serve_turn
from shunt_trio.text import printable
from shunt_trio.upstream.call import COUNT_TOKENS, MESSAGES
from shunt_trio.wire.response import ApiError, Response


class Endpoint(NamedTuple):
    method: str
    serve: Callable[[Gateway, Exchange], Awaitable[None]]
    needs_trust: bool = False  # a turn decides that for itself, by what it reaches
    takes_slot: bool = True


async def _banner(gateway: Gateway, exchange: Exchange) -> None:
    text = f"shunt-trio {__version__}: {' '.join(ENDPOINTS)}\n"
    await exchange.respond(Response(200, [(b"content-type", b"text/plain")], text.encode()))


ENDPOINTS = {
    MESSAGES: Endpoint("POST", serve_turn),
    COUNT_TOKENS: Endpoint("POST", serve_turn),
    "/v1/models": Endpoint("GET", model_list.list_models, needs_trust=True),
    "/routes": Endpoint("GET", model_list.list_routes),
    "/status": Endpoint("GET", status.status, needs_trust=True),
    "/statusline": Endpoint("POST", status.statusline, needs_trust=True),
    "/hooks": Endpoint("POST", control.hooks, needs_trust=True),
    "/pin": Endpoint("POST", control.pin, needs_trust=True),
    "/ui": Endpoint("GET", status.page),
    "/ui/": Endpoint("GET", status.to_page),
    "/metrics": Endpoint("GET", status.prometheus, needs_trust=True),
    "/health": Endpoint("GET", status.health, takes_slot=False),
    "/": Endpoint("GET", _banner, takes_slot=False),
}


class App:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._running: set[trio.CancelScope] = set()

    def abort(self) -> None:
        """End every running request with an error that tells its client to try again."""
        for scope in self._running:
            scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        with suppress(ClientLeft):
            if error := await self._attempt(exchange):
                await exchange.respond(Response.error(error))
            await exchange.finish()

    async def _attempt(self, exchange: Exchange) -> ApiError | None:
        self._running.add(exchange.running)
        try:
            with exchange.running:
                await self._dispatch(exchange)
                return None
            return faults.SHUTTING_DOWN
        except ClientLeft:
            raise
        except Exception as error:
            return _explain(error, exchange)
        finally:
            self._running.remove(exchange.running)

    async def _dispatch(self, exchange: Exchange) -> None:
        gateway = self._gateway
        is_for_our_page = exchange.path == "/pin"
        keep_out_web_pages(exchange.headers, gateway.listening, is_for_our_page=is_for_our_page)
        endpoint = ENDPOINTS.get(exchange.path)
        if endpoint is None and exchange.path.startswith(other_paths.PREFIX):
            other_paths.check(exchange.path)
            endpoint = Endpoint("GET" if exchange.method == "HEAD" else exchange.method, serve_turn)
        if endpoint is None:
            raise ApiError(404, "there is no such endpoint; GET / lists them")
        if endpoint.method != ("GET" if exchange.method == "HEAD" else exchange.method):
            raise ApiError(405, f"this endpoint takes {endpoint.method}")
        with gateway.slots.share(gateway.started_with.max_concurrent_requests) as take:
            if endpoint.takes_slot:
                take(1)
            if endpoint.needs_trust and not (visitor := gateway.visitor(exchange)).is_trusted:
                raise visitor.refusal()
            await endpoint.serve(gateway, exchange)


def _explain(error: Exception, exchange: Exchange) -> ApiError:
    told = faults.for_client(error)
    if told is faults.FAULT:
        faults.log_fault(error)
    elif exchange.path in ENDPOINTS:
        why = printable(told.message, 300)
        log.warning("%s refused: status=%d %s", exchange.path, told.status, why)
    return told
