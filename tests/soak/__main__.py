"""`make soak`: the fault harness at length, with the gateway's memory and files along the way."""

import argparse
import tempfile
from pathlib import Path

import trio

from tests.e2e.test_ledger import survives_kills
from tests.soak.harness import Soak
from tests.support.anthropic_api import Anthropic
from tests.support.upstream import Upstream

MAX_RESIDENT_MB = 120

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--turns", type=int, default=100_000)
parser.add_argument("--sessions", type=int, default=10_000)
parser.add_argument("--reloads", type=int, default=500)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--kills", type=int, default=200)
options = vars(parser.parse_args())
kills = options.pop("kills")
soak = Soak(**options, fault_share=0.1, flood_share=0.01)
with tempfile.TemporaryDirectory() as home:
    trio.run(soak.run, Path(home))

print("| Turns | Resident MB | Open files |\n|--:|--:|--:|")
for done, megabytes, files in soak.samples:
    print(f"| {done:,} | {megabytes:.0f} | {files} |")
print(*(f"{count:>8,} {outcome}" for outcome, count in soak.outcomes.most_common()), sep="\n")


async def kill_often(home):
    async with trio.open_nursery() as nursery:
        upstream = await nursery.start(Upstream(Anthropic()).serve)
        stored = await survives_kills(home, upstream, kills)
        print(f"{kills} kills left a whole store of {stored:,} turns")
        nursery.cancel_scope.cancel()


with tempfile.TemporaryDirectory() as home:
    trio.run(kill_often, Path(home))
if max(megabytes for _, megabytes, _ in soak.samples) > MAX_RESIDENT_MB:
    raise SystemExit(f"the gateway's memory passed {MAX_RESIDENT_MB} MB")
