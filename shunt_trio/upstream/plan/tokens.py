"""Gives a turn its ChatGPT access token, and refreshes it without ever losing the login.

A refresh token can be spent once, and spending it twice ends the login. So:

- In one process, a login has one refresh at a time. It is a task of its own, which no turn's
  cancellation reaches, and which a shutdown waits for.
- Between processes there is the file's lock. Whoever gets it reads the file again, and most often
  finds the work done.
- Nothing is spent until there is room to save what it buys. If saving fails all the same, the new
  tokens stay in memory, and saving is tried again.

A turn waits for a refresh only if it has no good token. The file is read for each turn, so that
`shunt login` and `shunt logout` take effect at once. It is small and in the system's cache, and
reading it takes less time than handing the job to a thread.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec import UNSET, Struct, field

from shunt_trio import clock
from shunt_trio.config.secrets import Secret
from shunt_trio.net import Network
from shunt_trio.net.client import HttpClient
from shunt_trio.upstream.plan.files import MAX_LOGINS, Login, LoginError, LoginFile
from shunt_trio.upstream.plan.issuer import Issuer, IssuerError

EARLY_SECONDS = 300  # before a token expires
PAUSE_SECONDS = 5  # after a refresh that failed, unless the issuer asks for longer
MAX_PAUSE_SECONDS = 600
SET_BACK_SECONDS = 60  # a smaller change of the clock does not matter to a token

# The issuer's codes for a refresh token that will never work again.
_ENDED = (
    "invalid_grant invalid_refresh_token token_expired refresh_token_expired"
    " refresh_token_invalidated refresh_token_reused"
).split()


def was_refused(file: LoginFile) -> LoginError:
    """Return the error which says that OpenAI refuses this login, and how to sign in again."""
    return LoginError(401, f"OpenAI does not accept {file}; {file.remedy}")


class _Refresh(Struct):
    """The state of a login's latest refresh.

    Once the refresh is done, this is forgotten as soon as another process changes the file.
    """

    saved: Login  # what the file held when we last read or wrote it
    unsaved: Login | None  # newer, but it could not be written
    is_done: trio.Event = field(default_factory=trio.Event)
    failure: LoginError | None = None
    retry_at: float = 0


class Tokens:
    """Hands out the access tokens of ChatGPT logins, and refreshes them in the background."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self._nursery: trio.Nursery | None = None
        self._refreshes: dict[LoginFile, _Refresh] = {}

    @asynccontextmanager
    async def refreshing(self) -> AsyncIterator[None]:
        """Open the nursery in which refreshes run. `get` may be called only inside this block.

        Leaving the block waits for the refreshes that have begun.
        """
        async with trio.open_nursery() as self._nursery:
            yield

    @property
    def is_refreshing(self) -> bool:
        """Whether a login is being refreshed, and might be lost if the process ended now."""
        return any(not refresh.is_done.is_set() for refresh in self._refreshes.values())

    async def get(self, file: LoginFile, network: Network, refused: str | None = None) -> Secret:
        """Return a valid access token for the login, and start a refresh if one is due.

        This waits for the refresh only if the present token has expired, or is the one that the API
        has just `refused`. Raises `LoginError` if no valid token can be had.
        """
        login, refresh = self._look_up(file)
        may_begin = not refresh or (refresh.is_done.is_set() and clock.now() >= refresh.retry_at)
        if may_begin and (_is_due(login, refused) or (refresh and refresh.unsaved)):
            refresh = _Refresh(refresh.saved, refresh.unsaved) if refresh else _Refresh(login, None)
            self._keep(file, refresh)
            assert self._nursery, "tokens are to be had only inside `refreshing`"
            self._nursery.start_soon(self._refresh, file, network, refresh, refused, name=file)
        if refresh and not _is_good(login, refused):
            await refresh.is_done.wait()
            if not refresh.failure or refresh.unsaved:
                login, _ = self._look_up(file)
        if _is_good(login, refused):
            return Secret(login.access_token)
        failure = (refresh and refresh.failure) or was_refused(file)
        raise LoginError(failure.status, failure.message)  # a copy: its traceback holds the request

    def problem(self, file: LoginFile) -> str | None:
        """Return a message if the login is unusable or its last refresh failed, or else None.

        After a failed refresh, turns may still work until the token expires.
        """
        try:
            _, refresh = self._look_up(file)
        except LoginError as error:
            return error.message
        return refresh.failure.message if refresh and refresh.failure else None

    def _look_up(self, file: LoginFile) -> tuple[Login, _Refresh | None]:
        """Return the newest form of the login, saved or not, and its latest refresh, if any."""
        login, refresh = file.read_signed_in(), self._refreshes.get(file)
        if refresh and refresh.is_done.is_set() and refresh.saved != login:
            del self._refreshes[file]
            refresh = None
        return (refresh and refresh.unsaved) or login, refresh

    def _keep(self, file: LoginFile, refresh: _Refresh) -> None:
        """Remember a login's refresh, and forget the oldest if there are more than `MAX_LOGINS`."""
        self._refreshes.pop(file, None)
        self._refreshes[file] = refresh
        if len(self._refreshes) > MAX_LOGINS:
            del self._refreshes[next(iter(self._refreshes))]

    async def _refresh(
        self, file: LoginFile, network: Network, refresh: _Refresh, refused: str | None
    ) -> None:
        """Run one refresh under the file's lock, and record its outcome in `refresh`."""
        pause: float = PAUSE_SECONDS
        try:
            with trio.CancelScope(shield=True):
                async with file.locked():
                    await self._renew(file, network, refresh, refused)
        except IssuerError as error:
            pause = min(max(pause, error.retry_after or 0), MAX_PAUSE_SECONDS)
            status, step = (401, file.remedy) if error.code else (503, "try again soon")
            refresh.failure = LoginError(status, f"cannot refresh {file}: {error}; {step}")
        except LoginError as error:
            refresh.failure = error
        except Exception as error:  # it must not end the process, and its text may hold a token
            why = f"a fault in the gateway ({type(error).__name__}) while refreshing {file}"
            refresh.failure = LoginError(503, why)
        finally:
            refresh.retry_at = clock.now() + pause if refresh.failure else 0
            refresh.is_done.set()

    async def _renew(
        self, file: LoginFile, network: Network, refresh: _Refresh, refused: str | None
    ) -> None:
        """Read the file again, and if the login is still due, get new tokens and save them."""

        async def save(login: Login) -> None:
            refresh.unsaved = login
            await trio.to_thread.run_sync(file.write, login)
            refresh.saved, refresh.unsaved = login, None

        found = await trio.to_thread.run_sync(file.recover)
        if found != refresh.saved:  # another process has been here
            refresh.saved, refresh.unsaved = found, None
        elif refresh.unsaved:
            await save(refresh.unsaved)
        login = refresh.saved
        if login.refresh_token and _is_due(login, refused):
            await trio.to_thread.run_sync(file.reserve)
            try:
                issuer = Issuer(login.issuer, self._http, network)
                renewed = await issuer.refresh(login)
                await save(renewed)
            except IssuerError as error:
                if error.code in _ENDED:
                    await save(login.signed_out())
                raise


def _is_good(login: Login, refused: str | None) -> bool:
    """Return whether the login has an access token that is neither expired nor `refused`."""
    return login.access_token not in ("", refused) and clock.unix() < login.expires_at


def _is_due(login: Login, refused: str | None) -> bool:
    """Return whether the login should be refreshed now."""
    now = clock.unix()
    if login.granted_at is not UNSET and now < login.granted_at - SET_BACK_SECONDS:
        return True  # the clock has been set back, so nobody knows when the token expires
    is_wanted = login.access_token == refused or now >= login.expires_at - EARLY_SECONDS
    return is_wanted and now >= login.earliest_refresh_at
