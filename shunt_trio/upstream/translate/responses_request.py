"""A Messages request as a Responses request. Its input items keep the order of the blocks."""

from typing import Any

from msgspec import Raw

from shunt_trio.upstream.translate import options
from shunt_trio.upstream.translate.answer import Answer
from shunt_trio.upstream.translate.content import Image, Part, arguments, has_text, joined, part_of
from shunt_trio.upstream.translate.names import CallIds
from shunt_trio.upstream.translate.options import Flavor, Recipient, flavor_of, present
from shunt_trio.upstream.translate.responses_stream import ResponsesTranslator
from shunt_trio.upstream.translate.signature import Signature
from shunt_trio.upstream.translate.tools import Tool, Toolbox
from shunt_trio.upstream.translate.translator import Translation
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.rawjson import encode_large
from shunt_trio.wire.request import Request

_BETA = (b"openai-beta", b"responses=experimental")


def to_responses(request: Request, recipient: Recipient) -> Translation:
    toolbox, ids = Toolbox(request), CallIds(recipient.upstream, max_length=64)
    body = encode_large(responses_request(request, recipient, toolbox, ids), request.size)
    translator = ResponsesTranslator(
        Answer(request, toolbox, ids, recipient.upstream), output_limit(request)
    )
    headers = [] if flavor_of(recipient) is Flavor.XAI else [_BETA]
    return Translation("/responses", headers, body, translator)


_MIN_OUTPUT_TOKENS = 16
_EFFORT_BY_ENDING = {
    "xhigh": "xhigh",
    "high": "high",
    "medium": "medium",
    "low": "low",
    "spark": "low",
}


def responses_request(
    request: Request, recipient: Recipient, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    xai = options.flavor_of(recipient) is Flavor.XAI
    reasons = recipient.effort != options.EFFORT_OFF
    system = options.system_texts(request)
    output = options.output_schema(request)
    text = present(
        format=output and {"type": "json_schema", **output},
        verbosity="medium" if reasons and not xai else None,
    )
    return present(
        model=recipient.model,
        instructions=joined(system) if system else None,
        input=input_items(request, recipient.upstream, toolbox, ids),
        **_tools(toolbox, web_search=not xai),
        max_output_tokens=output_limit(request),
        reasoning=_reasoning(request, recipient, xai=xai) if reasons else None,
        include=["reasoning.encrypted_content"] if reasons and options.thinks(request) else None,
        text=text or None,
        prompt_cache_key=options.cache_key(request),
        service_tier=None if xai else recipient.service_tier,
        store=False,
        stream=True,
    )


def output_limit(request: Request) -> int | None:
    max_tokens = request.get("max_tokens", int)
    return None if max_tokens is None else max(max_tokens, _MIN_OUTPUT_TOKENS)


def _reasoning(request: Request, recipient: Recipient, *, xai: bool) -> dict[str, str] | None:
    effort = recipient.effort or options.requested_effort(request, recipient)
    if xai:
        return {"effort": effort} if effort else None
    if not effort and options.thinking_type(request) == "enabled":
        effort = "high"
    ending = recipient.model.rpartition("-")[2]
    return {"effort": effort or _EFFORT_BY_ENDING.get(ending, "medium"), "summary": "auto"}


def _tools(toolbox: Toolbox, *, web_search: bool) -> dict[str, object]:
    offered = toolbox.offered(web_search=web_search)
    if not offered:
        return {}
    return {
        "tools": [
            _web_search(tool)
            if tool.is_web_search
            else {"type": "function", **toolbox.function(tool), "strict": False}
            for tool in offered
        ],
        "tool_choice": _choice(toolbox, offered),
        "parallel_tool_calls": toolbox.parallel_calls,
    }


def _choice(toolbox: Toolbox, offered: list[Tool]) -> object:
    choice = toolbox.choice(offered)
    if isinstance(choice, str):
        return choice
    if choice.is_web_search:
        only = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
        return only if len(offered) > 1 else "required"
    return {"type": "function", "name": toolbox.names[choice.name]}


def _web_search(tool: Tool) -> dict[str, object]:
    filters = present(
        allowed_domains=tool.allowed_domains or None, blocked_domains=tool.blocked_domains or None
    )
    return present(
        type="web_search",
        external_web_access=False,
        search_content_types=["text", "image"],
        filters=filters or None,
    )


_Item = dict[str, Any]


def input_items(request: Request, upstream: str, toolbox: Toolbox, ids: CallIds) -> list[_Item]:
    items: list[_Item] = []
    for message in request.messages:
        if message.role == "assistant":
            _add_output(items, message.blocks, upstream, toolbox, ids)
        else:
            _drop_dangling_reasoning(items)
            role = "developer" if message.role == "system" else "user"
            _add_input(items, message.blocks, role, toolbox, ids)
    _drop_dangling_reasoning(items)
    return items


def _drop_dangling_reasoning(items: list[_Item]) -> None:
    """The API refuses reasoning without the item that it led to."""
    while items and items[-1]["type"] == "reasoning":
        items.pop()


def _add_output(
    items: list[_Item], blocks: list[Block], upstream: str, toolbox: Toolbox, ids: CallIds
) -> None:
    for block in blocks:
        if block.type == "tool_use" and block.id is not None and block.name is not None:
            items.append(
                {
                    "type": "function_call",
                    "call_id": ids[block.id],
                    "name": toolbox.names[block.name],
                    "arguments": arguments(block),
                }
            )
        elif block.type == "text" and has_text(block.text):
            # A string, because the form with `output_text` parts is typed to need an item id.
            items.append({"type": "message", "role": "assistant", "content": block.text})
        elif block.type in THINKING and (state := Signature.of(block, upstream)) and state.enc:
            summary = {"type": "summary_text", "text": block.thinking}
            items.append(
                {
                    "type": "reasoning",
                    "id": state.id,
                    "encrypted_content": state.enc,
                    "summary": [summary] if has_text(block.thinking) else [],
                }
            )


def _add_input(
    items: list[_Item], blocks: list[Block], role: str, toolbox: Toolbox, ids: CallIds
) -> None:
    run: list[_Item] = []
    for block in blocks:
        if block.type == "tool_result" and block.tool_use_id is not None:
            id, output = ids[block.tool_use_id], _output(toolbox.result(block))
            items.append({"type": "function_call_output", "call_id": id, "output": output})
            run = []
        elif part := part_of(block):
            if not run:
                items.append({"type": "message", "role": role, "content": run})
            run.append(_part(part))


def _output(parts: list[Part]) -> object:
    if len(parts) == 1 and isinstance(parts[0], Raw):
        return parts[0]
    texts = [part for part in parts if isinstance(part, Raw)]
    return joined(texts) if len(texts) == len(parts) else [_part(part) for part in parts]


def _part(part: Part) -> _Item:
    if isinstance(part, Raw):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.filename:
        return {"type": "input_file", "file_data": part.url, "filename": part.filename}
    return {"type": "input_file", "file_url": part.url}
