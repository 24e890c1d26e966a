"""`shunt restart`: replaces the running gateway with this version, without refusing a turn."""

from argparse import Namespace

from msgspec.structs import replace

from shunt_trio import __version__
from shunt_trio.cli import CommandError, complain, detached
from shunt_trio.cli.access import Access, NoGateway
from shunt_trio.cli.config_in_use import ConfigInUse, ask_for_config
from shunt_trio.cli.starting import start, wait_for
from shunt_trio.cli.stopping import end_gateway, naming_a_hung_gateway, wait_for_free_port
from shunt_trio.cli.systemctl import SERVICE, SOCKET, has_units_for, systemctl
from shunt_trio.config.address import Address
from shunt_trio.config.checks import missing_keys
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location
from shunt_trio.wire.stop import When

_LEFT_RUNNING = "so the running gateway was left as it is"


def main(arguments: Namespace) -> None:
    """Replace the running gateway with one of this version, or start one if none is running."""
    access = Access.find(arguments)
    has_units = has_units_for(access.address)
    try:
        with naming_a_hung_gateway(access):
            in_use = ask_for_config(access)
    except NoGateway:
        if has_units:
            systemctl("restart", SOCKET, SERVICE)  # they may still be on an earlier address
        elif access.location.bind or not access.config.server.auto_start:
            raise  # the port may be meant for a tunnel that is down
        start(access)
        return

    when = When.NOW if arguments.now else When.IDLE
    if has_units:
        _restart_service(access, in_use, when)
    else:
        _restart_detached(access, in_use, when)
    version = access.version()
    print(f"restarted the gateway on {access.url}, as version {version}")
    if version != __version__:
        complain(
            f"warning: the service runs another installation than this one, which is {__version__}."
            " `shunt service install --force` changes that"
        )


def _restart_service(access: Access, in_use: ConfigInUse, when: When) -> None:
    """Stop the gateway, and have systemd start the next one."""
    if in_use.error:
        raise CommandError(f"the config is broken, {_LEFT_RUNNING}: {in_use.error}")
    listener = end_gateway(access, when)
    if listener:  # it was started before the units were installed
        listener.close()
        wait_for_free_port(access)
        systemctl("restart", SOCKET, SERVICE)  # they may be running on an earlier address
    else:  # not `restart`: a waiting request may have had systemd start the new gateway already
        systemctl("start", SOCKET, SERVICE)


def _restart_detached(access: Access, in_use: ConfigInUse, when: When) -> None:
    """Stop the gateway, and start the next one in the background on the same socket."""
    location = _next_location(access, in_use)
    address = _check_that_it_would_serve(location, in_use)
    listener = end_gateway(access, when)
    if listener and Address(*listener.getsockname()[:2]) != address:  # `bind` has been edited
        listener.close()
        wait_for_free_port(access)
        listener = detached.take_port(address)
    if listener:  # if not, a socket unit of the user's own holds the port, and starts the next one
        wait_for(detached.StartedGateway(location, listener), access)


def _next_location(access: Access, in_use: ConfigInUse) -> Location:
    """Return the config for the next gateway: the running one's, unless the user names another."""
    location = access.location
    if location.required or in_use.built_in or in_use.is_at(location):
        return location
    return replace(location, path=in_use.file, required=True, bind=access.address)


def _check_that_it_would_serve(location: Location, in_use: ConfigInUse) -> Address:
    """Return the next gateway's address. Raise if it would fail where the running one serves."""
    alone = detached.as_it_sees(location)
    try:
        config = alone.load()
    except ConfigError as error:
        raise CommandError(f"a new gateway would not start, {_LEFT_RUNNING}: {error}") from None
    # A gateway that was started in a terminal has the keys of that shell.
    lost = [key for key in missing_keys(config) if key not in in_use.warnings]
    if lost and in_use.is_at(location):
        raise CommandError(
            f"a new gateway would lack a key, {_LEFT_RUNNING}: {lost[0]}. A gateway in the"
            f" background takes keys from {location.env_path} alone"
        )
    return Address.parse(config.server.bind)
