"""`shunt stop`: stops the gateway, after its running turns."""

from argparse import Namespace

from shunt_trio.cli.access import Access
from shunt_trio.cli.stopping import (
    end_gateway,
    is_listening,
    naming_a_hung_gateway,
    wait_for_free_port,
)
from shunt_trio.cli.systemctl import SERVICE, SOCKET, has_units_for, systemctl
from shunt_trio.wire.stop import When


def main(arguments: Namespace) -> None:
    """Stop the gateway, whoever started it, and return when its port is free."""
    access = Access.find(arguments)
    was_running = is_listening(access)
    if has_units_for(access.address):
        systemctl("stop", SOCKET, SERVICE)  # the socket too, or the next request would start it
    if is_listening(access):
        with naming_a_hung_gateway(access):
            access.version()  # whatever else may listen there is not ours to stop
        end_gateway(access, When.AFTER_RUNNING_TURNS)
        wait_for_free_port(access)
    print(f"{'stopped the gateway' if was_running else 'no gateway is running'} on {access.url}")
