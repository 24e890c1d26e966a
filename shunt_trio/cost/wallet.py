"""Who pays for a turn's calls, and which limits apply to them. Nothing here does I/O.

For most backends the config says who pays. A Claude login, which the client sends and the gateway
passes on, is harder. It may be a subscription or a Console sign-in, which is billed like a key, and
their requests look the same. Only the answers tell them apart:

| The login's answers so far | Who pays |
|---|---|
| One has reported a five-hour or seven-day window | The subscription, from then on |
| Some were successful, and none reported such a window | The user, as with a key |
| There has been neither | Not known. One-hour cache markers suggest a subscription |

A guess may steer the router. It never reaches the ledger, and never makes a budget refuse a turn.

A client renews its token every few hours, and a user can choose either kind of marker. So a session
in which the markers have misled is remembered, and its next token is not misjudged in the same way.
"""

import time
from collections.abc import Sequence
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

from shunt_trio import clock
from shunt_trio.config.resolved import Backend
from shunt_trio.cost.allowances import Allowance, has_usual_window, is_overage
from shunt_trio.cost.prices import Payer
from shunt_trio.cost.subscription import Subscription
from shunt_trio.text import dollars
from shunt_trio.wire.headers import Headers
from shunt_trio.wire.hints import Hints, account_of, digest
from shunt_trio.wire.markers import LONG_LIFE, cache_life
from shunt_trio.wire.request import Request


class LoginKind(StrEnum):
    """How a Claude login is billed."""

    SUBSCRIPTION = auto()
    CONSOLE = auto()


class Subscriber(NamedTuple):
    """The identity of a subscription. Unlike a login's token, it stays the same from day to day."""

    upstream: str
    account: bytes  # a digest, or empty if the client names no account
    is_guest: bool = False


class Memory(Protocol):
    """The store in which a wallet keeps what it has learnt of logins and subscriptions.

    A login is known by the digest of its token.

    The same table holds the kind that a session's markers turned out to mean, under another digest.
    """

    def login_kind(self, token: bytes) -> LoginKind | None:
        """Return how the login is billed, or None if no answer has shown that yet."""

    def keep_login_kind(self, token: bytes, kind: LoginKind) -> None:
        """Remember how the login is billed."""

    def subscription(self, subscriber: Subscriber) -> Subscription:
        """Return what is known of a subscription's limits, which may be nothing."""

    def keep_subscription(self, subscriber: Subscriber, subscription: Subscription) -> None:
        """Remember a subscription's limits, in place of what was known."""


class Wallet:
    """Answers one turn's questions about money, and learns from the answers that the turn gets."""

    def __init__(
        self,
        memory: Memory,
        hints: Hints,
        request: Request,
        now: float,
        budget: Sequence[Allowance] = (),
        *,
        is_guest: bool = False,
        may_spend: bool = True,
    ) -> None:
        """Make the wallet for one request, which arrives at `now`.

        `budget` is the windows of `[budget]`, which never apply to a guest. `may_spend` is false
        for a request that is free on any backend, such as a count of tokens.
        """
        self.tokens: set[bytes] = set()  # the logins that this turn has learnt of
        self.subscribers: set[Subscriber] = set()  # and the subscriptions
        self._memory = memory
        self._hints = hints
        self._request = request
        self._now = now
        self.is_guest = is_guest
        self._budget = budget
        self._used_up = [window for window in self._budget if window.used >= 1 and may_spend]

    def payer(self, backend: Backend) -> Payer:
        """Return who would pay for a call to `backend`. It is a guess if `is_guess` says so."""
        payer = self._known_payer(backend)
        if payer is not None:
            return payer
        if self._guessed_kind() is LoginKind.SUBSCRIPTION:
            return self._subscriptions_payer(backend)
        return self._keys_payer

    def is_guess(self, backend: Backend) -> bool:
        """Return whether `backend` would get a login that has not been answered yet."""
        return self._known_payer(backend) is None

    def paid_by(self, backend: Backend, headers: Headers | None = None) -> Payer:
        """Return who paid for an answer with these headers, or would have if there was none.

        This is for the ledger, so it is never a guess: ask after `learn`. A login that no answer
        has shown to be a subscription counts as paid for.
        """
        if headers is not None and self._is_known_subscription(backend):
            return self._overages_payer if is_overage(headers) else Payer.SUBSCRIPTION
        return self._known_payer(backend) or self._keys_payer

    def spends_own_key(self, backend: Backend) -> bool:
        """Return whether the owner's API key pays, and not a login of any kind or a guest's key.

        Only then may the gateway send a request of its own with the turn's credential.
        """
        return not self._gets_claude_login(backend) and self.payer(backend) is Payer.KEY

    def is_console(self, backend: Backend) -> bool:
        """Return whether `backend` gets a login of the owner's that is a Console sign-in."""
        return self._gets_claude_login(backend) and self._known_payer(backend) is Payer.KEY

    def allowances(self, backend: Backend) -> list[Allowance]:
        """Return the subscription's windows and the budgets that a call to `backend` uses."""
        payer = self.payer(backend)
        found = []
        if payer in (Payer.SUBSCRIPTION, Payer.OVERAGE):
            found += self._subscription(backend).windows_of(backend.model, self._now)
        if payer.is_budgeted:
            found += self._budget
        return found

    def overage_ends(self, backend: Backend) -> float | None:
        """Return when the subscription will cover `backend` again. None if it does so now."""
        return self._subscription(backend).overage_ends(backend.model, self._now)

    def bars(self, backend: Backend) -> bool:
        """Return whether a budget is used up and a call to `backend` is known to cost money."""
        if not self._used_up:
            return False
        payer = self._known_payer(backend)
        prices = backend.prices
        is_free = prices is not None and prices.input_price == prices.output_price == 0
        return payer is not None and payer.is_budgeted and not is_free

    def refusal(self, backend: Backend) -> str:
        """Return the message for a turn that is refused because `bars(backend)` is true."""
        window = max(self._used_up, key=lambda window: window.resets_at)
        keys = " and ".join(f"`budget.{each.name}`" for each in self._used_up)
        upstream = backend.upstream.name
        message = (
            f"shunt: the {window.name}'s budget of {dollars(window.dollars)} is used up, and"
            f" {backend if backend.model else upstream} costs money. It resets on"
            f" {_date(window.resets_at)}. To go on, raise {keys} in shunt.toml."
        )
        overage_ends = self.overage_ends(backend)
        if overage_ends and self.payer(backend) is Payer.OVERAGE:
            message += (
                " Your subscription has reached its limit for this model, and charges for more"
                f" until {_date(overage_ends)}."
            )
        elif self.is_console(backend):
            message += (
                " Your Claude login counts as a Console sign-in, because its answers report no"
                " subscription limits. If it is a subscription and a proxy drops those headers,"
                f' set `claude_login = "subscription"` on the upstream `{upstream}`.'
            )
        return message

    def learn(
        self, backend: Backend, status: int, headers: Headers, began: float, *, is_turn: bool = True
    ) -> None:
        """Learn who pays, and how full the limits are, from one attempt's answer or error.

        `began` is when the attempt was sent. `is_turn` is false for anything but the client's own
        request to `/v1/messages`: other answers may report no windows even to a subscription.
        """
        is_proof = 200 <= status < 300 and is_turn
        if self._gets_claude_login(backend):
            self._learn_login_kind(headers, is_proof=is_proof)
        if self._is_known_subscription(backend):
            now = clock.now()
            heard = self._subscription(backend).with_windows(backend.model, headers, began, now)
            if is_proof:
                heard = heard.with_overage(backend.model, headers, began, now)
            self._memory.keep_subscription(self._subscriber(backend), heard)
            self.subscribers.add(self._subscriber(backend))

    def _learn_login_kind(self, headers: Headers, *, is_proof: bool) -> None:
        """Remember whether the login is a subscription, if an answer's headers show it.

        `is_proof` says that a subscription would have reported its windows in these headers.
        """
        token = self._hints.credential
        if has_usual_window(headers):
            kind = LoginKind.SUBSCRIPTION
        elif is_proof:
            kind = self._memory.login_kind(token) or LoginKind.CONSOLE
        else:
            return
        self._keep_login_kind(token, kind)
        # Sub-agents and side requests have other markers than the main conversation.
        hints = self._hints
        is_main = hints.session and not hints.delegated and not hints.is_side(self._request)
        if is_proof and is_main and self._guessed_kind() is not kind:
            self._keep_login_kind(self._markers_in_session, kind)

    def _keep_login_kind(self, key: bytes, kind: LoginKind) -> None:
        """Remember how a login is billed under `key`, and list `key` as learnt in this turn."""
        self._memory.keep_login_kind(key, kind)
        self.tokens.add(key)

    def _guessed_kind(self) -> LoginKind:
        """Return the kind that a login is taken for until it has been answered."""
        return self._memory.login_kind(self._markers_in_session) or self._kind_by_markers

    @cached_property
    def _kind_by_markers(self) -> LoginKind:
        """The kind of login that usually has the request's cache markers."""
        is_long = cache_life(self._request) == LONG_LIFE
        return LoginKind.SUBSCRIPTION if is_long else LoginKind.CONSOLE

    @property
    def _markers_in_session(self) -> bytes:
        """The key under which memory has what such markers have meant in this session."""
        return digest(self._hints.session + self._kind_by_markers.encode())

    def _known_payer(self, backend: Backend) -> Payer | None:
        """Return who would pay, or None for a login that has not been answered yet."""
        if backend.upstream.auth == "none":
            return Payer.NOBODY
        is_login = self._gets_claude_login(backend)
        is_unanswered = is_login and self._memory.login_kind(self._hints.credential) is None
        if self._is_known_subscription(backend):
            return Payer.SUBSCRIPTION if is_unanswered else self._subscriptions_payer(backend)
        return None if is_unanswered else self._keys_payer

    def _is_known_subscription(self, backend: Backend) -> bool:
        """Return whether the config or an earlier answer shows that a subscription pays."""
        if backend.upstream.logins:  # a ChatGPT plan
            return True
        if not self._gets_claude_login(backend):
            return False
        if backend.upstream.logins_are_subscriptions:
            return True
        return self._memory.login_kind(self._hints.credential) is LoginKind.SUBSCRIPTION

    def _gets_claude_login(self, backend: Backend) -> bool:
        """Return whether the caller sent a Claude login, and it is passed on to `backend`."""
        return self._hints.is_login and backend.gets_callers_credential

    def _subscriptions_payer(self, backend: Backend) -> Payer:
        """Return who pays for a subscriber's call: the subscription, unless it is in overage."""
        return self._overages_payer if self.overage_ends(backend) else Payer.SUBSCRIPTION

    @property
    def _keys_payer(self) -> Payer:
        """Who pays for a call that is billed like an API key's: `GUEST` for a guest, else `KEY`."""
        return Payer.GUEST if self.is_guest else Payer.KEY

    @property
    def _overages_payer(self) -> Payer:
        """Who pays for use past a subscription's limits: `GUEST` for a guest, else `OVERAGE`."""
        return Payer.GUEST if self.is_guest else Payer.OVERAGE

    def _subscription(self, backend: Backend) -> Subscription:
        """Return what is known of the limits of the caller's subscription at `backend`."""
        return self._memory.subscription(self._subscriber(backend))

    def _subscriber(self, backend: Backend) -> Subscriber:
        """Return the key under which the caller's subscription at `backend` is remembered."""
        return Subscriber(backend.upstream.name, self._account, self.is_guest)

    @cached_property
    def _account(self) -> bytes:
        """A digest of the Claude account that the request names, or empty if it names none."""
        return account_of(self._request)


def _date(moment: float) -> str:
    """Return a time of `clock.now` as a local date, to the nearest minute."""
    return time.strftime("%a %d %b %H:%M", time.localtime(clock.unix(moment) + 30))
