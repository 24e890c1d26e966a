"""Getting bytes to a host and back. Nothing here knows of models, configs or turns.

`client` makes one HTTP call, through a transport that keeps connections open. `transport` is ours,
on h11, and `sockets` is the TCP stream under it and under the server's connections. `websocket`
opens a WebSocket through the same transports. `compression` gzips request bodies, and `peer` says
which user is at the other end of a connection. `heads` writes the head of a message, for the
transport and for the server. `compression` gzips request bodies, and `peer` says which user is at
the other end of a connection.
"""

from msgspec import Struct


class Network(Struct, frozen=True):
    """How an upstream is reached."""

    proxy: str | None = None
    ca_file: str | None = None  # in place of the system's certificates
    extra_ca_file: str | None = None  # beside them
