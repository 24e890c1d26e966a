"""Carries an upstream's reasoning state between turns, inside a thinking block's signature.

The client sends each signature back unchanged, so the gateway has nothing to store.
"""

from typing import Any, Literal, Self

from msgspec import Raw, Struct

from shunt_trio.upstream.translate.names import pack, unpack
from shunt_trio.wire.message import GATEWAY_SIGNATURE, Block
from shunt_trio.wire.rawjson import encode, raw, view

# Where a Chat message had its reasoning. In `content`, it was a part, or text between tags.
ReasoningField = Literal["reasoning_content", "reasoning", "reasoning_text", "content"]

# The type of a reasoning detail that arrives in fragments -> the member that is fragmented
_FRAGMENTED = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Signature(Struct, omit_defaults=True, gc=False):
    """The state that is packed into a signature. Clients keep it, so its field names are fixed."""

    id: str  # the id of the Responses reasoning item
    enc: str  # that item's encrypted content
    up: str  # the `Backend.owner` that did the thinking
    field: ReasoningField | None = None
    tag: str = ""
    details: list[Raw] = []
    calls: dict[str, Raw] = {}  # the `extra_content` of calls, by the client's ids for them
    members: dict[str, Raw] = {}  # members of a Chat message that only its server understands
    phase: str = ""  # of the Responses message that follows
    is_late: bool = False  # if true, `phase` belongs to the message before instead

    @classmethod
    def of(cls, block: Block, owner: str) -> Self | None:
        """Unpack a thinking block's signature, or return None unless `owner` did the thinking.

        Providers refuse reasoning that is not their own.
        """
        text = block.signature or block.data
        if not text or not text.startswith(GATEWAY_SIGNATURE):
            return None
        signature = view(unpack(text.removeprefix(GATEWAY_SIGNATURE)), cls)
        return signature if signature and signature.up == owner else None


class Reasoning:
    """Gathers the reasoning state of an answer, until it is packed into the next signature."""

    def __init__(self, owner: str) -> None:
        self.next = Signature("", "", owner)
        self.details: list[tuple[dict[str, Any], list[str]]] = []
        self.size = 0

    @property
    def is_owed(self) -> bool:
        """Whether state has been gathered that the next turn needs and no signature holds yet."""
        return bool(self.details or self.next.calls or self.next.members or self.next.phase)

    def add_call(self, id: str, extra_content: Raw) -> None:
        """Keep a tool call's `extra_content`, to send it back with the call on later turns."""
        self.next.calls[id] = extra_content.copy()
        self.size += len(extra_content)

    def add_detail(self, detail: dict[str, Any]) -> str:
        """Keep one entry of `reasoning_details`, and return the text in it.

        OpenRouter streams each detail token by token but wants it back whole, so a fragment is
        merged into the detail that it continues.
        """
        member = _FRAGMENTED.get(str(detail.get("type")))
        fragments = [detail.pop(member)] if member and isinstance(detail.get(member), str) else []
        last, earlier = self.details[-1] if self.details else ({}, [])
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if member and same and not last.get("signature"):
            detail = {key: value for key, value in detail.items() if value and not last.get(key)}
            last |= detail
            earlier += fragments
        else:
            self.details.append((detail, fragments))
        self.size += len(encode(detail)) + sum(map(len, fragments))
        return "".join(fragments)

    def sign(self, id: str, encrypted: str) -> str:
        """Pack the gathered state, `id` and `encrypted` into a signature, and start afresh."""
        details = [
            raw(detail | {_FRAGMENTED[detail["type"]]: "".join(fragments)} if fragments else detail)
            for detail, fragments in self.details
        ]
        self.details, self.size = [], 0
        signature, self.next = self.next, Signature("", "", self.next.up)
        signature.id, signature.enc, signature.details = id, encrypted, details
        return GATEWAY_SIGNATURE + pack(encode(signature))
