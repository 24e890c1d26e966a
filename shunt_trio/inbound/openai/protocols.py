"""Turns a request of Responses or Chat Completions into a Messages turn.

From here on, routers, budgets, fallback and the ledger treat it like any other. The writer that
comes with it translates the answer back.

These clients often hold an OpenAI key, which must never reach Anthropic. So none of the client's
headers is sent on, except its name and an Anthropic API key.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import public_id
from shunt_trio.inbound.openai import chat_request, responses_request
from shunt_trio.inbound.openai.answer import AnswerWriter
from shunt_trio.inbound.openai.chat_answer import ChatWriter
from shunt_trio.inbound.openai.content import decode, require_utf8, text_blocks
from shunt_trio.inbound.openai.history import Step, marked, messages_of
from shunt_trio.inbound.openai.options import Asked, options_of
from shunt_trio.inbound.openai.reasoning import MAX_REMEMBERED_BYTES, AnswerMemory
from shunt_trio.inbound.openai.responses_answer import ResponsesWriter
from shunt_trio.inbound.openai.sized_cache import SizedCache
from shunt_trio.inbound.protocol import Arrival, Head, Protocol
from shunt_trio.inbound.relayed_responses import is_relayed, relayed
from shunt_trio.upstream.call import MESSAGES
from shunt_trio.upstream.credentials import API_VERSION
from shunt_trio.wire import rawjson
from shunt_trio.wire.clients import CLIENTS, CODEX, OTHER, Client
from shunt_trio.wire.headers import CREDENTIALS, JSON, Headers, bare_credential, find
from shunt_trio.wire.hints import COMPACTION, Hints
from shunt_trio.wire.message import Block, string
from shunt_trio.wire.parse_cache import ParseCache, count_known, split_after
from shunt_trio.wire.request import Buffer, Request, read_object
from shunt_trio.wire.response import ApiError

ANTHROPIC_KEY_PREFIX = b"sk-ant-api"
MAX_KEPT_BYTES = 48 << 20  # of translated histories, for all conversations
MAX_KEPT_HISTORIES = 256  # or short conversations that ended long ago would fill those bytes


class _Kept(NamedTuple):
    """A conversation's last turn."""

    steps: list[Step]
    size: int = 0
    is_being_compacted: bool = False


class _TranslatedProtocol(Protocol):
    """The base of the two protocols that are translated into Messages.

    It keeps the translated history of recent conversations, so that a turn translates only what is
    new.
    """

    def __init__(
        self,
        history_field: str,
        read_fields: Callable[[dict[str, Raw]], Asked],
        read_steps: Callable[[list[Raw], list[Step], Client, AnswerMemory], list[Step]],
        new_writer: Callable[[Asked, AnswerMemory, str], AnswerWriter],
    ) -> None:
        self._history_field = history_field
        self._read_fields = read_fields
        self._read_steps = read_steps
        self._new_writer = new_writer
        self._histories: SizedCache[_Kept] = SizedCache(MAX_KEPT_BYTES, MAX_KEPT_HISTORIES)
        self._answers: SizedCache[bytes] = SizedCache(MAX_REMEMBERED_BYTES)

    def read(self, head: Head, body: Buffer, config: Config, parsed: ParseCache) -> Arrival:
        """Translate a request into a Messages turn, or leave it as it is if it is to be relayed."""
        headers = headers_to_send(head.headers)
        client = next((c for c in CLIENTS if find(head.headers, c.session_header)), OTHER)
        hints = Hints.read(headers).of_client(client, head.headers)
        caller = head.caller(config)
        conversation = (caller, hints.session, hints.agent)
        kept = self._histories.get(conversation) or _Kept([])
        known, fields, body = self._without_known_steps(body, kept.steps)
        if self._is_relayed(fields, config):
            whole = Request.parse(body) if known else Request(fields, body).checked()
            return relayed(head, whole, config)

        require_utf8(fields)
        asked = self._read_fields(fields)
        asked.goes_on_after_pause = bool(find(head.headers, CODEX.metadata_header))
        memory = AnswerMemory(self._answers, conversation, has_session=bool(hints.session))
        steps = known + self._read_steps(asked.items, known, client, memory)
        system = _system(asked, steps[0])
        modes = (step.is_planning for step in reversed(steps) if step.is_planning is not None)
        request_class = hints.class_of(_first_text(system))
        hints = replace(
            hints,
            request_class=request_class,
            is_planning=next(modes, False),
            folder=steps[0].folder,
            compacted=self._keep(conversation, kept, steps, request_class),
        )

        translated = _messages_body(asked, system, steps, hints)
        request = parsed.parse(conversation, translated).as_translated()
        advice = "" if find(headers, b"x-api-key") else _advice_on_keys(request.model, config)
        writer = self._new_writer(asked, memory, advice)
        return Arrival(request, hints, headers, MESSAGES, writer, caller=caller)

    def _is_relayed(self, fields: dict[str, Raw], config: Config) -> bool:
        """Return whether the request goes to its upstream untranslated."""
        return False

    def _without_known_steps(
        self, body: Buffer, earlier: list[Step]
    ) -> tuple[list[Step], dict[str, Raw], Buffer]:
        """Return the steps that are as they were, the fields without them, and the mended body.

        The last step that matches is read again, because the client may have added to it.
        """
        name, texts = self._history_field, [step.text for step in earlier]
        count = max(count_known(body, name, texts) - 1, 0)
        with suppress(ApiError):  # Whatever is odd is left to a reading of the whole body.
            split = split_after(body, name, texts[:count])
            if split:
                return earlier[:count], split.fields | {name: split.new}, body
        return [], *read_object(body)

    def _keep(
        self, conversation: Hashable, kept: _Kept, steps: list[Step], request_class: bytes
    ) -> bool:
        """Remember a turn for the next one. Return whether it is the first after a compaction."""
        if request_class == COMPACTION:
            self._histories.put(conversation, kept._replace(is_being_compacted=True), kept.size)
        if request_class:
            return False
        size = sum([step.size for step in steps])
        self._histories.put(conversation, _Kept(steps, size), size)
        return kept.is_being_compacted and size < kept.size


class ChatCompletions(_TranslatedProtocol):
    """OpenAI's Chat Completions API, which is always translated."""

    def __init__(self) -> None:
        super().__init__("messages", chat_request.read_fields, chat_request.read_steps, ChatWriter)


class Responses(_TranslatedProtocol):
    """OpenAI's Responses API. A request is translated unless its model's upstream speaks it."""

    def __init__(self) -> None:
        reader = responses_request
        super().__init__("input", reader.read_fields, reader.read_steps, ResponsesWriter)

    def _is_relayed(self, fields: dict[str, Raw], config: Config) -> bool:
        """Return whether a request with these `fields` goes to its upstream untranslated."""
        return is_relayed(string(fields.get("model", rawjson.ABSENT)), config)


def headers_to_send(headers: Headers) -> Headers:
    """Return the headers of the Messages request. A Claude login is dropped like any other key."""
    credentials = (bare_credential(value) for name, value in headers if name in CREDENTIALS)
    keys = [(b"x-api-key", key) for key in credentials if key.startswith(ANTHROPIC_KEY_PREFIX)]
    names = [pair for pair in headers if pair[0] == b"user-agent"]
    return [JSON, API_VERSION, *names[:1], *keys[:1]]


def _system(asked: Asked, opening: Step) -> list[Raw]:
    """Return the blocks of the system prompt: the instructions, and the opening system messages."""
    before, after = (
        [rawjson.raw(block) for block in text_blocks(text)] if text else []
        for text in (asked.instructions, asked.format_instructions())
    )
    return [*before, *opening.system, *after]


def _first_text(system: list[Raw]) -> Raw:
    """Return the text of the system prompt's first block as raw JSON, or `ABSENT` if none."""
    return decode(system[0], Block, "system").text if system else rawjson.ABSENT


def _messages_body(asked: Asked, system: list[Raw], steps: list[Step], hints: Hints) -> Buffer:
    """Return the Messages request.

    A cache write costs more than plain input, so only a prompt that is likely to come again is
    marked for the cache: that of a session's work, or of a loop with tools.
    """
    is_cached = bool(hints.session or asked.tools.definitions) and not hints.request_class
    if is_cached and system:
        system = [*system[:-1], marked(system[-1])]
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
