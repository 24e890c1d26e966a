"""One attempt to sign in: OAuth's authorization code with PKCE, and OpenID Connect's ID token.

The user opens `url` and consents. The issuer sends their browser on to `redirect` with a code,
which `finish` exchanges for a login. Three random values tie those steps together: `state` comes
back with the code, the `verifier` proves that the code is ours, and the `nonce` is in the ID token.
"""

import hashlib
import re
import secrets
from importlib.util import find_spec
from urllib.parse import parse_qsl, urlencode

from msgspec import Struct

from shunt_trio import clock
from shunt_trio.config.plan import API
from shunt_trio.upstream.plan.files import Login
from shunt_trio.upstream.plan.issuer import AUTHORIZE, Issuer, IssuerError, error_code
from shunt_trio.upstream.translate.names import pack, unpack
from shunt_trio.wire.rawjson import view

PLAN_SCOPE = "chatgpt.tokens.use.direct"
SCOPE = f"openid profile email offline_access resource.invoke {PLAN_SCOPE}"
UNREGISTERED = "dynamic_agent_client"  # a first sign-in goes by this id, and is given its own
AGENT_NAME = "shunt-trio"
CLOCK_SKEW_SECONDS = 60

_is_client_id = re.compile("[!-~]{1,256}").fullmatch


class _Claims(Struct):
    iss: str
    sub: str
    aud: str | list[str]
    exp: float
    nonce: str = ""
    email: str | None = None


class _Key(Struct):
    """An RSA public key, or any other kind with these left empty."""

    n: str = ""
    e: str = ""


class _Keys(Struct):
    keys: list[_Key] = []


class SignIn:
    """One attempt to sign in: it makes the `url` for the user to open, and checks what comes back.

    If there is a `saved` login, the attempt reuses its client id and must be for the same account.
    """

    def __init__(self, issuer: Issuer, redirect: str, host_id: str, saved: Login | None) -> None:
        self._issuer = issuer
        self._redirect = redirect
        self._saved = saved
        self._state = secrets.token_urlsafe(32)
        self._nonce = secrets.token_urlsafe(32)
        self._verifier = secrets.token_urlsafe(32)
        query = {
            "client_id": saved.client_id if saved else UNREGISTERED,
            **({} if saved else {"agent_name_hint": AGENT_NAME}),
            "ext_agent_host_id": host_id,
            "response_type": "code",
            "redirect_uri": redirect,
            "scope": SCOPE,
            "resource": API,
            "state": self._state,
            "nonce": self._nonce,
            "code_challenge_method": "S256",
            "code_challenge": pack(hashlib.sha256(self._verifier.encode()).digest()),
        }
        self.url = f"{issuer.url}{AUTHORIZE}?{urlencode(query)}"

    def callback_in(self, address: str) -> dict[str, str] | None:
        """Return the query parameters of the address that the browser was redirected to.

        Return None unless they hold this attempt's `state`, and either a code or an error.
        """
        query = dict(parse_qsl(address.strip().partition("#")[0].partition("?")[2]))
        is_ours = secrets.compare_digest(query.get("state", "").encode(), self._state.encode())
        return query if is_ours and ("code" in query or "error" in query) else None

    async def finish(self, callback: dict[str, str]) -> Login:
        """Exchange the callback's code for tokens, check them, and return the new login.

        Raises `IssuerError` if the sign-in was refused or any check fails.
        """
        error = callback.get("error")
        if error:
            raise IssuerError(f"OpenAI refused the sign-in ({error_code(error) or 'no reason'})")
        client_id = self._client_id(callback.get("client_id"))
        grant = await self._issuer.grant(
            grant_type="authorization_code",
            client_id=client_id,
            code=callback["code"],
            code_verifier=self._verifier,
            redirect_uri=self._redirect,
        )
        claims = await self._identity(str(grant.id_token), client_id)
        if PLAN_SCOPE not in str(grant.scope).split():
            raise IssuerError("use of the plan was not granted; it takes Plus or Pro, and consent")
        if not (grant.access_token and grant.refresh_token):
            raise IssuerError("OpenAI did not give both an access token and a refresh token")
        issuer, email = self._issuer.url, claims.email or ""
        login = Login(issuer=issuer, client_id=client_id, subject=claims.sub, email=email)
        return grant.applied_to(login)

    def _client_id(self, given: str | None) -> str:
        """Return the saved client id, or else the one that OpenAI has just given."""
        if self._saved:
            if given not in (None, self._saved.client_id):
                raise IssuerError("OpenAI answered for another client than the one that is saved")
            return self._saved.client_id
        if not given or given == UNREGISTERED or not _is_client_id(given):
            raise IssuerError("OpenAI did not register this gateway")
        return given

    async def _identity(self, id_token: str, client_id: str) -> _Claims:
        """Check the ID token and return its claims, or raise `IssuerError`."""
        signed, _, signature = id_token.rpartition(".")
        claims = view(unpack(signed.partition(".")[2]), _Claims)
        if claims is None:
            raise IssuerError("OpenAI gave no ID token that can be read")
        audience = [claims.aud] if isinstance(claims.aud, str) else claims.aud
        faults = {
            "is from another issuer": claims.iss != self._issuer.url,
            "is meant for another client": client_id not in audience,
            "has expired, if the clock is right": claims.exp + CLOCK_SKEW_SECONDS < clock.unix(),
            "is from another attempt": claims.nonce != self._nonce,
            "is of another account than the one that has this name": bool(
                self._saved and self._saved.subject != claims.sub
            ),
            "is not signed by its issuer": not await self._may_trust(signed, signature),
        }
        for fault, is_found in faults.items():
            if is_found:
                raise IssuerError(f"the ID token {fault}")
        return claims

    async def _may_trust(self, signed: str, signature: str) -> bool:
        """Return whether the ID token's signature is the issuer's, or True if it cannot be checked.

        Checking needs the optional extra `login`. OpenAI asks for it, but OpenID Connect lets TLS
        vouch for a token that came straight from the issuer, as this one did.
        """
        if not find_spec("cryptography"):
            return True
        keys = (view(await self._issuer.keys(), _Keys) or _Keys()).keys
        return any(_is_signed(signed.encode(), unpack(signature), key) for key in keys)


def _is_signed(data: bytes, signature: bytes, key: _Key) -> bool:
    """Return whether `signature` is `key`'s RS256 signature of `data`.

    The algorithm that the token itself names is ignored.
    """
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric import padding, rsa
    from cryptography.hazmat.primitives.hashes import SHA256

    numbers = rsa.RSAPublicNumbers(int.from_bytes(unpack(key.e)), int.from_bytes(unpack(key.n)))
    try:
        numbers.public_key().verify(signature, data, padding.PKCS1v15(), SHA256())
    except (InvalidSignature, ValueError):
        return False
    return True
