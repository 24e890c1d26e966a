"""OpenAI's Responses API, relayed to an upstream that speaks it too.

Its turns are turns like any other, but no router sees them, and only their `model` may change.
A request for a model that `is_relayed` does not name is translated; see the package `openai`.
"""

from msgspec.structs import replace

from shunt_trio.config.resolved import SERVICE_TIERS, Config
from shunt_trio.config.routers import public_id
from shunt_trio.inbound import other_paths
from shunt_trio.inbound.carried import without_carried
from shunt_trio.inbound.protocol import Arrival, Head, Protocol, Writer
from shunt_trio.routing.base import Decision, Plan, Turn
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.text import printable
from shunt_trio.upstream.apis import OTHER_RESPONSES_API, RESPONSES_API
from shunt_trio.upstream.call import RESPONSES
from shunt_trio.wire.clients import CODEX
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.hints import Hints, digest
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import Buffer, Request
from shunt_trio.wire.response import ApiError, OverBudget, Response

# Requests that name no session count as one. They then keep to one key of a pool, which is the
# only one that knows their `previous_response_id` or can read their reasoning.
NAMELESS_SESSION = b"openai-sdk"


class RelayWriter(Writer):
    """Passes an upstream's answer on as it is, and gives the gateway's errors OpenAI's shape."""

    ping = b": ping\n\n"

    def whole(self, response: Response) -> Response:
        """Return an upstream's response as it is, and the gateway's own error in OpenAI's shape."""
        error = response.own_error
        if error is None:
            return response
        status = 400 if isinstance(error, OverBudget) else response.status  # Codex retries a 402.
        return replace(response, status=status, body=error.openai_body())

    def rest_of_stream(self, response: Response) -> bytes:
        """Return `response` as the frames that end a stream, with an error in OpenAI's shape."""
        return super().rest_of_stream(self.whole(response))


def is_relayed(model: str, config: Config) -> bool:
    """Return whether a Responses request for `model` goes to its upstream untranslated."""
    entry, table = config.models.get(public_id(model)), config.server.codex_endpoint
    if table and any(route.model == model for route in table.routes):
        return True
    if entry and entry.router:
        return False
    if table:
        return not model.startswith("claude-")
    return all(backend.upstream.kind == "responses" for backend in config.chain(model))


def relayed(head: Head, request: Request, config: Config, path: str = RESPONSES) -> Arrival:
    """Return the turn that relays `request` to `path` at its upstream."""
    request = without_carried(request)
    hints, target = _hints(head.headers), head.target(path)
    writer, caller = RelayWriter(), head.caller(config)
    return Arrival(
        request, hints, head.headers, target, writer, RESPONSES_API, _plan, caller=caller
    )


class OtherResponsesPaths(Protocol):
    """Whatever else OpenAI offers under `/v1/responses/`, such as `compact`."""

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        """Read a request to be relayed.

        Raises a 404 unless its model's upstream speaks Responses.
        """
        request = other_paths.parse(body)
        if not is_relayed(request.model, config):
            asked = f"`{printable(request.model)}`" if request.model else "a request with no model"
            why = "only an upstream that speaks Responses has this path"
            raise ApiError(404, f"{why}, and {asked} is not relayed to one")
        rest = Head("", head.path.partition(RESPONSES)[2], "", []).target()
        arrival = relayed(head, request, config, RESPONSES + rest)
        if head.method == "POST" and rest == "/compact":  # A model does that, and it is billed.
            return arrival
        may_spend = other_paths.may_spend(head)
        return replace(arrival, api=OTHER_RESPONSES_API, is_side=True, may_spend=may_spend)


def _hints(headers: Headers) -> Hints:
    """Return the session that Codex CLI's headers name, or else `NAMELESS_SESSION`."""
    hints = Hints().of_client(CODEX, headers)
    session_id = hints.session_id or NAMELESS_SESSION
    return replace(hints, session_id=session_id, session=digest(session_id))


def _plan(dispatcher: Dispatcher, turn: Turn) -> Plan:
    """Choose the backend of a relayed turn: by `[server.codex_endpoint]`, or by its model."""
    config, model = dispatcher.config, turn.request.model
    table = config.server.codex_endpoint
    if table:
        route = next((route for route in table.routes if route.model == model), None)
        name = (route and route.upstream_model) or model
        backend = config.backend((route or table).provider, name)
    else:
        backend, *others = config.chain(model)
        if others:
            return Plan.fixed(Decision(turn.model, None))
    tier = SERVICE_TIERS.get(turn.request.get("service_tier", str))  # Only the client's is sent.
    backend = config.priced(replace(backend, service_tier=tier))
    return Plan.fixed(Decision(turn.model, None, backend=backend))
