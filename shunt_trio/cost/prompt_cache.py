"""The one model of the prompt cache: what each backend holds of one conversation.

A backend that accepts a request keeps the prompt for five minutes or an hour, counted from the
request's start. A later prompt that begins with the same messages reads them at a fraction of the
price. So a conversation leaves *prefixes* behind, on every backend that has served it.

A prefix is known by its length and a fingerprint of its last messages, never by its text. That is
all it takes to tell growth from a rewind or a compaction: after either, the prefixes that the new
history still begins with are found, and the others are not.

Bookmarks, the price of a move, keep-warm, the causes of misses, estimates of unreported use, the
baseline and replay all ask this model. It knows every conversation, whether it is routed or not.

The *baseline* is what a turn would have cost if the capable model had served every turn. It reads
the latest prefix that the capable model would hold, and writes the rest. These rules keep it from
inventing a saving:

| The real request or answer has | The baseline |
|---|---|
| No two-tier router, or no tools in a side request such as a title | Is its own cost |
| A larger cache read, such as a system prompt that another session wrote | Reads as much |
| Input that a Claude model was not asked to cache | Pays the input price for it |
| A side request with tools, or no session | Has the same tokens, at the capable model's prices |
| A prompt under half the size of the last | Takes it for a compaction |
"""

import zlib
from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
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

Holder = str  # the `id` of a backend: "MODEL at UPSTREAM"
# Stands for the capable model, had it served every turn.
_BASELINE: Holder = ""


class NotKept(StrEnum):
    """Why keep-warm sent no refresh for a prefix, or no further one."""

    # It does not apply to the conversation.
    TURNED_OFF = auto()
    OTHER_CLIENT = auto()  # only Claude Code's conversations are kept warm
    NOT_CLAUDE = auto()
    LOGIN = auto()  # the gateway sends no request of its own with a login
    GUEST = auto()
    NOTHING_CACHED = auto()
    LONG_LIFE = auto()  # the one-hour cache
    UNPRICED = auto()
    UNATTENDED = auto()  # a sub-agent or a `-p` run that has given its final answer
    UNSUPPORTED_REQUEST = auto()  # the API would refuse it with `max_tokens: 0`
    # It stopped.
    HORIZON = auto()  # further refreshes do not pay, going by the user's pauses
    TOO_LATE = auto()  # a turn was still running when the refresh was due
    SLEPT = auto()
    RESTARTED = auto()
    SESSION_ENDED = auto()
    COMPACTED = auto()
    BUDGET = auto()
    ELSEWHERE = auto()  # the next turn would have tried another backend or account first
    RELOADED = auto()  # a reload took away the upstream, its key or the caller's token
    NO_ROOM = auto()  # too many conversations were being kept warm
    FAILED = auto()  # refreshes met errors until it was too late
    MISSED = auto()  # a refresh did not just read the cache
    SUSPENDED = auto()  # for this backend, after refreshes had missed


class Prompt(Struct, frozen=True):
    """The parts of a request that decide what it reads from a cache and writes to it."""

    messages: Sequence[Message]
    at: float
    life: int  # the seconds that its markers ask for
    is_compacted: bool = False  # the client says that the history has just been replaced
    system_note: str = ""  # what the gateway adds to `system`, which comes before any message
    _fingerprints: dict[int, int] = {}  # by length; one turn asks for the same several times

    def fingerprint(self, length: int) -> int:
        """Return the fingerprint of the first `length` messages."""
        if length not in self._fingerprints:
            self._fingerprints[length] = fingerprint(self.messages, length)
        return self._fingerprints[length]


class Prefix(Struct, frozen=True, gc=False):
    """The prompt of one turn, as a backend has it cached."""

    length: int  # in messages
    fingerprint: int
    note_fingerprint: int
    tokens: int  # of the whole prompt
    at: float  # the start of the turn, or of the last refresh since
    life: int
    uncached: int = 0  # the tokens that the backend did not keep, such as those after the marker
    refreshes: int = 0
    prolonged: float = 0.0  # the seconds by which refreshes have moved `at`

    @property
    def cached(self) -> int:
        """The tokens that the next turn can read."""
        return self.tokens - self.uncached

    @property
    def written_at(self) -> float:
        """The start of the turn that left this prefix."""
        return self.at - self.prolonged

    def is_warm(self, now: float) -> bool:
        """Return whether the backend still has this prefix in its cache at `now`."""
        return now - self.at <= self.life

    def begins(self, prompt: Prompt) -> bool:
        """Return whether `prompt` starts with this prefix."""
        return (
            self.length <= len(prompt.messages)
            and self.note_fingerprint == _text_fingerprint(prompt.system_note)
            and self.fingerprint == prompt.fingerprint(self.length)
        )

    def is_within_lookback(self, prompt: Prompt) -> bool:
        """Return whether a marker at the end of `prompt` is near enough to find this prefix."""
        added = prompt.messages[self.length :]
        return positions(block.type for message in added for block in message.blocks) < LOOKBACK


class LastTurn(Struct, frozen=True, gc=False):
    """What a conversation's last turn left in the cache, and where."""

    holder: Holder
    prefix: Prefix
    not_kept: NotKept | None

    @property
    def model(self) -> str:
        """The model that answered, by the id that its upstream knows."""
        return self.holder.partition(" at ")[0]

    @property
    def upstream(self) -> str:
        """The name of the upstream that answered."""
        return self.holder.partition(" at ")[2]


class PromptCache(Struct):
    """The prefixes that one conversation has left on each backend."""

    prefixes: dict[Holder, list[Prefix]] = {}  # the newest last
    latest: Holder | None = None  # who served the last turn
    not_kept: NotKept | None = None  # why keep-warm is not refreshing the last turn's prefix

    def __post_init__(self) -> None:
        """Refuse a saved cache that does not hold together, so that it is forgotten."""
        if self.latest is not None and not self.prefixes.get(self.latest):
            raise ValueError("the last turn left no prefix")

    @property
    def last_turn(self) -> LastTurn | None:
        """What the last turn left, warm or not. None before the conversation's first answer."""
        if self.latest is None:
            return None
        return LastTurn(self.latest, self.prefixes[self.latest][-1], self.not_kept)

    def find(self, backend: Backend, prompt: Prompt) -> Prefix | None:
        """Return the newest prefix of `prompt` that `backend` still holds."""
        return self._find(backend.id, prompt)

    def left_behind(self, backend: Backend, prompt: Prompt) -> Prefix | None:
        """Return a cached prefix of `prompt` on `backend` that is older than the last turn's.

        Such a prefix may need a bookmark to be found. The result is None if there is no such
        prefix.
        """
        if self.latest == backend.id:
            last = self.prefixes[self.latest][-1]
            if last.note_fingerprint == _text_fingerprint(prompt.system_note):
                return None
        return self.find(backend, prompt)

    def last_tokens(self, backend: Backend, now: float) -> int:
        """Return the size of the last prompt that `backend` still holds, whatever was in it."""
        prefixes = self.prefixes.get(backend.id, ())
        return prefixes[-1].tokens if prefixes and prefixes[-1].is_warm(now) else 0

    def has_expired(self, now: float) -> bool:
        """Return whether the conversation has idled for longer than its last prompt was kept."""
        return self.latest is not None and not self.prefixes[self.latest][-1].is_warm(now)

    def is_cold(self, prompt: Prompt) -> bool:
        """Return whether `prompt` would be written whole, even where the last turn was served."""
        return self.latest is None or self._find(self.latest, prompt) is None

    @property
    def size(self) -> int:
        """The number of tokens in the last turn's prompt, or 0 if there has been no turn."""
        return self.prefixes[self.latest][-1].tokens if self.latest else 0

    @property
    def life(self) -> int:
        """The seconds for which the last prompt is kept."""
        return self.prefixes[self.latest][-1].life if self.latest else SHORT_LIFE

    def renew(self, prefix: Prefix, at: float) -> Prefix:
        """Note that a refresh has read `prefix` again, and return the prefix as it now is.

        The baseline is renewed with it, since keep-warm needs no router.
        """
        prolonged = prefix.prolonged + at - prefix.at
        renewed = replace(prefix, at=at, refreshes=prefix.refreshes + 1, prolonged=prolonged)
        for prefixes in self.prefixes.values():
            for index, each in enumerate(prefixes):
                if (each.at, each.fingerprint) == (prefix.at, prefix.fingerprint):
                    prefixes[index] = replace(renewed, note_fingerprint=each.note_fingerprint)
        return renewed

    def write(self, backend: Backend, prompt: Prompt, usage: Usage) -> Prefix:
        """Note that `backend` has accepted `prompt`, and return the prefix that it now holds."""
        length = len(prompt.messages)
        prefix = Prefix(
            length,
            prompt.fingerprint(length),
            _text_fingerprint(prompt.system_note),
            usage.prompt,
            prompt.at,
            self._life(prompt, usage),
            _uncached(backend, usage),
        )
        kept = {}
        for name, prefixes in () if prompt.is_compacted else self.prefixes.items():
            warm = [each for each in prefixes if each.is_warm(prompt.at)]
            if warm:
                kept[name] = warm
        without_note = replace(prefix, note_fingerprint=_text_fingerprint(""))
        for name, newest in ((backend.id, prefix), (_BASELINE, without_note)):
            kept[name] = [*kept.get(name, ())[1 - PREFIXES_KEPT :], newest]
        self.prefixes, self.latest, self.not_kept = kept, backend.id, None
        return prefix

    def baseline(self, capable: Backend, backend: Backend, prompt: Prompt, usage: Usage) -> Usage:
        """Return what `usage` would be, had `capable` served every turn. Ask before `write`."""
        prefix = self._find(_BASELINE, replace(prompt, system_note=""))
        if backend.id == capable.id and self.find(backend, prompt) == prefix:
            return usage
        # If the prompt has halved, the client has cut the history in a way that we did not see.
        cached = prefix.tokens if prefix and prefix.tokens <= 2 * usage.prompt else 0
        # What this backend really read from its cache, or was not asked to cache, would have
        # been so on the capable one too. To ignore that would invent a saving.
        uncached = usage.input if backend.is_claude else 0
        cached = min(max(cached, usage.cache_read), usage.prompt - uncached)
        return with_cached(usage, cached, self._life(prompt, usage), uncached)

    def _find(self, name: Holder, prompt: Prompt) -> Prefix | None:
        """Return the newest unexpired prefix of `prompt` that the holder `name` has."""
        for prefix in () if prompt.is_compacted else reversed(self.prefixes.get(name, ())):
            if prefix.is_warm(prompt.at) and prefix.begins(prompt):
                return prefix
        return None

    def _life(self, prompt: Prompt, usage: Usage) -> int:
        """Return the life that the answer reports, which may be less than the markers asked for."""
        if usage.cache_creation_1h is None:
            return prompt.life
        if usage.cache_creation:
            return LONG_LIFE if usage.cache_creation_1h == usage.cache_creation else SHORT_LIFE
        return self.life if self.latest else prompt.life


def is_prompt_reported(usage: Usage) -> bool:
    """Return whether the prompt's counts are the provider's own.

    An estimate never has cache writes.
    """
    has_writes = usage.cache_creation > 0 or usage.cache_creation_1h is not None
    return has_writes or not usage.is_estimate


def _uncached(backend: Backend, usage: Usage) -> int:
    """Return the tokens of a prompt that the next turn cannot expect to read.

    Claude reports what it writes. Other providers cache a whole prompt unasked or not at all, and
    only a price for reads, or a read, shows which.
    """
    if not is_prompt_reported(usage):
        return usage.prompt
    if backend.is_claude or usage.cache_creation:
        return usage.input
    has_read_price = backend.prices is not None and backend.prices.cache_read_price is not None
    return 0 if has_read_price or usage.cache_read else usage.prompt


def positions(block_types: Iterable[str]) -> int:
    """Return how many positions of the provider's lookback a run of blocks takes up.

    Each block takes one, except that parallel tool calls, or their results, take one together.
    """
    return sum(
        1 if type in ("tool_use", "tool_result") else len(list(run))
        for type, run in groupby(block_types)
    )


def input_cost(backend: Backend, tokens: int, cached: int, life: int) -> Dollars:
    """Return the price of a prompt of which `backend` reads `cached` tokens and writes the rest."""
    return price(backend.prices, with_cached(Usage(tokens), min(cached, tokens), life), life)


def with_cached(usage: Usage, cached: int, life: int, uncached: int = 0) -> Usage:
    """Return `usage` as if `cached` tokens were read, and the rest written but for `uncached`."""
    written = usage.prompt - cached - uncached
    return replace(
        usage,
        input=uncached,
        cache_read=cached,
        cache_creation=written,
        cache_creation_1h=written if life == LONG_LIFE else 0,
    )


def fingerprint(messages: Sequence[Message], length: int) -> int:
    """Return a checksum that tells the first `length` messages from those of another history.

    Moved markers and dropped thinking do not change it.
    """
    last = messages[max(length - _FINGERPRINTED_MESSAGES, 0) : length]
    blocks = (block for message in last for block in message.blocks if block.type not in THINKING)
    return _text_fingerprint("\0".join([b.id or b.tool_use_id or string(b.text) for b in blocks]))


def _text_fingerprint(text: str) -> int:
    """Return a checksum of `text`, by which a change is noticed without keeping the text."""
    return zlib.crc32(text.encode())
