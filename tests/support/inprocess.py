"""The gateway's app without sockets, for tests that run on trio's mock clock."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

from shunt_trio.config.load import parse
from shunt_trio.server.app import App
from shunt_trio.server.gateway import Gateway
from shunt_trio.wire import sse


@dataclass
class Received:
    status: int | None = None
    headers: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)  # of (time, bytes)
    begun: trio.Event = field(default_factory=trio.Event)
    finished: trio.Event = field(default_factory=trio.Event)

    @property
    def body(self):
        return b"".join(chunk for _, chunk in self.chunks)

    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [(name.decode(), json.loads(data)) for name, data in sse.parse(self.body)]

    @property
    def route(self):
        return self.headers["x-gateway-routed-model"], self.headers["x-gateway-route-source"]


class InProcess:
    """Every upstream of the config, whatever its host, is reached through `transport`."""

    def __init__(self, config, transport, environ=None, **options):
        self._environ = environ or {}
        self.gateway = Gateway(
            parse(config, self._environ), None, lambda network: transport, **options
        )
        self.app = App(self.gateway)

    def reload(self, config):
        self.gateway.adopt(parse(config, self._environ))

    @asynccontextmanager
    async def open(self, method, target, body=b"", headers=None):
        """Leaving the block is the client leaving."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        named = {name.lower(): value for name, value in (headers or {}).items()}
        named = {"host": "localhost", "content-length": str(len(body))} | named
        path, _, query = target.partition("?")
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": query.encode(),
            "headers": [(k.encode(), v.encode()) for k, v in named.items() if v is not None],
        }
        received, left = Received(), trio.Event()
        unread = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive():
            await trio.lowlevel.checkpoint()
            if unread:
                return unread.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                received.status = message["status"]
                received.headers = {k.decode(): v.decode() for k, v in message["headers"]}
                received.begun.set()
            elif message["body"]:
                received.chunks.append((trio.current_time(), message["body"]))

        async def serve():
            await self.app(scope, receive, send)
            received.finished.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve)
            yield received
            left.set()

    async def request(self, method, target, body=b"", headers=None):
        async with self.open(method, target, body, headers) as received:
            await received.finished.wait()
        return received

    async def get(self, target, headers=None):
        return await self.request("GET", target, headers=headers)

    async def turn(self, body, headers=None):
        return await self.request("POST", "/v1/messages?beta=true", body, headers)

    async def probe(self, body, headers=None):
        return await self.request("POST", "/v1/messages/count_tokens?beta=true", body, headers)

    async def metric(self, name, headers=None, **labels):
        """The sum of the series that have these labels."""
        lines = (await self.get("/metrics", headers)).body.decode().splitlines()
        return sum(
            float(line.rpartition(" ")[2])
            for line in lines
            if line.startswith((f"{name}{{", f"{name} "))
            and all(f'{key}="{value}"' in line for key, value in labels.items())
        )
