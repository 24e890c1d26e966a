import pytest

from shunt_trio.inbound.openai.sized_cache import SizedCache


@pytest.mark.parametrize("bounds", [{"max_bytes": 25_000}, {"max_bytes": 10**9, "max_entries": 2}])
def test_past_either_bound_the_value_that_was_used_longest_ago_goes(bounds):
    cache = SizedCache(**bounds)
    cache.put("a", 1, 10_000)
    cache.put("b", 2, 10_000)
    cache.get("a")
    cache.put("c", 3, 10_000)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]
