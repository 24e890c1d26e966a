"""When a turn goes to the other tier of its router, because the chosen one cannot serve it.

| The chosen tier ends with | The other tier is tried |
|---|---|
| A prompt that is too long | If its window may be larger; and first, while requests stay that large |
| A refusal that will last | At once; and first, while the chosen one rests |
| An error that may pass | At the third in a row. Until then a retry is cheaper than a new cache |
| A refusal of an image or a document | At once; and first, while the history holds such media |
| Anything else | Never |

A turn that needs what the chosen tier is known to lack, such as a web search, starts on the other.

No pin changes, so a session is back on its own tier as soon as that can serve it.
"""  # noqa: E501

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.routing.base import Key, Refusal, Source, Turn
from shunt_trio.routing.state import Failures, Overflow, RefusedMedia, State
from shunt_trio.wire.headers import UNIFIED, back_in, find
from shunt_trio.wire.needs import TOOLS, Need, media_in, media_refused, tools_in

FAILURES_IN_A_ROW = 3
SHORT_LIMIT_SECONDS = 60  # the client waits out a rate limit that is no longer than this
REST_SECONDS = 600  # where the refusal names no time
MAX_REST_SECONDS = 3600  # a limit may be lifted early, and to find that out costs one refused call

_LIMITS_OF_ALL_MODELS = (b"five_hour", b"seven_day", b"overage")


class Fallback:
    def __init__(self, config: Config, state: State) -> None:
        self._config = config
        self._state = state

    def avoids(self, turn: Turn, tiers: Tiers, target: ModelId) -> Source | None:
        """Why not even to try `target`: it lacks something, or an earlier refusal still holds."""
        lacking, lacking_there = self._lacking(turn, target, tiers.other(target))
        if (lacking ^ lacking_there) & TOOLS:  # only one of them can serve the turn at all
            return Source.FALLBACK if lacking & TOOLS else None
        if lacking > lacking_there:
            return Source.FALLBACK
        if self._state.too_small_for(turn) == target and self.has_roomier(tiers, target):
            return Source.CONTEXT_WINDOW
        rests = self._state.tier_rests
        if len(rests) and turn.now < (rests.get(self._rest_key(turn, target)) or turn.now):
            return Source.FALLBACK
        refused = self._state.refused_media.get(turn.conversation_key)
        if refused and refused.target == target and refused.types & media_in(turn.history.messages):
            return Source.FALLBACK
        return None

    def refused(self, turn: Turn, tiers: Tiers, target: ModelId, refusal: Refusal) -> Source | None:
        """Take note of a refusal, and give the reason to try the other tier, if there is one."""
        state, status = self._state, refusal.status
        key = None if turn.is_side else turn.conversation_key  # a side request changes nothing
        if self._lacking(turn, target, tiers.other(target))[1] & TOOLS:
            return None
        if refusal.is_overflow:
            if not self.has_roomier(tiers, target):
                return None
            state.overflows.put(key, Overflow(target, turn.size))
            return Source.CONTEXT_WINDOW
        if types := media_refused(status, refusal.message, turn.history.messages):
            state.refused_media.put(key, RefusedMedia(target, types))  # unless `both_refused`
            return Source.FALLBACK
        wait = back_in(refusal.response.headers)
        if self._holds_for_both(tiers.other(target), refusal):
            return None
        if _will_last(refusal, wait):
            seconds = min(wait, MAX_REST_SECONDS) if wait and wait > 0 else REST_SECONDS
            if not turn.is_side:
                state.tier_rests.put(self._rest_key(turn, target), turn.now + seconds)
            return Source.FALLBACK
        if status < 500 and status != 429:
            return None
        earlier = state.failures.get(turn.conversation_key)
        count = earlier.count + 1 if earlier and earlier.target == target else 1
        # A compaction's failures count too: the work cannot go on without it.
        is_waited_for = not turn.is_side or turn.hints.request_class == b"compaction"
        state.failures.put(
            turn.conversation_key if is_waited_for else None, Failures(target, count)
        )
        return Source.FALLBACK if count >= FAILURES_IN_A_ROW else None

    def both_refused(self, turn: Turn) -> None:
        """Then the fault is the file's, as with an image that is too large, and not a tier's."""
        if not turn.is_side:
            self._state.refused_media.drop(turn.conversation_key)

    def answered(self, turn: Turn, target: ModelId) -> None:
        state, key = self._state, turn.conversation_key
        refused = state.refused_media.get(key)
        if refused and not refused.types & media_in(turn.history.messages):
            state.refused_media.drop(key)
        if not state.too_small_for(turn):
            state.overflows.drop(key)
        if (failures := state.failures.get(key)) and failures.target == target:
            state.failures.drop(key)

    def has_roomier(self, tiers: Tiers, target: ModelId) -> bool:
        """Whether a prompt that is too long for `target` might fit the capable tier."""
        entries = (self._config.chain(tier)[0].catalog for tier in tiers)
        larger, smaller = (entry and entry.context_window for entry in entries)
        return target != tiers.capable and not (larger and smaller and larger <= smaller)

    def _lacking(self, turn: Turn, *targets: ModelId) -> list[frozenset[Need]]:
        """For each target, what the turn needs and none of its backends has.

        Where they lack the same there is nothing to choose by, and the request is not read.
        """
        chains = map(self._config.chain, targets)
        lacks = [frozenset.intersection(*(backend.lacks for backend in chain)) for chain in chains]
        if len(set(lacks)) == 1:
            return [frozenset() for _ in targets]
        needs = tools_in(turn.request) | media_in(turn.history.messages)
        return [each & needs for each in lacks]

    def _holds_for_both(self, other: ModelId, refusal: Refusal) -> bool:
        """Whether it is the credential that was refused, and the other tier has only the same."""
        headers = refusal.response.headers
        is_limit = (
            refusal.status == 429
            and find(headers, UNIFIED + b"representative-claim") in _LIMITS_OF_ALL_MODELS
            and not find(headers, UNIFIED + b"status").startswith(b"allowed")
        )
        if not (is_limit or refusal.status in (402, 403)) or _is_over_retention(refusal):
            return False
        refused = _credential(refusal.backend)
        return all(_credential(backend) == refused for backend in self._config.chain(other))

    def _rest_key(self, turn: Turn, target: ModelId) -> Key:
        is_callers = any(backend.is_passthrough for backend in self._config.chain(target))
        return Key(target, turn.hints.credential if is_callers else b"")


def _credential(backend: Backend) -> object:
    upstream = backend.upstream
    keys = {account.key for account in upstream.accounts}
    return upstream.origin, upstream.auth, upstream.logins, keys


def _will_last(refusal: Refusal, wait: float | None) -> bool:
    if refusal.status == 404:
        return refusal.backend.model in refusal.message
    if refusal.status == 429:
        return wait is not None and wait > SHORT_LIMIT_SECONDS
    return refusal.status in (402, 403) or _is_over_retention(refusal)


def _is_over_retention(refusal: Refusal) -> bool:
    return refusal.status in (400, 403) and "data retention" in refusal.message.lower()
