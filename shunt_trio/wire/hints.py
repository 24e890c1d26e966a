"""What Claude Code says, or shows, about where a request comes from."""

import hashlib
from typing import Self

from msgspec import Raw, Struct

from shunt_trio.wire.headers import Headers
from shunt_trio.wire.request import Request

_DELEGATED = {b"subagent", b"workflow"}
_SIDE = {b"auxiliary", b"compaction"}
_CLASSES = {b"main", *_DELEGATED, *_SIDE}


def digest(text: bytes) -> bytes:
    """What is kept in place of an id. Empty stays empty."""
    return hashlib.sha256(text).digest()[:16] if text else b""


class Hints(Struct, frozen=True):
    """Empty bytes stand for a header that is missing or blank."""

    session_id: bytes = b""
    session: bytes = b""  # the digest of `session_id`
    agent: bytes = b""  # the digest of the sub-agent's id; empty for the parent
    agent_type: str = ""
    request_class: bytes = b""
    compacted: bool = False
    from_claude_code: bool = False
    credential: bytes = b""  # a digest that tells callers' credentials apart

    @classmethod
    def read(cls, headers: Headers) -> Self:
        header = dict(headers).get
        session_id = header(b"x-claude-code-session-id", b"").strip()
        request_class = header(b"x-claude-code-request-class", b"")
        agent_id = b"" if request_class == b"main" else header(b"x-claude-code-agent-id", b"")
        return cls(
            session_id=session_id,
            session=digest(session_id),
            agent=digest(agent_id.strip()),
            agent_type=header(b"x-claude-code-agent-type", b"").decode(errors="replace"),
            request_class=request_class if request_class in _CLASSES else b"",
            compacted=bool(header(b"x-claude-code-context-compacted", b"").strip()),
            from_claude_code=header(b"user-agent", b"").startswith(b"claude-cli/"),
            credential=digest(header(b"authorization", b"") + header(b"x-api-key", b"")),
        )

    @property
    def delegated(self) -> bool:
        return self.request_class in _DELEGATED if self.request_class else bool(self.agent)

    def is_side(self, request: Request) -> bool:
        """Whether this is a title, a suggestion or a summary, and no step of the work."""
        if self.request_class or not self.from_claude_code:
            return self.request_class in _SIDE
        # A trailing system message may be of a kind that cannot take the marker.
        for message in reversed(request.messages):
            if any(block.marked for block in message.blocks):
                return False
            if message.role != "system":
                break
        return not request.get("tools", list[Raw]) or any(b.marked for b in request.system)
