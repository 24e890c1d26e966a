"""The tables of `[models.router]` and `[models.subagents]`.

They are frozen and hold every effective value. So two tables are equal exactly if nothing in them
was edited. A pin keeps its router's table, and by that a reload tells whether the pin still holds.
"""

import math
import re
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.tables import (
    Count,
    Extra,
    Fraction,
    Positive,
    Table,
    Text,
    Word,
    doc,
    shaped,
)
from shunt_trio.config.verdict_schema import compile_schema
from shunt_trio.config.vocabulary import ToolSemantics
from shunt_trio.wire.headers import NAME

ModelId = str
Target = Annotated[ModelId, Meta(pattern=r"\S", title="a model id")]

CapableTarget = Annotated[Target, doc("Serves the hard turns.")]
EfficientTarget = Annotated[Target, doc("Serves the rest.")]
JudgeTarget = Annotated[Target, doc("The judge. No upstream of its chain may be `passthrough`.")]
BaseThreshold = Annotated[
    Fraction, doc("The cheaper model serves when the judge gives it at least this chance.")
]
WHEN = doc("When the judge is asked.")
HashFallback = Annotated[bool, doc("Tell sessions without an id apart by their first message.")]
OwnPrompt = Annotated[Text | None, doc("In place of the packaged prompt.")]


def public_id(model: str) -> ModelId:
    """Less the suffix that only tells Claude Code to assume a million-token window."""
    return model[:-4] if model.endswith(("[1m]", "[1M]")) else model


class Tiers(NamedTuple):
    capable: ModelId
    efficient: ModelId

    def other(self, target: ModelId) -> ModelId:
        return self.efficient if target == self.capable else self.capable


class Routing(Table):
    """What the rest of the gateway may ask of any router's table."""

    @property
    def tiers(self) -> Tiers | None:
        return None

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return self.tiers or ()

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return ()

    @property
    def adds_notes(self) -> bool:
        """Whether it may add text to a request."""
        return False


class TwoTiers(Routing, kw_only=True):
    capable_target: CapableTarget
    efficient_target: EfficientTarget

    @property
    def tiers(self) -> Tiers:
        return Tiers(self.capable_target, self.efficient_target)


class Bounded(Routing):
    """For a router that asks a judge. Only `escalation` and `advisor` hold turns."""

    judge_timeout_ms: Annotated[Positive, doc("For a whole judge call.")] = 30_000
    judge_max_response_bytes: Annotated[Positive, doc("For a judge's reply.")] = 65_536
    max_judge_calls: Annotated[Positive, doc("For each session and each of its sub-agents.")] = 8
    gated_max_bytes: Annotated[Positive, doc("For a held turn.")] = 8 << 20
    gated_idle_ms: Annotated[Positive, doc("The longest silence in a held turn.")] = 60_000
    gated_max_duration_ms: Annotated[Positive, doc("For a whole held turn.")] = 600_000


_Confidence = Annotated[Fraction, doc("A score must be stronger than this to count as evidence.")]
_Window = Annotated[Positive, doc("How many assistant messages count as recent.")]
_Hold = Annotated[Count, doc("Turns that stay capable after evidence, whatever they show.")]


class HandoffNotes(Table, kw_only=True):
    """Text added to a turn that changes tier."""

    escalation_note: Annotated[Text, doc("On the way up.")]
    deescalation_note: Annotated[Text | None, doc("On the way down.")] = None
    only_on_wrong_signal_escalation: Annotated[
        bool, doc("No note when it was the judge who went up.")
    ] = True


class JudgeFallback(Table, kw_only=True):
    """A judge for the turns that the signals leave open."""

    target: JudgeTarget
    base_threshold: BaseThreshold = 0.5
    classify_trigger: Annotated[
        Literal["every_request", "user_turn", "new_session"],
        doc("When the judge is asked. Here `new_session` is the same as `every_request`."),
    ] = "every_request"


class Pinned(Bounded, kw_only=True):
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

    @property
    def adds_notes(self) -> bool:
        return self.handoff_notes is not None


class Adaptive(Pinned, kw_only=True):
    """The capable model when you ask, while your limits have room, or when tool calls fail."""

    type: Literal["adaptive"] = "adaptive"
    settle_turns: Annotated[Positive, doc("Batches of results without a failure, to descend.")] = 5
    pace: Annotated[
        Literal["subscription", "always", "never"],
        doc("Whose turns stay on the capable tier while every allowance is on pace."),
    ] = "subscription"
    cheap_move_dollars: Annotated[
        float, doc("One failure moves a session up only if that adds no more than this.", ge=0)
    ] = 0.10
    follow_asks: Annotated[
        bool, doc("Plan mode, `ultrathink`, a high effort and a Plan agent get the capable tier.")
    ] = True


class Stage(Pinned, kw_only=True):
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


Trigger = Literal["every_request", "user_turn", "new_session"]

_OutputTokens = Annotated[Positive, doc("`max_tokens` of a judge call.")]


class Classifying(Bounded, kw_only=True):
    type: Literal["llm_classifier"]
    classify_trigger: Annotated[Trigger, WHEN] = "every_request"
    message_hash_fallback: HashFallback = False
    recent_turn_window: Annotated[
        Positive | None, doc("Show the judge this many last messages, not just the last prompt.")
    ] = None
    max_output_tokens: _OutputTokens = 4096

    def __post_init__(self) -> None:
        if self.message_hash_fallback and self.classify_trigger != "new_session":
            raise ConfigError("message_hash_fallback", 'needs classify_trigger = "new_session"')


def _check_prompt(prompt: str | None) -> None:
    if prompt and "{{RESPONSE_SCHEMA}}" in prompt:
        raise ConfigError("prompt", "must not hold {{RESPONSE_SCHEMA}}; the schema is sent apart")


class Capability(Classifying, kw_only=True):
    """A judge estimates the weak model's chance of finishing the task."""

    mode: Literal["capability"]
    classifier_target: JudgeTarget
    strong_target: CapableTarget
    weak_target: EfficientTarget
    base_threshold: BaseThreshold
    threshold_step: Annotated[
        float, doc("Added once for an uncertain task and twice for an unsupported one.", ge=0)
    ] = 0.0
    prompt: OwnPrompt = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_prompt(self.prompt)
        if self.base_threshold + 2 * self.threshold_step > 1 + 1e-9:
            raise ConfigError("threshold_step", "expected base_threshold + 2 * step of at most 1")

    @property
    def tiers(self) -> Tiers:
        return Tiers(self.strong_target, self.weak_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return (self.classifier_target,)


class Policy(Table, kw_only=True):
    """Where the verdict names its group."""

    type: Literal["target_selector"]
    selector: Annotated[
        str, shaped("(/([^~/]|~[01])*)+", "a JSON Pointer"), doc("Such as `/target`.")
    ]


class Custom(Classifying, kw_only=True):
    """A judge names a group of models, by your own prompt and schema."""

    mode: Literal["custom"]
    models: Annotated[
        dict[Text, tuple[Target, ...]],
        doc('Group name = ids. Group "judge" is the judge; group "any" must list all other ids.'),
    ]
    default_target: Annotated[Text, doc("The group that serves when the judge fails.")]
    prompt: Annotated[Text, doc("The judge's system prompt.")]
    response_schema: Annotated[str, doc("The verdict's JSON Schema, as JSON text.")]
    policy: Policy

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_prompt(self.prompt)
        for name in ("any", "judge"):
            if not self.models.get(name):
                raise ConfigError(f"models.{name}", "expected one or more model ids")
        for name, group in self.groups.items():
            if not set(group) <= set(self.models["any"]):
                raise ConfigError(f"models.{name}", "expected only ids that are in `models.any`")
        if self.default_target not in self.groups:
            raise ConfigError("default_target", f"expected one of {', '.join(self.groups)}")
        compile_schema(self.response_schema)

    @property
    def groups(self) -> dict[str, tuple[ModelId, ...]]:
        """Those that a verdict may name."""
        return {name: ids for name, ids in sorted(self.models.items()) if ids and name != "judge"}

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return tuple(model for group in self.groups.values() for model in group)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return self.models["judge"]


class JudgedOverlay(Custom, kw_only=True):
    """A judge names each sub-agent's group of models."""

    classify_trigger: Annotated[Literal["new_session", "every_request"], WHEN] = "new_session"

    def __post_init__(self) -> None:
        if self.message_hash_fallback:
            raise ConfigError("message_hash_fallback", "expected false: a sub-agent has an id")
        super().__post_init__()


class EscalationRules(Table):
    """What the judge sees, and how often it must agree."""

    confirmations: Annotated[Positive, doc("Verdicts in a row that move the session up.")] = 2
    recent_turn_window: Annotated[Positive, doc("How many last messages the judge sees.")] = 28
    window_message_chars: Annotated[int, doc("Each is cut to this length.", ge=50)] = 500


class Escalation(Bounded, kw_only=True):
    """The weak model answers, and a judge moves the session up for good if it is stuck."""

    type: Literal["llm_classifier"]
    mode: Literal["escalation"]
    classifier_target: JudgeTarget
    strong_target: CapableTarget
    weak_target: EfficientTarget
    prompt: OwnPrompt = None
    max_output_tokens: _OutputTokens = 4096
    escalation: EscalationRules = EscalationRules()

    def __post_init__(self) -> None:
        _check_prompt(self.prompt)

    @property
    def tiers(self) -> Tiers:
        return Tiers(self.strong_target, self.weak_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return (self.classifier_target,)


class Advisor(Bounded, kw_only=True):
    """One model does the work, and another reviews it before it may stop."""

    type: Literal["advisor"]
    executor_target: Annotated[Target, doc("Writes every answer.")]
    advisor_target: JudgeTarget
    gate_trigger: Annotated[
        Literal["no_tool_call", "pattern"], doc("Which answers are reviewed.")
    ] = "no_tool_call"
    gate_trigger_pattern: Annotated[
        str | None, doc("For `pattern`: a regular expression to find in the answer's text.")
    ] = None
    max_reviews: Annotated[Positive, doc("For each session, sub-agents included.")] = 1
    gate_stall_turns: Annotated[
        Count, doc("Also review once when a conversation has this many answers. 0 is never.")
    ] = 0
    gate_min_tool_results: Annotated[
        Count, doc("`no_tool_call` waits for this many tool results.")
    ] = 0
    advisor_max_tokens: _OutputTokens = 2048
    advisor_temperature: Annotated[
        float | None, doc("Sent only if set, and if the model takes it.")
    ] = None
    transcript_max_chars: Annotated[
        int, doc("How much of the conversation the advisor reads.", ge=256)
    ] = 200_000
    fail_open: Annotated[bool, doc("Serve an answer whose review failed; if not, 502.")] = True
    reviewer_system_prompt: Annotated[str | None, doc("In place of the packaged prompt.")] = None
    redo_feedback_prefix: Annotated[
        str | None, doc("In place of the packaged text before the advisor's plan.")
    ] = None

    def __post_init__(self) -> None:
        pattern = self.gate_trigger_pattern
        if pattern == "" or (pattern is None) == (self.gate_trigger == "pattern"):
            problem = 'expected a pattern if, and only if, gate_trigger = "pattern"'
            raise ConfigError("gate_trigger_pattern", problem)
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError):
            raise ConfigError("gate_trigger_pattern", "expected a regular expression") from None

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return (self.executor_target,)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        return (self.advisor_target,)

    @property
    def adds_notes(self) -> bool:
        return True


class PlanExecute(TwoTiers, kw_only=True):
    """The capable model plans, and from the first edit on the efficient one works."""

    type: Literal["plan_execute"]
    planning_prompt: OwnPrompt = None
    handoff_prompt: Annotated[Text | None, doc("Said to the efficient model at the start.")] = None
    planner_reasoning_as_text: Annotated[
        bool, doc("At the handoff, show the planner's thinking as text.")
    ] = False
    tool_semantics: ToolSemantics = ToolSemantics()

    @property
    def adds_notes(self) -> bool:
        return True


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


Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = get_args(Day)
_TimeOfDay = Annotated[str, shaped("([01][0-9]|2[0-3]):[0-5][0-9]", "a time from 00:00 to 23:59")]


class TimeBetween(Table, kw_only=True):
    """A part of every day."""

    start: Annotated[_TimeOfDay, doc("Its first minute.")]
    end: Annotated[
        _TimeOfDay, doc("The minute after it. One that is not after `start` is the next day's.")
    ]


class HeaderMatch(Table, kw_only=True):
    """A header of the request. ASCII case is ignored."""

    name: Annotated[str, shaped(NAME, "a header name"), doc("Only its first value counts.")]
    value: Annotated[Text, doc("What to look for.")]
    mode: Annotated[Literal["equals", "contains", "starts_with"], doc("How to look.")] = "equals"


class When(Table, kw_only=True):
    """One or more conditions, which must all hold."""

    time_between: TimeBetween | None = None
    days: Annotated[tuple[Day, ...] | None, doc("Today is one of these, from `mon` to `sun`.")] = (
        None
    )
    header: HeaderMatch | None = None
    model_starts_with: Annotated[Text | None, doc("How the requested id starts.")] = None

    def __post_init__(self) -> None:
        if self.days == ():
            raise ConfigError("days", "expected one or more days")
        if not (self.time_between or self.days or self.header or self.model_starts_with):
            problem = "expected one or more of time_between, days, header, model_starts_with"
            raise ConfigError("", problem)


class Rule(Table, kw_only=True):
    """The first rule that holds picks the target."""

    name: Annotated[str, doc("What errors call it.")]
    target: Annotated[Target, doc("Serves when the rule holds.")]
    priority: Annotated[Count, doc("Lower goes first; ties keep the file's order.")] = 0
    when: When


class Conditional(Routing, kw_only=True):
    """Rules over the clock and the headers."""

    type: Literal["conditional"]
    default_target: Annotated[Target, doc("Serves when no rule holds.")]
    utc_offset_hours: Annotated[
        float, doc("The rules' time zone. There is no daylight saving.", ge=-12, le=14)
    ] = 0.0
    rules: tuple[Rule, ...]

    def __post_init__(self) -> None:
        if not self.rules:
            raise ConfigError("rules", "expected one or more rules")

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        return (self.default_target, *(rule.target for rule in self.rules))


_Path = Annotated[str, shaped(r"[^\0]*[^\0\s]\s*", "a path")]


class Prefill(Routing, kw_only=True):
    """A local model reads each prompt, and trained heads pick the target.

    It needs the extra `shunt-trio[prefill]`, and a checkpoint of your own: none is shipped.
    """

    extra = Extra("prefill", ("torch", "transformers"))

    type: Literal["prefill_router"]
    targets: Annotated[
        tuple[Target, ...], doc("A model id for each head, in order. The first is the default.")
    ]
    checkpoint: Annotated[_Path, doc("Absolute, or from the config's folder.")]
    device: Annotated[
        Annotated[str, shaped("cpu|mps|cuda(:[0-9]+)?", "`cpu`, `mps`, `cuda` or `cuda:N`")] | None,
        doc("By default the first that there is of CUDA, MPS and the CPU."),
    ] = None
    cache_dir: Annotated[_Path | None, doc("In place of Hugging Face's own cache.")] = None
    max_length: Annotated[Positive, doc("The model reads this many tokens at most.")] = 2048
    batch_size: Annotated[Positive | None, doc("No effect: prompts are read one by one.")] = None
    timeout_ms: Annotated[Positive, doc("For a prediction, with its wait for others.")] = 30_000
    load_timeout_ms: Annotated[Positive, doc("For a load, with any download.")] = 600_000

    def __post_init__(self) -> None:
        if not 0 < len(self.targets) == len(set(self.targets)):
            raise ConfigError("targets", "expected one or more model ids, each once")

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
    | Conditional
    | Prefill
    | Noop
)
OverlayTable = FixedOverlay | JudgedOverlay
