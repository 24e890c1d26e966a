"""How long it pays to keep a prompt cache warm, going by how this user pauses.

A refresh costs one read of the prompt, and buys four more minutes. If the user comes back in time,
a write of the whole prompt is spared. If not, the refreshes were wasted. The *horizon* is the
number of refreshes that would have done best over the last pauses, and it is 0 if none would have
paid.

Coming back in time is not enough: the next turn may go to another model, or begin differently. So a
pause that refreshes did bridge is worth only the share of its prompt that was then read. The others
are taken to be like those.
"""

import math
from itertools import accumulate

from msgspec import Struct

from shunt_trio.config.schema import CatalogEntry
from shunt_trio.cost.prices import price
from shunt_trio.wire.markers import SHORT_LIFE
from shunt_trio.wire.usage import Usage

INTERVAL = 240  # seconds from one request's start to the next refresh
MAX_REFRESHES = 15
FIRST_HORIZON = 5  # until there are `ENOUGH_PAUSES`
ENOUGH_PAUSES, PAUSES_KEPT = 20, 200
# No horizon bridges a longer pause, so all that are longer count alike.
ENDLESS = MAX_REFRESHES * INTERVAL + SHORT_LIFE + 1


class Pause(Struct, frozen=True, array_like=True):
    """The time between two turns of a conversation, and the size of the prompt that was cached."""

    seconds: float
    tokens: int
    share_read: float | None = None  # by the next turn; known only if refreshes kept the cache

    def refreshes(self, horizon: int) -> int:
        """Return how many refreshes would be sent in this pause, if at most `horizon` may be."""
        return min(horizon, math.ceil(self.seconds / INTERVAL) - 1) if self.seconds > 0 else 0

    @property
    def refreshes_needed(self) -> int:
        """How many refreshes it takes to keep the cache until the end of this pause."""
        return math.ceil((self.seconds - SHORT_LIFE) / INTERVAL)

    def is_bridged(self, refreshes: int) -> bool:
        """Return whether the cache would expire in this pause, but for this many refreshes."""
        return 0 < self.refreshes_needed <= refreshes


def rewrite_cost(entry: CatalogEntry | None, tokens: int) -> float:
    """Return how much more it costs to write these tokens than to read them, or 0 if unpriced."""
    written = price(entry, Usage(cache_creation=tokens), SHORT_LIFE) or 0
    return written - read_cost(entry, tokens)


def read_cost(entry: CatalogEntry | None, tokens: int) -> float:
    """Return what it costs to read these tokens from the cache, or 0 if they have no price."""
    return price(entry, Usage(cache_read=tokens), SHORT_LIFE) or 0


def can_pay(entry: CatalogEntry | None) -> bool:
    """Return whether one refresh costs less than the write that it could spare."""
    return read_cost(entry, 1000) < rewrite_cost(entry, 1000)


class Pauses(Struct):
    """The user's latest pauses, oldest first. They are saved across a restart."""

    past: list[Pause] = []

    def add(self, pause: Pause) -> None:
        """Remember a pause, unless it was too short for a refresh."""
        if pause.seconds > INTERVAL:
            self.past = [*self.past[1 - PAUSES_KEPT :], pause]

    def horizon(self, entry: CatalogEntry | None) -> int:
        """Return the number of refreshes that the next pause should get, at these prices."""
        if not can_pay(entry):
            return 0
        if len(self.past) < ENOUGH_PAUSES:
            return FIRST_HORIZON
        read, rewrite = read_cost(entry, 1000), rewrite_cost(entry, 1000)
        # One whole read is assumed, so that a single miss does not settle the matter.
        shares = [1.0, *(pause.share_read for pause in self.past if pause.share_read is not None)]
        usual = sum(shares) / len(shares)
        gains = [0.0] * (MAX_REFRESHES + 1)  # at [n], what the nth refresh would have gained
        tokens = [0] * (MAX_REFRESHES + 1)  # at [n], of the pauses that have time for n refreshes
        for pause in self.past:
            tokens[pause.refreshes(MAX_REFRESHES)] += pause.tokens
            if pause.seconds < ENDLESS and pause.is_bridged(MAX_REFRESHES):
                share = usual if pause.share_read is None else pause.share_read
                gains[pause.refreshes_needed] += pause.tokens * share * rewrite
        for nth in range(1, MAX_REFRESHES + 1):
            gains[nth] -= sum(tokens[nth:]) * read
        totals = list(accumulate(gains))
        return totals.index(max(totals))
