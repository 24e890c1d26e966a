"""Estimates a request's tokens from its size in bytes, without a tokenizer.

Text is measured as it lies in the body, with its JSON escapes.
"""

import re

from shunt_trio.upstream.translate.content import MEDIA_TYPES
from shunt_trio.upstream.translate.tools import Tool, tools_of
from shunt_trio.wire.message import Block, blocks_in
from shunt_trio.wire.rawjson import is_array
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import BYTES_PER_TOKEN

_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_TOOL = 8
_TOKENS_PER_MEDIUM = 1600
_QUOTES = len('""')
_INLINE_MEDIUM = re.compile(rb';base64,[^"]*')


def estimate_tokens(request: Request, tools: list[Tool] | None = None) -> int:
    """Estimate the input tokens of a Messages request.

    A caller that has already decoded the request's `tools` can pass them, to save the work.
    """
    tools = tools_of(request) if tools is None else tools
    blocks = [block for message in request.messages for block in message.blocks]
    size = _size(request.system) + _size(blocks)
    for tool in tools:
        size += len(tool.name) + max(len(tool.description) - _QUOTES, 0) + len(tool.input_schema)
    framing = _TOKENS_PER_MESSAGE * len(request.messages) + _TOKENS_PER_TOOL * len(tools)
    return max(-(-size // BYTES_PER_TOKEN) + framing, 1)


def estimate_responses_tokens(request: Request) -> int:
    """Estimate the input tokens of a Responses request from its size, without decoding it."""
    media = [found.end() - found.start() for found in _INLINE_MEDIUM.finditer(request.body)]
    return (request.size - sum(media)) // BYTES_PER_TOKEN + _TOKENS_PER_MEDIUM * len(media)


def _size(blocks: list[Block], *, nested: bool = False) -> int:
    """Return the bytes of text in `blocks`. Each image or document counts as a fixed amount."""
    size = 0
    for block in blocks:
        kind = block.type
        if kind == "tool_use":
            size += len(block.name or "") + len(block.input)
        elif kind == "tool_result" and block.content and not nested:
            if is_array(block.content):
                size += _size(blocks_in(block.content), nested=True)
            else:
                size += len(block.content) - _QUOTES
        elif kind == "text" and block.text:
            size += len(block.text) - _QUOTES
        elif kind in MEDIA_TYPES:
            size += _TOKENS_PER_MEDIUM * BYTES_PER_TOKEN
    return size
