"""Translates a Messages request into a Responses request, keeping the order of the blocks."""

from typing import Any

from msgspec import Raw

from shunt_trio.config.dialects import Dialect
from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.translate import options
from shunt_trio.upstream.translate.answer import AnswerBuilder
from shunt_trio.upstream.translate.content import Image, Part, arguments, has_text, joined
from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.upstream.translate.names import CallIds
from shunt_trio.upstream.translate.options import present
from shunt_trio.upstream.translate.responses_stream import ResponsesTranslator
from shunt_trio.upstream.translate.signature import Signature
from shunt_trio.upstream.translate.tools import Tool, Toolbox
from shunt_trio.upstream.translate.translator import Translation
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.rawjson import encode_large
from shunt_trio.wire.request import Request

_BETA = (b"openai-beta", b"responses=experimental")
_NAMESPACE = {"type": "namespace", "name": "agent", "description": "The tools that you can use."}


def to_responses(request: Request, backend: Backend) -> Translation:
    """Return the Responses request for `backend`, and a way to translate its answer."""
    toolbox, ids = Toolbox(request, backend), CallIds(backend)
    body = encode_large(responses_request(request, backend, toolbox, ids), request.size)
    estimate = estimate_tokens(request, toolbox.tools)

    def translator() -> ResponsesTranslator:
        answer = AnswerBuilder(request, toolbox, ids, backend.owner, estimate)
        return ResponsesTranslator(answer, _output_limit(request, backend))

    headers = [_BETA] if backend.dialect.openai_extras else []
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
    request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds
) -> dict[str, object]:
    """Return the members of the Responses request's body."""
    extras = backend.dialect.openai_extras
    reasons = options.can_reason(backend)
    system = options.system_texts(request)
    output = options.output_schema(request)
    text = present(
        format=output and {"type": "json_schema", **output},
        verbosity="medium" if reasons and extras else None,
    )
    items = input_items(request, backend, toolbox, ids)
    offered = toolbox.offered()
    include = []
    if reasons and options.thinks(request):
        include.append("reasoning.encrypted_content")
    if any(tool.is_web_search for tool in offered):
        include.append("web_search_call.action.sources")
    return present(
        model=backend.model,
        instructions=joined(system) if system else None,
        input=items,
        **_tools(toolbox, offered, backend.dialect),
        max_output_tokens=_output_limit(request, backend),
        reasoning=_reasoning(request, backend) if reasons else None,
        include=include or None,
        text=text or None,
        prompt_cache_key=options.cache_key(request),
        service_tier=backend.service_tier if extras else None,
        store=False,
        stream=True,
    )


def _output_limit(request: Request, backend: Backend) -> int | None:
    """Return the `max_output_tokens` to send, raised to the API's minimum, or None to send none."""
    limit = options.output_limit(request, backend)
    return None if limit is None else max(limit, _MIN_OUTPUT_TOKENS)


def _reasoning(request: Request, backend: Backend) -> dict[str, object] | None:
    """Return the request's `reasoning` field, which sets the effort, or None to leave it out.

    A dialect with OpenAI's extras is also asked for summaries, and has a default effort.
    """
    if not backend.dialect.openai_extras:
        return present(effort=options.effort_for(backend, request.effort)) or None
    usual = _EFFORT_BY_ENDING.get(backend.model.rpartition("-")[2], "medium")
    wanted = request.effort or ("high" if options.thinking_type(request) == "enabled" else usual)
    return present(effort=options.effort_for(backend, wanted), summary="auto")


def _tools(toolbox: Toolbox, offered: list[Tool], dialect: Dialect) -> dict[str, object]:
    """Return the request members that offer tools and say how the model must choose."""
    if not offered:
        return {}
    choice = _choice(toolbox, offered)
    forced = toolbox.choice(offered)
    if dialect.tools_in_namespace and isinstance(forced, Tool):
        offered, choice = [forced], "required"  # `tool_choice` has no way to name a namespace
    tools = [
        _web_search(tool, extras=dialect.openai_extras)
        if tool.is_web_search
        else {"type": "function", **toolbox.function(tool), "strict": False}
        for tool in offered
    ]
    if dialect.tools_in_namespace:
        functions = [tool for tool in tools if tool["type"] == "function"]
        others = [tool for tool in tools if tool["type"] != "function"]
        if functions:
            tools = [{**_NAMESPACE, "tools": functions}, *others]
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": toolbox.parallel_calls}


def _choice(toolbox: Toolbox, offered: list[Tool]) -> object:
    """Return the client's `tool_choice` in the form that the Responses API takes."""
    choice = toolbox.choice(offered)
    if isinstance(choice, str):
        return choice
    if choice.is_web_search:
        only = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
        return only if len(offered) > 1 else "required"
    return {"type": "function", "name": toolbox.names[choice.name]}


def _web_search(tool: Tool, *, extras: bool) -> dict[str, object]:
    """Return the Responses tool for Anthropic's web search tool, with its domain filters.

    `extras` says whether the upstream takes OpenAI's own fields.
    """
    blocked = {"blocked_domains" if extras else "excluded_domains": tool.blocked_domains or None}
    filters = present(allowed_domains=tool.allowed_domains or None, **blocked)
    return present(
        type="web_search",
        external_web_access=True if extras else None,  # or it searches only a cache
        search_content_types=["text", "image"] if extras else None,
        filters=filters or None,
    )


_Item = dict[str, Any]


def input_items(request: Request, backend: Backend, toolbox: Toolbox, ids: CallIds) -> list[_Item]:
    """Translate the request's conversation into the items of a Responses `input`."""
    items: list[_Item] = []
    owner = backend.owner
    system_role = "developer" if backend.dialect.openai_extras else "user"
    for message in request.messages:
        if message.role == "assistant":
            _add_output(items, message.blocks, owner, toolbox, ids)
        else:
            _drop_dangling_reasoning(items)
            role = system_role if message.role == "system" else "user"
            _add_input(items, message.blocks, role, toolbox, ids)
    _drop_dangling_reasoning(items)
    if backend.dialect.tools_in_namespace:
        for item in items:
            if item["type"] == "function_call":
                item["namespace"] = _NAMESPACE["name"]
    return items


def _drop_dangling_reasoning(items: list[_Item]) -> None:
    """Remove reasoning items from the end of `items`.

    The API refuses reasoning that is not followed by the item that it led to.
    """
    while items and items[-1]["type"] == "reasoning":
        items.pop()


def _add_output(
    items: list[_Item], blocks: list[Block], owner: str, toolbox: Toolbox, ids: CallIds
) -> None:
    """Append the items for an assistant message: its text, calls and `owner`'s reasoning."""
    phase: _Item = {}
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
        elif block.type in THINKING:
            state = Signature.of(block, owner)
            if not state:
                continue
            if state.phase and not state.is_late:
                phase = {"phase": state.phase}
            elif state.phase and items and items[-1].get("role") == "assistant":
                items[-1]["phase"] = state.phase
            if state.enc:
                items.append(_reasoning_item(block, state))
        else:
            text = toolbox.part(block)
            if isinstance(text, Raw):
                # This is a string, because a list of `output_text` parts needs an item id.
                items.append({"type": "message", "role": "assistant", "content": text, **phase})


def _reasoning_item(block: Block, state: Signature) -> _Item:
    """Rebuild the reasoning item that a thinking block came from, using its decoded signature."""
    summary = [{"type": "summary_text", "text": block.thinking}] if has_text(block.thinking) else []
    return {"type": "reasoning", "id": state.id, "encrypted_content": state.enc, "summary": summary}


def _add_input(
    items: list[_Item], blocks: list[Block], role: str, toolbox: Toolbox, ids: CallIds
) -> None:
    """Append the items for a user or system message: its tool results and other content."""
    run: list[_Item] = []
    for block in blocks:
        if block.type == "tool_result" and block.tool_use_id is not None:
            id = ids[block.tool_use_id]
            output = block.content if has_text(block.content) else _output(toolbox.result(block))
            items.append({"type": "function_call_output", "call_id": id, "output": output})
            run = []
            continue
        part = toolbox.part(block)
        if part:
            if not run:
                items.append({"type": "message", "role": role, "content": run})
            run.append(_part(part))


def _output(parts: list[Part]) -> object:
    """Return a tool's result as one string if it is all text, or else as a list of parts."""
    texts = [part for part in parts if isinstance(part, Raw)]
    return joined(texts) if len(texts) == len(parts) else [_part(part) for part in parts]


def _part(part: Part) -> _Item:
    """Return a text, image or document as a Responses input part."""
    if isinstance(part, Raw):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.filename:
        return {"type": "input_file", "file_data": part.url, "filename": part.filename}
    return {"type": "input_file", "file_url": part.url}
