"""How `shunt usage` and `shunt why` read the ledger without a gateway."""

import os
import sqlite3
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from shunt_trio.cli import CommandError
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location, parse
from shunt_trio.config.resolved import Config
from shunt_trio.ledger.database import TROUBLE, Mode
from shunt_trio.ledger.store import Store, default_path

T = TypeVar("T")

LOCK_SECONDS = 1


def read_ledger(arguments: Namespace, work: Callable[[Store, Config], T]) -> T:
    """Return what `work` reads from the ledger, which is empty if there is no file.

    First, turns that had no price are given one if the config now has it. The file's format is
    left as it is, because a gateway of an earlier release may still be running.
    """
    path = default_path(os.environ)
    try:
        config, is_own_config = Location.find(arguments.config, os.environ).load(), True
    except ConfigError:  # what was spent can be told without it
        config, is_own_config = parse("", {}), False
    try:
        if not path.exists():
            with closing(Store(None, 0)) as store:
                return work(store, config)
        if is_own_config:
            # Turns that stay without a price are counted as such.
            with (
                suppress(sqlite3.OperationalError),
                closing(Store(path, LOCK_SECONDS, Mode.EXISTING)) as store,
            ):
                store.price_all(config)
        return Store.read(path, LOCK_SECONDS, lambda store: work(store, config))
    except TROUBLE as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
