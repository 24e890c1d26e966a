import json

import pytest

from tests.support.conversation import assistant, user
from tests.support.openai_turns import CHAT, DEEPSEEK, KINDS, RESPONSES, call, result, tool

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ONLY_SEARCH = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
OPEN = {"type": "object", "properties": {}, "additionalProperties": True}


def names(body):
    return [entry.get("function", entry).get("name") for entry in body.get("tools", ())]


def test_a_definition_takes_each_protocols_form():
    function = {"name": "Read", "description": "reads", "parameters": OPEN}
    chat, responses = (kind.send(tools=[tool(description="reads")])["tools"] for kind in KINDS)
    assert chat == [{"type": "function", "function": function}]
    assert responses == [{"type": "function", **function, "strict": False}]


@pytest.mark.parametrize(
    ("schema", "parameters"),
    [
        (None, OPEN),
        ({"type": ["object", "null"], "required": True}, OPEN),
        (
            {"required": ["a"], "properties": {"a": {}}},
            OPEN | {"required": ["a"], "properties": {"a": {}}},
        ),
        ({"additionalProperties": False}, OPEN | {"additionalProperties": False}),
    ],
)
def test_parameters_are_always_an_object(schema, parameters):
    assert RESPONSES.send(tools=[tool(input_schema=schema)])["tools"][0]["parameters"] == parameters


@pytest.mark.parametrize(
    ("choice", "chat", "responses"),
    [
        (None, "auto", "auto"),
        ({"type": "none"}, "none", "none"),
        ({"type": "any"}, "required", "required"),
        ({"type": "tool", "name": "Gone"}, "auto", "auto"),
        ({"type": "tool", "name": "web_search"}, "auto", ONLY_SEARCH),
        (
            {"type": "tool", "name": "Read"},
            {"type": "function", "function": {"name": "Read"}},
            {"type": "function", "name": "Read"},
        ),
    ],
)
def test_the_choice_is_translated(choice, chat, responses):
    for kind, expected in (CHAT, chat), (RESPONSES, responses):
        body = kind.send(tools=[tool(), SEARCH], tool_choice=choice)
        assert (body["tool_choice"], "parallel_tool_calls" in body) == (expected, False)
        kind.check(body)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_parallel_calls_can_be_turned_off(kind):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert kind.send(tools=[tool()], tool_choice=choice)["parallel_tool_calls"] is False


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_with_no_tool_left_nothing_about_tools_is_sent(kind):
    tools = [SEARCH, {"type": "bash_20250124", "name": "bash"}, tool(defer_loading=True)]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert kind.send(DEEPSEEK, tools=tools, tool_choice=choice) == kind.send(DEEPSEEK)


def test_a_lone_web_search_is_forced_in_the_plainest_way():
    choice = {"type": "tool", "name": "web_search"}
    assert RESPONSES.send(tools=[SEARCH], tool_choice=choice)["tool_choice"] == "required"


@pytest.mark.parametrize("domains", ["allowed_domains", "blocked_domains"])
def test_web_search_keeps_its_filters(domains):
    search = SEARCH | {"allowed_domains": [], "blocked_domains": [], domains: ["example.com"]}
    assert RESPONSES.send(tools=[search])["tools"] == [
        {
            "type": "web_search",
            "external_web_access": True,
            "search_content_types": ["text", "image"],
            "filters": {domains: ["example.com"]},
        }
    ]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("name", ["mcp__" + "x" * 70, "mcp__a.b/é"])
def test_a_name_that_does_not_fit_is_changed_everywhere_and_changed_back(kind, name):
    fields = {
        "tools": [tool(name), tool(name + "2")],
        "tool_choice": {"type": "tool", "name": name},
        "messages": [assistant(call(name=name)), user(result())],
    }
    body = kind.send(**fields)
    kind.check(body)
    fitted = names(body)[0]
    assert json.dumps(body).count(fitted) == 3
    assert kind.hear(*kind.stream([call("b", fitted)]), **fields).content == [call("b", name)]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(kind):
    tools = [
        tool(),
        tool("Fetch", description="gets", defer_loading=True),
        tool("X", defer_loading=True),
    ]
    found = [{"type": "tool_reference", "tool_name": name} for name in ("Fetch", "Unknown")]
    body = kind.send(tools=tools, messages=[assistant(call()), user(result(content=found))])
    assert (names(kind.send(tools=tools)), names(body)) == (["Read"], ["Read", "Fetch"])
    said = 'Tool: Fetch\nDescription: gets\nParameters: {"type": "object"}\nTool: Unknown'
    assert said in body[kind.history][1].values()
