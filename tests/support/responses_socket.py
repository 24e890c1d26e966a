"""A strict mock of the WebSocket mode of OpenAI's Responses API, in front of any HTTP mock.

    api = SocketMode(OpenAI())      # a handler for `Upstream`; POSTs pass through

Each `response.create` becomes the POST that it stands for, with the history of its
`previous_response_id` filled in, so the HTTP mock's rules apply to the whole conversation. The
rules of the socket are from OpenAI's guide and SDK, and are written apart from the gateway's code.
Whatever breaks one is refused, and noted in `refusals`.
"""

import base64
import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import trio
from openai.types.responses.responses_client_event_param import ResponseCreate
from wsproto import Connection, ConnectionType, events
from wsproto.utilities import LocalProtocolError

from tests.support.openai_rules import Refused, require
from tests.support.upstream import CUT, Answer, json_answer

LIMIT_SECONDS = 3600
PING_SECONDS = 20  # A client that has not answered by the next ping is dropped.

_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # from RFC 6455
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


@dataclass
class Asked:
    """A request that reached the model."""

    how: str  # "continued", "whole" or "http"
    body: dict  # as a POST would have it, with the whole conversation
    size: int  # the bytes that were really sent


def as_input(item):
    """Return an output item as the plainest input item that tells the model the same."""
    if item["type"] == "message":
        text = "".join(part["text"] for part in item["content"])
        phase = {"phase": item["phase"]} if "phase" in item else {}
        return {"type": "message", "role": "assistant", "content": text} | phase
    if item["type"] == "function_call":
        return {key: value for key, value in item.items() if key not in ("id", "status")}
    return item


def as_the_model_sees(body):
    """Return a request with its calls' arguments parsed, and their defaults filled in."""
    schemas = {tool["name"]: tool["parameters"] for tool in body.get("tools", ())}
    items = []
    for item in body["input"]:
        if item["type"] == "function_call":
            properties = schemas[item["name"]].get("properties", {}).items()
            defaults = {name: each["default"] for name, each in properties if "default" in each}
            item = item | {"arguments": defaults | json.loads(item["arguments"])}
        items.append(item)
    return body | {"input": items}


def _error(status, code, message, **more):
    error = {"type": "invalid_request_error", "code": code, "message": message, **more}
    return {"type": "error", "status": status, "error": error}


class SocketMode:
    """The handler. `on_handshake(seen)` may give an `Answer`, in place of the upgrade."""

    def __init__(self, handler):
        self.handler, self.on_handshake = handler, lambda seen: None
        self.refusals, self.asked = [], []
        self.sockets = []  # those that are open, oldest first
        self.handshakes = 0

    @property
    def hows(self):
        return [asked.how for asked in self.asked]

    async def __call__(self, seen):
        if not seen.path.endswith("/responses"):
            return await self.handler(seen)
        if seen.method == "POST":
            return await self.ask(seen, "http", len(seen.body))
        self.handshakes += 1
        try:
            accept = _accept(seen)
        except Refused as refusal:
            self.refusals.append(str(refusal))
            return json_answer({"error": {"message": str(refusal)}}, 400)
        headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-accept": accept}
        return self.on_handshake(seen) or Answer([], 101, headers, self.new_socket(seen).serve)

    def new_socket(self, handshake):
        return Socket(self, handshake)

    async def ask(self, seen, how, size):
        self.asked.append(Asked(how, seen.json, size))
        return await self.handler(seen)


def _accept(seen):
    headers = seen.headers
    require(seen.method == "GET" and not seen.body, "a handshake is a GET without a body")
    require(headers.get("upgrade", "").lower() == "websocket", "no Upgrade")
    require("upgrade" in headers.get("connection", "").lower(), "no Connection: Upgrade")
    require(headers.get("sec-websocket-version") == "13", "another version")
    require("content-length" not in headers, "a handshake has no body")
    key = headers.get("sec-websocket-key", "").encode()
    require(len(base64.b64decode(key)) == 16, "a bad key")
    return base64.b64encode(hashlib.sha1(key + _GUID).digest()).decode()


class Socket:
    """The server's end of one connection. A test may `drop`, `forget` or `freeze` it."""

    def __init__(self, api, handshake):
        self.handshake = handshake
        self.pongs = 0
        self.drops_on_next_read = False  # as a socket does that had already died
        self.max_message_bytes = math.inf
        self.expires_at = trio.current_time() + LIMIT_SECONDS
        self.api = api
        self._protocol = Connection(ConnectionType.SERVER)
        self._latest = None  # the id of the latest response, and its whole conversation
        self._scope = trio.CancelScope()
        self._writing = trio.Lock()
        self._is_frozen = False

    def drop(self):
        """Cut the connection without a closing frame."""
        self._scope.cancel()

    def forget(self):
        self._latest = None

    def freeze(self):
        """From now on nothing gets through in either direction, and nothing says so."""
        self._is_frozen = True

    async def serve(self, stream):
        self._stream = stream
        self.api.sockets.append(self)
        requests, arrivals = trio.open_memory_channel(math.inf)
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._answer_in_order, arrivals)
                    nursery.start_soon(self._ping)
                    with suppress(*_GONE):
                        await self._listen(requests)
                    self.drop()
        finally:
            self.api.sockets.remove(self)
            await trio.aclose_forcefully(stream)

    async def send(self, event):
        """Send a wsproto event, or a dict as a text message."""
        if isinstance(event, dict):
            event = events.TextMessage(json.dumps(event))
        async with self._writing:
            if not self._is_frozen:
                with suppress(LocalProtocolError, *_GONE):  # The socket may be closing.
                    await self._stream.send_all(self._protocol.send(event))

    async def _ping(self):
        while True:
            await trio.sleep(PING_SECONDS)
            before = self.pongs
            await self.send(events.Ping(b"are you there"))
            await trio.sleep(PING_SECONDS)
            if self.pongs == before and not self._is_frozen:
                self.api.refusals.append("a ping got no answer")
                self.drop()

    async def _listen(self, requests):
        pieces = []
        async for data in self._stream:
            if self.drops_on_next_read:
                return
            if self._is_frozen:
                continue
            self._protocol.receive_data(data)
            for event in self._protocol.events():
                if isinstance(event, events.Ping):
                    await self.send(event.response())
                elif isinstance(event, events.Pong):
                    self.pongs += event.payload == b"are you there"
                elif isinstance(event, events.TextMessage):
                    if event.frame_finished and not event.message_finished:
                        self.api.refusals.append("a request in several frames")
                    pieces.append(event.data)
                    if sum(map(len, pieces)) > self.max_message_bytes:
                        await self.send(events.CloseConnection(1009))
                        return
                    if event.message_finished:
                        requests.send_nowait("".join(pieces))
                        pieces.clear()
                elif isinstance(event, events.CloseConnection) and event.code == 1000:
                    await self.send(event.response())
                    return
                else:
                    self.api.refusals.append(f"unexpected {type(event).__name__}")
                    return

    async def _answer_in_order(self, arrivals):
        async for text in arrivals:
            try:
                await self.answer(text)
            except Refused as refusal:
                self.api.refusals.append(str(refusal))
                await self.send(_error(400, None, str(refusal)))

    async def answer(self, text):
        """Serve one `response.create`."""
        body = json.loads(text)
        # The SDK has no type for `client_metadata`, but Codex CLI sends it to OpenAI.
        unknown = body.keys() - ResponseCreate.__annotations__.keys() - {"client_metadata"}
        require(not unknown, f"unknown members {sorted(unknown)}")
        body.pop("client_metadata", None)
        require(body.pop("type", None) == "response.create", "not a response.create")
        require(not body.keys() & {"stream", "background"}, "a member that only HTTP has")
        if trio.current_time() >= self.expires_at:
            await self.send(_error(400, "websocket_connection_limit_reached", "After 60 minutes."))
            await self.send(events.CloseConnection(1000))
            return
        (latest_id, history), self._latest = self._latest or (None, []), None
        previous_id = body.pop("previous_response_id", None)
        if previous_id and previous_id != latest_id:
            lost = _error(400, "previous_response_not_found", "No such response.")
            await self.send(lost)
            return
        body |= {"input": (history if previous_id else []) + body["input"], "stream": True}

        post = replace(self.handshake, method="POST", body=json.dumps(body).encode())
        post.answer = await self.api.ask(post, "continued" if previous_id else "whole", len(text))
        if post.answer is CUT:
            self.drop()
        elif post.answer.status == 200:
            await self._stream_answer(post)
        else:
            headers = {k: v for k, v in post.answer.headers.items() if k != "content-type"}
            error = json.loads(post.answer.script).get("error")
            error = error if isinstance(error, dict) else {"message": str(error)}
            await self.send(_error(post.answer.status, **{"code": None} | error, headers=headers))

    async def _stream_answer(self, post):
        """Play the HTTP mock's script, whose steps may be whole events, seconds or `CUT`."""
        conversation = list(post.json["input"])
        for step in post.answer.script:
            if step is CUT:
                self.drop()
                return
            if not isinstance(step, bytes):
                await trio.sleep(step)
                continue
            for data in (line[6:] for line in step.splitlines() if line.startswith(b"data: ")):
                event = json.loads(data)
                if event["type"] == "response.output_item.done":
                    conversation.append(as_input(event["item"]))
                elif event["type"] == "response.completed":
                    self._latest = event["response"]["id"], conversation
                await self.send(events.TextMessage(data.decode()))
        post.finished = True
