"""Trying a target's backends in order, until one gives an answer that is worth relaying."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.config.upstreams import Account, Logins
from shunt_trio.net.client import HttpClient, Incoming, OpenTransport, TooSlow
from shunt_trio.upstream.accounts import (
    MAX_REST_SECONDS,
    AccountPools,
    Rotation,
    rest_seconds,
    rotation_for,
)
from shunt_trio.upstream.call import (
    Attempted,
    Call,
    Caller,
    Failover,
    FailoverStep,
    Outbound,
    Retried,
    Rotated,
    able,
    by_size,
    prepare,
)
from shunt_trio.upstream.credentials import signed
from shunt_trio.upstream.plan.files import LoginError, LoginFile
from shunt_trio.upstream.plan.tokens import Tokens, was_refused
from shunt_trio.upstream.reply import Reply, receive
from shunt_trio.upstream.translate.errors import error_message
from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.headers import Headers, back_in, legal
from shunt_trio.wire.response import ApiError, Response

# The statuses that move on to the next backend. If all fail, the client gets the lowest rank.
_RANKS = {429: 0, 402: 0, 401: 1, 403: 1, 404: 2, **dict.fromkeys(range(500, 1000), 3)}

_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_MAX_RESTING_BACKENDS = 1024

_LimitKey = tuple[str, str, bytes]  # limits are for one upstream, model and credential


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
    """All that sending keeps across a reload: connections, pools and logins' refreshes."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self.http = HttpClient(open_transport)
        self.pools = AccountPools()
        self.tokens = Tokens(self.http)
        self._back_at: dict[_LimitKey, float] = {}  # until then, it is tried last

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
                ending = reply.events.ending if reply.events else None
                (reply.attempt or call).note_answer(backend, reply.usage, ending)
            if reply.events:
                await reply.events.aclose()

    async def _walk(self, call: Call, chain: Chain) -> tuple[Backend, Reply]:
        now = clock.now()
        order = sorted(
            able(call, chain), key=lambda b: self._back_at.get(_limit_key(call, b), 0) > now
        )
        refusals = []
        for backend in order:
            is_last = backend is order[-1]
            call.facts.append(FailoverStep(backend.upstream.name, Failover.ATTEMPTED))
            can_move_on = call.has_other_tier or not is_last
            reply = await self._try_backend(call, backend, can_move_on=can_move_on)
            if media := reply.refused_media(call, chain, backend):
                plainer = backend.without(media)
                reply = await self._try_backend(call, plainer, can_move_on=can_move_on)
            if reply.raw_status not in _RANKS:
                return backend, reply
            refusals.append((backend, reply))
            if len(chain) > 1 and (seconds := back_in(reply.response.headers)):
                self._rest(_limit_key(call, backend), seconds)
            step = Failover.EXHAUSTED if is_last else Failover.ADVANCED
            call.facts.append(FailoverStep(backend.upstream.name, step))
        answered = [pair for pair in refusals if not pair[1].is_unreached]
        if not answered:
            causes = "; ".join(error_message(reply.response.body) for _, reply in refusals)
            return order[-1], Reply.error(ApiError(502, causes))
        return min(answered, key=lambda pair: _RANKS[pair[1].raw_status])

    def _rest(self, key: _LimitKey, seconds: float) -> None:
        self._back_at.pop(key, None)
        self._back_at[key] = clock.now() + min(seconds, MAX_REST_SECONDS)
        if len(self._back_at) > _MAX_RESTING_BACKENDS:
            del self._back_at[next(iter(self._back_at))]

    async def _count(self, call: Call, backend: Backend) -> tuple[Backend, Reply]:
        if backend.upstream.kind == "anthropic":
            reply = await self._try_backend(call, backend, can_move_on=False)
            if reply.raw_status not in (404, 501):
                return backend, reply
        count = await by_size(call.request.size, lambda: estimate_tokens(call.request))
        return backend, Reply(Response.json({"input_tokens": count}), 200)

    async def _try_backend(self, call: Call, backend: Backend, *, can_move_on: bool) -> Reply:
        upstream = backend.upstream
        try:
            if upstream.is_pool:
                return await self._try_pool(call, backend, can_move_on=can_move_on)
            outbound = await _prepared(call, backend)
            account = next(iter(upstream.accounts), None)
            return await self._attempt(call, backend, outbound, account, can_move_on=can_move_on)
        except TooSlow as why:
            return Reply.error(ApiError(504, f"{backend} {why}"))

    async def _try_pool(self, call: Call, backend: Backend, *, can_move_on: bool) -> Reply:
        """Only a turn rests an account: other endpoints have limits of their own."""
        upstream, outbound = backend.upstream, None
        refusals: list[tuple[float, Reply]] = []
        accounts = self.pools.order(backend, call.session, call.config.server.pool.hard_threshold)
        for account in accounts:
            began, has_more = clock.now(), can_move_on or account is not accounts[-1]
            if upstream.logins:
                reply = await self._try_login(call, backend, account, upstream.logins)
            else:
                outbound = outbound or await _prepared(call, backend)
                reply = await self._attempt(call, backend, outbound, account, can_move_on=has_more)
            status = reply.raw_status
            reason = Rotation.TRANSPORT if reply.is_unreached else rotation_for(status, upstream)
            if reason is None:
                if call.is_turn:
                    self.pools.answered(upstream, account, began)
                if call.is_turn and reply.is_success:
                    self.pools.seat(upstream, account, call.session, began)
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
            return Reply.error(ApiError(401, f"{backend}: every account is disabled"))
        # The pool is back when its first account is.
        return min(reversed(refusals), key=lambda refusal: refusal[0])[1]

    async def _try_login(
        self, call: Call, backend: Backend, account: Account, logins: Logins
    ) -> Reply:
        """A token that is refused is refreshed, once."""
        file, token = LoginFile(logins.folder, account.name), None
        outbound = await _prepared(call, replace(backend, login=account.name))
        began = clock.now()
        try:
            for _ in range(2):
                token = await self.tokens.get(file, logins.network, refused=token)
                # A plan may send any of its errors inside a 200, so the opening is always read.
                signed_in = replace(account, key=token)
                reply = await self._attempt(call, backend, outbound, signed_in, can_move_on=True)
                if reply.raw_status != 401:
                    return reply
            raise was_refused(file)
        except LoginError as error:
            status, cause = error.status, error.message
        call.facts.append(Attempted(backend, call.model, call.caller, status, 0, cause))
        call.facts.append(Responded(backend, account, call.caller, status, [], began))
        return Reply.error(ApiError(status, f"{backend}: {cause}"))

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
        started, began = trio.current_time(), clock.now()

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
        if account and backend.upstream.is_pool and call.is_turn:
            self.pools.hear(backend, account, incoming.headers, began)
        call = replace(call, account=account.name) if account else call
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
                    upstream.network, address, headers, outbound.body, call.wait_limits, call.method
                )
            except _NO_CONNECTION:
                if not retries:
                    raise
            call.facts.append(Retried(upstream.name))
            await trio.sleep(random.uniform(0, min(backoff_ms, retry.max_backoff_ms)) / 1000)
            retries, backoff_ms = retries - 1, backoff_ms * retry.multiplier


async def _prepared(call: Call, backend: Backend) -> Outbound:
    return await by_size(call.request.size, lambda: prepare(call, backend))


def _limit_key(call: Call, backend: Backend) -> _LimitKey:
    return backend.upstream.name, backend.model, call.credential if backend.is_passthrough else b""
