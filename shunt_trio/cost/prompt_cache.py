"""The one model of the prompt cache: what each backend holds of one conversation.

A backend that answers a request keeps the prompt for five minutes or an hour, counted from the
request's start. A later prompt that begins with the same messages reads them at a fraction of the
price. So a conversation leaves *prefixes* behind, on every backend that has served it.

A prefix is known by its length and a fingerprint of its last messages, never by its text. That is
all it takes to tell growth from a rewind or a compaction: after either, the prefixes that the new
history still begins with are found, and the others are not.

Bookmarks, the price of a move, keep-warm, the baseline and replay all ask this object.

The baseline reads the latest prefix that the capable model would hold, and writes the rest. Lest it
invent a saving:

| The real request or answer has | The baseline |
|---|---|
| No two-tier router, or no tools in a side request such as a title | Is its own cost |
| A larger cache read, such as a system prompt that another session wrote | Reads as much |
| Input that a Claude model was not asked to cache | Pays the input price for it |
| A side request with tools, or no session | Has the same tokens, at the capable model's prices |
| A prompt under half the size of the last | Takes it for a compaction |
"""

import zlib
from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.prices import Dollars, price
from shunt_trio.wire.markers import LONG_LIFE, SHORT_LIFE
from shunt_trio.wire.message import THINKING, Message, string
from shunt_trio.wire.usage import Usage

LOOKBACK = 20  # positions, a marker's own included, in which Anthropic looks for a prefix
PREFIXES_KEPT = 16  # for each backend; a rewind past them all counts as a loss of the cache
_FINGERPRINTED_MESSAGES = 3  # an answer, its results, and a system message

Holder = str  # `str` of a backend
# Stands for the capable model, had it served every turn.
_BASELINE: Holder = ""


class Prompt(Struct, frozen=True):
    """A request, as far as a cache is concerned."""

    messages: Sequence[Message]
    at: float
    life: int  # the seconds that its markers ask for
    is_compacted: bool = False  # the client says that the history has just been replaced
    system_note: str = ""  # what the gateway adds to `system`, which comes before any message


class Prefix(Struct, frozen=True, gc=False):
    length: int  # in messages
    fingerprint: int
    note_fingerprint: int
    tokens: int
    at: float
    life: int

    def is_warm(self, now: float) -> bool:
        return now - self.at <= self.life

    def begins(self, prompt: Prompt) -> bool:
        return (
            self.length <= len(prompt.messages)
            and self.note_fingerprint == _text_fingerprint(prompt.system_note)
            and self.fingerprint == fingerprint(prompt.messages, self.length)
        )

    def is_within_lookback(self, prompt: Prompt) -> bool:
        """Whether a marker on the last message finds it. Parallel calls or results count once."""
        types = (b.type for message in prompt.messages[self.length :] for b in message.blocks)
        positions = sum(
            1 if type in ("tool_use", "tool_result") else len(list(run))
            for type, run in groupby(types)
        )
        return positions < LOOKBACK


class PromptCache(Struct):
    prefixes: dict[Holder, list[Prefix]] = {}  # the newest last
    latest: Holder | None = None  # who served the last turn

    def __post_init__(self) -> None:
        """A saved cache that does not hold together is forgotten."""
        if self.latest is not None and not self.prefixes.get(self.latest):
            raise ValueError("the last turn left no prefix")

    def find(self, backend: Backend, prompt: Prompt) -> Prefix | None:
        """The newest prefix of `prompt` that `backend` still holds."""
        return self._find(str(backend), prompt)

    def left_behind(self, backend: Backend, prompt: Prompt) -> Prefix | None:
        """The same, unless it is the last turn's prompt, which the client's own marker finds."""
        if self.latest == str(backend):
            last = self.prefixes[self.latest][-1]
            if last.note_fingerprint == _text_fingerprint(prompt.system_note):
                return None
        return self.find(backend, prompt)

    def last_tokens(self, backend: Backend, now: float) -> int:
        """The size of the last prompt that `backend` still holds, whatever its messages were."""
        prefixes = self.prefixes.get(str(backend), ())
        return prefixes[-1].tokens if prefixes and prefixes[-1].is_warm(now) else 0

    def has_expired(self, now: float) -> bool:
        """Whether the conversation has idled for longer than its last prompt was kept."""
        return self.latest is not None and not self.prefixes[self.latest][-1].is_warm(now)

    def is_cold(self, prompt: Prompt) -> bool:
        """Whether `prompt` would be written whole, even where the last turn was served."""
        return self.latest is None or self._find(self.latest, prompt) is None

    @property
    def size(self) -> int:
        """In tokens, of the last prompt."""
        return self.prefixes[self.latest][-1].tokens if self.latest else 0

    @property
    def life(self) -> int:
        return self.prefixes[self.latest][-1].life if self.latest else SHORT_LIFE

    def renew(self, at: float) -> None:
        """The last prompt has been read again, as keep-warm does."""
        for name in (self.latest, _BASELINE) if self.latest else ():
            self.prefixes[name][-1] = replace(self.prefixes[name][-1], at=at)

    def write(self, backend: Backend, prompt: Prompt, usage: Usage) -> None:
        """`backend` has answered `prompt` in full."""
        life, kept = self._life(prompt, usage), {}
        for name, prefixes in () if prompt.is_compacted else self.prefixes.items():
            if warm := [prefix for prefix in prefixes if prefix.is_warm(prompt.at)]:
                kept[name] = warm
        self.prefixes, self.latest = kept, str(backend)
        length = len(prompt.messages)
        known_by = fingerprint(prompt.messages, length)
        for name, note in ((self.latest, prompt.system_note), (_BASELINE, "")):
            prefix = Prefix(
                length, known_by, _text_fingerprint(note), usage.prompt, prompt.at, life
            )
            kept[name] = [*kept.get(name, ())[1 - PREFIXES_KEPT :], prefix]

    def baseline(self, capable: Backend, backend: Backend, prompt: Prompt, usage: Usage) -> Usage:
        """What `usage` would have been, had `capable` served every turn. Ask before `write`."""
        prefix = self._find(_BASELINE, replace(prompt, system_note=""))
        if str(backend) == str(capable) and self.find(backend, prompt) == prefix:
            return usage
        # If the prompt has halved, the client has cut the history in a way that we did not see.
        cached = prefix.tokens if prefix and prefix.tokens <= 2 * usage.prompt else 0
        # What this backend really read from its cache, or was not asked to cache, would have
        # been so on the capable one too. To ignore that would invent a saving.
        uncached = usage.input if backend.is_claude else 0
        cached = min(max(cached, usage.cache_read), usage.prompt - uncached)
        return with_cached(usage, cached, self._life(prompt, usage), uncached)

    def _find(self, name: Holder, prompt: Prompt) -> Prefix | None:
        held = () if prompt.is_compacted else reversed(self.prefixes.get(name, ()))
        return next((p for p in held if p.is_warm(prompt.at) and p.begins(prompt)), None)

    def _life(self, prompt: Prompt, usage: Usage) -> int:
        """A provider may grant less than the markers ask for, and the answer says what it wrote."""
        if usage.cache_creation_1h is None:
            return prompt.life
        if usage.cache_creation:
            return LONG_LIFE if usage.cache_creation_1h == usage.cache_creation else SHORT_LIFE
        return self.life if self.latest else prompt.life


def input_cost(backend: Backend, tokens: int, cached: int, life: int) -> Dollars:
    """Of a prompt of which `backend` holds `cached` tokens, and is to keep the rest."""
    return price(backend.prices, with_cached(Usage(tokens), min(cached, tokens), life), life)


def with_cached(usage: Usage, cached: int, life: int, uncached: int = 0) -> Usage:
    """`usage`, had `cached` tokens been read and the rest written, but for `uncached`."""
    written = usage.prompt - cached - uncached
    return replace(
        usage,
        input=uncached,
        cache_read=cached,
        cache_creation=written,
        cache_creation_1h=written if life == LONG_LIFE else 0,
    )


def fingerprint(messages: Sequence[Message], length: int) -> int:
    """Of the first `length` messages. Moved markers and dropped thinking do not change it."""
    last = messages[max(length - _FINGERPRINTED_MESSAGES, 0) : length]
    blocks = (block for message in last for block in message.blocks if block.type not in THINKING)
    return _text_fingerprint("\0".join([b.id or b.tool_use_id or string(b.text) for b in blocks]))


def _text_fingerprint(text: str) -> int:
    return zlib.crc32(text.encode())
