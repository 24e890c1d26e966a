"""`adaptive`: up on the stage router's evidence, and down again once the trouble is over.

It comes down only where that pays: the efficient tier must find its prompt cache again.
"""

from itertools import islice

from shunt_trio.config.routers import Adaptive
from shunt_trio.routing.base import Source, Tier, Turn
from shunt_trio.routing.memory import Context
from shunt_trio.routing.pinning import Choice, PinningRouter
from shunt_trio.routing.pins import Pin
from shunt_trio.routing.scorer import estimate
from shunt_trio.routing.signals import Signals, batch_failed
from shunt_trio.routing.trails import Trail


class AdaptiveRouter(PinningRouter):
    counts_batches = True

    def __init__(self, table: Adaptive, context: Context) -> None:
        super().__init__(table, context)
        self._rules = table
        self._trails = context.memory.trails
        self._has_bookmarks = context.config.server.cache_bookmarks
        self._needs_bookmarks = context.config.chain(table.efficient_target)[0].is_claude

    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        new = estimate(signals, self._rules.confidence_threshold)
        if pin is None or pin.tier is Tier.EFFICIENT:
            return Choice(new.tier, new.source)
        if new.demands_capable:
            return Choice(new.tier, new.source, by_judge=pin.by_judge)
        if not pin.by_judge or turn.history.is_human_turn:
            if self._has_settled(turn) and self._can_return(turn):
                return Choice(Tier.EFFICIENT, Source.SETTLED)
            if turn.now - pin.last_seen > turn.cache_life:
                return Choice(Tier.EFFICIENT, Source.CACHE_COLD)
        return Choice(Tier.CAPABLE, Source.STICKY, by_judge=pin.by_judge)

    def _has_settled(self, turn: Turn) -> bool:
        count = min(self._rules.settle_turns, turn.history.depth)
        return not any(map(batch_failed, islice(turn.history.latest_batches(), count)))

    def _can_return(self, turn: Turn) -> bool:
        trail = self._trails.get(turn.conversation_key) or Trail()
        finds_its_cache = self._has_bookmarks and trail.bookmarks_work
        return finds_its_cache or not self._needs_bookmarks or trail.is_compacted(turn)
