"""The APIs in which a call can be written: how each is sent to a backend, and its answer read.

| API | The backend gets | The caller gets |
|---|---|---|
| `MESSAGES_API` | The request, fitted or translated | A Messages answer |
| `COUNTING_API` | The same, if it can count tokens | Its count, or else an estimate |
| `OTHER_API` | A request to another of Anthropic's paths, fitted | The answer as it came |
| `RESPONSES_API` | A Responses request, with only its `model` changed | The answer as it came |
| `OTHER_RESPONSES_API` | The same, for a path at which no model answers | The answer as it came |
| `RESENT_API` | A Messages request that has been fitted already | A Messages answer |
"""

from collections.abc import Callable

from msgspec import Raw, Struct

from shunt_trio.config.resolved import Backend
from shunt_trio.net.client import Cut, Incoming, Oversized
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempt, Call, Caller, Outbound, by_size
from shunt_trio.upstream.credentials import anonymous, forwarded
from shunt_trio.upstream.failures import Concern
from shunt_trio.upstream.fit import capped, fit, with_schema_as_prose, with_tools_it_has
from shunt_trio.upstream.reply import Events, Reply
from shunt_trio.upstream.responses_monitor import ResponsesMonitor, usage_of_response
from shunt_trio.upstream.stamps import Stamper
from shunt_trio.upstream.translate.chat_request import to_chat
from shunt_trio.upstream.translate.estimate import estimate_responses_tokens, estimate_tokens
from shunt_trio.upstream.translate.responses_request import to_responses
from shunt_trio.upstream.translate.translator import Translator
from shunt_trio.wire.assemble import Assembler
from shunt_trio.wire.headers import EVENT_STREAM, JSON, Headers, find
from shunt_trio.wire.monitor import Monitor, renamed, usage_of
from shunt_trio.wire.rawjson import mend_surrogates, view
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError, Response
from shunt_trio.wire.usage import Usage

_TRANSLATE = {"responses": to_responses, "openai_chat": to_chat}
_STREAM_HEADERS = [EVENT_STREAM, (b"cache-control", b"no-cache")]


class _Failed(Struct):
    """The members by which a body that came with a 200 shows itself to be an error."""

    error: dict[str, Raw] | None = None
    success: bool | None = None


class Api:
    """Prepares requests and reads answers in Anthropic's Messages API. Subclasses do other APIs."""

    is_turn = True  # A model answers the request, and its tokens are paid for.
    relays_errors_verbatim = False
    estimate_tokens: Callable[[Request], int] | None = staticmethod(estimate_tokens)

    async def stand_in(self, reply: Reply) -> None:
        """Put the gateway's own answer in `reply`, if this API can do without the backend's.

        This is the last step of an attempt. Only the counting of tokens makes use of it.
        """

    def is_offered_by(self, backend: Backend) -> bool:
        """Return whether `backend` has this API, so that the request is worth sending."""
        return True

    def prepare(self, call: Call, backend: Backend) -> Outbound:
        """Return the request in the form that `backend` takes. Raises `ApiError` if it has none."""
        request, is_ours = call.request, call.caller is Caller.ROUTER
        if is_ours and backend.catalog and not backend.catalog.structured_output:
            request = with_schema_as_prose(request)
        request = with_tools_it_has(request, backend)
        if backend.kind == "anthropic":
            headers = forwarded(call.headers, call.config, backend)
            if request.fields:  # A request to another path need not be JSON.
                request, headers = fit(request, headers, backend, is_ours=is_ours)
            return Outbound(call.path, headers, request.parts())
        sent = _TRANSLATE[backend.kind](capped(request, backend), backend)
        return Outbound(sent.path, [JSON, *sent.headers], [memoryview(sent.body)], sent.translator)

    async def receive(
        self, incoming: Incoming, sent: Outbound, attempt: Attempt, reply: Reply
    ) -> None:
        """Fill `reply` in from a 2xx response. Raises `Cut` if a whole body breaks off."""
        call, backend = reply.call, reply.backend
        if sent.new_translator:
            await _translate(incoming, sent.new_translator(), attempt, reply)
            return
        stamper = Stamper(call.request, backend) if self.is_turn and not backend.is_claude else None
        if not _is_plain(incoming.headers, EVENT_STREAM):
            await self._receive_whole(incoming, stamper, attempt, reply)
            return
        asked = call.request.model
        monitor = Monitor(None if asked == backend.model else asked)
        reply.response = Response(incoming.status, incoming.headers, b"")
        reply.events = Events(incoming, stamper, monitor, call, backend, must_end=self.is_turn)
        if attempt.has_alternative:
            reply.failure = await reply.events.read_opening()

    async def _receive_whole(
        self, incoming: Incoming, stamper: Stamper | None, attempt: Attempt, reply: Reply
    ) -> None:
        """Read an unstreamed answer into `reply`, or the error that it turns out to be."""
        call, backend = reply.call, reply.backend
        body = await incoming.read_all(call.idle_seconds, call.max_bytes)
        is_json = _is_plain(incoming.headers, JSON) and (body or self.is_turn)
        if is_json and call.caller is Caller.CLIENT:
            body = _whole_json(body)
        failed = view(body, _Failed) if attempt.has_alternative or stamper else None
        if failed and (failed.error or failed.success is False):
            is_translated = bool(stamper and failures.overflow(body))
            reply.failure = failures.of_hidden_error(
                body, backend, call.request, is_translated=is_translated
            )
            return
        reply.whole_usage = usage_of(body, Usage())
        try:
            body = stamper.whole(body) if stamper else body
        except ApiError as error:
            reply.failure = failures.of_broken_answer(error.body())
            return
        if call.request.model != backend.model:
            body = renamed(body, call.request.model)
        reply.response = Response(incoming.status, incoming.headers, body)


class _OtherApi(Api):
    """A path of Anthropic's API at which no model answers, so that there is no usage."""

    is_turn = False
    estimate_tokens = None


class _CountingApi(_OtherApi):
    """Anthropic's endpoint for counting tokens."""

    def is_offered_by(self, backend: Backend) -> bool:
        """Return whether the backend speaks Messages. No other kind can count tokens."""
        return backend.upstream.kind == "anthropic"

    async def stand_in(self, reply: Reply) -> None:
        """Answer with an estimate of the tokens, if the backend cannot count them."""
        is_unsupported = reply.failure and reply.failure.is_unsupported
        if is_unsupported or not self.is_offered_by(reply.backend):
            request = reply.call.request
            count = await by_size(request.size, lambda: estimate_tokens(request))
            reply.response, reply.failure = Response.json({"input_tokens": count}), None


class _ResentApi(Api):
    """Messages, for a request that has been prepared for its backend once already."""

    def prepare(self, call: Call, backend: Backend) -> Outbound:
        """Return the call's request and headers unchanged."""
        return Outbound(call.path, call.headers, call.request.parts())


class _ResponsesApi(Api):
    """OpenAI's Responses API, relayed without translation."""

    relays_errors_verbatim = True
    estimate_tokens = staticmethod(estimate_responses_tokens)

    def prepare(self, call: Call, backend: Backend) -> Outbound:
        """Return the request with the backend's model id, and without the client's credential."""
        request = call.request
        if request.model != backend.model:
            request = request.replace(model=backend.model)
        return Outbound(call.path, anonymous(call.headers, call.config), request.parts())

    async def receive(
        self, incoming: Incoming, sent: Outbound, attempt: Attempt, reply: Reply
    ) -> None:
        """Fill `reply` in from a 2xx response, whose body is passed on as it came."""
        call, headers = reply.call, incoming.headers
        if _is_plain(headers, EVENT_STREAM):
            reply.response = Response(incoming.status, headers, b"")
            reply.events = Events(incoming, None, ResponsesMonitor(None), call, reply.backend)
            failure = await reply.events.read_opening() if attempt.has_alternative else None
            # The client gets the stream as it came, unless another account may do better.
            if failure and failure.concern in (Concern.ACCOUNT, Concern.CREDENTIAL):
                reply.failure = failure
            return
        body = await incoming.read_all(call.idle_seconds, call.max_bytes)
        body = _whole_json(body) if _is_plain(headers, JSON) else body
        used = usage_of_response(body)
        has_failed = (view(body, _Failed) or _Failed()).error
        # A response that runs in the `background` reports no usage, and so is estimated.
        reply.whole_usage = used if has_failed else reply.with_prompt(used)
        reply.response = Response(incoming.status, headers, body)


class _OtherResponsesApi(_ResponsesApi):
    """A path under `/responses/` at which no model answers."""

    is_turn = False
    estimate_tokens = None  # type: ignore[assignment]

    async def receive(
        self, incoming: Incoming, sent: Outbound, attempt: Attempt, reply: Reply
    ) -> None:
        """Read the whole response into `reply`, and count no usage.

        A stored response shows the usage of the turn that made it, which is not billed again.
        """
        body = await incoming.read_all(reply.call.idle_seconds, reply.call.max_bytes)
        reply.response = Response(incoming.status, incoming.headers, body)


MESSAGES_API = Api()
COUNTING_API = _CountingApi()
OTHER_API = _OtherApi()
RESPONSES_API = _ResponsesApi()
OTHER_RESPONSES_API = _OtherResponsesApi()
RESENT_API = _ResentApi()


async def _translate(
    incoming: Incoming, translator: Translator, attempt: Attempt, reply: Reply
) -> None:
    """Fill `reply` in from another protocol's stream, translated into Messages.

    The upstream always streams. For a caller that does not, the events are assembled into a
    message.
    """
    call = reply.call
    events = Events(incoming, translator, Monitor(None), call, reply.backend)
    reply.events = events
    reply.response = Response(200, _STREAM_HEADERS, b"")
    if attempt.has_alternative:
        reply.failure = await events.read_opening()
    if reply.failure or call.request.stream:
        return
    assembler = Assembler()
    while (frames := await events.read()) is not None:
        assembler.feed(frames)
        if assembler.size + events.pending > call.max_bytes:
            raise Oversized(call.max_bytes)
    reply.whole_usage, reply.events = reply.usage_of(events), None
    if assembler.error is None:
        reply.response = Response(200, [JSON], assembler.message())
    elif events.was_refused and not translator.is_garbled:
        reply.failure = events.error()
    else:
        reply.failure = failures.of_broken_answer(assembler.error, is_garbled=translator.is_garbled)


def _is_plain(headers: Headers, content_type: tuple[bytes, bytes]) -> bool:
    """Return whether a response has this content type, and is not compressed."""
    name, wanted = content_type
    is_encoded = find(headers, b"content-encoding").lower() not in (b"", b"identity")
    return not is_encoded and find(headers, name).partition(b";")[0].strip().lower() == wanted


def _whole_json(body: bytes) -> bytes:
    """Return `body` with any lone surrogates mended. Raises `Cut` if it is not complete JSON.

    Where only a closed connection ends a body, nothing else shows that it was cut.
    """
    if view(body, Raw) is None:
        body = mend_surrogates(body)
        if view(body, Raw) is None:
            raise Cut("the upstream's answer is not complete JSON")
    return body
