"""Damaged requests in OpenAI's protocols, and damaged answers to them."""

import json

import pytest

from tests.fuzz.checks import assert_it_still_reports
from tests.fuzz.damage import odd_headers, odd_json, rounds
from tests.support.anthropic_streams import frames, message, reply, text, thinking, tool_use
from tests.support.gateway import gateway_with, playing
from tests.support.openai_clients import ADAPTIVE, BOTH, KEY, PNG, RESPONSES
from tests.support.providers import search_results
from tests.support.upstream import Answer, sse_answer

both = pytest.mark.parametrize("api", BOTH, ids=repr)
CITED = text("So.") | {"citations": [{"url": "https://example.com", "title": "A"}]}
BLOCKS = [
    thinking("Hm."),
    *search_results(),
    CITED,
    tool_use("run", n=1),
    tool_use("free", input="x"),
]
HEADERS = {
    "authorization": f"Bearer {KEY}",
    "session-id": "session-1",
    "x-opencode-session-id": "session-1",
    "x-parent-session-id": "session-1",
    "x-openai-subagent": "review",
    "x-codex-turn-metadata": '{"request_kind":"turn"}',
}


def tools(api):
    free = {"type": "custom", "name": "free", "format": {"syntax": "lark", "definition": "a"}}
    space = {"type": "namespace", "name": "n", "description": "N.", "tools": [api.tool()]}
    schema = {"anyOf": [{"properties": {"a": {"type": "string"}}, "required": ["a"]}]}
    search = {"type": "web_search", "filters": {"allowed_domains": ["a"]}, "user_location": {}}
    return [api.tool(parameters=schema), free, space, search]


async def a_good_request(api, gateway):
    file = {"type": "input_file", "filename": "a", "file_data": "data:application/pdf;base64,JVBER"}
    parts = [text("Go."), api.image(f"data:image/png;base64,{PNG}"), file]
    history = [api.say("Be brief.", "developer"), api.say(parts)]
    heard = await api.ask(gateway, history, tools=tools(api)[: 4 if api is RESPONSES else 1])
    history += heard.items + [api.result(id, api.failure) for id, *_ in heard.calls]
    format = {"type": "json_schema", "schema": {"properties": {"a": {"maxLength": 3}}}}
    return {
        "model": "claude-auto",
        api.history_field: history,
        "tools": tools(api),
        "tool_choice": {"type": "function", "name": "run"},
        "text": {"format": format},
        "response_format": {"type": "json_schema", "json_schema": format},
        "instructions": "Hi.",
        "stop": ["x"],
        "temperature": 0.5,
        "max_tokens": 9,
        "stream": True,
        "parallel_tool_calls": False,
        **api.effort("low"),
    }


@both
async def test_a_damaged_request_is_served_or_gets_a_400_in_openais_shape(api):
    gateway, _ = gateway_with(ADAPTIVE, playing(lambda seen: reply(seen, BLOCKS)))
    good, statuses = await a_good_request(api, gateway), set()
    for dice in rounds(300):
        headers = odd_headers(HEADERS, dice)
        received = await gateway.request("POST", api.path, odd_json(good, dice), headers)
        statuses.add(received.status)
        if received.status != 200:
            assert list(received.json()) == ["error"] and received.json()["error"]["message"]
    assert statuses == {200, 400}
    await assert_it_still_reports(gateway)


@both
async def test_a_damaged_answer_ends_in_the_clients_own_protocol(api):
    whole, played = message(BLOCKS), []
    gateway, _ = gateway_with(ADAPTIVE, playing(lambda seen: played[-1]))
    events = [each.partition(b"data: ") for each in frames(whole)]
    for dice in rounds(150):
        stream = dice.random() < 0.7
        if stream:
            script = [
                name + field + (odd_json(json.loads(data), dice) + b"\n\n" if is_odd else data)
                for name, field, data in events
                for is_odd in [dice.random() < 0.15]
            ]
            played.append(sse_answer(script))
        else:
            played.append(Answer(odd_json(whole, dice), 200, {"content-type": "application/json"}))
        received = await api.post(gateway, [api.say("Go.")], tools=tools(api), stream=stream)
        if received.body.startswith(b"{"):
            assert received.json().get("error") or received.json()["object"]
        else:
            last = received.body.rstrip().rpartition(b"\n\n")[2]
            ends = [b"response." + end for end in (b"completed", b"incomplete", b"failed")]
            assert any(end in last for end in [*ends, b"[DONE]", b'{"error"'])
