import json
import re

import pytest

from tests.support.anthropic_streams import text
from tests.support.openai_turns import (
    CHAT,
    DEEPSEEK,
    KINDS,
    OPENAI,
    OPENROUTER,
    RESPONSES,
    THINKING,
    XAI,
)

SCHEMA = {
    "type": "object",
    "properties": {"a": {}},
    "required": ["a"],
    "additionalProperties": False,
}
LOOSE = {"type": "object", "properties": {"a": {}}}
NOISE = {
    "top_k": 3,
    "safeguards": [{"type": "x"}],
    "service_tier": "auto",
    "context_management": {},
    "novel": 1,
    "stop_sequences": ["x"],
    "temperature": 0.5,
    "top_p": 1,
}


def formatted(schema):
    return {"format": {"type": "json_schema", "schema": schema}}


def test_a_chat_request_has_these_fields_and_no_others():
    translation = CHAT.translate(system="be brief", **NOISE)
    assert (translation.path, translation.headers) == ("/chat/completions", [])
    assert json.loads(translation.body) == {
        "model": "m",
        "messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}],
        "max_tokens": 100,
        "temperature": 0.5,
        "top_p": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_a_responses_request_has_these_fields_and_no_others():
    translation = RESPONSES.translate(system=[text("a"), text("b")], **NOISE)
    assert translation.path == "/responses"
    assert translation.headers == [(b"openai-beta", b"responses=experimental")]
    assert json.loads(translation.body) == {
        "model": "m",
        "instructions": "a\nb",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]}
        ],
        "max_output_tokens": 100,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "medium"},
        "store": False,
        "stream": True,
    }


def test_openai_chat_gets_its_own_token_field_and_no_sampling():
    body = CHAT.send(OPENAI, temperature=0.5, top_p=0.5)
    assert body["max_completion_tokens"] == 100
    assert not {"max_tokens", "temperature", "top_p"} & body.keys()


@pytest.mark.parametrize(("host", "is_xai"), [(XAI, True), ("x.ai", True), ("box.ai", False)])
def test_xai_is_spared_what_it_rejects(host, is_xai):
    translation = RESPONSES.translate(host, backend={"service_tier": "flex"})
    extras = {"text", "reasoning", "service_tier"} & json.loads(translation.body).keys()
    assert (len(extras), len(translation.headers)) == ((0, 0) if is_xai else (3, 1))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_configured_service_tier_is_sent(kind):
    assert kind.send(backend={"service_tier": "flex"})["service_tier"] == "flex"


def test_the_one_token_probe_is_raised_to_what_responses_accepts():
    assert RESPONSES.send(max_tokens=1)["max_output_tokens"] == 16


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_attribution_line_never_reaches_the_prompt(kind):
    line = "x-anthropic-billing-header: cc_version="
    systems = [
        [text(line + "1"), text("rules")],
        [text(line + "2"), text("rules")],
        line + "\nrules",
    ]
    for system in systems:
        assert kind.translate(system=system).body == kind.translate(system="rules").body


@pytest.mark.parametrize(
    ("host", "backend", "asked", "thinking", "sent"),
    [
        (OPENAI, {"effort": "low"}, "high", "enabled", "low"),
        (OPENAI, {"effort": "minimal"}, None, "disabled", "minimal"),
        (OPENAI, {"model": "a-high"}, "low", "enabled", "low"),
        (OPENAI, {}, "max", "adaptive", "xhigh"),
        (OPENAI, {"model": "gpt-5.6-sol"}, "max", "adaptive", "max"),
        (OPENAI, {"model": "a-low"}, None, "enabled", "high"),
        (OPENAI, {"model": "a-xhigh"}, None, "adaptive", "xhigh"),
        (OPENAI, {"model": "a-spark"}, None, "adaptive", "low"),
        (OPENAI, {}, None, "adaptive", "medium"),
    ],
)
def test_responses_effort_is_the_first_that_applies(host, backend, asked, thinking, sent):
    fields = {"output_config": {"effort": asked}, "thinking": {"type": thinking}}
    reasoning = RESPONSES.send(host, backend=backend, **fields)["reasoning"]
    assert reasoning == {"effort": sent, "summary": "auto"}


@pytest.mark.parametrize(
    ("kind", "host", "configured", "asked", "sent"),
    [
        (RESPONSES, XAI, None, "low", {"reasoning": {"effort": "low"}}),
        (RESPONSES, XAI, None, None, {}),
        (CHAT, OPENAI, None, "max", {"reasoning_effort": "xhigh"}),
        (RESPONSES, DEEPSEEK, None, "max", {"reasoning": {"effort": "max"}}),
        (CHAT, OPENAI, None, None, {}),
        (CHAT, OPENAI, "off", "low", {}),
        (CHAT, OPENROUTER, None, "low", {"reasoning": {"effort": "low"}}),
        (CHAT, "localhost", None, "low", {}),
        (CHAT, "localhost", "high", "low", {"reasoning_effort": "high"}),
    ],
)
def test_elsewhere_effort_is_never_guessed(kind, host, configured, asked, sent):
    fields = {"output_config": {"effort": asked}, "thinking": {"type": "enabled"}}
    body = kind.send(host, backend={"effort": configured}, **fields)
    assert {key: body[key] for key in body if key.startswith("reasoning")} == sent


def test_effort_off_leaves_out_all_that_only_reasoning_models_take():
    assert RESPONSES.send(thinking=THINKING)["include"] == ["reasoning.encrypted_content"]
    body = RESPONSES.send(backend={"effort": "off"}, thinking=THINKING)
    assert not {"reasoning", "include", "text"} & body.keys()


@pytest.mark.parametrize(("thinking", "sent"), [(THINKING, "enabled"), (None, "disabled")])
def test_deepseek_is_told_whether_to_think(thinking, sent):
    assert CHAT.send(DEEPSEEK, thinking=thinking)["thinking"] == {"type": sent}


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (SCHEMA, True),
        (LOOSE, False),
        (SCHEMA | {"required": []}, False),
        (SCHEMA | {"properties": {"a": {"type": "array", "items": LOOSE}}}, False),
        (SCHEMA | {"properties": {"a": {"anyOf": [SCHEMA, {"type": ["object", "null"]}]}}}, False),
        (SCHEMA | {"$defs": {"b": LOOSE}}, False),
        (SCHEMA | {"properties": {"properties": SCHEMA}, "required": ["properties"]}, True),
    ],
)
def test_output_is_strict_only_if_every_object_is_closed(schema, strict):
    described = {"name": "output", "schema": schema, "strict": strict}
    chat, responses = (kind.send(output_config=formatted(schema)) for kind in KINDS)
    assert chat["response_format"] == {"type": "json_schema", "json_schema": described}
    assert responses["text"]["format"] == {"type": "json_schema", **described}
    CHAT.check(chat)
    RESPONSES.check(responses)


def test_deepseek_gets_the_schema_as_an_instruction():
    body = CHAT.send(DEEPSEEK, system="judge", output_config=formatted(SCHEMA))
    first, instruction, schema = body["messages"][0]["content"].split("\n")
    assert body["response_format"] == {"type": "json_object"}
    assert (first, "JSON" in instruction, json.loads(schema)) == ("judge", True, SCHEMA)


@pytest.mark.parametrize(
    ("user_id", "key"),
    [
        ('{"session_id":"s-1","device_id":"d"}', "shunt-s-1"),
        ("someone", "shunt-[0-9a-f]{16}"),
        (json.dumps({"session_id": "s" * 100}), "shunt-[0-9a-f]{16}"),
    ],
)
def test_the_cache_key_follows_the_session(user_id, key):
    metadata = {"user_id": user_id}
    sent = RESPONSES.send(metadata=metadata)["prompt_cache_key"]
    assert re.fullmatch(key, sent)
    assert CHAT.send(OPENAI, metadata=metadata)["prompt_cache_key"] == sent
    assert "prompt_cache_key" not in CHAT.send(metadata=metadata)
