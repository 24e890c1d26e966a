"""Reads a request of OpenAI's Chat Completions API, as opencode, aider and the SDKs send it."""

from msgspec import Raw, Struct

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
from shunt_trio.wire.rawjson import ABSENT
from shunt_trio.wire.response import ApiError


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Common, kw_only=True):
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    reasoning_effort: str | None = None
    response_format: Format | None = None
    stop: str | list[str] | None = None
    stream_options: _StreamOptions | None = None
    web_search_options: Raw = ABSENT
    n: int | None = None
    logprobs: bool | None = None
    audio: Raw = ABSENT
    functions: Raw = ABSENT


class _Called(Struct, gc=False):
    name: str
    arguments: str | None = None
    input: str = ""


class _Call(Struct, gc=False):
    id: str
    function: _Called | None = None
    custom: _Called | None = None


class _Message(Struct, gc=False):
    role: str
    content: Raw = ABSENT
    refusal: Raw = ABSENT
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Raw = ABSENT


def read_fields(fields: dict[str, Raw]) -> Asked:
    """Return what a Chat Completions request asks for. Raises `ApiError` for a malformed one."""
    body = decode_fields(fields, _Body)
    messages = decode(fields.get("messages", Raw(b"[]")), list[Raw], "messages")
    refuse_fields(
        "it gives one answer, as text and without probabilities",
        n=body.n not in (None, 1),
        logprobs=body.logprobs,
        audio=is_given(body.audio),
    )
    refuse_fields("use `tools` in its place", functions=is_given(body.functions))
    if not messages:
        raise ApiError(400, "messages: at least one message is required")
    return Asked(
        common=body,
        items=messages,
        tools=read_tools(fields.get("tools", ABSENT), search_options=body.web_search_options),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        effort=body.reasoning_effort,
        format=body.response_format,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        wants_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def read_steps(
    items: list[Raw], known: list[Step], client: Client, memory: AnswerMemory
) -> list[Step]:
    """Translate the last messages of a history. They begin the step after the `known` ones."""
    start = sum([step.count for step in known])
    messages = decode_each(items, _Message, "messages", start)
    next_results = _next_results(messages)
    builders = [StepBuilder(client, is_first=not known)]
    for offset, message in enumerate(messages):
        step = builders[-1]
        if message.role == "assistant" and (step.items or step.is_answer_over):
            # Some clients give each of an answer's parallel calls a message of its own.
            goes_on = not step.is_answer_over and step.awaits(next_results[offset])
            if not goes_on:
                step = StepBuilder(client, is_first=False)
                builders.append(step)
        step.items.append(items[offset])
        try:
            _add(step, message)
        except ApiError as error:
            raise ApiError(400, f"messages[{start + offset}]: {error.message}") from None
    steps: list[Step] = []
    memory.follow(known)
    for step in builders:
        step.answer = memory.restore(step.answer)
        steps.append(step.build(steps or known))
        memory.follow(steps[-1:])
    return steps


def _next_results(messages: list[_Message]) -> list[str]:
    """For each message, return the call id of the tool message that follows its answer."""
    ids: list[str] = []
    call_id = ""
    for message in reversed(messages):
        if message.role != "assistant":
            call_id = message.tool_call_id or ""
        ids.append(call_id)
    return ids[::-1]


def _add(step: StepBuilder, message: _Message) -> None:
    """Add one Chat Completions message to `step`, according to its role."""
    if message.role == "tool":
        step.add_result(message.tool_call_id or "", message.content)
    elif message.role == "assistant":
        if is_given(message.function_call):
            raise ApiError(400, "`function_call` cannot be used with this model: use `tool_calls`")
        step.add_answer(message.content if is_given(message.content) else message.refusal)
        for call in message.tool_calls or ():
            called = call.function or call.custom
            if called is None:
                raise ApiError(400, "a tool call needs a `function`")
            input = call_input(called.arguments or "") if call.function else {"input": called.input}
            step.add_call(call.id, name_for_model(called.name), input)
    elif message.role == "user":
        step.add_user(message.content)
    elif message.role in ("system", "developer"):
        step.add_instructions(message.content)
    else:
        raise unsupported("a message with the role", message.role)
