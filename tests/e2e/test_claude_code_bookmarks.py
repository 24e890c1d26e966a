"""The real client goes up and down, and the mock bills it by Anthropic's cache rules."""

from itertools import groupby

import pytest

from tests.support.anthropic_billing import LOOKBACK
from tests.support.anthropic_rules import MAX_MARKERS, markers
from tests.support.anthropic_streams import blocks_of
from tests.support.up_and_down import up_and_down


def stays(run):
    return [tier for tier, _ in groupby(run.tiers)]


def blocks(seen):
    return sum(len(blocks_of(message["content"])) for message in seen.json["messages"])


def returns_that_read_their_cache(run):
    """For each return to a tier: did it read the whole prompt that it had last?"""
    latest, previous, hits = {}, None, []
    for seen, charge in zip(run.turns, run.api.billing.charges, strict=True):
        if seen.model != previous and seen.model in latest:
            left, paid = latest[seen.model]
            assert blocks(seen) - blocks(left) > LOOKBACK
            hits.append(charge.read >= paid.prompt)
        latest[seen.model], previous = (seen, charge), seen.model
    return hits


async def test_a_tier_that_is_returned_to_reads_its_cache_and_the_ledger_matches_the_bill(
    claude, serve, launch
):
    run = await up_and_down(claude, serve, launch)
    assert stays(run) == ["efficient", "capable", "efficient", "capable", "efficient"]
    assert returns_that_read_their_cache(run) == [True, True, True]
    assert max(len(markers(seen.json)) for seen in run.turns) == MAX_MARKERS
    status = await run.shunt.status()
    assert status["spend"] == pytest.approx(run.api.billing.total, rel=1e-9)
    assert (status["bookmark_hits"], status["bookmark_misses"]) == (3, 0)


async def test_a_session_stops_coming_down_when_its_bookmarks_are_ignored(claude, serve, launch):
    run = await up_and_down(claude, serve, launch, mock_bookmarks=False)
    assert stays(run) == ["efficient", "capable", "efficient", "capable"]
    assert returns_that_read_their_cache(run) == [False, False]
    status = await run.shunt.status()
    assert status["spend"] == pytest.approx(run.api.billing.total, rel=1e-9)
    assert (status["bookmark_hits"], status["bookmark_misses"]) == (0, 2)


async def test_a_session_stays_up_when_bookmarks_are_turned_off(claude, serve, launch):
    run = await up_and_down(claude, serve, launch, server="server.cache_bookmarks = false\n")
    assert stays(run) == ["efficient", "capable"]
    assert max(len(markers(seen.json)) for seen in run.turns) < MAX_MARKERS
