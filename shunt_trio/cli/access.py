"""How a command reaches the running gateway, even while the config holds a broken edit."""

import json
import os
import re
from argparse import Namespace
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Self, TypeVar
from urllib.parse import urlsplit

import msgspec
import tomli
from msgspec import Struct

from shunt_trio.cli import Failure
from shunt_trio.cli.files import this_program
from shunt_trio.config.address import Address
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import BUILT_IN, Location, parse
from shunt_trio.config.resolved import Config
from shunt_trio.config.secrets import read_text, read_variables
from shunt_trio.wire.rawjson import view

T = TypeVar("T")

TIMEOUT_SECONDS = 10  # the call may be what makes systemd start the gateway
MAX_ANSWER_BYTES = 16 << 20

_SALVAGED_KEYS = ("server.bind", "server.auth.header", "server.auth.tokens_env")
_TABLE_NAME = re.compile(r"\s*\[+([^]#]*)")


class _Error(Struct):
    message: str


class _ErrorBody(Struct):
    error: _Error


class Access(Struct, frozen=True):
    config: Config  # only `[server]`, if the file is broken
    problem: str | None  # what is wrong with the file

    @classmethod
    def find(cls, arguments: Namespace) -> Self:
        # This shell's proxy is not the gateway's, and one of an odd kind would fail the load.
        environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        location = Location.find(arguments.config, environ, arguments.bind)
        try:
            return cls(location.load(), None)
        except ConfigError as error:
            with suppress(ConfigError, OSError):
                return cls(_salvage(location), str(error).split("\n")[0])
            raise

    @property
    def url(self) -> str:
        return Address.parse(self.config.server.bind).url

    @property
    def headers(self) -> dict[str, str]:
        auth = self.config.server.auth
        return {auth.header: next(iter(self.config.tokens.values()))} if auth else {}

    def get(self, path: str, shape: type[T], *, posting: bytes | None = None) -> T:
        try:
            status, body = self._fetch(path, posting)
            if status == HTTPStatus.OK:
                return msgspec.json.decode(body, type=shape)
            if status == HTTPStatus.UNAUTHORIZED:
                why = f"the gateway at {self.url} wants a token that this config does not give"
            elif said := view(body, _ErrorBody):
                why = said.error.message
            else:
                why = f"{self.url} answered with status {status}"
        except TimeoutError:
            why = f"{self.url} gave no answer in {TIMEOUT_SECONDS} s"
        except OSError:
            why = (
                f"no gateway answers at {self.url}; start one with `shunt run`, or as a service"
                " with `shunt service install`"
            )
        except (HTTPException, msgspec.DecodeError):
            why = f"what answers at {self.url} is not this version of shunt"
        raise Failure(f"{why}. The config is broken: {self.problem}" if self.problem else why)

    def _fetch(self, path: str, body: bytes | None) -> tuple[int, bytes]:
        """`http.client` knows no proxy and follows no redirect, so the token goes nowhere else."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=TIMEOUT_SECONDS)
        with closing(connection):
            connection.request("POST" if body else "GET", path, body, self.headers)
            response = connection.getresponse()
            return response.status, response.read(MAX_ANSWER_BYTES)


def claude_command(location: Location) -> list[str]:
    """`shunt claude` for the gateway that this config and address belong to."""
    config = ["--config", str(location.path)] if location.required else []
    bind = ["--bind", str(location.bind)] if location.bind else []
    return [*this_program(), "claude", *config, *bind]


def _salvage(location: Location) -> Config:
    """The address and the token, from those lines that make sense on their own."""
    found: dict[str, object] = {}
    table = ""
    for line in read_text(BUILT_IN if location.is_built_in else location.path).split("\n"):
        if name := _TABLE_NAME.match(line):
            table, line = f"[{name[1]}]", ""
        with suppress(ValueError, RecursionError):
            found |= _dotted(tomli.loads(f"{table}\n{line}"))
    lines = [f"{key} = {json.dumps(str(found[key]))}" for key in _SALVAGED_KEYS if key in found]
    if "server.auth" in found and not any(line.startswith("server.auth") for line in lines):
        lines.append("server.auth = {}")
    environ = read_variables(location.env_path, skip_bad_lines=True) | dict(location.environ)
    return parse("\n".join(lines), environ, location.bind)


def _dotted(table: dict[str, object], prefix: str = "") -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in table.items():
        found[prefix + key] = value
        if isinstance(value, dict):
            found |= _dotted(value, f"{prefix}{key}.")
    return found
