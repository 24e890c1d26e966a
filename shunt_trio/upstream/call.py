"""What is asked of a chain, and its form on the wire for each element."""

import math

from msgspec import Struct

from shunt_trio.config.resolved import Chain, Config, Hop
from shunt_trio.upstream.adapters import chat, responses
from shunt_trio.upstream.adapters.base import Adapter, Backend, Translator
from shunt_trio.upstream.credentials import forwarded
from shunt_trio.upstream.facts import Caller
from shunt_trio.upstream.fit import capped, fit, with_schema_as_prose
from shunt_trio.wire.facts import Facts
from shunt_trio.wire.headers import JSON, Headers
from shunt_trio.wire.request import Request

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

MAX_ANSWER_BYTES = 64 << 20  # of an answer that is not streamed
MIN_UNSTREAMED_SECONDS = 600  # its headers come only when it is complete

_ADAPTERS: dict[str, Adapter] = {"responses": responses.translate, "openai_chat": chat.translate}


class Call(Struct, frozen=True):
    config: Config
    model: str  # the public id that it is counted under
    request: Request
    headers: Headers  # the client's
    path: str  # with the query
    session: bytes
    facts: Facts
    caller: Caller = Caller.CLIENT
    max_bytes: int = MAX_ANSWER_BYTES
    max_idle_seconds: float = math.inf

    @property
    def is_probe(self) -> bool:
        return self.path.startswith(COUNT_TOKENS)

    @property
    def idle_seconds(self) -> float:
        configured = self.config.server.timeouts.upstream_idle_ms / 1000
        return min(configured or math.inf, self.max_idle_seconds)

    @property
    def header_seconds(self) -> float:
        configured = self.config.server.timeouts.upstream_ttfb_ms / 1000 or math.inf
        return configured if self.request.stream else max(configured, MIN_UNSTREAMED_SECONDS)


class Outbound(Struct, frozen=True):
    path: str
    headers: Headers
    body: list[memoryview]
    translator: Translator | None = None


def prepare(call: Call, chain: Chain, hop: Hop) -> Outbound:
    request, upstream = call.request, hop.upstream
    if call.caller is Caller.ROUTER and hop.catalog and not hop.catalog.structured_output:
        request = with_schema_as_prose(request)
    if upstream.kind == "anthropic":
        request, headers = fit(request, forwarded(call.headers, call.config, chain, hop), hop)
        return Outbound(call.path, headers, request.parts())
    backend = Backend(upstream.name, upstream.host, hop.backend, hop.effort, hop.service_tier)
    sent = _ADAPTERS[upstream.kind](capped(request, hop), backend)
    return Outbound(sent.path, [JSON, *sent.headers], [memoryview(sent.body)], sent.translator)
