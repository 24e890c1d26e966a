"""Keeps the blocks that a model must see again but a Chat Completions client cannot send back.

These are signed thinking, and the calls and results of a web search. A Responses client carries
them itself; see `inbound/carried.py`.
"""

from collections.abc import Hashable

from shunt_trio.inbound.carried import VISIBLE
from shunt_trio.inbound.openai.content import Object
from shunt_trio.inbound.openai.store import Store
from shunt_trio.wire.rawjson import encode, view

MAX_REMEMBERED_BYTES = 32 << 20


class Memory:
    """The answers of one Chat Completions conversation that had such blocks and called tools."""

    def __init__(self, store: Store[bytes], conversation: Hashable) -> None:
        self._store = store
        self._conversation = conversation

    def keep(self, blocks: list[Object]) -> None:
        """Remember a whole answer, unless the client will send all of it back anyway."""
        key = self._key(blocks)
        if key and any(block["type"] not in VISIBLE for block in blocks):
            outline = [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
            data = encode(outline)
            self._store.put(key, data, len(data))

    def restore(self, blocks: list[Object]) -> list[Object]:
        """Return the answer that the client sent back as `blocks`, as the model first gave it.

        The calls stay as the client has them. An answer that was edited or forgotten is
        returned unchanged.
        """
        key = self._key(blocks)
        data = self._store.get(key) if key else None
        if not data:
            return blocks
        calls = (block for block in blocks if block["type"] == "tool_use")
        outline = view(data, list[Object]) or []
        return [next(calls) if block["type"] == "tool_use" else block for block in outline]

    def _key(self, blocks: list[Object]) -> Hashable:
        """An answer is known by its calls' ids and its text. One without calls has no key."""
        ids = tuple([block["id"] for block in blocks if block["type"] == "tool_use"])
        if not ids:
            return None
        texts = view(encode([b["text"] for b in blocks if b["type"] == "text"]), list[str]) or []
        words = "".join("".join(texts).split())
        return self._conversation, ids, hash(words)
