"""Checks the rules that span several entries of a config.

`check` refuses a config that breaks one. `warnings` reports what is allowed but probably not meant,
and `notes` reports consequences that could surprise.
"""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator

from shunt_trio.config import no_effect, routers
from shunt_trio.config.address import Address, is_loopback
from shunt_trio.config.catalog import BUDGETED_AS, successor
from shunt_trio.config.errors import ConfigError, entry, nearest, unsupported
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import Routing, Stage, public_id
from shunt_trio.config.schema import Budget, File, Model
from shunt_trio.config.upstreams import REFUSED_PRESETS, Upstream


def check(config: Config) -> None:
    """Raise `ConfigError` if the config's entries conflict, or refer to something unusable."""
    for where, name in upstream_references(config.file):
        _check_upstream(config, where, name)
    for where, name in _codex_upstreams(config.file):
        if config.upstreams[name].kind != "responses":
            raise ConfigError(where, 'expected an upstream with kind = "responses"')
    auth = config.server.auth
    # A misspelt name would leave the token that was meant free to ask for anything.
    for name in auth.models.keys() - config.tokens.keys() if auth else ():
        problem = f"no token has this name{nearest(name, config.tokens)}"
        raise ConfigError(f"server.auth.models.{name}", problem)
    ids = Counter(model.id for model in config.file.models)
    for model in config.file.models:
        _check_model(config, model, is_repeated=ids[model.id] > 1)
    for where, table in routing_tables(config.file):
        _check_targets(config, where, table)


def check_exposure(config: Config, address: Address) -> None:
    """Raise `ConfigError` if other machines could reach `address` and no tokens are set."""
    if not config.tokens and not is_loopback(address.host):
        problem = f"missing; on {address} other machines could spend the gateway's keys"
        raise ConfigError("server.auth", problem)


def upstream_references(file: File) -> Iterator[tuple[str, str]]:
    """Yield the path of each key that names an upstream, with the name that it gives."""
    yield "server.default_provider", file.server.default_provider
    for model in file.models:
        for name in model.upstream_model or ():
            yield f"{entry('models', model.id)}.upstream_model", name
    for route in file.routes:
        yield f"{entry('routes', route.model)}.provider", route.provider
    for rule in file.route_prefixes:
        yield f"{entry('route_prefixes', rule.prefix)}.provider", rule.provider
    yield from _codex_upstreams(file)


def _codex_upstreams(file: File) -> Iterator[tuple[str, str]]:
    """Yield the key's path and the upstream's name for each `provider` of the Codex endpoint."""
    table = file.server.codex_endpoint
    if table:
        yield "server.codex_endpoint.provider", table.provider
        for route in table.routes:
            yield f"{entry('server.codex_endpoint.routes', route.model)}.provider", route.provider


def routing_tables(file: File) -> Iterator[tuple[str, Routing]]:
    """Yield the path and the table of every `[models.router]` and `[models.subagents]`."""
    for model in file.models:
        for key, table in (("router", model.router), ("subagents", model.subagents)):
            if table:
                yield f"{entry('models', model.id)}.{key}", table


def _check_upstream(config: Config, where: str, name: str) -> None:
    """Raise `ConfigError` at the key `where`, unless `name` is an upstream that can be used."""
    if name in config.unsupported:
        raise ConfigError(where, f"upstream {name!r} cannot be used: {config.unsupported[name]}")
    if name in config.upstreams:
        return
    if name in REFUSED_PRESETS:
        raise ConfigError(where, unsupported(name))
    known = f"expected one of {', '.join(config.upstreams)}{nearest(name, config.upstreams)}"
    raise ConfigError(where, f"no upstream is named {name!r}; {known}")


def _check_model(config: Config, model: Model, *, is_repeated: bool) -> None:
    """Raise `ConfigError` if a `[[models]]` entry's id or `upstream_model` cannot be used.

    `is_repeated` says that another entry has the same id.
    """
    where = entry("models", model.id)
    if model.upstream_model or model.is_routed:
        if is_repeated:
            raise ConfigError(f"{where}.id", "expected an id that no other entry has")
        if public_id(model.id) != model.id:
            raise ConfigError(f"{where}.id", "must not end in [1m]: that is cut from requests")
    if model.upstream_model and model.id in config.routes:
        raise ConfigError(f"{where}.upstream_model", "this id also has a [[routes]] entry")
    if len(model.upstream_model or ()) > 1 and not config.file.upstreams:
        problem = "failover needs [[upstreams]], as [providers.*] has no order"
        raise ConfigError(f"{where}.upstream_model", problem)


def _check_targets(config: Config, where: str, table: Routing) -> None:
    """Raise `ConfigError` if a router's target or judge is itself routed.

    A judge with a passthrough backend is refused too.
    """
    for target in (*table.answerers, *table.judges):
        model = config.models.get(public_id(target))
        if model and model.is_routed:
            problem = f"{target!r} has a router or an overlay itself; routing takes one hop only"
            raise ConfigError(where, problem)
    for judge in table.judges:
        for backend in config.chain(judge):
            if backend.is_passthrough:
                raise ConfigError(where, _judge_remedy(config, judge, backend.model))


def _judge_remedy(config: Config, judge: str, model: str) -> str:
    """Return the error for a judge behind a passthrough upstream, with the TOML that mends it."""
    taken = {*config.upstreams, *config.models, *config.routes}
    names = (f"judge-{number}" if number > 1 else "judge" for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    if config.file.upstreams:
        upstream = f"""[[upstreams]]
name = "{name}"
provider = "anthropic"
auth = {{ mode = "api_key", env = "JUDGE_KEY" }}"""
    else:
        upstream = f"""[providers.{name}]
kind = "anthropic"
base_url = "https://api.anthropic.com"
auth = "api_key"
api_key_env = "JUDGE_KEY"
api_key_header = "x_api_key\""""
    return f"""the judge {judge!r} is behind a passthrough upstream, but a judge never gets the \
caller's credential. Put a key in JUDGE_KEY, name the judge "{name}", and add:

{upstream}

[[routes]]
model = "{name}"
provider = "{name}"
upstream_model = {json.dumps(model, ensure_ascii=False)}"""


# Pure editing gives the strongest score that the efficient tier can have.
_STRONGEST_DESCENT = math.tanh(0.5)


def warnings(config: Config) -> list[str]:
    """Return the warnings about settings that are probably not meant. Each load logs them."""
    return list(dict.fromkeys([*_of_upstreams(config), *_of_models(config), *_of_routers(config)]))


def _of_upstreams(config: Config) -> Iterator[str]:
    """Yield warnings of ignored upstreams, unused variables and settings, and missing API keys."""
    for name, why in config.unsupported.items():
        yield f"upstream {name!r} is ignored: {why}"
    yield from config.unused_variables
    yield from no_effect.in_upstreams(config)
    yield from missing_keys(config)


def missing_keys(config: Config) -> Iterator[str]:
    """Yield a warning for each key that a route needs and no variable holds."""
    for _, name in upstream_references(config.file):
        for account in config.upstreams[name].accounts:
            if not account.key and not account.disabled:
                yield f"upstream {name!r}: {account.missing}"


def _of_models(config: Config) -> Iterator[str]:
    """Yield warnings of models that lead nowhere or may be hidden, and of unused route settings."""
    for model in config.models.values():
        where = entry("models", model.id)
        has_route = public_id(model.id) in config.routes
        if not (model.router or model.upstream_model or has_route):
            yield f"{where} has no `upstream_model`, router or exact route"
        if model.router and not model.id.startswith(("claude", "anthropic")):
            yield (
                f"{where}: Claude Code's /model may hide an id that does not start with"
                " `claude` or `anthropic`"
            )
    yield from no_effect.in_routes(config)


def _of_routers(config: Config) -> Iterator[str]:
    """Yield warnings of targets that match no route, and of doubtful or unused router settings."""
    default = config.server.default_provider
    for where, table in routing_tables(config.file):
        for target in (*table.answerers, *table.judges):
            if not config.explicit_chain(public_id(target)):
                yield f"{where}: {target!r} matches no route, so it goes to {default!r}"
        if table.tiers and table.tiers.capable == table.tiers.efficient:
            yield f"{where}: both tiers are the same model"
        if isinstance(table, Stage) and table.deescalate_threshold < table.confidence_threshold:
            yield f"{where}: `deescalate_threshold` is below `confidence_threshold`"
        yield from no_effect.in_router(where, table)


def notes(config: Config) -> Iterator[str]:
    """Yield the consequences of the config that could surprise. `shunt check` prints them."""
    if config.file.budget != Budget():
        yield from _budgeted_without_a_price(config)
    for where, table in routing_tables(config.file):
        for target in dict.fromkeys((*table.answerers, *table.judges)):
            for backend in config.chain(target):
                yield from _no_price(config, where, backend)
                if backend.loses_reasoning:
                    yield f'{where}: {backend} cannot reason with tools; use kind = "responses"'
        stage = table.stage if isinstance(table, routers.Auto) else table
        if isinstance(stage, Stage) and not _can_descend(stage):
            yield (
                f"{where}: with these thresholds a session that goes up stays up;"
                ' type = "adaptive" comes down again'
            )
        if isinstance(table, routers.Bounded):
            fate = _past_the_budget(table)
            if fate:
                calls = table.max_judge_calls
                yield f"{where}: after {calls} judge calls (`max_judge_calls`), {fate}"
        if isinstance(table, routers.Conditional) and any(
            rule.when.days or rule.when.time_between for rule in table.rules
        ):
            yield (
                f"{where}: its times are UTC{table.utc_offset_hours:+g} all year; a session that"
                " runs across a rule's boundary changes model, and loses its prompt cache"
            )


def successors(config: Config) -> Iterator[str]:
    """Yield a note for each Claude model in the config that a newer one could replace."""
    plain = [model.id for model in config.models.values() if not model.router]
    ids = (*sorted(config.targets), *plain, *config.routes)
    for model in dict.fromkeys(backend.model for id in ids for backend in config.chain(id)):
        newer = successor(model)
        if newer:
            yield f"{model} has a successor, {newer}, whose list prices are no higher"


def _no_price(config: Config, where: str, backend: Backend) -> Iterator[str]:
    """Yield a note if the catalog has no price for `backend`."""
    name = backend.priced_as
    known = config.catalog_entry(name)
    if known and known.is_priced:
        return
    note = (
        f"{where}: {name!r} has no price, so its cost is unknown; set"
        f" input_price and output_price under [catalog.{json.dumps(name)}]"
    )
    if config.file.budget != Budget() and _is_paid(backend.upstream):
        note += f". Until then a budget counts it as {BUDGETED_AS}"
    yield note


def _budgeted_without_a_price(config: Config) -> Iterator[str]:
    """Yield a note for each paid model without a price that is reached without a router."""
    file, codex = config.file, config.server.codex_endpoint
    ids = {model.id: "models" for model in file.models if not model.router}
    ids |= dict.fromkeys(config.routes, "routes")
    named = [
        (entry(section, id), backend)
        for id, section in ids.items()
        if id not in config.targets
        for backend in config.chain(id)
    ]
    # These take any id that a client asks for, and only Claude's prices are packaged.
    open_ended = [("server.default_provider", file.server.default_provider, "claude")]
    open_ended += [
        (entry("route_prefixes", r.prefix), r.provider, r.prefix) for r in file.route_prefixes
    ]
    if codex:
        open_ended.append(("server.codex_endpoint", codex.provider, ""))
        for route in codex.routes:
            backend = config.backend(route.provider, route.upstream_model or route.model)
            named.append((entry("server.codex_endpoint.routes", route.model), backend))
    for where, backend in named:
        if _is_paid(backend.upstream):
            yield from _no_price(config, where, backend)
    for where, name, prefix in open_ended:
        if _is_paid(config.upstreams[name]) and not config.backend(name, prefix).is_claude:
            yield f"{where}: a budget counts any model without a price as {BUDGETED_AS}"


def _is_paid(upstream: Upstream) -> bool:
    """Return whether an upstream is taken to bill by the token: it needs auth and is no plan."""
    return upstream.auth != "none" and not upstream.logins


def _can_descend(table: Stage) -> bool:
    """Return whether any signals could bring a session down again, with these thresholds."""
    return max(table.confidence_threshold, table.deescalate_threshold) <= _STRONGEST_DESCENT


def _past_the_budget(table: routers.Bounded) -> str | None:
    """Return a phrase for what happens once `max_judge_calls` is used up, if that matters."""
    match table:
        case routers.Classifying(classify_trigger="new_session"):
            return None
        case routers.Capability():
            return f"the rest of a session goes to {table.strong_target!r}"
        case routers.Custom():
            return f"the rest of a session goes to {table.groups[table.default_target][0]!r}"
        case routers.Escalation():
            return f"a session that has not moved up stays on {table.weak_target!r}"
        case routers.Pinned(classifier=routers.JudgeFallback()) | routers.Composite():
            return "only tool signals move the rest of a session"
    return None
