import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.config.vocabulary import ToolSemantics, Vocabulary
from shunt_trio.routing.signals import Signals, extract
from shunt_trio.wire.message import History, read_messages
from tests.routing.rig import Rig
from tests.support.anthropic_streams import tool_use
from tests.support.configs import CAPABLE, EFFICIENT, tiers
from tests.support.conversation import assistant, history, tool_result, user


def signals_of(messages, window=3, **semantics):
    read = History(read_messages(json.dumps(messages).encode()))
    return extract(read, window, Vocabulary(ToolSemantics(**semantics)))


@pytest.mark.parametrize(
    ("notation", "signals", "score", "route"),
    [
        ("Read Grep Read", (7, 0, 0, 0, 0), 0, (EFFICIENT, "fall_open")),
        ("Read Grep Read Read", (9, 0, 0, 1, 0), 0.4621, (EFFICIENT, "fall_open")),
        ("Bash Bash Bash Bash", (9, 0, 1, 0, 0), 0.4621, (EFFICIENT, "fall_open")),
        ("Read Bash! Read", (7, 0.7, 0, 0, 0), 0.4621, (EFFICIENT, "fall_open")),
        ("Read Read Bash! Read", (9, 0.7, 0, 1, 0), 0.7616, (CAPABLE, "dimensions")),
        ("Bash Bash Bash Bash!", (9, 0.7, 1, 0, 0), 0.7616, (CAPABLE, "dimensions")),
        ("Read Read Edit Bash!", (9, 0.7, 0, 0, 0.5), 0.2449, (EFFICIENT, "fall_open")),
        ("Read!+Grep!", (3, 1, 0, 0, 0), None, (CAPABLE, "override")),
        ("Task! Edit Edit", (7, 1, 0, 0, 2 / 3), None, (CAPABLE, "override")),
        ("Bash! Bash! text text text", (11, 0, 1, 0, 0), 0.4621, (EFFICIENT, "fall_open")),
        ("Read Read Bash! mcp__ci__run", (9, 0.7, 0, 0, 0), 0.4621, (EFFICIENT, "fall_open")),
        ("Read Edit Edit Write", (9, 0, 0, 0, 1), -0.4621, (EFFICIENT, "fall_open")),
    ],
)
async def test_a_history_gives_its_signals_score_and_route(notation, signals, score, route):
    found = signals_of(history(notation), new=("mcp__ci__run",))
    assert found == Signals(*signals)
    assert score is None or round(found.score, 4) == score
    assert await Rig(tiers(tool_semantics={"new": ["mcp__ci__run"]})).route(notation) == route


@pytest.mark.parametrize("type", ["stage_router", "auto"])
async def test_a_prompt_alone_has_no_signals_and_goes_up_only_after_a_compaction(type):
    rig = Rig(tiers(type))
    assert signals_of(history()) is None
    assert await rig.route() == (EFFICIENT, "no_signal")
    assert await rig.route(session="other", context_compacted="auto") == (CAPABLE, "override")
    assert await rig.metric("shunt_router_decisions_total", algorithm=type) == 2


def test_the_text_of_a_result_is_never_a_signal():
    alarming = user(tool_result("a", "FATAL: out of memory\nTraceback: error"))
    assert signals_of([user("Go."), assistant(tool_use("Read", "a")), alarming]).severity == 0


def test_a_renamed_tool_keeps_its_meaning_unless_the_config_gives_it_another():
    assert signals_of(history("Agent! Edit")).severity == 1
    assert signals_of(history("Agent! Edit"), observe=("agent",)).severity == 0.7


CATEGORIES = {
    **dict.fromkeys(["read", "grep", "taskoutput"], "O"),
    **dict.fromkeys(["edit", "multiedit"], "M"),
    **dict.fromkeys(["task", "agent", "exitplanmode"], "P"),
    "deploy": "N",
}


def plain_reading(messages, window):
    """The rules, step by step, with no care for speed."""

    def blocks(message, role, type, *strings):
        content = message.get("content") if message.get("role") == role else None
        found = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
        found = [b for b in found if b.get("type") == type]
        return [b for b in found if all(isinstance(b.get(key), str) for key in strings)]

    def calls(some):
        return [b for m in some for b in blocks(m, "assistant", "tool_use", "id", "name")]

    messages = [m for m in messages if isinstance(m, dict)]
    answers = [m for m in messages if m.get("role") == "assistant"]
    recent_ids = {call["id"] for call in calls(answers[-window:])}
    names = {call["id"]: call["name"].lower() for call in calls(messages)}
    completed = [b for m in messages for b in blocks(m, "user", "tool_result", "tool_use_id")]
    if not completed:
        return None
    recent = [result for result in completed if result["tool_use_id"] in recent_ids]
    failures = [result for result in recent if result.get("is_error") is True]
    severity = 0.7 if failures else 0
    if any(names[result["tool_use_id"]] in ("task", "agent") for result in failures):
        severity = 1
    if sum(any(result is each for each in failures) for result in completed[-2:]) == 2:
        severity = 1
    kinds = [CATEGORIES.get(names[result["tool_use_id"]]) for result in recent]
    o, m, p, n = map(kinds.count, "OMPN")
    depth = sum(message.get("role") in ("user", "assistant") for message in messages)
    stalled = depth >= 8 and m == 0 and n == 0
    production = m / (m + o + p) if m + o + p else 0
    return Signals(depth, severity, stalled and o + p == 0, stalled and o + p >= 1, production)


IDS = st.sampled_from([*"abcde" * 3, "", 7, None])
NAMES = st.sampled_from(
    [*"Read GREP TaskOutput Edit multiedit Task Agent ExitPlanMode Deploy Bash Bash".split(), "", 7]
)
ERRORS = st.sampled_from([True, True, True, False, None, "true", 1])
CALLS = st.fixed_dictionaries({"type": st.just("tool_use"), "id": IDS, "name": NAMES})
RESULTS = st.fixed_dictionaries(
    {"type": st.just("tool_result"), "tool_use_id": IDS, "is_error": ERRORS}
)
ODD = st.sampled_from([None, 3, "text", [], {}, {"type": 4}, {"type": "text", "text": "x"}])


def messages_of(role, content):
    return st.fixed_dictionaries({"role": role, "content": content})


STRAYS = ODD | messages_of(
    st.sampled_from(["user", "assistant", "system", 5]), ODD | st.lists(CALLS | RESULTS | ODD)
)
EXCHANGES = st.tuples(
    messages_of(st.just("assistant"), st.lists(CALLS, min_size=1, max_size=3)),
    messages_of(st.just("user"), st.lists(RESULTS, min_size=1, max_size=3)),
    st.lists(STRAYS, max_size=1),
)


@settings(max_examples=250)
@given(st.lists(EXCHANGES, max_size=7), st.integers(1, 5))
def test_the_extractor_agrees_with_a_plain_reading_of_its_rules(exchanges, window):
    messages = [each for call, result, strays in exchanges for each in (call, result, *strays)]
    expected = plain_reading(messages, window)
    assert signals_of(messages, window, new=("deploy",)) == expected
    if expected:
        raw = 0.1 * (
            expected.severity / 0.7 + expected.spinning + expected.exploring - expected.production
        )
        assert expected.score == pytest.approx(math.tanh(5 * raw))
