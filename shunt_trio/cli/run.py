"""`shunt run`: runs the gateway in this process."""

import os
import shlex
import socket
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from shunt_trio import __version__
from shunt_trio.cli import CommandError
from shunt_trio.cli.access import claude_command
from shunt_trio.clock import RunningTime
from shunt_trio.config.address import DETACHED_SOCKET, Address, is_loopback
from shunt_trio.config.checks import check_exposure
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.folders import state_folder
from shunt_trio.config.load import Location
from shunt_trio.config.owner_secret import OwnerCheck
from shunt_trio.config.resolved import Config
from shunt_trio.ledger.store import default_path
from shunt_trio.net import peer
from shunt_trio.prefill.predictors import Predictors, load_predictors
from shunt_trio.report.log import log, log_to_stderr
from shunt_trio.report.log_file import log_path
from shunt_trio.server import process
from shunt_trio.server.broken_config import BrokenConfig
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.reload import Reloader
from shunt_trio.server.systemd import Supervisor
from shunt_trio.text import printable


class _Loaded(NamedTuple):
    revision: object  # of the files, from before they were read
    config: Config
    predictors: Predictors


def main(arguments: Namespace) -> None:
    """Serve until stopped: in the terminal, on systemd's socket, or detached."""
    supervisor = Supervisor(os.environ)
    detached = _detached_socket()
    for_journal = supervisor.is_journal(2)
    log_file = log_path(os.environ, detached.getsockname()[1]) if detached else None
    log_to_stderr(for_journal=for_journal, file=log_file)
    try:
        _run(arguments, supervisor, detached)
    except (CommandError, ConfigError) as error:
        supervisor.notify(f"STATUS=cannot start: {printable(str(error).splitlines()[0], 2000)}")
        if not for_journal:
            raise
        log.error("cannot start: %s", error)
        sys.exit(1)


def _detached_socket() -> socket.socket | None:
    """Return the socket that was handed over by the command that started this gateway, if any."""
    descriptor = os.environ.get(DETACHED_SOCKET)
    return socket.socket(fileno=int(descriptor)) if descriptor else None


def _run(arguments: Namespace, supervisor: Supervisor, detached: socket.socket | None) -> None:
    """Load the config, get the listening sockets, and serve on them until stopped."""
    inherited = supervisor.inherited_sockets()
    bind = _most_exposed(inherited) if inherited else arguments.bind
    location = Location.find(arguments.config, os.environ, bind)
    loaded = _load_or_wait(location, inherited, supervisor) if inherited else _load(location)
    if loaded is None:
        return
    revision, config, predictors = loaded
    sockets = inherited or [detached or _listen(Address.parse(config.server.bind))]
    check_exposure(config, _most_exposed(sockets))
    gateway = Gateway(
        config,
        _most_exposed(sockets),
        knows_users=peer.is_possible(),
        owner_secret=None if peer.is_possible() else OwnerCheck(os.environ),
        predictors=predictors,
    )
    gateway.shutdown.listener = None if inherited else sockets[0]
    with suppress(ConfigError):  # there is no home folder
        gateway.project_pins.open(state_folder(os.environ))
    reloader = Reloader(gateway, location, supervisor, revision)
    process.tune()
    store = default_path(os.environ) if config.server.ledger else None
    gateway.claude_command = _claude_command(gateway, location)
    serving = (gateway, sockets, reloader, supervisor, _greeting(gateway, location), store)
    trio.run(process.serve, *serving, clock=RunningTime())


def _load(location: Location) -> _Loaded:
    """Read the config file, and return it with its revision and the predictors that it needs."""
    revision, config = location.revision(), location.load()
    return _Loaded(revision, config, load_predictors(config, location.path, say=log.info))


def _load_or_wait(
    location: Location, sockets: list[socket.socket], supervisor: Supervisor
) -> _Loaded | None:
    """Load the config, waiting for it to be mended if need be. None means stop instead."""
    try:
        return _load(location)
    except ConfigError as error:
        stand_in = BrokenConfig(partial(_load, location), supervisor)
        return trio.run(stand_in.serve, sockets, error, clock=RunningTime())


def _listen(address: Address) -> socket.socket:
    """Return a socket that listens on `address`, or raise `CommandError` with the reason."""
    try:
        return address.listen()
    except OSError as error:
        raise CommandError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None


def _most_exposed(sockets: list[socket.socket]) -> Address:
    """Return the address of a socket that is not on loopback, or else that of the first."""
    if any(each.family not in (socket.AF_INET, socket.AF_INET6) for each in sockets):
        raise CommandError("the socket unit must listen on a TCP address")
    addresses = (Address(*each.getsockname()[:2]) for each in sockets)
    return min(addresses, key=lambda address: is_loopback(address.host))


def _claude_command(gateway: Gateway, location: Location) -> str:
    """Return the command that reaches this gateway. It has `--bind` only if it needs that."""
    is_as_in_file = False
    with suppress(ConfigError):
        in_file = replace(location, bind=None).load() if location.bind else gateway.runtime.config
        is_as_in_file = gateway.listening == Address.parse(in_file.server.bind)
    command = claude_command(replace(location, bind=None if is_as_in_file else gateway.listening))
    return printable(shlex.join(command), 5000)


def _greeting(gateway: Gateway, location: Location) -> list[str]:
    """Return the lines that the gateway logs when it starts."""
    url, path = gateway.listening.url, location.path
    lines = [
        f"config: built in, until {path} exists" if location.is_built_in else f"config: {path}",
        f"shunt {__version__} is listening on {url} as process {os.getpid()}",
        f"to use it, run this in your project: {gateway.claude_command}",
    ]
    nearby = Path("shunt.toml")
    if os.access(nearby, os.F_OK) and nearby.resolve() != path.resolve():
        lines.insert(1, "./shunt.toml is not in use; to use it, pass --config shunt.toml")
    return lines
