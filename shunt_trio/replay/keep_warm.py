"""Keep-warm on a transcript's clock: the server's own policy, with every refresh taken to hit."""

import math
from collections import Counter
from typing import NamedTuple

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.keep_warm import Policy, Warming, why_not_kept
from shunt_trio.cost.pauses import read_cost
from shunt_trio.cost.prompt_cache import NotKept, PromptCache
from shunt_trio.replay.requests import RecordedTurn
from shunt_trio.wire.hints import Hints


class _Paused(NamedTuple):
    hints: Hints
    warming: Warming


class SimulatedKeepWarm:
    """Keeps the caches of one user's sessions warm. It learns from them, so give them in order.

    Call `before` and `after` around each turn, and `end_session` after a session's last one.
    """

    def __init__(self) -> None:
        self.cost = 0.0  # of all refreshes so far
        self.spared = 0.0  # the writes that they turned into reads
        # For each turn, why keep-warm did not apply after it. None counts those where it did.
        self.not_kept: Counter[NotKept | None] = Counter()
        self._policy = Policy()
        self._paused: dict[tuple[bytes, bytes], _Paused] = {}  # by session and agent

    def before(self, turn: RecordedTurn) -> Warming | None:
        """Make the refreshes of the pause that `turn` ends. Return the prefix that got them."""
        paused = self._paused.pop((turn.hints.session, turn.hints.agent), None)
        if paused is None:
            return None
        is_kept = self._refresh(paused, turn.at, awaits_tool=not turn.history.is_human_turn)
        return paused.warming if is_kept else None

    def after(
        self,
        turn: RecordedTurn,
        ended: Warming | None,
        cache: PromptCache,
        backend: Backend,
        cache_read: int,
    ) -> None:
        """Start on the next pause. `ended` is what `before` gave, and `cache` has the new turn."""
        if ended:
            self.spared += self._policy.resumed(ended, turn.at, backend, cache_read)
        if cache.last_turn:
            warming = Warming(cache, backend, cache.last_turn.prefix)
            self._paused[turn.hints.session, turn.hints.agent] = _Paused(turn.hints, warming)

    def end_session(self, *, is_known: bool = False) -> None:
        """End every pause. Unless the gateway `is_known` to hear of it, refreshes go on in vain."""
        for paused in () if is_known else self._paused.values():
            if self._refresh(paused, math.inf, awaits_tool=False):
                self._policy.abandoned(paused.warming)
        self._paused.clear()

    def _refresh(self, paused: _Paused, until: float, *, awaits_tool: bool) -> bool:
        """Make each refresh that is due before `until`. Return whether keep-warm applies at all."""
        hints, warming = paused
        reason = why_not_kept(hints, warming.backend, warming.prefix, awaits_tool=awaits_tool)
        self.not_kept[reason] += 1
        applies = reason is None
        while reason is None and warming.due < until:
            reason = self._policy.why_stop(warming, warming.due)
            if reason is None:
                self.cost += read_cost(warming.backend.prices, warming.prefix.cached)
                self._policy.hit(warming, warming.due)
        warming.cache.not_kept = reason
        return applies
