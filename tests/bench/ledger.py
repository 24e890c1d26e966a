"""A year's ledger: how long `shunt usage` and a start take.

python -m tests.bench.ledger [--turns 500000] [--days 365]
"""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import trio
from msgspec.structs import replace

from shunt_trio.ledger.rows import Names
from shunt_trio.ledger.store import Batch, Store, default_path
from shunt_trio.wire.hints import digest
from tests.routing.rig import FAILING, Rig
from tests.support import configs
from tests.support.process import SHUNT, run_shunt, scratch_env

CONFIG = configs.tiers("adaptive", **configs.TODAYS)
RUNS = 5


async def real_rows():
    rig, rows = Rig(CONFIG), []
    rig.gateway.saving.add = rows.append
    await rig.sources("", "Read", FAILING, f"{FAILING} Edit")
    await rig.subscriber(session="another")
    return rows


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
    store.close()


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
        fill(home, trio.run(real_rows), arguments.turns, arguments.days)
        size = default_path({"HOME": scratch}).stat().st_size
        print(f"| {arguments.turns:,} turns, {size / 1e6:.0f} MB | Seconds |\n|---|--:|")
        for since, by in [("7d", "day"), *(("400d", by) for by in ("day", "project", "model"))]:
            runs = [timed(home, "usage", "--since", since, "--by", by) for _ in range(RUNS)]
            print(f"| `shunt usage --since {since} --by {by}` | {median(runs):.2f} |")
        starts, statuses = zip(*(trio.run(starting, home) for _ in range(RUNS)), strict=True)
        print(f"| Start to first answer | {median(starts):.2f} |")
        print(f"| All of `/status` | {median(statuses):.2f} |")


if __name__ == "__main__":
    main()
