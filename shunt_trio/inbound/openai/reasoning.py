"""Keeps the blocks that a model must see again but a Chat Completions client cannot send back.

These are signed thinking, and the calls and results of a web search. A Responses client carries
them itself; see `inbound/carried.py`.
"""

import hashlib
from collections.abc import Hashable, Sequence

from shunt_trio.inbound.carried import VISIBLE
from shunt_trio.inbound.openai.content import Object
from shunt_trio.inbound.openai.history import Step
from shunt_trio.inbound.openai.sized_cache import SizedCache
from shunt_trio.wire.rawjson import encode, view

MAX_REMEMBERED_BYTES = 32 << 20


class AnswerMemory:
    """The answers of one Chat Completions conversation that had such blocks and called tools."""

    def __init__(
        self, store: SizedCache[bytes], conversation: Hashable, *, has_session: bool
    ) -> None:
        self._store = store
        self._conversation = conversation
        self._past = None if has_session else hashlib.sha256()

    def follow(self, steps: Sequence[Step]) -> None:
        """Take note of the steps that come before the next answer to be restored or kept.

        Some models number their calls in the same way in every conversation. So without a session,
        only its history tells one conversation of a caller from another.
        """
        if self._past is None:
            return
        for step in steps:
            for message in step.messages:
                self._past.update(message)

    def keep(self, blocks: list[Object]) -> None:
        """Remember a whole answer, unless the client will send all of it back anyway."""
        key = self._key(blocks)
        if not key:
            return
        # An older answer with the same key must not pass for this one.
        if any(block["type"] not in VISIBLE for block in blocks) or self._store.get(key):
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
        """Return the key of an answer, made of its calls' ids and its text.

        None if it has no calls.
        """
        ids = tuple([block["id"] for block in blocks if block["type"] == "tool_use"])
        if not ids:
            return None
        texts = view(encode([b["text"] for b in blocks if b["type"] == "text"]), list[str]) or []
        words = "".join("".join(texts).split())
        return self._conversation, self._past and self._past.digest(), ids, hash(words)
