"""`shunt log`: shows the end of the gateway's log."""

import os
from argparse import Namespace

from shunt_trio.cli import CommandError
from shunt_trio.cli.access import Access
from shunt_trio.cli.programs import become, users_environment
from shunt_trio.cli.systemctl import SERVICE, has_units_for
from shunt_trio.report.log_file import log_path

LINES_SHOWN = "200"


def main(arguments: Namespace) -> None:
    """Show the end of the gateway's log, from systemd's journal or from the log file."""
    address = Access.find(arguments).address
    if has_units_for(address):
        follow = ["--follow"] if arguments.follow else []
        options = ["--user-unit", SERVICE, "--no-pager", "--lines", LINES_SHOWN, *follow]
        become("journalctl", options, users_environment())
    path = log_path(os.environ, address.port)
    if not path.exists():
        raise CommandError(f"there is no log at {path} yet; `shunt run` logs to its own terminal")
    follow = ["-F"] if arguments.follow else []  # by name, since a full log is replaced
    become("tail", ["-n", LINES_SHOWN, *follow, str(path)], users_environment())
