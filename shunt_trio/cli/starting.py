"""Making sure that a gateway is running, for the commands that launch a client."""

import shlex
from argparse import Namespace
from collections.abc import Iterator

from shunt_trio.cli import CommandError, complain, detached
from shunt_trio.cli.access import Access, NoGateway, Unreachable
from shunt_trio.cli.config_in_use import ask_for_config
from shunt_trio.cli.systemctl import SERVICE, SOCKET, has_units_for, systemctl
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location
from shunt_trio.config.resolved import Config
from shunt_trio.config.secrets import shown


def ensure_gateway(arguments: Namespace) -> Access:
    """Return the way to a running gateway that may be trusted with the client's credential.

    `Access.url` is its address, and `Access.headers` are what a client must send to it. If nothing
    listens at the config's address, a gateway is started there. Raises `CommandError` with the
    reason if there is none in the end.
    """
    access = Access.find(arguments)
    start_if_absent(access)
    return access


def start_if_absent(access: Access) -> None:
    """Return once a gateway answers. If none listens, start one where that is allowed."""
    try:
        access.greet()
    except NoGateway:
        if not access.may_start:
            raise
        start(access)
    else:
        if access.may_start:
            _check_config_in_use(access)


def _check_config_in_use(access: Access) -> None:
    """Refuse a gateway that lacks the config that the user named. If they named none, only warn.

    It may have been started days ago, and its config may send turns to other providers.
    """
    try:
        in_use = ask_for_config(access)
    except CommandError:  # it serves this user's turns, but shows them no status
        return
    location = access.location
    if in_use.is_at(location):
        return
    used = "the built-in config" if in_use.built_in else in_use.path
    problem = f"the gateway at {access.url} uses {used}, and not {location.path}"
    if location.required:
        switch = shlex.join(["shunt", "restart", *location.options])
        raise CommandError(
            f"{problem}. `{switch}` switches it, and --bind {access.address} uses it as it is"
        )
    complain(f"warning: {problem}; after `shunt stop`, the next one would use that")


def start(access: Access) -> None:
    """Start a gateway, with systemd if its units are installed, and wait until it answers."""
    if has_units_for(access.address):
        systemctl("start", SOCKET, SERVICE)
        access.greet()
        complain(f"started the gateway's service on {access.url}")
        return
    listener = detached.take_port(access.address)
    if listener is None:  # another command was quicker
        access.greet()
        return
    launch = detached.StartedGateway(access.location, listener)
    if not access.problem:
        for warning in shell_only_variables(detached.as_it_sees(access.location), access.config):
            complain(f"warning: {warning}")
    wait_for(launch, access)
    complain(f"started a gateway on {access.url}; `shunt stop` ends it")


def wait_for(launch: detached.StartedGateway, access: Access) -> None:
    """Return when the new gateway answers.

    If it gives up, this raises `CommandError` with the reason that it logged.
    """
    try:
        access.greet()
    except Unreachable as failure:
        raise CommandError(f"the gateway did not start: {launch.last_words() or failure}") from None


def shell_only_variables(alone: Location, in_shell: Config) -> Iterator[str]:
    """Yield a warning for each variable that the config needs and only this shell has.

    `alone` is the config's location with the variables of a gateway in the background, and
    `in_shell` is the config as it reads in this shell.
    """
    advice = (
        f"a gateway in the background does not see this shell's variables, so use {alone.env_path}"
    )
    try:
        config = alone.load()
    except ConfigError as error:
        yield f"{advice}: {error.problem}"
        return
    for name, upstream in config.upstreams.items():
        ours = in_shell.upstreams.get(name, upstream)
        if upstream.logins and ours.logins and upstream.logins.folder != ours.logins.folder:
            yield f"{advice} for XDG_STATE_HOME, or it will not find {ours.logins.folder}"
        for there, here in zip(upstream.accounts, ours.accounts, strict=False):
            if here.key and not there.key:
                yield f"{advice} for {shown(here.variable)}"
