"""HTTP/2 toward a client: hypercorn's protocol, changed so that one stream cannot harm the rest.

hypercorn 0.18 buffers without limit for a client that has stopped reading, and it ends the whole
connection when data arrives for a stream that has already been answered.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import h2.errors
import h2.events
import trio
from hypercorn.config import Config
from hypercorn.events import Event, RawData, Updated
from hypercorn.protocol import events
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.trio.worker_context import WorkerContext

from shunt_trio.server.client_socket import (
    BODY_IDLE_SECONDS,
    STALLED_SECONDS,
    ClientSocket,
    body_stalled,
)
from shunt_trio.server.exchange import AsgiApp, Message, Scope, Send
from shunt_trio.server.http1 import Http2Wanted

_MESSAGES_AHEAD = 4  # pieces of a body that may wait for the app to read them
_END_OF_BODY = {"type": "http.request", "body": b"", "more_body": False}


class Http2Server:
    """Feeds the protocol from a client's socket, and runs the app in a task for each request.

    To hypercorn it is the task group, with `spawn` and `spawn_app`.
    """

    def __init__(self, client: ClientSocket, app: AsgiApp, nursery: trio.Nursery) -> None:
        self._client = client
        self._app = app
        self._nursery = nursery

    async def serve(
        self, wanted: Http2Wanted, about: Scope, settings: Config, context: WorkerContext
    ) -> None:
        """Serve until the client's scope is cancelled."""
        connection = (about["state"], False, about["client"], about["server"])
        protocol = _Protocol(self._app, settings, context, self, *connection, self._act)
        await protocol.initiate(wanted.headers, wanted.settings)
        await protocol.handle(RawData(wanted.unread))
        while True:
            await protocol.handle(RawData(await self._client.read()))

    def spawn(self, function: Callable[..., Awaitable[None]], *arguments: object) -> None:
        """Run a function in a task that ends with the connection."""
        self._nursery.start_soon(function, *arguments)

    async def spawn_app(self, app: AsgiApp, config: Config, scope: Scope, send: Any) -> Send:
        """Start the app on a request, and return the function that gives it the messages."""
        scope["headers"] = [(name.lower(), value) for name, value in scope["headers"]]
        inbox = _Inbox()
        self.spawn(self._run_app, scope, inbox, send)
        return inbox.put

    async def _run_app(self, scope: Scope, inbox: "_Inbox", send: Any) -> None:
        """Run the ASGI app for one request, and then tell hypercorn that the app is done."""
        await self._app(scope, inbox.get, send)
        inbox.close()
        await send(None)

    async def _act(self, event: Event) -> None:
        """Carry out what hypercorn asks of the connection: write, note idleness, or close."""
        if isinstance(event, RawData):
            await self._client.write(event.data)
        elif isinstance(event, Updated):
            self._client.set_idle(event.idle)
        else:
            self._client.alive.cancel()


class _Inbox:
    """A request's messages on their way to the app.

    Unlike a memory channel, it lets other tasks run only when one end has to wait for the other.
    """

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._waiting = trio.lowlevel.ParkingLot()
        self._is_in_body = True
        self._is_closed = False

    async def put(self, message: Message) -> None:
        """Queue a message for the app. A piece of the body waits while too many are unread."""
        while message.get("body") and len(self._messages) >= _MESSAGES_AHEAD:
            await self._waiting.park()
        if self._is_closed:
            return
        self._is_in_body = message.get("more_body", False)
        if self._messages and message == _END_OF_BODY:
            self._messages[-1]["more_body"] = False
            return
        self._messages.append(message)
        if self._waiting:
            self._waiting.unpark_all()

    async def get(self) -> Message:
        """Return the next message. Raises a 408 if the client stalls within the body."""
        while not self._messages:
            if not self._is_in_body:
                await self._waiting.park()
                continue
            with trio.move_on_after(BODY_IDLE_SECONDS) as stall:
                await self._waiting.park()
            if stall.cancelled_caught:
                raise body_stalled()
        if self._waiting:
            self._waiting.unpark_all()
        return self._messages.popleft()

    def close(self) -> None:
        """Drop all messages, now and later, since the app has finished with the request."""
        self._is_closed = True
        self._messages.clear()
        self._waiting.unpark_all()


class _Protocol(H2Protocol):
    """One HTTP/2 connection, on which a write waits until the client has made room for it.

    A stream whose client takes nothing for `STALLED_SECONDS` is reset.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writers = trio.lowlevel.ParkingLot()  # they wait for their stream's buffer to shrink

    async def stream_send(self, event: events.Event) -> None:
        """Send a part of a response. A piece of its body has left the buffer when this returns."""
        await super().stream_send(event)
        if isinstance(event, events.Body):
            await self._wait_until_sent(event.stream_id)

    async def _wait_until_sent(self, stream_id: int) -> None:
        """Wait until a stream's buffer is empty. Reset the stream if its client stalls."""
        while unsent := self._unsent_bytes(stream_id):
            with trio.move_on_after(STALLED_SECONDS):
                while self._unsent_bytes(stream_id) == unsent:
                    await self._writers.park()
            if self._unsent_bytes(stream_id) == unsent:
                self.connection.reset_stream(stream_id, h2.errors.ErrorCodes.CANCEL)
                await self._handle_events([h2.events.StreamReset(stream_id=stream_id)])

    def _unsent_bytes(self, stream_id: int) -> int:
        """Return how many bytes wait in a stream's buffer, or 0 if the stream is gone."""
        waiting = self.stream_buffers.get(stream_id)
        return len(waiting.buffer) if waiting else 0

    async def _send_data(self, stream_id: int) -> None:
        """Send some of a stream's buffer, and then wake the tasks that wait for it to shrink."""
        await super()._send_data(stream_id)
        self._writers.unpark_all()

    async def _handle_events(self, received: list[h2.events.Event]) -> None:
        """Pass h2's events to hypercorn one at a time, allowing for streams that have ended.

        A stream that was reset has its buffer closed. Data for a stream that is gone is dropped.
        """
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
