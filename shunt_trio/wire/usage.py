"""What an answer reports that it used: its tokens, and all else that changes its price."""

from typing import Annotated, NamedTuple, TypeVar

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from shunt_trio.wire.rawjson import ABSENT, edit, elements, view

T = TypeVar("T")
BYTES_PER_TOKEN = 4
MAX_COUNT = 1 << 30  # no call uses more; a larger figure is a fault, such as an unsigned -1
_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)] | None
_NOT_IN_THE_TOTALS = ("compaction", "advisor_message")


class _Lives(Struct):
    ephemeral_1h_input_tokens: _Count = None


class _ServerTools(Struct):
    web_search_requests: _Count = None


class _Report(Struct):
    """The `usage` object of Anthropic's API."""

    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_creation: _Lives | None = None
    server_tool_use: _ServerTools | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: Raw = ABSENT


class _Iteration(Struct):
    type: str = ""
    model: str | None = None


class Pass(NamedTuple):
    """Work that the provider did on the side: a compaction, or an advisor's answer."""

    model: str | None  # None for the model that answered
    usage: "Usage"


class Usage(Struct, frozen=True):
    """The token counts of one call to a model, and the other things that its price depends on."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_creation: int = 0
    cache_creation_1h: int | None = None  # the part of `cache_creation`, if the answer says
    searches: int = 0
    is_fast: bool = False
    is_in_us: bool = False
    is_estimate: bool = False  # the gateway has estimated counts that were never reported
    passes: tuple[Pass, ...] = ()  # billed work that the counts above leave out
    is_free_refusal: bool = False  # the answer is a kind of refusal that Anthropic does not bill

    @property
    def prompt(self) -> int:
        """The number of tokens in the whole prompt, whether they were cached or not."""
        return self.input + self.cache_read + self.cache_creation

    def with_output_of(self, tokens: int) -> "Usage":
        """Return a copy that is marked as an estimate, and has at least `tokens` of output."""
        return replace(self, output=max(self.output, tokens), is_estimate=True)

    def updated(self, usage: Raw) -> "Usage":
        """Return a copy in which each figure that the JSON object `usage` reports replaces ours.

        They are replaced and not added, because the figures in a stream are running totals.
        """
        report = view(usage, _Report)
        if report is None:
            return self
        lives, tools = report.cache_creation or _Lives(), report.server_tool_use or _ServerTools()
        return Usage(
            _either(report.input_tokens, self.input),
            _either(report.output_tokens, self.output),
            _either(report.cache_read_input_tokens, self.cache_read),
            _either(report.cache_creation_input_tokens, self.cache_creation),
            _either(lives.ephemeral_1h_input_tokens, self.cache_creation_1h),
            _either(tools.web_search_requests, self.searches),
            report.speed == "fast" if report.speed else self.is_fast,
            report.inference_geo == "us" if report.inference_geo else self.is_in_us,
            self.is_estimate,
            (_passes(report.iterations) if report.iterations else ()) or self.passes,
        )


def _passes(iterations: Raw) -> tuple[Pass, ...]:
    """Return the passes in a usage's `iterations` whose tokens its totals leave out."""
    passes = []
    for iteration in elements(iterations):
        kind = view(iteration, _Iteration)
        if kind and kind.type in _NOT_IN_THE_TOTALS:
            usage = Usage().updated(edit(iteration, iterations=None))
            passes.append(Pass(kind.model, usage))
    return tuple(passes)


def _either(new: T | None, old: T) -> T:
    """Return `new` if it was reported, even as 0, and `old` if `new` is None."""
    return old if new is None else new
