"""Reads TOML tables into frozen structs, one key at a time so that each error names its key."""

import math
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import FieldInfo

from shunt_trio.config.errors import ConfigError, child, item, nearest, unsupported


class Extra(NamedTuple):
    """An optional extra of the package, and the modules that it installs."""

    name: str
    modules: tuple[str, ...]

    def check(self, path: str) -> None:
        """Raise a `ConfigError` about `path` unless the extra is installed.

        This imports nothing, as that can take seconds.
        """
        missing = [module for module in self.modules if not find_spec(module)]
        if missing:
            problem = (
                f"needs the extra `shunt-trio[{self.name}]`, for {' and '.join(missing)}; run"
                f" `pip install '.[{self.name}]'` in a clone. The single binary has no extras"
            )
            raise ConfigError(path, problem)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Table(Struct, frozen=True, kw_only=True):
    """The base class of every table in the config file. Its fields are the table's keys.

    A rule that spans keys goes in `__post_init__`, and raises a `ConfigError` with the key's name.
    """

    # Keys that other gateways know and this one refuses by name.
    refused: ClassVar[frozenset[str]] = frozenset()
    # The key that a bare string stands for, where one may be written in place of the table.
    shorthand: ClassVar[str | None] = None
    # What must be installed for this table. Its lack is reported before any fault of a key.
    extra: ClassVar[Extra | None] = None


T = TypeVar("T", bound=Table)


def doc(description: str, **limits: Any) -> Meta:
    """Return the annotation that gives a key its description in the manual, and any `limits`."""
    return Meta(description=description, **limits)


def shaped(pattern: str, title: str) -> Meta:
    """Return the annotation that requires a string to match `pattern`. Errors call it `title`."""
    return Meta(pattern=rf"\A(?:{pattern})\Z", title=title)


Text = Annotated[str, Meta(pattern=r"\S", title="a string that is not blank")]
Word = Annotated[str, shaped(r"\S+", "a name without white space")]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(gt=0, le=1)]

_SCALARS = {str: "a string", int: "an integer", float: "a finite number", bool: "true or false"}
_LIMITS = {"gt": "above", "ge": "at least", "le": "at most"}


@cache
def keys_of(table: type[Table]) -> dict[str, FieldInfo]:
    """Return the fields of a table's class, by the names of their keys."""
    return {field.name: field for field in msgspec.structs.fields(table)}


@cache
def unwrap(shape: Any) -> tuple[list[Any], list[Meta]]:
    """Split a type annotation into the types that it allows, except None, and its `Meta`s."""
    if get_origin(shape) is Annotated:
        options, metas = unwrap(get_args(shape)[0])
        return options, [*metas, *get_args(shape)[1:]]
    if get_origin(shape) in (Union, UnionType):
        parts = [unwrap(option) for option in get_args(shape) if option is not NoneType]
        return [o for options, _ in parts for o in options], [m for _, ms in parts for m in ms]
    return [shape], []


def describe(shape: Any) -> str:
    """Return a phrase for what a value of this type must be, such as "an integer, at least 1"."""
    options, metas = unwrap(shape)
    titles = [meta.title for meta in metas if meta.title]
    if titles:
        return titles[-1]
    limits = [
        f"{words} {getattr(meta, name)}"
        for meta in metas
        for name, words in _LIMITS.items()
        if getattr(meta, name) is not None
    ]
    kinds = " or ".join(dict.fromkeys(map(_describe_type, options)))
    return f"{kinds}, {' and '.join(limits)}" if limits else kinds


def _describe_type(option: Any) -> str:
    """Return the words for an expected type in an error message, such as "an array"."""
    if get_origin(option) is Literal:
        return "one of " + ", ".join(f"`{value}`" for value in get_args(option))
    return "an array" if get_origin(option) is tuple else _SCALARS.get(option, "a table")


def read(value: object, table: type[T], path: str = "") -> T:
    """Convert a parsed TOML value into an instance of `table`, checking every key.

    Raises a `ConfigError` that names the offending key, starting from `path`.
    """
    if isinstance(value, str) and table.shorthand:
        value = {table.shorthand: value}
    if not isinstance(value, dict):
        raise ConfigError(path, "expected a table")
    if table.extra:
        table.extra.check(path)
    known = keys_of(table)
    for key in value:
        if key in table.refused:
            raise ConfigError(child(path, key), unsupported(key))
        if key not in known:
            advice = nearest(key, known) or f"; expected one of {', '.join(known)}"
            raise ConfigError(child(path, key), f"unknown key{advice}")
    for key, field in known.items():
        if field.required and key not in value:
            raise ConfigError(child(path, key), f"missing; expected {describe(field.type)}")
    values = {key: _convert(value[key], known[key].type, child(path, key)) for key in value}
    try:
        return table(**values)
    except ConfigError as error:
        raise ConfigError(child(path, error.where), error.problem) from None


def _convert(value: object, shape: Any, path: str) -> object:
    """Convert one TOML value to the type `shape`, or raise a `ConfigError` about `path`."""
    options, _ = unwrap(shape)
    first = options[0]
    if isinstance(first, type) and issubclass(first, Table):
        return read(value, _choose(value, options, path), path)
    if get_origin(first) is tuple and isinstance(value, list):
        each = get_args(first)[0]
        return tuple(_convert(v, each, item(path, at, v)) for at, v in enumerate(value))
    if get_origin(first) is dict and isinstance(value, dict):
        name, each = get_args(first)
        return {
            _convert(key, name, f"{path}, key {key!r}"): _convert(v, each, child(path, key))
            for key, v in value.items()
        }
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError(path, f"too large; expected {describe(shape)}")
    is_scalar = any(get_origin(option) not in (tuple, dict) for option in options)
    if is_scalar and (not isinstance(value, float) or math.isfinite(value)):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, shape)
    advice = nearest(value, get_args(first)) if get_origin(first) is Literal else ""
    raise ConfigError(path, f"expected {describe(shape)}{advice}")


def tag(table: type[Table], key: str) -> str | None:
    """Return the only value that `table` allows for `key`, or None if it has no such key.

    The keys `type` and `mode` tell the routers' tables apart in this way.
    """
    field = keys_of(table).get(key)
    return get_args(unwrap(field.type)[0][0])[0] if field else None


def _choose(value: object, tables: list[type[Table]], path: str) -> type[Table]:
    """Return the one of `tables` that the value's `type` and `mode` select."""
    for key in ("type", "mode"):
        if len(tables) == 1 or not isinstance(value, dict):
            break
        given = value.get(key)
        tags = list(dict.fromkeys(str(tag(table, key)) for table in tables))
        if given not in tags:
            problem = "expected" if key in value else "missing; expected"
            listed = ", ".join(f"`{name}`" for name in tags)
            raise ConfigError(child(path, key), f"{problem} one of {listed}{nearest(given, tags)}")
        tables = [table for table in tables if tag(table, key) == given]
    return tables[0]
