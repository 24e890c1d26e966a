"""Every amount of a turn comes back from the store, also when it is priced or split only later."""

import time
from contextlib import closing

import pytest
from msgspec.structs import astuple

from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.prices import Payer, price
from shunt_trio.ledger import store as store_module
from shunt_trio.ledger.queries import Grouping
from shunt_trio.ledger.rows import CallBill, Purpose, Subtotal
from shunt_trio.ledger.store import Batch, Store
from shunt_trio.report.usage import read_usage
from shunt_trio.wire.usage import Usage
from tests.report import made_up
from tests.routing.rig import parsed
from tests.support.configs import OPUS, table

M = 1_000_000
PRICES = {"input_price": 1, "output_price": 2, "cache_read_price": 0.5, "cache_write_price": 3}
BEFORE = parsed("")
AFTER = parsed(table("[catalog.homemade]", **PRICES, cache_write_1h_price=5))
A_DOLLAR = Usage(output=50_000)  # on Opus


@pytest.fixture
def store():
    with closing(Store(None, 0)) as opened:
        opened.prepare()
        yield opened


def call(model=OPUS, used=A_DOLLAR, purpose=Purpose.ANSWER, payer=Payer.KEY):
    return CallBill(purpose, model, "anthropic", "", payer, used).priced(BEFORE)


def write(store, *calls, miss=None, at=None, **amounts):
    row = made_up.row("session", at or time.time(), 0, 0)
    row.entry.miss = miss
    row.bills, row.subtotal = list(calls), Subtotal(**amounts)
    row.subtotal.take_amounts(row.bills)
    row.split_bills(BEFORE)
    store.write(Batch([row], {}, []), time.time())


def usage(store, by="cause", since=0):
    return read_usage(store, AFTER, since, Grouping(by))


def test_a_call_that_is_priced_later_is_priced_and_split_by_all_that_it_used(store):
    used = Usage(M, M, M, 2 * M, M, searches=100, is_fast=True, is_in_us=True)
    write(store, call("homemade", used), call("homemade", used, Purpose.BASELINE))
    store.price_all(AFTER)
    dollars, report = price(AFTER.catalog_entry("homemade"), used, 300), usage(store)
    assert astuple(report.parts) == pytest.approx((1.1, 19.8, 0, 4.4, 0, 1))
    assert "100% of this went on prompts above 300,000" in report.notes[-1]
    ledger = store.load(0)
    [day] = ledger.days.values()
    assert [ledger.totals.paid, ledger.totals.baseline, day.budgeted] == pytest.approx(
        [dollars] * 3
    )
    assert [row.paid for row in usage(store, "model").rows] == pytest.approx([dollars])


def test_a_prompt_is_large_by_its_cached_tokens_too_when_it_is_split_later(store):
    write(store, call("homemade", Usage(cache_read=200_000, cache_creation=100_001)))
    store.price_all(AFTER)
    assert "autoCompactWindow" in usage(store).notes[-1]


def test_a_judge_without_a_price_costs_a_turn_neither_its_miss_nor_its_sum(store):
    miss = Miss(Cause.EXPIRED, 100_000, 0.48)
    answer, judge = (
        call(used=Usage(cache_creation=100_000)),
        call("homemade", purpose=Purpose.JUDGE),
    )
    write(store, answer, call(purpose=Purpose.DISCARDED), judge, miss=miss)
    assert astuple(usage(store).parts) == pytest.approx((0, 0.02, 0.48, 0, 0, 1))
    store.price_all(AFTER)
    report = usage(store)
    assert astuple(report.parts) == pytest.approx((0, 0.02, 0.48, 0, 0, 1.1))
    assert [(row.key, row.turns) for row in report.rows if row.turns] == [("expired", 1)]


def test_refreshes_and_what_they_spared_come_back(store):
    write(store, call(purpose=Purpose.REFRESH), is_refresh=True)
    write(store, call(), spared=3.0)
    for sums in (store.load(0).totals, usage(store).total, usage(store, "day").total):
        assert (sums.turns, sums.paid, sums.refresh_cost, sums.refresh_spared) == (1, 2, 1, 3)


@pytest.mark.parametrize("by", Grouping)
def test_every_grouping_tells_the_payers_apart(store, by):
    for payer in Payer:
        write(store, call(payer=payer))
    rows = usage(store, by).rows
    assert (sum(row.paid for row in rows), sum(row.subscription for row in rows)) == (3, 1)


@pytest.mark.parametrize("by", Grouping)
def test_turns_that_were_written_under_a_wrong_date_count_once_and_in_their_own_period(store, by):
    for days_ago in (0, 3, 0, 1, 0):
        write(store, call(), at=time.time() - days_ago * made_up.DAY)
    rows = usage(store, by, since=time.time() - 2 * made_up.DAY).rows
    assert sum(row.paid for row in rows) == 4


def test_a_turn_that_is_forgotten_leaves_nothing_behind(store, monkeypatch):
    monkeypatch.setattr(store_module, "TURNS_IN_MEMORY", 1)
    for _ in range(3):
        write(store, call())
    while store.forget_some():
        pass
    assert [store.one(f"SELECT COUNT(*) FROM {t}") for t in ("turns", "bills", "parts")] == [1] * 3
