"""Rewrites a history that several models have written, so that one Messages backend accepts it.

How a block is changed depends on the block and on what came before it, never on what follows. So a
backend gets the same past on every turn. Its prompt cache depends on that, and so does Claude's
thinking, which is bound to the history before it.
"""

import re
from collections.abc import Sequence

from msgspec import Raw

from shunt_trio.config.resolved import Backend
from shunt_trio.upstream.stamps import stamp_of
from shunt_trio.upstream.translate.content import in_words, part_of
from shunt_trio.upstream.translate.names import (
    FOREIGN_SERVER_ID,
    CallIds,
    ToolNames,
    is_legal,
    short_hash,
)
from shunt_trio.wire.edits import rewrite_blocks
from shunt_trio.wire.message import (
    GATEWAY_SIGNATURE,
    SERVER_CALLS,
    THINKING,
    Block,
    Message,
    blocks_in,
    raw_blocks,
    text_block,
)
from shunt_trio.wire.needs import Need, left_out, need_of
from shunt_trio.wire.rawjson import edit, is_array, raw
from shunt_trio.wire.request import Request

_is_claudes_server_id = re.compile(rf"(?!{FOREIGN_SERVER_ID})srvtoolu_\w+", re.ASCII).fullmatch
_NO_THOUGHT = raw({"type": "thinking", "thinking": " ", "signature": ""})


def for_claude(request: Request) -> Request:
    """Return the request without the parts of other models' answers that Claude would refuse.

    Their thinking and blank text are dropped, their searches become text, and invalid or repeated
    call ids are replaced. Most histories need none of this, and are returned as they are.
    """
    messages = request.messages
    ids = request.found(_call_ids)
    has_odd_ids = len(set(ids)) < len(ids)
    if not has_odd_ids and not request.found(_foreign_blocks):
        return request
    taken: set[str] = set()
    latest: dict[str | None, str] = {}  # a result is for the last call that had its id

    def rewrite(message: Message, block: Block, original: Raw) -> Raw | None:
        if block.type == "tool_use":
            id = block.id or ""
            if id in taken or not is_legal(id):
                id = f"toolu_{short_hash(f'{len(taken)} {id}', 24)}"
            taken.add(id)
            latest[block.id] = id
            return original if id == block.id else edit(original, id=id)
        if message.role != "assistant":
            id = latest.get(block.tool_use_id, block.tool_use_id or "")
            is_same = block.type != "tool_result" or id == block.tool_use_id
            return original if is_same else edit(original, tool_use_id=id)
        is_claudes = any(each.type in THINKING and not _is_foreign(each) for each in message.blocks)
        if is_claudes and block.type == "text":  # blank or not, it must come back as it was
            return original
        if _is_foreign(block):
            return None if block.type in (*THINKING, "text") else _as_text(block, in_words(block))
        has_searched = any(
            each.type in SERVER_CALLS and _is_foreign(each) for each in message.blocks
        )
        return edit(original, citations=None) if has_searched and block.type == "text" else original

    places = [
        at
        for at, message in enumerate(messages)
        if has_odd_ids or (message.role == "assistant" and any(map(_is_foreign, message.blocks)))
    ]
    return rewrite_blocks(request, places, rewrite)


def _assistant_blocks(messages: Sequence[Message]) -> list[Block]:
    """Return the content blocks of all the assistant's messages."""
    return [
        block
        for message in messages
        if message.role == "assistant" and isinstance(message.content, list)
        for block in message.content
    ]


def _call_ids(messages: Sequence[Message]) -> list[str]:
    """List the ids of all tool calls.

    Each invalid id is listed twice, so that the check for duplicates catches it.
    """
    ids = [block.id or "?" for block in _assistant_blocks(messages) if block.type == "tool_use"]
    return ids if is_legal("".join(ids)) else ids + [id for id in ids if not is_legal(id)]


def _foreign_blocks(messages: Sequence[Message]) -> list[Block]:
    """Return the assistant's blocks that Claude would refuse, leaving tool calls aside."""
    blocks = _assistant_blocks(messages)
    return [block for block in blocks if block.type != "tool_use" and _is_foreign(block)]


def _is_foreign(block: Block) -> bool:
    """Return whether Claude would refuse a block: blank text, or another model's thinking or
    search.
    """
    if block.type == "text":
        return len(block.text) < 16 and not bytes(block.text)[1:-1].replace(rb"\n", b"").strip()
    if block.type in THINKING:
        signature = block.signature or block.data
        return not signature or signature.startswith(GATEWAY_SIGNATURE)
    if block.type == "server_tool_use":
        return not _is_claudes_server_id(block.id or "")
    is_result = block.type.endswith("tool_result") and block.type != "mcp_tool_result"
    return is_result and not _is_claudes_server_id(block.tool_use_id or "")


def _as_text(block: Block, text: str | Raw) -> Raw:
    """Return a text block to stand in for `block`, keeping its cache marker."""
    plain = text_block(text)
    return edit(plain, cache_control=block.cache_control) if block.marked else plain


class HistoryFitter:
    """Rewrites a history for a model that speaks Messages but is not Claude.

    The model gets back its own reasoning and call ids. Other models' reasoning is dropped, and
    blocks that it would not understand become text.
    """

    def __init__(self, backend: Backend, names: ToolNames) -> None:
        self._backend = backend
        self._names = names
        self._stamp = stamp_of(backend)
        self._ids = CallIds(backend)

    def fitted(self, request: Request, *, is_thinking: bool) -> Request:
        """Return the request with its history rewritten.

        If the model `is_thinking` and its provider demands reasoning in every assistant message, a
        blank thinking block is added to those that have none.
        """
        places = [
            at
            for at, message in enumerate(request.messages)
            if isinstance(message.content, list) and not all(map(self._stays, message.content))
        ]
        request = rewrite_blocks(request, places, lambda _, *block: self._block(*block))
        if not (self._backend.dialect.needs_reasoning and is_thinking):
            return request
        places = [
            at
            for at, message in enumerate(request.messages)
            if message.role == "assistant" and all(b.type != "thinking" for b in message.blocks)
        ]
        return rewrite_blocks(request, places, lambda _, __, original: original, _NO_THOUGHT)

    def _stays(self, block: Block) -> bool:
        """Return whether a block can be sent to the backend unchanged."""
        match block.type:
            case "tool_use":
                id, name = block.id or "", block.name or ""
                return self._ids[id] == id and self._names[name] == name
            case "tool_result":
                inner = blocks_in(block.content) if is_array(block.content) else ()
                id = block.tool_use_id or ""
                is_of_a_call = id in self._ids
                return is_of_a_call and self._ids[id] == id and all(map(self._stays, inner))
            case "thinking" | "redacted_thinking":
                signature = block.signature or block.data or ""
                # What has no stamp is Claude's.
                is_claudes = signature and not signature.startswith(GATEWAY_SIGNATURE)
                return self._backend.may_be_claude if is_claudes else not signature
            case "image" | "document":
                need = need_of(block)
                return (need or Need.DOCUMENT) not in self._backend.lacks
        return block.type in ("text", "")

    def _block(self, block: Block, original: Raw) -> Raw | None:
        """Return the block as the backend should get it, or None to drop it."""
        if self._stays(block):
            return original
        match block.type:
            case "tool_use":
                return edit(
                    original, id=self._ids[block.id or ""], name=self._names[block.name or ""]
                )
            case "tool_result" if block.tool_use_id in self._ids:
                changes: dict[str, object] = {"tool_use_id": self._ids[block.tool_use_id or ""]}
                if is_array(block.content):
                    pairs = zip(blocks_in(block.content), raw_blocks(block.content), strict=True)
                    rewritten = [self._block(*pair) for pair in pairs]
                    changes["content"] = [inner for inner in rewritten if inner]
                return edit(original, **changes)
            case "thinking" | "redacted_thinking":
                field = "signature" if block.signature else "data"
                signature = block.signature or block.data or ""
                if not signature.startswith(self._stamp):
                    return None
                return edit(original, **{field: signature.replace(self._stamp, "")})
            case "tool_reference":
                return _as_text(block, f"Tool: {self._names[block.tool_name or '']}")
        part = part_of(block, self._backend.lacks)
        return _as_text(block, part if isinstance(part, Raw) else left_out(block))
