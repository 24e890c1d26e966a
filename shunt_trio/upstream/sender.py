"""The sender, which makes one attempt. Turns, judges, held turns and refreshes all use it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio
from msgspec.structs import replace

from shunt_trio import clock
from shunt_trio.net.client import Cut, HttpClient, Incoming, OpenTransport, TooSlow
from shunt_trio.upstream import failures
from shunt_trio.upstream.apis import Api
from shunt_trio.upstream.call import MAX_ANSWER_BYTES, Attempt, Attempted, Call, Outbound, by_size
from shunt_trio.upstream.credentials import signed
from shunt_trio.upstream.failures import Gzip, Kind
from shunt_trio.upstream.plan.files import LoginError, LoginFile
from shunt_trio.upstream.plan.tokens import Tokens, was_refused
from shunt_trio.upstream.reply import Reply
from shunt_trio.upstream.uploads import Uploads
from shunt_trio.upstream.websocket.client import SocketClient
from shunt_trio.wire.headers import legal
from shunt_trio.wire.response import ApiError, Response
from shunt_trio.wire.usage import Usage

MAX_ERROR_BYTES = 1 << 20
GIVEN_UP = 499  # in place of a status, for an attempt that was cancelled before its response


class Sender:
    """Sends attempts to upstreams. Its connections, gzip cache and tokens outlive a reload."""

    def __init__(self, open_transport: OpenTransport) -> None:
        self.http = HttpClient(open_transport)
        self.sockets = SocketClient(self.http)
        self.tokens = Tokens(self.http)
        self._uploads = Uploads()

    @asynccontextmanager
    async def send(self, api: Api, call: Call, attempt: Attempt) -> AsyncIterator[Reply]:
        """Make the attempt, and give its reply. Leaving the block closes the upstream call.

        It appends an `Attempted` to the call's facts however the block ends, unless the attempt
        was cancelled before it could cost anything. It raises `ApiError` for a request that cannot
        be sent.
        """
        backend = attempt.backend
        if attempt.account and backend.upstream.logins:  # Each login has its own reasoning.
            backend = replace(backend, login=attempt.account.name)
        reply = Reply(call, backend, api.estimate_tokens)
        sent = incoming = None
        if attempt.delay:
            await trio.sleep(attempt.delay)
        began, started, seconds = clock.now(), trio.current_time(), 0.0
        try:
            if api.is_offered_by(backend):
                sent = await by_size(call.request.size, lambda: api.prepare(call, backend))
                incoming = await self._open(call, attempt, sent, reply)
                seconds = trio.current_time() - started
            if sent and incoming:
                await _receive(api, incoming, sent, attempt, reply)
            if reply.gzip is Gzip.ON_TRIAL and not reply.failure:
                self._uploads.accepted(backend.upstream)
            await api.stand_in(reply)
            _name_the_backend(reply, attempt)
            yield reply
        finally:
            status = incoming.status if incoming else reply.failure and reply.failure.status
            if not status and reply.give_up():
                status = GIVEN_UP
            if status:
                call.facts.append(_fact(reply, attempt, sent, began, seconds, status))
            if incoming:
                await incoming.aclose()

    async def _open(
        self, call: Call, attempt: Attempt, sent: Outbound, reply: Reply
    ) -> Incoming | None:
        """Sign and send the request. If no response begins, `reply` gets the failure."""
        backend, account, upstream = attempt.backend, attempt.account, attempt.backend.upstream
        try:
            if account and upstream.logins:
                file = LoginFile(upstream.logins.folder, account.name)
                token = await self.tokens.get(file, upstream.logins.network, attempt.refused_token)
                account, reply.token = replace(account, key=token), token
            if account and not account.key:
                reply.failure = failures.of_credential(401, account.missing, backend)
                return None
            if upstream.uses_websocket:
                headers = signed(sent.headers, upstream, account)
                incoming = await self.sockets.call(call, upstream, sent, headers, reply.note_sent)
                if incoming:
                    return incoming
            upload, reply.gzip = await self._uploads.encode(call, attempt, sent)
            return await self.http.call(
                upstream.network,
                upstream.base_url + sent.path,
                signed(upload.headers, upstream, account),
                upload.body,
                call.wait_limits,
                call.method,
                reply.note_sent,
            )
        except LoginError as error:
            reply.failure = failures.of_credential(error.status, error.message, backend)
        except (httpx.TransportError, TooSlow) as error:
            reply.failure = failures.of_connection(error, backend)
            # An answer that is not streamed has no headers until it is complete.
            if reply.failure.kind is Kind.TIMEOUT and not call.request.stream:
                reply.give_up()
        except httpx.InvalidURL:  # The rest of the URL was checked with the config.
            raise ApiError(400, "the query is too long to pass on") from None
        return None


async def _receive(
    api: Api, incoming: Incoming, sent: Outbound, attempt: Attempt, reply: Reply
) -> None:
    """Fill `reply` in from a response of any status."""
    call, backend, logins = reply.call, reply.backend, reply.backend.upstream.logins
    reply.headers = incoming.headers
    if call.keeps_answers:
        reply.received = incoming.keep_copy(MAX_ANSWER_BYTES)
    if 200 <= incoming.status < 300:
        try:
            await api.receive(incoming, sent, attempt, reply)
        except Cut as cut:
            reply.failure = failures.of_cut(cut, backend)
            reply.whole_usage = reply.with_prompt(Usage())
    else:
        refusal = await _read_refusal(incoming, call)
        reply.failure = failures.of_refusal(
            refusal, backend, call.request, is_verbatim=api.relays_errors_verbatim
        )
        if failures.may_be_about_gzip(refusal, reply.gzip):
            reply.failure = replace(reply.failure, may_be_about_gzip=True)
    if not (reply.failure and reply.failure.kind is Kind.UNAUTHORIZED):
        return
    if logins and attempt.account and attempt.refused_token:  # A fresh token fared no better.
        error = was_refused(LoginFile(logins.folder, attempt.account.name))
        reply.failure = failures.of_credential(error.status, error.message, backend)
    elif logins:
        reply.failure = replace(reply.failure, refused_token=reply.token)


async def _read_refusal(incoming: Incoming, call: Call) -> Response:
    """Read a response that has an error status. If it breaks off, return an error that says so."""
    status = incoming.status
    try:
        body = await incoming.read_all(call.idle_seconds, MAX_ERROR_BYTES)
    except Cut as cut:
        error = ApiError(status if status >= 400 else 502, f"status {status}, and then {cut}")
        retry_after = [pair for pair in incoming.headers if pair[0] == b"retry-after"]
        return Response.error(error).with_headers(retry_after)
    return Response(status, incoming.headers, body)


def _name_the_backend(reply: Reply, attempt: Attempt) -> None:
    """Add the headers that tell the client who has answered, or refused."""
    backend, account = attempt.backend, attempt.account
    names = legal(
        [
            (b"x-gateway-upstream", backend.upstream.name),
            (b"x-gateway-model", reply.call.request.model),
            (b"x-gateway-upstream-model", backend.model),
            (b"x-shunt-account", account.name if account else ""),
        ]
    )
    if reply.failure:
        reply.failure = replace(reply.failure, response=reply.failure.response.with_headers(names))
    else:
        reply.response = reply.response.with_headers(names)


def _fact(
    reply: Reply, attempt: Attempt, sent: Outbound | None, began: float, seconds: float, status: int
) -> Attempted:
    """Return the record of an attempt that has ended."""
    return Attempted(
        backend=attempt.backend,
        account=attempt.account,
        model=reply.call.model,
        caller=reply.call.caller,
        began=began,
        seconds=seconds,
        status=status,
        headers=reply.headers,
        sent=sent,
        owner=reply.call.owner,
        failure=reply.failure,
        usage=reply.usage,
        ending=reply.ending,
        stop_reason=reply.stop_reason,
        received=reply.received,
        stream_error=reply.events.error() if reply.events and not reply.failure else None,
    )
