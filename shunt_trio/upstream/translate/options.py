"""What a request asks for besides its conversation, in terms that both OpenAI protocols share."""

from enum import Enum, auto
from typing import Any

from msgspec import Raw, Struct

from shunt_trio.upstream.translate.content import texts_in
from shunt_trio.upstream.translate.names import fingerprint
from shunt_trio.wire.message import string
from shunt_trio.wire.rawjson import ABSENT, raw, view
from shunt_trio.wire.request import Request

EFFORT_OFF = "off"

_ATTRIBUTION = b'"x-anthropic-billing-header:'
_MAX_CACHE_KEY = 64

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "if", "then", "else")


class Recipient(Struct, frozen=True):
    """All that translating may know of the backend that a request goes to."""

    upstream: str  # its name in the config
    host: str
    model: str
    effort: str | None = None
    service_tier: str | None = None


class Flavor(Enum):
    OPENAI = auto()
    XAI = auto()
    OPENROUTER = auto()
    DEEPSEEK = auto()
    GENERIC = auto()


_HOSTS = {
    "api.openai.com": Flavor.OPENAI,
    "x.ai": Flavor.XAI,
    "openrouter.ai": Flavor.OPENROUTER,
    "api.deepseek.com": Flavor.DEEPSEEK,
}


class _Thinking(Struct):
    type: str = "disabled"


class _Format(Struct):
    schema: Raw = ABSENT


class _OutputConfig(Struct):
    format: Raw = ABSENT


class _Metadata(Struct):
    user_id: str = ""


class _User(Struct):
    session_id: str = ""


def flavor_of(recipient: Recipient) -> Flavor:
    host = recipient.host.lower()
    return Flavor.XAI if host.endswith(".x.ai") else _HOSTS.get(host, Flavor.GENERIC)


def present(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def thinking_type(request: Request) -> str:
    return (request.get("thinking", _Thinking) or _Thinking()).type


def thinks(request: Request) -> bool:
    return thinking_type(request) != "disabled"


def system_texts(request: Request) -> list[Raw]:
    """Less the attribution line, which varies and would spoil the upstream's prompt cache."""
    texts = texts_in(request.system)
    if texts and memoryview(texts[0])[: len(_ATTRIBUTION)] == _ATTRIBUTION:
        rest = string(texts[0]).partition("\n")[2]
        texts[:1] = [raw(rest)] if rest else []
    return texts


def _output_config(request: Request) -> _OutputConfig:
    return request.get("output_config", _OutputConfig) or _OutputConfig()


def requested_effort(request: Request, recipient: Recipient) -> str | None:
    effort = request.effort
    has_max = "gpt-5.6" in recipient.model or flavor_of(recipient) is Flavor.DEEPSEEK
    return "xhigh" if effort == "max" and not has_max else effort or None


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
            schemas += [schema.get(key) for key in _SCHEMA_HOLDERS]
            schemas += [[*schema[k].values()] for k in _SCHEMA_MAPS if type(schema.get(k)) is dict]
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
    user_id = (request.get("metadata", _Metadata) or _Metadata()).user_id
    if not user_id:
        return None
    session = (view(user_id.encode(), _User) or _User()).session_id
    if session and len(key := f"shunt-{session}") <= _MAX_CACHE_KEY:
        return key
    return f"shunt-{fingerprint(session or user_id, 16)}"
