"""What the soak's clients and mocks agree on, and the config that reaches every router."""

import re
import zlib
from typing import NamedTuple

from tests.support import chatgpt, configs

# Each secret is marked, so that one search finds any of them.
MARK = "PLANTED"
SECRETS = (MARK, chatgpt.SECRET)
TOKEN = f"{MARK}-key-gateway"
AUTH = {"x-shunt-token": TOKEN}
UPSTREAMS = ("anthropic", "pool", "chat", "responses", "judge", "chatgpt")
WITH_SOCKETS = ("responses", "chatgpt")
ACCOUNTS = ("a", "b")  # of the pool of keys, and again of the ChatGPT plans

SILENCE_MS = 2000
SLOTS = 96
MAX_BYTES = 4 << 20
AMPLE_BUDGET = 1e9

# Dollars for a million tokens: of input, read from the cache, written to it, and of output.
PRICES = {
    configs.CAPABLE: (5, 0.5, 6.25, 25),
    configs.EFFICIENT: (3, 0.3, 3.75, 15),
    configs.JUDGE: (1, 0.1, 1.25, 5),
    chatgpt.MODEL: (0.7, 0.07, 0.7, 3),
    "gpt-5": (1.25, 0.125, 1.25, 10),
    "qwen": (0.2, 0.05, 0.2, 0.6),
    "gratis": (0, 0, 0, 0),
}
_PRICE_KEYS = ("input_price", "cache_read_price", "cache_write_price", "output_price")


def key(name):
    return f"{MARK}-key-{name}"


def has_secret(text):
    return any(secret in text for secret in SECRETS)


def answer_to(turn):
    return f"{MARK}-answer to turn {turn}, in a few events: ünï \u2028 done."


class Tag(NamedTuple):
    """It is in each request's text, and so tells a mock whose call it has got."""

    session: int
    turn: int
    history: int  # the `checksum` of the request
    fault: str  # for the mocks to play, or nothing

    def __str__(self):
        return f"<<tag {self.session} {self.turn} {self.history} {self.fault}>>"

    @classmethod
    def find(cls, body):
        """Return the last tag in `body`, since a history may hold those of earlier turns."""
        *numbers, fault = re.findall(rb"<<tag (\d+) (\d+) (\d+) (\w*)>>", body)[-1]
        return cls(*map(int, numbers), fault.decode())


def passage(text):
    """A part of a history that must reach the upstream, whatever the protocol."""
    return f"<<passage {text}>>"


def checksum(body):
    """Of a request's passages, in their order."""
    return zlib.crc32(b"".join(re.findall(rb"<<passage [^>]*>>", body)))


def _key(name):
    return {"mode": "api_key", "key": key(name)}


_JUDGED = {"judge_timeout_ms": SILENCE_MS, "gated_max_bytes": 1 << 20}
_STRONG_WEAK = {"classifier_target": "judge", "strong_target": "big", "weak_target": "small"}
_CUSTOM = {
    "mode": "custom",
    "models": {"judge": ["judge"], "any": ["big", "small"], "big": ["big"], "small": ["small"]},
    "default_target": "big",
    "prompt": "Name a group.",
    "response_schema": '{"type": "object", "required": ["group"]}',
    "policy": {"type": "target_selector", "selector": "/group"},
}
_TIERS = {"capable_target": "big", "efficient_target": "small"}
_FALLBACK = {"classifier": {"target": "judge"}, "handoff_notes": {"escalation_note": "Go on."}}
_ROUTERS = {
    "adaptive": ("adaptive", {"capable_target": configs.CAPABLE, "efficient_target": "pooled"}),
    "stage": ("stage_router", _TIERS | _FALLBACK | _JUDGED),
    "auto": ("auto", {"capable_target": "gpt", "efficient_target": "local"}),
    "thrifty": ("auto", {"capable_target": "plan", "efficient_target": "free"}),
    "capability": (
        "llm_classifier",
        {"mode": "capability", "base_threshold": 0.5, "classify_trigger": "new_session"}
        | _STRONG_WEAK
        | _JUDGED,
    ),
    "custom": ("llm_classifier", _CUSTOM | _JUDGED),
    "escalation": ("llm_classifier", {"mode": "escalation"} | _STRONG_WEAK | _JUDGED),
    "composite": (
        "composite",
        {
            "classifier": {
                "target": "judge",
                "base_threshold": 0.5,
                "classify_trigger": "user_turn",
            },
            "stage": _TIERS | {"confidence_threshold": 0.5},
        }
        | _JUDGED,
    ),
    "advisor": ("advisor", {"executor_target": "small", "advisor_target": "judge"} | _JUDGED),
    "planner": ("plan_execute", _TIERS),
    "random": ("random", {"targets": ["big", "small", "gpt", "local", "pooled", "plan"]}),
}
CONDITIONAL = "claude-conditional"
TEAMS = {"red": "big", "blue": "plan", "": "small"}  # its target, by the header `x-team`
MODELS = [
    *(f"claude-{name}" for name in _ROUTERS),
    *(CONDITIONAL, "claude-parent", "claude-noop", configs.CAPABLE, "plan"),
]
# A judge that reads only the prompts would not find a `Tag` that is kept out of the history.
MODELS_FOR_GROWING = [
    *(f"claude-{name}" for name in "adaptive auto thrifty escalation planner random".split()),
    CONDITIONAL,
]
MODELS_WITH_SOCKETS = ["gpt", "plan", "claude-thrifty"]
MODELS_WITHOUT_CLAUDE = ["claude-auto", "claude-thrifty"]  # They need no key of the caller's.
CODEX_MODELS = ["gpt-5", "quick"]
FREE_MODELS = ["claude-thrifty", "claude-noop", "plan"]  # no budget holds them back


def _upstreams(urls):
    accounts = [{"name": name, "key": key(f"pool_{name}")} for name in ACCOUNTS]
    gzip, sockets = {"request_compression": True}, {"websocket": True}
    return [
        configs.upstream(urls["anthropic"], **gzip),
        configs.upstream(urls["pool"], "pool", auth={"mode": "api_key"}, **gzip),
        *(configs.table("[[upstreams.auth.accounts]]", **account) for account in accounts),
        configs.upstream(urls["chat"], "chat", "openai_chat", _key("chat"), **gzip),
        configs.upstream(
            urls["responses"], "responses", "responses", _key("responses"), **gzip, **sockets
        ),
        configs.upstream(urls["judge"], "judge", auth=_key("judge")),
        chatgpt.plan_config(urls["chatgpt"] + "/v1", **sockets),
        configs.table("[[route_prefixes]]", prefix="claude-", provider="anthropic"),
    ]


def _models(edition):
    mapped = {
        "big": {"anthropic": configs.CAPABLE, "responses": "gpt-5"},
        "small": {"pool": configs.EFFICIENT, "chat": "qwen"},
        "pooled": {"pool": configs.EFFICIENT},
        "gpt": {"responses": "gpt-5"},
        "local": {"chat": "qwen"},
        "free": {"chat": "gratis"},
        "judge": {"judge": configs.JUDGE},
    }
    rules = [
        {"name": team, "target": target, "when": {"header": {"name": "x-team", "value": team}}}
        for team, target in TEAMS.items()
        if team
    ]
    return [
        *(configs.table("[[models]]", id=id, upstream_model=to) for id, to in mapped.items()),
        *(configs.router(t, f"claude-{name}", **keys) for name, (t, keys) in _ROUTERS.items()),
        configs.router("noop", "claude-noop"),
        configs.router("conditional", CONDITIONAL, default_target=TEAMS[""]),
        *(configs.table("[[models.router.rules]]", **rule) for rule in rules),
        configs.table(
            "[[models]]",
            id="claude-parent",
            router={"type": "stage_router", "session_ttl_seconds": 3600 + edition} | _TIERS,
            subagents={"type": "llm_classifier"} | _CUSTOM | _JUDGED,
        ),
    ]


def _catalog():
    """The capable model has the largest window, so that it takes over a prompt that is too long."""
    for model, prices in PRICES.items():
        keys = dict(zip(_PRICE_KEYS, prices, strict=True))
        window = 1_000_000 if model == configs.CAPABLE else 200_000
        yield configs.table(f"[catalog.{model}]", context_window=window, **keys)


def config(urls, edition, budget):
    """Each edition differs from the last in one router."""
    server = {
        "max_concurrent_requests": SLOTS,
        "shutdown_timeout_seconds": 3600,
        "sse_keepalive_seconds": 1,
        "auth": {"header": "x-shunt-token"},
        "limits": {"max_request_bytes": MAX_BYTES, "max_buffered_bytes": MAX_BYTES},
        "timeouts": {"upstream_ttfb_ms": SILENCE_MS, "upstream_idle_ms": SILENCE_MS},
    }
    quick = {"model": "quick", "provider": "responses", "upstream_model": "qwen"}
    return "".join(
        [
            configs.table("[server]", **server),
            configs.table("[server.codex_endpoint]", provider="responses"),
            configs.table("[[server.codex_endpoint.routes]]", **quick),
            configs.table("[budget]", month=budget),
            *_upstreams(urls),
            *_models(edition),
            *_catalog(),
        ]
    )
