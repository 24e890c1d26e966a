"""Turns a request of Responses or Chat Completions into a Messages turn.

From here on, routers, budgets, fallback and the ledger treat it like any other. The writer that
comes with it translates the answer back.

These clients often hold an OpenAI key, which must never reach Anthropic. So none of the client's
headers is sent on, except its name and an Anthropic API key.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import public_id
from shunt_trio.inbound.openai import chat_request, responses_request
from shunt_trio.inbound.openai.answer import AnswerWriter
from shunt_trio.inbound.openai.chat_answer import ChatWriter
from shunt_trio.inbound.openai.content import text_blocks
from shunt_trio.inbound.openai.history import MARKER, Step, messages_of, unchanged
from shunt_trio.inbound.openai.options import Asked, options_of
from shunt_trio.inbound.openai.reasoning import MAX_REMEMBERED_BYTES, Memory
from shunt_trio.inbound.openai.responses_answer import ResponsesWriter
from shunt_trio.inbound.openai.store import Store
from shunt_trio.inbound.protocol import Arrival, Head, Protocol
from shunt_trio.inbound.relayed_responses import is_relayed, relayed
from shunt_trio.upstream.call import MESSAGES
from shunt_trio.upstream.credentials import API_VERSION
from shunt_trio.wire import rawjson
from shunt_trio.wire.clients import CLIENTS, OTHER, Client
from shunt_trio.wire.headers import CREDENTIALS, JSON, Headers, bare_credential, find
from shunt_trio.wire.hints import COMPACTION, Hints, digest
from shunt_trio.wire.message import blocks_in
from shunt_trio.wire.parse_cache import ParseCache
from shunt_trio.wire.request import Buffer, Request, read_object

ANTHROPIC_KEY_PREFIX = b"sk-ant-api"
MAX_KEPT_BYTES = 48 << 20  # of translated histories, for all conversations


class _Translation(NamedTuple):
    """The three parts in which the two protocols differ."""

    read_fields: Callable[[dict[str, Raw]], Asked]
    read_steps: Callable[[list[Raw], int, Client, Memory], list[Step]]
    writer: Callable[[Asked, Memory, str], AnswerWriter]


class _Kept(NamedTuple):
    """A conversation's last turn."""

    steps: list[Step]
    is_being_compacted: bool = False


class _Door(Protocol):
    """What both protocols do with a request. It remembers the turns of recent conversations."""

    def __init__(self, translation: _Translation) -> None:
        self._translation = translation
        self._histories: Store[_Kept] = Store(MAX_KEPT_BYTES)
        self._answers: Store[bytes] = Store(MAX_REMEMBERED_BYTES)

    def _translate(
        self, head: Head, fields: dict[str, Raw], config: Config, parsed: ParseCache
    ) -> Arrival:
        asked = self._translation.read_fields(fields)
        headers = headers_to_send(head.headers)
        client = next((c for c in CLIENTS if find(head.headers, c.session_header)), OTHER)
        hints = Hints.read(headers).of_client(client, head.headers)
        conversation = _conversation(hints, head.headers)
        memory = Memory(self._answers, conversation)

        kept = self._histories.get(conversation) or _Kept([])
        steps = unchanged(kept.steps, asked.items)
        start = sum([len(step.items) for step in steps])
        steps += self._translation.read_steps(asked.items, start, client, memory)

        system = _system(asked, steps[0])
        modes = (step.is_planning for step in reversed(steps) if step.is_planning is not None)
        hints = replace(
            hints,
            request_class=hints.class_of(_first_text(system)),
            is_planning=next(modes, False),
        )
        if not hints.request_class:
            has_shrunk = kept.is_being_compacted and _size(steps) < _size(kept.steps)
            hints = replace(hints, compacted=has_shrunk)
            self._histories.put(conversation, _Kept(steps), _size(steps))
        elif hints.request_class == COMPACTION:
            self._histories.put(conversation, _Kept(kept.steps, True), _size(kept.steps))

        body = _messages_body(asked, system, steps, hints)
        request = parsed.parse((hints.session, hints.agent), body).as_translated()
        advice = "" if find(headers, b"x-api-key") else _advice_on_keys(request.model, config)
        writer = self._translation.writer(asked, memory, advice)
        return Arrival(request, hints, headers, MESSAGES, writer)


class ChatCompletions(_Door):
    """OpenAI's Chat Completions API, which is always translated."""

    def __init__(self) -> None:
        super().__init__(
            _Translation(chat_request.read_fields, chat_request.read_steps, ChatWriter)
        )

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        fields, _ = read_object(body)
        return self._translate(head, fields, config, parsed)


class Responses(_Door):
    """OpenAI's Responses API. A request is translated unless its model's upstream speaks it."""

    def __init__(self) -> None:
        reader = responses_request
        super().__init__(_Translation(reader.read_fields, reader.read_steps, ResponsesWriter))

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        request = Request(*read_object(body)).checked()
        if is_relayed(request.model, config):
            return relayed(head, request)
        return self._translate(head, request.fields, config, parsed)


def headers_to_send(headers: Headers) -> Headers:
    """Return the headers of the Messages request. A Claude login is dropped like any other key."""
    credentials = (bare_credential(value) for name, value in headers if name in CREDENTIALS)
    keys = [(b"x-api-key", key) for key in credentials if key.startswith(ANTHROPIC_KEY_PREFIX)]
    names = [pair for pair in headers if pair[0] == b"user-agent"]
    return [JSON, API_VERSION, *names[:1], *keys[:1]]


def _conversation(hints: Hints, headers: Headers) -> Hashable:
    """Return whose history this is. Without a session, each credential has one."""
    return hints.session or digest(find(headers, b"authorization")), hints.agent


def _size(steps: list[Step]) -> int:
    return sum([step.size for step in steps])


def _system(asked: Asked, opening: Step) -> list[Raw]:
    before, after = (
        [rawjson.raw(block) for block in text_blocks(text)] if text else []
        for text in (asked.instructions, asked.format_instructions())
    )
    return [*before, *opening.system, *after]


def _first_text(system: list[Raw]) -> Raw:
    return blocks_in(rawjson.raw(system[:1]))[0].text if system else rawjson.ABSENT


def _messages_body(asked: Asked, system: list[Raw], steps: list[Step], hints: Hints) -> Buffer:
    """Return the Messages request.

    A cache write costs more than plain input, so only a prompt that is likely to come again is
    marked for the cache: that of a session's work, or of a loop with tools.
    """
    is_cached = bool(hints.session or asked.tools.definitions) and not hints.request_class
    if is_cached and system:
        system = [*system[:-1], rawjson.edit(system[-1], cache_control=MARKER)]
    fields = {"messages": messages_of(steps, is_cached=is_cached), **options_of(asked)}
    if system:
        fields["system"] = system
    if hints.session:  # OpenAI's cache goes by this, in the form that Claude Code gives it.
        user = rawjson.encode({"session_id": hints.session.hex()})
        fields["metadata"] = {"user_id": user.decode()}
    return rawjson.encode(fields)


def _advice_on_keys(model: str, config: Config) -> str:
    """Return what to tell a client without an Anthropic key, if an upstream then refuses it."""
    entry = config.models.get(public_id(model))
    targets = entry.router.answerers if entry and entry.router else (model,)
    backends = (backend for target in targets for backend in config.chain(target))
    keyless = next((backend for backend in backends if backend.is_passthrough), None)
    if keyless is None:
        return ""
    return (
        f"The upstream `{keyless.upstream.name}` has no key of its own, and of a client's"
        " credentials only an Anthropic API key (sk-ant-api...) is passed on. Set ANTHROPIC_API_KEY"
        " for `shunt codex` or `shunt opencode`, make it the client's API key, or give the"
        " upstream an `auth` in shunt.toml"
    )
