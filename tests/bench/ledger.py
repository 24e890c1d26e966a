"""A year's ledger: how long `shunt usage`, `shunt why`, a start and a migration take.

python -m tests.bench.ledger [--turns 500000] [--days 365]
"""

import argparse
import random
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from statistics import median

import trio
from msgspec.structs import replace

from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.ledger.queries import sum_some_days
from shunt_trio.ledger.rows import Names
from shunt_trio.ledger.store import Batch, Store, default_path
from shunt_trio.wire.hints import digest
from tests.routing.rig import FAILING, Rig, parsed
from tests.support import configs
from tests.support.process import SHUNT, run_shunt, scratch_env

CONFIG = configs.tiers("adaptive", **configs.TODAYS)
RUNS = 5


async def real_rows():
    """Rows as a gateway makes them. One in twenty has missed the cache."""
    rig, rows = Rig(CONFIG), []
    rig.gateway.saving.add = rows.append
    await rig.sources("", "Read", FAILING, f"{FAILING} Edit")
    await rig.subscriber(session="another")
    rows = [*rows * 4][:19]
    missed = deepcopy(rows[0])
    missed.entry.miss = Miss(
        Cause.EXPIRED, 100, 0.0001, "The cache expired in a pause of 9 minutes."
    )
    for row in (*rows, missed):
        row.split_bills(rig.gateway.runtime.config)
    return [*rows, missed]


def fill(home, kinds, turns, days):
    rng, store = random.Random(1), Store(default_path({"HOME": str(home)}), 1)
    store.prepare()
    start, done = time.time() - days * 86_400, 0
    while done < turns:
        session, length = digest(rng.randbytes(8)), min(rng.randrange(5, 200), turns - done)
        times = (start + n / turns * days * 86_400 for n in range(done, done + length))
        rows = [
            replace(row := rng.choice(kinds), session=session, entry=replace(row.entry, at=at))
            for at in times
        ]
        names = Names(name=rng.randbytes(4).hex(), project=f"project-{rng.randrange(12)}")
        store.write(Batch(rows, {session: names}, []), time.time())
        done += length
    sum_the_days(store)
    store.close()
    return names.name


def sum_the_days(store):
    """Do what a gateway does after its start, and then each hour."""
    config, since = parsed(CONFIG), 0
    while since is not None:
        since = sum_some_days(store, config, since)


def back_to_format_1(path):
    """Take out all that format 2 added."""
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            """DROP INDEX turns_by_session; DROP TABLE parts; DROP TABLE meters;
            DROP TABLE limit_use; DROP TABLE day_sums; PRAGMA user_version = 1"""
        )


def report_commands(home, commands, note=""):
    for command in commands:
        with socket.socket() as no_gateway:
            no_gateway.bind(("127.0.0.1", 0))
            bind = f"127.0.0.1:{no_gateway.getsockname()[1]}"
            runs = [timed(home, "--bind", bind, *command.split()) for _ in range(RUNS)]
        print(f"| `shunt {command}`{note} | {median(runs):.2f} |")


def timed(home, *arguments):
    began = time.perf_counter()
    subprocess.run([*SHUNT, *arguments], env=scratch_env(home), check=True, capture_output=True)
    return time.perf_counter() - began


async def starting(home):
    """Seconds to the first answer, and then for all of `/status`."""
    began = time.perf_counter()
    async with run_shunt(home, CONFIG) as shunt:
        await shunt.http.get("/health")
        ready = time.perf_counter()
        await shunt.http.get("/status")
        return ready - began, time.perf_counter() - ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=500_000)
    parser.add_argument("--days", type=int, default=365)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        session = fill(home, trio.run(real_rows), arguments.turns, arguments.days)
        path = default_path({"HOME": scratch})
        print(f"| {arguments.turns:,} turns, {path.stat().st_size / 1e6:.0f} MB | Seconds |")
        print("|---|--:|")
        accounting = [f"why {session}", "usage --by cause", "usage --since 400d --by cause"]
        by_others = [f"usage --since 400d --by {by}" for by in ("day", "project", "model")]
        report_commands(home, ["usage", *by_others, *accounting])
        starts, statuses = zip(*(trio.run(starting, home) for _ in range(RUNS)), strict=True)
        print(f"| Start to first answer | {median(starts):.2f} |")
        print(f"| All of `/status` | {median(statuses):.2f} |")
        back_to_format_1(path)
        report_commands(home, accounting, ", in format 1")
        began = time.perf_counter()
        with closing(Store(path, 1)) as store:
            store.prepare()
            migrated = time.perf_counter()
            sum_the_days(store)
        print(f"| Migration to format 2 | {migrated - began:.2f} |")
        print(f"| Summing its days, in the background | {time.perf_counter() - migrated:.2f} |")
        report_commands(home, accounting, ", migrated")


if __name__ == "__main__":
    main()
