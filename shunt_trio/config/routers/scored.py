"""The routers that score tool signals."""

from typing import Annotated, Literal

from shunt_trio.config.routers.base import (
    WHEN,
    BaseThreshold,
    Bounded,
    CapableTarget,
    EfficientTarget,
    HashFallback,
    JudgeTarget,
    ModelId,
    Tiers,
    TwoTiers,
)
from shunt_trio.config.tables import Count, Fraction, Positive, Table, Text, doc
from shunt_trio.config.vocabulary import ToolSemantics

_Confidence = Annotated[Fraction, doc("A score must be stronger than this to count as evidence.")]
_Window = Annotated[Positive, doc("How many assistant messages count as recent.")]
_Hold = Annotated[Count, doc("Turns that stay capable after evidence, whatever they show.")]


class HandoffNotes(Table, kw_only=True):
    """Text added to `system` on a turn that changes tier. Each costs two prompt-cache misses."""

    escalation_note: Annotated[Text, doc("On the way up.")]
    deescalation_note: Annotated[Text | None, doc("On the way down.")] = None
    only_on_wrong_signal_escalation: Annotated[
        bool, doc("No note when it was the judge who went up.")
    ] = True


class JudgeFallback(Table, kw_only=True):
    """A judge for the turns that the signals leave open."""

    target: JudgeTarget
    base_threshold: BaseThreshold = 0.5
    classify_trigger: Annotated[Literal["every_request", "user_turn"], WHEN] = "every_request"


class Pinning(Bounded, kw_only=True):
    capable_target: CapableTarget
    efficient_target: EfficientTarget
    confidence_threshold: _Confidence = 0.5
    recent_turn_window: _Window = 3
    session_ttl_seconds: Annotated[Count, doc("An idle session's tier is then forgotten.")] = 3600
    tool_semantics: ToolSemantics = ToolSemantics()
    handoff_notes: HandoffNotes | None = None
    classifier: JudgeFallback | None = None

    @property
    def tiers(self) -> Tiers:
        return Tiers(self.capable_target, self.efficient_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return (self.classifier.target,) if self.classifier else ()


class Adaptive(Pinning, kw_only=True):
    """Goes up when tool calls fail, and comes down when they have stopped failing."""

    type: Literal["adaptive"] = "adaptive"
    settle_turns: Annotated[Positive, doc("Batches of results without a failure, to descend.")] = 5


class Stage(Pinning, kw_only=True):
    """Goes up when tool calls fail. With default thresholds it then stays up."""

    type: Literal["stage_router"] = "stage_router"
    picker: Annotated[
        Literal["efficient_first", "capable_first"], doc("The tier of a turn without evidence.")
    ] = "efficient_first"
    deescalate_threshold: Annotated[Fraction, doc("The confidence needed to descend.")] = 0.75
    min_dwell_turns: Annotated[Count, doc("Turns on the capable tier before descending.")] = 3
    capable_hold_turns: _Hold = 0


class Auto(TwoTiers, kw_only=True):
    """`stage_router` with every default."""

    type: Literal["auto"] = "auto"

    @property
    def stage(self) -> Stage:
        return Stage(capable_target=self.capable_target, efficient_target=self.efficient_target)


class CompositeJudge(Table, kw_only=True):
    """Sets the tier of turns without evidence."""

    target: JudgeTarget
    base_threshold: BaseThreshold
    classify_trigger: Annotated[Literal["user_turn", "new_session"], WHEN]
    message_hash_fallback: HashFallback = False


class CompositeStage(TwoTiers, kw_only=True):
    """Decides the turns that have evidence."""

    confidence_threshold: _Confidence
    recent_turn_window: _Window = 3
    capable_hold_turns: _Hold = 0
    tool_semantics: ToolSemantics = ToolSemantics()


class Composite(Bounded, kw_only=True):
    """A judge sets the default tier, and tool signals overrule it turn by turn."""

    type: Literal["composite"]
    classifier: CompositeJudge
    stage: CompositeStage

    @property
    def tiers(self) -> Tiers:
        return self.stage.tiers

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return (self.classifier.target,)
