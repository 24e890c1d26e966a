"""Splits a cost into the parts that `shunt why` shows. Nothing here does I/O."""

import operator

from msgspec import Struct
from msgspec.structs import astuple, replace

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.miss import Miss
from shunt_trio.cost.prices import SEARCH_DOLLARS, Dollars, price
from shunt_trio.wire.markers import SHORT_LIFE
from shunt_trio.wire.usage import Usage


class Parts(Struct, frozen=True, gc=False):
    """Dollars, by what they paid for. The parts are not rounded, and add up to the whole cost."""

    cache_reads: float = 0.0
    new_input: float = 0.0  # all that prompts cost, apart from `cache_reads` and `rewrites`
    rewrites: float = 0.0  # what cache misses cost above reading the same tokens
    output: float = 0.0
    keep_warm: float = 0.0
    other: float = 0.0  # judges, discarded answers and web searches

    def __add__(self, more: "Parts") -> "Parts":
        return Parts(*map(operator.add, astuple(self), astuple(more)))

    @property
    def total(self) -> float:
        """The sum of all the parts."""
        return float(sum(astuple(self)))


def split(
    entry: CatalogEntry | None, usage: Usage, dollars: float, miss: Miss | None = None
) -> Parts:
    """Return the parts of an answer that used `usage` and cost `dollars`.

    The prices in `entry` give only the proportions. So the parts add up to `dollars` even if a
    surcharge applied, or the prices have changed since. Without prices, it all counts as `other`.
    Cache writes count as five-minute ones unless `usage.cache_creation_1h` says otherwise.
    """
    searches = min(usage.searches * SEARCH_DOLLARS, dollars)
    unread = Usage(
        input=usage.input,
        cache_creation=usage.cache_creation,
        cache_creation_1h=usage.cache_creation_1h,
    )
    kinds = (Usage(cache_read=usage.cache_read), unread, Usage(output=usage.output))
    # The surcharge on a long prompt raises every kind alike, so it has no place in proportions.
    flat = entry and replace(entry, long_prompt_tokens=None)
    weights = [price(flat, kind, SHORT_LIFE) or 0.0 for kind in kinds]
    if not sum(weights):
        return Parts(other=dollars)
    scale = (dollars - searches) / sum(weights)
    reads, writes, output = (weight * scale for weight in weights)
    rewrites = min(miss.dollars or 0.0, writes) if miss else 0.0
    return Parts(reads, writes - rewrites, rewrites, output, other=searches)


def cost_above_read(entry: CatalogEntry | None, usage: Usage, tokens: int) -> Dollars:
    """Return how much less an answer would have cost if it had read `tokens` more from the cache.

    Those tokens are taken from the answer's cache writes first, and then from its plain input,
    which is where a provider that does not bill for writes counts them.
    """
    written = min(tokens, usage.cache_creation)
    plain = min(tokens - written, usage.input)
    with_hit = replace(
        usage,
        input=usage.input - plain,
        cache_read=usage.cache_read + written + plain,
        cache_creation=usage.cache_creation - written,
        # One-hour entries come first in a prompt, so they are the first to be read.
        cache_creation_1h=max((usage.cache_creation_1h or 0) - written, 0),
    )
    actual, ideal = price(entry, usage, SHORT_LIFE), price(entry, with_hit, SHORT_LIFE)
    return None if actual is None or ideal is None else max(actual - ideal, 0.0)
