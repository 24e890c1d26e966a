"""The protocols that clients speak, as far as the gateway must write in them itself."""

from collections.abc import Callable
from typing import NamedTuple

from shunt_trio.wire import sse
from shunt_trio.wire.response import ApiError


class Protocol(NamedTuple):
    error_body: Callable[[ApiError], bytes]
    ping: bytes  # for a stream that has been quiet


ANTHROPIC = Protocol(ApiError.body, sse.PING)
OPENAI = Protocol(ApiError.openai_body, b": ping\n\n")
