"""How the rises of a subscription's window are shared among sessions."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.ledger.limit_use import MAX_WAITING_SESSIONS, Meter, WindowReading

WEEK = 7 * 86_400


def shares(*turns):
    """Each turn is (time, session, dollars, reading, and perhaps the reset). It starts at 10%."""
    meter, found = Meter.starting_at(WindowReading(b"", "7d", 0.1, WEEK, 0), 0), Counter()
    for at, session, dollars, used, *reset in turns:
        reading = WindowReading(b"", "7d", used, next(iter(reset), WEEK), at)
        for share in meter.count(reading, session, dollars, at):
            found[share.session] += share.fraction
    assert len(meter.waiting) <= MAX_WAITING_SESSIONS
    return pytest.approx(dict(found))


def test_a_rise_is_shared_by_list_price_among_the_turns_since_the_last_rise():
    turns = [(1, "a", 2, 0.1), (2, "a", 1, 0.1), (3, "b", 1, 0.14), (4, "b", 1, 0.15)]
    assert shares(*turns) == {"a": 0.03, "b": 0.02}


@pytest.mark.parametrize(("gap", "user"), [(599, "a"), (600, None)])
def test_a_rise_across_ten_minutes_without_a_turn_was_used_elsewhere(gap, user):
    turns = [(700, "a", 1, 0.1), (700 + gap, "a", 1, 0.3), (710 + gap, "b", 1, 0.31)]
    assert shares(*turns) == {user: 0.2, "b": 0.01}


def test_the_time_for_which_a_turn_runs_is_no_gap():
    meter = Meter.starting_at(WindowReading(b"", "7d", 0.25, WEEK, 0), 0)
    for sent_at, used in ((10, 0.5), (910, 0.75)):
        reading = WindowReading(b"", "7d", used, WEEK, sent_at)
        assert meter.count(reading, "a", 1, ended_at=sent_at + 890) == [("a", 0.25)]


def test_several_slow_turns_in_a_row_count_no_rise_twice():
    turns = [(3, "a", 1, 0.2), (1, "a", 1, 0.1), (2, "a", 1, 0.1), (4, "a", 1, 0.2)]
    assert shares(*turns) == {"a": 0.1}


def test_turns_without_a_price_share_a_rise_equally():
    assert shares((1, "a", 0, 0.1), (2, "b", 0, 0.12)) == {"a": 0.01, "b": 0.01}


def test_a_new_window_starts_from_nothing_and_the_old_ones_turns_have_no_part_in_it():
    turns = [(1, "a", 9, 0.1), (3, "b", 1, 0.02, 2 * WEEK), (2, "a", 1, 0.5)]
    assert shares(*turns, (4, "b", 1, 0.03, 2 * WEEK + 1)) == {"b": 0.03}


@pytest.mark.parametrize(("at", "used"), [(1, 0.1), (3, 0.19)], ids=["a slow turn", "a wobble"])
def test_a_lower_reading_does_not_count_a_rise_twice(at, used):
    assert shares((2, "a", 1, 0.2), (at, "a", 1, used), (4, "a", 1, 0.2)) == {"a": 0.1}


def test_counting_goes_on_when_the_provider_gives_a_window_back():
    assert shares((1, "a", 1, 0.0), (2, "b", 1, 0.02)) == {"a": 0.01, "b": 0.01}


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(1, 900), st.sampled_from("abc"), st.floats(0, 5), st.integers(0, 3))
    )
)
def test_all_the_shares_add_up_to_the_whole_rise(steps):
    turns, at, percent = [], 0, 10
    for seconds, session, dollars, rise in steps:
        at, percent = at + seconds, percent + rise
        turns.append((at, session, dollars, percent / 100))
    assert sum(shares(*turns).expected.values()) == pytest.approx((percent - 10) / 100)


def test_the_sessions_that_wait_for_a_rise_are_bounded():
    assert shares(*[(1, n, 1, 0.1) for n in range(2 * MAX_WAITING_SESSIONS)]) == {}
