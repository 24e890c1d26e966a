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

CapableTarget = Annotated[Target, doc("The stronger model, which serves the hard turns.")]
EfficientTarget = Annotated[Target, doc("The cheaper model, which serves the routine turns.")]
JudgeTarget = Annotated[
    Target,
    doc(
        "The model that is asked for the verdict. It never gets the client's credential,"
        " so none of its upstreams may be `passthrough`."
    ),
]
BaseThreshold = Annotated[
    Fraction,
    doc(
        "The cheaper model serves if the judge gives it at least this chance of finishing the task."
    ),
]
WHEN = doc(
    "When to ask the judge: `every_request` is on every turn, `user_turn` at each of"
    " your prompts, and `new_session` once."
)
HashFallback = Annotated[bool, doc("Tell sessions without an id apart by their first message.")]
OwnPrompt = Annotated[Text | None, doc("Your own prompt, to use in place of the built-in one.")]


def public_id(model: str) -> ModelId:
    """Return a model id without `[1m]`, the suffix that tells Claude Code to assume a big
    window.
    """
    return model[:-4] if model.endswith(("[1m]", "[1M]")) else model


class Tiers(NamedTuple):
    """The model ids of a router's two targets: the stronger one and the cheaper one."""

    capable: ModelId
    efficient: ModelId

    def other(self, target: ModelId) -> ModelId:
        """Return the id of the tier that `target` is not."""
        return self.efficient if target == self.capable else self.capable


class Routing(Table):
    """The base of every router's table. It says which models the router may call."""

    @property
    def tiers(self) -> Tiers | None:
        """The capable and efficient targets, or None for a router that has no such pair."""
        return None

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The ids of all the models that may answer a turn under this router."""
        return self.tiers or ()

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The ids of the models that this router may ask for a verdict."""
        return ()

    @property
    def adds_notes(self) -> bool:
        """Whether this router may add text of its own to a request."""
        return False


class TwoTiers(Routing, kw_only=True):
    """The keys of a router that chooses between a capable and an efficient model."""

    capable_target: CapableTarget
    efficient_target: EfficientTarget

    @property
    def tiers(self) -> Tiers:
        """The ids in `capable_target` and `efficient_target`."""
        return Tiers(self.capable_target, self.efficient_target)


class Bounded(Routing):
    """Limits for a router that asks a judge.

    The `gated_` keys apply only to `escalation` and `advisor`, which hold an answer back until the
    judge has read it.
    """

    judge_timeout_ms: Annotated[Positive, doc("How long one call to the judge may take.")] = 30_000
    judge_max_response_bytes: Annotated[
        Positive, doc("The largest reply that the judge may give.")
    ] = 65_536
    max_judge_calls: Annotated[
        Positive,
        doc(
            "How many times each session, and each of its sub-agents, may call the judge."
            " After that, the router goes on without verdicts."
        ),
    ] = 8
    gated_max_bytes: Annotated[Positive, doc("The largest answer that is held back.")] = 8 << 20
    gated_idle_ms: Annotated[Positive, doc("How long a held answer may be silent.")] = 60_000
    gated_max_duration_ms: Annotated[Positive, doc("How long a held answer may take in all.")] = (
        600_000
    )


_Confidence = Annotated[
    Fraction,
    doc(
        "How strong the score of the tool signals must be to change the tier. One signal"
        " scores 0.46, and two score 0.76."
    ),
]
_Window = Annotated[
    Positive, doc("How many of the latest assistant messages the tool signals are read from.")
]
_Hold = Annotated[
    Count,
    doc(
        "After failures have called for the capable model, keep it for this many more"
        " turns, whatever happens in them."
    ),
]


class HandoffNotes(Table, kw_only=True):
    """Text added to a turn that changes tier."""

    escalation_note: Annotated[
        Text, doc("The text to add when a session moves up to the capable model.")
    ]
    deescalation_note: Annotated[
        Text | None, doc("The text to add when a session comes down to the efficient model.")
    ] = None
    only_on_wrong_signal_escalation: Annotated[
        bool,
        doc(
            "Add `escalation_note` only when failing tool calls caused the move, and not when"
            " the judge did."
        ),
    ] = True


class JudgeFallback(Table, kw_only=True):
    """A judge, which decides the turns for which the tool signals are too weak."""

    target: JudgeTarget
    base_threshold: BaseThreshold = 0.5
    classify_trigger: Annotated[
        Literal["every_request", "user_turn", "new_session"],
        doc(
            "When to ask the judge: `every_request` is on every such turn, and `user_turn`"
            " only at your prompts. Here `new_session` works like `every_request`."
        ),
    ] = "every_request"


class Pinned(Bounded, kw_only=True):
    """The keys that `adaptive` and `stage_router` share. Both keep a conversation on a tier."""

    capable_target: CapableTarget
    efficient_target: EfficientTarget
    confidence_threshold: _Confidence = 0.5
    recent_turn_window: _Window = 3
    session_ttl_seconds: Annotated[
        Count, doc("A session's tier is forgotten when it has been idle for this long.")
    ] = 3600
    tool_semantics: ToolSemantics = ToolSemantics()
    handoff_notes: HandoffNotes | None = None
    classifier: JudgeFallback | None = None

    @property
    def tiers(self) -> Tiers:
        """The ids in `capable_target` and `efficient_target`."""
        return Tiers(self.capable_target, self.efficient_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The id of the `classifier`'s judge, if there is one."""
        return (self.classifier.target,) if self.classifier else ()

    @property
    def adds_notes(self) -> bool:
        """Whether `handoff_notes` are set, to be added when the tier changes."""
        return self.handoff_notes is not None


class Adaptive(Pinned, kw_only=True):
    """Picks the capable model when you ask, while your limits have room, or when tools fail."""

    type: Literal["adaptive"] = "adaptive"
    settle_turns: Annotated[
        Positive,
        doc(
            "After failures, a session comes down once this many rounds of tool calls have"
            " passed without another."
        ),
    ] = 5
    pace: Annotated[
        Literal["subscription", "always", "never"],
        doc(
            "Who gets the capable model while their limits and budgets are being used slowly"
            " enough to last: only a `subscription`, `always` everyone, or `never` anyone."
        ),
    ] = "subscription"
    cheap_move_dollars: Annotated[
        float,
        doc(
            "A single failure moves a session up only if the move adds no more than this to"
            " the turn's cost.",
            ge=0,
        ),
    ] = 0.10
    follow_asks: Annotated[
        bool, doc("Plan mode, `ultrathink`, a high effort and a Plan agent get the capable tier.")
    ] = True


class Stage(Pinned, kw_only=True):
    """Moves to the capable model when tool calls fail, and by default then stays there."""

    type: Literal["stage_router"] = "stage_router"
    picker: Annotated[
        Literal["efficient_first", "capable_first"],
        doc("Which tier serves while the tool signals are too weak to decide."),
    ] = "efficient_first"
    deescalate_threshold: Annotated[
        Fraction,
        doc(
            "How strong the score toward the efficient model must be for a session to come"
            " down. That score never exceeds 0.46."
        ),
    ] = 0.75
    min_dwell_turns: Annotated[
        Count, doc("How many turns a session stays on the capable model before it may come down.")
    ] = 3
    capable_hold_turns: _Hold = 0


class Auto(TwoTiers, kw_only=True):
    """The same as `stage_router`, with every other key at its default."""

    type: Literal["auto"] = "auto"

    @property
    def stage(self) -> Stage:
        """The `stage_router` table that this one is short for."""
        return Stage(capable_target=self.capable_target, efficient_target=self.efficient_target)


class CompositeJudge(Table, kw_only=True):
    """The judge, which sets the tier unless the tool signals overrule it."""

    target: JudgeTarget
    base_threshold: BaseThreshold
    classify_trigger: Annotated[Literal["user_turn", "new_session"], WHEN]
    message_hash_fallback: HashFallback = False


class CompositeStage(TwoTiers, kw_only=True):
    """The two models, and the tool signals that can overrule the judge."""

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
        """The capable and efficient targets, which are set in the `stage` table."""
        return self.stage.tiers

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The id of the `classifier`'s judge."""
        return (self.classifier.target,)


Trigger = Literal["every_request", "user_turn", "new_session"]

_OutputTokens = Annotated[
    Positive, doc("The most tokens that the judge may write, including its thinking.")
]


class Classifying(Bounded, kw_only=True):
    """The keys that the `capability` and `custom` modes of `llm_classifier` share."""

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
    """Raise `ConfigError` if a judge's prompt has the placeholder `{{RESPONSE_SCHEMA}}`."""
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
        float,
        doc(
            "Added to `base_threshold` if the model could be wrong without knowing it, and"
            " added twice if it could not check its result.",
            ge=0,
        ),
    ] = 0.0
    prompt: OwnPrompt = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_prompt(self.prompt)
        if self.base_threshold + 2 * self.threshold_step > 1 + 1e-9:
            raise ConfigError("threshold_step", "expected base_threshold + 2 * step of at most 1")

    @property
    def tiers(self) -> Tiers:
        """The strong target as the capable tier, and the weak target as the efficient one."""
        return Tiers(self.strong_target, self.weak_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The id of the judge, `classifier_target`."""
        return (self.classifier_target,)


class Policy(Table, kw_only=True):
    """Says which field of the verdict holds the name of the group."""

    type: Literal["target_selector"]
    selector: Annotated[
        str,
        shaped("(/([^~/]|~[01])*)+", "a JSON Pointer"),
        doc("The path to that field, such as `/target`."),
    ]


class Custom(Classifying, kw_only=True):
    """A judge names a group of models, by your own prompt and schema."""

    mode: Literal["custom"]
    models: Annotated[
        dict[Text, tuple[Target, ...]],
        doc(
            "For each group's name, its model ids, of which the first serves. The group"
            " `judge` holds the judge, and the group `any` must list the ids of all other"
            " groups."
        ),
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
        """The model ids of each group that a verdict may name: all but `judge` and empty ones."""
        return {name: ids for name, ids in sorted(self.models.items()) if ids and name != "judge"}

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The ids in every group that a verdict may name."""
        return tuple(model for group in self.groups.values() for model in group)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The ids in the group called `judge`."""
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

    confirmations: Annotated[
        Positive,
        doc("The session moves up after this many verdicts in a row that the work is stuck."),
    ] = 2
    recent_turn_window: Annotated[
        Positive, doc("How many of the latest messages the judge sees.")
    ] = 28
    window_message_chars: Annotated[
        int, doc("Each of those messages is cut to this many characters.", ge=50)
    ] = 500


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
        """The strong target as the capable tier, and the weak target as the efficient one."""
        return Tiers(self.strong_target, self.weak_target)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The id of the judge, `classifier_target`."""
        return (self.classifier_target,)


class Advisor(Bounded, kw_only=True):
    """One model does the work, and another reviews it before it may stop."""

    type: Literal["advisor"]
    executor_target: Annotated[
        Target, doc("The model that does the work, and writes every answer.")
    ]
    advisor_target: JudgeTarget
    gate_trigger: Annotated[
        Literal["no_tool_call", "pattern"],
        doc(
            "Which answers are reviewed: those that call no tool, or those that match"
            " `gate_trigger_pattern`."
        ),
    ] = "no_tool_call"
    gate_trigger_pattern: Annotated[
        str | None, doc("For `pattern`: a regular expression to find in the answer's text.")
    ] = None
    max_reviews: Annotated[
        Positive, doc("How many reviews each session gets, together with its sub-agents.")
    ] = 1
    gate_stall_turns: Annotated[
        Count, doc("Also review once when a conversation has this many answers. 0 is never.")
    ] = 0
    gate_min_tool_results: Annotated[
        Count,
        doc(
            "With `no_tool_call`, review nothing until the conversation has this many tool results."
        ),
    ] = 0
    advisor_max_tokens: _OutputTokens = 2048
    advisor_temperature: Annotated[
        float | None, doc("The advisor's temperature. It is sent only if the model accepts one.")
    ] = None
    transcript_max_chars: Annotated[
        int, doc("How many characters of the conversation the advisor reads.", ge=256)
    ] = 200_000
    fail_open: Annotated[
        bool,
        doc(
            "If the advisor cannot be asked, serve the answer without a review. If false, the"
            " turn fails with status 502."
        ),
    ] = True
    reviewer_system_prompt: Annotated[
        str | None, doc("Your own prompt, to use in place of the built-in one.")
    ] = None
    redo_feedback_prefix: Annotated[
        str | None,
        doc("Your own text to put before the advisor's plan, when it sends an answer back."),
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
        """The id of the executor, which writes every answer."""
        return (self.executor_target,)

    @property
    def judges(self) -> tuple[ModelId, ...]:
        """The id of the advisor, which reviews the answers."""
        return (self.advisor_target,)

    @property
    def adds_notes(self) -> bool:
        """Always true, since the advisor's feedback is added to the conversation."""
        return True


class PlanExecute(TwoTiers, kw_only=True):
    """The capable model plans, and from the first edit on the efficient one works."""

    type: Literal["plan_execute"]
    planning_prompt: OwnPrompt = None
    handoff_prompt: Annotated[
        Text | None, doc("Text that the efficient model gets when it takes over.")
    ] = None
    planner_reasoning_as_text: Annotated[
        bool,
        doc(
            "When the efficient model takes over, give it the planner's thinking as text,"
            " since it cannot read that otherwise."
        ),
    ] = False
    tool_semantics: ToolSemantics = ToolSemantics()

    @property
    def adds_notes(self) -> bool:
        """Always true, since the planning prompt is added to requests."""
        return True


class Random(Routing, kw_only=True):
    """Splits sessions between models at random, for example to try a new one on a few."""

    type: Literal["random"]
    targets: Annotated[tuple[Target, ...], doc("The model ids to choose from.")]
    weights: Annotated[
        tuple[Annotated[float, Meta(ge=0)], ...] | None,
        doc("The relative share of each target, in the same order. By default all are equal."),
    ] = None
    seed: Annotated[Count | None, doc("Makes the choices repeatable. It must be below 2^64.")] = (
        None
    )
    affinity: Annotated[
        Literal["session", "request"],
        doc("Whether to choose once for each session, or anew for each request."),
    ] = "session"

    def __post_init__(self) -> None:
        if not self.targets:
            raise ConfigError("targets", "expected one or more model ids")
        if len(self.shares) != len(self.targets) or not 0 < sum(self.shares) < math.inf:
            raise ConfigError("weights", "expected one for each target, with a finite sum above 0")

    @property
    def shares(self) -> tuple[float, ...]:
        """The weight of each target, in order. They are all equal if `weights` is not set."""
        return (1.0,) * len(self.targets) if self.weights is None else self.weights

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The ids of all the targets, including any with a weight of 0."""
        return self.targets


Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = get_args(Day)
_TimeOfDay = Annotated[str, shaped("([01][0-9]|2[0-3]):[0-5][0-9]", "a time from 00:00 to 23:59")]


class TimeBetween(Table, kw_only=True):
    """A part of every day."""

    start: Annotated[_TimeOfDay, doc("The period's first minute.")]
    end: Annotated[
        _TimeOfDay,
        doc(
            "The minute at which the period ends. If that is not after `start`, the period"
            " runs past midnight."
        ),
    ]


class HeaderMatch(Table, kw_only=True):
    """A header of the request. ASCII case is ignored."""

    name: Annotated[
        str,
        shaped(NAME, "a header name"),
        doc("The header's name. If it is repeated, only its first value counts."),
    ]
    value: Annotated[Text, doc("The text to look for in the header's value.")]
    mode: Annotated[
        Literal["equals", "contains", "starts_with"],
        doc("How the header's value must match that text."),
    ] = "equals"


class When(Table, kw_only=True):
    """One or more conditions, which must all hold."""

    time_between: TimeBetween | None = None
    days: Annotated[
        tuple[Day, ...] | None, doc("Today must be one of these days, written `mon` to `sun`.")
    ] = None
    header: HeaderMatch | None = None
    model_starts_with: Annotated[
        Text | None, doc("The id that the client asked for must start with this.")
    ] = None

    def __post_init__(self) -> None:
        if self.days == ():
            raise ConfigError("days", "expected one or more days")
        if not (self.time_between or self.days or self.header or self.model_starts_with):
            problem = "expected one or more of time_between, days, header, model_starts_with"
            raise ConfigError("", problem)


class Rule(Table, kw_only=True):
    """The first rule that holds picks the target."""

    name: Annotated[str, doc("A name for the rule, which error messages use.")]
    target: Annotated[Target, doc("The model that serves when the rule holds.")]
    priority: Annotated[
        Count, doc("Rules with a lower number are tried first, and equal ones in the file's order.")
    ] = 0
    when: When


class Conditional(Routing, kw_only=True):
    """Picks a model by rules about the time, the day, or the request's headers."""

    type: Literal["conditional"]
    default_target: Annotated[Target, doc("The model that serves when no rule holds.")]
    utc_offset_hours: Annotated[
        float,
        doc("The time zone of the rules. It does not follow daylight saving time.", ge=-12, le=14),
    ] = 0.0
    rules: tuple[Rule, ...]

    def __post_init__(self) -> None:
        if not self.rules:
            raise ConfigError("rules", "expected one or more rules")

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The id of the default target, followed by each rule's target."""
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
    checkpoint: Annotated[
        _Path,
        doc("The file with your trained heads. A relative path starts at the config's folder."),
    ]
    device: Annotated[
        Annotated[str, shaped("cpu|mps|cuda(:[0-9]+)?", "`cpu`, `mps`, `cuda` or `cuda:N`")] | None,
        doc(
            "Where the local model runs. By default it is CUDA if available, else MPS, else"
            " the CPU."
        ),
    ] = None
    cache_dir: Annotated[
        _Path | None,
        doc("The folder to download the local model to, in place of Hugging Face's own cache."),
    ] = None
    max_length: Annotated[
        Positive, doc("The local model reads at most this many tokens of a prompt.")
    ] = 2048
    batch_size: Annotated[Positive | None, doc("No effect: prompts are read one by one.")] = None
    timeout_ms: Annotated[
        Positive, doc("How long one prediction may take, including its wait for earlier ones.")
    ] = 30_000
    load_timeout_ms: Annotated[
        Positive, doc("How long loading the local model may take, including any download.")
    ] = 600_000

    def __post_init__(self) -> None:
        if not 0 < len(self.targets) == len(set(self.targets)):
            raise ConfigError("targets", "expected one or more model ids, each once")

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The ids of the targets, in the order of the checkpoint's heads."""
        return self.targets


class Noop(Routing, kw_only=True):
    """Gives an empty answer and calls nobody: a test of the wiring."""

    type: Literal["noop"]


class FixedOverlay(Routing, kw_only=True):
    """Sends sub-agents to a model of their own."""

    type: Literal["passthrough"]
    target: Annotated[Target, doc("The model for every sub-agent that `by_type` does not name.")]
    by_type: Annotated[
        dict[Word, Target],
        doc(
            "For a type of sub-agent, such as `Explore`, its model. Claude Code sends the"
            " type only under `shunt claude` or `shunt env`."
        ),
    ] = {}

    @property
    def answerers(self) -> tuple[ModelId, ...]:
        """The id of the default target, followed by those in `by_type`."""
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
