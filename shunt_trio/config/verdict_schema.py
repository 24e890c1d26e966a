"""Compiles a user's JSON Schema for verdicts, without ever fetching a `$ref`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

from shunt_trio.config.errors import ConfigError
from shunt_trio.wire.rawjson import view


def _refuse(problem: str) -> NoReturn:
    """Raise a `ConfigError` that reports `problem` at the key `response_schema`."""
    raise ConfigError("response_schema", problem)


class _NoFetching(dict[str, Any]):
    """fastjsonschema opens any URL whose scheme has no handler, so this claims them all."""

    def __contains__(self, scheme: object) -> bool:
        return True

    def __missing__(self, scheme: str) -> NoReturn:
        _refuse("a `$ref` must point inside the schema")


@lru_cache(maxsize=64)
def compile_schema(text: str) -> Callable[[object], bool]:
    """Return a function that says whether a value fits the JSON Schema in `text`.

    Raises `ConfigError` if the schema is invalid, or refers to anything outside itself.
    """
    import fastjsonschema  # few configs need it

    schema = view(text.encode(), dict[str, Any])
    if schema is None:
        _refuse("expected a JSON object, as text")
    if "json_schema" in schema or schema.get("type") == "json_schema" or "schema" in schema:
        _refuse("expected the schema itself, without a `json_schema` wrapper")
    try:
        validate = fastjsonschema.compile(schema, handlers=_NoFetching(), use_default=False)
    except ConfigError:
        raise
    except Exception:  # its generator fails in whatever way the schema's mistake leads to
        _refuse("expected a valid JSON Schema")

    def is_valid(verdict: object) -> bool:
        try:
            validate(verdict)
        except (ValueError, TypeError, ArithmeticError, RecursionError):
            return False
        return True

    return is_valid
