"""What is allowed in a config but probably not meant, and what its owner should know."""

import math
from collections.abc import Iterator

from shunt_trio.config import routers
from shunt_trio.config.checks import routing_tables, upstream_references
from shunt_trio.config.errors import entry
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Stage, public_id
from shunt_trio.config.schema import Endpoint

# Pure editing gives the strongest score that the efficient tier can have.
_STRONGEST_DESCENT = math.tanh(0.5)


def warnings(config: Config) -> list[str]:
    """Logged at each load."""
    return list(dict.fromkeys([*_of_upstreams(config), *_of_models(config), *_of_routers(config)]))


def _of_upstreams(config: Config) -> Iterator[str]:
    for name, why in config.unsupported.items():
        yield f"upstream {name!r} is ignored: {why}"
    tables: dict[str, Endpoint] = {table.name: table for table in config.file.upstreams}
    for name, table in (tables or config.file.providers).items():
        for key in Endpoint.tuning:
            if getattr(table, key) is not None:
                yield f"upstream {name!r}: `{key}` has no effect"
    for _, name in upstream_references(config.file):
        for account in config.upstreams[name].accounts:
            if not account.key and not account.disabled:
                yield f"upstream {name!r}: {account.missing}"


def _of_models(config: Config) -> Iterator[str]:
    for model in config.models.values():
        where = entry("models", model.id)
        has_route = public_id(model.id) in config.routes
        if not (model.router or model.upstream_model or has_route):
            yield f"{where} has no `upstream_model`, router or exact route"
        if model.router and has_route:
            yield f"{entry('routes', model.id)} has no effect, as that id has a router"
        if model.router and "claude" not in model.id and "anthropic" not in model.id:
            yield f"{where}: Claude Code's /model hides an id without `claude` or `anthropic`"


def _of_routers(config: Config) -> Iterator[str]:
    default = config.server.default_provider
    for where, table in routing_tables(config.file):
        for target in (*table.answerers, *table.judges):
            if not config.explicit_chain(public_id(target)):
                yield f"{where}: {target!r} matches no route, so it goes to {default!r}"
        if table.tiers and table.tiers.capable == table.tiers.efficient:
            yield f"{where}: both tiers are the same model"
        if isinstance(table, Stage) and table.deescalate_threshold < table.confidence_threshold:
            yield f"{where}: `deescalate_threshold` is below `confidence_threshold`"


def notes(config: Config) -> Iterator[str]:
    """Consequences of the config that could surprise. `shunt check` prints them."""
    for where, table in routing_tables(config.file):
        stage = table.stage if isinstance(table, routers.Auto) else table
        if isinstance(stage, Stage) and not _can_descend(stage):
            yield (
                f"{where}: with these thresholds a session that goes up stays up;"
                ' type = "adaptive" comes down again'
            )
        if isinstance(table, routers.Bounded) and (fate := _past_the_budget(table)):
            yield f"{where}: after {table.max_judge_calls} judge calls (`max_judge_calls`), {fate}"


def _can_descend(table: Stage) -> bool:
    return max(table.confidence_threshold, table.deescalate_threshold) <= _STRONGEST_DESCENT


def _past_the_budget(table: routers.Bounded) -> str | None:
    match table:
        case routers.Classifying(classify_trigger="new_session"):
            return None
        case routers.Capability():
            return f"the rest of a session goes to {table.strong_target!r}"
        case routers.Custom():
            return f"the rest of a session goes to {table.groups[table.default_target][0]!r}"
        case routers.Escalation():
            return f"a session that has not moved up stays on {table.weak_target!r}"
        case routers.Pinning(classifier=routers.JudgeFallback()) | routers.Composite():
            return "only tool signals move the rest of a session"
    return None
