"""What `shunt stop` and `shunt restart` say to the gateway. `server/shutdown.py` explains it."""

from enum import StrEnum, auto

from msgspec import Struct

GREETING = b"\n"  # the gateway's first byte, which carries its listening socket
STOPPING = "stopping"  # its last line once nothing can keep it from stopping
SUPERSEDED = "superseded"  # its last line to a command whose request a later one has replaced


class When(StrEnum):
    """How soon the gateway is to stop."""

    IDLE = auto()  # it goes on serving until a moment when no request is running
    AFTER_RUNNING_TURNS = auto()  # it takes no new request, and running ones get their time
    NOW = auto()  # running requests end with an error that tells the client to try again


class StopRequest(Struct, forbid_unknown_fields=True):
    """The body of `POST /stop`."""

    when: When
    reply_to: str  # the path of the Unix socket on which the command listens
