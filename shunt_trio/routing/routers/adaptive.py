"""`adaptive`: up on the stage router's evidence, and down again once the trouble is over.

It comes down only where that pays: the efficient tier must find its prompt cache again.
"""

from itertools import islice

from shunt_trio.config.routers import Adaptive
from shunt_trio.routing.base import Source, Tier, Turn
from shunt_trio.routing.routers.stage_router import Choice, PinnedRouter
from shunt_trio.routing.signals import Signals, batch_failed, estimate
from shunt_trio.routing.state import Context
from shunt_trio.routing.state.pins import Pin
from shunt_trio.wire.markers import is_full


class AdaptiveRouter(PinnedRouter):
    counts_batches = True

    def __init__(self, table: Adaptive, context: Context) -> None:
        super().__init__(table, context)
        self._rules = table
        self._state = context.state
        self._has_bookmarks = context.config.server.cache_bookmarks
        self._capable, self._efficient = map(context.config.chain, table.tiers)

    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        new = estimate(signals, self._rules.confidence_threshold)
        if pin is None or pin.tier is Tier.EFFICIENT:
            return Choice(new.tier, new.source)
        if new.demands_capable:
            return Choice(new.tier, new.source, by_judge=pin.by_judge)
        if not pin.by_judge or turn.history.is_human_turn:
            if self._has_settled(turn) and self._can_return(turn):
                return Choice(Tier.EFFICIENT, Source.SETTLED)
            if self._state.conversation(turn).cache.has_expired(turn.now):
                return Choice(Tier.EFFICIENT, Source.CACHE_COLD)
        return Choice(Tier.CAPABLE, Source.STICKY, by_judge=pin.by_judge)

    def _has_settled(self, turn: Turn) -> bool:
        count = min(self._rules.settle_turns, turn.history.depth)
        return not any(map(batch_failed, islice(turn.history.latest_batches(), count)))

    def _can_return(self, turn: Turn) -> bool:
        """Whether coming down would keep the cache in reach, or there is none to lose."""
        conversation = self._state.conversation(turn)
        if not self._efficient[0].is_claude:  # other providers find a prefix without a marker
            return True
        if self._has_bookmarks and conversation.bookmarks_work and not is_full(turn.request):
            return True
        return not any(conversation.cache.find(backend, turn.prompt) for backend in self._capable)
