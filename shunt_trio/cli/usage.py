"""`shunt usage`"""

import os
import sqlite3
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import astuple

from shunt_trio.cli import Failure
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location
from shunt_trio.ledger.store import Store, Use, default_path
from shunt_trio.text import aligned, counted, dollars
from shunt_trio.wire.rawjson import encode

LOCK_SECONDS = 5


def main(arguments: Namespace) -> None:
    path, rows = default_path(os.environ), []
    try:
        if path.exists():
            with closing(Store(path, LOCK_SECONDS)) as store:
                store.prepare()
                # The rows that stay without a price are counted as such.
                with suppress(ConfigError, sqlite3.OperationalError):
                    config = Location.find(arguments.config, os.environ).load()
                    while store.price_some(config):
                        pass
                rows = store.use(arguments.since, arguments.by)
    except (sqlite3.Error, OSError) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if arguments.json:
        print(encode({"rows": rows}).decode())
    elif rows:
        print(*_table(arguments.by, rows), sep="\n")
    else:
        print(f"There are no turns that recent in {path}.")


def _table(by: str, rows: list[Use]) -> Iterator[str]:
    total = Use("total")
    for row in rows:
        total.add(astuple(row)[1:])
    table = [[by, "turns", "paid", "subscription", "unpriced turns"]]
    for row in [*rows, total]:
        amounts = (dollars(amount) if amount else "-" for amount in (row.paid, row.subscription))
        table.append([row.key or "(none)", f"{row.turns:,}", *amounts, f"{row.unpriced_turns:,}"])
    columns = 5 if total.unpriced_turns else 4
    yield from aligned([line[:columns] for line in table], "<>>>>"[:columns])
    if total.subscription:
        yield "\nSubscription use is at list prices. You do not pay it."
    if total.estimated_turns:
        yield (
            f"\nThe tokens of {counted(total.estimated_turns, 'turn')} are an estimate: the"
            " answer was cut short, or did not report them."
        )
    if total.refresh_cost and by != "model":
        yield (
            f"\nKeep-warm's refreshes cost {dollars(total.refresh_cost)} of what was paid, and"
            f" spared about {dollars(total.refresh_spared)} of cache writes."
        )
