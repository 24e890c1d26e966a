"""The endpoints `/v1/models` and `/routes`, which describe what the config offers."""

from collections.abc import Iterable
from urllib.parse import parse_qs

from msgspec.structs import asdict

from shunt_trio.config.offer import Offer
from shunt_trio.config.routers import (
    Auto,
    Noop,
    Pinned,
    RouterTable,
    Stage,
    public_id,
)
from shunt_trio.config.schema import Model
from shunt_trio.inbound.openai.protocols import headers_to_send
from shunt_trio.routing.base import Tier
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway, Runtime
from shunt_trio.upstream.credentials import API_VERSION
from shunt_trio.upstream.model_list import provider_models
from shunt_trio.wire.headers import Headers, find
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.response import Response

_Object = dict[str, object]

# OpenAI's SDKs expect these of every model.
_FOR_OPENAI = {"object": "model", "created": 0, "owned_by": "shunt"}
_LISTED_FIELDS = (
    "id",
    "display_name",
    "created_at",
    "max_input_tokens",
    "max_tokens",
    "capabilities",
)


def _without_nones(fields: Iterable[tuple[str, object]]) -> _Object:
    """Return the fields as an object, without those whose value is None."""
    return {name: value for name, value in fields if value is not None}


async def list_models(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the models that the caller may ask for, in a form that both SDKs read."""
    runtime = gateway.runtime
    entries = {
        model.id: _describe_model(runtime, model) for model in runtime.config.models.values()
    }
    if runtime.config.file.auto_include_builtin_models:
        headers = _for_anthropic(exchange.headers)
        for found in await provider_models(gateway.sender.http, runtime.config, headers):
            model = found.get("id")
            if isinstance(model, str) and model not in entries:
                entries[model] = _without_nones((name, found.get(name)) for name in _LISTED_FIELDS)
    visitor = gateway.visitor(exchange, runtime.config)
    entries = {id: entry for id, entry in entries.items() if visitor.may_ask_for(public_id(id))}
    page = {
        "object": "list",
        "data": [{"type": "model", **entry, **_FOR_OPENAI} for entry in entries.values()],
        "has_more": False,
        "first_id": next(iter(entries), None),
        "last_id": next(reversed(entries), None),
    }
    await exchange.respond(Response.json(page))


def _for_anthropic(headers: Headers) -> Headers:
    """Return the client's headers, without a bearer token that may be an OpenAI key."""
    speaks_messages = find(headers, API_VERSION[0]) or Hints.read(headers).from_claude_code
    if speaks_messages or not find(headers, b"authorization"):
        return headers
    return headers_to_send(headers)


def _describe_model(runtime: Runtime, model: Model) -> _Object:
    """Return the entry of `/v1/models` for one model of the config."""
    fields: _Object = {"id": model.id, "display_name": model.display_name}
    if model.router:
        fields |= _default_answer(runtime, model.id)
    else:
        entry = runtime.config.chain(model.id)[0].catalog
        if entry:
            fields |= {"max_input_tokens": entry.context_window, "max_tokens": entry.max_output}
    return _without_nones(fields.items())


def _default_answer(runtime: Runtime, model: str) -> _Object:
    """Return the fields that say where a router sends a turn by default."""
    default = runtime.dispatcher.routers[model].default
    return {"default_target": default.target, "default_source": default.source}


async def list_routes(gateway: Gateway, exchange: Exchange) -> None:
    """Answer with the config's routes and routers.

    If the query has a `session_model`, the answer also has the settings that Claude Code needs for
    a session on that model.
    """
    runtime = gateway.runtime
    file = runtime.config.file
    routes = []
    for route in file.routes:
        fields = asdict(route) | {"model": public_id(route.model)}
        routes.append(_without_nones(fields.items()))
    routers = [_describe_router(runtime, m.id, m.router) for m in file.models if m.router]
    answer = _without_nones([("data", routes), ("routers", routers or None)])
    asked = parse_qs(exchange.query, keep_blank_values=True).get("session_model")
    if asked:
        answer["claude_code"] = Offer.of(runtime.config, asked[0])
    await exchange.respond(Response.json(answer))


def _describe_router(runtime: Runtime, model: str, table: RouterTable) -> _Object:
    """Return the entry of `/routes` for one router."""
    fields: _Object = {
        "model": model,
        "algorithm": table.type,
        "targets": list(dict.fromkeys(table.answerers)),
        "judges": list(dict.fromkeys(table.judges)) or None,
    }
    if isinstance(table, Pinned | Auto):
        is_capable_first = isinstance(table, Stage) and table.picker == "capable_first"
        fields["capable_target"], fields["efficient_target"] = table.tiers
        fields["default_tier"] = Tier.CAPABLE if is_capable_first else Tier.EFFICIENT
    elif not isinstance(table, Noop):
        fields |= _default_answer(runtime, model)
    return _without_nones(fields.items())
