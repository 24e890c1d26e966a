"""Decides who may make which requests, and limits how many may be in progress."""

import glob
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property

from shunt_trio.config.address import Address, is_loopback
from shunt_trio.config.owner_secret import OWNER_HEADER, OwnerCheck
from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.routers import ModelId, Noop
from shunt_trio.routing.base import Plan
from shunt_trio.server.exchange import Exchange
from shunt_trio.text import printable
from shunt_trio.wire.headers import Headers, bare_credential, find
from shunt_trio.wire.response import ApiError


def keep_out_web_pages(headers: Headers, listening: Address, *, is_for_our_page: bool) -> None:
    """Raise a 403 for a request that a web page may have sent, going by `Origin` and `Host`.

    A page can send requests to loopback, directly or by DNS rebinding. With `is_for_our_page`, the
    gateway's own origin is allowed.
    """
    host = find(headers, b"host").decode("latin-1")
    ours = (f"http://{host}", f"https://{host}") if is_for_our_page else ()
    for header, value in headers:
        if header == b"origin" and value.decode("latin-1") not in ours:
            raise ApiError(403, "requests from web pages (with an Origin header) are refused")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # An HTTP/1.0 client may name no host. A browser always names one.
    if host and is_loopback(listening.host) and not is_loopback(name):
        raise ApiError(403, "the Host header must be localhost or a loopback address")


class Visitor:
    """The sender of a request, and what that sender is allowed to do.

    Anyone may pass a credential of their own through the gateway. All else needs trust. With
    `[server.auth]`, a visitor with a valid token is trusted. Without it, only the gateway's owner
    is.
    """

    def __init__(
        self,
        config: Config,
        exchange: Exchange,
        *,
        knows_users: bool,
        secret: OwnerCheck | None = None,
    ) -> None:
        self._secret = secret
        self.name: str | None = None  # of its token
        self._config, self._exchange, self._knows_users = config, exchange, knows_users
        auth = config.server.auth
        if auth:
            places = (auth.header.lower().encode(), b"authorization", b"x-api-key")
            given = (bare_credential(find(exchange.headers, place)) for place in places)
            self.name = next(filter(None, map(config.client_with, given)), None)

    @property
    def is_trusted(self) -> bool:
        """Whether the visitor may spend the gateway's keys and read its status."""
        if self._config.server.auth:
            return self.name is not None
        return self.is_owner

    @property
    def is_guest(self) -> bool:
        """Whether the visitor is surely not the owner, so that the owner's budget does not apply.

        The owner may lack a token or the secret, or still have an old one.
        """
        if self.is_trusted or self._secret is not None:
            return False
        auth = self._config.server.auth
        has_token = auth and find(self._exchange.headers, auth.header.lower().encode())
        return not (has_token or self._is_own_user)

    @property
    def _is_own_user(self) -> bool:
        """Whether the client is known to run as the same system user as the gateway."""
        return self._knows_users and self._exchange.peer.is_own_user

    @cached_property
    def is_owner(self) -> bool:
        """Whether the visitor is the user who runs the gateway, or root. No token shows that.

        Where the system cannot say who connects, the owner's secret does. A gateway with neither
        way to tell is embedded in its only caller's process.
        """
        if self._secret is not None:
            given = find(self._exchange.headers, OWNER_HEADER.encode())
            return self._secret.accepts(given)
        return not self._knows_users or self._is_own_user

    def require_owner(self) -> None:
        """Raise a 403 unless this is the gateway's owner."""
        if not self.is_owner:
            raise ApiError(403, "only the user who runs the gateway may do this, on its machine")

    def may_ask_for(self, model: str) -> bool:
        """Return whether `[server.auth.models]` lets the visitor's token ask for this id."""
        auth = self._config.server.auth
        allowed = auth.models.get(self.name) if auth and self.name else None
        return allowed is None or any(_matches(model, pattern) for pattern in allowed)

    def require_model(self, model: str) -> None:
        """Raise a 403 unless the visitor's token may ask for this model id."""
        if not self.may_ask_for(model):
            asked = f"`{printable(model)}`" if model else "a request without a model"
            why = f"the token `{self.name}` may not ask for {asked}; see [server.auth.models]"
            raise ApiError(403, why)

    def may_follow(self, plan: Plan, *, is_probe: bool) -> bool:
        """Return whether the visitor is admitted to everything that `plan` may call."""
        if plan.backend:
            return self.may_use([plan.backend])
        return all(self.may_reach(target, is_probe=is_probe) for target in plan.reaches)

    def may_use(self, backends: Iterable[Backend]) -> bool:
        """Return whether the visitor is trusted, or all `backends` take its own credential."""
        return all(backend.is_passthrough for backend in backends) or self.is_trusted

    def may_reach(self, target: ModelId, *, is_probe: bool = False) -> bool:
        """Return whether the visitor may use all backends of `target`.

        A probe uses only the first.
        """
        entry, chain = self._config.models.get(target), self._config.chain(target)
        if entry and isinstance(entry.router, Noop):
            return self.is_trusted
        return self.may_use(chain[:1] if is_probe else chain)

    def refusal(self) -> ApiError:
        """Return the error for a visitor who is not trusted, which says how to become so."""
        auth = self._config.server.auth
        if auth:
            return ApiError(401, f"a valid gateway token is required, in {auth.header}")
        why = "only the gateway's own user may do this; [server.auth] gives tokens to others"
        if self._secret is not None:
            why += (
                ". If you are that user, start the client with `shunt claude` or run `shunt env`"
                " again, and open the page by the link in `shunt status`"
            )
        return ApiError(403, why)


def _matches(model: str, pattern: str) -> bool:
    """Return whether a model id matches a pattern, in which only `*` is special."""
    return fnmatchcase(model, "*".join(map(glob.escape, pattern.split("*"))))


class Capacity:
    """A limited quantity that requests share. Past the limit they get a 503, and do not queue."""

    def __init__(self, what: str, on_refusal: Callable[[], None]) -> None:
        self.in_use = 0
        self.what = what
        self.on_refusal = on_refusal

    def share(self, limit: int) -> "Share":
        """Return a context manager through which one request takes some of the capacity.

        It gives a function that takes an amount, and raises a 503 if the total in use would pass
        `limit`. A limit of 0 means no limit.
        """
        return Share(self, limit)


class Share:
    """What one request has taken of a `Capacity`. It is given back when its `with` block ends."""

    def __init__(self, capacity: Capacity, limit: int) -> None:
        self._capacity = capacity
        self._limit = limit
        self._taken = 0

    def __enter__(self) -> Callable[[int], None]:
        return self._take

    def __exit__(self, *error: object) -> None:
        self._capacity.in_use -= self._taken

    def _take(self, amount: int) -> None:
        """Add `amount` to this share, or raise a 503 `ApiError` if that would pass the limit."""
        capacity, limit = self._capacity, self._limit
        if 0 < limit < capacity.in_use + amount:
            capacity.on_refusal()
            raise ApiError(503, f"the gateway is at its limit of {limit} {capacity.what}")
        self._taken += amount
        capacity.in_use += amount
