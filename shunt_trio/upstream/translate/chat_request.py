"""Translates a Messages request into a Chat Completions request.

In Chat Completions, tool results must directly follow the message that made the calls. So
neighbouring assistant messages are merged, and anything else that the user says is placed after the
results. Many chat templates want the roles to alternate, so neighbouring user messages are merged
too.
"""

from typing import Any

from msgspec import Raw

from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.translate import options
from shunt_trio.upstream.translate.answer import AnswerBuilder
from shunt_trio.upstream.translate.chat_stream import ChatTranslator
from shunt_trio.upstream.translate.content import Image, Part, arguments, has_text, joined
from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.upstream.translate.names import CallIds
from shunt_trio.upstream.translate.options import present, thinks
from shunt_trio.upstream.translate.signature import Signature
from shunt_trio.upstream.translate.think_tags import TAGS
from shunt_trio.upstream.translate.tools import Tool, Toolbox
from shunt_trio.upstream.translate.translator import Translation
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.needs import media_in
from shunt_trio.wire.rawjson import encode_large, raw
from shunt_trio.wire.request import Request


def to_chat(request: Request, backend: Backend) -> Translation:
    """Return the Chat Completions request for `backend`, and a way to translate its answer."""
    toolbox, ids = Toolbox(request, backend), CallIds(backend)
    body = encode_large(chat_request(request, backend, toolbox, ids), request.size)
    estimate = estimate_tokens(request, toolbox.tools)

    # The estimate is far too rough for images, and may be three times too high for odd text.
    is_checked = backend.dialect.cuts_prompts and not media_in(request.messages)
    least_prompt = estimate // 3 if is_checked else 0

    def translator() -> ChatTranslator:
        answer = AnswerBuilder(request, toolbox, ids, backend.owner, estimate)
        return ChatTranslator(answer, least_prompt)

    return Translation("/chat/completions", [], body, translator)


_ANSWER_IN_JSON = "Answer with one JSON object, and nothing else, that matches this JSON Schema:\n"


def chat_request(
    request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    """Return the members of the Chat Completions request's body."""
    dialect, system = backend.dialect, options.system_texts(request)
    response_format: dict[str, object] | None = None
    output = options.output_schema(request)
    if output:
        response_format = {"type": "json_schema", "json_schema": output}
        if not dialect.json_schema:
            response_format = {"type": "json_object"}
            system.append(raw(_ANSWER_IN_JSON + str(output["schema"], "utf-8")))
    messages = ChatHistory(request, backend, toolbox, ids).messages()
    if system:
        messages.insert(0, {"role": "system", "content": joined(system)})
    tools = _tools(toolbox)
    sampling = ("temperature", "top_p") if backend.takes_sampling else ()
    return present(
        model=backend.model,
        messages=messages,
        **tools,
        **{dialect.limit_field: options.output_limit(request, backend)},
        **{name: request.get(name, float) for name in sampling},
        **_reasoning(request, backend, has_tools=bool(tools)),
        prompt_cache_key=options.cache_key(request) if dialect.cache_key else None,
        response_format=response_format,
        service_tier=backend.service_tier,
        stream=True,
        stream_options={"include_usage": True} if dialect.stream_options else None,
    )


def _tools(toolbox: Toolbox) -> dict[str, object]:
    """Return the request members that offer tools and say how the model must choose."""
    offered = toolbox.offered()
    if not offered:
        return {}
    choice: object = toolbox.choice(offered)
    if isinstance(choice, Tool):
        choice = {"type": "function", "function": {"name": toolbox.names[choice.name]}}
    return {
        "tools": [{"type": "function", "function": toolbox.function(tool)} for tool in offered],
        "tool_choice": choice,
        "parallel_tool_calls": toolbox.parallel_calls,
    }


def _reasoning(request: Request, backend: Backend, *, has_tools: bool) -> dict[str, object]:
    """Return the request members that switch reasoning on or off and set its effort."""
    dialect, effort = backend.dialect, options.effort_for(backend, request.effort)
    fields: dict[str, object] = {}
    if dialect.thinking_switch:
        fields["thinking"] = {"type": "enabled" if thinks(request) else "disabled"}
    if backend.loses_reasoning and has_tools:
        effort = "none"
    elif backend.loses_reasoning and effort == "max":
        effort = "xhigh"  # These models offer `max` only over Responses.
    if effort:
        is_nested = dialect.effort_field == "reasoning"
        fields[dialect.effort_field] = {"effort": effort} if is_nested else effort
    return fields


_SEE_BELOW = raw("[the result is attached to the next user message]")
_BRIDGE = {"role": "assistant", "content": "I will look at what is attached."}
_NO_THOUGHT = " "  # an empty one counts as missing

_Message = dict[str, Any]


class ChatHistory:
    """Translates a request's conversation into Chat Completions messages."""

    def __init__(self, request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds) -> None:
        self._request = request
        self._dialect = dialect = backend.dialect
        self._owner = backend.owner
        self._toolbox = toolbox
        self._ids = ids
        is_thinking = thinks(request) or not dialect.thinking_switch
        self._needs_reasoning = dialect.needs_reasoning and is_thinking
        self._messages: list[_Message] = []
        self._waiting: list[tuple[str, list[Part]]] = []  # by role

    def messages(self) -> list[_Message]:
        """Return the translated messages, without the system prompt. Call this only once."""
        turn: list[Block] = []
        has_turn = False
        for message in self._request.messages:
            if message.role == "assistant":
                turn += message.blocks
                has_turn = True
                continue
            if has_turn:
                self._add_assistant(turn)
                turn, has_turn = [], False
            role = self._dialect.system_role if message.role == "system" else "user"
            self._add_user_or_system(role, message.blocks)
        self._add_assistant(turn)
        return self._messages

    def _add_assistant(self, blocks: list[Block]) -> None:
        """Add the waiting user content, and then one assistant message made of `blocks`."""
        if self._waiting:
            self._add_waiting()
        texts, calls, thoughts = [], {}, []
        for block in blocks:
            if block.type == "tool_use" and block.id is not None and block.name is not None:
                function = {"name": self._toolbox.names[block.name], "arguments": arguments(block)}
                calls[block.id] = {
                    "id": self._ids[block.id],
                    "type": "function",
                    "function": function,
                }
            elif block.type == "text":
                if has_text(block.text):
                    texts.append(block.text)
            elif block.type in THINKING:
                signature = Signature.of(block, self._owner)
                if signature:
                    thoughts.append((block.thinking, signature))
            else:
                part = self._toolbox.part(block)
                if isinstance(part, Raw):
                    texts.append(part)
        if not texts and not calls:
            return
        message: _Message = {"role": "assistant", "content": joined(texts) if texts else None}
        if calls:
            message["tool_calls"] = list(calls.values())
        if self._needs_reasoning:
            message["reasoning_content"] = _NO_THOUGHT
        if thoughts:
            _add_reasoning(message, calls, thoughts)
        if calls and self._dialect.unsigned_call:  # of parallel calls, the first has the signature
            message["tool_calls"][0].setdefault("extra_content", self._dialect.unsigned_call)
        self._messages.append(message)

    def _add_user_or_system(self, role: str, blocks: list[Block]) -> None:
        """Add the tool results of a user or system message, and queue the rest of its content."""
        attached: list[Part] = []
        said: list[Part] = []
        for block in blocks:
            if block.type == "tool_result" and block.tool_use_id is not None:
                id = self._ids[block.tool_use_id]
                content = block.content
                if not has_text(content):  # a tool message holds only text
                    parts = self._toolbox.result(block)
                    texts = [part for part in parts if isinstance(part, Raw)]
                    content = _SEE_BELOW if parts and not texts else joined(texts)
                    for medium in (part for part in parts if not isinstance(part, Raw)):
                        attached += (raw(f"From tool call {id}:"), medium)
                self._messages.append({"role": "tool", "tool_call_id": id, "content": content})
            else:
                part = self._toolbox.part(block)
                if part:
                    said.append(part)
        if not attached and not said:
            return
        if not self._waiting or self._waiting[-1][0] != role:
            self._waiting.append((role, []))
        self._waiting[-1][1].extend(attached + said)

    def _add_waiting(self) -> None:
        """Add the queued content as messages, now that all tool results are in place.

        A strict server refuses a user message after a tool message. For such a server, text joins
        the last result, and media follow a short assistant message.
        """
        messages = self._messages
        for role, parts in self._waiting:
            texts = [part for part in parts if isinstance(part, Raw)]
            is_text = len(texts) == len(parts)
            if self._dialect.is_strict and messages and messages[-1]["role"] == "tool":
                if is_text:
                    messages[-1]["content"] = joined([messages[-1]["content"], *texts], rb"\n\n")
                    continue
                messages.append(_BRIDGE)
            content = joined(texts) if is_text else [self._part(part) for part in parts]
            messages.append({"role": role, "content": content})
        self._waiting = []

    def _part(self, part: Part) -> dict[str, object]:
        """Return a text, image or document as a Chat Completions content part."""
        if isinstance(part, Raw):
            return {"type": "text", "text": part}
        if isinstance(part, Image):
            return {"type": "image_url", "image_url": {"url": part.url}}
        if self._dialect.document_part == "document_url":
            return {"type": "document_url", "document_url": part.url}
        return {"type": "file", "file": {"file_data": part.url, "filename": part.filename}}


def _add_reasoning(
    message: _Message, calls: dict[str, _Message], thoughts: list[tuple[Raw, Signature]]
) -> None:
    """Put earlier reasoning back into `message`, in the fields in which the upstream sent it."""
    written = [(text, state) for text, state in thoughts if state.field and has_text(text)]
    if written:
        thought = joined([text for text, _ in written], b"")
        _, state = written[0]
        said = [message["content"]] if message["content"] else []
        if state.tag in TAGS:
            tagged = [raw(state.tag), thought, raw(TAGS[state.tag] + "\n\n")]
            message["content"] = joined(tagged + said, b"")
        elif state.field == "content":
            part = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            message["content"] = [part, *({"type": "text", "text": text} for text in said)]
        else:
            message[str(state.field)] = thought
    for _, state in thoughts:
        message |= state.members
        if state.details:
            message.setdefault("reasoning_details", []).extend(state.details)
        for id in state.calls.keys() & calls.keys():
            calls[id]["extra_content"] = state.calls[id]
