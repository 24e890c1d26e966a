"""Defines what a router is given, and what it gives back.

A router works in two steps, so that admission can come between them. `plan` reads the `Turn` and
names every model that it may call. Only then does the plan's `settle` ask a judge, write a pin and
give the `Decision`.
"""

from collections.abc import Awaitable, Callable, Iterable
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple, Protocol, Self

from msgspec import Struct

from shunt_trio.config.resolved import Backend, Chain, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.cost.prompt_cache import Prompt
from shunt_trio.cost.wallet import Wallet
from shunt_trio.wire.facts import Facts
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.hints import Hints, account_of
from shunt_trio.wire.markers import cache_life
from shunt_trio.wire.message import History, Message, result_ids
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import Response


class Tier(StrEnum):
    """One of a router's two targets: the stronger model, or the cheaper one."""

    CAPABLE = auto()
    EFFICIENT = auto()

    def of(self, tiers: Tiers) -> ModelId:
        """Return the model id that this tier stands for among `tiers`."""
        return tiers.capable if self is Tier.CAPABLE else tiers.efficient


class Source(StrEnum):
    """The reason why a target was chosen. `report/words.py` puts each one into words."""

    OVERRIDE = auto()
    DIMENSIONS = auto()
    NO_SIGNAL = auto()
    FALL_OPEN = auto()
    STICKY = auto()
    CAPABLE_HOLD = auto()
    SETTLED = auto()
    CACHE_COLD = auto()
    ASKED = auto()
    ON_PACE = auto()
    OFF_PACE = auto()
    NEAR_LIMIT = auto()
    PINNED = auto()
    JUDGE = "llm-classifier"
    CLASSIFIER_RETAINED = auto()
    CLASSIFIER_FAIL_OPEN = auto()
    CLASSIFIER_DEFAULT = auto()
    ESCALATION_WEAK = auto()
    ESCALATION_LATCH = auto()
    ESCALATION_FALLBACK = auto()
    ADVISOR_PASS = auto()
    ADVISOR_APPROVE = auto()
    ADVISOR_REDO = auto()
    ADVISOR_EXHAUSTED = auto()
    ADVISOR_FAIL_OPEN = auto()
    GATED_ERROR = auto()
    PLANNING = auto()
    HANDOFF = auto()
    EXECUTING = auto()
    RANDOM = auto()
    RANDOM_SESSION = auto()
    CONDITIONAL = auto()
    CONDITIONAL_DEFAULT = auto()
    PREFILL = auto()
    PREFILL_FAIL_OPEN = auto()
    PREFILL_DEFAULT = auto()
    SUBAGENT = auto()
    SUBAGENT_TYPE = auto()
    NOOP = auto()
    SIDE_REQUEST = auto()
    CONTEXT_WINDOW = auto()
    FALLBACK = auto()

    @property
    def is_evidence(self) -> bool:
        """Whether the turn's own signals were strong enough to decide it."""
        return self is Source.OVERRIDE or self is Source.DIMENSIONS


class Release(StrEnum):
    """What must happen before a conversation that is staying on its tier can move."""

    CLEAN_BATCHES = auto()
    NEXT_PROMPT = auto()  # no sooner than that
    CLEAN_PROMPT = auto()  # at the latest, a prompt that follows a batch without a failure
    COLD_CACHE = auto()
    EVIDENCE = auto()


class Outcome(StrEnum):
    """How a turn's call to its judge ended, or why no call was made."""

    DECIDED = auto()
    RETAINED = auto()
    TIMEOUT = auto()
    OVERSIZED = auto()
    UPSTREAM_ERROR = auto()
    INVALID_REPLY = auto()
    TRANSLATION_FAILED = auto()
    BUDGET_EXHAUSTED = auto()


def tools_called_in(messages: Iterable[Message]) -> set[str]:
    """Return the names of all the tools that are called in `messages`."""
    blocks = (block for message in messages for block in message.blocks)
    return {block.name or "" for block in blocks if block.type == "tool_use"}


class Key(NamedTuple):
    """The key of a row in routing's tables: a model id, a session and, for a sub-agent, its id."""

    model: str
    session: bytes  # a digest, as is `agent`: raw ids are never kept
    agent: bytes = b""


class Note(Struct, frozen=True):
    """Text that a router adds to a request. `notes.py` says where it goes, and for how long."""

    text: str
    is_for_system: bool = False
    discarded: str | None = None  # an answer that the client never saw, and that `text` replies to


class PlacedNote(Struct):
    """A note with its place in a conversation, so that later requests get it in the same place.

    It follows the first `length` messages, in any history whose start has this `fingerprint`.
    """

    length: int
    fingerprint: int
    note: Note
    answer: int | None = None  # the fingerprint up to the answer that followed, once we see it


class Turn:
    """One request as routers see it: its body, who sent it, when, and who would pay.

    It is built whole, and afterwards only its `facts` grow.
    """

    def __init__(
        self,
        model: ModelId,
        hints: Hints,
        request: Request,
        now: float,
        wallet: Wallet,
        *,
        unix_time: float | None = None,
        headers: Headers | None = None,
        is_probe: bool = False,
        is_side: bool | None = None,
    ) -> None:
        """Unless `is_side` is given, the hints and the request say whether it is a side request."""
        self.model = model
        self.hints = hints
        self.request = request
        self.now = now
        self.wallet = wallet
        # For the time of day. Unlike `now`, it follows a clock that is set.
        self.unix_time = now if unix_time is None else unix_time
        self.headers = headers or []
        self.is_probe = is_probe  # It asks only for a count of its tokens.
        # It is no step of the work, but a title, a suggestion or a summary.
        if is_side is None:
            is_side = not is_probe and hints.is_side(request)
        self.is_side = is_side
        self.facts: Facts = []
        self.is_nameless_child = hints.delegated and not hints.agent
        self.key = Key(model, hints.session, hints.agent) if hints.session else None
        # Children without an id share a conversation that is not their parent's.
        agent = b"?" if self.is_nameless_child else hints.agent
        self.conversation_key = self.key and Key(model, hints.session, agent)
        self.history_key = self.key and Key("", hints.session, agent)  # under any model id

    def as_probe(self) -> "Turn":
        """Return a copy of the turn that is marked as a probe, so that routing it stores
        nothing.
        """
        return Turn(
            self.model,
            self.hints,
            self.request,
            self.now,
            self.wallet,
            unix_time=self.unix_time,
            headers=self.headers,
            is_probe=True,
        )

    @cached_property
    def history(self) -> History:
        """The request's messages, with ways to find its latest prompts and tool results."""
        return History(self.request.messages, self.request.found(result_ids))

    @cached_property
    def tools_called(self) -> set[str]:
        """The names of all the tools that have been called in the conversation."""
        return tools_called_in(self.history.messages)

    @cached_property
    def cache_life(self) -> int:
        """The seconds for which the request asks that its prompt be cached."""
        return cache_life(self.request)

    @cached_property
    def prompt(self) -> Prompt:
        """The request as the model of the prompt cache sees it."""
        return Prompt(self.history.messages, self.now, self.cache_life, self.hints.compacted)

    @cached_property
    def size(self) -> int:
        """A rough count of the request's tokens, at four bytes each."""
        return self.request.size // 4

    @cached_property
    def account(self) -> bytes:
        """A digest of the account that the request's metadata names, or empty if it names none."""
        return account_of(self.request)

    @property
    def session_key(self) -> Key | None:
        """The key that a session's main agent and its sub-agents share, or None without a
        session.
        """
        return self.key and self.key._replace(agent=b"")


def whole_session(session: bytes) -> Key | None:
    """Return the key for state that covers a session under every model id and every agent.

    Return None if `session` is empty.
    """
    return Key("", session) if session else None


class Decision(Struct, frozen=True):
    """Which target is to serve a turn, and why."""

    target: ModelId
    source: Source | None  # None where no router chose: a probe, or a request for a plain id
    note: Note | None = None
    thinking_as_text: bool = False  # show earlier thinking as text, on this turn alone
    answer: Response | None = None  # to give without calling the target (again)
    has_failed: bool = False  # `answer` is the target's error, so the other tier may stand in
    on_answer: Callable[[], object] | None = None  # called once an answer has come whole
    backend: Backend | None = None  # If given, it alone serves the turn, whatever `target` is.

    def chain(self, config: Config) -> Chain:
        """Return the backends that may serve the turn, in failover order."""
        return (self.backend,) if self.backend else config.chain(self.target)

    def moved_to(self, other: ModelId, reason: Source) -> "Decision":
        """Return a decision that hands the turn to the `other` target, keeping the router's
        note.
        """
        return Decision(other, reason, self.note, on_answer=self.on_answer)


class Bounds(Struct, frozen=True):
    """The limits on time and on the answer's size, for a judge call or a held turn."""

    seconds: float
    max_bytes: int
    idle_seconds: float = float("inf")


class HeldAnswer(Struct, frozen=True):
    """A complete answer, or an error, that is kept back from the client until it is judged."""

    response: Response
    message: Message | None = None  # None for an error
    stop_reason: str | None = None
    is_too_long: bool = False  # The error says that the prompt does not fit.


class Models(Protocol):
    """The way in which a router calls models while it settles a plan."""

    def is_unusable(self, target: ModelId, tiers: Tiers) -> bool:
        """Return whether `target` is already known to fail, so that the other tier must serve."""

    async def ask(self, judge: ModelId, request: Request, bounds: Bounds) -> str | Outcome:
        """Send `request` to the `judge`, and return its reply's text or the way the call failed."""

    async def hold(self, target: ModelId, bounds: Bounds) -> HeldAnswer | None:
        """Send the client's request to `target`, and return the answer without relaying it.

        Return None if the answer broke off or exceeded `bounds`.
        """


class Predictor(Protocol):
    """A local model that rates how well each target would do on a prompt."""

    async def predict(self, prompt: str) -> list[float] | str:
        """Return each target's chance of success, or a phrase that says why the model failed."""


class Plan(Struct, frozen=True):
    """A router's first step: the models that a turn may call, and how to reach a decision.

    Making a plan changes nothing. `settle` is called only once the caller has been admitted.
    """

    target: ModelId  # the answer if nobody is asked; a probe stops here
    reaches: tuple[ModelId, ...]  # every id that settling may call; admission checks these
    settle: Callable[[Models], Awaitable[Decision]]  # asks the judge if need be
    answer: Response | None = None  # for a probe that needs no upstream
    settles_probes: bool = False  # a probe does not stop at `target`, as asking costs no money
    backend: Backend | None = None  # If given, only this is called, whatever `reaches` says.

    @classmethod
    def fixed(cls, decision: Decision, on_settle: Callable[[], object] = lambda: None) -> Self:
        """Return a plan for a decision that is already made. `on_settle` runs after admission."""

        async def settle(models: Models) -> Decision:
            on_settle()
            return decision

        return cls(
            decision.target, (decision.target,), settle, decision.answer, backend=decision.backend
        )


class Router(Protocol):
    """Chooses a target for each turn that is addressed to one model id."""

    @property
    def default(self) -> Decision:
        """The decision that is shown when there is no request to judge, as in `/routes`."""

    def plan(self, turn: Turn) -> Plan:
        """Return a plan for the turn, without calling any model or changing any state."""
