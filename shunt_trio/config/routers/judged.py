"""The routers, and the overlay, that go by a judge alone."""

import re
from typing import Annotated, Literal

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.routers.base import (
    WHEN,
    BaseThreshold,
    Bounded,
    CapableTarget,
    EfficientTarget,
    HashFallback,
    JudgeTarget,
    ModelId,
    OwnPrompt,
    Target,
    Tiers,
)
from shunt_trio.config.tables import Count, Positive, Table, Text, doc, shaped
from shunt_trio.config.verdict_schema import compile_schema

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
    advisor_temperature: Annotated[float | None, doc("Sent only if set.")] = None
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
