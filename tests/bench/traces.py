"""What each policy saves on real sessions, which are turned into transcripts and replayed.

    python -m tests.bench.traces FOLDER [--models CAPABLE EFFICIENT]

FOLDER has `.jsonl` files with one session a line, as docs/cost.md describes them.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import trio

from shunt_trio.config.load import parse
from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.results import Tally
from shunt_trio.replay.simulation import replay_session
from shunt_trio.replay.transcripts import find_recordings
from shunt_trio.routing.base import Tier
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.signals import estimate
from shunt_trio.routing.state import State
from tests.replay.scribe import Scribe
from tests.support import configs
from tests.support.anthropic_streams import text, thinking
from tests.support.process import SHUNT, scratch_env

# Traces keep only tool calls. The other blocks matter only to the lookback without bookmarks.
OPENING = (thinking("Hm."), text("Next."))


def read_traces(path):
    return [json.loads(line)["turns"] for line in path.read_text().splitlines()]


def transcribe(turns, scribe, *, result="ok"):
    start = scribe.now
    for turn in turns:
        scribe.now = start + turn["at"]
        if turn["compacted"]:
            scribe.compact()
        if turn["human"] or not scribe.lines:
            scribe.say()
        calls, tokens = turn["calls"], {key: turn[key] for key in ("prompt", "output")}
        scribe.call(*calls, opening=OPENING, result=result, **tokens)
    return scribe


def shunt_replay(config, folder):
    path = folder / "shunt.toml"
    path.write_text(config)
    command = [*SHUNT, "replay", "--json", "--config", path, folder]
    report = json.loads(subprocess.check_output(command, env=scratch_env(folder)))
    assert not report["skipped_lines"]
    return report["routers"]


class WithoutBookmarks(Dispatcher):
    """No config gives this: a router that comes down as if it had bookmarks, and has none."""

    def bookmark(self, turn, decision):
        return None


async def replay_in_process(config, folder, dispatcher):
    config, tally, entries = parse(config, {}), Tally("claude-auto"), []
    for recording in find_recordings([folder], []):
        steps = SessionReader(recording, []).turns()
        [run] = await replay_session(
            config, dispatcher(config, State()), [tally.model], steps, keep_rows=True
        )
        tally.add(run)
        entries += [row.entry for row in run.rows]
    return tally.as_json(), entries


def measure(folder, capable, efficient):
    """Each policy's result, and the tiers of the turns whose signals called for capable."""
    targets = {"capable_target": capable, "efficient_target": efficient}
    adaptive = configs.tiers("adaptive", **targets)
    stage, with_bookmarks = shunt_replay(configs.tiers(id="stage", **targets) + adaptive, folder)
    [turned_off] = shunt_replay("server.cache_bookmarks = false\n" + adaptive, folder)
    heedless, _ = trio.run(replay_in_process, adaptive, folder, WithoutBookmarks)
    _, entries = trio.run(replay_in_process, adaptive, folder, Dispatcher)
    results = {
        "`stage_router`": stage,
        "`adaptive`": with_bookmarks,
        "`adaptive`, `cache_bookmarks = false`": turned_off,
        "Coming down regardless, without bookmarks": heedless,
    }
    return results, [e.tier for e in entries if estimate(e.signals, 0.5).demands_capable]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs=2, default=[configs.CAPABLE, configs.EFFICIENT])
    arguments = parser.parse_args()
    files = sorted(arguments.folder.glob("*.jsonl"))
    if not files:
        parser.error(f"{arguments.folder} has no .jsonl files")
    print("| Traces | Cache | Policy | Saving | Dearer sessions | Capable turns |")
    for path in files:
        for ttl in ("5m", "1h"):
            with tempfile.TemporaryDirectory() as scratch:
                for turns in read_traces(path):
                    scribe = Scribe(ttl=ttl)
                    transcribe(turns, scribe)
                    scribe.save(Path(scratch))
                results, demanded = measure(Path(scratch), *arguments.models)
            for policy, result in results.items():
                shares = (
                    1 - result["cost"] / result["baseline_cost"],
                    result["dearer_sessions"] / result["sessions"],
                    result["capable_turns"] / result["turns"],
                )
                cells = [path.stem, ttl, policy, *(f"{share:.2%}" for share in shares)]
                print("|", " | ".join(cells), "|")
            print(
                f"  {result['sessions']} sessions, {result['turns']} turns; of {len(demanded)} with"
                f" capable evidence, adaptive served {demanded.count(Tier.CAPABLE)} capable"
            )


if __name__ == "__main__":
    main()
