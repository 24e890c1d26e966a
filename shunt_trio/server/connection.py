"""The clients' connections, on sockets that the gateway accepts itself.

`hypercorn.trio.serve` lets a fault in one connection end them all, and cannot cancel a write. So
this file takes its place. Each connection begins in HTTP/1, and goes over to hypercorn's HTTP/2 if
the client asks for that.
"""

import trio
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from shunt_trio.net.peer import Peer
from shunt_trio.net.sockets import TcpStream
from shunt_trio.report.log import log
from shunt_trio.server.client_socket import ClientSocket
from shunt_trio.server.exchange import PEER, AsgiApp
from shunt_trio.server.http1 import Http1
from shunt_trio.server.http2 import Http2Server


class _Http2Settings(Config):
    errorlog = log
    include_date_header = False
    include_server_header = False
    keep_alive_max_requests = 1 << 62


class Connections:
    """All open client connections, and the ASGI app that answers their requests."""

    def __init__(self, app: AsgiApp) -> None:
        self._app = app
        self._settings = _Http2Settings()
        self._context = WorkerContext(None)
        self._open: set[ClientSocket] = set()

    async def serve(self, accepted: trio.SocketStream) -> None:
        """Serve one connection until it ends. A fault in it is logged, and ends no other."""
        stream = TcpStream(accepted)
        client = ClientSocket(stream)
        self._open.add(client)
        if self._context.terminated.is_set():
            client.drain()
        try:
            with client.alive:
                await self._speak(client, stream)
        except* Exception as errors:  # their text may quote the request
            log.warning("a connection failed with %s", type(errors.exceptions[0]).__name__)
        finally:
            self._open.remove(client)
            stream.close()

    def close_after_each_request(self) -> None:
        """From now on, tell each client that its connection ends with the answer."""
        self._settings.keep_alive_max_requests = 0

    async def drain(self) -> None:
        """Close each connection as soon as it has no request."""
        self.close_after_each_request()
        await self._context.terminated.set()
        for client in self._open:
            client.drain()

    async def _speak(self, client: ClientSocket, stream: TcpStream) -> None:
        """Serve a client in HTTP/1, and then in HTTP/2 if it asks for that."""
        try:
            far, near = stream.socket.getpeername()[:2], stream.socket.getsockname()[:2]
        except OSError:  # the client has gone already
            return
        about = {"client": far, "server": near, "state": {PEER: Peer(far, near)}}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.drop_when_idle)
            wanted = await Http1(client, self._app, about, self._may_stay_open).serve()
            if wanted:
                server = Http2Server(client, self._app, nursery)
                await server.serve(wanted, about, self._settings, self._context)
            nursery.cancel_scope.cancel()

    def _may_stay_open(self) -> bool:
        """Return whether the config lets an HTTP/1 connection be kept for another request."""
        return self._settings.keep_alive_max_requests > 0
