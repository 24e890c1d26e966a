"""`shunt usage`: what has been spent in a period."""

import os
from argparse import Namespace

from shunt_trio.cli.ledger_file import read_ledger
from shunt_trio.ledger.queries import Grouping
from shunt_trio.ledger.store import default_path
from shunt_trio.report.usage import read_usage, usage_lines
from shunt_trio.wire.rawjson import encode


def main(arguments: Namespace) -> None:
    """Print the period's use, as a table or as JSON."""
    since, by = arguments.since, Grouping(arguments.by)
    report = read_ledger(arguments, lambda store, config: read_usage(store, config, since, by))
    if arguments.json:
        print(encode(report).decode())
    elif report.rows or report.total.turns:
        print(*usage_lines(report, by), sep="\n")
    else:
        print(f"There are no turns that recent in {default_path(os.environ)}.")
