"""Holds all that routing remembers about sessions. No router keeps a table of its own.

A *conversation* is one agent's history under one model id: a session has its main one, and one for
each sub-agent. A `SessionTable` is bounded. Times are those of `clock.now`.

| Table | Written | A reload | Expires | A restart |
|---|---|---|---|---|
| `pins`, `pin_judge_calls` | Before the call | Kept, unless its router was edited | After `session_ttl_seconds` | Keeps the pins of `adaptive` |
| `conversations` | After the answer | Kept | With the cache's life | Kept |
| `hand_pins` | By the user | Kept | At their time, or after an idle day | Kept |
| `project_pins` | By the user | Kept | Never | Kept, in a file of their own |
| `folders` | By a hook or the status line | Kept | Never | Kept |
| `plan_mode` | By a hook, or before the call | Kept | Never | Kept |
| `logins` | After a response that shows who pays | Kept | Never | Kept |
| `subscriptions` | After any response | Kept | At each window's reset | Kept |
| `draws` | Before the call | Kept, unless its targets, weights or seed changed | Never | Forgets |
| `notes` | Before the call | Kept | Never | Keeps those whose text is the config's |
| `overflows`, `refused_media` | After the refusal | Forgets | When the history no longer has the cause | Forgets |
| `failures` | After the refusal | Forgets | With an answer | Forgets |
| `RouterState.handoffs`, `.redos` | Owed before the call, settled after the answer | Forgets | Never | Forgets |
| `RouterState.streaks` | After the verdict | Forgets | After an idle hour | Forgets |
| The rest of `RouterState` | Before the call, or after the verdict | Forgets | Never | Forgets |

What a turn teaches is written only once its answer has come whole, so the retry of a turn that
failed finds things as they were. Pins and counts of judge calls are the exception, because turns
that run at the same time must see them. So is the prompt cache, which an interrupted turn has
written all the same.

`saved` has the form in which tables outlive a restart. Cooldowns, and a session's account in a
pool, are not matters of routing, and are kept by the package `attempts`.

A reload makes a new `State`, which shares the tables that are kept. Turns that are still running
write to the old one, so nothing that an old router decided reaches a new one.
"""  # noqa: E501

import math
import random
from collections import defaultdict
from typing import Self

from msgspec import Struct, field

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Bounded, ModelId, Random
from shunt_trio.cost.prompt_cache import PromptCache
from shunt_trio.cost.subscription import Subscription
from shunt_trio.cost.wallet import LoginKind, Subscriber, Wallet
from shunt_trio.routing.base import (
    Decision,
    Key,
    Note,
    PlacedNote,
    Predictor,
    Tier,
    Turn,
    whole_session,
)
from shunt_trio.routing.state.pins import Pin, Pins
from shunt_trio.routing.state.projects import ProjectPin, ProjectPins
from shunt_trio.routing.state.table import SessionTable
from shunt_trio.wire.needs import media_in

TOLERATED_MISSES = 1
HAND_PIN_IDLE_SECONDS = 86_400


class Conversation(Struct):
    """What is remembered about one agent's history: its prompt cache and its last target."""

    cache: PromptCache = field(default_factory=PromptCache)
    last_target: ModelId | None = None
    size: int = 0  # `Turn.size` of its last answered turn
    misses: int = 0  # bookmarks in a row that did not find their cache

    @property
    def bookmarks_work(self) -> bool:
        """Whether bookmarks can be relied on here, which ends after two misses in a row."""
        return self.misses <= TOLERATED_MISSES


class HandPin(Struct):
    """A tier that the user chose for a session."""

    tier: Tier
    last_turn: float
    until: float | None = None

    def is_live(self, now: float) -> bool:
        """Return whether the pin still holds: its time is not up, and it was used within a day."""
        return now - self.last_turn <= HAND_PIN_IDLE_SECONDS and now < (self.until or math.inf)


class Overflow(Struct, frozen=True):
    """Records that `target` has refused a request of this `Turn.size` as too long."""

    target: ModelId
    size: int


class ErrorStreak(Struct, frozen=True):
    """Counts the temporary errors in a row that `target` has given one conversation."""

    target: ModelId
    count: int
    are_paid_for: bool = False  # The last was an answer that broke off.


class RefusedMedia(Struct, frozen=True):
    """Records that `target` has refused a conversation's images or documents."""

    target: ModelId
    types: frozenset[str]  # of blocks


class KeptNotes(Struct):
    """The notes that have been placed in one conversation, and whether any may have been lost."""

    placed: list[PlacedNote] = []
    is_incomplete: bool = False
    owner: bytes = b""  # a digest of the caller's account or credential


class JudgeCalls(Struct):
    """Counts a conversation's calls to a judge, toward `max_judge_calls`."""

    router: Bounded  # an edit to it starts the count again
    last_turn: float
    made: int = 0
    was_refused: bool = False


class Streak(Struct):
    """Counts a judge's verdicts in a row that a session's work is stuck."""

    last_turn: float
    length: int = 0


class Reviews(Struct):
    """Counts the advisor's reviews in a session: those that were made, and those that failed."""

    taken: int = 0
    failed: int = 0


class Redo(Struct, frozen=True):
    """An advisor's REDO that the executor has yet to answer."""

    history: tuple[int, int]  # the length and fingerprint of the history that it was given for
    note: Note


class Draws:
    """The random numbers of one `random` router.

    The next one is drawn ahead, so that `plan` can read it without changing anything.
    """

    def __init__(self, seed: int | None) -> None:
        self._generator = random.Random(seed)
        self.advance()

    def advance(self) -> None:
        """Draw the next random 64-bit number into `upcoming`."""
        self.upcoming = self._generator.getrandbits(64)


class RouterState:
    """The tables of one `[[models]]` entry that a reload forgets."""

    def __init__(self) -> None:
        self.judge_calls: SessionTable[JudgeCalls] = SessionTable()
        # llm_classifier. The source says whether a verdict chose the target.
        self.judged_targets: SessionTable[Decision] = SessionTable()
        self.streaks: SessionTable[Streak] = SessionTable()  # its escalation mode
        self.judged_tiers: SessionTable[Tier] = SessionTable()  # composite
        self.capable_turns_left: SessionTable[int] = SessionTable()  # composite
        self.reviews: SessionTable[Reviews] = SessionTable()  # advisor
        self.checkpoints: SessionTable[bool] = SessionTable()  # advisor
        self.redos: SessionTable[Redo] = SessionTable()  # advisor
        self.handoffs: SessionTable[bool] = SessionTable()  # plan_execute: True once answered
        self.predicted_targets: SessionTable[ModelId] = SessionTable()  # prefill_router


class State:
    """All of routing's tables. The module's docstring says how long each one lasts."""

    def __init__(self) -> None:
        self.pins = Pins()
        self.pin_judge_calls: SessionTable[JudgeCalls] = SessionTable()
        self.conversations: SessionTable[Conversation] = SessionTable()
        self.draws: dict[ModelId, Draws] = {}
        self.hand_pins: SessionTable[HandPin] = SessionTable()
        self.project_pins = ProjectPins()
        self.folders: SessionTable[list[bytes]] = SessionTable()  # the `lineage` of its folder
        self.plan_mode: SessionTable[bool] = SessionTable()  # as the client's hooks report it
        self.logins: SessionTable[LoginKind] = SessionTable()  # by the digest of a token
        self.subscriptions: SessionTable[Subscription] = SessionTable()  # by upstream and account
        self.notes: SessionTable[KeptNotes] = SessionTable()
        self.overflows: SessionTable[Overflow] = SessionTable()
        self.refused_media: SessionTable[RefusedMedia] = SessionTable()
        self.failures: SessionTable[ErrorStreak] = SessionTable()
        self.routers: defaultdict[ModelId, RouterState] = defaultdict(RouterState)

    def reloaded(self, old: Config, new: Config) -> Self:
        """Return the state for the `new` config, which shares the tables that a reload keeps.

        This state is left unchanged, since the reload may yet be refused.
        """
        state = type(self)()
        state.pins, state.pin_judge_calls = self.pins, self.pin_judge_calls
        state.conversations, state.notes = self.conversations, self.notes
        state.hand_pins, state.plan_mode = self.hand_pins, self.plan_mode
        state.logins, state.subscriptions = self.logins, self.subscriptions
        state.project_pins, state.folders = self.project_pins, self.folders
        state.draws = {m: each for m, each in self.draws.items() if _odds(old, m) == _odds(new, m)}
        return state

    def forget_edited(self, config: Config) -> None:
        """Drop the pins and counts of judge calls whose router has been changed in `config`.

        Call this once `config` is in force. Otherwise undoing an edit would bring old pins back.
        """
        tables = {model.id: model.router for model in config.models.values()}

        def is_current(key: Key, value: Pin | JudgeCalls) -> bool:
            return value.router == tables.get(key.model)

        self.pins.keep_only(is_current)
        self.pin_judge_calls.keep_only(is_current)

    def conversation(self, turn: Turn) -> Conversation:
        """Return the turn's conversation, for reading. An unknown one is blank, and is not
        stored.
        """
        return self.conversations.get(turn.conversation_key) or Conversation()

    def hand_pin(self, session: bytes, now: float) -> HandPin | None:
        """Return the tier that the user chose for the session, or else for its project."""
        pin = self.hand_pins.get(whole_session(session))
        if pin and pin.is_live(now):
            return pin
        project = self.project_pin(session)
        return HandPin(project.tier, now) if project and project.tier else None

    def project_pin(self, session: bytes) -> ProjectPin | None:
        """Return the pin of the session's folder, or of the nearest one above that has a pin."""
        folders = self.folders.get(whole_session(session))
        return self.project_pins.covering(folders) if folders else None

    def login_kind(self, token: bytes) -> LoginKind | None:
        """Return how a Claude login is billed, or None if no answer has shown that yet."""
        return self.logins.get(Key("", token))

    def keep_login_kind(self, token: bytes, kind: LoginKind) -> None:
        """Remember how a Claude login is billed. `token` is a digest."""
        self.logins.put(Key("", token), kind)

    def subscription(self, subscriber: Subscriber) -> Subscription:
        """Return what is known of a subscription's limits, which may be nothing."""
        return self.subscriptions.get(_key_of(subscriber)) or Subscription()

    def keep_subscription(self, subscriber: Subscriber, subscription: Subscription) -> None:
        """Remember a subscription's limits, in place of what was known."""
        self.subscriptions.put(_key_of(subscriber), subscription)

    def forget_refusals(self, turn: Turn, target: ModelId) -> None:
        """Forget those refusals of a conversation that an answer from `target` shows to be over."""
        key = turn.conversation_key
        refused, failures = self.refused_media.get(key), self.failures.get(key)
        if refused and not refused.types & media_in(turn.history.messages):
            self.refused_media.drop(key)
        if not self.too_small_for(turn):
            self.overflows.drop(key)
        if failures and (failures.target == target or failures.are_paid_for):
            self.failures.drop(key)

    def too_small_for(self, turn: Turn) -> ModelId | None:
        """Return the target, if any, that refused this conversation as too long at this size or
        less.
        """
        overflow = self.overflows.get(turn.conversation_key)
        return overflow.target if overflow and turn.size >= overflow.size else None


def _key_of(subscriber: Subscriber) -> Key:
    """Guests are kept apart as sub-agents are, so that none can change or push out the owner's."""
    return Key(subscriber.upstream, subscriber.account, b"guest" if subscriber.is_guest else b"")


def wallet_keys(wallet: Wallet) -> list[Key]:
    """Return the keys under which `wallet` has had something remembered, so it can be saved."""
    return [*(Key("", token) for token in wallet.tokens), *map(_key_of, wallet.subscribers)]


def _odds(config: Config, model: ModelId) -> object:
    """Return the settings of a `random` router that its draws depend on, or None for another."""
    table = config.models[model].router if model in config.models else None
    return (table.targets, table.shares, table.seed) if isinstance(table, Random) else None


class Context(Struct, frozen=True):
    """What a router is built with besides its config table: its id, the config and the state."""

    model: ModelId
    config: Config
    state: State
    predictor: Predictor | None = None  # only a running gateway has one, for a `prefill_router`

    @property
    def own(self) -> RouterState:
        """The tables that belong to this router alone, and that a reload forgets."""
        return self.state.routers[self.model]
