"""The upstreams of the fault harness, and the config that reaches them through every router."""

import json
import random
import re

from tests.support import anthropic_streams, configs, openai_streams
from tests.support.upstream import CUT, HANG, Answer, paced, sse_answer

# Each secret is marked, so that one search finds any of them.
MARK = "PLANTED"
CALLER_KEY, TOKEN = f"{MARK}-caller-key", f"{MARK}-token"
ANSWER = f"{MARK}-answer, which takes a few events to say: ünï \u2028 done."
NAMES = ("anthropic", "pool", "chat", "responses", "judge")

SILENCE_MS = 2000
SLOTS = 96
MAX_BYTES = 4 << 20

_FAULT = re.compile(rb"fault-(\w+)")
_VERDICTS = {
    b"p_solve": lambda chance: json.dumps(
        {
            "crux": f"{MARK}-verdict",
            "primary_rule": "SUP-1",
            "capability_boundary": "supported",
            "p_solve": chance,
        }
    ),
    b'"escalate"': lambda chance: json.dumps({"reason": MARK, "escalate": chance < 0.3}),
    b"APPROVE": lambda chance: f"REDO {MARK}-plan" if chance < 0.5 else "APPROVE",
    b"": lambda chance: json.dumps({"group": "big" if chance < 0.5 else "small"}),
}


def _steps(answer):
    script = answer.script
    return [script[:40], script[40:]] if isinstance(script, bytes) else list(script)


def _spoiled(answer, steps):
    return Answer(steps, 200, answer.headers)


def _flood(answer, rng):
    return _spoiled(answer, [b"x" * (1 << 20)] * 17)


# name -> what it makes of a good answer
FAULTS = {
    "reset": lambda answer, rng: CUT,
    "cut": lambda answer, rng: _spoiled(answer, [*_steps(answer)[: rng.randrange(2)], CUT]),
    "short": lambda answer, rng: _spoiled(answer, _steps(answer)[:1]),
    "stall": lambda answer, rng: _spoiled(answer, [*_steps(answer)[:1], HANG]),
    "trickle": lambda answer, rng: _spoiled(answer, paced(_cut_small(answer, rng), 0.001)),
    "garbage": lambda answer, rng: _spoiled(answer, [rng.randbytes(2000)]),
    "status": lambda answer, rng: anthropic_streams.error(rng.choice((400, 401, 404, 429, 529))),
    "overflow": lambda answer, rng: anthropic_streams.error(400, "prompt is too long"),
    "flood": _flood,
}


def _cut_small(answer, rng):
    whole, size = b"".join(_steps(answer)), rng.randrange(40, 120)
    return [whole[at : at + size] for at in range(0, len(whole), size)]


class Provider:
    """Does what the prompt's `fault-NAME` says, as a rule, and notes any secret not its own."""

    def __init__(self, name, seed):
        self.name, self.leaks = name, []
        self._rng = random.Random(f"{seed} {name}")

    async def __call__(self, seen):
        own = CALLER_KEY if self.name == "anthropic" else f"{MARK}-{self.name}-key"
        sent = str(seen.headers.raw).encode() + seen.body
        found = set(re.findall(MARK.encode() + rb"-(?:\w+-key|token)", sent))
        self.leaks += found - {own.encode()}
        if seen.method == "GET":
            return anthropic_streams.error(404)
        answer, fault = self._answer(seen), _FAULT.search(seen.body)
        if fault and fault[1] == b"wait":
            return _spoiled(answer, [*_steps(answer)[:2], *[0.5, b": still here\n\n"] * 600])
        if fault and self._rng.random() < 0.7:
            return FAULTS[fault[1].decode()](answer, self._rng)
        return answer

    def _answer(self, seen):
        blocks = [anthropic_streams.text(ANSWER)]
        if self.name == "chat":
            return sse_answer(openai_streams.chat_stream(blocks))
        if self.name == "responses":
            return sse_answer(openai_streams.responses_stream(blocks))
        if self.name == "judge":
            verdict = next(make for sign, make in _VERDICTS.items() if sign in seen.body)
            blocks = verdict(self._rng.random())
        return anthropic_streams.reply(seen, blocks)


def _key(name):
    return {"mode": "api_key", "key": f"{MARK}-{name}-key"}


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
    "plan": ("plan_execute", _TIERS),
    "random": ("random", {"targets": ["big", "small", "gpt", "local", "pooled"]}),
}
MODELS = [*(f"claude-{name}" for name in _ROUTERS), "claude-parent", "claude-noop", configs.CAPABLE]


def config(urls, edition):
    """Each edition differs from the last in one router."""
    accounts = [{"name": name, "key": f"{MARK}-pool-key"} for name in "ab"]
    mapped = {
        "big": {"anthropic": configs.CAPABLE, "responses": "gpt-5"},
        "small": {"pool": configs.EFFICIENT, "chat": "qwen"},
        "pooled": {"pool": configs.EFFICIENT},
        "gpt": {"responses": "gpt-5"},
        "local": {"chat": "qwen"},
        "judge": {"judge": configs.JUDGE},
    }
    server = {
        "max_concurrent_requests": SLOTS,
        "shutdown_timeout_seconds": 3600,
        "sse_keepalive_seconds": 1,
        "auth": {"header": "x-shunt-token"},
        "limits": {"max_request_bytes": MAX_BYTES, "max_buffered_bytes": MAX_BYTES},
        "timeouts": {"upstream_ttfb_ms": SILENCE_MS, "upstream_idle_ms": SILENCE_MS},
    }
    return "".join(
        [
            configs.table("[server]", **server),
            configs.upstream(urls["anthropic"]),
            configs.upstream(urls["pool"], "pool", auth={"mode": "api_key"}),
            *(configs.table("[[upstreams.auth.accounts]]", **account) for account in accounts),
            configs.upstream(urls["chat"], "chat", "openai_chat", _key("chat")),
            configs.upstream(urls["responses"], "responses", "responses", _key("responses")),
            configs.upstream(urls["judge"], "judge", auth=_key("judge")),
            configs.table("[[route_prefixes]]", prefix="claude-", provider="anthropic"),
            *(configs.table("[[models]]", id=id, upstream_model=to) for id, to in mapped.items()),
            *(configs.router(t, f"claude-{name}", **keys) for name, (t, keys) in _ROUTERS.items()),
            configs.router("noop", "claude-noop"),
            configs.table(
                "[[models]]",
                id="claude-parent",
                router={"type": "stage_router", "session_ttl_seconds": 3600 + edition} | _TIERS,
                subagents={"type": "llm_classifier"} | _CUSTOM | _JUDGED,
            ),
        ]
    )
