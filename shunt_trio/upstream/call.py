"""The types that describe a call to a model.

A `Call` is what is asked, and an `Attempt` is where to send it this time. `Outbound` is the request
as that backend gets it, and `Attempted` records how the attempt went.
"""

import math
from collections.abc import Callable
from enum import StrEnum, auto
from typing import TypeVar

import trio
from msgspec import Struct

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.secrets import Secret
from shunt_trio.config.upstreams import Account
from shunt_trio.net.client import WaitLimits
from shunt_trio.upstream.failures import Failure
from shunt_trio.upstream.translate.translator import Translator
from shunt_trio.wire.facts import Fact, Facts
from shunt_trio.wire.headers import Headers, find
from shunt_trio.wire.monitor import Ending
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
RESPONSES = "/responses"  # OpenAI's, which follows a `base_url` that ends in /v1

MAX_ANSWER_BYTES = 64 << 20  # of an answer that is not streamed
MAX_UPLOAD_STALL_SECONDS = 60
MIN_UNSTREAMED_SECONDS = 600  # its headers come only when it is complete


class Caller(StrEnum):
    """On whose behalf a call is made."""

    CLIENT = auto()
    ROUTER = auto()  # which asks its judge


class Call(Struct, frozen=True):
    """A request, and the terms on which it is sent, whichever backend gets it."""

    config: Config
    model: str  # the public id that it is counted under
    request: Request
    headers: Headers  # the client's
    path: str  # with the query
    facts: Facts  # Each attempt appends its `Attempted`.
    nursery: trio.Nursery  # for a read that must go on while the sender stops waiting for it
    method: str = "POST"
    caller: Caller = Caller.CLIENT
    # How many of the prompt's tokens a backend is likely to have cached. Only an estimate asks.
    cached_at: Callable[[Backend], int] | None = None
    max_bytes: int = MAX_ANSWER_BYTES
    max_idle_seconds: float = math.inf
    owner: bytes = b""  # Only calls with the same owner share compressed text or a WebSocket.
    keeps_answers: bool = False  # as they came, for a capture
    # The conversation that this is a step of. It is empty for a side request, or with no session.
    conversation: bytes = b""

    @property
    def idle_seconds(self) -> float:
        """How long an answer may be silent before it counts as cut."""
        configured = self.config.server.timeouts.upstream_idle_ms / 1000
        return min(configured or math.inf, self.max_idle_seconds)

    @property
    def wait_limits(self) -> WaitLimits:
        """How long the upload may stall, and how long the response's headers may take."""
        timeouts = self.config.server.timeouts
        headers = timeouts.upstream_ttfb_ms / 1000 or math.inf
        return WaitLimits(
            min(timeouts.upstream_idle_ms / 1000 or math.inf, MAX_UPLOAD_STALL_SECONDS),
            headers if self.request.stream else max(headers, MIN_UNSTREAMED_SECONDS),
        )


class Attempt(Struct, frozen=True):
    """The backend and the account to which a call is sent on one try."""

    backend: Backend
    account: Account | None = None  # None for the caller's own credential, or for no credential
    # Something else could be tried, so it is worth seeing whether a 200 opens with an error.
    has_alternative: bool = False
    delay: float = 0  # seconds to wait first
    refused_token: Secret | None = None  # of a login, which is to be refreshed first
    may_gzip: bool = False


class Outbound(Struct, frozen=True):
    """A request in the form that one backend gets it, but for the key."""

    path: str
    headers: Headers
    body: list[memoryview]
    new_translator: Callable[[], Translator] | None = None  # if the answer must be translated


class Attempted(Fact):
    """The record of a finished attempt: where it went, what it used, and how it ended."""

    backend: Backend
    account: Account | None
    model: str  # the public id that it is counted under
    caller: Caller
    began: float  # by `clock.now`
    seconds: float  # until the response's headers
    status: int  # the response's, or that of the failure if there was no response
    headers: Headers  # the response's
    sent: Outbound | None = None  # before any compression
    owner: bytes = b""  # the call's
    failure: Failure | None = None  # if it gave no answer
    usage: Usage | None = None  # if there is something to pay for
    ending: Ending | None = None  # of a stream
    stream_error: Failure | None = None  # that ended a stream which had been accepted
    stop_reason: str | None = None
    received: bytearray | None = None  # the response's body, if the call keeps answers

    @property
    def account_name(self) -> str:
        """The account's name in its pool, or nothing if the upstream has no pool."""
        return self.account.name if self.account else ""

    @property
    def used(self) -> Usage:
        """The tokens to pay for, which are none if the upstream did not take the request."""
        return self.usage or Usage()

    @property
    def is_whole(self) -> bool:
        """Whether the answer came to its proper end."""
        return self.failure is None and self.ending in (None, Ending.COMPLETED)

    @property
    def error(self) -> Failure | None:
        """What went wrong, before the answer or during it."""
        return self.failure or self.stream_error

    @property
    def request_id(self) -> str:
        """The id under which the provider knows the attempt, as it came. It may be empty."""
        given = find(self.headers, b"request-id") or find(self.headers, b"x-request-id")
        return given.decode("latin-1")


T = TypeVar("T")

# Up to here the work takes a few milliseconds, and a thread would only add to them.
INLINE_BYTES = 4 << 20

# More threads would only take turns at the interpreter, and leave the event loop fewer.
_ONE_AT_A_TIME = trio.CapacityLimiter(1)


async def by_size(size: int, work: Callable[[], T]) -> T:
    """Return the result of `work`, run in a thread if its input of `size` bytes is large.

    So a large body does not hold up other streams. `work` must not touch trio or shared state.
    """
    if size <= INLINE_BYTES:
        return work()
    return await trio.to_thread.run_sync(work, limiter=_ONE_AT_A_TIME)
