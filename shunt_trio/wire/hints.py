"""Reads where a request comes from: its client, session, sub-agent and credential."""

import hashlib
from typing import Self

from msgspec import Raw, Struct
from msgspec.structs import replace

from shunt_trio.wire.clients import OPENCODE, OTHER, Client
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.request import Request

LOGIN_PREFIX = b"sk-ant-oat"

COMPACTION = b"compaction"

AUXILIARY = b"auxiliary"
_DELEGATED = {b"subagent", b"workflow"}
_SIDE = {AUXILIARY, COMPACTION}
_CLASSES = {b"main", *_DELEGATED, *_SIDE}  # the values of `x-claude-code-request-class`


def digest(text: bytes) -> bytes:
    """Return a 16-byte hash to keep in place of an id or a credential. Empty input gives empty."""
    return hashlib.sha256(text).digest()[:16] if text else b""


class _Purpose(Struct):
    """What Codex CLI says a request is for."""

    request_kind: str | None = None
    thread_source: str | None = None

    @property
    def request_class(self) -> bytes:
        """The class of the request in Claude Code's terms, or empty for an ordinary turn."""
        if self.request_kind == "compaction":
            return COMPACTION
        return AUXILIARY if self.thread_source == "thread_title" else b""


class Hints(Struct, frozen=True):
    """What a request's headers say about its client, its session and its purpose.

    Empty bytes stand for a header that is missing or blank.
    """

    session_id: bytes = b""
    session: bytes = b""  # the digest of `session_id`
    agent: bytes = b""  # the digest of the sub-agent's id; empty for the parent
    agent_type: str = ""
    request_class: bytes = b""
    compacted: bool = False
    from_claude_code: bool = False
    is_unattended: bool = False  # `claude -p`, or a program on its SDK
    is_login: bool = False  # the credential is a Claude login, of a subscription or the Console
    credential: bytes = b""  # a digest that tells callers' credentials apart
    client: Client = OTHER  # its row in the table of agents other than Claude Code
    is_planning: bool = False  # the history shows that such an agent is in plan mode
    folder: str = ""  # in which such an agent works, if its history says

    @classmethod
    def read(cls, headers: Headers) -> Self:
        """Return what the headers of a Messages request say."""
        header = dict(headers).get
        session_id = header(b"x-claude-code-session-id", b"").strip()
        request_class = header(b"x-claude-code-request-class", b"")
        agent_id = b"" if request_class == b"main" else header(b"x-claude-code-agent-id", b"")
        user_agent, bearer = header(b"user-agent", b""), header(b"authorization", b"")
        credential = bearer + header(b"x-api-key", b"")
        hints = cls(
            session_id=session_id,
            session=digest(session_id),
            agent=digest(agent_id.strip()),
            agent_type=header(b"x-claude-code-agent-type", b"").decode(errors="replace"),
            request_class=request_class if request_class in _CLASSES else b"",
            compacted=bool(header(b"x-claude-code-context-compacted", b"").strip()),
            from_claude_code=user_agent.startswith(b"claude-cli/"),
            is_unattended=b"sdk-" in user_agent,
            is_login=LOGIN_PREFIX in credential
            or bool(bearer and b"oauth-" in header(b"anthropic-beta", b"")),
            credential=digest(credential),
        )
        is_opencode = not session_id and header(OPENCODE.session_header)
        return hints.of_client(OPENCODE, headers) if is_opencode else hints

    def of_client(self, client: Client, headers: Headers) -> Self:
        """Return these hints with the session and the sub-agent that `client` names."""
        header = dict(headers).get
        own_id, parent_id, agent_type = (
            header(name, b"").strip()
            for name in (client.session_header, client.parent_header, client.agent_type_header)
        )
        agent_id = own_id if parent_id else b""
        if agent_type:
            agent_id = header(client.agent_header, b"").strip() or agent_type
        metadata = view(header(client.metadata_header, b""), _Purpose) or _Purpose()
        return replace(
            self,
            client=client,
            session_id=parent_id or own_id,
            session=digest(parent_id or own_id),
            agent=digest(agent_id),
            agent_type=agent_type.decode(errors="replace"),
            request_class=metadata.request_class,
        )

    def class_of(self, system_prompt: Raw) -> bytes:
        """Return the request's class, which some clients show only by their system prompt."""
        if self.client.asks_for_summary(system_prompt):
            return COMPACTION
        return AUXILIARY if self.client.asks_for_title(system_prompt) else self.request_class

    @property
    def delegated(self) -> bool:
        """Whether the request comes from a sub-agent."""
        is_stated = self.request_class and self.client is OTHER
        return self.request_class in _DELEGATED if is_stated else bool(self.agent)

    def is_side(self, request: Request) -> bool:
        """Return whether this is a side request, such as for a title or a summary."""
        if self.client is not OTHER and request.system:
            return self.class_of(request.system[0].text) in _SIDE
        if self.request_class or not self.from_claude_code:
            return self.request_class in _SIDE
        # A trailing system message may be of a kind that cannot take the marker.
        for message in reversed(request.messages):
            if any(block.marked for block in message.blocks):
                return False
            if message.role != "system":
                break
        return not request.get("tools", list[Raw]) or any(b.marked for b in request.system)


class _Metadata(Struct):
    user_id: str = ""


class User(Struct):
    """What Claude Code writes, as JSON, in `metadata.user_id`."""

    account_uuid: str = ""
    session_id: str = ""


def user_of(request: Request) -> tuple[str, User]:
    """Return the request's `metadata.user_id`, both as text and decoded."""
    user_id = (request.get("metadata", _Metadata) or _Metadata()).user_id
    return user_id, view(user_id.encode(), User) or User()


def account_of(request: Request) -> bytes:
    """Return a digest of the Claude account that the request names, or empty if it names none.

    Unlike a login's token, the account stays the same from day to day.
    """
    _, user = user_of(request)
    return digest(user.account_uuid.encode())
