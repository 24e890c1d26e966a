"""An in-process gateway and its mock upstream, in one call."""

import trio

from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, reply
from tests.support.inprocess import InProcess
from tests.support.upstream import HANG, Upstream


def gateway_with(config, handler=None, **environ):
    upstream = Upstream(handler or Anthropic())
    return InProcess(config, upstream, environ), upstream


def playing(choose):
    """A handler that checks nothing. `choose(seen)` gives a status, exception, HANG or answer."""

    async def handler(seen):
        played = choose(seen)
        if played is HANG:
            await trio.sleep_forever()
        if isinstance(played, Exception):
            raise played
        if isinstance(played, int):
            return reply(seen) if played == 200 else error(played, f"from {seen.url.host}")
        return played

    return handler
