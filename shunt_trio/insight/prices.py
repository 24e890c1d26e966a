"""What tokens cost, and what a conversation would have cost on another model.

None is an unknown amount, and any sum that has one in it is unknown too.
"""

from msgspec import Struct

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.wire.caching import LONG_LIFE
from shunt_trio.wire.usage import Usage

Dollars = float | None


def plus(a: Dollars, b: Dollars) -> Dollars:
    return None if a is None or b is None else a + b


def price(entry: CatalogEntry | None, usage: Usage, cache_life: int) -> Dollars:
    """`cache_life` picks the price of cache writes when the usage does not split them."""
    if entry is None or entry.input_price is None or entry.output_price is None:
        return None
    read = _or(entry.cache_read_price, entry.input_price)
    write = _or(entry.cache_write_price, entry.input_price)
    long_lived = usage.cache_creation_1h
    if long_lived is None:
        long_lived = usage.cache_creation if cache_life == LONG_LIFE else 0
    return (
        usage.input * entry.input_price
        + usage.output * entry.output_price
        + usage.cache_read * read
        + max(usage.cache_creation - long_lived, 0) * write
        + long_lived * _or(entry.cache_write_1h_price, write)
    ) / 1e6


def _or(given: float | None, default: float) -> float:
    return default if given is None else given


class PromptCache(Struct):
    """A model of one backend's cache of one conversation: it holds the last prompt it served."""

    tokens: int = 0
    expires: float = 0.0

    def serve(self, prompt: int, now: float, cache_life: int, *, compacted: bool = False) -> int:
        """How many of the prompt's tokens are read from the cache."""
        is_warm = not compacted and now <= self.expires
        cached = min(self.tokens, prompt) if is_warm else 0
        self.tokens, self.expires = prompt, now + cache_life
        return cached


def modelled(prompt: int, cached: int, output: int, uncached: int = 0) -> Usage:
    """The usage of a turn that writes to the cache all that it does not read from it."""
    return Usage(uncached, output, cached, prompt - cached - uncached)
