"""The horizon of keep-warm. `server/test_keep_warm.py` has the refreshes themselves."""

import pytest

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.pauses import ENDLESS, Pause, Pauses

OPUS = CatalogEntry(input_price=4, output_price=20, cache_read_price=0.2, cache_write_price=5)


@pytest.mark.parametrize(
    ("pauses", "horizon"),
    [
        ([(ENDLESS, 1)] * 19, 5),
        ([(ENDLESS, 1)] * 19 + [(240, 1)] * 50, 5),
        ([(ENDLESS, 1)] * 20, 0),
        ([(290, 1)] * 20, 0),
        ([(540, 1)] * 20, 1),
        ([(541, 1)] * 20, 2),
        ([(3900, 1)] * 20, 15),
        ([(ENDLESS, 1)] * 100 + [(500, 5)], 1),
        ([(ENDLESS, 1)] * 100 + [(500, 4)], 0),
        ([(500, 1)] * 200 + [(ENDLESS, 1)] * 200, 0),
    ],
)
def test_the_horizon_is_what_would_have_done_best_over_the_last_pauses(pauses, horizon):
    known = Pauses()
    for seconds, thousands in pauses:
        known.add(Pause(seconds, thousands * 1000))
    assert known.horizon(OPUS) == horizon


@pytest.mark.parametrize(
    ("shares", "horizon"), [([0], 2), ([0] * 20, 0), ([0.05] * 50, 0), ([0, 1] * 10, 2)]
)
def test_a_pause_pays_only_as_far_as_kept_caches_have_been_read(shares, horizon):
    tried = [Pause(700, 1000, share) for share in shares]
    assert Pauses(tried + [Pause(700, 1000)] * 100).horizon(OPUS) == horizon


@pytest.mark.parametrize("entry", [None, CatalogEntry(input_price=1, output_price=1)])
def test_without_a_price_for_reads_no_refresh_pays(entry):
    assert Pauses().horizon(entry) == 0
