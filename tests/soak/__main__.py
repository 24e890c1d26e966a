"""`make soak`: the fault harness at length, with the gateway's memory and files along the way."""

import argparse
import tempfile
from pathlib import Path

import trio

from tests.soak.harness import Soak

MAX_RESIDENT_MB = 120

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--turns", type=int, default=100_000)
parser.add_argument("--sessions", type=int, default=10_000)
parser.add_argument("--reloads", type=int, default=500)
parser.add_argument("--seed", type=int, default=1)
soak = Soak(**vars(parser.parse_args()), fault_share=0.1, flood_share=0.01)
with tempfile.TemporaryDirectory() as home:
    trio.run(soak.run, Path(home))

print("| Turns | Resident MB | Open files |\n|--:|--:|--:|")
for done, megabytes, files in soak.samples:
    print(f"| {done:,} | {megabytes:.0f} | {files} |")
print(*(f"{count:>8,} {outcome}" for outcome, count in soak.outcomes.most_common()), sep="\n")
if max(megabytes for _, megabytes, _ in soak.samples) > MAX_RESIDENT_MB:
    raise SystemExit(f"the gateway's memory passed {MAX_RESIDENT_MB} MB")
