"""The adaptive router, and the cache bookmarks that make coming down pay."""

import pytest
import trio

from tests.routing.rig import (
    FAILING,
    HARD,
    NOTES,
    QUIET,
    Rig,
    capability,
    verdict,
    with_fallback,
)
from tests.support.anthropic_rules import markers
from tests.support.anthropic_streams import blocks_of, error, reply, thinking
from tests.support.configs import CAPABLE, EFFICIENT, OPUS, SONNET, tiers
from tests.support.conversation import DECLINED, MARKER, assistant, history, marked, user

HOUR = MARKER | {"ttl": "1h"}
NO_BOOKMARKS = "[server]\ncache_bookmarks = false\n"


def adaptive(**keys):
    return tiers("adaptive", **keys)


def denied(notation, at=-1):
    messages = history(notation)
    messages[at] = user(*messages[at]["content"], "No, stop.")
    return messages


def declined(notation, content):
    messages = history(notation)
    messages[-1]["content"][0]["content"] = content
    return messages


@pytest.mark.parametrize(
    ("messages", "stage", "ours"),
    [
        ("Read!+Grep!", "override", "fall_open"),
        ("Read!+Grep Read!+Grep", "fall_open", "override"),
        ("Agent! Edit", "override", "override"),
        ("Read Read Bash! Read", "dimensions", "dimensions"),
        (denied("Bash! Agent!+Bash!"), "override", "fall_open"),
        (denied("Bash! Bash!", at=2), "override", "fall_open"),
        (declined("Bash! Edit!+Bash!", DECLINED), "override", "fall_open"),
        (declined("Bash! Edit!", blocks_of(DECLINED)), "override", "fall_open"),
        (
            declined("Bash! Edit!", "Permission for this tool use was denied."),
            "override",
            "fall_open",
        ),
        (declined("Bash! Edit!", f"Exit code 1: {DECLINED}"), "override", "override"),
    ],
)
async def test_failures_count_by_batch_and_a_refusal_is_none(messages, stage, ours):
    assert await Rig(tiers()).sources(messages) == stage
    assert await Rig(adaptive()).sources(messages) == ours


async def test_a_compaction_neither_overrides_nor_latches():
    rig = Rig(adaptive())
    assert await rig.route(context_compacted="auto") == (EFFICIENT, "no_signal")
    assert await rig.route(QUIET) == (EFFICIENT, "fall_open")


async def test_a_session_comes_down_once_enough_batches_have_not_failed():
    rig = Rig(adaptive(handoff_notes=NOTES))
    histories = [FAILING + " Edit" * count for count in range(7)]
    assert await rig.sources(*histories) == "override " + "sticky " * 4 + "settled fall_open"
    assert rig.sent[5].json["system"][-1]["text"] == "Down."
    assert await rig.metric("shunt_stage_router_flips_total", to="efficient") == 1


async def test_evidence_keeps_a_session_up_even_when_it_has_settled():
    rig = Rig(adaptive(settle_turns=1))
    assert await rig.sources(FAILING, "Bash! Bash! Read Read") == "override dimensions"


@pytest.mark.parametrize(("marker", "life"), [(MARKER, 300), (HOUR, 3600)])
async def test_a_session_comes_down_when_its_cache_has_gone_cold(marker, life, autojump_clock):
    rig = Rig(adaptive(session_ttl_seconds=9999))
    await rig.route(FAILING, body={"marker": marker})
    for idle, source in ((life, "sticky"), (life, "sticky"), (life + 1, "cache_cold")):
        await trio.sleep(idle)
        assert await rig.sources(f"{FAILING} Edit", body={"marker": marker}) == source


async def test_a_tier_that_the_judge_chose_is_released_only_on_a_human_turn(autojump_clock):
    rig = Rig(with_fallback("adaptive"), judge=HARD)
    assert await rig.sources("Read", FAILING, "Read Edit") == "llm-classifier override sticky"
    await trio.sleep(301)
    assert await rig.sources("Read Edit Edit", "Read Edit Edit text") == "sticky settled"


def marked_messages(seen):
    contents = (blocks_of(message["content"]) for message in seen.json["messages"])
    return [at for at, blocks in enumerate(contents) if any("cache_control" in b for b in blocks)]


async def away_and_back(rig, first="Read", back="Read Read Read", idle=0, **body):
    """Efficient, capable, efficient. Gives the last request."""
    for rig.judge, messages in ((verdict(1), first), (HARD, "Read Read"), (verdict(1), back)):
        await rig.route(messages, body=body)
        await trio.sleep(idle / 2)
    return rig.sent[-1]


@pytest.mark.parametrize(("marker", "idle"), [(MARKER, 300), (HOUR, 3600)])
async def test_a_tier_that_is_returned_to_gets_a_marker_where_it_left_off(
    marker, idle, autojump_clock
):
    rig = Rig(capability())
    returning = await away_and_back(rig, idle=idle, marker=marker)
    assert marked_messages(returning) == [2, 6]
    assert markers(returning.json) == [marker] * 4
    await rig.route("Read Read Read Read")
    assert marked_messages(rig.sent[-1]) == [8]


FOUR_MARKERS = [marked(history()[0]), *history("Read Read Read")[1:]]


@pytest.mark.parametrize(
    ("config", "changes", "own"),
    [
        pytest.param(NO_BOOKMARKS + capability(), {}, [6], id="turned off"),
        pytest.param(capability(weak_target="kimi-k2"), {}, [6], id="not Claude"),
        pytest.param(capability(), {"idle": 302}, [6], id="cold"),
        pytest.param(capability(), {"back": "Read"}, [2], id="not grown"),
        pytest.param(capability(), {"marker": None}, [], id="no marker of its own"),
        pytest.param(capability(), {"back": FOUR_MARKERS}, [0, 6], id="four markers"),
        pytest.param(capability(), {"cache_control": MARKER}, [6], id="a fourth at the top level"),
    ],
)
async def test_no_marker_is_added_where_it_could_not_help(config, changes, own, autojump_clock):
    assert marked_messages(await away_and_back(Rig(config), **changes)) == own


@pytest.mark.parametrize(
    ("then_last", "expected"),
    [
        ({"role": "user", "content": "Go."}, marked(user("Go."))),
        (
            assistant("Go.", thinking("Hm.")),
            assistant(*marked(user("Go."))["content"], thinking("Hm.")),
        ),
    ],
)
async def test_the_marker_goes_on_the_last_block_that_can_take_one(then_last, expected):
    rig, back = Rig(capability(), strict=False), [then_last, *history("Read Read Read")]
    assert (await away_and_back(rig, [then_last], back)).json["messages"][0] == expected


async def test_a_turn_that_was_refused_leaves_no_place_to_return_to():
    rig = Rig(capability())
    await rig.route("Read")
    rig.judge, rig.answer = HARD, error(529)
    await rig.ask("Read Read")
    rig.judge, rig.answer = verdict(1), "ok"
    await rig.route("Read Read Read")
    assert marked_messages(rig.sent[-1]) == [6]


async def test_places_to_return_to_survive_a_reload():
    rig = Rig(adaptive(settle_turns=1))
    await rig.sources("", FAILING)
    rig.reload(adaptive(settle_turns=2))
    await rig.route(f"{FAILING} Edit")
    assert marked_messages(rig.sent[-1]) == [0, 6]


async def up_and_down(rig, times):
    """Each stay is longer than the 20 blocks that a cache looks back."""
    prompt, notation, sources = "A long task. " * 2000, "", []
    await rig.route(history(notation, prompt))
    for _ in range(times):
        notation += f" {FAILING}"
        await rig.route(history(notation, prompt))
        notation += " Edit" * 11
        sources += [(await rig.route(history(notation, prompt)))[1]]
    return sources


async def test_with_bookmarks_the_returning_tier_reads_its_cache():
    rig = Rig(adaptive())
    assert await up_and_down(rig, 3) == ["settled"] * 3
    assert await rig.metric("shunt_cache_bookmarks_total", outcome="hit") == 5
    assert await rig.metric("shunt_cache_bookmarks_total", outcome="miss") == 0


async def test_a_hit_makes_up_for_a_single_miss():
    def only_efficient_hits(seen):
        read = 500 if seen.model == EFFICIENT else 499
        return reply(
            seen,
            usage={
                "input_tokens": 1000 - read,
                "cache_read_input_tokens": read,
                "output_tokens": 1,
            },
        )

    rig = Rig(adaptive(), answer=only_efficient_hits)
    assert await up_and_down(rig, 3) == ["settled"] * 3
    assert await rig.metric("shunt_cache_bookmarks_total", outcome="miss") == 2


async def test_after_two_misses_in_a_row_a_session_stays_up():
    rig = Rig(adaptive(), bookmarks=False)
    assert await up_and_down(rig, 3) == ["settled", "sticky", "sticky"]


@pytest.mark.parametrize(
    ("keys", "last", "hints", "source"),
    [
        ({}, f"{FAILING} Edit", {}, "sticky"),
        ({}, f"{FAILING} Edit", {"context_compacted": "auto"}, "settled"),
        ({}, "", {}, "settled"),
        ({"efficient_target": "kimi-k2"}, f"{FAILING} Edit", {}, "settled"),
    ],
)
async def test_without_bookmarks_a_claude_tier_is_returned_to_only_at_a_compaction(
    keys, last, hints, source
):
    rig = Rig(NO_BOOKMARKS + adaptive(settle_turns=1, **keys))
    await rig.route([user("Fix the build.")] if last else "text")
    assert await rig.route(FAILING) == (CAPABLE, "override")
    assert await rig.sources(last, **hints) == source


@pytest.mark.parametrize(
    "unmarkable",
    [
        {"role": "system", "content": "For now.", "clear_at": "next_user_message"},
        {"role": "system", "content": [], "output_config": {"effort": "low"}},
    ],
)
async def test_the_marker_passes_over_a_system_message_that_cannot_take_one(unmarkable):
    rig, [prompt, *later] = (
        Rig(capability(strong_target=OPUS, weak_target=SONNET)),
        history("Read Read"),
    )
    for rig.judge, count in ((verdict(1), 0), (HARD, 2), (verdict(1), 4)):
        messages = [prompt, unmarkable, *later[:count]]
        await rig.route(messages, body={"marker": None, "cache_control": MARKER})
    assert marked_messages(rig.sent[-1]) == [0]


async def test_without_bookmarks_a_tier_whose_cache_is_cold_anyway_is_returned_to():
    rig = Rig(NO_BOOKMARKS + adaptive(settle_turns=1))
    assert await rig.sources(FAILING, f"{FAILING} Edit") == "override settled"


@pytest.mark.parametrize(
    ("words", "keys", "notation", "source"),
    [
        (1000, {}, "Read Read Read Bash!", "dimensions"),
        (30_000, {}, "Read Read Read Bash!", "fall_open"),
        (30_000, {"cheap_move_dollars": 0.2}, "Read Read Read Bash!", "dimensions"),
        # The move adds $0.18, and the whole turn's input costs $0.19.
        (30_000, {"cheap_move_dollars": 0.185}, "Read Read Read Bash!", "dimensions"),
        (30_000, {"efficient_target": "unpriced"}, "Read Read Read Bash!", "dimensions"),
        (30_000, {}, "Bash! Read Read Bash!", "dimensions"),
        (30_000, {}, "Read Read Read Agent!", "override"),
    ],
)
async def test_one_failure_moves_a_session_up_only_if_that_is_cheap(words, keys, notation, source):
    rig, task = Rig(adaptive(**keys)), "word" * words
    await rig.route(history(notation.rpartition(" ")[0], task)[:1])
    assert await rig.sources(history(notation, task)) == source


async def test_a_move_is_cheap_while_the_capable_tier_still_has_its_cache():
    rig, task, up = Rig(adaptive()), "word" * 30_000, f"{FAILING} Edit Edit Edit Edit Edit"
    histories = (history(each, task) for each in (FAILING, up, f"{up} Read Read Bash!"))
    assert await rig.sources(*histories) == "override settled dimensions"


async def test_ultrathink_asks_until_the_next_prompt():
    rig = Rig(adaptive())
    histories = [history(each, "Ultrathink, then fix it.") for each in ("", "Read", "Read text")]
    assert await rig.sources(*histories) == "asked asked settled"


async def test_ultrathink_lasts_through_a_tool_call_that_outlasts_the_pin(autojump_clock):
    rig = Rig(adaptive())
    await rig.route(history("", "Ultrathink, then fix it."))
    await trio.sleep(7200)
    assert await rig.sources(history("Bash", "Ultrathink, then fix it.")) == "asked"


async def test_ultrathink_lasts_through_a_compaction():
    rig = Rig(adaptive())
    await rig.route(history("", "Ultrathink, then fix it."))
    assert await rig.sources(history("", "A summary."), context_compacted="auto") == "asked"
    later = (history(each, "A summary.") for each in ("Read", "Read text"))
    assert await rig.sources(*later) == "asked settled"


@pytest.mark.parametrize(
    ("how", "source"),
    [
        ({"body": {"output_config": {"effort": "max"}}}, "asked"),
        ({"body": {"output_config": {"effort": "xhigh"}}}, "asked"),
        ({"agent": "a", "agent_type": "Plan"}, "asked"),
        ({"agent": "a", "agent_type": "Explore"}, "no_signal"),
        ({"body": {"output_config": {"effort": "high"}}}, "no_signal"),
    ],
)
async def test_a_high_effort_and_a_plan_agent_ask_for_the_capable_tier(how, source):
    assert await Rig(adaptive()).sources("", **how) == source
    assert await Rig(adaptive(follow_asks=False)).sources("", **how) == "no_signal"


async def test_plan_mode_asks_until_the_plan_is_approved_or_the_mode_changes():
    async def prompted_in(mode):
        said = {"hook_event_name": "UserPromptSubmit", "session_id": "session-1"}
        await rig.request("POST", "/hooks", said | {"permission_mode": mode})

    rig = Rig(adaptive())
    await prompted_in("plan")
    rejected = declined("Read ExitPlanMode!", DECLINED)
    assert await rig.sources("", "Read", rejected) == "asked asked asked"
    assert await rig.sources("", agent="child") == "no_signal"
    assert await rig.sources("Read ExitPlanMode", "Read ExitPlanMode Edit") == "settled fall_open"
    await prompted_in("plan")
    assert await rig.sources("text") == "asked"
    await prompted_in("default")
    assert await rig.sources("text text") == "settled"
