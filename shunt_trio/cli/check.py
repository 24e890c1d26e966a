"""`shunt check`: tests the config offline, and shows where each model id goes."""

import os
from argparse import Namespace

from shunt_trio.cli import complain, no_router
from shunt_trio.config import checks
from shunt_trio.config.load import Location
from shunt_trio.config.offer import Offer
from shunt_trio.config.resolved import Config
from shunt_trio.config.upstreams import Upstream
from shunt_trio.prefill.predictors import load_predictors
from shunt_trio.routing.base import Source
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from shunt_trio.text import printable


def main(arguments: Namespace) -> None:
    """Load the config, and print where each id goes, with any warnings and notes."""
    location = Location.find(arguments.config, os.environ)
    config = location.load()
    load_predictors(config, location.path, say=complain)  # as a start would; it runs no model
    routers = Dispatcher(config, State()).routers
    built_in = "built in, as there is no " if location.is_built_in else ""
    lines = [f"config ok: {built_in}{location.path}"]
    for model in config.models | config.routes:
        if model not in routers:
            lines.append(f"  {model} -> {_chain(config, model)}")
            continue
        default = routers[model].default
        if default.source is Source.NOOP:
            lines.append(f"  {model} -> an empty answer ({default.source})")
        else:
            chain = _chain(config, default.target)
            lines.append(f"  {model} -> {default.target} ({default.source}) -> {chain}")
            table = config.models[model].router
            for other in dict.fromkeys(table.answerers if table else ()):
                if other != default.target:
                    lines.append(f"  {'or':>{len(model)}} -> {other} -> {_chain(config, other)}")
    lines += [f"  {rule.prefix}* -> {rule.provider}" for rule in config.file.route_prefixes]
    lines.append(f"  any other id -> {config.server.default_provider}")
    warnings = checks.warnings(config)
    for upstream in config.upstreams.values():
        if upstream.is_pool:
            names, problems = _pool(upstream)
            lines.append(f"  {upstream.name} pools {', '.join(names) or 'nothing yet'}")
            warnings += [f"upstream {upstream.name!r}: {problem}" for problem in problems]
    lines += [f"warning: {text}" for text in warnings]
    if not Offer.of(config, None).routers:
        lines.append(f"note: {no_router.advice(location)}")
    lines += [f"note: {text}" for text in (*checks.notes(config), *checks.successors(config))]
    print("\n".join(printable(line, 1000) for line in lines))


def _chain(config: Config, model: str) -> str:
    """Return the backends of `model` as text, in the order in which they are tried."""
    return ", then ".join(map(str, config.chain(model)))


def _pool(upstream: Upstream) -> tuple[list[str], list[str]]:
    """Return the names of a pool's usable accounts, and the problem of each unusable login."""
    # Imported here because these bring trio, which most configs can be checked without.
    from shunt_trio.upstream.accounts import accounts_of
    from shunt_trio.upstream.plan.files import LoginFile

    names, problems = [], []
    for name in (account.name for account in accounts_of(upstream) if not account.disabled):
        problem = LoginFile(upstream.logins.folder, name).problem() if upstream.logins else None
        if problem:
            problems.append(problem)
        else:
            names.append(name)
    return names, problems
