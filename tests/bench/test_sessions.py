"""The benchmark's figures mean something only if its requests are what it says they are."""

import gzip
import json
from itertools import islice, pairwise

import pytest

from tests.bench.sessions import KB, MB, sessions
from tests.support.anthropic_billing import Billing
from tests.support.anthropic_rules import complaints


@pytest.mark.parametrize("has_system_messages", [False, True])
async def test_each_turn_is_valid_and_extends_the_one_before(has_system_messages):
    turns = next(sessions(120 * KB, has_system_messages=has_system_messages))
    bodies, billing = [json.loads(turn.body) for turn in turns], Billing()
    charges = [billing.charge(body, []) for body in bodies]
    assert len(turns) > 3
    assert [complaint for body in bodies for complaint in complaints(body)] == []
    assert all(old.prompt == new.read < new.prompt for old, new in pairwise(charges))


@pytest.mark.parametrize("size", [KB, 120 * KB, 500 * KB])
def test_timed_turns_are_near_their_size(size):
    for turns in islice(sessions(size), 3):
        sizes = [len(turn.body) for turn in turns if turn.is_timed]
        assert 0.9 * size < min(sizes) <= max(sizes) < 1.11 * size


@pytest.mark.parametrize("size", [120 * KB, 400 * KB, MB])
def test_a_request_compresses_about_three_times_as_real_ones_do(size):
    body = next(sessions(size))[-1].body
    assert 2.6 < len(body) / len(gzip.compress(body, 6)) < 3.2
