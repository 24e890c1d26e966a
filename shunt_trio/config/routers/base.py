"""What the tables of all routers are made of."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from shunt_trio.config.tables import Fraction, Positive, Table, Text, doc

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
