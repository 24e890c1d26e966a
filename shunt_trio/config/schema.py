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
    "The reasoning effort to ask of an upstream of kind `responses` or `openai_chat`:"
    " `low`, `medium`, `high`, `xhigh`, `max`, or `off` for a model that does not"
    " reason. Other text is sent as written."
)
_SERVICE_TIER = doc(
    "The service tier to ask of an upstream of kind `responses` or `openai_chat`."
    " `fast` means `priority`, and `default` asks for none. Give a tier's prices in"
    " the catalog, under `MODEL@priority` or `MODEL@flex`."
)
_KEY = doc("The key itself, best written as `${file:/path}`.")
_NO_EFFECT = doc("Accepted so that a config of the Rust shunt loads. No effect.")


class Limits(Table):
    """Limits on the size of requests, in bytes."""

    refused: ClassVar = frozenset({"max_request_header_bytes", "max_url_length"})

    max_request_bytes: Annotated[
        Positive, doc("The largest body that a request may have. A larger one gets status 413.")
    ] = 32 << 20
    max_buffered_bytes: Annotated[
        Positive,
        doc(
            "The most that the bodies of all running requests may add up to. A request that"
            " would exceed it gets status 503."
        ),
    ] = 256 << 20

    def __post_init__(self) -> None:
        if self.max_buffered_bytes < self.max_request_bytes:
            raise ConfigError("max_buffered_bytes", "expected at least `max_request_bytes`")


class Timeouts(Table):
    """How many milliseconds an upstream may keep a turn waiting. 0 turns a timeout off."""

    upstream_ttfb_ms: Annotated[
        Count,
        doc(
            "How long to wait for a response to begin, from the end of the upload. A request"
            " that is not streamed gets at least 600000."
        ),
    ] = 120_000
    upstream_idle_ms: Annotated[
        Count, doc("How long an answer that has begun may be silent before it counts as cut off.")
    ] = 300_000


class InboundAuth(Table):
    """With this table, even empty, a caller needs a token to spend the gateway's keys."""

    header: Annotated[
        HeaderName,
        doc(
            "The header in which a client sends its token. `Authorization: Bearer` and"
            " `x-api-key` work too."
        ),
    ] = "x-shunt-token"
    tokens_env: Annotated[
        Variable, doc("The variable that lists the tokens, as `name:token,name:token`.")
    ] = "SHUNT_CLIENT_TOKENS"
    models: Annotated[
        dict[Text, tuple[Text, ...]],
        doc(
            "For a token's name, the model ids that it may ask for. `*` matches any text. A"
            " token that is not listed may ask for any id."
        ),
    ] = {}


class PlainRoute(Table, kw_only=True):
    """Sends one model id to one upstream."""

    model: Annotated[
        Target, doc("The id that a client asks for, or that a router picks. It is matched exactly.")
    ]
    provider: Annotated[Text, doc("The name of the upstream to send it to.")]
    upstream_model: Annotated[
        Text | None, doc("The upstream's own name for the model, if that is different.")
    ] = None


class CodexEndpoint(Table, kw_only=True):
    """Relays requests in OpenAI's Responses protocol, such as Codex CLI's, without translating.

    A Claude id, or an id that has a router, is still translated unless it is in `routes`.
    """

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
        str,
        doc(
            "Where the gateway listens: an IP address or `localhost`, and a port. An address"
            " that other machines can reach needs `[server.auth]`."
        ),
    ] = "127.0.0.1:3001"
    auto_start: Annotated[
        bool, doc("Let `shunt claude` start a gateway if nothing listens at `bind`.")
    ] = True
    default_provider: Annotated[
        Text, doc("The name of the upstream that serves every id without a route.")
    ] = "anthropic"
    sse_keepalive_seconds: Annotated[
        Count,
        doc(
            "After this much silence in a stream, the client gets a ping so that it keeps"
            " waiting. 0 turns pings off."
        ),
    ] = 15
    max_concurrent_requests: Annotated[
        Count,
        doc("How many requests may run at once. A further one gets status 503. 0 means no limit."),
    ] = 1024
    shutdown_timeout_seconds: Annotated[
        Positive, doc("How long running requests may take to finish at shutdown.", le=3600)
    ] = 30
    cache_bookmarks: Annotated[
        bool,
        doc(
            "When a session returns to a Claude model, add a cache marker so that the model"
            " finds its earlier prompt cache."
        ),
    ] = True
    ledger: Annotated[
        bool,
        doc(
            "Save what each turn cost in ~/.local/state/shunt/ledger.sqlite. If false,"
            " spending and budgets start from zero at each restart."
        ),
    ] = True
    keep_warm: Annotated[
        bool,
        doc(
            "While a conversation on an API key pauses, send small paid requests that stop"
            " its prompt cache from expiring."
        ),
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
    """How to try again after a failure to connect.

    A request that got any HTTP status is not retried in this way, since it may have been billed.
    """

    max_retries: Annotated[
        Count, doc("How many more times to try after the first failure.", le=10)
    ] = 2
    initial_backoff_ms: Annotated[Count, doc("The longest wait before the first retry.")] = 500
    max_backoff_ms: Annotated[Count, doc("The longest wait before any retry.")] = 8000
    multiplier: Annotated[
        float, doc("The factor by which the longest wait grows with each retry.", ge=1)
    ] = 2.0

    def __post_init__(self) -> None:
        for key in ("initial_backoff_ms", "max_backoff_ms"):
            if self.max_retries and not getattr(self, key):
                raise ConfigError(key, "expected an integer above 0 while retries are on")


class AccountTable(Table):
    """One key or ChatGPT login in a pool. Each session stays on one account while that works.

    In place of the table, you may write just its `name` as a string.
    """

    shorthand: ClassVar = "name"
    refused: ClassVar = frozenset(
        "credentials token_env uuid threshold threshold_5h threshold_7d threshold_fable".split()
    )

    name: Annotated[
        AccountName,
        doc(
            "A name of your choice, different for each account. For a login, the `--name`"
            " that you gave to `shunt login`."
        ),
    ]
    env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    key: Annotated[Text | None, _KEY] = None
    priority: Annotated[
        int,
        doc("When a session has to leave its account, those with a lower number are tried first."),
    ] = 100
    disabled: Annotated[
        bool,
        doc(
            "Do not use this account. Unlike removing it, this moves no sessions between the"
            " other accounts."
        ),
    ] = False


def _check_accounts(mode: AuthMode, accounts: tuple[AccountTable, ...]) -> None:
    """Raise `ConfigError` unless a pool's accounts have distinct names and suit the auth mode.

    An account with an API key needs either `env` or `key`. A plan's login has neither.
    """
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
    """The credential that an upstream gets. In place of the table, you may write its `mode`."""

    shorthand: ClassVar = "mode"

    mode: Annotated[
        AuthMode,
        doc(
            "`passthrough` sends the client's own key or login, `api_key` a key from this"
            " config, `chatgpt_plan_oauth` a login from `shunt login`, and `none` nothing."
        ),
    ]
    env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    key: Annotated[Text | None, _KEY] = None
    header: Annotated[
        KeyHeader | None,
        doc(
            "The header in which an upstream of kind `anthropic` gets the key. The default is"
            " `bearer`, which means `Authorization: Bearer`."
        ),
    ] = None
    account: Annotated[
        AccountName | None,
        doc(
            "The one ChatGPT login to use. With neither this nor `accounts`, all your logins"
            " are pooled."
        ),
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

    kind: Annotated[
        Kind | None,
        doc(
            "The protocol that the upstream speaks: Anthropic's Messages, OpenAI's Responses,"
            " or Chat Completions. Required without a preset."
        ),
    ] = None
    base_url: Annotated[str | None, doc("The upstream's address. Required without a preset.")] = (
        None
    )
    dialect: Annotated[
        Text | None,
        doc(
            "Which provider's quirks to allow for; see DIALECTS. By default it is chosen by"
            " the preset or the host."
        ),
    ] = None
    effort: Annotated[Text | None, _EFFORT] = None
    service_tier: Annotated[ServiceTier | None, _SERVICE_TIER] = None
    max_tokens: Annotated[
        Positive | None,
        doc("A request that asks for more output tokens than this is lowered to it."),
    ] = None
    claude_login: Annotated[
        Literal["detect", "subscription"],
        doc(
            "How a Claude login that is passed through is billed. `detect` goes by the limits that"
            " its answers report. Say `subscription` if a proxy drops those headers."
        ),
    ] = "detect"
    headers: Annotated[
        dict[HeaderName, HeaderValue], doc("Headers to set on every request to this upstream.")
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
    """A place to send requests to, such as a provider's API or a local server.

    This list replaces the built-in upstreams. A model that names several tries them in this order.
    """

    name: Annotated[Text, doc("A name of your choice, by which routes and models refer to it.")]
    provider: Annotated[
        str | None, doc("A preset, which fills in `kind`, `base_url` and `auth`; see PRESETS.")
    ] = None
    auth: AuthTable | None = None


class ProviderTable(UpstreamKeys):
    """A shorter way to define or change the upstream NAME, for a config that needs no failover.

    `anthropic`, `openai` and `xai` exist already. A file cannot have both this and `[[upstreams]]`.
    """

    auth: Annotated[
        AuthMode | None, doc("The credential that it gets. See `mode` under `[upstreams.auth]`.")
    ] = None
    api_key_env: Annotated[Variable | None, doc("The variable that holds the key.")] = None
    api_key_header: Annotated[
        KeyHeader | None,
        doc("The header in which it gets the key. See `header` under `[upstreams.auth]`."),
    ] = None
    accounts: tuple[AccountTable, ...] | None = None


class Model(Table, kw_only=True):
    """A model id that the gateway lists and serves, usually with a router or with upstreams."""

    id: Annotated[Target, doc("The id that a client asks for, as in `--model`.")]
    display_name: Annotated[str | None, doc("Its name in the client's model list.")] = None
    upstream_model: Annotated[
        dict[Text, Text] | None,
        doc(
            "For each upstream that may serve this id, its own name for the model. They are"
            " tried in the order of `[[upstreams]]`."
        ),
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
        """Whether this id has a router, or an overlay for its sub-agents."""
        return self.router is not None or self.subagents is not None


class Route(PlainRoute, kw_only=True):
    """Sends one model id to one upstream."""

    effort: Annotated[
        Text | None,
        doc(
            "Overrides the upstream's key of the same name for this id. It has no effect on"
            " an upstream of kind `anthropic`."
        ),
    ] = None
    service_tier: Annotated[
        ServiceTier | None,
        doc(
            "Overrides the upstream's key of the same name for this id. It has no effect on"
            " an upstream of kind `anthropic`."
        ),
    ] = None


class RoutePrefix(Table, kw_only=True):
    """Sends ids that start alike to one upstream. The first match in the file wins."""

    prefix: Annotated[
        str, doc("How the ids start. The upstream gets the whole id, with this prefix.")
    ]
    provider: Annotated[Text, doc("The name of the upstream to send it to.")]


class CatalogEntry(Table):
    """What a model costs and accepts. NAME is the upstream's own name for the model.

    Claude models are known already, and an entry for one overrides only the keys that it gives.
    Prices are in US dollars for a million tokens.
    """

    context_window: Annotated[
        Positive | None, doc("How many tokens the model's context window holds.")
    ] = None
    max_output: Annotated[
        Positive | None, doc("The highest `max_tokens` that the model accepts.")
    ] = None
    thinking: Annotated[
        Literal["budget", "adaptive", "always"] | None,
        doc(
            "How the model thinks: within a `budget` of tokens, `adaptive`, or adaptively and"
            " `always`, so that thinking cannot be turned off."
        ),
    ] = None
    effort: Annotated[
        tuple[str, ...] | str | None,
        doc("The effort levels that the model accepts. A string is split at spaces."),
    ] = None
    system_messages: Annotated[
        bool | None,
        doc(
            "Whether the model accepts the role `system` inside `messages`. By default, only"
            " Claude does."
        ),
    ] = None
    message_effort: Annotated[
        bool | None,
        doc("Whether the model accepts an effort on such a message. By default, only Claude does."),
    ] = None
    binds_thinking: Annotated[
        bool | None,
        doc(
            "Whether the model refuses its earlier thinking once the history before it has"
            " changed. By default, only Claude does."
        ),
    ] = None
    forced_tools: Annotated[
        bool, doc("Whether the model accepts a `tool_choice` of `any` or `tool`.")
    ] = True
    sampling: Annotated[
        bool, doc("Whether the model accepts `temperature`, `top_p` and `top_k`.")
    ] = True
    fast: Annotated[bool, doc("Whether the model has fast mode, and so accepts `speed`.")] = True
    between_tools: Annotated[
        bool, doc("Whether the model accepts thinking of the type `between_tools`.")
    ] = False
    structured_output: Annotated[
        bool, doc("Whether the model, as a judge, accepts a JSON Schema for its verdict.")
    ] = True
    images: Annotated[
        bool | None, doc("Whether the model accepts images. The default depends on its dialect.")
    ] = None
    documents: Annotated[
        bool | None, doc("Whether the model accepts PDFs. The default depends on its dialect.")
    ] = None
    web_search: Annotated[
        bool | None,
        doc(
            "Whether the model can search the web. The default depends on its dialect. No"
            " model can over Chat Completions."
        ),
    ] = None
    input_price: Annotated[
        Price | None, doc("The price of input. Without it, the model's cost is unknown.")
    ] = None
    output_price: Annotated[
        Price | None, doc("The price of output. Without it, the model's cost is unknown.")
    ] = None
    cache_read_price: Annotated[
        Price | None, doc("The price of reading the cache. By default, `input_price`.")
    ] = None
    cache_write_price: Annotated[
        Price | None, doc("The price of writing the cache. By default, `input_price`.")
    ] = None
    cache_write_1h_price: Annotated[
        Price | None,
        doc("The price of writing the one-hour cache. By default, `cache_write_price`."),
    ] = None
    long_prompt_tokens: Annotated[
        Positive | None,
        doc(
            "A request with more prompt tokens than this costs `long_prompt_factor` times as much."
        ),
    ] = None
    long_prompt_factor: Annotated[
        Price, doc("Multiplies every price of a request that exceeds `long_prompt_tokens`.")
    ] = 1.0

    @property
    def is_priced(self) -> bool:
        """Whether the entry has both an input price and an output price."""
        return self.input_price is not None and self.output_price is not None


class Budget(Table):
    """The most that you want to pay, in US dollars. At the limit, paid models are refused.

    Keys, Console sign-ins and a subscription's overage count. Use that a subscription covers does
    not. Periods go by your local time.
    """

    day: Annotated[Price | None, doc("The limit for one day, from midnight.")] = None
    week: Annotated[Price | None, doc("The limit for one week, from Monday.")] = None
    month: Annotated[Price | None, doc("The limit for one month, from its first day.")] = None


class File(Table):
    """The top level."""

    refused: ClassVar = frozenset({"sentry", "otel"})

    auto_include_builtin_models: Annotated[
        bool, doc("Have `/v1/models` list the default provider's models after your own.")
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
