"""The tables of `[models.router]` and `[models.subagents]`.

They are frozen and hold every effective value, so equality is a router's fingerprint.
"""

from shunt_trio.config.routers.base import Bounded, ModelId, Routing, Target, Tiers, public_id
from shunt_trio.config.routers.judged import (
    Advisor,
    Capability,
    Classifying,
    Custom,
    Escalation,
    JudgedOverlay,
    Trigger,
)
from shunt_trio.config.routers.plain import FixedOverlay, Noop, PlanExecute, Random
from shunt_trio.config.routers.scored import (
    Adaptive,
    Auto,
    Composite,
    JudgeFallback,
    Pinning,
    Stage,
)

__all__ = [
    "Adaptive",
    "Advisor",
    "Auto",
    "Bounded",
    "Capability",
    "Classifying",
    "Composite",
    "Custom",
    "Escalation",
    "FixedOverlay",
    "JudgeFallback",
    "JudgedOverlay",
    "ModelId",
    "Noop",
    "OverlayTable",
    "Pinning",
    "PlanExecute",
    "Random",
    "RouterTable",
    "Routing",
    "Stage",
    "Target",
    "Tiers",
    "Trigger",
    "public_id",
]

RouterTable = (
    Adaptive
    | Stage
    | Auto
    | Capability
    | Custom
    | Escalation
    | Composite
    | Advisor
    | PlanExecute
    | Random
    | Noop
)
OverlayTable = FixedOverlay | JudgedOverlay
