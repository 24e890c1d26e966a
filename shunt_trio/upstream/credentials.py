"""Decides which headers, and above all which credential, each upstream is sent."""

from shunt_trio.config.resolved import Backend, Config
from shunt_trio.config.upstreams import Account, Upstream
from shunt_trio.wire.headers import (
    CREDENTIALS,
    HOP_BY_HOP,
    JSON,
    Headers,
    bare_credential,
    find,
    without_betas,
)
from shunt_trio.wire.hints import LOGIN_PREFIX

API_VERSION = (b"anthropic-version", b"2023-06-01")

_NEVER_FORWARDED = HOP_BY_HOP | frozenset(
    b"cookie expect accept-encoding"
    b" x-shunt-token x-shunt-admin-token x-shunt-inbound-client x-shunt-background".split()
)


# OpenAI's clients say with these whose credential theirs is.
_IDENTITY = CREDENTIALS | frozenset(
    b"api-key chatgpt-account-id openai-organization openai-project".split()
)


def _passable(headers: Headers, config: Config) -> Headers:
    """Return the client's headers without those that are meant only for the gateway."""
    auth = config.server.auth
    token_header = auth.header.lower().encode() if auth else b""
    return [pair for pair in headers if pair[0] not in _NEVER_FORWARDED and pair[0] != token_header]


def anonymous(headers: Headers, config: Config) -> Headers:
    """Return the client's headers without its credential, or any header that names its account."""
    return [pair for pair in _passable(headers, config) if pair[0] not in _IDENTITY]


def forwarded(headers: Headers, config: Config, backend: Backend) -> Headers:
    """Return the client's headers that may be sent on to a backend that speaks Messages.

    The client's credential is kept only if the backend is entitled to it, and a token of the
    gateway's own is never kept. Without a credential, the OAuth beta is dropped too.
    """
    kept = _passable(headers, config)
    own = [pair for pair in kept if pair[0] in CREDENTIALS]
    allowed = _without_tokens(own, config) if backend.gets_callers_credential else []
    bearer = bare_credential(find(allowed, b"authorization"))
    if len(allowed) > 1 and bearer.startswith(LOGIN_PREFIX):
        allowed = [pair for pair in allowed if pair[0] != b"x-api-key"]
    if len(allowed) < len(own):
        kept = [pair for pair in kept if pair[0] not in CREDENTIALS or pair in allowed]
    return kept if allowed else without_betas(kept, (b"oauth-",))


def _without_tokens(credentials: Headers, config: Config) -> Headers:
    """Drop the credentials that are tokens for the gateway itself."""
    return [pair for pair in credentials if config.client_with(bare_credential(pair[1])) is None]


def for_judge(headers: Headers) -> Headers:
    """Return the headers for a judge's request, made from those of the turn that it judges.

    Credentials, betas and the gateway's own headers are dropped. The content type becomes JSON, and
    an API version is added if there is none.
    """
    dropped = (b"x-shunt-", b"anthropic-beta", b"content-type", *CREDENTIALS)
    kept = [pair for pair in headers if not pair[0].startswith(dropped)]
    return [*kept, JSON] if find(kept, API_VERSION[0]) else [*kept, JSON, API_VERSION]


def signed(headers: Headers, upstream: Upstream, account: Account | None) -> Headers:
    """Return `headers` with the upstream's configured headers and the account's key added.

    The upstream is also asked not to compress its answer.
    """
    added = {b"accept-encoding": b"identity"}
    added.update((name, value.encode()) for name, value in upstream.headers)
    if account and upstream.kind == "anthropic" and upstream.key_header == "x_api_key":
        added[b"x-api-key"] = account.key.encode()
    elif account:
        added[b"authorization"] = b"Bearer " + account.key.encode()
    return [pair for pair in headers if pair[0] not in added] + list(added.items())
