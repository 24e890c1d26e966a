"""`stage_router` and `auto`: failures and unproductive work push a session up.

A change of tier loses the prompt cache, so going down is harder than going up.
"""

from shunt_trio.config.routers import Auto, Stage
from shunt_trio.routing.base import Source, Tier, Turn
from shunt_trio.routing.pinned import Choice, PinnedRouter
from shunt_trio.routing.signals import Signals, estimate
from shunt_trio.routing.state import Context
from shunt_trio.routing.state.pins import Pin


class StageRouter(PinnedRouter):
    """Chooses a tier from the tool signals, moving up readily and down only on strong evidence."""

    def __init__(self, table: Stage | Auto, context: Context) -> None:
        self._rules = table.stage if isinstance(table, Auto) else table
        super().__init__(self._rules, context)
        if self._rules.picker == "capable_first":
            self.default_tier = Tier.CAPABLE

    def choose(self, turn: Turn, signals: Signals | None, pin: Pin | None) -> Choice:
        """Return the turn's tier, by the first of the rules below that applies.

        Evidence moves a conversation up at once, and holds it there for `capable_hold_turns`.
        Moving down also takes `min_dwell_turns` on the tier, and a confidence of
        `deescalate_threshold`.
        """
        rules = self._rules
        compacted = turn.hints.compacted or bool(pin and pin.compacted)
        new = estimate(signals, rules.confidence_threshold, self.default_tier, compacted=compacted)
        stay = rules.capable_hold_turns if new.demands_capable else 0

        if pin is None:
            return Choice(new.tier, new.source, 1, stay)
        if pin.tier is Tier.CAPABLE and pin.capable_turns_left > 0:
            return Choice(pin.tier, Source.CAPABLE_HOLD, pin.dwell + 1, pin.capable_turns_left - 1)
        if new.tier is pin.tier:
            return Choice(new.tier, new.source, pin.dwell + 1, stay)
        if not new.source.is_evidence:
            return Choice(pin.tier, Source.STICKY, pin.dwell + 1)
        if new.tier is Tier.CAPABLE:
            return Choice(new.tier, new.source, 1, stay)
        if pin.dwell >= rules.min_dwell_turns and new.confidence >= rules.deescalate_threshold:
            return Choice(new.tier, new.source, 1)
        return Choice(pin.tier, Source.STICKY, pin.dwell + 1)
