"""A conversation as Responses input items, in the order of its blocks."""

from typing import Any

from msgspec import Raw

from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.parts import Image, Part, arguments, has_text, joined, part_of
from shunt_trio.upstream.adapters.signature import Signature
from shunt_trio.upstream.adapters.tools import Toolbox
from shunt_trio.wire.message import THINKING, Block
from shunt_trio.wire.request import Request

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
