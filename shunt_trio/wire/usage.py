"""The tokens that an answer reports."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from shunt_trio.wire.rawjson import view

_Count = Annotated[int, Meta(ge=0, le=1 << 40)] | None


class _Lives(Struct):
    ephemeral_1h_input_tokens: _Count = None


class _Report(Struct):
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_creation: _Lives | None = None


class Usage(Struct, frozen=True):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_creation: int = 0
    cache_creation_1h: int | None = None  # the part of `cache_creation`, if the answer says

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_creation

    def updated(self, usage: Raw) -> "Usage":
        """With the figures of a `usage` object in place of ours: a stream's are cumulative."""
        report = view(usage, _Report) or _Report()
        long_lived = (report.cache_creation or _Lives()).ephemeral_1h_input_tokens
        return Usage(
            _either(report.input_tokens, self.input),
            _either(report.output_tokens, self.output),
            _either(report.cache_read_input_tokens, self.cache_read),
            _either(report.cache_creation_input_tokens, self.cache_creation),
            self.cache_creation_1h if long_lived is None else long_lived,
        )


def _either(new: int | None, old: int) -> int:
    return old if new is None else new
