"""What the gateway knows of prompt caches, held against the bill of the mock."""

import pytest
import trio

from shunt_trio.cost.prompt_cache import Prefix, Prompt
from shunt_trio.wire.message import read_messages
from shunt_trio.wire.rawjson import encode
from tests.routing.rig import FAILING, Rig
from tests.support.anthropic_streams import frame, frames, message, reply
from tests.support.configs import CAPABLE, EFFICIENT, tiers
from tests.support.conversation import MARKER, history
from tests.support.upstream import CUT, sse_answer

TASK = "A long task. " * 4000
UP = f"Read {FAILING}"
OVERLOADED = frame("error", error={"type": "overloaded_error", "message": "Overloaded"})


async def go(rig, notation, **body):
    return await rig.route(history(notation, TASK), body=body)


async def gone_up(edits, **body):
    """A session that stays up for 12 clean turns, which is past the cache's lookback."""
    rig = Rig(tiers("adaptive", settle_turns=12))
    for notation in ("Read", *(UP + " Edit" * count for count in range(edits + 1))):
        target, _ = await go(rig, notation, **body)
    assert target == CAPABLE
    return rig


def read_its_cache(rig):
    return rig.billing.charges[-1].read > len(TASK) // 4


async def test_after_a_sleep_the_caches_are_cold_and_no_bookmark_is_missed(suspend):
    rig = await gone_up(0)
    suspend(1800)
    assert await go(rig, f"{UP} Edit") == (EFFICIENT, "cache_cold")
    assert await rig.metric("shunt_cache_bookmarks_total", outcome="miss") == 0
    *_, turn = (await rig.get("/status")).json()["sessions"][0]["timeline"]
    assert turn["baseline"] > len(TASK) // 4 * 6.25 / 1e6  # a write on the capable model too


@pytest.mark.parametrize("ending", [OVERLOADED, CUT], ids=["an error inside a 200", "a cut"])
async def test_the_retry_of_a_turn_that_came_down_still_gets_its_bookmark(ending):
    rig = await gone_up(11)
    rig.answer = sse_answer([frames(message())[0], ending])
    await rig.ask(history(UP + " Edit" * 12, TASK))
    rig.answer = "ok"
    assert (await go(rig, UP + " Edit" * 12))[0] == EFFICIENT
    assert read_its_cache(rig)


async def test_a_rewind_leaves_the_caches_that_it_did_not_touch():
    rig = await gone_up(11)
    rewound = UP + " Edit" * 9
    for count in (0, 1, 2):
        assert (await go(rig, rewound + " text" * min(count, 1) + " Write" * count))[0] == CAPABLE
    assert await go(rig, f"{rewound} text Write Write Write") == (EFFICIENT, "settled")
    assert read_its_cache(rig)


async def test_a_rewind_past_a_tier_s_last_turn_finds_its_turn_before():
    rig = Rig(tiers("adaptive", settle_turns=12))
    other_way = f"Read text {FAILING}"
    for notation in ("Read", "Read Read", "Read Read Read", other_way):
        await go(rig, notation)
    assert await go(rig, other_way + " Edit" * 12) == (EFFICIENT, "settled")
    assert read_its_cache(rig)


async def test_a_client_that_uses_all_four_markers_stays_where_its_cache_is():
    tools = [{"name": "Read", "input_schema": {"type": "object"}, "cache_control": MARKER}]
    rig = await gone_up(11, tools=tools)
    assert await go(rig, UP + " Edit" * 12, tools=tools) == (CAPABLE, "sticky")
    assert read_its_cache(rig)


async def test_a_bookmark_that_has_no_room_and_was_needed_is_a_miss():
    rig = Rig(tiers("adaptive"))
    for notation in (FAILING, FAILING + " Edit" * 5):
        await go(rig, notation)
    await go(rig, FAILING + " Edit" * 15 + f" {FAILING}", cache_control=MARKER)
    assert await rig.metric("shunt_cache_bookmarks_total", outcome="miss") == 1


def five_minute_writes(seen):
    lives = {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 0}
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 1000, "output_tokens": 0}
    return reply(seen, usage=usage | {"cache_creation": lives})


@pytest.mark.parametrize(("notation", "ratio"), [(FAILING, 1), ("Read", 5 / 3)])
async def test_the_baseline_writes_for_the_life_that_was_granted_not_asked_for(notation, ratio):
    rig = Rig(tiers("adaptive"), answer=five_minute_writes)
    await go(rig, notation, marker=MARKER | {"ttl": "1h"})
    status = (await rig.get("/status")).json()
    assert status["baseline"] == pytest.approx(status["spend"] * ratio)


async def test_a_cache_is_cold_after_the_life_that_was_granted(autojump_clock):
    rig = Rig(tiers("adaptive"), answer=five_minute_writes)
    await go(rig, FAILING, marker=MARKER | {"ttl": "1h"})
    await trio.sleep(301)
    assert (await go(rig, f"{FAILING} Edit", marker=MARKER | {"ttl": "1h"}))[1] == "cache_cold"


@pytest.mark.parametrize(("batches", "is_found"), [(9, True), (10, False)])
def test_parallel_calls_take_one_position_of_the_lookback(batches, is_found):
    messages = read_messages(encode(history(" Read+Read+Read" * batches)))
    first_turn = Prefix(1, 0, 0, tokens=1, at=0, life=300)
    assert first_turn.is_within_lookback(Prompt(messages, 0, 300)) is is_found
