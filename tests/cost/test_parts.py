"""How a cost is split into the parts that `shunt why` shows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.parts import Parts, cost_above_read, split
from shunt_trio.cost.prices import price
from shunt_trio.wire.usage import Usage

M = 1_000_000
PRICES = CatalogEntry(
    input_price=4,
    output_price=20,
    cache_read_price=0.2,
    cache_write_price=5,
    cache_write_1h_price=8,
)
LONG = replace(PRICES, long_prompt_tokens=M, long_prompt_factor=5)


def parts_of(usage, entry=PRICES, miss=None):
    return astuple(split(entry, usage, price(entry, usage, 300), miss))


def test_each_kind_of_token_goes_to_its_part_and_searches_to_other():
    usage = Usage(input=M, output=M, cache_read=M, cache_creation=2 * M, cache_creation_1h=M)
    assert parts_of(replace(usage, searches=3)) == pytest.approx((0.2, 17, 0, 20, 0, 0.03))


def test_a_surcharge_raises_every_part_alike():
    usage = Usage(input=M, output=M, cache_read=2 * M, is_fast=True)
    assert parts_of(usage, LONG) == pytest.approx((4, 40, 0, 200, 0, 0))


def test_what_a_miss_cost_moves_from_new_input_to_rewrites():
    usage = Usage(cache_creation=2 * M)
    miss = Miss(Cause.EXPIRED, M, cost_above_read(PRICES, usage, M))
    assert parts_of(usage, miss=miss) == pytest.approx((0, 5.2, 4.8, 0, 0, 0))


def test_an_answer_that_was_not_billed_has_no_parts():
    assert split(PRICES, Usage(input=5, searches=2), 0.0) == Parts()


def test_the_cost_of_a_model_that_has_lost_its_price_is_all_other():
    assert split(None, Usage(input=5), 2.0) == Parts(other=2.0)
    assert cost_above_read(None, Usage(input=5), 5) is None


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (Usage(cache_creation=2 * M, cache_creation_1h=M), 7.8),
        (Usage(input=3 * M), 3.8),
        (Usage(input=M, cache_creation=M // 2), 4.3),
        (Usage(input=M // 2), 1.9),
        (Usage(cache_creation=M, is_fast=True), 9.6),
    ],
)
def test_a_miss_is_priced_as_its_tokens_were_billed(usage, dollars):
    assert cost_above_read(PRICES, usage, M) == pytest.approx(dollars)


counts = st.integers(0, 2 * M)


@settings(max_examples=50)
@given(counts, counts, counts, counts, st.integers(0, 3), st.floats(0, 100))
def test_the_parts_add_up_to_the_cost_and_none_is_negative(new, out, read, written, searches, lost):
    usage = Usage(new, out, read, written, written // 2, searches)
    parts = split(LONG, usage, price(LONG, usage, 300), Miss(Cause.UNKNOWN, 1, lost))
    assert parts.total == pytest.approx(price(LONG, usage, 300))
    assert min(astuple(parts)) >= 0
