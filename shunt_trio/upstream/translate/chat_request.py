"""A Messages request as a Chat Completions request, which most local servers take too.

Results must directly follow the message that made the calls. So neighbouring assistant messages
become one, and whatever else is said before the next of them waits until the results are out.
"""

from typing import Any

from msgspec import Raw

from shunt_trio.upstream.translate import options
from shunt_trio.upstream.translate.answer import Answer
from shunt_trio.upstream.translate.chat_stream import ChatTranslator
from shunt_trio.upstream.translate.content import (
    OMITTED,
    Document,
    Image,
    Part,
    arguments,
    has_text,
    joined,
    part_of,
    texts_in,
)
from shunt_trio.upstream.translate.names import CallIds
from shunt_trio.upstream.translate.options import Flavor, Recipient, flavor_of, present, thinks
from shunt_trio.upstream.translate.signature import Signature
from shunt_trio.upstream.translate.tools import Tool, Toolbox
from shunt_trio.upstream.translate.translator import Translation
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.rawjson import encode_large, raw
from shunt_trio.wire.request import Request


def to_chat(request: Request, recipient: Recipient) -> Translation:
    toolbox, ids = Toolbox(request), CallIds(recipient.upstream, max_length=40)
    body = encode_large(chat_request(request, recipient, toolbox, ids), request.size)
    translator = ChatTranslator(Answer(request, toolbox, ids, recipient.upstream))
    return Translation("/chat/completions", [], body, translator)


_ANSWER_IN_JSON = "Answer with one JSON object, and nothing else, that matches this JSON Schema:\n"


def chat_request(
    request: Request, recipient: Recipient, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    flavor = options.flavor_of(recipient)
    system = options.system_texts(request)
    response_format: dict[str, object] | None = None
    if output := options.output_schema(request):
        response_format = {"type": "json_schema", "json_schema": output}
        if flavor is Flavor.DEEPSEEK:
            response_format = {"type": "json_object"}
            system.append(raw(_ANSWER_IN_JSON + str(output["schema"], "utf-8")))
    messages = ChatHistory(request, recipient, toolbox, ids).messages()
    if system:
        messages.insert(0, {"role": "system", "content": joined(system)})
    return present(
        model=recipient.model,
        messages=messages,
        **_tools(toolbox),
        **_sampling(request, flavor),
        **_reasoning(request, recipient, flavor),
        response_format=response_format,
        service_tier=recipient.service_tier,
        stream=True,
        stream_options={"include_usage": True},
    )


def _tools(toolbox: Toolbox) -> dict[str, object]:
    offered = toolbox.offered(web_search=False)
    if not offered:
        return {}
    choice = toolbox.choice(offered)
    return {
        "tools": [{"type": "function", "function": toolbox.function(tool)} for tool in offered],
        "tool_choice": {"type": "function", "function": {"name": toolbox.names[choice.name]}}
        if isinstance(choice, Tool)
        else choice,
        "parallel_tool_calls": toolbox.parallel_calls,
    }


def _sampling(request: Request, flavor: Flavor) -> dict[str, object]:
    max_tokens = request.get("max_tokens", int)
    if flavor is Flavor.OPENAI:
        return {"max_completion_tokens": max_tokens, "prompt_cache_key": options.cache_key(request)}
    return {
        "max_tokens": max_tokens,
        "temperature": request.get("temperature", float),
        "top_p": request.get("top_p", float),
    }


def _reasoning(request: Request, recipient: Recipient, flavor: Flavor) -> dict[str, object]:
    fields: dict[str, object] = {}
    if flavor is Flavor.DEEPSEEK:
        fields["thinking"] = {"type": "enabled" if options.thinks(request) else "disabled"}
    effort = recipient.effort
    if not effort and flavor is not Flavor.GENERIC:
        effort = options.requested_effort(request, recipient)
    if not effort or effort == options.EFFORT_OFF:
        return fields
    if flavor is Flavor.OPENROUTER:
        return {**fields, "reasoning": {"effort": effort}}
    return {**fields, "reasoning_effort": effort}


_SEE_BELOW = raw("[the result is attached to the next user message]")


class ChatHistory:
    def __init__(
        self, request: Request, recipient: Recipient, toolbox: Toolbox, ids: CallIds
    ) -> None:
        flavor = flavor_of(recipient)
        self._request = request
        self._upstream = recipient.upstream
        self._toolbox = toolbox
        self._ids = ids
        self._system_role = "developer" if flavor is Flavor.OPENAI else "user"
        self._takes_files = flavor in (Flavor.OPENAI, Flavor.OPENROUTER)
        self._demands_reasoning = flavor is Flavor.DEEPSEEK and thinks(request)
        self._messages: list[dict[str, Any]] = []
        self._waiting: list[dict[str, Any]] = []

    def messages(self) -> list[dict[str, Any]]:
        turn: list[Block] = []
        for message in self._request.messages:
            if message.role == "assistant":
                turn += message.blocks
                continue
            if turn:
                self._assistant(turn)
                turn = []
            if message.role != "system":
                self._user(message.blocks)
            elif texts := texts_in(message.blocks):
                self._waiting.append({"role": self._system_role, "content": joined(texts)})
        self._assistant(turn)
        return self._messages

    def _assistant(self, blocks: list[Block]) -> None:
        if self._waiting:
            self._messages += self._waiting
            self._waiting = []
        texts, calls, thoughts = [], [], []
        for block in blocks:
            if block.type == "tool_use" and block.id is not None and block.name is not None:
                function = {"name": self._toolbox.names[block.name], "arguments": arguments(block)}
                calls.append({"id": self._ids[block.id], "type": "function", "function": function})
            elif block.type == "text" and has_text(block.text):
                texts.append(block.text)
            elif block.type in THINKING and (signature := Signature.of(block, self._upstream)):
                thoughts.append((block.thinking, signature))
        if not texts and not calls:
            return
        message: dict[str, Any] = {"role": "assistant", "content": joined(texts) if texts else None}
        if calls:
            message["tool_calls"] = calls
            if self._demands_reasoning:
                message["reasoning_content"] = ""
        if thoughts:
            message |= _earlier_reasoning(thoughts)
        self._messages.append(message)

    def _user(self, blocks: list[Block]) -> None:
        attached: list[Part] = []
        said: list[Part] = []
        for block in blocks:
            if block.type == "tool_result" and block.tool_use_id is not None:
                id = self._ids[block.tool_use_id]
                parts = self._toolbox.result(block)
                if len(parts) == 1 and isinstance(parts[0], Raw):
                    content = parts[0]
                else:
                    content, media = self._split(parts)
                    for medium in media:
                        attached += (raw(f"From tool call {id}:"), medium)
                self._messages.append({"role": "tool", "tool_call_id": id, "content": content})
            elif part := part_of(block):
                said.append(self._expressible(part))
        if attached or said:
            self._waiting.append({"role": "user", "content": _content(attached + said)})

    def _split(self, result: list[Part]) -> tuple[Raw, list[Part]]:
        """A tool message holds only text."""
        parts = [self._expressible(part) for part in result]
        texts = [part for part in parts if isinstance(part, Raw)]
        media: list[Part] = [part for part in parts if not isinstance(part, Raw)]
        return _SEE_BELOW if media and not texts else joined(texts), media

    def _expressible(self, part: Part) -> Part:
        if isinstance(part, Document) and not (part.filename and self._takes_files):
            return OMITTED["document"]
        return part


def _earlier_reasoning(thoughts: list[tuple[Raw, Signature]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    written = [(signature.field, text) for text, signature in thoughts if has_text(text)]
    if written and (field := written[0][0]):
        fields[field] = joined([text for _, text in written], b"")
    if details := [detail for _, signature in thoughts for detail in signature.details]:
        fields["reasoning_details"] = details
    return fields


def _content(parts: list[Part]) -> object:
    texts = [part for part in parts if isinstance(part, Raw)]
    return joined(texts) if len(texts) == len(parts) else [_part(part) for part in parts]


def _part(part: Part) -> dict[str, object]:
    if isinstance(part, Raw):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return {"type": "file", "file": {"file_data": part.url, "filename": part.filename}}
