"""Finds the config file, and reads it into a `Config`."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import tomli
from msgspec import Struct

from shunt_trio.config import tables
from shunt_trio.config.address import Address
from shunt_trio.config.catalog import build_catalog
from shunt_trio.config.checks import check, check_exposure, routing_tables
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.folders import config_home
from shunt_trio.config.lines import line_of
from shunt_trio.config.network import unused_variables
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import public_id
from shunt_trio.config.schema import File, InboundAuth, Model, Route
from shunt_trio.config.secrets import References, Secret, read_text, read_variables, shown
from shunt_trio.config.upstreams import resolve_upstreams, set_aside_unsupported
from shunt_trio.wire.headers import is_value

BUILT_IN = Path(__file__).with_name("builtin.toml")


class Location(Struct, frozen=True, dict=True):
    """The path of a config file, with the environment and options that it is loaded under."""

    path: Path
    environ: Mapping[str, str]
    required: bool = True  # if not, the built-in config stands in for a missing file
    bind: Address | None = None  # beats the file's

    @classmethod
    def find(
        cls, given: str | None, environ: Mapping[str, str], bind: Address | None = None
    ) -> Self:
        """Return the location that is `given`, or else `$SHUNT_CONFIG`, or else the user's default.

        The working directory is never searched, as a cloned repository could send secrets anywhere.
        """
        named = given or environ.get("SHUNT_CONFIG")
        if named:
            return cls(Path(named).absolute(), environ, bind=bind)
        return cls(
            config_home(environ) / "shunt" / "shunt.toml", environ, required=False, bind=bind
        )

    @property
    def env_path(self) -> Path:
        """The path of `shunt.env`, the file of variables that lies beside the config."""
        return self.path.parent / "shunt.env"

    @property
    def options(self) -> list[str]:
        """The options that give another `shunt` command this config and address."""
        config = ["--config", str(self.path)] if self.required else []
        bind = ["--bind", str(self.bind)] if self.bind else []
        return config + bind

    @cached_property
    def _names(self) -> list[bytes]:
        """The paths of the config file and its env file, as bytes for `os.stat`."""
        return [bytes(self.path), bytes(self.env_path)]

    def revision(self) -> object:
        """Return a value that changes whenever the config file or `shunt.env` does."""
        return list(map(_revision, self._names))

    @property
    def is_yaml(self) -> bool:
        """Whether the file's name ends in `.yaml` or `.yml`, a format that is refused."""
        return self.path.suffix.lower() in (".yaml", ".yml")

    @property
    def is_built_in(self) -> bool:
        """Whether the built-in config is used, because no file was named and none exists."""
        return not self.required and not self.path.is_symlink() and not self.path.exists()

    def variables(self) -> dict[str, str]:
        """Return the variables of `shunt.env` and of the environment, which wins a conflict."""
        return read_variables(self.env_path) | dict(self.environ)

    def load(self, *, may_be_empty: bool = True) -> Config:
        """Read the config. A `ConfigError` names the file, and the line where that is known."""
        try:
            if self.is_yaml:
                raise ConfigError("", "YAML is not read; write the config in TOML")
            environ = self.variables()
            text = read_text(BUILT_IN if self.is_built_in else self.path)
            return parse(text, environ, self.bind, may_be_empty=may_be_empty)
        except ConfigError as error:
            line = f"line {error.line}: " if error.line and not self.is_built_in else ""
            raise ConfigError(str(self.path), f"{line}{error}") from None
        except OSError as error:
            raise ConfigError(str(self.path), f"cannot be reached: {error.strerror}") from None


def _revision(name: bytes) -> object:
    """Return a value that changes when the file does: its inode, size and ctime, or an errno."""
    try:
        found = os.stat(name)  # noqa: PTH116 - this runs before every request
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_ctime_ns


def parse(
    text: str, environ: Mapping[str, str], bind: Address | None = None, *, may_be_empty: bool = True
) -> Config:
    """Build a checked `Config` from TOML `text`, or raise a `ConfigError` that holds no secret.

    `environ` supplies keys and `${...}` values, and `bind` overrides `server.bind`.
    """
    try:
        document = tomli.loads(f"{text}\n")  # so that a fault on the last line gets its number
    except (ValueError, RecursionError) as error:
        raise ConfigError("", f"not valid TOML: {error}") from None
    if not document and not may_be_empty:
        raise ConfigError("", "the file is empty")
    _refuse_overrides(environ)
    references = References(environ)
    try:
        unsupported = set_aside_unsupported(document)
        return _build(references.expand(document), unsupported, environ, bind)
    except ConfigError as error:
        raise ConfigError("", references.hide(str(error)), line_of(text, error.where)) from None
    except RecursionError:
        raise ConfigError("", "its tables are nested too deeply") from None


def _refuse_overrides(environ: Mapping[str, str]) -> None:
    """Raise `ConfigError` for a variable such as SHUNT_SERVER__BIND.

    In the Rust shunt such a variable overrides a key. Here it would be silently ignored.
    """
    for variable in environ:
        path = variable.removeprefix("SHUNT_").lower().split("__")
        is_key = path[0] in (*tables.keys_of(File), *File.refused)
        is_whole = len(path) > 1 or path == ["auto_include_builtin_models"]
        if variable.startswith("SHUNT_") and is_key and is_whole:
            problem = (
                f"the variable {variable} would not override it here; unset that, and put the"
                " value in the file, as ${NAME} if it is a secret"
            )
            raise ConfigError(".".join(path), problem)


def _build(
    document: dict[str, Any],
    unsupported: dict[str, str],
    environ: Mapping[str, str],
    bind: Address | None,
) -> Config:
    """Return the checked `Config` for a TOML document whose references are already expanded.

    `bind` overrides the file's address. Raises `ConfigError` if the config is invalid.
    """
    file = tables.read(document, File)
    if bind:
        server = msgspec.structs.replace(file.server, bind=str(bind))
        file = msgspec.structs.replace(file, server=server)
    models: dict[str, Model] = {}
    routes: dict[str, Route] = {}
    for model in file.models:
        models.setdefault(model.id, model)
    for route in file.routes:
        routes.setdefault(public_id(route.model), route)
    config = Config(
        file=file,
        upstreams=resolve_upstreams(file, environ),
        models=models,
        routes=routes,
        targets=frozenset(
            public_id(target)
            for _, table in routing_tables(file)
            for target in (*table.answerers, *table.judges)
        ),
        catalog=build_catalog(file.catalog, document.get("catalog", {})),
        tokens=_read_tokens(file.server.auth, environ) if file.server.auth else {},
        unsupported=unsupported,
        unused_variables=list(unused_variables(environ)),
    )
    check(config)
    check_exposure(config, Address.parse(file.server.bind))
    return config


def _read_tokens(auth: InboundAuth, environ: Mapping[str, str]) -> dict[str, Secret]:
    """Return each client's token, by name, from the variable that `tokens_env` names."""
    pairs = [e.partition(":") for e in environ.get(auth.tokens_env, "").split(",") if e.strip()]
    tokens = {name.strip(): Secret(token.strip()) for name, _, token in pairs}
    if 0 < len(tokens) == len(pairs) and all(tokens) and all(map(is_value, tokens.values())):
        return tokens
    state = "is malformed" if pairs else "is not set"
    problem = f"{shown(auth.tokens_env)} {state}; expected `name:token,...`, with different names"
    raise ConfigError("server.auth.tokens_env", problem)
