"""Known providers, and those of other gateways that this one does not serve."""

from typing import Any, NamedTuple

from shunt_trio.config.errors import unsupported
from shunt_trio.config.schema import AuthMode, KeyHeader, Kind


class Preset(NamedTuple):
    kind: Kind
    base_url: str
    env: str | None = None
    header: KeyHeader = "bearer"
    mode: AuthMode = "api_key"


PRESETS = {
    "anthropic": Preset("anthropic", "https://api.anthropic.com", None, "x_api_key", "passthrough"),
    "openai": Preset("responses", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "xai": Preset("responses", "https://api.x.ai/v1", "XAI_API_KEY"),
    "kimi": Preset("anthropic", "https://api.moonshot.ai/anthropic", "MOONSHOT_API_KEY"),
    "zhipu": Preset("anthropic", "https://open.bigmodel.cn/api/anthropic", "ZHIPUAI_API_KEY"),
    "minimax-cn": Preset("anthropic", "https://api.minimax.cn/anthropic", "MINIMAX_API_KEY"),
    "openrouter": Preset("anthropic", "https://openrouter.ai/api", "OPENROUTER_API_KEY"),
    "deepseek": Preset("anthropic", "https://api.deepseek.com/anthropic", "DEEPSEEK_API_KEY"),
    "ollama": Preset("openai_chat", "http://127.0.0.1:11434/v1", mode="none"),
    "opencode": Preset("anthropic", "https://opencode.ai/zen", "OPENCODE_API_KEY", "x_api_key"),
}

# These exist without being declared, unless the file has [[upstreams]].
BUILT_IN = ("anthropic", "openai", "xai")

REFUSED_PRESETS = (
    "codex",
    "grok",
    "cursor",
    "kimi-code",
    "gemini",
    "antigravity",
    "antigravity-cli",
)
_REFUSED_KINDS = ("cursor", "gemini", "antigravity", "antigravity_cli")
_REFUSED_KEYS = ("classifier_model", "sandbox", "workspace_roots", "profile_dir")
_REFUSED_AUTH = [
    f"{name}_oauth"
    for name in ("claude", "chatgpt", "kimi", "xai", "cursor", "google", "antigravity")
]


def refusal(table: dict[str, Any], preset: object) -> str | None:
    """Why an upstream, as written, cannot be served."""
    auth = table.get("auth")
    suspects = [
        (preset, REFUSED_PRESETS),
        (table.get("kind"), _REFUSED_KINDS),
        (auth.get("mode") if isinstance(auth, dict) else auth, _REFUSED_AUTH),
        *((key, _REFUSED_KEYS) for key in table),
    ]
    return next((unsupported(str(name)) for name, refused in suspects if name in refused), None)
