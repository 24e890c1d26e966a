"""When a turn goes to the other tier of its router, because the chosen one cannot serve it.

| The chosen tier ends with | The other tier is tried |
|---|---|
| A prompt that is too long | If its window may be larger; and first, while requests stay that large |
| A refusal of an image or a document | At once; and first, while the history holds such media |
| A refusal that will last | At once; and first, during the cooldown |
| A prompt that was flagged, or a used-up budget | At once, for this turn alone |
| An error that may pass | At the third in a row. Until then a retry is cheaper than a new cache |
| An answer that broke off, and so is paid for | Never in the same turn; but first, after two in a row |
| A refusal of the caller's own credential, or of one that both tiers use | Never |
| Anything else | Never |

A turn that needs what the chosen tier is known to lack, such as a web search, starts on the other.

No pin changes, so a session is back on its own tier as soon as that can serve it.
"""  # noqa: E501

from collections.abc import Sequence
from typing import NamedTuple

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.routing.base import Source, Turn
from shunt_trio.routing.state import ErrorStreak, Overflow, RefusedMedia, State
from shunt_trio.upstream.failures import Concern, Failure, Kind
from shunt_trio.wire.needs import TOOLS, Need, media_in, tools_in

FAILURES_IN_A_ROW = 3


class Failed(NamedTuple):
    """A failure, and the backend whose it is."""

    backend: Backend
    failure: Failure


class OtherTier:
    """The rules above, for one turn. What they remember of its conversation is in `state`."""

    def __init__(self, turn: Turn, tiers: Tiers, config: Config, state: State) -> None:
        self._turn = turn
        self._tiers = tiers
        self._config = config
        self._state = state

    def reason_to_avoid(self, target: ModelId, *, is_cooling: bool) -> Source | None:
        """Why not even to try `target`: it lacks something, or an earlier failure still holds."""
        turn, state = self._turn, self._state
        lacking, lacking_there = self._lacking(target)
        if (lacking ^ lacking_there) & TOOLS:  # Only one of them can serve the turn at all.
            return Source.FALLBACK if lacking & TOOLS else None
        if lacking > lacking_there:
            return Source.FALLBACK
        if state.too_small_for(turn) == target and has_roomier(self._config, self._tiers, target):
            return Source.CONTEXT_WINDOW
        failures = state.failures.get(turn.conversation_key)
        keeps_breaking = failures and failures.target == target and failures.are_paid_for
        if is_cooling or (failures and keeps_breaking and failures.count >= FAILURES_IN_A_ROW - 1):
            return Source.FALLBACK
        refused = state.refused_media.get(turn.conversation_key)
        if refused and refused.target == target and refused.types & media_in(turn.history.messages):
            return Source.FALLBACK
        return None

    def reason_to_leave(
        self, target: ModelId, last_word: Failed, all_failed: Sequence[Failed]
    ) -> Source | None:
        """Take note that `target` has failed, and give the reason to try the other tier, if any.

        `last_word` is the one of `all_failed` that the client would be told of.
        """
        turn, state, failure = self._turn, self._state, last_word.failure
        key = None if turn.is_side else turn.conversation_key  # A side request changes nothing.
        if self._lacking(target)[1] & TOOLS:
            return None
        if failure.kind is Kind.TOO_LONG:
            if not has_roomier(self._config, self._tiers, target):
                return None
            state.overflows.put(key, Overflow(target, turn.size))
            return Source.CONTEXT_WINDOW
        if failure.media:
            state.refused_media.put(key, RefusedMedia(target, failure.media))
            return Source.FALLBACK
        if failure.kind is Kind.INVALID or _is_for_the_client_to_mend(last_word, turn):
            return None
        if any(each.failure.may_pass for each in all_failed):  # Then so may the tier's as a whole.
            return self._count(target, is_paid_for=failure.is_paid_for)
        if failure.kind is Kind.NOT_FOUND or self._holds_for_both(target, last_word):
            return None
        return Source.FALLBACK

    def both_failed(self) -> None:
        """Forget a refusal of media. The fault is the file's, as with too large an image."""
        if not self._turn.is_side:
            self._state.refused_media.drop(self._turn.conversation_key)

    def _count(self, target: ModelId, *, is_paid_for: bool) -> Source | None:
        """Count an error that may pass. Give the reason to leave if there have been enough."""
        turn, table = self._turn, self._state.failures
        earlier = table.get(turn.conversation_key)
        count = earlier.count + 1 if earlier and earlier.target == target else 1
        # A compaction's failures count too: the work cannot go on without it.
        if not turn.is_side or turn.hints.request_class == b"compaction":
            table.put(turn.conversation_key, ErrorStreak(target, count, is_paid_for))
        return Source.FALLBACK if count >= FAILURES_IN_A_ROW and not is_paid_for else None

    def _lacking(self, target: ModelId) -> tuple[frozenset[Need], frozenset[Need]]:
        """What the turn needs and no backend has, for `target` and for the other tier.

        Where they lack the same there is nothing to choose by, and the request is not read.
        """
        here, there = (
            frozenset.intersection(*[backend.lacks for backend in self._config.chain(each)])
            for each in (target, self._tiers.other(target))
        )
        if here == there:
            return frozenset(), frozenset()
        needs = tools_in(self._turn.request) | media_in(self._turn.history.messages)
        return here & needs, there & needs

    def _holds_for_both(self, target: ModelId, failed: Failed) -> bool:
        """Whether it is the credential that was refused, and the other tier has only the same."""
        others = self._config.chain(self._tiers.other(target))
        is_same = all(_credential(each) == _credential(failed.backend) for each in others)
        return is_same and failed.failure.concern is Concern.CREDENTIAL


def has_roomier(config: Config, tiers: Tiers, target: ModelId) -> bool:
    """Whether a prompt that is too long for `target` might fit the capable tier."""
    entries = (config.chain(tier)[0].catalog for tier in tiers)
    larger, smaller = (entry and entry.context_window for entry in entries)
    return target != tiers.capable and not (larger and smaller and larger <= smaller)


def _is_for_the_client_to_mend(failed: Failed, turn: Turn) -> bool:
    """Whether the caller's own credential was refused. A client that sees that renews its login."""
    is_refused = failed.failure.kind is Kind.UNAUTHORIZED and failed.backend.is_passthrough
    return is_refused and bool(turn.hints.credential or not turn.request.is_translated)


def _credential(backend: Backend) -> object:
    """Return a value that is equal for backends with the same credentials at the same server."""
    upstream = backend.upstream
    keys = {account.key for account in upstream.accounts}
    return upstream.origin, backend.gets_callers_credential, upstream.logins, keys
