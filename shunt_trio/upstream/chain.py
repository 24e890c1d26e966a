"""Trying a target's backends in order, until one gives an answer that is worth relaying."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio

from shunt_trio import clock
from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.config.upstreams import Account
from shunt_trio.net.client import HttpClient, Incoming, OpenTransport
from shunt_trio.upstream.accounts import AccountPools, Rotation, rest_seconds, rotation_for
from shunt_trio.upstream.call import (
    Answered,
    Attempted,
    Call,
    Failover,
    Outbound,
    Retried,
    Rotated,
    Walked,
    by_size,
    prepare,
)
from shunt_trio.upstream.credentials import signed
from shunt_trio.upstream.reply import Reply, receive
from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.wire.headers import find, legal
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.response import ApiError, Response

# The statuses that move on to the next backend. If all fail, the client gets the lowest rank.
_RANKS = {429: 0, 401: 1, 403: 1, 404: 2, **dict.fromkeys(range(500, 1000), 3)}

_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class Upstreams:
    """All that sending keeps across a reload: connections and accounts' rests."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self.http = HttpClient(open_transport)
        self.pools = AccountPools()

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
        candidates = []
        for backend in chain:
            call.facts.append(Walked(backend.upstream.name, Failover.ATTEMPTED))
            reply = await self._try_backend(call, chain, backend)
            if reply and reply.raw_status not in _RANKS:
                return backend, reply
            if reply:
                candidates.append((backend, reply))
            step = Failover.EXHAUSTED if backend is chain[-1] else Failover.ADVANCED
            call.facts.append(Walked(backend.upstream.name, step))
        nothing = (chain[-1], _all_failed(len(chain)))
        return min(candidates, key=lambda pair: _RANKS[pair[1].raw_status], default=nothing)

    async def _count(self, call: Call, backend: Backend) -> tuple[Backend, Reply]:
        if backend.upstream.kind == "anthropic":
            reply = await self._try_backend(call, (backend,), backend) or _all_failed(1)
            if reply.raw_status not in (404, 501):
                return backend, reply
        count = await by_size(call.request.size, lambda: estimate_tokens(call.request))
        return backend, Reply(Response.json({"input_tokens": count}), 200)

    async def _try_backend(self, call: Call, chain: Chain, backend: Backend) -> Reply | None:
        """None for a failure of the transport."""
        upstream = backend.upstream
        outbound = await by_size(call.request.size, lambda: prepare(call, chain, backend))
        try:
            if upstream.is_pool:
                return await self._try_pool(call, backend, outbound)
            retries = 0 if call.is_probe else upstream.retry.max_retries
            account = next(iter(upstream.accounts), None)
            return await self._attempt(call, backend, outbound, account, retries)
        except trio.TooSlowError:
            why = f"{upstream.name} sent no response headers in {call.header_seconds:g} s"
            return Reply.error(ApiError(504, why))

    async def _try_pool(self, call: Call, backend: Backend, outbound: Outbound) -> Reply | None:
        """What `count_tokens` meets says nothing of inference, which has limits of its own."""
        upstream = backend.upstream
        reply: Reply | None = Reply.error(
            ApiError(401, f"every key of {upstream.name} is disabled")
        )
        for account in self.pools.order(upstream, call.session):
            began = clock.now()
            reply = await self._attempt(call, backend, outbound, account, retries=0)
            reason = rotation_for(reply.raw_status) if reply else Rotation.TRANSPORT
            if reason is None:
                assert reply
                if not call.is_probe:
                    self.pools.answered(upstream, account, began)
                reply.response = reply.response.with_headers(
                    legal([(b"x-shunt-account", account.name)])
                )
                return reply
            if not call.is_probe:
                retry_after = find(reply.response.headers, b"retry-after") if reply else b""
                self.pools.rest(upstream, account, rest_seconds(reason, retry_after))
            call.facts.append(Rotated(upstream.name, reason))
        call.facts.append(Rotated(upstream.name, Rotation.EXHAUSTED))
        return reply

    async def _attempt(
        self,
        call: Call,
        backend: Backend,
        outbound: Outbound,
        account: Account | None,
        retries: int,
    ) -> Reply | None:
        """Only a failure to connect is retried: any status may already have been billed."""
        started = trio.current_time()

        def note(status: int, cause: str | None = None) -> None:
            seconds = trio.current_time() - started
            call.facts.append(Attempted(backend, call.model, call.caller, status, seconds, cause))

        if account and not account.key:
            note(401, account.missing)
            return Reply.error(ApiError(401, account.missing))
        try:
            incoming = await self._connect(call, backend, outbound, account, retries)
        except trio.TooSlowError:
            note(504, "no response headers in time")
            raise
        except httpx.InvalidURL:  # the rest of the URL was checked with the config
            raise ApiError(400, "the query is too long to pass on") from None
        except httpx.TransportError as error:  # past connecting, its text may quote the answer
            note(502, str(error) if isinstance(error, _NO_CONNECTION) else type(error).__name__)
            return None
        note(incoming.status)
        return await receive(incoming, call, backend, outbound.translator)

    async def _connect(
        self,
        call: Call,
        backend: Backend,
        outbound: Outbound,
        account: Account | None,
        retries: int,
    ) -> Incoming:
        upstream, retry = backend.upstream, backend.upstream.retry
        headers = signed(outbound.headers, upstream, account)
        address = upstream.base_url + outbound.path
        backoff_ms = float(retry.initial_backoff_ms)
        while True:
            try:
                with trio.move_on_after(call.header_seconds):
                    return await self.http.call(upstream.network, address, headers, outbound.body)
                raise trio.TooSlowError
            except _NO_CONNECTION:
                if not retries:
                    raise
            call.facts.append(Retried(upstream.name))
            await trio.sleep(random.uniform(0, min(backoff_ms, retry.max_backoff_ms)) / 1000)
            retries, backoff_ms = retries - 1, backoff_ms * retry.multiplier


def _all_failed(attempted: int) -> Reply:
    return Reply.error(ApiError(502, f"all upstreams failed ({attempted} attempted)"))
