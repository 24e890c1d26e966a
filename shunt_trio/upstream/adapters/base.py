"""The seam between the chain and a protocol that is not Anthropic's. No I/O on either side."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from shunt_trio.wire.headers import Headers
from shunt_trio.wire.request import Request


class Backend(Struct, frozen=True):
    """What a translator may know of the place that a request goes to."""

    upstream: str  # its name in the config
    host: str
    model: str
    effort: str | None = None
    service_tier: str | None = None


class Translator(Protocol):
    """Turns one 2xx event stream into whole frames of Anthropic events, and never raises.

    Whatever goes wrong, the last frame is `message_stop` or an `error` event.
    """

    @property
    def hung_up(self) -> bool:
        """The answer is over, though the upstream is still generating: close the call now."""

    @property
    def is_garbled(self) -> bool:
        """The stream ended in an error because it could not be translated."""

    @property
    def pending(self) -> int:
        """About how many bytes are held back."""

    def feed(self, chunk: bytes) -> bytes: ...

    def end(self) -> bytes:
        """The upstream's body has ended in good order."""


class Translation(Struct, frozen=True):
    path: str  # follows `base_url`
    headers: Headers  # the protocol's own; no content type and no credential
    body: bytearray
    translator: Translator


# The request still has the `model` that the client asked for, which the answer must echo.
Adapter = Callable[[Request, Backend], Translation]
