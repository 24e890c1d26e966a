"""Builds the upstreams that the gateway uses, by applying presets and reading keys.

`[[upstreams]]` and `[providers.*]` are two spellings of the same thing, and become one here. A
config of the Rust shunt may name upstreams that cannot be served, which are set aside.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from msgspec import Struct

from shunt_trio.config.address import is_loopback, split_url
from shunt_trio.config.dialects import DIALECTS, PRESETS, Preset, suggested
from shunt_trio.config.errors import ConfigError, child, entry, nearest, unsupported, why_not_built
from shunt_trio.config.folders import state_folder
from shunt_trio.config.network import network_for
from shunt_trio.config.plan import API, ISSUER, PLAN, PLAN_AUTH, may_stand_for
from shunt_trio.config.schema import (
    AccountTable,
    AuthMode,
    AuthTable,
    File,
    KeyHeader,
    Kind,
    ProviderTable,
    Retry,
    UpstreamKeys,
    UpstreamTable,
)
from shunt_trio.config.secrets import Secret, shown
from shunt_trio.config.tables import keys_of
from shunt_trio.net import Network
from shunt_trio.wire.headers import is_value
from shunt_trio.wire.hints import LOGIN_PREFIX

# These exist without being declared, unless the file has [[upstreams]].
_BUILT_IN_PROVIDERS = ("anthropic", "openai", "xai")

REFUSED_PRESETS = ("codex", "grok", "cursor", "kimi-code", "antigravity", "antigravity-cli")
_REFUSED_KINDS = ("cursor", "gemini", "antigravity", "antigravity_cli")
_REFUSED_KEYS = ("classifier_model", "sandbox", "workspace_roots", "profile_dir")
_REFUSED_AUTH = [
    f"{name}_oauth"
    for name in ("claude", "chatgpt", "kimi", "xai", "cursor", "google", "antigravity")
]


def _why_unsupported(table: dict[str, Any], preset: object, kind: object) -> str | None:
    """Return why an upstream, as it is written, cannot be served, or None if it can."""
    auth = table.get("auth")
    suspects = [
        (preset, REFUSED_PRESETS),
        (kind, _REFUSED_KINDS),
        (auth.get("mode") if isinstance(auth, dict) else auth, _REFUSED_AUTH),
        *((key, _REFUSED_KEYS) for key in table),
    ]
    return next((unsupported(str(name)) for name, refused in suspects if name in refused), None)


class Account(Struct, frozen=True):
    """One API key or ChatGPT login of an upstream."""

    name: str  # empty for an upstream's only key
    key: Secret = Secret()  # empty if its variable is not set, and for a login until it is used
    variable: str = ""
    priority: int = 100
    disabled: bool = False

    @property
    def missing(self) -> str:
        """The message which says that this account's key variable is not set."""
        return f"{shown(self.variable)} is not set"


class Logins(Struct, frozen=True):
    """Where the logins of a ChatGPT plan are kept, and which of them an upstream uses.

    The logins themselves change while a config is in force, so they are no part of it.
    """

    folder: Path
    network: Network  # how their issuer is reached
    listed: tuple[Account, ...] = ()  # if there are none, all in the folder are pooled

    @classmethod
    def find(cls, environ: Mapping[str, str], listed: tuple[Account, ...] = ()) -> Self:
        """Return the logins' folder and the network settings for their issuer, from `environ`."""
        return cls(state_folder(environ) / PLAN, network_for(urlsplit(ISSUER), environ), listed)


class Upstream(Struct, frozen=True):
    """A server that requests are sent to: its address, protocol, credentials and settings."""

    name: str
    kind: Kind
    base_url: str
    origin: tuple[str, str, int]
    dialect: str
    auth: AuthMode
    key_header: KeyHeader
    accounts: tuple[Account, ...]
    headers: tuple[tuple[bytes, Secret], ...]
    retry: Retry
    effort: str | None
    service_tier: str | None
    max_tokens: int | None
    network: Network
    logins: Logins | None = None  # for a ChatGPT plan, in place of `accounts`
    logins_are_subscriptions: bool = False  # said of the Claude logins that it is passed
    compresses_requests: bool = False
    uses_websocket: bool = False

    @property
    def is_pool(self) -> bool:
        """Whether the upstream has named accounts or ChatGPT logins to choose among."""
        return bool(self.logins or (self.accounts and self.accounts[0].name))


def set_aside_unsupported(document: dict[str, Any]) -> dict[str, str]:
    """Remove the upstreams that cannot be served from `document`, and return why, by name.

    They are an error only if something refers to them, or if no other upstream is left.
    """
    refused = {}
    providers, upstreams = document.get("providers"), document.get("upstreams")
    if providers and upstreams:
        return {}  # an error in itself, which must not be hidden
    for name, table in list(providers.items()) if isinstance(providers, dict) else ():
        if not isinstance(table, dict):
            continue
        preset = None if "kind" in table else name
        why = _why_unsupported(table, preset, table.get("kind", name))
        if why:
            refused[name] = why
            del document["providers"][name]
    for table in list(upstreams) if isinstance(upstreams, list) else ():
        if not isinstance(table, dict):
            continue
        why = _why_unsupported(table, table.get("provider"), table.get("kind"))
        if why:
            refused[str(table.get("name"))] = why
            document["upstreams"].remove(table)
            if not upstreams:  # or the built-in providers would come back
                raise ConfigError("upstreams", f"none can be used: {why}")
    return refused


def resolve_upstreams(file: File, environ: Mapping[str, str]) -> dict[str, Upstream]:
    """Return the file's upstreams by name, in failover order, with keys read from `environ`.

    A file without `[[upstreams]]` gets the built-in providers too.
    """
    upstreams = {}
    if file.upstreams:
        tables = [(entry("upstreams", table.name), table) for table in file.upstreams]
    else:
        providers = dict.fromkeys(_BUILT_IN_PROVIDERS, ProviderTable()) | file.providers
        tables = [(f"providers.{name}", _as_upstream(name, p)) for name, p in providers.items()]
    for path, table in tables:
        if table.name in upstreams:
            raise ConfigError(f"{path}.name", "expected a name that no other upstream has")
        try:
            upstreams[table.name] = _resolve(table, environ)
        except ConfigError as error:
            key = error.where
            if not file.upstreams:
                key = key.replace("auth.accounts", "accounts").replace("auth.", "api_key_")
            raise ConfigError(child(path, key), error.problem) from None
    return upstreams


def _as_upstream(name: str, provider: ProviderTable) -> UpstreamTable:
    """Convert a `[providers.NAME]` table into the `[[upstreams]]` entry that means the same."""
    preset = name if name in (*_BUILT_IN_PROVIDERS, PLAN) else None
    env, header, accounts = provider.api_key_env, provider.api_key_header, provider.accounts
    mode = provider.auth
    if env or header or accounts is not None:
        mode = mode or (PRESETS[preset].mode if preset else None)
    if (env or header) and mode != "api_key":
        problem = 'expected "api_key" beside `api_key_env` or `api_key_header`'
        raise ConfigError(f"providers.{name}.auth", problem)
    if env and accounts is not None:
        raise ConfigError(f"providers.{name}.accounts", "cannot stand beside `api_key_env`")
    try:
        auth = mode and AuthTable(mode=mode, env=env, header=header, accounts=accounts)
    except ConfigError as error:
        raise ConfigError(f"providers.{name}.{error.where}", error.problem) from None
    shared = {key: getattr(provider, key) for key in keys_of(UpstreamKeys)}
    return UpstreamTable(name=name, provider=preset, auth=auth, **shared)


def _resolve(table: UpstreamTable, environ: Mapping[str, str]) -> Upstream:
    """Return the `Upstream` that a table describes, filled in from its preset and `environ`.

    Raises `ConfigError` if a setting is invalid, or would send a credential to the wrong host.
    """
    preset = _preset(table)
    base_url = (preset.base_url if table.base_url is None else table.base_url).strip().rstrip("/")
    url = split_url(base_url)
    if not url or url.username or url.password or "?" in base_url or "#" in base_url:
        problem = "expected an http or https URL in ASCII, without a user name or a query"
        raise ConfigError("base_url", problem)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    auth = table.auth or AuthTable(mode=preset.mode)
    is_new_host = host != urlsplit(preset.base_url).hostname and not is_loopback(host)
    if not table.auth and auth.mode == "passthrough" and is_new_host:
        problem = "missing; say `passthrough` if the caller's credential may go to this host"
        raise ConfigError("auth", problem)
    kind, is_plan = table.kind or preset.kind, auth.mode == PLAN_AUTH
    if is_plan and kind != "responses":
        raise ConfigError("kind", 'expected "responses", which is all that a ChatGPT plan speaks')
    if is_plan and not may_stand_for(base_url, API):
        raise ConfigError("base_url", f"a ChatGPT plan's token goes only to {API}, or to loopback")
    network = network_for(url, environ)
    return Upstream(
        name=table.name,
        kind=kind,
        base_url=base_url,
        origin=(url.scheme, host, port),
        dialect=PLAN if is_plan and not table.dialect else _dialect(table, host, port),
        auth=auth.mode,
        key_header=auth.header or preset.header,
        accounts=_accounts(auth, preset, environ),
        headers=tuple((name.lower().encode(), Secret(v)) for name, v in table.headers.items()),
        retry=table.retry,
        effort=table.effort,
        service_tier=table.service_tier,
        max_tokens=table.max_tokens,
        network=network,
        logins=Logins.find(environ, _listed_logins(auth)) if is_plan else None,
        logins_are_subscriptions=table.claude_login == "subscription",
        compresses_requests=_compresses_requests(table, host, network),
        uses_websocket=table.websocket is True and kind == "responses",
    )


def _compresses_requests(table: UpstreamTable, host: str, network: Network) -> bool:
    """Return whether requests are gzipped. Unless the table says, this follows Claude Code.

    A proxy or an added certificate suggests that something on the way reads the requests, and
    that may not know gzip.
    """
    if isinstance(table.request_compression, bool):
        return table.request_compression
    return host == "api.anthropic.com" and network == Network()


def _preset(table: UpstreamTable) -> Preset:
    """Return the preset that a table's `provider` names, or else one made from its own keys.

    Raises `ConfigError` if the provider is unknown, or if a key is missing that no preset gives.
    """
    if table.provider in PRESETS:
        return PRESETS[table.provider]
    if table.provider is not None:
        problem = f"expected one of {', '.join(PRESETS)}{nearest(table.provider, PRESETS)}"
        raise ConfigError("provider", problem)
    if table.kind and table.base_url is not None and table.auth:
        return Preset(table.kind, table.base_url)
    key = next(key for key in ("kind", "base_url", "auth") if getattr(table, key) is None)
    raise ConfigError(key, "missing; without a preset, `kind`, `base_url` and `auth` are required")


def _dialect(table: UpstreamTable, host: str, port: int) -> str:
    """Return the dialect that a table names, or else the one its address and preset suggest.

    Raises `ConfigError` if the table names an unknown dialect.
    """
    if table.dialect is None:
        # People point the built-in ones at any server that speaks the same protocol.
        preset = None if table.provider in _BUILT_IN_PROVIDERS else table.provider
        return suggested(host, port, preset).name
    if table.dialect not in DIALECTS:
        problem = f"expected one of {', '.join(DIALECTS)}{nearest(table.dialect, DIALECTS)}"
        raise ConfigError("dialect", problem)
    return table.dialect


def _listed_logins(auth: AuthTable) -> tuple[Account, ...]:
    """Return the plan logins that `account` or `accounts` names. If empty, all are pooled."""
    tables = [AccountTable(name=auth.account)] if auth.account else auth.accounts or ()
    return tuple(Account(t.name, priority=t.priority, disabled=t.disabled) for t in tables)


def _accounts(auth: AuthTable, preset: Preset, environ: Mapping[str, str]) -> tuple[Account, ...]:
    """Return an upstream's accounts with their API keys, or none if its auth is not `api_key`.

    A variable that is not set gives an empty key. Raises `ConfigError` if no source of a key is
    named, or if a key is malformed or is a Claude subscription's login.
    """
    if auth.mode != "api_key":
        return ()
    if not (auth.accounts or auth.key or auth.env or preset.env):
        raise ConfigError("auth.env", "missing; expected the name of the key's variable")
    only = None if auth.key else auth.env or preset.env
    accounts = []
    for table in auth.accounts or [AccountTable(name="", env=only, key=auth.key)]:
        key = (table.key or environ.get(table.env or "", "")).strip()
        where = entry("auth.accounts", table.name) if table.name else "auth"
        if key and not is_value(key):
            raise ConfigError(where, "expected a key of printable ASCII on one line")
        if key.encode().startswith(LOGIN_PREFIX):
            raise ConfigError(
                where, f"this key is a subscription's login. {why_not_built('claude')}"
            )
        account = Account(table.name, Secret(key), table.env or "", table.priority, table.disabled)
        accounts.append(account)
    return tuple(accounts)
