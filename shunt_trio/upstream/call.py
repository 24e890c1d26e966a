"""What is asked of a chain, its form on the wire for each backend, and the facts that it leaves."""

import math
from collections.abc import Callable
from enum import StrEnum, auto
from typing import TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend, Chain, Config
from shunt_trio.net.client import WaitLimits
from shunt_trio.upstream.accounts import Rotation
from shunt_trio.upstream.credentials import anonymous, forwarded
from shunt_trio.upstream.fit import capped, fit, with_schema_as_prose
from shunt_trio.upstream.translate.chat_request import to_chat
from shunt_trio.upstream.translate.estimate import estimate_responses_tokens, estimate_tokens
from shunt_trio.upstream.translate.responses_request import to_responses
from shunt_trio.upstream.translate.translator import Translator
from shunt_trio.wire.facts import Fact, Facts
from shunt_trio.wire.headers import JSON, Headers
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.needs import media_in, tools_in
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.usage import Usage


class Caller(StrEnum):
    CLIENT = auto()
    ROUTER = auto()


class Failover(StrEnum):
    ATTEMPTED = auto()
    ADVANCED = auto()
    EXHAUSTED = auto()


class Attempted(Fact):
    backend: Backend
    model: str
    caller: Caller
    status: int
    seconds: float  # until headers
    cause: str | None  # why there were none


class Answered(Fact):
    """A 2xx, and so something to pay for."""

    backend: Backend
    model: str
    caller: Caller
    usage: Usage
    ending: Ending | None  # of a stream
    account: str = ""


class FailoverStep(Fact):
    upstream: str
    step: Failover


class Retried(Fact):
    upstream: str


class Rotated(Fact):
    upstream: str
    reason: Rotation


MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
RESPONSES = "/responses"  # OpenAI's, which follows a `base_url` that ends in /v1

MAX_ANSWER_BYTES = 64 << 20  # of an answer that is not streamed
MAX_UPLOAD_STALL_SECONDS = 60
MIN_UNSTREAMED_SECONDS = 600  # its headers come only when it is complete

_TRANSLATE = {"responses": to_responses, "openai_chat": to_chat}


class Call(Struct, frozen=True):
    config: Config
    model: str  # the public id that it is counted under
    request: Request
    headers: Headers  # the client's
    path: str  # with the query
    session: bytes
    credential: bytes  # a digest of the caller's
    facts: Facts
    nursery: trio.Nursery  # the request's
    method: str = "POST"
    # How many of the prompt's tokens a backend is likely to have cached. Only an estimate asks.
    cached_at: Callable[[Backend], int] | None = None
    has_other_tier: bool = False  # the router could still turn to it
    caller: Caller = Caller.CLIENT
    max_bytes: int = MAX_ANSWER_BYTES
    max_idle_seconds: float = math.inf
    account: str = ""  # that this attempt is signed with

    def note_answer(self, backend: Backend, usage: Usage, ending: Ending | None = None) -> None:
        self.facts.append(Answered(backend, self.model, self.caller, usage, ending, self.account))

    @property
    def is_probe(self) -> bool:
        return self.path.partition("?")[0] == COUNT_TOKENS

    @property
    def is_turn(self) -> bool:
        return self.path.partition("?")[0] in (MESSAGES, RESPONSES)

    @property
    def is_responses(self) -> bool:
        """The client itself speaks Responses, so nothing is fitted or translated."""
        return self.path.partition("?")[0] == RESPONSES

    @property
    def idle_seconds(self) -> float:
        configured = self.config.server.timeouts.upstream_idle_ms / 1000
        return min(configured or math.inf, self.max_idle_seconds)

    @property
    def wait_limits(self) -> WaitLimits:
        timeouts = self.config.server.timeouts
        headers = timeouts.upstream_ttfb_ms / 1000 or math.inf
        return WaitLimits(
            min(timeouts.upstream_idle_ms / 1000 or math.inf, MAX_UPLOAD_STALL_SECONDS),
            headers if self.request.stream else max(headers, MIN_UNSTREAMED_SECONDS),
        )


class Outbound(Struct, frozen=True):
    path: str
    headers: Headers
    body: list[memoryview]
    new_translator: Callable[[], Translator] | None = None

    @property
    def translator(self) -> Translator | None:
        return self.new_translator() if self.new_translator else None


def with_prompt(used: Usage, call: Call, backend: Backend) -> Usage:
    """`used`, with an estimate of the prompt if `backend` has taken a turn and reported none."""
    if used.prompt or not call.is_turn:
        return used
    tokens = (estimate_responses_tokens if call.is_responses else estimate_tokens)(call.request)
    cached = min(call.cached_at(backend), tokens) if call.cached_at else 0
    return replace(used, input=tokens - cached, cache_read=cached, is_estimate=True)


def able(call: Call, chain: Chain) -> list[Backend]:
    """The backends that have the request's tools, with those that lack its media last.

    Raises `ApiError` if there is none.
    """
    if call.is_responses or not call.is_turn or not any(backend.lacks for backend in chain):
        return list(chain)
    tools = tools_in(call.request)
    backends = [backend for backend in chain if not backend.lacks & tools]
    # One that speaks Messages can be asked all the same: it will search, or be seen not to have.
    backends = backends or [backend for backend in chain if backend.kind == "anthropic"]
    if not backends:
        missing = " and no ".join(sorted(chain[0].lacks & tools))
        raise ApiError(400, f"{chain[0]} has no {missing}; another model must serve this request")
    media = media_in(call.request.messages) if len(backends) > 1 else set()
    return sorted(backends, key=lambda backend: bool(backend.lacks & media))


def prepare(call: Call, backend: Backend) -> Outbound:
    request = call.request
    if call.is_responses:
        if request.model != backend.model:
            request = request.replace(model=backend.model)
        return Outbound(call.path, anonymous(call.headers, call.config), request.parts())
    if call.caller is Caller.ROUTER and backend.catalog and not backend.catalog.structured_output:
        request = with_schema_as_prose(request)
    if backend.kind == "anthropic":
        headers = forwarded(call.headers, call.config, backend)
        if request.fields:  # a request to another path need not be JSON
            request, headers = fit(request, headers, backend, is_ours=call.caller is Caller.ROUTER)
        return Outbound(call.path, headers, request.parts())
    sent = _TRANSLATE[backend.kind](capped(request, backend), backend)
    return Outbound(sent.path, [JSON, *sent.headers], [memoryview(sent.body)], sent.translator)


T = TypeVar("T")

# Up to here the work takes a few milliseconds, and a thread would only add to them.
INLINE_BYTES = 4 << 20

# More threads would only take turns at the interpreter, and leave the event loop fewer.
_ONE_AT_A_TIME = trio.CapacityLimiter(1)


async def by_size(size: int, work: Callable[[], T]) -> T:
    """Do pure work on a body of `size` bytes where it will not hold up other streams."""
    if size <= INLINE_BYTES:
        return work()
    return await trio.to_thread.run_sync(work, limiter=_ONE_AT_A_TIME)
