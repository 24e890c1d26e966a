"""Walking a target's chain until one element gives an answer that is worth relaying."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio

from shunt_trio.config.resolved import Chain, Hop
from shunt_trio.config.upstreams import Account
from shunt_trio.upstream.adapters.estimate import estimate_tokens
from shunt_trio.upstream.call import Call, Outbound, prepare
from shunt_trio.upstream.credentials import signed
from shunt_trio.upstream.facts import Answered, Attempted, Failover, Retried, Rotated, Walked
from shunt_trio.upstream.keys import KeyPools, Rotation, cooldown, rotation_for
from shunt_trio.upstream.link import Incoming, Links, OpenTransport
from shunt_trio.upstream.offload import by_size
from shunt_trio.upstream.reply import Reply, receive
from shunt_trio.wire.errors import ApiError
from shunt_trio.wire.headers import find, legal
from shunt_trio.wire.response import Response
from shunt_trio.wire.tap import Ending

# The statuses that move on to the next element. If all fail, the client gets the lowest rank.
_RANKS = {429: 0, 401: 1, 403: 1, 404: 2, **dict.fromkeys(range(500, 1000), 3)}

_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class Upstreams:
    """All that sending keeps across a reload: connections and key cooldowns."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self.links = Links(open_transport)
        self.pools = KeyPools()

    @asynccontextmanager
    async def send(self, call: Call, chain: Chain) -> AsyncIterator[Reply]:
        """Leaving the block closes the upstream call."""
        hop, reply = await (
            self._count(call, chain[0]) if call.is_probe else self._walk(call, chain)
        )
        named = [
            (b"x-gateway-upstream", hop.upstream.name),
            (b"x-gateway-model", call.request.model),
            (b"x-gateway-upstream-model", hop.backend),
        ]
        reply.response = reply.response.with_headers(legal(named))
        try:
            yield reply
        finally:
            if 200 <= reply.raw_status < 300:
                ending = (
                    (reply.events.tap.ending or Ending.CLIENT_DISCONNECT) if reply.events else None
                )
                call.facts.append(Answered(hop, call.model, call.caller, reply.usage, ending))
            if reply.events:
                await reply.events.aclose()

    async def _walk(self, call: Call, chain: Chain) -> tuple[Hop, Reply]:
        candidates = []
        for hop in chain:
            call.facts.append(Walked(hop.upstream.name, Failover.ATTEMPTED))
            reply = await self._try_element(call, chain, hop)
            if reply and reply.raw_status not in _RANKS:
                return hop, reply
            if reply:
                candidates.append((hop, reply))
            step = Failover.EXHAUSTED if hop is chain[-1] else Failover.ADVANCED
            call.facts.append(Walked(hop.upstream.name, step))
        nothing = (chain[-1], _all_failed(len(chain)))
        return min(candidates, key=lambda pair: _RANKS[pair[1].raw_status], default=nothing)

    async def _count(self, call: Call, hop: Hop) -> tuple[Hop, Reply]:
        if hop.upstream.kind == "anthropic":
            reply = await self._try_element(call, (hop,), hop) or _all_failed(1)
            if reply.raw_status not in (404, 501):
                return hop, reply
        count = await by_size(call.request.size, lambda: estimate_tokens(call.request))
        return hop, Reply(Response.json({"input_tokens": count}), 200)

    async def _try_element(self, call: Call, chain: Chain, hop: Hop) -> Reply | None:
        """None for a failure of the transport."""
        upstream = hop.upstream
        outbound = await by_size(call.request.size, lambda: prepare(call, chain, hop))
        try:
            if upstream.is_pool:
                return await self._try_pool(call, hop, outbound)
            retries = 0 if call.is_probe else upstream.retry.max_retries
            account = next(iter(upstream.accounts), None)
            return await self._attempt(call, hop, outbound, account, retries)
        except trio.TooSlowError:
            why = f"{upstream.name} sent no response headers in {call.header_seconds:g} s"
            return Reply.error(ApiError(504, why))

    async def _try_pool(self, call: Call, hop: Hop, outbound: Outbound) -> Reply | None:
        upstream = hop.upstream
        reply: Reply | None = Reply.error(
            ApiError(401, f"every key of {upstream.name} is disabled")
        )
        for account in self.pools.order(upstream, call.session, trio.current_time()):
            reply = await self._attempt(call, hop, outbound, account, retries=0)
            reason = rotation_for(reply.raw_status) if reply else Rotation.TRANSPORT
            if reason is None:
                assert reply
                self.pools.rest(upstream, account, until=0)
                reply.response = reply.response.with_headers(
                    legal([(b"x-shunt-account", account.name)])
                )
                return reply
            seconds = cooldown(
                reason, find(reply.response.headers, b"retry-after") if reply else b""
            )
            self.pools.rest(upstream, account, until=trio.current_time() + seconds)
            call.facts.append(Rotated(upstream.name, reason))
        call.facts.append(Rotated(upstream.name, Rotation.EXHAUSTED))
        return reply

    async def _attempt(
        self, call: Call, hop: Hop, outbound: Outbound, account: Account | None, retries: int
    ) -> Reply | None:
        """Only a failure to connect is retried: any status may already have been billed."""
        started = trio.current_time()

        def note(status: int, cause: str | None = None) -> None:
            seconds = trio.current_time() - started
            call.facts.append(Attempted(hop, call.model, call.caller, status, seconds, cause))

        if account and not account.key:
            note(401, account.missing)
            return Reply.error(ApiError(401, account.missing))
        try:
            incoming = await self._connect(call, hop, outbound, account, retries)
        except trio.TooSlowError:
            note(504, "no response headers in time")
            raise
        except httpx.InvalidURL:  # the rest of the URL was checked with the config
            raise ApiError(400, "the query is too long to pass on") from None
        except httpx.TransportError as error:  # past connecting, its text may quote the answer
            note(502, str(error) if isinstance(error, _NO_CONNECTION) else type(error).__name__)
            return None
        note(incoming.status)
        return await receive(incoming, call, hop, outbound.translator)

    async def _connect(
        self, call: Call, hop: Hop, outbound: Outbound, account: Account | None, retries: int
    ) -> Incoming:
        upstream, retry = hop.upstream, hop.upstream.retry
        headers = signed(outbound.headers, upstream, account)
        backoff_ms = float(retry.initial_backoff_ms)
        while True:
            try:
                with trio.move_on_after(call.header_seconds):
                    return await self.links.call(upstream, outbound.path, headers, outbound.body)
                raise trio.TooSlowError
            except _NO_CONNECTION:
                if not retries:
                    raise
            call.facts.append(Retried(upstream.name))
            await trio.sleep(random.uniform(0, min(backoff_ms, retry.max_backoff_ms)) / 1000)
            retries, backoff_ms = retries - 1, backoff_ms * retry.multiplier


def _all_failed(attempted: int) -> Reply:
    return Reply.error(ApiError(502, f"all upstreams failed ({attempted} attempted)"))
