"""Anthropic's Messages API, as Claude Code and Anthropic's SDKs speak it."""

from shunt_trio.config.resolved import Config
from shunt_trio.inbound.protocol import Arrival, Head, Protocol
from shunt_trio.upstream.apis import COUNTING_API
from shunt_trio.upstream.call import COUNT_TOKENS
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import Buffer


class Messages(Protocol):
    """Turns, and requests to count their tokens. The gateway works in this protocol itself."""

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        """Parse a Messages request, as a turn or as a request to count its tokens."""
        hints, caller = Hints.read(head.headers), head.caller(config)
        request = parsed.parse((caller, hints.session, hints.agent), body)
        if head.path != COUNT_TOKENS:
            return Arrival(request, hints, head.headers, head.target(), caller=caller)
        return Arrival(
            request,
            hints,
            head.headers,
            head.target(),
            api=COUNTING_API,
            is_probe=True,
            may_spend=False,
        )
