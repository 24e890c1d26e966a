"""Edits to a request's messages. A message that no edit touches keeps its bytes."""

from collections.abc import Callable, Collection

from msgspec import Raw

from shunt_trio.wire.message import (
    REMINDER,
    THINKING,
    Block,
    Message,
    content_of,
    string,
    text_block,
    with_blocks,
)
from shunt_trio.wire.rawjson import edit, is_string, raw
from shunt_trio.wire.request import Request


def rewrite_blocks(
    request: Request,
    indexes: Collection[int],
    rewrite: Callable[[Message, Block, Raw], Raw | None],
    *opening: Raw,
) -> Request:
    """Return `request` with each block of the messages at `indexes` passed through `rewrite`.

    `rewrite` gets the message, the block and the block's JSON. It returns the JSON to use, or None
    to drop the block. The blocks `opening` are put first in each of these messages. A message that
    is left empty is dropped.
    """
    if not indexes:
        return request
    originals = request.raw_messages()
    messages: list[Raw | None] = list(originals)
    for at in indexes:
        message, content = request.messages[at], content_of(originals[at])
        blocks = list(opening)
        for block, original in zip(message.blocks, content, strict=True):
            rewritten = rewrite(message, block, original)
            if rewritten:
                blocks.append(rewritten)
        if blocks != content:
            messages[at] = with_blocks(originals[at], blocks) if blocks else None
    return request.replace(messages=[message for message in messages if message])


def thinking_as_text(request: Request) -> Request:
    """Return `request` with each thinking block as text. One that shows no text is dropped."""

    def as_text(block: Block) -> Raw | None:
        return text_block(block.thinking) if string(block.thinking).strip() else None

    return _rewrite_thinking(request, as_text)


def without_thinking_blocks(request: Request) -> Request:
    """Return `request` with no thinking blocks in its history."""
    return _rewrite_thinking(request, lambda block: None)


def _rewrite_thinking(request: Request, rewrite: Callable[[Block], Raw | None]) -> Request:
    """Return `request` with each thinking block replaced by what `rewrite` returns, or dropped."""

    def rewrite_one(_: Message, block: Block, original: Raw) -> Raw | None:
        return rewrite(block) if block.type in THINKING else original

    with_thinking = [
        at
        for at, message in enumerate(request.messages)
        if any(block.type in THINKING for block in message.blocks)
    ]
    return rewrite_blocks(request, with_thinking, rewrite_one)


def with_user_text(request: Request, text: str) -> Request:
    """Return `request` with `text` added to the user's last message, or as a new user message."""
    messages = request.raw_messages()
    if messages and request.messages[-1].role == "user":
        messages[-1] = with_blocks(messages[-1], [*content_of(messages[-1]), text_block(text)])
    else:
        messages.append(raw({"role": "user", "content": [text_block(text)]}))
    return request.replace(messages=messages)


_OPEN, _CLOSE = f'"{REMINDER}\\n'.encode(), b'\\n</system-reminder>"'


def as_reminder(text: Raw) -> Raw:
    """Return a JSON string with `<system-reminder>` tags around it, unless it has them."""
    quoted = bytes(text)
    return text if quoted.startswith(_OPEN[:-2]) else Raw(_OPEN + quoted[1:-1] + _CLOSE)


def system_messages_as_reminders(request: Request) -> Request:
    """Return `request` with its `system` messages turned into reminders in user messages.

    This is for a backend that does not accept the role `system` inside the history.
    """
    if "system" not in [message.role for message in request.messages]:
        return request
    rebuilt: list[Raw] = []
    notes: list[Block] = []
    previous, awaits_results = Message(), False
    for message, original in zip(request.messages, request.raw_messages(), strict=True):
        if message.role == "system":
            notes += message.blocks
            continue
        if notes and message.role == "user" and (message.results or previous.role != "user"):
            original, notes = _after_results(message, original, notes), []
        elif notes and not awaits_results:
            _append(rebuilt, previous, notes)
            notes = []
        rebuilt.append(original)
        previous = message
        awaits_results = message.role == "assistant" and (awaits_results or bool(message.calls))
    if notes:
        _append(rebuilt, previous, notes)
    return request.replace(messages=rebuilt)


def _after_results(message: Message, original: Raw, notes: list[Block]) -> Raw:
    """Return a user message with `notes` inserted after its tool results, which must come first."""
    results = (at for at, block in enumerate(message.blocks, 1) if block.type == "tool_result")
    cut, content = max(results, default=0), content_of(original)
    return with_blocks(original, _with_reminders(content[:cut], notes) + content[cut:])


def _append(rebuilt: list[Raw], last: Message, notes: list[Block]) -> None:
    """Add `notes` to the end of `rebuilt`: to its `last` message if the user's, or as a new one."""
    if last.role == "user":
        rebuilt[-1] = with_blocks(rebuilt[-1], _with_reminders(content_of(rebuilt[-1]), notes))
        return
    content = _with_reminders([], notes)
    if content:
        rebuilt.append(raw({"role": "user", "content": content}))


def _with_reminders(content: list[Raw], notes: list[Block]) -> list[Raw]:
    """Append the text of `notes` to `content` as reminders, and return `content`.

    A note that is not text is dropped. If it had a cache marker, the block before it gets that
    marker.
    """
    for note in notes:
        if note.type == "text" and is_string(note.text):
            content.append(text_block(as_reminder(note.text)))
        if note.marked and content and bytes(content[-1]).startswith(b"{"):
            content[-1] = edit(content[-1], cache_control=note.cache_control)
    return content
