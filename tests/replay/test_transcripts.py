"""Transcripts give back the requests that the client made."""

import codecs
import copy
import json
import random
from pathlib import Path

import pytest

from shunt_trio.config.load import parse
from shunt_trio.replay.comparison import Comparison
from shunt_trio.replay.requests import SessionReader
from shunt_trio.replay.transcripts import MAX_LINE_BYTES, find_recordings
from tests.replay.scribe import START, Scribe, outline, session
from tests.support import configs
from tests.support.anthropic_streams import text, tool_use
from tests.support.conversation import tool_result

SAMPLE = Path(__file__).with_name("sample")


def read(*paths, show=lambda step: outline(step.history)):
    shown, skipped = [], 0
    for recording in find_recordings(paths, []):
        reader = SessionReader(recording, [])
        shown += map(show, reader.turns())
        skipped += reader.skipped_lines
    return shown, skipped


def histories(*paths):
    shown, skipped = read(*paths)
    assert not skipped
    return shown


def test_a_session_of_the_real_client_gives_the_histories_that_it_sent():
    sent = "you|Read|ok|Bash|error"
    assert histories(SAMPLE) == [
        "you",
        "you|Read|ok",
        sent,
        f"{sent}||you",
        f"{sent}||you|Agent|ok",
        f"{sent}||you|Agent|ok||",  # woken by its sub-agent, and not by a person
        "you||you",
        *("you", "you|Read|ok", sent),
    ]
    hints, _ = read(SAMPLE, show=lambda step: (step.hints.agent_type, step.hints.compacted))
    assert hints == [("", False)] * 6 + [("", True)] + [("Explore", False)] * 3


def test_results_that_arrive_while_an_answer_streams_are_one_batch(tmp_path):
    scribe = Scribe().say()
    for name in ("Read", "Bash"):
        scribe.answer(tool_use(name, name), id="one", output=len(scribe.lines))
        scribe.say([tool_result(name, failed=True)])
    scribe.answer().save(tmp_path)
    assert histories(tmp_path) == ["you", "you|Read Bash|error error"]
    assert read(tmp_path, show=lambda step: step.usage.output) == ([3, 100], 0)


def usages(path):
    return read(path, show=lambda step: step.usage)[0]


def test_the_last_line_of_an_answer_wins_even_if_it_reports_less(tmp_path):
    scribe = Scribe().say().answer(id="one", prompt=90_000, output=500)
    scribe.answer(id="one", prompt=30_000, cached=20_000, output=70)
    [usage] = usages(scribe.save(tmp_path))
    assert (usage.prompt, usage.cache_read, usage.output) == (30_000, 20_000, 70)


def test_a_last_line_that_reports_nothing_erases_nothing(tmp_path):
    scribe = Scribe().say().answer(id="one").answer(id="one", prompt=0, output=0)
    [usage] = usages(scribe.save(tmp_path))
    assert (usage.prompt, usage.output) == (21_000, 100)


@pytest.mark.parametrize(
    ("output", "stop_reason", "expected"),
    [(1, None, (2000, True)), (1, "end_turn", (1, False)), (2500, None, (2500, False))],
)
def test_only_a_placeholder_for_the_output_is_replaced_by_an_estimate(
    tmp_path, output, stop_reason, expected
):
    blocks = [
        {"type": "thinking", "thinking": "t" * 2000, "signature": "s" * 9000},
        text("x" * 2000),
        tool_use("Write", "a", content="c" * 3984),
    ]
    scribe = Scribe().say().answer(*blocks, output=output, stop_reason=stop_reason)
    [usage] = usages(scribe.save(tmp_path))
    assert (usage.output, usage.is_estimate) == expected


def queued(mode):
    return {"type": "queued_command", "commandMode": mode, "prompt": "Stop."}


@pytest.mark.parametrize(
    ("then", "batch"),
    [
        (lambda s: s.say("Not that."), "error you"),
        (lambda s: s.line("attachment", attachment=queued("prompt")), "error you"),
        (lambda s: s.line("attachment", attachment=queued("task-notification")), "error"),
        (lambda s: s.say("Task done.", origin={"kind": "task-notification"}), "error"),
        (lambda s: s.say("<system-reminder>Mind."), "error"),
        (lambda s: s.answer(text("API Error"), model="<synthetic>").say(), "error you"),
        (lambda s: s.line("progress", message="of a shape that is new"), "error"),
    ],
)
def test_only_a_person_makes_a_turn_human(tmp_path, then, batch):
    then(Scribe().say().play("Bash!")).answer().save(tmp_path)
    assert histories(tmp_path) == ["you", f"you|Bash|{batch}"]


def test_the_clients_text_beside_a_revealed_tool_is_not_a_persons(tmp_path):
    found = tool_result("a", [{"type": "tool_reference", "tool_name": "WebFetch"}])
    scribe = Scribe().say().answer(tool_use("ToolSearch", "a")).say([found, text("Loaded.")])
    assert histories(scribe.answer().save(tmp_path))[-1] == "you|ToolSearch|ok"


@pytest.mark.parametrize(("keeping", "history"), [(0, "you"), (2, "you|Bash|error")])
def test_a_compaction_restarts_the_history_with_what_it_preserved(tmp_path, keeping, history):
    Scribe().say().play("Read Bash!").compact(keeping).answer().save(tmp_path)
    assert histories(tmp_path) == ["you", "you|Read|ok", history]


def child_of(parent, **fields):
    return Scribe(parent.session, isSidechain=True, **fields)


@pytest.mark.parametrize("layout", ["folder", "beside", "inside", "inside, unnamed"])
def test_sub_agents_have_histories_of_their_own_wherever_they_are_kept(tmp_path, layout):
    parent = session("Task")
    children = {
        name: child_of(parent, **{} if "unnamed" in layout else {"agentId": name})
        .say()
        .play(name)
        .answer()
        for name in ("Grep", "Read")
    }
    if layout.startswith("inside"):
        pairs = zip(*(child.lines for child in children.values()), strict=True)
        parent.lines[2:2] = [line for pair in pairs for line in pair]
    else:
        folder = tmp_path / parent.session / "subagents" if layout == "folder" else tmp_path
        for name, child in children.items():
            child.save(folder, f"agent-{name}")
    parent.save(tmp_path)
    assert len(find_recordings([tmp_path], [])) == 1
    seen, _ = read(tmp_path, show=lambda step: (outline(step.history), step.hints.delegated))
    assert sorted(seen) == [
        ("you", False),
        ("you", True),
        ("you", True),
        ("you|Grep|ok", True),
        ("you|Read|ok", True),
        ("you|Task|ok", False),
    ]


@pytest.mark.parametrize("by_reference", [True, False])
def test_a_fork_starts_with_its_parents_history_and_does_not_pay_for_it(tmp_path, by_reference):
    parent = Scribe().say().play("Read Agent")
    fork = child_of(parent, agentId="f")
    if by_reference:
        fork.line("fork-context-ref", parentLastUuid=parent.lines[2]["uuid"])
        fork.line("assistant", message=parent.lines[3]["message"])
    else:
        fork.lines = parent.lines[:4]
    fork.say([*parent.lines[4]["message"]["content"], text("You are a fork.")]).answer()
    fork.save(tmp_path / parent.session / "subagents", "agent-f")
    path = parent.compact().answer().save(tmp_path)
    assert histories(path) == ["you", "you|Read|ok", "you", "you|Read|ok|Agent|ok you"]


@pytest.mark.parametrize("mark", ["requestSessionId", "forkedFrom", "sessionId"])
def test_a_resumed_session_does_not_pay_again_for_the_lines_that_it_copied(tmp_path, mark):
    first, second = session("Read"), Scribe()
    marks = {"sessionId": second.session} | {mark: first.session}
    second.lines = [line | marks for line in first.lines]
    first.save(tmp_path)
    second.say().answer().save(tmp_path)
    assert sorted(histories(tmp_path)) == ["you", "you|Read|ok", "you|Read|ok||you"]


def test_lines_that_are_written_twice_and_files_that_are_named_twice_count_once(tmp_path):
    scribe = session("Read").compact()
    scribe.lines += scribe.lines
    path = scribe.answer().save(tmp_path)
    (tmp_path / "link.jsonl").symlink_to(path)
    assert histories(tmp_path, path) == ["you", "you|Read|ok", "you"]


def test_the_clock_is_the_requests_and_never_runs_backwards(tmp_path):
    scribe = Scribe().say().line("api-request").wait(60).play("Read Read").wait(-50).answer()
    times, _ = read(scribe.save(tmp_path), show=lambda step: step.at - START)
    assert times == [0, 70, 70]


@pytest.mark.parametrize(
    ("scribe", "life"),
    [({}, 300), ({"ttl": "1h"}, 3600), ({"promptCacheRequested": "1h"}, 3600)],
)
def test_the_cache_lives_as_long_as_the_transcript_shows(tmp_path, scribe, life):
    assert read(session(**scribe).save(tmp_path), show=lambda step: step.cache_life) == ([life], 0)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b" \n\n\t"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"ok"', rb'"cut \ud83d"'),
        lambda data: data.replace(b'"ok"', b'"caf\xe9"'),
    ],
)
def test_a_file_that_was_saved_another_way_reads_the_same(tmp_path, resave):
    path = session("Read").save(tmp_path)
    path.write_bytes(resave(path.read_bytes()))
    assert histories(path) == ["you", "you|Read|ok"]


@pytest.mark.parametrize(
    "damage",
    [
        b'{"type":"assistant","message":{"id":"m',
        b"\x00\xff\xfe",
        b"[1]",
        b'{"level":"info"}',
        b'{"type":"user"}',
        b'{"type":"assistant","message":7}',
        pytest.param(b'{"type":"user","x":' + b"[" * 100_000, id="deep"),
        pytest.param(None, id="endless"),
    ],
)
def test_a_damaged_line_is_counted_and_costs_only_itself(tmp_path, damage):
    path = session("Read").save(tmp_path)
    first, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(b"\n".join([first, damage or b"x" * (MAX_LINE_BYTES + 9), rest]))
    assert read(path) == (["you", "you|Read|ok"], 1)


def test_an_answer_without_usage_is_counted_as_skipped_but_stays_in_the_history(tmp_path):
    scribe = session("Read")
    del scribe.lines[1]["message"]["usage"]
    assert read(scribe.save(tmp_path)) == (["you|Read|ok"], 1)


ODD = [None, True, -1, 1e308, 2**70, "", "\ud800", "a\0/..", "0001-01-01", "9999-12-31", [], {}]


def spots(value):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield value, key
        if isinstance(member, dict | list):
            yield from spots(member)


def mangled(lines, dice):
    lines = copy.deepcopy(lines)
    places = list(spots(lines))
    for holder, key in dice.sample(places, 30):
        other, name = dice.choice(places)
        holder[key] = dice.choice([*ODD, json.loads(json.dumps(other[name]))])
    encoded = [json.dumps(line).encode() for line in lines]
    for _ in range(4):
        line = dice.choice(encoded)
        cut = dice.randint(0, len(line))
        odd = dice.choice([line, line[:cut], line[:cut] + dice.randbytes(2) + line[cut:]])
        encoded.insert(dice.randrange(len(encoded)), odd)
    return b"\n".join(encoded)


@pytest.mark.slow
async def test_no_mangling_of_a_transcript_breaks_a_replay(tmp_path):
    config = parse(configs.tiers("adaptive") + configs.tiers("plan_execute", "plan"), {})
    main = Scribe().say().play("Read Bash!+Bash! Bash! text").compact(2).play("Edit Agent")
    fork = child_of(main).line("fork-context-ref", parentLastUuid=main.lines[2]["uuid"])
    main.lines += child_of(main).say().play("Read Bash!").lines
    main.line("attachment", attachment=queued("prompt")).line("api-request").answer()
    files = {main.save(tmp_path): main, fork.play("Read Read").save(tmp_path, "agent-f"): fork}
    turns = 0
    for seed in range(300):
        for path, scribe in files.items():
            path.write_bytes(mangled(scribe.lines, random.Random(seed)))
        for recording in find_recordings([tmp_path], []):
            steps = SessionReader(recording, []).turns()
            comparison = Comparison(config, list(config.models), keeps_rows=True)
            for tally in await comparison.add_session(steps) or ():
                assert tally.cost >= 0 and tally.baseline >= 0, seed
                turns += tally.turns
    assert turns > 1000


def test_a_declined_call_is_still_known_for_one(tmp_path):
    Scribe().say().call(("Edit", True, "declined"), ("Bash", True)).answer().save(tmp_path)
    [recording] = find_recordings([tmp_path], [])
    *_, last = SessionReader(recording, []).turns()
    assert [r.was_denied for r in next(last.history.latest_batches()).results] == [True, False]
