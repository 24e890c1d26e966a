"""The interface of a client's protocol: how to read its request, and how to write its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Raw, Struct

from shunt_trio.config.owner_secret import OWNER_HEADER
from shunt_trio.config.resolved import Config
from shunt_trio.routing.base import Plan, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.upstream.apis import MESSAGES_API, Api
from shunt_trio.wire import sse
from shunt_trio.wire.headers import CREDENTIALS, EVENT_STREAM, Headers, find
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.request import Buffer, Request
from shunt_trio.wire.response import ApiError, Response

_NAMING_A_CALLER = CREDENTIALS | {OWNER_HEADER.encode()}


@lru_cache(maxsize=8)
def _quoted(path: str) -> str:
    """Percent-encode a URL's path, leaving its slashes and the characters `:@=+,` as they are."""
    return quote(path, safe="/:@=+,")


class Head(NamedTuple):
    """All of a client's request but its body."""

    method: str
    path: str  # with its escapes decoded
    query: str
    headers: Headers

    def target(self, path: str | None = None) -> str:
        """Return the request's path, or `path` in its place, followed by the query."""
        path = path or _quoted(self.path)
        return f"{path}?{self.query}" if self.query else path

    def caller(self, config: Config) -> bytes:
        """Return a digest of the request's credentials and tokens, which tells callers apart.

        Anyone can name any session. So whatever is remembered of a history is kept under this too.
        """
        auth = config.server.auth
        names = _NAMING_A_CALLER | {auth.header.lower().encode()} if auth else _NAMING_A_CALLER
        return digest(b"\n".join(sorted([value for name, value in self.headers if name in names])))


class Writer:
    """Puts an answer in the form that a client reads. This one is for clients of Messages."""

    ping = sse.PING  # keeps a quiet stream open

    def whole(self, response: Response) -> Response:
        """Return the client's form of a complete response: a message, an error or a held stream."""
        return response

    def events(self, frames: bytes) -> bytes:
        """Return the client's form of a stream's next whole frames."""
        return frames

    def end_of_stream(self) -> bytes:
        """Return the frames that must still be written when a stream has nothing more to give."""
        return b""

    def rest_of_stream(self, response: Response) -> bytes:
        """Return `response` as the frames that end a stream which has already begun."""
        is_stream = find(response.headers, b"content-type").startswith(EVENT_STREAM[1])
        if is_stream and response.status < 300:
            return self.events(response.body)
        if "error" in (view(response.body, dict[str, Raw]) or {}):
            return self.events(sse.frame("error", b" ".join(response.body.splitlines())))
        error = ApiError(502, f"the upstream answered {response.status} without a stream")
        return self.events(error.frame())


class Arrival(Struct, frozen=True):
    """A client's request once it has been read, and how it is to be served."""

    request: Request
    hints: Hints
    headers: Headers  # that an upstream may be given
    path: str  # at the upstream, with the query
    writer: Writer = Writer()
    api: Api = MESSAGES_API  # in which `request` is written
    plan: Callable[[Dispatcher, Turn], Plan] = Dispatcher.plan
    is_probe: bool = False  # It asks only for a count of its tokens.
    is_side: bool | None = None  # None if the hints and the request are to say
    may_spend: bool = True  # so a used-up budget refuses it
    caller: bytes = b""  # from `Head.caller`


class Protocol(ABC):
    """One protocol that clients speak."""

    writer = Writer()  # for an error that comes before the request has been read

    @abstractmethod
    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        """Read a request, or raise `ApiError`. For a large body this runs in a thread.

        `parsed` has what earlier turns held, so that only what is new need be parsed.
        """
