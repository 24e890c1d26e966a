"""hypercorn's HTTP/2 protocol, changed so that one stream cannot harm the process or the others.

hypercorn 0.18 buffers without limit for a client that has stopped reading, and it ends the whole
connection when data arrives for a stream that has already been answered.
"""

from typing import Any

import h2.errors
import h2.events
import trio
from hypercorn.protocol import events
from hypercorn.protocol.h2 import H2Protocol


class Http2(H2Protocol):
    """One HTTP/2 connection, on which a write waits until the client has made room for it.

    A stream whose client takes nothing for `stalled_seconds` is reset. The other arguments are
    those of `H2Protocol`.
    """

    def __init__(self, *arguments: Any, stalled_seconds: float) -> None:
        super().__init__(*arguments)
        self._stalled_seconds = stalled_seconds
        self._writers = trio.lowlevel.ParkingLot()  # they wait for their stream's buffer to shrink

    async def stream_send(self, event: events.Event) -> None:
        """Send a part of a response. A piece of its body has left the buffer when this returns."""
        await super().stream_send(event)
        if isinstance(event, events.Body):
            await self._wait_until_sent(event.stream_id)

    async def _wait_until_sent(self, stream_id: int) -> None:
        while unsent := self._unsent_bytes(stream_id):
            with trio.move_on_after(self._stalled_seconds):
                while self._unsent_bytes(stream_id) == unsent:
                    await self._writers.park()
            if self._unsent_bytes(stream_id) == unsent:
                self.connection.reset_stream(stream_id, h2.errors.ErrorCodes.CANCEL)
                await self._handle_events([h2.events.StreamReset(stream_id=stream_id)])

    def _unsent_bytes(self, stream_id: int) -> int:
        waiting = self.stream_buffers.get(stream_id)
        return len(waiting.buffer) if waiting else 0

    async def _send_data(self, stream_id: int) -> None:
        await super()._send_data(stream_id)
        self._writers.unpark_all()

    async def _handle_events(self, received: list[h2.events.Event]) -> None:
        # Handling one event can wait, and a stream can end meanwhile. So each is checked by itself.
        for event in received:
            if isinstance(event, h2.events.StreamReset) and event.stream_id in self.stream_buffers:
                await self.stream_buffers[event.stream_id].close()
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                # The data is dropped, but it has used up window that the other streams need.
                size = event.flow_controlled_length
                self.connection.acknowledge_received_data(size, event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()
