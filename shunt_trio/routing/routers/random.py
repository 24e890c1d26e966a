"""`random`: a weighted split, for canaries.

A session's draw is a hash, so it keeps its target across restarts with nothing stored.
"""

import hashlib
from bisect import bisect_right
from itertools import accumulate

from shunt_trio.config.routers import ModelId, Random
from shunt_trio.routing.base import Decision, Plan, Source, Turn
from shunt_trio.routing.state import Context, Draws


class RandomRouter:
    """Picks a target at random by weight, either for each request or once for each session."""

    def __init__(self, table: Random, context: Context) -> None:
        self._table = table
        self._totals = list(accumulate(table.shares))
        self._salt = (table.seed or 0).to_bytes(8, "little") + context.model.encode()
        self._draws = context.state.draws.setdefault(context.model, Draws(table.seed))
        self.default = Decision(self._target(0), Source.RANDOM)

    def plan(self, turn: Turn) -> Plan:
        """Plan the turn for the target that its session's hash, or else the next draw, picks."""
        if self._table.affinity == "session" and turn.hints.session_id:
            draw = int.from_bytes(hashlib.sha256(self._salt + turn.hints.session_id).digest()[:8])
            return Plan.fixed(Decision(self._target(draw), Source.RANDOM_SESSION))
        decision = Decision(self._target(self._draws.upcoming), Source.RANDOM)
        return Plan.fixed(decision, self._draws.advance)

    def _target(self, draw: int) -> ModelId:
        """Map a random 64-bit number to a target, in proportion to the weights."""
        total = self._totals[-1]
        point = (draw >> 11) / 2**53 * total
        # Rounding can put the point at the very end, which belongs to the last enabled target.
        last_enabled = self._totals.index(total)
        index = min(bisect_right(self._totals, point), last_enabled)
        return self._table.targets[index]
