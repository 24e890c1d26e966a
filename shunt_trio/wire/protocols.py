"""The protocols that clients speak, as far as the gateway must write in them itself."""

from collections.abc import Callable
from typing import NamedTuple

from shunt_trio.wire import sse
from shunt_trio.wire.response import ApiError


class Protocol(NamedTuple):
    error_body: Callable[[ApiError], bytes]
    ping: bytes  # for a stream that has been quiet
    over_budget_status: int  # one that its clients do not retry; Codex CLI retries a 402


ANTHROPIC = Protocol(ApiError.body, sse.PING, 402)
OPENAI = Protocol(ApiError.openai_body, b": ping\n\n", 400)
