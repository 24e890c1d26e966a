"""From signals to the tier that this turn, taken alone, calls for."""

from msgspec import Struct

from shunt_trio.routing.base import Source, Tier
from shunt_trio.routing.signals import CRITICAL, Signals


class Estimate(Struct, frozen=True):
    tier: Tier
    source: Source
    confidence: float = 0.0

    @property
    def demands_capable(self) -> bool:
        return self.tier is Tier.CAPABLE and self.source.is_evidence


def estimate(
    signals: Signals | None,
    threshold: float,
    default: Tier = Tier.EFFICIENT,
    *,
    compacted: bool = False,
) -> Estimate:
    if compacted or (signals and signals.severity >= CRITICAL):
        return Estimate(Tier.CAPABLE, Source.OVERRIDE, 1.0)
    if signals is None:
        return Estimate(default, Source.NO_SIGNAL)
    score = signals.score
    if abs(score) > threshold:
        return Estimate(
            Tier.CAPABLE if score > 0 else Tier.EFFICIENT, Source.DIMENSIONS, abs(score)
        )
    return Estimate(default, Source.FALL_OPEN, abs(score))
