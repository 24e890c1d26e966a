"""What tokens cost, by the catalog's prices.

None is an unknown amount, and any sum that has one in it is unknown too.
"""

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.wire.markers import LONG_LIFE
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
