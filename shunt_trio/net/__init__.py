"""Getting bytes to a host and back. Nothing here knows of models, configs or turns.

| File | Job |
|---|---|
| `client` | Make one HTTP call, with limits on each wait |
| `transport` | Speak HTTP/1.1 on h11, and keep connections open between calls |
| `websocket` | Open a WebSocket through the same transports |
| `heads` | Write the head of a message, for the transport and for the server |
| `sockets` | Read and write TCP and TLS, under the transport and the server |
| `compression` | Gzip request bodies |
| `peer` | Say which user is at the other end of a connection |
"""

from msgspec import Struct


class Network(Struct, frozen=True):
    """How an upstream is reached."""

    proxy: str | None = None
    ca_file: str | None = None  # in place of the system's certificates
    extra_ca_file: str | None = None  # beside them
