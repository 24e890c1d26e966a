"""The attempts of one turn, as a state machine with no I/O.

It is written as generators, one for each level, so that the rules read in the order in which they
apply. Each yields attempts, and returns how its level has failed, or None once there is an answer.

| Level | Goes on after |
|---|---|
| The same account | No connection, outside a pool; a refusal of a login's token or of gzip, once |
| The next account | A failure that concerns the account or its credential; any rate limit |
| The same backend, without the media | A refusal of media that no other tier is left to take |
| The next backend | Any failure but a request that is at fault, or an answer that is paid for |
| The other tier | What `tiers` lists |

Admission and the budget apply at every level: no attempt is made that the caller may not make, or
that costs money once a budget is used up.
"""

import random
from collections.abc import Callable, Generator, Iterator, Sequence

from msgspec.structs import replace

from shunt_trio.attempts.cooldowns import seconds_after, subjects
from shunt_trio.attempts.facts import (
    Failover,
    FailoverStep,
    GzipRefused,
    Retried,
    Rotated,
    Rotation,
)
from shunt_trio.attempts.pools import Pools
from shunt_trio.attempts.tiers import Failed, OtherTier
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Tiers
from shunt_trio.routing.base import Decision, Source, Turn
from shunt_trio.routing.state import State
from shunt_trio.upstream import failures
from shunt_trio.upstream.call import Attempt
from shunt_trio.upstream.failures import Concern, Failure, Kind
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.needs import media_in, tools_in
from shunt_trio.wire.request import Request
from shunt_trio.wire.response import ApiError

_Steps = Generator[Attempt, None, Failed | None]

# After these, no other backend of the chain is asked.
_FINAL = {Kind.INVALID, Kind.TOO_LONG, Kind.CUT, Kind.OVERSIZED, Kind.GARBLED}
_OF_THE_ACCOUNT = (Concern.ACCOUNT, Concern.CREDENTIAL)
_ROTATIONS = {
    Kind.UNAUTHORIZED: Rotation.AUTH,
    Kind.FORBIDDEN: Rotation.AUTH,
    Kind.SERVER_ERROR: Rotation.SERVER_ERROR,
    Kind.NO_CONNECTION: Rotation.TRANSPORT,
    Kind.DISCONNECTED: Rotation.TRANSPORT,
}


class Attempts:
    """The attempts of one turn: those of its judge, of a held answer, and its own.

    Loop over one of the `of_…` methods, and call `ended` after each attempt. When the loop is
    over, `failure` is what to tell the client, or None if there was an answer.
    """

    def __init__(
        self,
        turn: Turn,
        config: Config,
        state: State,
        pools: Pools,
        clock: Callable[[], float],
        may_reach: Callable[[ModelId], bool] = lambda target: True,
        *,
        teaches: bool = True,
    ) -> None:
        """`may_reach` says whether the caller is admitted to a target that its plan left out.

        A request that is no turn `teaches` nothing about accounts, since other endpoints have
        limits of their own.
        """
        self.decision = Decision(turn.model, None)  # that the present attempt serves
        self.failure: Failure | None = None
        self._turn = turn
        self._config = config
        self._state = state
        self._pools = pools
        self._clock = clock
        self._may_reach = may_reach
        self._teaches = teaches
        self._is_work = False  # The call is a step of the work, and not a judge's or a title.
        self._under_way: tuple[Attempt, float] | None = None  # with the time when it began
        self._outcome: Failure | None = None  # of the latest attempt
        self._failed: list[Failed] = []  # every attempt on the present target
        self._last_word: Failed | None = None  # of those, the one that `failure` comes from

    def of_turn(self, decision: Decision, tiers: Tiers | None) -> Iterator[Attempt]:
        """The attempts that serve `decision`. With `tiers`, the other tier may stand in.

        There are none for a decision that brings its own answer. If both tiers fail, the client
        gets the first tier's error.
        """
        self.decision, self._is_work = decision, not self._turn.is_side
        if tiers and self._may_reach(tiers.other(decision.target)):
            failed = yield from self._either_tier(decision, tiers)
        elif decision.answer:
            failed = None
        else:
            failed = yield from self._target(decision, self._turn.request)
        self.failure = failed.failure if failed else None

    def of_call(self, target: ModelId, request: Request, *, is_work: bool) -> Iterator[Attempt]:
        """The attempts of a router's own call: to a judge, or for an answer that is to be held."""
        self._is_work = is_work
        self._last_word = yield from self._target(Decision(target, None), request)
        self.failure = self._last_word.failure if self._last_word else None

    def ended(self, failure: Failure | None, headers: Headers) -> None:
        """Say how the latest attempt has ended. For an answer, that is as soon as it begins."""
        assert self._under_way, "no attempt is under way"
        attempt, began = self._under_way
        self._under_way, self._outcome = None, failure
        # A token that is about to be refreshed says nothing of its login yet.
        if self._teaches and not (failure and failure.refused_token):
            self._learn(attempt, failure, headers, began)

    def reason_to_avoid(self, target: ModelId, tiers: Tiers) -> Source | None:
        """Why the turn should not start on `target`, which is one of `tiers`."""
        turn = self._turn
        chain, other = self._config.chain(target), self._config.chain(tiers.other(target))
        is_cooling = self._pools.is_better_left(chain, other, turn.hints.credential, self._clock())
        rules = OtherTier(turn, tiers, self._config, self._state)
        return rules.reason_to_avoid(target, is_cooling=is_cooling)

    def _either_tier(self, decision: Decision, tiers: Tiers) -> _Steps:
        """Try the tier that is best to start on, and then the other if there is a reason to."""
        if decision.has_failed:  # Its held answer was an error, so the target has been tried.
            failed = self._last_word
        else:
            decision = self.decision = self._to_start_with(decision, tiers)
            failed = yield from self._target(decision, self._turn.request, has_other_tier=True)
        other = tiers.other(decision.target)
        if failed is None or not self._affords(other):
            return failed
        rules = OtherTier(self._turn, tiers, self._config, self._state)
        reason = rules.reason_to_leave(decision.target, failed, self._failed)
        if reason is None:
            return failed
        self.decision = decision.moved_to(other, reason)
        if (yield from self._target(self.decision, self._turn.request, is_second=True)) is None:
            return None
        rules.both_failed()
        self.decision = decision
        return failed

    def _to_start_with(self, decision: Decision, tiers: Tiers) -> Decision:
        """Return `decision`, or one for the other tier if it is known that only that can serve."""
        other = tiers.other(decision.target)
        reason = self.reason_to_avoid(decision.target, tiers)
        is_avoided = reason and not self.reason_to_avoid(other, tiers)
        if (is_avoided or not self._affords(decision.target)) and self._affords(other):
            return decision.moved_to(other, reason or Source.FALLBACK)
        return decision

    def _target(
        self,
        decision: Decision,
        request: Request,
        *,
        has_other_tier: bool = False,
        is_second: bool = False,
    ) -> _Steps:
        """Try a target's backends in order. A probe goes only to the first."""
        turn, chain = self._turn, decision.chain(self._config)
        self._failed = []
        affordable = [backend for backend in chain if not turn.wallet.bars(backend)]
        if not affordable:
            return Failed(chain[0], failures.of_budget(turn.wallet.refusal(chain[0])))
        if turn.is_probe:
            return (yield from self._backend(affordable[0], has_alternative=False))
        able = affordable if decision.backend else _able(request, affordable)
        backends = self._pools.in_order(able, turn.hints.credential, self._clock())
        last_words = []
        for backend in backends:
            is_last, name = backend is backends[-1], backend.upstream.name
            # The second tier's error is never the client's, so its opening is read too.
            has_alternative = has_other_tier or is_second or not is_last
            turn.facts.append(FailoverStep(name, Failover.ATTEMPTED))
            failed = yield from self._backend(backend, has_alternative=has_alternative)
            media = failed.failure.media - backend.lacks if failed else None
            if media and not backend.is_claude and not has_other_tier:
                plainer = backend.without(media)
                failed = yield from self._backend(plainer, has_alternative=has_alternative)
            if failed is None or failed.failure.kind in _FINAL:
                return failed
            last_words.append(failed)
            step = Failover.EXHAUSTED if is_last else Failover.ADVANCED
            turn.facts.append(FailoverStep(name, step))
        return _most_telling(last_words)

    def _backend(self, backend: Backend, *, has_alternative: bool) -> _Steps:
        """Try a backend's accounts in order."""
        upstream, facts = backend.upstream, self._turn.facts
        threshold, session = self._config.server.pool.hard_threshold, self._turn.hints.session
        accounts = self._pools.accounts(backend, session, threshold, self._clock())
        refusals = []
        for account in accounts:
            # A ChatGPT plan may send any of its errors inside a 200.
            is_watched = has_alternative or bool(upstream.logins) or account is not accounts[-1]
            may_gzip = self._pools.cooldowns.allows_gzip(upstream, self._clock())
            attempt = Attempt(backend, account, is_watched, may_gzip=may_gzip)
            failure = yield from self._account(attempt)
            if failure is None:
                return None
            self._failed.append(Failed(backend, failure))
            # Each account has rate limits of its own, even those that bind only some requests.
            is_accounts = failure.concern in _OF_THE_ACCOUNT or failure.kind is Kind.RATE_LIMIT
            if not (upstream.is_pool and is_accounts):
                return Failed(backend, failure)
            refusals.append(failure)
            facts.append(Rotated(upstream.name, _ROTATIONS.get(failure.kind, Rotation.RATE_LIMIT)))
        facts.append(Rotated(upstream.name, Rotation.EXHAUSTED))
        if not refusals:
            refusals.append(failures.of_credential(401, "every account is disabled", backend))
        # The pool is back when its first account is.
        return Failed(backend, min(reversed(refusals), key=seconds_after))

    def _account(self, attempt: Attempt) -> Generator[Attempt, None, Failure | None]:
        """Try one account. It is tried again only where nothing can have been billed."""
        upstream = attempt.backend.upstream
        retry = upstream.retry
        retries = 0 if self._turn.is_probe or upstream.is_pool else retry.max_retries
        backoff_ms = float(retry.initial_backoff_ms)
        gzip_refusal = None
        while True:
            self._under_way = attempt, self._clock()
            yield attempt
            assert not self._under_way, "`ended` must be called after each attempt"
            failure = self._outcome
            if failure and failure.kind is Kind.NO_CONNECTION and retries:
                self._turn.facts.append(Retried(upstream.name))
                delay = random.uniform(0, min(backoff_ms, retry.max_backoff_ms)) / 1000
                attempt = replace(attempt, delay=delay)
                retries, backoff_ms = retries - 1, backoff_ms * retry.multiplier
            elif failure and failure.refused_token and not attempt.refused_token:
                attempt = replace(attempt, refused_token=failure.refused_token)
            elif failure and failure.may_be_about_gzip:
                gzip_refusal = GzipRefused(upstream.name, failure.status)
                attempt = replace(attempt, may_gzip=False, delay=0)
            else:
                if gzip_refusal and failure is None and self._teaches:
                    self._turn.facts.append(gzip_refusal)
                    self._pools.cooldowns.gzip_refused(upstream, self._clock())
                return failure

    def _learn(
        self, attempt: Attempt, failure: Failure | None, headers: Headers, began: float
    ) -> None:
        """Keep what an attempt has shown, for later turns."""
        backend, account, pools, now = attempt.backend, attempt.account, self._pools, self._clock()
        upstream, hints = backend.upstream, self._turn.hints
        if account and upstream.is_pool:
            pools.hear(backend, account, headers, began, now)
            if failure is None:
                pools.seat(upstream, account, hints.session, began)
        if failure is None:
            pools.cooldowns.answered(backend, account, hints.credential, began)
            return
        subject = subjects(backend, account, hints.credential).get(failure.concern)
        if subject:
            # A login may be renewed at any moment, by its client or by `shunt login`.
            is_renewable = failure.kind is Kind.UNAUTHORIZED and upstream.auth != "api_key"
            moves_turns = failure.will_last and self._is_work and not is_renewable
            pools.cooldowns.begin(subject, backend, failure, now, moves_turns=moves_turns)

    def _affords(self, target: ModelId) -> bool:
        """Return whether `target` has a backend that no used-up budget rules out."""
        return not all(map(self._turn.wallet.bars, self._config.chain(target)))


def _able(request: Request, chain: Sequence[Backend]) -> Sequence[Backend]:
    """The backends that have the request's tools, with those that lack its media last.

    Raises `ApiError` if there is none.
    """
    if not any(backend.lacks for backend in chain):
        return chain
    tools = tools_in(request)
    backends = [backend for backend in chain if not backend.lacks & tools]
    # One that speaks Messages can be asked all the same: it will search, or be seen not to have.
    backends = backends or [backend for backend in chain if backend.kind == "anthropic"]
    if not backends:
        missing = " and no ".join(sorted(chain[0].lacks & tools))
        raise ApiError(400, f"{chain[0]} has no {missing}; another model must serve this request")
    media = media_in(request.messages) if len(backends) > 1 else set()
    return sorted(backends, key=lambda backend: bool(backend.lacks & media))


def _most_telling(last_words: list[Failed]) -> Failed:
    """Of each backend's failure, the one for the client. If none responded, it names them all."""
    best = min(last_words, key=lambda failed: failed.failure.rank)
    if not best.failure.is_unreached:
        return best
    backend, last = last_words[-1]
    error = ApiError(502, "; ".join(failed.failure.message for failed in last_words))
    response = replace(last.response, body=error.body(), own_error=error)
    return Failed(backend, replace(last, response=response, message=error.message))
