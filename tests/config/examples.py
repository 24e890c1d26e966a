"""The smallest table of each router, and ways to change one key of it."""

import json

from tests.support.configs import judge, table, upstream

URL = "http://127.0.0.1:9"
BASE = upstream(URL) + judge(URL)

TWO = {"capable_target": "big", "efficient_target": "small"}
JUDGED = {"classifier_target": "judge", "strong_target": "big", "weak_target": "small"}
SCHEMA = {"type": "object", "properties": {"target": {"type": "string"}}}
CUSTOM = {
    "type": "llm_classifier",
    "mode": "custom",
    "models": {"any": ["big", "small"], "judge": ["judge"], "cheap": ["small"]},
    "default_target": "cheap",
    "prompt": "Pick.",
    "response_schema": json.dumps(SCHEMA),
    "policy": {"type": "target_selector", "selector": "/target"},
}
# Each has its required keys and no others.
MINIMAL = {
    "stage": ("router", {"type": "stage_router", **TWO}),
    "auto": ("router", {"type": "auto", **TWO}),
    "adaptive": ("router", {"type": "adaptive", **TWO}),
    "plan": ("router", {"type": "plan_execute", **TWO}),
    "noop": ("router", {"type": "noop"}),
    "random": ("router", {"type": "random", "targets": ["big", "small"]}),
    "capability": (
        "router",
        {"type": "llm_classifier", "mode": "capability", "base_threshold": 0.5, **JUDGED},
    ),
    "escalation": ("router", {"type": "llm_classifier", "mode": "escalation", **JUDGED}),
    "custom": ("router", CUSTOM),
    "advisor": ("router", {"type": "advisor", "executor_target": "big", "advisor_target": "judge"}),
    "composite": (
        "router",
        {
            "type": "composite",
            "classifier": {"target": "judge", "base_threshold": 1, "classify_trigger": "user_turn"},
            "stage": {"confidence_threshold": 0.5, **TWO},
        },
    ),
    "overlay": ("subagents", {"type": "passthrough", "target": "small"}),
    "judged overlay": ("subagents", CUSTOM),
}


def changed(keys, path, value):
    """With the dotted `path` set, or removed for None."""
    first, _, rest = path.partition(".")
    value = changed(keys.get(first, {}), rest, value) if rest else value
    return {key: each for key, each in (keys | {first: value}).items() if each is not None}


def entry(name, *changes):
    place, keys = MINIMAL[name]
    for path, value in changes:
        keys = changed(keys, path, value)
    text = BASE + table("[[models]]", id="claude-auto") + table(f"[models.{place}]", **keys)
    return text.replace("NaN", "nan").replace("Infinity", "inf")
