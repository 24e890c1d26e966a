"""Makes the calls to OpenAI's OAuth server, the *issuer* of a login's tokens.

Only the error code of a refusal is kept, because the rest of it may quote a token.
"""

import math
import re
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlencode, urlsplit

import httpx
import trio
from msgspec import Struct
from msgspec.structs import replace

from shunt_trio import __version__, clock
from shunt_trio.config.address import is_loopback
from shunt_trio.config.plan import API
from shunt_trio.net import Network
from shunt_trio.net.client import Cut, HttpClient
from shunt_trio.upstream.plan.files import Login, Token
from shunt_trio.wire.headers import retry_delay
from shunt_trio.wire.rawjson import view

AUTHORIZE = "/api/accounts/authorize"
TOKEN = "/api/accounts/oauth/token"
REVOKE = "/api/accounts/oauth/revoke"
KEYS = "/.well-known/jwks.json"

SECONDS = 30
MAX_ANSWER_BYTES = 256 << 10
USUAL_LIFE_SECONDS = 3600
# If the API refuses a token as new as this, it would refuse the next one too.
MIN_REFRESH_GAP_SECONDS = 60
EXPIRY_DOUBT_SECONDS = 10  # a token's life began a little before we were given it

_HEADERS = [
    (b"accept", b"application/json"),
    (b"accept-encoding", b"identity"),
    (b"user-agent", b"shunt-trio/" + __version__.encode()),
]
_FORM = (b"content-type", b"application/x-www-form-urlencoded")


class IssuerError(Exception):
    """Raised when a call to the issuer fails. The message can follow "cannot refresh:".

    `code` is the OAuth error code, and is empty if the trouble may pass.
    """

    def __init__(self, message: str, code: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


def error_code(said: object) -> str:
    """Return `said` if it looks like an OAuth error code, and so cannot be a token, or else ""."""
    return said if isinstance(said, str) and re.fullmatch("[a-z_]{1,40}", said) else ""


class Grant(Struct):
    """The tokens that the issuer gives in exchange for a code or a refresh token.

    It is decoded leniently, because the exchange cannot be made a second time.
    """

    access_token: Token | None = None
    refresh_token: Token | None = None
    id_token: Any = None
    scope: Any = None
    expires_in: Any = None
    earliest_refresh_at: Any = None

    def __repr__(self) -> str:
        return "Grant(...)"

    def applied_to(self, login: Login) -> Login:
        """Return `login` with these tokens, their expiry and the earliest time to refresh them."""
        now, life = clock.unix(), self.expires_in
        is_stated = type(life) in (int, float) and 0 < life < 1e9
        expires_at = now + (life if is_stated else USUAL_LIFE_SECONDS)
        earliest = max(_unix_time(self.earliest_refresh_at), now + MIN_REFRESH_GAP_SECONDS)
        return replace(
            login,
            access_token=self.access_token or "",
            refresh_token=self.refresh_token or login.refresh_token,
            expires_at=expires_at if self.access_token else now,
            # That time is by the issuer's clock. Ours may differ, and must not strand the login.
            earliest_refresh_at=min(earliest, expires_at - EXPIRY_DOUBT_SECONDS),
            granted_at=now,
        )


def _unix_time(said: Any) -> float:
    """Convert an ISO date or a number into a Unix time, or return 0 if it is neither.

    OpenAI does not say which form `earliest_refresh_at` has.
    """
    with suppress(TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(said).timestamp() if isinstance(said, str) else float(said)
    return 0


class Issuer:
    """A client for the OAuth server at `url`. Every method may raise `IssuerError`."""

    def __init__(self, url: str, http: HttpClient, network: Network) -> None:
        self.url = url
        self._host = urlsplit(url).hostname or ""
        self._http = http
        self._network = replace(network, proxy=None) if is_loopback(self._host) else network

    async def grant(self, **form: str) -> Grant:
        """Post `form` to the token endpoint, and return the tokens that it gives."""
        grant = view(await self._call(TOKEN, form | {"resource": API}), Grant)
        if not grant or not (grant.access_token or grant.refresh_token):
            raise IssuerError(f"{self._host} answered without a token")
        return grant

    async def refresh(self, login: Login) -> Login:
        """Spend the login's refresh token, and return the login with its new tokens."""
        grant = await self.grant(
            grant_type="refresh_token", client_id=login.client_id, refresh_token=login.refresh_token
        )
        return grant.applied_to(login)

    async def revoke(self, login: Login) -> None:
        """Ask the issuer to invalidate the login's refresh token."""
        form = {"token": login.refresh_token, "token_type_hint": "refresh_token"}
        await self._call(REVOKE, form | {"client_id": login.client_id})

    async def keys(self) -> bytes:
        """Fetch the public keys that the issuer signs ID tokens with, as a JSON Web Key Set."""
        return await self._call(KEYS, {})

    async def _call(self, path: str, form: dict[str, str]) -> bytes:
        """Post `form` to `path`, or get `path` if the form is empty, and return a 200's body."""
        method, headers = ("POST", [*_HEADERS, _FORM]) if form else ("GET", _HEADERS)
        sent = [memoryview(urlencode(form).encode())]
        try:
            with trio.fail_after(SECONDS):
                incoming = await self._http.call(
                    self._network, self.url + path, headers, sent, method=method
                )
                async with aclosing(incoming):
                    body = await incoming.read_all(math.inf, MAX_ANSWER_BYTES)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise IssuerError(f"there is no connection to {self._host}: {error}") from None
        except (httpx.TransportError, Cut):
            raise IssuerError(f"the connection to {self._host} broke") from None
        except trio.TooSlowError:
            raise IssuerError(f"{self._host} did not answer in {SECONDS} s") from None
        if incoming.status == 200:
            return body
        # OAuth has the code in `error`, and OpenAI's own style has it one level down.
        said = (view(body, dict[str, Any]) or {}).get("error")
        code = error_code(said.get("code") if isinstance(said, dict) else said)
        message = f"{self._host} answered {incoming.status} {code}".rstrip()
        is_passing = incoming.status == 429 or incoming.status >= 500
        raise IssuerError(message, "" if is_passing else code, retry_delay(incoming.headers))
