"""The routers, and the overlay, that need neither a score nor a judge."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.routers.base import (
    ModelId,
    OwnPrompt,
    Routing,
    Target,
    TwoTiers,
)
from shunt_trio.config.tables import Count, Text, Word, doc
from shunt_trio.config.vocabulary import ToolSemantics


class PlanExecute(TwoTiers, kw_only=True):
    """The capable model plans, and from the first edit on the efficient one works."""

    type: Literal["plan_execute"]
    planning_prompt: OwnPrompt = None
    handoff_prompt: Annotated[Text | None, doc("Said to the efficient model at the start.")] = None
    planner_reasoning_as_text: Annotated[
        bool, doc("At the handoff, show the planner's thinking as text.")
    ] = False
    tool_semantics: ToolSemantics = ToolSemantics()


class Random(Routing, kw_only=True):
    """A weighted split, for canaries."""

    type: Literal["random"]
    targets: Annotated[tuple[Target, ...], doc("The model ids.")]
    weights: Annotated[
        tuple[Annotated[float, Meta(ge=0)], ...] | None, doc("One for each; equal by default.")
    ] = None
    seed: Annotated[Count | None, doc("Makes the draws repeatable. Below 2^64.")] = None
    affinity: Annotated[Literal["session", "request"], doc("What one draw is for.")] = "session"

    def __post_init__(self) -> None:
        if not self.targets:
            raise ConfigError("targets", "expected one or more model ids")
        if len(self.shares) != len(self.targets) or not 0 < sum(self.shares) < math.inf:
            raise ConfigError("weights", "expected one for each target, with a finite sum above 0")

    @property
    def shares(self) -> tuple[float, ...]:
        return (1.0,) * len(self.targets) if self.weights is None else self.weights

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return self.targets


class Noop(Routing, kw_only=True):
    """Gives an empty answer and calls nobody: a test of the wiring."""

    type: Literal["noop"]


class FixedOverlay(Routing, kw_only=True):
    """Sends sub-agents to a model of their own."""

    type: Literal["passthrough"]
    target: Annotated[Target, doc("Serves every sub-agent that `by_type` does not name.")]
    by_type: Annotated[dict[Word, Target], doc("Agent type = model id. Needs hint headers.")] = {}

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return (self.target, *self.by_type.values())
