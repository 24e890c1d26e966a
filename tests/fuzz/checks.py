"""What must hold of a gateway after any input."""

import json
import math
from contextlib import contextmanager

import trio
import trio.testing


async def assert_it_still_reports(shunt, session="session-1"):
    """Every page can be had, and all that it would save can be written."""
    line = await shunt.request("POST", "/statusline", {"session_id": session})
    assert (line.status, line.body.count(b"\n")) == (200, 1)
    assert (await shunt.get("/metrics")).status == 200
    status = await shunt.get("/status")
    assert status.status == 200
    json.loads(status.body)
    with _no_jumps():
        assert (await shunt.get("/usage?by=cause")).status == 200


@contextmanager
def _no_jumps():
    """Hold a mock clock still. One that jumps by itself spins while trio waits for a thread."""
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock):
        yield
        return
    threshold, clock.autojump_threshold = clock.autojump_threshold, math.inf
    try:
        yield
    finally:
        clock.autojump_threshold = threshold
