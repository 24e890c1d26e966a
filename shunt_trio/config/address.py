"""Addresses: where the gateway listens, what it calls, and whether that is this machine alone."""

import ipaddress
import socket
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import SplitResult, urlsplit

from shunt_trio.wire.headers import is_value

# This variable tells a detached gateway the descriptor of the socket that it is to listen on.
DETACHED_SOCKET = "SHUNT_DETACHED_SOCKET"


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is looked up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Address(NamedTuple):
    """An IP address and a port for the gateway to listen on."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `HOST:PORT`, where the host is an IP address or `localhost`, or raise
        `ValueError`.
        """
        host, _, port = text.rpartition(":")
        try:
            if host.startswith("[") and host.endswith("]"):
                host = str(ipaddress.IPv6Address(host[1:-1]))
            else:
                host = str(ipaddress.IPv4Address("127.0.0.1" if host == "localhost" else host))
            if port.isdecimal() and int(port) < 1 << 16:
                return cls(host, int(port))
        except ValueError:
            pass
        raise ValueError("expected an IP address or `localhost`, and a port, as in 127.0.0.1:3001")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def from_here(self) -> Self:
        """The address that a client on this machine connects to: loopback, for a wildcard."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    @property
    def url(self) -> str:
        """The URL by which a client on this machine reaches it."""
        return f"http://{self.from_here}"

    def listen(self) -> socket.socket:
        """Return a socket that listens on this address."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server(self, family=family, backlog=socket.SOMAXCONN)


def split_url(text: str) -> SplitResult | None:
    """Parse `text` as an http or https URL in plain ASCII, or return None if it is not one."""
    try:
        url = urlsplit(text)
        host = url.hostname or ""
        if host.replace(".", "").isdecimal():
            ipaddress.IPv4Address(host)
        host.encode("idna").decode("idna")
        is_plain = is_value(text) and " " not in text and "\t" not in text and url.port != 0
    except ValueError:
        return None
    return url if is_plain and url.scheme in ("http", "https") and host else None
