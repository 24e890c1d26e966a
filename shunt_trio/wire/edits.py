"""Edits to a request's messages. A message that no edit touches keeps its bytes."""

from collections.abc import Callable, Collection

from msgspec import Raw

from shunt_trio.wire.message import THINKING, Block, content_of, string, text_block, with_blocks
from shunt_trio.wire.rawjson import raw
from shunt_trio.wire.request import Request


def rewrite_blocks(
    request: Request, indexes: Collection[int], rewrite: Callable[[Block, Raw], Raw | None]
) -> Request:
    """Rewrite or drop each block of some messages. A message that is left empty goes too."""
    if not indexes:
        return request
    messages: list[Raw | None] = list(originals := request.raw_messages())
    for at in indexes:
        pairs = zip(request.messages[at].blocks, content_of(originals[at]), strict=True)
        blocks = [block for pair in pairs if (block := rewrite(*pair))]
        messages[at] = with_blocks(originals[at], blocks) if blocks else None
    return request.replace(messages=[message for message in messages if message])


def thinking_as_text(request: Request) -> Request:
    def rewrite(block: Block, original: Raw) -> Raw | None:
        if block.type not in THINKING:
            return original
        return text_block(block.thinking) if string(block.thinking).strip() else None

    thoughtful = [
        at
        for at, message in enumerate(request.messages)
        if any(block.type in THINKING for block in message.blocks)
    ]
    return rewrite_blocks(request, thoughtful, rewrite)


def with_user_text(request: Request, text: str) -> Request:
    """End the conversation with `text`, in the last message if that is the user's."""
    messages = request.raw_messages()
    if messages and request.messages[-1].role == "user":
        messages[-1] = with_blocks(messages[-1], [*content_of(messages[-1]), text_block(text)])
    else:
        messages.append(raw({"role": "user", "content": [text_block(text)]}))
    return request.replace(messages=messages)
