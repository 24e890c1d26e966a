"""The endpoint `/capture`, which `shunt capture` reads. It gives a line of JSON for each turn."""

from functools import partial
from typing import Annotated

import msgspec
import trio
from msgspec import Meta, Struct

from shunt_trio.report.capture import MAX_TURNS
from shunt_trio.server import control
from shunt_trio.server.captures import size_of
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.status import GUARDS
from shunt_trio.upstream.call import by_size

STALL_SECONDS = 30  # for a reader to take one turn

_LINES = (b"content-type", b"application/jsonl")


class _CaptureRequest(Struct, forbid_unknown_fields=True):
    """The body of `POST /capture`."""

    session: str = ""  # the start of an id, or a project; empty for any session
    turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] = 1


async def capture(gateway: Gateway, exchange: Exchange) -> None:
    """Stream the next turns to the gateway's owner, and then end the response."""
    gateway.visitor(exchange).require_owner()
    asked = await control.read_command(exchange, _CaptureRequest, "capture")
    wanted = asked.session.strip()
    session = control.find_session(gateway, wanted) if wanted else b""
    with gateway.captures.open(session, asked.turns) as running, running.reading:
        await exchange.begin(200, [_LINES, *GUARDS])
        async with exchange.attended(keepalive_seconds=0):
            async for turn in running.turns:
                line = await by_size(size_of(turn), partial(msgspec.json.encode, turn))
                with trio.move_on_after(STALL_SECONDS) as patience:
                    await exchange.write(line + b"\n")
                if patience.cancelled_caught:
                    return
                running.was_read(turn)
