"""Reads a request of OpenAI's Responses API, as Codex CLI and OpenAI's SDKs send it."""

import re

from msgspec import Raw, Struct

from shunt_trio.inbound.carried import carried_in
from shunt_trio.inbound.openai.content import (
    decode,
    decode_each,
    decode_fields,
    is_given,
    unsupported,
)
from shunt_trio.inbound.openai.history import Step, StepBuilder, call_input
from shunt_trio.inbound.openai.options import Asked, Common, Format, TokenLimit, refuse_fields
from shunt_trio.inbound.openai.reasoning import AnswerMemory
from shunt_trio.inbound.openai.tools import name_for_model, read_tools
from shunt_trio.wire.clients import Client
from shunt_trio.wire.rawjson import ABSENT, is_string, raw
from shunt_trio.wire.response import ApiError

# The id of an item that the gateway wrote ends with its place in its answer.
_own_item = re.compile(r"[a-z]+_shunt[0-9a-f]{24}_(\d+)").fullmatch

_RESULTS = ("function_call_output", "custom_tool_call_output")
_FROM_THE_MODEL = ("reasoning", "function_call", "custom_tool_call", "web_search_call")


class _Reasoning(Struct):
    effort: str | None = None


class _Text(Struct):
    format: Format | None = None


class _Body(Common, kw_only=True):
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    previous_response_id: str | None = None
    conversation: Raw = ABSENT
    prompt: Raw = ABSENT
    background: bool | None = None


class _Item(Struct, gc=False):
    type: str = "message"
    id: str | None = None
    role: str = ""
    content: Raw = ABSENT
    # Calls and their results.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: Raw = ABSENT
    # Reasoning and searches.
    encrypted_content: str | None = None
    action: Raw = ABSENT


def read_fields(fields: dict[str, Raw]) -> Asked:
    """Return what a Responses request asks for. Raises `ApiError` for a malformed one."""
    body = decode_fields(fields, _Body)
    refuse_fields(
        "the gateway stores nothing, so send the whole history as `input`",
        previous_response_id=body.previous_response_id,
        conversation=is_given(body.conversation),
        prompt=is_given(body.prompt),
        background=body.background,
    )
    history = fields.get("input", Raw(b"[]"))
    if is_string(history):
        history = raw([{"role": "user", "content": history}])
    items = decode(history, list[Raw], "input")
    if not items and not body.instructions:
        raise ApiError(400, "input: at least one item is required")
    return Asked(
        common=body,
        items=items,
        tools=read_tools(fields.get("tools", ABSENT)),
        max_tokens=body.max_output_tokens,
        effort=body.reasoning.effort if body.reasoning else None,
        format=body.text.format if body.text else None,
        instructions=raw(body.instructions) if body.instructions else ABSENT,
        wants_reasoning=body.reasoning is not None,
    )


def read_steps(
    items: list[Raw], known: list[Step], client: Client, memory: AnswerMemory
) -> list[Step]:
    """Translate the last items of a history. They begin the step after the `known` ones."""
    start = sum([step.count for step in known])
    steps: list[Step] = []
    step = StepBuilder(client, is_first=not known)
    for offset, item in enumerate(decode_each(items, _Item, "input", start)):
        own_id = item.id and _own_item(item.id)
        is_from_model = item.type in _FROM_THE_MODEL or item.role == "assistant"
        # After a stream was cut, one answer follows another with nothing between them.
        opens_answer = own_id and own_id[1] == "0" and step.items
        if is_from_model and (step.is_answer_over or opens_answer):
            steps.append(step.build(steps or known))
            step = StepBuilder(client, is_first=False)
        step.items.append(items[offset])
        try:
            _add(step, item, is_own=bool(own_id))
        except ApiError as error:
            raise ApiError(400, f"input[{start + offset}]: {error.message}") from None
    return [*steps, step.build(steps or known)]


def _add(step: StepBuilder, item: _Item, *, is_own: bool) -> None:
    """Add one Responses item to `step`. `is_own` says that the gateway wrote the item."""
    if item.type in _RESULTS:
        step.add_result(item.call_id or "", item.output)
    elif item.type in ("function_call", "custom_tool_call"):
        if not item.name or item.call_id is None:
            raise ApiError(400, "a call needs a `name` and a `call_id`")
        is_function = item.type == "function_call"
        input = call_input(item.arguments) if is_function else {"input": item.input}
        step.add_call(item.call_id, name_for_model(item.name, item.namespace), input)
    elif item.type == "reasoning":
        step.answer += carried_in(item.encrypted_content or "")
    elif item.type == "web_search_call":
        if not is_own:  # one of ours is only for show, and a reasoning item carries the search
            action = str(item.action, "utf-8", "replace")
            step.answer.append({"type": "text", "text": f"[called web_search with {action}]"})
    elif item.type != "message":
        raise unsupported("an item of the type", item.type)
    elif item.role == "assistant":
        step.add_answer(item.content)
    elif item.role == "user":
        step.add_user(item.content)
    elif item.role in ("system", "developer"):
        step.add_instructions(item.content)
    else:
        raise unsupported("a message with the role", item.role)
