"""What must hold of a gateway after any input."""

import json


async def assert_it_still_reports(shunt, session="session-1"):
    """Every page can be had, and all that it would save can be written."""
    line = await shunt.request("POST", "/statusline", {"session_id": session})
    assert (line.status, line.body.count(b"\n")) == (200, 1)
    assert (await shunt.get("/metrics")).status == 200
    status = await shunt.get("/status")
    assert status.status == 200
    json.loads(status.body)
    assert (await shunt.get("/usage?by=cause")).status == 200
