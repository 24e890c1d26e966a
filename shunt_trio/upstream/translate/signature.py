"""An upstream's reasoning state, which the client keeps for us in a thinking block's signature."""

from typing import Any, Literal, Self

from msgspec import Raw, Struct

from shunt_trio.upstream.translate.names import pack, unpack
from shunt_trio.wire.message import GATEWAY_SIGNATURE, Block
from shunt_trio.wire.rawjson import encode, raw, view

ReasoningField = Literal["reasoning_content", "reasoning"]

# The type of a reasoning detail that arrives in fragments -> the member that is fragmented
_FRAGMENTED = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Signature(Struct, omit_defaults=True, gc=False):
    id: str
    enc: str
    up: str
    field: ReasoningField | None = None
    details: list[Raw] = []

    @classmethod
    def of(cls, block: Block, upstream: str) -> Self | None:
        """None unless `upstream` did this thinking: providers refuse reasoning not their own."""
        text = block.signature or block.data
        if not text or not text.startswith(GATEWAY_SIGNATURE):
            return None
        signature = view(unpack(text.removeprefix(GATEWAY_SIGNATURE)), cls)
        return signature if signature and signature.up == upstream else None


class Reasoning:
    """The state that an answer has gathered for its next signature."""

    def __init__(self, upstream: str) -> None:
        self.field: ReasoningField | None = None
        self.details: list[tuple[dict[str, Any], list[str]]] = []
        self.size = 0
        self._upstream = upstream

    def add_detail(self, detail: dict[str, Any]) -> None:
        """OpenRouter streams `reasoning_details` token by token, and wants each back whole."""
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

    def sign(self, id: str, encrypted: str) -> str:
        details = [
            raw(detail | {_FRAGMENTED[detail["type"]]: "".join(fragments)} if fragments else detail)
            for detail, fragments in self.details
        ]
        self.details, self.size = [], 0
        signature = Signature(id, encrypted, self._upstream, self.field, details)
        return GATEWAY_SIGNATURE + pack(encode(signature))
