"""Who may ask, and how much may be in flight."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from shunt_trio.config.address import Address, is_loopback
from shunt_trio.config.resolved import Chain, Config
from shunt_trio.config.routers import ModelId, Noop
from shunt_trio.wire.headers import Headers, bare_credential, find
from shunt_trio.wire.response import ApiError


def keep_out_web_pages(headers: Headers, listening: Address) -> None:
    """A page can send requests to loopback, directly or by rebinding its own host's name."""
    if any(name == b"origin" for name, _ in headers):
        raise ApiError(403, "requests from web pages (with an Origin header) are refused")
    host = find(headers, b"host").decode("latin-1")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if is_loopback(listening.host) and not is_loopback(name):
        raise ApiError(403, "the Host header must be localhost or a loopback address")


def identify(config: Config, headers: Headers) -> str | None:
    """The name of the client, by its token."""
    if config.server.auth is None:
        return None
    places = (config.server.auth.header.lower().encode(), b"authorization", b"x-api-key")
    names = (config.client_with(bare_credential(find(headers, place))) for place in places)
    return next(filter(None, names), None)


def require_token(config: Config, client: str | None) -> None:
    if config.server.auth and client is None:
        raise ApiError(401, f"a valid gateway token is required, in {config.server.auth.header}")


def admits(
    config: Config,
    client: str | None,
    targets: Iterable[ModelId],
    chain: Chain | None = None,
    *,
    is_probe: bool = False,
) -> bool:
    """Whether this client may reach all of these targets, or else this `chain`."""
    if not config.tokens or client is not None:
        return True
    if chain:
        return all(backend.is_passthrough for backend in chain)
    return not _spends_our_keys(config, targets, is_probe=is_probe)


def _spends_our_keys(config: Config, targets: Iterable[ModelId], *, is_probe: bool) -> bool:
    """Whether reaching these takes more than the caller's own credential."""
    for target in targets:
        entry, chain = config.models.get(target), config.chain(target)
        if entry and isinstance(entry.router, Noop):
            return True
        if not all(backend.is_passthrough for backend in (chain[:1] if is_probe else chain)):
            return True
    return False


class Capacity:
    """A quantity that requests share. There is no queue: past the limit, 503."""

    def __init__(self, what: str, on_refusal: Callable[[], None]) -> None:
        self.in_use = 0
        self._what = what
        self._on_refusal = on_refusal

    @contextmanager
    def share(self, limit: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes an amount, until the block ends. A limit of 0 is none."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            if 0 < limit < self.in_use + amount:
                self._on_refusal()
                raise ApiError(503, f"the gateway is at its limit of {limit} {self._what}")
            taken += amount
            self.in_use += amount

        try:
            yield take
        finally:
            self.in_use -= taken
