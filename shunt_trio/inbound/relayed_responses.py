"""`[server.codex_endpoint]`: OpenAI's Responses API, relayed to an upstream that speaks it too.

Its turns are turns like any other, but no router sees them, and only their `model` may change.
"""

from msgspec.structs import replace

from shunt_trio.config.resolved import SERVICE_TIERS, Config
from shunt_trio.inbound.protocol import Arrival, Head, Protocol, Writer
from shunt_trio.routing.base import Decision, Plan, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.upstream.apis import RESPONSES_API
from shunt_trio.upstream.call import RESPONSES
from shunt_trio.wire.headers import Headers, find
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import Buffer, Request
from shunt_trio.wire.response import OverBudget, Response

# Requests that name no session count as one. They then keep to one key of a pool, which is the
# only one that knows their `previous_response_id` or can read their reasoning.
_NAMELESS = b"openai-sdk"


class RelayWriter(Writer):
    """Passes an upstream's answer on as it is, and gives the gateway's errors OpenAI's shape."""

    ping = b": ping\n\n"

    def whole(self, response: Response) -> Response:
        error = response.own_error
        if error is None:
            return response
        status = 400 if isinstance(error, OverBudget) else response.status  # Codex retries a 402.
        return replace(response, status=status, body=error.openai_body())

    def rest_of_stream(self, response: Response) -> bytes:
        return super().rest_of_stream(self.whole(response))


class RelayedResponses(Protocol):
    """Responses, for Codex CLI and OpenAI's SDKs."""

    writer = RelayWriter()

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        request, hints = Request.parse(body), _hints(head.headers)
        path = head.target(RESPONSES)
        return Arrival(request, hints, head.headers, path, self.writer, RESPONSES_API, _plan)


def _hints(headers: Headers) -> Hints:
    session_id = find(headers, b"session-id").strip() or _NAMELESS
    kind = find(headers, b"x-openai-subagent")
    return Hints(
        session_id=session_id,
        session=digest(session_id),
        agent=digest(find(headers, b"thread-id") or kind) if kind else b"",
        agent_type=kind.decode(errors="replace"),
    )


def _plan(dispatcher: Dispatcher, turn: Turn) -> Plan:
    config, model = dispatcher.config, turn.request.model
    table = config.server.codex_endpoint
    assert table  # The endpoints do not exist without it.
    route = next((route for route in table.routes if route.model == model), None)
    backend = config.backend((route or table).provider, (route and route.upstream_model) or model)
    tier = SERVICE_TIERS.get(turn.request.get("service_tier", str))  # Only the client's is sent.
    backend = config.priced(replace(backend, service_tier=tier))
    return Plan.fixed(Decision(turn.model, None, backend=backend))
