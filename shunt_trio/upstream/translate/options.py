"""Reads a request's options, such as effort and output limit, for both of OpenAI's protocols."""

from typing import Any

from msgspec import Raw, Struct

from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.translate.content import texts_in
from shunt_trio.upstream.translate.names import short_hash
from shunt_trio.upstream.translate.schemas import LISTS, MAPS, SINGLES
from shunt_trio.wire.hints import user_of
from shunt_trio.wire.message import string
from shunt_trio.wire.rawjson import ABSENT, raw, view
from shunt_trio.wire.request import Request

EFFORT_OFF = "off"
EFFORTS = ("low", "medium", "high", "xhigh", "max")

_ATTRIBUTION = b'"x-anthropic-billing-header:'
_MAX_CACHE_KEY = 64
_CLIENTS_LIMIT = 32_000  # the least that Claude Code asks for on a turn


class _Thinking(Struct):
    type: str = "disabled"


class _Format(Struct):
    schema: Raw = ABSENT


class _OutputConfig(Struct):
    format: Raw = ABSENT


def present(**fields: object) -> dict[str, object]:
    """Return the keyword arguments as a dict, leaving out those that are None."""
    return {name: value for name, value in fields.items() if value is not None}


def thinking_type(request: Request) -> str:
    """Return the request's `thinking.type`, or "disabled" if it has none."""
    return (request.get("thinking", _Thinking) or _Thinking()).type


def thinks(request: Request) -> bool:
    """Return whether the request asks for thinking."""
    return thinking_type(request) != "disabled"


def is_from_claude_code(request: Request) -> bool:
    """Return whether the system prompt starts with Claude Code's billing line."""
    first = request.system[0].text if request.system else ABSENT
    return memoryview(first)[: len(_ATTRIBUTION)] == _ATTRIBUTION


def system_texts(request: Request) -> list[Raw]:
    """Return the texts of the system prompt, without Claude Code's billing line.

    That line varies between requests, and would spoil the upstream's prompt cache.
    """
    texts = texts_in(request.system)
    if texts and is_from_claude_code(request):
        rest = string(texts[0]).partition("\n")[2]
        texts[:1] = [raw(rest)] if rest else []
    return texts


def _output_config(request: Request) -> _OutputConfig:
    """Return the request's `output_config`, or an empty one if it has none."""
    return request.get("output_config", _OutputConfig) or _OutputConfig()


def nearest_effort(wanted: str, levels: list[str]) -> str | None:
    """Return the effort among `levels` that is nearest to `wanted`, or None if none will do.

    The result is never more than one step above `wanted`. A tie goes to the level nearer `high`.
    """
    if wanted in levels:
        return wanted
    if wanted not in EFFORTS:
        return None
    known = [level for level in EFFORTS[: EFFORTS.index(wanted) + 2] if level in levels]

    def distances(level: str) -> list[int]:
        return [abs(EFFORTS.index(level) - EFFORTS.index(other)) for other in (wanted, "high")]

    return min(known, key=distances, default=None)


def can_reason(backend: Backend) -> bool:
    """Return whether the backend's model may reason.

    It does not if its effort is set to `off`, or if none is set and it is known to have no levels.
    """
    return backend.effort != EFFORT_OFF and bool(backend.effort or backend.efforts != [])


def effort_for(backend: Backend, wanted: str) -> str | None:
    """Return the reasoning effort to send to `backend`, or None to send none.

    An effort in the config is sent as written. Otherwise the backend's nearest level to `wanted` is
    sent, if its levels are known.
    """
    if not can_reason(backend):
        return None
    return backend.effort or nearest_effort(wanted, backend.efforts or [])


def output_limit(request: Request, backend: Backend) -> int | None:
    """Return the limit on output tokens to send to `backend`, or None to send none.

    Some servers subtract the limit from the context window. They are not sent Claude Code's large
    default, unless the config or the catalog gives the model a limit.
    """
    limit = request.get("max_tokens", int)
    is_configured = backend.upstream.max_tokens or (backend.catalog and backend.catalog.max_output)
    is_in_the_way = backend.dialect.limit_takes_window and (limit or 0) >= _CLIENTS_LIMIT
    is_left_out = not backend.dialect.takes_output_limit or (is_in_the_way and not is_configured)
    return None if is_left_out else limit


def output_schema(request: Request) -> dict[str, Any] | None:
    """Return the members of OpenAI's `json_schema` format, or None if no schema is asked for."""
    schema = (view(_output_config(request).format, _Format) or _Format()).schema
    decoded = view(schema, dict[str, Any])
    if decoded is None:
        return None
    return {"name": "output", "schema": schema, "strict": _is_strict(decoded)}


def _is_strict(root: dict[str, Any]) -> bool:
    """Return whether OpenAI's strict mode accepts this schema.

    It does if every object in it requires all of its properties and allows no others.
    """
    schemas: list[Any] = [root]
    for schema in schemas:
        if isinstance(schema, list):
            schemas += schema
        elif isinstance(schema, dict):
            if _is_loose_object(schema):
                return False
            schemas += [schema.get(key) for key in (*LISTS, *SINGLES)]
            schemas += [[*schema[k].values()] for k in MAPS if type(schema.get(k)) is dict]
    return True


def _is_loose_object(schema: dict[str, Any]) -> bool:
    """Return whether `schema` is of an object with optional or additional properties."""
    if "properties" not in schema and "object" not in str(schema.get("type")):
        return False
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return not (
        schema.get("additionalProperties") is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and properties.keys() <= set(map(str, required))
    )


def cache_key(request: Request) -> str | None:
    """Return a `prompt_cache_key` for the request's session, or None if it names no user."""
    user_id, user = user_of(request)
    if not user_id:
        return None
    session = user.session_id
    key = f"shunt-{session}"
    if session and len(key) <= _MAX_CACHE_KEY:
        return key
    return f"shunt-{short_hash(session or user_id, 16)}"
