"""Passes an upstream's answer on to the client.

The client may send its next turn as soon as it has the last event, and by then the gateway must
have learnt what this answer teaches. So the relay has two steps, with the commit between them.
"""

import trio

from shunt_trio.ledger.record import TurnRecord
from shunt_trio.server.exchange import Exchange
from shunt_trio.upstream.reply import Reply
from shunt_trio.wire.headers import legal
from shunt_trio.wire.response import Response


class Relay:
    """Writes one turn's response, and notes its status and timing in the turn's record."""

    def __init__(self, exchange: Exchange, record: TurnRecord) -> None:
        self._exchange = exchange
        self._record = record
        self._has_begun = False

    async def all_but_the_end(self, reply: Reply) -> bytes:
        """Pass on a stream's frames as they arrive. Return those that complete it, unwritten."""
        events = reply.events
        if events is None:
            return b""
        frames = (events.has_begun and await events.read()) or b""
        if reply.is_whole:
            return frames
        await self._pass_on(reply, frames)
        with events.one_deadline():
            while (more := await events.read()) is not None:
                if reply.is_whole:
                    return more
                await self._pass_on(reply, more)
            return b""
        return await events.read() or b""  # The upstream has fallen silent, and this says so.

    async def the_end(self, reply: Reply, frames: bytes) -> None:
        """Write what `all_but_the_end` has left: a stream's last frames, or a whole answer."""
        events = reply.events
        if events is None:
            await self.respond(reply.response)
            return
        await self._pass_on(reply, frames)
        while (more := await events.read()) is not None:
            await self._pass_on(reply, more)

    async def respond(self, response: Response) -> None:
        """Write a response that is at hand in full."""
        await self._exchange.respond(self._begin(response))

    async def _pass_on(self, reply: Reply, frames: bytes) -> None:
        """Write some frames of a stream, after the response's headers if these are the first."""
        exchange, record = self._exchange, self._record
        if not self._has_begun:
            head = self._begin(reply.response)
            await exchange.begin_events(head.status, head.headers, exchange.writer.events(frames))
        elif frames:
            await exchange.write(exchange.writer.events(frames))
        if frames and record.first_event_seconds is None:
            record.first_event_seconds = trio.current_time() - exchange.arrived

    def _begin(self, response: Response) -> Response:
        """Record the status, and return `response` with headers that name the target and why."""
        self._has_begun, self._record.status = True, response.status
        decision = self._record.decision
        if decision is None or decision.source is None:
            return response
        why = [
            (b"x-gateway-routed-model", decision.target),
            (b"x-gateway-route-source", decision.source),
        ]
        return response.with_headers(legal(why))
