"""What a request asks for besides its conversation, in terms that both OpenAI protocols share."""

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
    return {name: value for name, value in fields.items() if value is not None}


def thinking_type(request: Request) -> str:
    return (request.get("thinking", _Thinking) or _Thinking()).type


def thinks(request: Request) -> bool:
    return thinking_type(request) != "disabled"


def is_from_claude_code(request: Request) -> bool:
    first = request.system[0].text if request.system else ABSENT
    return memoryview(first)[: len(_ATTRIBUTION)] == _ATTRIBUTION


def system_texts(request: Request) -> list[Raw]:
    """Less the attribution line, which varies and would spoil the upstream's prompt cache."""
    texts = texts_in(request.system)
    if texts and is_from_claude_code(request):
        rest = string(texts[0]).partition("\n")[2]
        texts[:1] = [raw(rest)] if rest else []
    return texts


def _output_config(request: Request) -> _OutputConfig:
    return request.get("output_config", _OutputConfig) or _OutputConfig()


def nearest_effort(wanted: str, levels: list[str]) -> str | None:
    """At most one step up. Of two levels that are as near, the one toward `high`."""
    if wanted in levels or wanted not in EFFORTS:
        return wanted if wanted in levels else None
    known = [level for level in EFFORTS[: EFFORTS.index(wanted) + 2] if level in levels]

    def distances(level: str) -> list[int]:
        return [abs(EFFORTS.index(level) - EFFORTS.index(other)) for other in (wanted, "high")]

    return min(known, key=distances, default=None)


def reasons(backend: Backend) -> bool:
    return backend.effort != EFFORT_OFF and bool(backend.effort or backend.efforts != [])


def effort_for(backend: Backend, wanted: str) -> str | None:
    """A configured effort is sent as written, and the request's only where its levels are known."""
    if not reasons(backend):
        return None
    return backend.effort or nearest_effort(wanted, backend.efforts or [])


def output_limit(request: Request, backend: Backend) -> int | None:
    """Where the limit would take room from the prompt, Claude Code's own is left to the server."""
    limit = request.get("max_tokens", int)
    is_configured = backend.upstream.max_tokens or (backend.catalog and backend.catalog.max_output)
    is_in_the_way = backend.dialect.limit_takes_window and (limit or 0) >= _CLIENTS_LIMIT
    is_left_out = not backend.dialect.takes_output_limit or (is_in_the_way and not is_configured)
    return None if is_left_out else limit


def output_schema(request: Request) -> dict[str, Any] | None:
    """The members that describe a `json_schema` format, if the request wants one."""
    schema = (view(_output_config(request).format, _Format) or _Format()).schema
    decoded = view(schema, dict[str, Any])
    if decoded is None:
        return None
    return {"name": "output", "schema": schema, "strict": _is_strict(decoded)}


def _is_strict(root: dict[str, Any]) -> bool:
    """OpenAI's strict mode takes only objects that are closed and require all they have."""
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
    user_id, user = user_of(request)
    if not user_id:
        return None
    session = user.session_id
    if session and len(key := f"shunt-{session}") <= _MAX_CACHE_KEY:
        return key
    return f"shunt-{short_hash(session or user_id, 16)}"
