"""What tokens cost, by the catalog's prices.

None is an unknown amount, and any sum that has one in it is unknown too.
"""

from enum import StrEnum, auto

from msgspec.structs import replace

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.wire.markers import LONG_LIFE
from shunt_trio.wire.usage import Usage

Dollars = float | None

FAST_FACTOR = 2
US_FACTOR = 1.1  # for inference that is kept to the United States
SEARCH_DOLLARS = 0.01


class Payer(StrEnum):
    """Who pays for a call to a model. `wallet.py` works that out."""

    KEY = auto()  # the owner, by the token: with an API key or a Console sign-in
    GUEST = auto()  # another person, who has no token of the gateway's and pays for themselves
    SUBSCRIPTION = auto()
    OVERAGE = auto()  # the owner, for use beyond a subscription's limits
    NOBODY = auto()

    @property
    def is_budgeted(self) -> bool:
        """Whether its calls count toward `[budget]`."""
        return self is Payer.KEY or self is Payer.OVERAGE


def plus(a: Dollars, b: Dollars) -> Dollars:
    """Return the sum of two amounts, or None if either is unknown."""
    return None if a is None or b is None else a + b


def price(entry: CatalogEntry | None, usage: Usage, cache_life: int) -> Dollars:
    """Return the dollars that `usage` costs at the prices of `entry`, or None if it has none.

    `usage.passes` is left out; see `by_model`. If the usage does not say how long its cache writes
    live, they are priced as living for `cache_life` seconds.
    """
    if entry is None or entry.input_price is None or entry.output_price is None:
        return None
    read = _or(entry.cache_read_price, entry.input_price)
    write = _or(entry.cache_write_price, entry.input_price)
    long_lived = usage.cache_creation_1h
    if long_lived is None:
        long_lived = usage.cache_creation if cache_life == LONG_LIFE else 0
    dollars = (
        usage.input * entry.input_price
        + usage.output * entry.output_price
        + usage.cache_read * read
        + max(usage.cache_creation - long_lived, 0) * write
        + long_lived * _or(entry.cache_write_1h_price, write)
    ) / 1e6
    if entry.long_prompt_tokens and usage.prompt > entry.long_prompt_tokens:
        dollars *= entry.long_prompt_factor
    if usage.is_fast:
        dollars *= FAST_FACTOR
    if usage.is_in_us:
        dollars *= US_FACTOR
    return dollars + usage.searches * SEARCH_DOLLARS


def by_model(model: str, usage: Usage) -> list[tuple[str, Usage]]:
    """Split the usage of an answer into pairs of a model and a usage, each to be priced alone.

    The first pair is the answer of `model` itself. The others are its passes, such as an advisor's
    answer. A pass runs in the request's region. It inherits fast mode only if the same model made
    it.
    """
    parts = [(model, replace(usage, passes=()) if usage.passes else usage)]
    for other, used in usage.passes:
        is_fast = used.is_fast or (usage.is_fast and other is None)
        parts.append((other or model, replace(used, is_fast=is_fast, is_in_us=usage.is_in_us)))
    return parts


def _or(given: float | None, default: float) -> float:
    """Return `given`, or `default` if it is None. Unlike with `or`, a price of 0 is kept."""
    return default if given is None else given
