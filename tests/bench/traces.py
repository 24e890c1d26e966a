"""What each policy costs on real sessions, which are turned into transcripts and replayed.

    python -m tests.bench.traces FOLDER

The turns go through the server's own routers, its model of the prompt cache and its horizon for
keep-warm. The run fails if a turn with evidence and two recent failures is not served capable.

FOLDER has `.jsonl` files, of which `autonomous.jsonl` is taken to be unattended. A line is the main
conversation of one session. `at` is in seconds from `start`, and a call is its tool's name, whether
it failed (null if unanswered), and "declined" if it was refused:

    {"person": 0, "start": 1784009253, "turns": [{"at": 0, "human": true, "compacted": false,
     "prompt": 21000, "output": 90, "calls": [["Bash", false]]}]}

- Traces keep only an answer's tool calls, so a thinking block and a text block are added. A
  declined call gets the result that Claude Code writes for one. Plan mode and effort are not
  traced.
- Pacing takes the people with eight attended sessions or more, each on their real timeline, with
  the one-hour cache. Their two limits are a multiple of their own busiest windows on Opus alone. A
  window opens with its first turn, and a blocked turn is skipped.
- `--tune` tries 25 lines of room on half of the people, and reports the best on the other half. On
  the data of docs/cost.md, none gives more capable turns than the built-in line without blocking
  more.
"""

import argparse
import heapq
import itertools
import json
import math
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import trio
from msgspec.structs import replace

from shunt_trio.config.load import parse
from shunt_trio.cost import allowances
from shunt_trio.cost.allowances import Allowance
from shunt_trio.cost.prices import price
from shunt_trio.cost.subscription import Subscription
from shunt_trio.cost.wallet import LoginKind, Subscriber
from shunt_trio.replay.keep_warm import SimulatedKeepWarm
from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.simulation import Replayer
from shunt_trio.replay.transcripts import find_recordings
from shunt_trio.routing.base import Tier
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.signals import batch_failed, estimate
from shunt_trio.routing.state import State
from tests.replay.scribe import Scribe
from tests.support import configs
from tests.support.anthropic_streams import text, thinking
from tests.support.configs import OPUS, TODAYS

# Traces keep only tool calls. The other blocks matter only to the lookback without bookmarks.
OPENING = (thinking("Hm."), text("Next."))
MODEL = "claude-auto"
OPUS_ALONE = configs.tiers("adaptive", capable_target=OPUS, efficient_target=OPUS)
ADAPTIVE = configs.tiers("adaptive", **TODAYS)
AT_ANY_PRICE = configs.tiers("adaptive", pace="never", cheap_move_dollars=1e9, **TODAYS)
# name: (config, cache life, whether sessions are left open after their last turn, or None without
# keep-warm)
POLICIES = {
    "Keep-warm alone, sessions closed at once": (OPUS_ALONE, "5m", False),
    "Keep-warm alone, sessions left open": (OPUS_ALONE, "5m", True),
    "`adaptive`, five-minute cache": (ADAPTIVE, "5m", None),
    "The same with keep-warm, sessions closed at once": (ADAPTIVE, "5m", False),
    "The same with keep-warm, sessions left open": (ADAPTIVE, "5m", True),
    "`adaptive`, one-hour cache": (ADAPTIVE, "1h", None),
    "Moving up at any price, five-minute cache": (AT_ANY_PRICE, "5m", None),
    "Moving up at any price, one-hour cache": (AT_ANY_PRICE, "1h", None),
    "`stage_router`, five-minute cache": (configs.tiers(**TODAYS), "5m", None),
}
UNATTENDED = "autonomous"  # the name of that file
WINDOWS = {"5h": 5 * 3600, "7d": 7 * 86_400}
ENOUGH_SESSIONS = 8  # for a person to have a timeline


def read_traces(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def transcribe(turns, scribe, *, result="ok"):
    """Writes a trace's turns as if Opus had answered them, and read its cache where it could."""
    start, life, last = scribe.now, 3600 if scribe.ttl == "1h" else 300, None
    for turn in turns:
        scribe.now = start + turn["at"]
        if turn["compacted"]:
            scribe.compact()
        if turn["human"] or not scribe.lines:
            scribe.say()
        is_warm = last and not turn["compacted"] and turn["at"] - last["at"] <= life
        tokens = {key: turn[key] for key in ("prompt", "output")}
        tokens["cached"] = min(last["prompt"], turn["prompt"]) if is_warm else 0
        scribe.call(*turn["calls"], opening=OPENING, result=result, model=OPUS, **tokens)
        last = turn
    return scribe


def people_in(path, ttl, scratch):
    """Each person's recordings, oldest first."""
    people = defaultdict(list)
    for session in sorted(read_traces(path), key=lambda session: session["start"]):
        scribe = transcribe(session["turns"], Scribe(ttl=ttl, start=session["start"]))
        people[session["person"]] += find_recordings([scribe.save(scratch)], [])
    return list(people.values())


def replayer_of(text, keep_warm=None):
    config = parse(text, {})
    dispatcher = Dispatcher(config, State(), notes_baselines=False)
    return Replayer(config, dispatcher, MODEL, keep_warm), dispatcher.state


def cost_of(served, turn):
    return price(served.backend.prices, served.usage, turn.cache_life)


async def saving(people, config_text, is_left_open):
    """The sums of one policy. It has no keep-warm if `is_left_open` is None."""
    sums = Counter()
    for recordings in people:
        keep_warm = SimulatedKeepWarm()
        for recording in recordings:
            replayer, _ = replayer_of(config_text, None if is_left_open is None else keep_warm)
            for turn in SessionReader(recording, []).turns():
                served = await replayer.take(turn)
                is_on_opus = served.backend.model == OPUS
                sums.update(cost=cost_of(served, turn), turns=1, capable=is_on_opus)
                latest = itertools.islice(turn.history.latest_batches(), 5)
                is_failing = sum(map(batch_failed, latest)) >= 2
                if is_failing and estimate(served.entry().signals, 0.5).demands_capable:
                    sums.update(troubled=1, troubled_capable=is_on_opus)
            refreshes = keep_warm.end_session() if is_left_open else keep_warm.close_session()
            sums["cost"] += refreshes.cost
    return sums


async def timeline(recordings, config_text, limits):
    """One person's sessions, side by side as they ran, on a subscription with these limits."""
    replayer, state = replayer_of(config_text)
    state.keep_login_kind(b"", LoginKind.SUBSCRIPTION)
    readers = (SessionReader(recording, []).turns() for recording in recordings)
    ends, used, busiest, sums = dict.fromkeys(WINDOWS, 0), Counter(), Counter(), Counter()
    for turn in heapq.merge(*readers, key=lambda turn: turn.at):
        for name, seconds in WINDOWS.items():
            if turn.at >= ends[name]:  # a window opens with its first turn
                ends[name], used[name] = turn.at + seconds, 0
        sums["turns"] += 1
        if any(used[name] >= limits[name] for name in WINDOWS):
            sums["blocked"] += 1
            continue
        turn.hints = replace(turn.hints, is_login=True)
        served = await replayer.take(turn)
        sums["capable"] += served.tier is Tier.CAPABLE
        used.update(dict.fromkeys(WINDOWS, cost_of(served, turn)))
        busiest |= used
        windows = [Allowance(n, used[n] / limits[n], WINDOWS[n], ends[n]) for n in WINDOWS]
        state.keep_subscription(Subscriber("anthropic", b""), Subscription(windows))
    return sums, busiest


async def paced(people, config_text, multiple):
    """The shares of all their turns that are blocked, and that are on the capable tier."""
    sums = Counter()
    for recordings, busiest in people:
        limits = {name: multiple * dollars for name, dollars in busiest.items()}
        sums += (await timeline(recordings, config_text, limits))[0]
    return sums["blocked"] / sums["turns"], sums["capable"] / sums["turns"]


async def with_busiest_windows(people):
    endless = dict.fromkeys(WINDOWS, math.inf)
    return [
        (recordings, (await timeline(recordings, OPUS_ALONE, endless))[1])
        for recordings in people
        if len(recordings) >= ENOUGH_SESSIONS
    ]


async def print_savings(sets):
    baselines = {}
    print("| Saving (capable turns) |", " | ".join(sets), "|")
    for name, (config, ttl, is_left_open) in POLICIES.items():
        cells = []
        for traces, by_life in sets.items():
            # An unattended run is not kept warm after its last answer.
            stays_open = is_left_open and traces != UNATTENDED
            if (traces, ttl) not in baselines:
                baselines[traces, ttl] = await saving(by_life[ttl], OPUS_ALONE, None)
            alone, sums = baselines[traces, ttl], await saving(by_life[ttl], config, stays_open)
            assert sums["troubled"] == sums["troubled_capable"], (name, sums)
            cells.append(
                f"{1 - sums['cost'] / alone['cost']:.1%} ({sums['capable'] / sums['turns']:.0%})"
            )
        print(f"| {name} |", " | ".join(cells), "|")


async def print_pacing(people):
    print(f"\n| Limits ({len(people)} people) | Opus alone | Not paced, up at any price | Paced |")
    for multiple in (1.5, 1.0, 0.7):
        shares = [await paced(people, c, multiple) for c in (OPUS_ALONE, AT_ANY_PRICE, ADAPTIVE)]
        cells = (f"{blocked:.1%} blocked, {capable:.0%} capable" for blocked, capable in shares)
        print(f"| {multiple} |", " | ".join(cells), "|")


async def print_tuning(people):
    """Look for a better line of room on every other person, and try it on the rest."""
    usual = allowances.ROOM_AT_START, allowances.ROOM_GAINED

    async def results(line, half):
        allowances.ROOM_AT_START, allowances.ROOM_GAINED = line
        return [await paced(half, ADAPTIVE, multiple) for multiple in (1.5, 1.0, 0.7)]

    for tuned_on, tried_on in itertools.permutations((people[::2], people[1::2])):
        bar, best, most = await results(usual, tuned_on), usual, 0
        for line in itertools.product((0.05, 0.15, 0.25, 0.35, 0.45), (0.3, 0.45, 0.55, 0.7, 0.85)):
            pairs = list(zip(await results(line, tuned_on), bar, strict=True))
            gain = sum(new[1] - old[1] for new, old in pairs)
            if gain > most and all(new[0] <= old[0] for new, old in pairs):
                best, most = line, gain
        for line in (usual, best):
            cells = (f"{b:.1%} blocked, {c:.1%} capable" for b, c in await results(line, tried_on))
            print(f"| {line[0]} + {line[1]} x elapsed |", " | ".join(cells), "|")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tune", action="store_true", help="look for a better line of room")
    arguments = parser.parse_args()
    files = sorted(arguments.folder.glob("*.jsonl"))
    if not files:
        parser.error(f"{arguments.folder} has no .jsonl files")
    with tempfile.TemporaryDirectory() as scratch:
        sets = {
            path.stem: {ttl: people_in(path, ttl, Path(scratch)) for ttl in ("5m", "1h")}
            for path in files
        }
        attended = [each["1h"] for name, each in sets.items() if name != UNATTENDED]
        people = await with_busiest_windows(itertools.chain(*attended))
        if arguments.tune:
            await print_tuning(people)
        else:
            await print_savings(sets)
            await print_pacing(people)


if __name__ == "__main__":
    trio.run(main)
