"""How a command reaches the running gateway, even while the config holds a broken edit."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Self, TypeVar

import msgspec
import tomli
from msgspec import Struct

from shunt_trio import __version__
from shunt_trio.cli import CommandError, complain
from shunt_trio.cli.files import this_program
from shunt_trio.config.address import Address, is_loopback
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import BUILT_IN, Location, parse
from shunt_trio.config.owner_secret import OWNER_HEADER, owner_secret
from shunt_trio.config.resolved import Config
from shunt_trio.config.secrets import read_text, read_variables
from shunt_trio.net import peer
from shunt_trio.text import printable
from shunt_trio.wire.rawjson import view

T = TypeVar("T")

TIMEOUT_SECONDS = 30  # the gateway may still be starting
MAX_ANSWER_BYTES = 16 << 20

_SALVAGED_KEYS = (
    "server.bind",
    "server.auto_start",
    "server.auth.header",
    "server.auth.tokens_env",
)
_TABLE_NAME = re.compile(r"\s*\[+([^]#]*)")


class Unreachable(CommandError):
    """No answer came from the gateway's address."""


class NoGateway(Unreachable):
    """Nothing listens at the gateway's address, or what did has gone without an answer."""


class StrangersListener(CommandError):
    """Another user of this machine listens at the gateway's address."""


class NoSuchEndpoint(CommandError):
    """The gateway answered 404, as an older version does for a newer endpoint."""


class Ambiguous(CommandError):
    """The gateway answered 409: the request could mean several things, which the message lists."""


_ERRORS_BY_STATUS: dict[int, type[CommandError]] = {
    HTTPStatus.NOT_FOUND: NoSuchEndpoint,
    HTTPStatus.CONFLICT: Ambiguous,
}


class _Refused(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body


class _Error(Struct):
    message: str


class _ErrorBody(Struct):
    error: _Error


class _Health(Struct):
    status: str
    version: str


class Access:
    """A client of the running gateway, which knows its address and how to be trusted by it."""

    def __init__(self, location: Location, config: Config, problem: str | None = None) -> None:
        """Reach the gateway that `config`, read from `location`, describes.

        If the file is broken, `problem` says how, and `config` has only its `[server]`.
        """
        self.location = location
        self.config = config
        self.problem = problem
        self.address = Address.parse(config.server.bind)
        self.url = self.address.url
        self._is_greeted = False

    @classmethod
    def find(cls, arguments: Namespace) -> Self:
        """Return the client for the gateway that the command's config names. It sends nothing."""
        # This shell's proxy is not the gateway's, and one of an odd kind would fail the load.
        environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        location = Location.find(arguments.config, environ, arguments.bind)
        try:
            return cls(location, location.load())
        except ConfigError as error:
            with suppress(ConfigError, OSError):
                return cls(location, _salvage(location), str(error).split("\n")[0])
            raise

    @property
    def may_start(self) -> bool:
        """Whether a launcher may start a gateway when it finds none at this address."""
        is_ours = is_loopback(self.address.from_here.host) and self.address.port != 0
        return is_ours and self.config.server.auto_start and not self.location.bind

    @property
    def headers(self) -> dict[str, str]:
        """The header by which a client wins the gateway's trust. There is one at most."""
        auth = self.config.server.auth
        if auth:
            return {auth.header: next(iter(self.config.tokens.values()))}
        return self.owner_headers

    @cached_property
    def owner_headers(self) -> dict[str, str]:
        """The header with the owner's secret, where the system cannot say who connects."""
        if peer.is_possible() or not is_loopback(self.address.from_here.host):
            return {}
        return {OWNER_HEADER: owner_secret(os.environ)}

    @property
    def page_url(self) -> str:
        """A link that opens the page. A browser keeps what follows `#` out of its requests."""
        secret = self.headers.get(OWNER_HEADER)
        return f"{self.url}/ui#secret={secret}" if secret else f"{self.url}/ui"

    def is_at(self, url: str) -> bool:
        """Return whether `url` is the gateway's, in any of its usual spellings."""
        return url.strip().rstrip("/").replace("//localhost:", "//127.0.0.1:") == self.url

    def version(self) -> str:
        """Ask the gateway for its version."""
        return printable(self.request("/health", _Health).version)

    def greet(self) -> None:
        """Check once that a gateway answers, and warn if it is of another version."""
        if self._is_greeted:
            return
        version = self.version()
        self._is_greeted = True
        if version != __version__:
            complain(
                f"warning: the gateway is version {version}, and this command is {__version__};"
                " `shunt restart` replaces it"
            )

    def get(self, path: str, shape: type[T], *, posting: bytes | None = None) -> T:
        """Do as `request`, after checking once that a gateway answers and which version it is."""
        self.greet()
        return self.request(path, shape, posting=posting)

    def request(self, path: str, shape: type[T], *, posting: bytes | None = None) -> T:
        """Return the JSON at `path` as a `shape`, or raise a `CommandError` that says what to do.

        The request is a POST if there is a body in `posting`, and otherwise a GET.
        """
        with self._explained(), self._response(path, posting) as response:
            return msgspec.json.decode(response.read(MAX_ANSWER_BYTES), type=shape)

    @contextmanager
    def open(self, path: str, *, posting: bytes) -> Iterator[HTTPResponse]:
        """Greet the gateway, and give a response whose body may take any time to come."""
        self.greet()
        with ExitStack() as stack:
            with self._explained():
                response = stack.enter_context(self._response(path, posting, is_patient=True))
            yield response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn whatever goes wrong with a request into a `CommandError` that says what to do."""
        kind = CommandError
        try:
            yield
            return
        except _Refused as refused:
            why = self._explain(refused.status, refused.body)
            kind = _ERRORS_BY_STATUS.get(refused.status, CommandError)
        except TimeoutError:
            kind, why = Unreachable, f"{self.url} gave no answer in {TIMEOUT_SECONDS} s"
        except OSError as error:
            kind = NoGateway if isinstance(error, ConnectionError) else Unreachable
            starter = "shunt claude" if self.may_start else "shunt run"
            why = f"no gateway answers at {self.url}; start one with `{starter}`"
        except (HTTPException, msgspec.DecodeError):
            why = f"what answers at {self.url} is not this version of shunt"
        if self.problem and self.problem not in why:
            why += f". The config is broken: {self.problem}"
        raise kind(why)

    def _explain(self, status: int, body: bytes) -> str:
        """Return the message for the user about a response that was not a 200."""
        if status == HTTPStatus.UNAUTHORIZED:
            return f"the gateway at {self.url} wants a token that this config does not give"
        said = view(body, _ErrorBody)
        return said.error.message if said else f"{self.url} answered with status {status}"

    @contextmanager
    def _response(
        self, path: str, body: bytes | None, *, is_patient: bool = False
    ) -> Iterator[HTTPResponse]:
        """Make one request, and give its response. Raises `_Refused` for any status but 200.

        `http.client` knows no proxy and follows no redirect, so the token goes nowhere else.
        """
        connection = HTTPConnection(*self.address.from_here, timeout=TIMEOUT_SECONDS)
        with closing(connection):
            connection.connect()
            self._refuse_stranger()
            headers = self.headers | self.owner_headers
            connection.request("POST" if body else "GET", path, body, headers)
            line = connection.sock
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise _Refused(response.status, response.read(MAX_ANSWER_BYTES))
                if is_patient:
                    line.settimeout(None)
                yield response

    def _refuse_stranger(self) -> None:
        """Raise if another user listens at the address, unless the user has shown that they know.

        A client sends its key or login with every turn, to whoever took the port first.
        """
        if self.location.bind or self.config.server.auth or not peer.is_possible():
            return
        listener = peer.listener_at(self.address.from_here)
        if listener and listener.uid not in (0, os.geteuid()):
            raise StrangersListener(
                f"another user of this machine (uid {listener.uid}) listens at {self.url}, and"
                " would receive your credential. Choose another port with `bind` under [server] in"
                f" {self.location.path}. If you trust that gateway, pass --bind {self.address}"
            )


def claude_command(location: Location) -> list[str]:
    """Return `shunt claude` for the gateway that this config and address belong to."""
    return [*this_program(), "claude", *location.options]


def _salvage(location: Location) -> Config:
    """Return a config with the address and token, from the lines that make sense on their own."""
    found: dict[str, object] = {}
    table = ""
    for line in read_text(BUILT_IN if location.is_built_in else location.path).split("\n"):
        name = _TABLE_NAME.match(line)
        if name:
            table, line = f"[{name[1]}]", ""
        with suppress(ValueError, RecursionError):
            found |= _dotted(tomli.loads(f"{table}\n{line}"))
    keys = [key for key in _SALVAGED_KEYS if key in found]
    lines = [f"{key} = {json.dumps(found[key], default=str)}" for key in keys]
    if "server.auth" in found and not any(line.startswith("server.auth") for line in lines):
        lines.append("server.auth = {}")
    environ = read_variables(location.env_path, skip_bad_lines=True) | dict(location.environ)
    return parse("\n".join(lines), environ, location.bind)


def _dotted(table: dict[str, object], prefix: str = "") -> dict[str, object]:
    """Flatten a TOML table, so that each nested value is also under a key like `server.bind`."""
    found: dict[str, object] = {}
    for key, value in table.items():
        found[prefix + key] = value
        if isinstance(value, dict):
            found |= _dotted(value, f"{prefix}{key}.")
    return found
