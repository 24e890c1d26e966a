"""What a client asks for beside its history and tools, as the fields of a Messages request."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from shunt_trio.inbound.openai.content import Object, decode, unsupported
from shunt_trio.inbound.openai.tools import Tools, tool_choice
from shunt_trio.upstream.translate.options import EFFORTS, present
from shunt_trio.upstream.translate.schemas import LISTS, MAPS
from shunt_trio.wire.rawjson import ABSENT, TOO_DEEP, encode, raw
from shunt_trio.wire.response import ApiError

TokenLimit = Annotated[int, Meta(ge=1, le=1 << 30)] | None

# Messages needs a limit, and most of these clients state none. This is what Claude Code asks of a
# model that it does not know, so the dialects already cope with it.
DEFAULT_MAX_TOKENS = 32_000
MAX_TOKENS_AT_HIGH_EFFORT = 64_000

_EFFORT_ALIASES = {"none": "low", "minimal": "low"}
_ANSWER_IN_JSON = raw("Answer with one JSON object, and nothing else.")
# Claude refuses these keywords in the schema of an answer.
_BOUNDS = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength"
    " minItems maxItems uniqueItems minProperties maxProperties"
).split()


class Format(Struct):
    """The form that the answer must have. Chat Completions nests the schema one level deeper."""

    type: str = "text"
    description: str | None = None
    schema: Raw = ABSENT
    json_schema: "Format | None" = None


class Common(Struct, kw_only=True):
    """The fields that both protocols spell alike."""

    model: str
    stream: bool | None = None
    tool_choice: Raw = ABSENT
    parallel_tool_calls: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None


class Asked(Struct, kw_only=True):
    """A request of either protocol, with its history still untranslated."""

    common: Common
    items: list[Raw]  # those that are not known from an earlier turn
    tools: Tools
    max_tokens: int | None
    effort: str | None
    format: Format | None
    instructions: Raw = ABSENT
    wants_reasoning: bool = False
    stop: list[str] = []
    wants_usage: bool = False  # in a last chunk of a Chat Completions stream
    goes_on_after_pause: bool = False  # The client asks again if an answer says that it has paused.

    def format_instructions(self) -> Raw:
        """Return the text that asks for JSON without a schema, which Messages has no field for."""
        return _ANSWER_IN_JSON if self.format and self.format.type == "json_object" else ABSENT


def refuse_fields(why: str, **fields: object) -> None:
    """Raise a 400 that names the first of `fields` that is set."""
    for name, value in fields.items():
        if value:
            raise ApiError(400, f"`{name}` cannot be used with this model: {why}")


def options_of(asked: Asked) -> Object:
    """Return every field of the Messages request but `messages`, `system` and `metadata`."""
    common = asked.common
    refuse_fields("Messages gives no probabilities", top_logprobs=common.top_logprobs)
    effort = _EFFORT_ALIASES.get(asked.effort or "", asked.effort)
    if effort and effort not in EFFORTS:
        raise unsupported("the reasoning effort", effort)
    choice = tool_choice(common.tool_choice, asked.tools, is_parallel=common.parallel_tool_calls)
    thinking = _thinking(asked, is_forced=bool(choice and choice["type"] in ("any", "tool")))
    is_thinking = bool(thinking and thinking["type"] == "adaptive")
    usual_limit = MAX_TOKENS_AT_HIGH_EFFORT if effort in ("xhigh", "max") else DEFAULT_MAX_TOKENS
    return present(
        model=common.model,
        tools=asked.tools.definitions,
        tool_choice=choice,
        max_tokens=asked.max_tokens or usual_limit,
        thinking=thinking,
        output_config=present(effort=effort or None, format=_format(asked.format)) or None,
        stop_sequences=[text for text in asked.stop if text] or None,
        **({} if is_thinking else _sampling(common)),
        stream=common.stream or None,
    )


def _thinking(asked: Asked, *, is_forced: bool) -> Object | None:
    """Return the `thinking` field, or None to leave it to the model.

    Thinking is on for a client that asks for reasoning, and for an agent with tools. But Claude
    does not think beside a forced tool or a temperature.
    """
    if asked.effort == "none":
        return {"type": "disabled"}
    is_agent = asked.tools.definitions and not _sampling(asked.common)
    if is_forced or not (asked.effort or asked.wants_reasoning or is_agent):
        return None
    return {"type": "adaptive", "display": "summarized"}


def _sampling(common: Common) -> Object:
    """Return the sampling fields. Claude takes a temperature up to 1, and no `top_p` beside it."""
    if common.temperature is not None:
        return {"temperature": min(common.temperature, 1)}
    return present(top_p=common.top_p)


def _format(format: Format | None) -> Object | None:
    """Return the Messages `format` for an answer that must follow a schema, or else None."""
    if format is None or format.type in ("text", "json_object"):
        return None
    if format.type != "json_schema":
        raise unsupported("an output format of the type", format.type)
    details = format.json_schema or format
    schema = decode(details.schema, dict[str, Any], "the output's schema")
    if details.description:  # Messages has no place for this but the schema itself.
        schema["description"] = f"{details.description} {schema.get('description', '')}".strip()
    try:
        return {"type": "json_schema", "schema": _for_an_answer(schema)}
    except RecursionError:
        raise ApiError(400, TOO_DEEP) from None


def _for_an_answer(given: Any) -> Any:
    """Return a schema with its objects closed, and its bounds moved into its descriptions."""
    if not isinstance(given, dict):
        return given
    schema = {key: value for key, value in given.items() if key not in _BOUNDS}
    bounds = {key: value for key, value in given.items() if key in _BOUNDS}
    if bounds:
        said = schema.get("description", "")
        schema["description"] = f"{said} Keep to {encode(bounds).decode()}.".strip()
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for key, value in schema.items():
        if key in MAPS and isinstance(value, dict):
            schema[key] = {name: _for_an_answer(inner) for name, inner in value.items()}
        elif key in LISTS and isinstance(value, list):
            schema[key] = [_for_an_answer(inner) for inner in value]
        elif key == "items":
            schema[key] = _for_an_answer(value)
    return schema
