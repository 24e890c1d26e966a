"""The time and memory of `shunt replay`, as the sessions grow in number and in length.

    python -m tests.bench.replay FOLDER [--megabytes 1000] [--result-bytes 4000]

FOLDER is that of `tests.bench.traces`. Its sessions are repeated up to each size, with filler for
the text of results, and replayed under the built-in config.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

from tests.bench.traces import read_traces, transcribe
from tests.replay.scribe import Scribe
from tests.support.process import SHUNT, scratch_env

FILLER = '    total += price("naïve", quantity)  # a line of source\n'
CONTEXT = {"userType": "external", "cwd": "/project", "version": "2.1.358", "gitBranch": "main"}


def generate(folder, traces, size, result_bytes, *, as_one):
    result = FILLER * (result_bytes // len(FILLER))
    scribe, written = Scribe(**CONTEXT), 0
    for turns in itertools.cycle(traces):
        if written >= size:
            return
        scribe = Scribe(scribe.session if as_one else None, start=scribe.now + 60, **CONTEXT)
        with (folder / f"{scribe.session}.jsonl").open("a") as file:
            written += file.write(transcribe(turns, scribe, result=result).dump())


def timed(folder, *options):
    """GNU time, as a child of this process would inherit its peak of memory."""
    command = ["time", "-f", "%U %S %M", *SHUNT, "replay", "--json", folder, *options]
    started = time.perf_counter()
    done = subprocess.run(command, env=scratch_env(folder), capture_output=True, check=True)
    seconds = time.perf_counter() - started
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    [router] = json.loads(done.stdout)["routers"]
    return (
        f"{router['sessions']:,} | {router['turns']:,} | {seconds:.1f} s | {user + system:.1f} s"
        f" | {kilobytes * 1024 / 1e6:.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--result-bytes", type=int, default=4000)
    arguments = parser.parse_args()
    traces = [
        t["turns"] for path in sorted(arguments.folder.glob("*.jsonl")) for t in read_traces(path)
    ]
    if not traces:
        parser.error(f"{arguments.folder} has no traces")
    most = arguments.megabytes
    print("| Transcripts | Sessions | Turns | Wall | CPU | Peak memory |")
    for megabytes, as_one in itertools.product((most // 10, most), (False, True)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            generate(folder, traces, megabytes * 10**6, arguments.result_bytes, as_one=as_one)
            print(f"| {megabytes} MB | {timed(folder)} |", flush=True)
            if megabytes == most and not as_one:
                print(f"| the same, `--html` | {timed(folder, '--html', folder / 'page.html')} |")


if __name__ == "__main__":
    main()
