"""Each provider's habits, and its presets. To add a provider, add a row to `DIALECTS`.

A dialect shapes requests only. Answers and errors are read in one way, whoever sends them.
Where a row tells models apart it uses a regular expression, which is searched for in the
backend's id. A catalog entry beats it.
"""

import re
from enum import Flag, auto
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.plan import API, PLAN, PLAN_AUTH
from shunt_trio.config.schema import AuthMode, KeyHeader, Kind


class Preset(NamedTuple):
    """The defaults that an upstream gets by naming a `provider`: protocol, address and key."""

    kind: Kind
    base_url: str
    env: str | None = None
    model: str = ""  # for `shunt init` to start from
    header: KeyHeader = "bearer"
    mode: AuthMode = "api_key"


class Mend(Flag):
    """The rewrites of tool schemas that a provider needs, beyond those that all but Claude get."""

    NONE = 0
    REFS = auto()  # no `$ref`
    TYPES = auto()  # every schema has one `type`, or else an `anyOf` of such schemas
    OPENAPI = auto()  # only the keywords of OpenAPI 3.0, and only strings in an `enum`
    GRAMMAR = auto()  # nothing that a compiler from schema to grammar fails on


MAX_ID = 200  # no more of an id is looked at: a client may send any
_NO_MODEL = "(?!)"
_EVERY_KIND: tuple[Kind, ...] = ("anthropic", "responses", "openai_chat")


class Dialect(Struct, frozen=True):
    """How one provider differs from others with the same protocol, in what it accepts."""

    name: str
    hosts: tuple[str, ...] = ()  # a domain, with its subdomains, or ":port"
    presets: dict[str, Preset] = {}
    models: str = _NO_MODEL  # its own, whose `schemas` and `is_strict` hold wherever they run
    serves_claude: bool = False  # if not, a Claude id is only an alias for a model of its own

    # What it can do, and over which kinds.
    documents: tuple[Kind, ...] = ()
    web_search: tuple[Kind, ...] = ()
    text_only: str = _NO_MODEL
    max_output: int | None = None
    efforts: dict[str, str] = {}  # models -> the levels that they take; the first match counts
    forced_tools: bool = True  # while it thinks
    sampling: bool = True
    schemas: Mend = Mend.NONE

    # What it asks of a history.
    needs_reasoning: bool = False  # on each assistant message, also one that another model wrote
    unsigned_call: dict[str, object] = {}  # the `extra_content` of another model's call
    is_strict: bool = False  # ids of nine letters and digits, and no user message after a result

    # Its fields on Chat Completions.
    limit_field: str = "max_tokens"
    limit_takes_window: bool = False  # it refuses a turn if prompt and limit do not both fit
    cuts_prompts: bool = False  # it drops the start of a prompt that is too long, and says nothing
    system_role: str = "user"  # of a system message in the middle of the history
    effort_field: Literal["reasoning_effort", "reasoning"] = "reasoning_effort"
    thinking_switch: bool = False  # `thinking` turns it on and off
    json_schema: bool = True  # if not, `json_object`, with the schema in the prompt
    stream_options: bool = True
    cache_key: bool = False
    document_part: Literal["file", "document_url"] = "file"
    tools_without_effort: str = _NO_MODEL  # these take tools only at the effort `none`
    responses_only: str = _NO_MODEL  # and these have no such effort, so they go to Responses

    # Its fields on Responses.
    openai_extras: bool = False  # role `developer`, verbosity, summaries, tiers, search options
    takes_output_limit: bool = True
    tools_in_namespace: bool = False  # functions are offered as one group


GPT_EFFORTS = {
    r"gpt-[34]|gpt-.*-chat": "",
    r"gpt-5-pro": "high",
    r"gpt-5\.\d-pro": "medium high xhigh",
    r"gpt-(5\.([6-9]|\d\d)|[6-9])": "low medium high xhigh max",
    r"gpt-5\.[2-5]|codex-max": "low medium high xhigh",
    r"gpt-(5|oss)|\bo\d": "low medium high",
    "": "low medium high xhigh",
}

_OPENAI = Dialect(
    "openai",
    ("api.openai.com",),
    {"openai": Preset("responses", "https://api.openai.com/v1", "OPENAI_API_KEY", "gpt-6-luna")},
    documents=("responses", "openai_chat"),
    web_search=("responses",),
    efforts=GPT_EFFORTS,
    sampling=False,
    limit_field="max_completion_tokens",
    system_role="developer",
    cache_key=True,
    openai_extras=True,
    tools_without_effort=r"gpt-(5\.([4-9]|\d\d)|[6-9])",
    responses_only=r"gpt-([5-9][.\d]*-(astra|pro|codex)\b|6\.\d+-sol)",
)

# A server that is none of those below. It may be a proxy in front of Claude or of OpenAI.
PLAIN = Dialect(
    "plain",
    serves_claude=True,
    documents=("anthropic", "responses"),
    web_search=("anthropic", "responses"),
    openai_extras=True,
)

_ROWS = (
    replace(
        PLAIN,
        presets={
            "anthropic": Preset(
                "anthropic", "https://api.anthropic.com", header="x_api_key", mode="passthrough"
            ),
            "opencode": Preset(
                "anthropic",
                "https://opencode.ai/zen",
                "OPENCODE_API_KEY",
                "claude-sonnet-5-6",
                "x_api_key",
            ),
        },
    ),
    _OPENAI,
    replace(
        _OPENAI,
        name=PLAN,
        hosts=(),  # it is OpenAI's, so the auth mode suggests this one
        presets={PLAN: Preset("responses", API, model="gpt-6-luna", mode=PLAN_AUTH)},
        takes_output_limit=False,
        tools_in_namespace=True,
    ),
    replace(
        _OPENAI,
        name="azure",
        hosts=(
            "openai.azure.com",
            "openai.azure.us",
            "ai.azure.com",
            "cognitiveservices.azure.com",
        ),
        presets={},
        serves_claude=True,
    ),
    Dialect(
        "openrouter",
        ("openrouter.ai",),
        {
            "openrouter": Preset(
                "anthropic",
                "https://openrouter.ai/api",
                "OPENROUTER_API_KEY",
                "deepseek/deepseek-v4.1-flash",
            )
        },
        serves_claude=True,
        documents=_EVERY_KIND,
        web_search=("anthropic", "responses"),
        efforts={"": "low medium high xhigh max"},
        effort_field="reasoning",
        openai_extras=True,
    ),
    Dialect(
        "deepseek",
        ("api.deepseek.com",),
        {
            "deepseek": Preset(
                "anthropic",
                "https://api.deepseek.com/anthropic",
                "DEEPSEEK_API_KEY",
                "deepseek-flash",
            )
        },
        web_search=("anthropic",),
        text_only=r"v4-pro|chat|reasoner",
        efforts={"": "low high max"},
        forced_tools=False,
        needs_reasoning=True,
        thinking_switch=True,
        json_schema=False,
    ),
    Dialect(
        "kimi",
        ("api.moonshot.ai", "api.moonshot.cn", "api.kimi.com"),
        {
            "kimi": Preset(
                "anthropic", "https://api.moonshot.ai/anthropic", "MOONSHOT_API_KEY", "kimi-k3"
            )
        },
        models=r"kimi",
        efforts={r"k[3-9]": "low high max"},
        forced_tools=False,
        sampling=False,
        schemas=Mend.REFS | Mend.TYPES,
        needs_reasoning=True,
    ),
    Dialect(
        "glm",
        ("api.z.ai", "open.bigmodel.cn"),
        {
            "zai": Preset(
                "anthropic", "https://api.z.ai/api/anthropic", "ZAI_API_KEY", "glm-5.3-flash"
            ),
            "zhipu": Preset(
                "anthropic",
                "https://open.bigmodel.cn/api/anthropic",
                "ZHIPUAI_API_KEY",
                "glm-5.3-flash",
            ),
        },
        models=r"glm",
        text_only=r"glm-(4(\.\d)?|5(\.[12])?)(-|$)|glm-5\.3$",
        efforts={r"glm-(5\.[3-9]|[6-9])": "low high max"},
        forced_tools=False,
        schemas=Mend.REFS,
        json_schema=False,
    ),
    Dialect(
        "minimax",
        ("api.minimax.io", "api.minimax.cn", "api.minimaxi.com"),
        {
            "minimax": Preset(
                "anthropic", "https://api.minimax.io/anthropic", "MINIMAX_API_KEY", "MiniMax-M3"
            ),
            "minimax-cn": Preset(
                "anthropic", "https://api.minimax.cn/anthropic", "MINIMAX_API_KEY", "MiniMax-M3"
            ),
        },
        text_only=r"-m[12]",
        sampling=False,
        json_schema=False,
    ),
    Dialect(
        "mistral",
        ("mistral.ai",),
        {
            "mistral": Preset(
                "openai_chat",
                "https://api.mistral.ai/v1",
                "MISTRAL_API_KEY",
                "mistral-medium-latest",
            )
        },
        models=r"stral\b|[im]xtral",
        documents=("openai_chat",),
        text_only=r"codestral",
        is_strict=True,
        stream_options=False,
        document_part="document_url",
    ),
    Dialect(
        "gemini",
        ("googleapis.com",),
        {
            "gemini": Preset(
                "openai_chat",
                "https://generativelanguage.googleapis.com/v1beta/openai",
                "GEMINI_API_KEY",
                "gemini-3.8-flash",
            )
        },
        models=r"gemini",
        serves_claude=True,
        max_output=65536,
        efforts={r"gemini-(?!1|2\.0)": "low medium high"},
        schemas=Mend.REFS | Mend.TYPES | Mend.OPENAPI,
        unsigned_call={"google": {"thought_signature": "skip_thought_signature_validator"}},
    ),
    Dialect(
        "groq",
        ("api.groq.com",),
        {
            "groq": Preset(
                "openai_chat",
                "https://api.groq.com/openai/v1",
                "GROQ_API_KEY",
                "openai/gpt-oss-120b",
            )
        },
        text_only=r"gpt-oss|llama-3|minimax-m2",
        max_output=16384,
        efforts={r"gpt-oss|qwen3\.8": "low medium high"},
        limit_field="max_completion_tokens",
        json_schema=False,
    ),
    Dialect(
        "xai",
        ("x.ai",),
        {"xai": Preset("responses", "https://api.x.ai/v1", "XAI_API_KEY", "grok-4.7")},
        models=r"grok",
        documents=("responses",),
        web_search=("responses",),
        efforts={
            r"grok-3-mini": "low high",
            r"grok-([34](-|$)|4\.20|code|build|composer)": "",
            "": "low medium high",
        },
        schemas=Mend.GRAMMAR,
    ),
    Dialect(
        "ollama",
        (":11434", "ollama.com"),
        {
            "ollama": Preset(
                "openai_chat", "http://127.0.0.1:11434/v1", None, "qwen3-coder", mode="none"
            )
        },
        schemas=Mend.REFS,
        cuts_prompts=True,
    ),
    Dialect(
        "vllm",
        presets={
            "vllm": Preset(
                "openai_chat", "http://127.0.0.1:8000/v1", None, "Qwen/Qwen3.8-27B", mode="none"
            )
        },
        limit_takes_window=True,
    ),
    Dialect(
        "llama.cpp",
        presets={
            "llama.cpp": Preset(
                "openai_chat", "http://127.0.0.1:8080/v1", None, "local", mode="none"
            )
        },
        schemas=Mend.REFS | Mend.GRAMMAR,
    ),
)
DIALECTS = {row.name: row for row in _ROWS}
PRESETS = {name: preset for row in _ROWS for name, preset in row.presets.items()}


def is_among(model: str, models: str) -> bool:
    """Return whether the regular expression `models` is found in a model's id, ignoring case."""
    return re.search(models, model[:MAX_ID], re.IGNORECASE) is not None


def suggested(host: str, port: int, preset: str | None) -> Dialect:
    """Return the dialect for an upstream that names none: by its host, else its preset, else
    plain.
    """
    ends = {row.name: tuple(f".{each}" for each in row.hosts) for row in _ROWS}
    by_host = (r for r in _ROWS if f".{host}".endswith(ends[r.name]) or f":{port}" in r.hosts)
    return next(by_host, None) or next((row for row in _ROWS if preset in row.presets), PLAIN)


@lru_cache(maxsize=256)
def spoken_by(name: str, model: str) -> Dialect:
    """Return the dialect called `name`, with the extra rules that `model`'s own maker needs.

    For example, a Gemini model needs Gemini's schema rewrites whichever provider serves it.
    """
    dialect = DIALECTS[name]
    maker = next((row for row in _ROWS if is_among(model, row.models)), dialect)
    return replace(
        dialect,
        schemas=dialect.schemas | maker.schemas,
        is_strict=dialect.is_strict or maker.is_strict,
    )
