"""The file's tables, key by key. Routers have their own module."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from shunt_trio.config.address import Address
from shunt_trio.config.errors import ConfigError, entry, why_not_built
from shunt_trio.config.plan import ACCOUNT_NAME, PLAN_AUTH
from shunt_trio.config.routers import OverlayTable, RouterTable, Target
from shunt_trio.config.tables import Count, Fraction, Positive, Table, Text, doc, shaped
from shunt_trio.wire import headers

Kind = Literal["anthropic", "responses", "openai_chat"]
AuthMode = Literal["passthrough", "api_key", "chatgpt_plan_oauth", "none"]
KeyHeader = Literal["bearer", "x_api_key"]
ServiceTier = Literal["priority", "fast", "flex", "default"]
Variable = Annotated[str, shaped("[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]
HeaderName = Annotated[str, shaped(headers.NAME, "a header name")]
HeaderValue = Annotated[str, shaped(headers.VALUE, "printable ASCII on one line")]
AccountName = Annotated[str, shaped(ACCOUNT_NAME, "a name of up to 64 of a-z, 0-9 and -")]
Price = Annotated[float, Meta(ge=0)]

_EFFORT = doc(
    "Reasoning effort for a translated kind: `low`, `medium`, `high`, `xhigh`, `max`, or `off` "
    "for a model that does not reason. Other text is sent as written."
)
_SERVICE_TIER = doc(
    "Service tier for a translated kind. `fast` is `priority`; `default` is none. "
    "A tier's prices go in the catalog under `MODEL@priority` or `MODEL@flex`."
)
_KEY = doc("The key itself, best written as `${file:/path}`.")
_NO_EFFECT = doc("Accepted so that a config of the Rust shunt loads. No effect.")


class Limits(Table):
    """Bounds on request bodies."""

    refused: ClassVar = frozenset({"max_request_header_bytes", "max_url_length"})

    max_request_bytes: Annotated[Positive, doc("A larger body gets 413.")] = 32 << 20
    max_buffered_bytes: Annotated[
        Positive, doc("All bodies held at once. A request that would pass it gets 503.")
    ] = 256 << 20

    def __post_init__(self) -> None:
        if self.max_buffered_bytes < self.max_request_bytes:
            raise ConfigError("max_buffered_bytes", "expected at least `max_request_bytes`")


class Timeouts(Table):
    """How long an upstream may keep a turn waiting. 0 turns a timeout off."""

    upstream_ttfb_ms: Annotated[
        Count, doc("From the end of the upload to the headers. Without streaming, 600000 or more.")
    ] = 120_000
    upstream_idle_ms: Annotated[Count, doc("The longest silence in a response body.")] = 300_000


class InboundAuth(Table):
    """With this table, even empty, a caller needs a token to spend the gateway's keys."""

    header: Annotated[
        HeaderName, doc("Carries the token. `Authorization: Bearer` and `x-api-key` work too.")
    ] = "x-shunt-token"
    tokens_env: Annotated[Variable, doc("The variable that holds `name:token,name:token`.")] = (
        "SHUNT_CLIENT_TOKENS"
    )
    models: Annotated[
        dict[Text, tuple[Text, ...]],
        doc("Token name = the ids it may ask for; `*` is any text. Other tokens may ask for any."),
    ] = {}


class PlainRoute(Table, kw_only=True):
    """Sends one id to one upstream."""

    model: Annotated[Target, doc("The id, matched exactly.")]
    provider: Annotated[Text, doc("The upstream's name.")]
    upstream_model: Annotated[Text | None, doc("The backend id, if it differs.")] = None


class CodexEndpoint(Table, kw_only=True):
    """Where a Responses request is relayed to, unless its id has a router or is Claude's."""

    provider: Annotated[
        Text, doc("An upstream of kind `responses`. It serves every id without a route here.")
    ]
    routes: tuple[PlainRoute, ...] = ()

    def __post_init__(self) -> None:
        if len({route.model for route in self.routes}) < len(self.routes):
            raise ConfigError("routes", "expected a different `model` in each")


class Pool(Table):
    """How a pool of keys or logins picks an account."""

    refused: ClassVar = frozenset(
        "default_threshold default_threshold_5h default_threshold_7d default_threshold_fable"
        " burn_rate_avoidance usage_refresh_seconds state_path ramp_initial_concurrency"
        " reprobe_seconds".split()
    )

    hard_threshold: Annotated[
        Fraction, doc("A new session avoids an account that has used this much of a rate limit.")
    ] = 0.98


class Server(Table):
    """The running process."""

    refused: ClassVar = frozenset(
        "admin gateway spend rate_limits usage oauth_usage status access_control".split()
    )
    needs_restart: ClassVar = (
        "bind",
        "max_concurrent_requests",
        "shutdown_timeout_seconds",
        "ledger",
    )

    bind: Annotated[
        str, doc("IP address or `localhost`, and port. Beyond loopback it needs `[server.auth]`.")
    ] = "127.0.0.1:3001"
    auto_start: Annotated[
        bool, doc("Let `shunt claude` start a gateway if nothing listens at `bind`.")
    ] = True
    default_provider: Annotated[Text, doc("Serves every id that no route names.")] = "anthropic"
    sse_keepalive_seconds: Annotated[
        Count, doc("Silence after which a stream gets a ping. 0 is never.")
    ] = 15
    max_concurrent_requests: Annotated[Count, doc("One more gets 503. 0 is no limit.")] = 1024
    shutdown_timeout_seconds: Annotated[
        Positive, doc("How long running requests may take to finish at shutdown.", le=3600)
    ] = 30
    cache_bookmarks: Annotated[
        bool, doc("Add a cache marker so that a tier that is returned to finds its prompt cache.")
    ] = True
    ledger: Annotated[
        bool, doc("Keep the ledger in $XDG_STATE_HOME/shunt. If not, it is in memory only.")
    ] = True
    keep_warm: Annotated[
        bool, doc("Refresh the prompt cache of a Claude Code conversation while it pauses.")
    ] = True
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    pool: Pool = Pool()
    auth: InboundAuth | None = None
    codex_endpoint: CodexEndpoint | None = None

    def __post_init__(self) -> None:
        try:
            Address.parse(self.bind)
        except ValueError as error:
            raise ConfigError("bind", str(error)) from None


class Retry(Table):
    """Resending after a failure to connect. No HTTP status is retried: it may have been billed."""

    max_retries: Annotated[Count, doc("Tries after the first.", le=10)] = 2
    initial_backoff_ms: Annotated[Count, doc("The longest wait before the first retry.")] = 500
    max_backoff_ms: Annotated[Count, doc("The longest wait before any retry.")] = 8000
    multiplier: Annotated[float, doc("How that wait grows with each retry.", ge=1)] = 2.0

    def __post_init__(self) -> None:
        for key in ("initial_backoff_ms", "max_backoff_ms"):
            if self.max_retries and not getattr(self, key):
                raise ConfigError(key, "expected an integer above 0 while retries are on")


class AccountTable(Table):
    """A key or a login in a pool. A session keeps to one. A bare string is the `name`."""

    shorthand: ClassVar = "name"
    refused: ClassVar = frozenset(
        "credentials token_env uuid threshold threshold_5h threshold_7d threshold_fable".split()
    )

    name: Annotated[AccountName, doc("Unique. For a login, the `--name` of `shunt login`.")]
    env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    key: Annotated[Text | None, _KEY] = None
    priority: Annotated[int, doc("Lower is tried first when a session has to move.")] = 100
    disabled: Annotated[bool, doc("Skip it, without moving other accounts' sessions.")] = False


def _check_accounts(mode: AuthMode, accounts: tuple[AccountTable, ...]) -> None:
    if mode not in ("api_key", PLAN_AUTH):
        why = f". {why_not_built('claude')}" * (mode == "passthrough")
        raise ConfigError("accounts", f'expected only with auth "api_key" or "{PLAN_AUTH}"{why}')
    if not accounts or len({account.name for account in accounts}) < len(accounts):
        raise ConfigError("accounts", "expected one or more accounts, with different names")
    for account in accounts:
        where, sources = entry("accounts", account.name), bool(account.env) + bool(account.key)
        if mode == "api_key" and sources != 1:
            raise ConfigError(where, "expected either `env` or `key`")
        if mode == PLAN_AUTH and sources:
            raise ConfigError(where, "a login has no `env` or `key`; `shunt login` makes it")


class AuthTable(Table):
    """The credential that an upstream gets. A bare string is the `mode`."""

    shorthand: ClassVar = "mode"

    mode: Annotated[
        AuthMode,
        doc("The caller's own, a key of the gateway's, the logins of `shunt login`, or none."),
    ]
    env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    key: Annotated[Text | None, _KEY] = None
    header: Annotated[
        KeyHeader | None, doc("How an `anthropic` upstream takes the key; `bearer` by default.")
    ] = None
    account: Annotated[
        AccountName | None, doc("The one login to use. Without it or `accounts`, all are pooled.")
    ] = None
    accounts: tuple[AccountTable, ...] | None = None

    def __post_init__(self) -> None:
        modes = {"env": "api_key", "key": "api_key", "header": "api_key", "account": PLAN_AUTH}
        for key, mode in modes.items():
            if getattr(self, key) is not None and self.mode != mode:
                raise ConfigError(key, f'expected only with mode = "{mode}"')
        keys = ("env", "key", "account", "accounts")
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ConfigError(given[1], f"expected only one of `{given[0]}` and `{given[1]}`")
        if self.accounts is not None:
            _check_accounts(self.mode, self.accounts)


class UpstreamKeys(Table):
    """The keys that `[[upstreams]]` and `[providers.*]` share."""

    tuning: ClassVar = ("count_tokens", "tool_search")

    kind: Annotated[Kind | None, doc("The protocol. Required without a preset.")] = None
    base_url: Annotated[str | None, doc("Required without a preset.")] = None
    dialect: Annotated[
        Text | None,
        doc(
            "The provider whose habits it has: one of the dialects below. By default, by its host."
        ),
    ] = None
    effort: Annotated[Text | None, _EFFORT] = None
    service_tier: Annotated[ServiceTier | None, _SERVICE_TIER] = None
    max_tokens: Annotated[Positive | None, doc("A ceiling on the request's value.")] = None
    claude_login: Annotated[
        Literal["detect", "subscription"],
        doc(
            "How a Claude login that is passed through is billed. `detect` goes by the limits that"
            " its answers report. Say `subscription` if a proxy drops those headers."
        ),
    ] = "detect"
    headers: Annotated[
        dict[HeaderName, HeaderValue], doc("Name = value, set on each request.")
    ] = {}
    retry: Retry = Retry()
    websocket: Annotated[
        bool | str | None,
        doc(
            'With kind = "responses": keep a WebSocket for each conversation, and send only the '
            "new items of a turn. Off by default. A string has no effect."
        ),
    ] = None
    request_compression: Annotated[
        bool | str | None,
        doc(
            "Send request bodies of 16 KiB or more gzipped. By default this is on only for "
            "api.anthropic.com, and not through a proxy or with certificates of your own. "
            "A string has no effect."
        ),
    ] = None
    count_tokens: Annotated[bool | str | None, _NO_EFFECT] = None
    tool_search: Annotated[bool | str | None, _NO_EFFECT] = None

    def __post_init__(self) -> None:
        for name in self.headers:
            if name.lower().encode() in headers.HOP_BY_HOP | headers.CREDENTIALS:
                problem = "a credential belongs in `auth`, and hop-by-hop headers cannot be set"
                raise ConfigError(f"headers.{name}", problem)


class UpstreamTable(UpstreamKeys, kw_only=True):
    """A place to send requests. They are tried in file order, and replace the built-in ones."""

    name: Annotated[Text, doc("What routes call it. Unique.")]
    provider: Annotated[str | None, doc("One of the presets below.")] = None
    auth: AuthTable | None = None


class ProviderTable(UpstreamKeys):
    """The upstream NAME, without failover. `anthropic`, `openai` and `xai` exist already."""

    auth: Annotated[AuthMode | None, doc("As `auth.mode` of an upstream.")] = None
    api_key_env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    api_key_header: Annotated[KeyHeader | None, doc("As `auth.header` of an upstream.")] = None
    accounts: tuple[AccountTable, ...] | None = None


class Model(Table, kw_only=True):
    """An id that the gateway lists and serves."""

    id: Annotated[Target, doc("What a client asks for.")]
    display_name: Annotated[str | None, doc("Its name in the client's model list.")] = None
    upstream_model: Annotated[
        dict[Text, Text] | None,
        doc("Upstream name = backend id. They are tried in `[[upstreams]]` order."),
    ] = None
    router: RouterTable | None = None
    subagents: OverlayTable | None = None

    def __post_init__(self) -> None:
        if self.upstream_model == {}:
            raise ConfigError("upstream_model", "expected at least one upstream")
        if self.upstream_model and self.router:
            raise ConfigError("router", "cannot stand beside `upstream_model`")

    @property
    def is_routed(self) -> bool:
        return self.router is not None or self.subagents is not None


class Route(PlainRoute, kw_only=True):
    """Sends one id to one upstream."""

    effort: Annotated[Text | None, doc("For a translated kind; beats the upstream's.")] = None
    service_tier: Annotated[
        ServiceTier | None, doc("For a translated kind; beats the upstream's.")
    ] = None


class RoutePrefix(Table, kw_only=True):
    """Sends ids that start alike to one upstream. The first match in the file wins."""

    prefix: Annotated[str, doc("It stays on the id.")]
    provider: Annotated[Text, doc("The upstream's name.")]


class CatalogEntry(Table):
    """Facts about backend id NAME, over the packaged ones. Prices are USD a million tokens."""

    context_window: Annotated[Positive | None, doc("In tokens.")] = None
    max_output: Annotated[Positive | None, doc("The highest `max_tokens` it takes.")] = None
    thinking: Annotated[
        Literal["budget", "adaptive", "always"] | None, doc("The kind of thinking it takes.")
    ] = None
    effort: Annotated[
        tuple[str, ...] | str | None,
        doc("The effort levels it takes; a string is split at spaces."),
    ] = None
    system_messages: Annotated[
        bool | None, doc("It takes role `system` inside `messages`. By default, if it is Claude.")
    ] = None
    message_effort: Annotated[
        bool | None, doc("It takes an effort on such a message. By default, if it is Claude.")
    ] = None
    binds_thinking: Annotated[
        bool | None,
        doc("It refuses its thinking after an edit to the history. By default, if it is Claude."),
    ] = None
    forced_tools: Annotated[bool, doc("It takes a `tool_choice` of `any` or `tool`.")] = True
    sampling: Annotated[bool, doc("It takes `temperature`, `top_p` and `top_k`.")] = True
    fast: Annotated[bool, doc("It takes `speed`.")] = True
    between_tools: Annotated[bool, doc("It takes thinking of that type.")] = False
    structured_output: Annotated[bool, doc("As a judge, it takes a JSON schema.")] = True
    images: Annotated[bool | None, doc("It takes images. By default, as its dialect says.")] = None
    documents: Annotated[bool | None, doc("It takes PDFs. The default is likewise.")] = None
    web_search: Annotated[
        bool | None, doc("It searches the web, which none does on Chat. The default is likewise.")
    ] = None
    input_price: Annotated[Price | None, doc("Without it, costs are unknown.")] = None
    output_price: Annotated[Price | None, doc("Without it, costs are unknown.")] = None
    cache_read_price: Annotated[Price | None, doc("By default, the input price.")] = None
    cache_write_price: Annotated[Price | None, doc("By default, the input price.")] = None
    cache_write_1h_price: Annotated[Price | None, doc("By default, the write price.")] = None
    long_prompt_tokens: Annotated[Positive | None, doc("A larger prompt is a long one.")] = None
    long_prompt_factor: Annotated[Price, doc("Multiplies every price of a long request.")] = 1.0

    @property
    def is_priced(self) -> bool:
        return self.input_price is not None and self.output_price is not None


class Budget(Table):
    """Dollars that may be paid with keys, by local time. Subscription use does not count."""

    day: Annotated[Price | None, doc("From midnight.")] = None
    week: Annotated[Price | None, doc("From Monday.")] = None
    month: Annotated[Price | None, doc("From the first.")] = None


class File(Table):
    """The top level."""

    refused: ClassVar = frozenset({"sentry", "otel"})

    auto_include_builtin_models: Annotated[
        bool, doc("`/v1/models` also lists the default provider's models.")
    ] = True
    server: Server = Server()
    budget: Budget = Budget()
    upstreams: tuple[UpstreamTable, ...] = ()
    providers: dict[Text, ProviderTable] = {}
    models: tuple[Model, ...] = ()
    routes: tuple[Route, ...] = ()
    route_prefixes: tuple[RoutePrefix, ...] = ()
    catalog: dict[Text, CatalogEntry] = {}

    def __post_init__(self) -> None:
        if self.upstreams and self.providers:
            raise ConfigError("providers", "use either [[upstreams]] or [providers.*], not both")
