"""Rules that span entries. Each breach is a load error."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator

from shunt_trio.config.address import Address, is_loopback
from shunt_trio.config.errors import ConfigError, entry, nearest, unsupported
from shunt_trio.config.presets import REFUSED_PRESETS
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Routing, public_id
from shunt_trio.config.schema import File, Model


def check(config: Config) -> None:
    for where, name in upstream_references(config.file):
        _check_upstream(config, where, name)
    ids = Counter(model.id for model in config.file.models)
    for model in config.file.models:
        _check_model(config, model, is_repeated=ids[model.id] > 1)
    for where, table in routing_tables(config.file):
        _check_targets(config, where, table)


def check_exposure(config: Config, address: Address) -> None:
    if not config.tokens and not is_loopback(address.host):
        problem = f"missing; on {address} other machines could spend the gateway's keys"
        raise ConfigError("server.auth", problem)


def upstream_references(file: File) -> Iterator[tuple[str, str]]:
    yield "server.default_provider", file.server.default_provider
    for model in file.models:
        for name in model.upstream_model or ():
            yield f"{entry('models', model.id)}.upstream_model", name
    for route in file.routes:
        yield f"{entry('routes', route.model)}.provider", route.provider
    for rule in file.route_prefixes:
        yield f"{entry('route_prefixes', rule.prefix)}.provider", rule.provider


def routing_tables(file: File) -> Iterator[tuple[str, Routing]]:
    for model in file.models:
        for key, table in (("router", model.router), ("subagents", model.subagents)):
            if table:
                yield f"{entry('models', model.id)}.{key}", table


def _check_upstream(config: Config, where: str, name: str) -> None:
    if name in config.unsupported:
        raise ConfigError(where, f"upstream {name!r} cannot be used: {config.unsupported[name]}")
    if name in config.upstreams:
        return
    if name in REFUSED_PRESETS:
        raise ConfigError(where, unsupported(name))
    known = f"expected one of {', '.join(config.upstreams)}{nearest(name, config.upstreams)}"
    raise ConfigError(where, f"no upstream is named {name!r}; {known}")


def _check_model(config: Config, model: Model, *, is_repeated: bool) -> None:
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
    for target in (*table.answerers, *table.judges):
        model = config.models.get(public_id(target))
        if model and model.is_routed:
            problem = f"{target!r} has a router or an overlay itself; routing takes one hop only"
            raise ConfigError(where, problem)
    for judge in table.judges:
        for hop in config.chain(judge):
            if hop.is_passthrough:
                raise ConfigError(where, _judge_remedy(config, judge, hop.backend))


def _judge_remedy(config: Config, judge: str, backend: str) -> str:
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
upstream_model = {json.dumps(backend, ensure_ascii=False)}"""
