"""Warns about keys that the file may hold, but that do nothing where they stand."""

from collections.abc import Iterator

from shunt_trio.config import routers
from shunt_trio.config.errors import entry
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Routing, public_id
from shunt_trio.config.schema import Retry, UpstreamKeys
from shunt_trio.config.tables import Table, keys_of
from shunt_trio.config.upstreams import Upstream

_FOR_HELD_TURNS = ("gated_max_bytes", "gated_idle_ms", "gated_max_duration_ms")
_FOR_JUDGES = ("judge_timeout_ms", "judge_max_response_bytes", "max_judge_calls")


def _warn_if_set(where: str, table: Table, keys: tuple[str, ...], why: str) -> Iterator[str]:
    """Yield a warning for each of `keys` that `table` sets to other than its default."""
    for key in keys:
        if getattr(table, key) != keys_of(type(table))[key].default:
            yield f"{where}: `{key}` has no effect{why}"


def in_upstreams(config: Config) -> Iterator[str]:
    """Yield a warning for each key of an upstream that has no effect."""
    tables: dict[str, UpstreamKeys] = {table.name: table for table in config.file.upstreams}
    for name, table in (tables or config.file.providers).items():
        where, upstream = f"upstream {name!r}", config.upstreams[name]
        yield from _warn_if_set(where, table, UpstreamKeys.tuning, "")
        for key in ("request_compression", "websocket"):
            if isinstance(getattr(table, key), str):
                yield f"{where}: `{key}` has no effect as a string; use true or false"
        if table.websocket is True and not upstream.uses_websocket:
            yield f'{where}: `websocket` has no effect without kind = "responses"'
        yield from _for_translated_kinds(where, table, upstream)
        if upstream.is_pool and table.retry != Retry():
            yield f"{where}: `retry` has no effect, as a pool goes on to its next account"
        if upstream.kind != "anthropic" and upstream.key_header == "x_api_key":
            yield f"{where}: `x_api_key` has no effect, as this kind takes a bearer token"


def _for_translated_kinds(where: str, table: Table, upstream: Upstream) -> Iterator[str]:
    """Yield warnings if `table` sets `effort` or `service_tier` for an Anthropic upstream.

    Those keys apply only to requests that are translated into another protocol.
    """
    if upstream.kind == "anthropic":
        yield from _warn_if_set(
            where, table, ("effort", "service_tier"), ' with kind = "anthropic"'
        )


def in_routes(config: Config) -> Iterator[str]:
    """Yield a warning for each route, model or prefix that is shadowed or has an idle key."""
    for route in config.file.routes:
        where, model = entry("routes", route.model), config.models.get(public_id(route.model))
        if config.routes[public_id(route.model)] is not route:
            yield f"{where} has no effect the second time"
        if model and model.router:
            yield f"{where} has no effect, as that id has a router"
        yield from _for_translated_kinds(where, route, config.upstreams[route.provider])
    for model in config.file.models:
        if config.models[model.id] is not model:
            yield f"{entry('models', model.id)} has no effect the second time"
    prefixes = [rule.prefix for rule in config.file.route_prefixes]
    for at, prefix in enumerate(prefixes):
        if prefix.startswith(tuple(prefixes[:at])):
            yield f"{entry('route_prefixes', prefix)} has no effect, as an earlier prefix covers it"


def in_router(where: str, table: Routing) -> Iterator[str]:
    """Yield a warning for each key that has no effect in the router's table at `where`."""
    if isinstance(table, routers.Bounded):
        if not isinstance(table, routers.Escalation | routers.Advisor):
            yield from _warn_if_set(where, table, _FOR_HELD_TURNS, ", as this router holds no turn")
        if not table.judges:
            yield from _warn_if_set(where, table, _FOR_JUDGES, " without a `classifier`")
    if isinstance(table, routers.Advisor) and table.gate_trigger == "pattern":
        yield from _warn_if_set(where, table, ("gate_min_tool_results",), " with a pattern")
    if isinstance(table, routers.Prefill):
        yield from _warn_if_set(where, table, ("batch_size",), ", as prompts are read one by one")
