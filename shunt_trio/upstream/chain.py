"""Trying a target's backends in order, until one gives an answer that is worth relaying."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio

from shunt_trio import clock
from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.config.upstreams import Account
from shunt_trio.net.client import HttpClient, Incoming, OpenTransport, TooSlow
from shunt_trio.upstream.accounts import (
    MAX_REST_SECONDS,
    AccountPools,
    Rotation,
    rest_seconds,
    rotation_for,
)
from shunt_trio.upstream.call import (
    Answered,
    Attempted,
    Call,
    Caller,
    Failover,
    Outbound,
    Retried,
    Rotated,
    Walked,
    able,
    by_size,
    prepare,
)
from shunt_trio.upstream.credentials import signed
from shunt_trio.upstream.reply import Reply, receive
from shunt_trio.upstream.translate.errors import error_message
from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.headers import Headers, back_in, legal
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.response import ApiError, Response

# The statuses that move on to the next backend. If all fail, the client gets the lowest rank.
_RANKS = {429: 0, 402: 0, 401: 1, 403: 1, 404: 2, **dict.fromkeys(range(500, 1000), 3)}

_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_MAX_RESTING_BACKENDS = 1024

_Who = tuple[str, str, bytes]  # limits are for one upstream, model and credential


class Responded(Fact):
    """How one attempt ended, with an error that hid in a 200 counted as its status."""

    backend: Backend
    account: Account | None
    caller: Caller
    status: int
    headers: Headers
    began: float
    was_reached: bool = True
    sent: Outbound | None = None  # for a 2xx: keep-warm sends it again


class Upstreams:
    """All that sending keeps across a reload: connections and accounts' rests."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self.http = HttpClient(open_transport)
        self.pools = AccountPools()
        self._back_at: dict[_Who, float] = {}  # until then, it is tried last

    @asynccontextmanager
    async def send(self, call: Call, chain: Chain) -> AsyncIterator[tuple[Backend, Reply]]:
        """Gives the backend that answered, and its reply. Leaving the block closes the call."""
        backend, reply = await (
            self._count(call, chain[0]) if call.is_probe else self._walk(call, chain)
        )
        named = [
            (b"x-gateway-upstream", backend.upstream.name),
            (b"x-gateway-model", call.request.model),
            (b"x-gateway-upstream-model", backend.model),
        ]
        reply.response = reply.response.with_headers(legal(named))
        try:
            yield backend, reply
        finally:
            if 200 <= reply.raw_status < 300:
                ending = (
                    (reply.events.monitor.ending or Ending.CLIENT_DISCONNECT)
                    if reply.events
                    else None
                )
                call.facts.append(Answered(backend, call.model, call.caller, reply.usage, ending))
            if reply.events:
                await reply.events.aclose()

    async def _walk(self, call: Call, chain: Chain) -> tuple[Backend, Reply]:
        now = clock.now()
        order = sorted(able(call, chain), key=lambda b: self._back_at.get(_who(call, b), 0) > now)
        refusals = []
        for backend in order:
            is_last = backend is order[-1]
            call.facts.append(Walked(backend.upstream.name, Failover.ATTEMPTED))
            can_move_on = call.has_other_tier or not is_last
            reply = await self._try_backend(call, chain, backend, can_move_on=can_move_on)
            if media := reply.refused_media(call, chain, backend):
                plainer = backend.without(media)
                reply = await self._try_backend(call, chain, plainer, can_move_on=can_move_on)
            if reply.raw_status not in _RANKS:
                return backend, reply
            refusals.append((backend, reply))
            if len(chain) > 1 and (seconds := back_in(reply.response.headers)):
                self._rest(_who(call, backend), seconds)
            step = Failover.EXHAUSTED if is_last else Failover.ADVANCED
            call.facts.append(Walked(backend.upstream.name, step))
        answered = [pair for pair in refusals if not pair[1].is_unreached]
        if not answered:
            causes = "; ".join(error_message(reply.response.body) for _, reply in refusals)
            return order[-1], Reply.error(ApiError(502, causes))
        return min(answered, key=lambda pair: _RANKS[pair[1].raw_status])

    def _rest(self, who: _Who, seconds: float) -> None:
        self._back_at.pop(who, None)
        self._back_at[who] = clock.now() + min(seconds, MAX_REST_SECONDS)
        if len(self._back_at) > _MAX_RESTING_BACKENDS:
            del self._back_at[next(iter(self._back_at))]

    async def _count(self, call: Call, backend: Backend) -> tuple[Backend, Reply]:
        if backend.upstream.kind == "anthropic":
            reply = await self._try_backend(call, (backend,), backend, can_move_on=False)
            if reply.raw_status not in (404, 501):
                return backend, reply
        count = await by_size(call.request.size, lambda: estimate_tokens(call.request))
        return backend, Reply(Response.json({"input_tokens": count}), 200)

    async def _try_backend(
        self, call: Call, chain: Chain, backend: Backend, *, can_move_on: bool
    ) -> Reply:
        upstream = backend.upstream
        outbound = await by_size(call.request.size, lambda: prepare(call, chain, backend))
        try:
            if upstream.is_pool:
                return await self._try_pool(call, backend, outbound, can_move_on=can_move_on)
            account = next(iter(upstream.accounts), None)
            return await self._attempt(call, backend, outbound, account, can_move_on=can_move_on)
        except TooSlow as why:
            return Reply.error(ApiError(504, f"{backend} {why}"))

    async def _try_pool(
        self, call: Call, backend: Backend, outbound: Outbound, *, can_move_on: bool
    ) -> Reply:
        """Only a turn rests a key: other endpoints have limits of their own."""
        upstream = backend.upstream
        refusals: list[tuple[float, Reply]] = []
        accounts = self.pools.order(upstream, call.session)
        for account in accounts:
            began, has_more = clock.now(), can_move_on or account is not accounts[-1]
            reply = await self._attempt(call, backend, outbound, account, can_move_on=has_more)
            reason = Rotation.TRANSPORT if reply.is_unreached else rotation_for(reply.raw_status)
            if reason is None:
                if call.is_turn:
                    self.pools.answered(upstream, account, began)
                reply.response = reply.response.with_headers(
                    legal([(b"x-shunt-account", account.name)])
                )
                return reply
            seconds = rest_seconds(reason, reply.response.headers)
            refusals.append((seconds, reply))
            if call.is_turn:
                self.pools.rest(upstream, account, seconds)
            call.facts.append(Rotated(upstream.name, reason))
        call.facts.append(Rotated(upstream.name, Rotation.EXHAUSTED))
        if not refusals:
            return Reply.error(ApiError(401, f"{backend}: every key is disabled"))
        # The pool is back when its first key is.
        return min(reversed(refusals), key=lambda refusal: refusal[0])[1]

    async def _attempt(
        self,
        call: Call,
        backend: Backend,
        outbound: Outbound,
        account: Account | None,
        *,
        can_move_on: bool,
    ) -> Reply:
        began = clock.now()
        try:
            reply = await self._exchange(call, backend, outbound, account, can_move_on=can_move_on)
        except TooSlow:
            call.facts.append(Responded(backend, account, call.caller, 504, [], began))
            raise
        ending = (reply.response.headers, began, not reply.is_unreached)
        status = reply.raw_status if reply.raw_status >= 400 else reply.response.status
        sent = outbound if reply.is_success else None
        call.facts.append(Responded(backend, account, call.caller, status, *ending, sent))
        return reply

    async def _exchange(
        self,
        call: Call,
        backend: Backend,
        outbound: Outbound,
        account: Account | None,
        *,
        can_move_on: bool,
    ) -> Reply:
        started = trio.current_time()

        def note(status: int, cause: str | None = None) -> None:
            seconds = trio.current_time() - started
            call.facts.append(Attempted(backend, call.model, call.caller, status, seconds, cause))

        if account and not account.key:
            note(401, account.missing)
            return Reply.error(ApiError(401, f"{backend}: {account.missing}"))
        try:
            incoming = await self._connect(call, backend, outbound, account)
        except TooSlow as why:
            note(504, str(why))
            raise
        except httpx.InvalidURL:  # the rest of the URL was checked with the config
            raise ApiError(400, "the query is too long to pass on") from None
        except httpx.TransportError as error:  # past connecting, its text may quote the answer
            if isinstance(error, _NO_CONNECTION):
                cause = f"no connection: {error}"
            else:
                cause = f"the connection broke before an answer ({type(error).__name__})"
            note(502, cause)
            return Reply(
                Response.error(ApiError(502, f"{backend}: {cause}")), 502, is_unreached=True
            )
        note(incoming.status)
        return await receive(incoming, call, backend, outbound.translator, can_move_on=can_move_on)

    async def _connect(
        self, call: Call, backend: Backend, outbound: Outbound, account: Account | None
    ) -> Incoming:
        """Only a failure to connect is retried: any status may already have been billed."""
        upstream, retry = backend.upstream, backend.upstream.retry
        headers = signed(outbound.headers, upstream, account)
        address = upstream.base_url + outbound.path
        retries = 0 if call.is_probe or upstream.is_pool else retry.max_retries
        backoff_ms = float(retry.initial_backoff_ms)
        while True:
            try:
                return await self.http.call(
                    upstream.network, address, headers, outbound.body, call.patience, call.method
                )
            except _NO_CONNECTION:
                if not retries:
                    raise
            call.facts.append(Retried(upstream.name))
            await trio.sleep(random.uniform(0, min(backoff_ms, retry.max_backoff_ms)) / 1000)
            retries, backoff_ms = retries - 1, backoff_ms * retry.multiplier


def _who(call: Call, backend: Backend) -> _Who:
    return backend.upstream.name, backend.model, call.credential if backend.is_passthrough else b""
