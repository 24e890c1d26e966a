"""Watches a Responses answer that is relayed untranslated, to learn its usage and ending."""

import re
from typing import Any

from msgspec import Struct

from shunt_trio.upstream.translate.translator import usage_in
from shunt_trio.wire import sse
from shunt_trio.wire.monitor import Ending, Monitor
from shunt_trio.wire.rawjson import encode, view
from shunt_trio.wire.response import ApiError
from shunt_trio.wire.usage import Usage

_ENDINGS = {
    "response.completed": Ending.COMPLETED,
    "response.incomplete": Ending.COMPLETED,  # it ran out of tokens, which is no fault
    "response.failed": Ending.ERROR_EVENT,
    "error": Ending.ERROR_EVENT,
}
# Not every server names its events, so the type in their data counts. In text, quotes are escaped.
_may_end = re.compile(rb'"(?:response\.(?:completed|incomplete|failed)|error)"').search


class _Response(Struct):
    usage: Any = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    response: _Response | None = None
    error: Any = None


def usage_of_response(body: bytes) -> Usage:
    """Return the token usage reported in a Responses answer that was not streamed."""
    return usage_in((view(body, _Response) or _Response()).usage)


class ResponsesMonitor(Monitor):
    """Reads the usage, the ending and any error from a Responses stream as it passes."""

    error_body = staticmethod(ApiError.openai_body)

    @property
    def used(self) -> Usage:
        """The tokens used so far.

        Usage is reported only at the end. Until then, each delta counts as one output token.
        """
        is_reported = self.usage.output or not self._deltas
        return self.usage if is_reported else self.usage.with_output_of(self._deltas)

    def _inspect(self, frames: bytes) -> bytes:
        """Count the deltas in `frames`, note any output or ending, and return them unchanged."""
        self._deltas += frames.count(b'"delta":')
        self.has_content = self.has_content or b'"response.output_' in frames
        if not self.ending and _may_end(frames):
            for _, data in sse.parse(frames):
                self._read(data)
        return frames

    def _read(self, data: bytes) -> None:
        """Record the ending, usage and error of the first event that ends the response."""
        event = view(data, _Event) or _Event()
        if self.ending or not (event.type in _ENDINGS or event.error):
            return
        self.ending = _ENDINGS.get(event.type, Ending.ERROR_EVENT)
        response = event.response or _Response()
        self.usage = usage_in(response.usage)
        if self.ending is Ending.ERROR_EVENT:
            error = response.error or event.error or view(data, dict[str, Any])
            self.error = encode({"error": error})
