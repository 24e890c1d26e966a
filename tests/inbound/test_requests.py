"""Requests in OpenAI's protocols, as Claude gets them."""

import itertools
import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.anthropic_streams import text, thinking
from tests.support.configs import OPUS, table, upstream
from tests.support.gateway import gateway_with
from tests.support.openai_clients import ADAPTIVE, BOTH, CHAT, PNG, RESPONSES, door
from tests.support.upstream import json_answer

both = pytest.mark.parametrize("api", BOTH, ids=repr)


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(each) for key, each in value.items() if key != "cache_control"}
    return [unmarked(each) for each in value] if isinstance(value, list) else value


async def sent(api, items=None, **fields):
    """What Claude gets and accepts, without the markers."""
    gateway, mock = door()
    heard = await api.ask(gateway, items or [api.say("Go.")], **fields)
    assert heard.ending == "whole", heard.error
    return unmarked(mock.seen[0].json)


def outline(body):
    """Each message as its blocks' texts, or else their types and ids."""

    def short(block):
        id = block.get("id") or block.get("tool_use_id", "")
        return block.get("text") or f"{block['type']} {id}".strip()

    return [[short(block) for block in message["content"]] for message in body["messages"]]


@both
async def test_opening_instructions_are_the_system_prompt_and_later_ones_stay_in_place(api):
    said = [("A", "system"), ("B", "developer"), ("C", "user"), ("D", "assistant")]
    body = await sent(api, [api.say(*each) for each in [*said, ("E", "developer"), ("F", "user")]])
    assert body["system"] == [text("A"), text("B")]
    assert outline(body) == [["C"], ["D"], ["<system-reminder>\nE\n</system-reminder>", "F"]]


@both
async def test_a_history_that_ends_or_starts_with_an_answer_gets_a_users_word(api):
    body = await sent(api, [api.say("Half", "assistant")])
    assert outline(body) == [["Continue."], ["Half"], ["Continue."]]


@both
async def test_blank_text_is_left_out(api):
    blanks = [api.say(blank, "assistant") for blank in ("", " \n", "\u2003", None)]
    body = await sent(api, [api.say("Go."), *blanks, api.call("a"), api.result("a", " ")])
    assert outline(body) == [["Go."], ["tool_use a"], ["tool_result a"]]


@both
async def test_results_come_first_and_every_call_has_exactly_one(api):
    items = [api.say("Go."), api.call("a"), api.call("b"), api.call("c"), api.result("a")]
    items += [api.say("Wait."), api.result("b"), api.result("b", "again"), api.result("z", "lost")]
    assert outline(await sent(api, items))[-1] == [
        *("tool_result a", "tool_result b", "tool_result c", "Wait."),
        *("[a result of the call b]", "again", "[a result of the call z]", "lost"),
    ]


@both
async def test_the_models_text_never_stands_between_a_call_and_its_result(api):
    items = [api.say("Go."), api.call("a"), api.say("Running.", "assistant"), api.result("a")]
    assert outline(await sent(api, items))[1:] == [["Running.", "tool_use a"], ["tool_result a"]]


@both
@pytest.mark.parametrize("id", ["call_0", "functions.run:0", ""])
async def test_odd_and_repeated_call_ids_are_mended(api, id):
    step = [api.call(id), api.call(id), api.result(id, "1"), api.result(id, "2")]
    body = await sent(api, [api.say("Go."), *step, *step])
    assert [block["content"] for block in body["messages"][-1]["content"]] == ["1", "2"]


@both
@pytest.mark.parametrize("arguments", ["", '{"a": ', "[1]", "null"])
async def test_arguments_that_are_no_object_are_wrapped_in_one(api, arguments):
    body = await sent(api, [api.say("Go."), api.call("a", arguments=arguments), api.result("a")])
    wrapped = {"invalid_arguments": arguments} if arguments else {}
    assert body["messages"][1]["content"][0]["input"] == wrapped


@both
async def test_an_image_in_a_result_stays_there_with_its_real_media_type(api):
    image = api.image(f"data:image/jpeg;base64,{PNG}")
    body = await sent(api, [api.say([image]), api.call("a"), api.result("a", [image])])
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    assert body["messages"][0]["content"] == body["messages"][2]["content"][0]["content"] == [block]


async def test_an_image_that_opencode_attaches_for_a_tool_is_no_prompt_of_the_users():
    parts = [text("Attached media from tool result:"), CHAT.image("https://example.com/a.png")]
    body = await sent(CHAT, [CHAT.say("Go."), CHAT.call("a"), CHAT.result("a"), CHAT.say(parts)])
    [result] = body["messages"][-1]["content"]
    assert [block["type"] for block in result["content"]] == ["text", "text", "image"]


async def test_reasoning_that_codex_stored_in_the_first_format_is_read():
    stored = "shunt-blocks1.W3sidHlwZSI6InJlZGFjdGVkX3RoaW5raW5nIiwiZGF0YSI6InNlYWxlZCJ9XQ"
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": stored}
    items = [RESPONSES.say("Go."), reasoning, RESPONSES.call("a"), RESPONSES.result("a")]
    [thought, _] = (await sent(RESPONSES, items))["messages"][1]["content"]
    assert thought == {"type": "redacted_thinking", "data": "sealed"}


async def test_reasoning_and_searches_of_openais_own_do_not_fail_a_turn():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"}
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}}
    body = await sent(RESPONSES, [RESPONSES.say("Go."), reasoning, search, RESPONSES.say("On.")])
    assert outline(body)[1] == ['[called web_search with {"query":"q"}]']


@both
async def test_tools_that_claude_would_refuse_are_mended(api):
    either = {"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}
    tools = [api.tool("x", parameters=either), api.tool("y.z", parameters=None), *[api.tool()] * 2]
    body = await sent(api, tools=tools)
    assert [list(tool["input_schema"]["properties"]) for tool in body["tools"]] == [
        ["a", "b"],
        [],
        [],
    ]


async def test_a_namespaces_description_is_sent_once():
    members = [RESPONSES.tool("a", description="A."), RESPONSES.tool("b", description="B.")]
    space = {"type": "namespace", "name": "n", "description": "Both.", "tools": members}
    tools = (await sent(RESPONSES, tools=[space]))["tools"]
    described = [(tool["name"], tool["description"]) for tool in tools]
    assert described == [("n__a", "Both.\n\nA."), ("n__b", "B.")]


@both
@pytest.mark.parametrize("model", [OPUS, "claude-sonnet-4-6", "claude-haiku-4-5"])
@pytest.mark.parametrize("effort", [None, "none", "minimal", "xhigh"])
@pytest.mark.parametrize("more", [{"temperature": 0, "top_p": 0.5}, {"tool_choice": "required"}])
async def test_options_are_fitted_to_a_claude_model_that_is_asked_for_by_name(
    api, model, effort, more
):
    body = await sent(api, model=model, tools=[api.tool()], **api.effort(effort), **more)
    assert body["model"] == model


async def test_options_keep_their_meaning():
    choice = {"type": "function", "function": {"name": "run"}}
    options = {"max_tokens": 50, "stop": "END", "temperature": 0.2, "parallel_tool_calls": False}
    body = await sent(
        CHAT, model="claude-sonnet-4-6", tools=[CHAT.tool()], tool_choice=choice, **options
    )
    assert (body["max_tokens"], body["stop_sequences"], body["temperature"]) == (50, ["END"], 0.2)
    assert body["tool_choice"] == {"type": "tool", "name": "run", "disable_parallel_tool_use": True}


async def test_an_output_schema_is_closed_and_has_its_bounds_in_words():
    schema = {"type": "object", "properties": {"title": {"type": "string", "maxLength": 36}}}
    flat = await sent(RESPONSES, text={"format": {"type": "json_schema", "schema": schema}})
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    nested = await sent(CHAT, response_format=format)
    title = {"type": "string", "description": 'Keep to {"maxLength":36}.'}
    mended = schema | {"properties": {"title": title}, "additionalProperties": False}
    wanted = {"format": {"type": "json_schema", "schema": mended}}
    assert flat["output_config"] == nested["output_config"] == wanted


@pytest.mark.parametrize(
    ("api", "fields", "named"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0]: the gateway cannot translate"),
        (RESPONSES, {"input": [CHAT.say([{"type": "input_image", "file_id": "f"}])]}, "file_id"),
        (RESPONSES, {"input": 3}, "input: Expected `array`"),
        (RESPONSES, {"reasoning": {"effort": "vast"}}, "vast"),
        (CHAT, {"n": 2}, "`n`"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": [CHAT.say([{"type": "input_audio"}])]}, "input_audio"),
        (CHAT, {"messages": [CHAT.say("a"), {"role": 1}]}, "messages[1]"),
        (CHAT, {"tools": [CHAT.tool(), CHAT.tool(description="Other.")]}, "named `run`"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
    ],
)
async def test_what_cannot_be_done_gets_a_400_in_openais_shape_that_names_it(api, fields, named):
    gateway, mock = door()
    received = await api.post(gateway, [api.say("Go.")], **fields)
    assert (received.status, mock.seen, list(received.json())) == (400, [], ["error"])
    assert named in received.json()["error"]["message"]


@both
async def test_text_that_is_not_utf8_gets_a_400(api):
    gateway, mock = door()
    body = json.dumps({"model": OPUS, api.history_field: [api.say("Caf?")]}).encode()
    received = await gateway.request("POST", api.path, body.replace(b"?", b"\xe9"))
    assert (received.status, mock.seen) == (400, [])
    assert "UTF-8" in received.json()["error"]["message"]


def _steps(api):
    """Lists of items. Each list after the first is an answer of ours and what a client adds."""
    ids, words = st.sampled_from(["a", "b", "c.d"]), st.sampled_from(["", " ", "Hi.", 'é"\n'])
    from_model = st.builds(api.say, words, st.just("assistant")) | st.builds(api.call, ids)
    from_client = st.builds(api.say, words, st.sampled_from(["user", "developer"])) | st.builds(
        api.result, ids, words | st.just(api.failure)
    )

    def step(answer, added):
        first = answer[0] | {"id": f"msg_shunt{'0' * 24}_0"}
        # In Chat Completions, an answer straight after a call may be the rest of the same answer.
        is_open = "tool_calls" in first and not added
        return [first, *answer[1:], *added, *[api.say("On.")] * is_open]

    # An answer in Chat Completions is one message.
    answers = st.lists(from_model, min_size=1, max_size=3 if api is RESPONSES else 1)
    later = st.lists(st.builds(step, answers, st.lists(from_client, max_size=3)), max_size=5)
    return st.tuples(st.lists(from_client, min_size=1, max_size=3), later)


@both
@settings(max_examples=60)
@given(data=st.data())
def test_a_growing_history_keeps_its_prefix_and_is_the_same_to_a_fresh_gateway(api, data):
    opening, later = data.draw(_steps(api))

    async def check():
        gateway, mock = door()
        history = []
        for step in opening, *later:
            history += step
            assert (await api.ask(gateway, history, model=OPUS)).ending == "whole"
        bodies = [unmarked(seen.json) for seen in mock.seen]
        for before, after in itertools.pairwise(bodies):
            kept = after["messages"][: len(before["messages"])]
            assert after | {"messages": kept} == before
        assert await sent(api, history, model=OPUS) == bodies[-1]

    trio.run(check)


@both
async def test_an_edit_deep_in_a_long_history_reaches_the_model(api):
    gateway, mock = door()
    history = [api.say("Go.")]
    for n in range(8):
        history += [api.call(f"c{n}"), api.result(f"c{n}", f"output {n} " * 1000)]
        await api.ask(gateway, history, model=OPUS)
    history[4] = api.result("c1", "pruned")
    await api.ask(gateway, history, model=OPUS)
    assert unmarked(mock.seen[-1].json) == await sent(api, history, model=OPUS)


RELAYING = (
    ADAPTIVE
    + upstream("http://openai/v1", "openai", "responses", {"mode": "api_key", "key": "k"})
    + table("[server.codex_endpoint]", provider="openai")
    + table("[[server.codex_endpoint.routes]]", model="claude-x", provider="openai")
)


async def _answer(seen):
    return json_answer({"content": [], "usage": {"input_tokens": 7}})


@pytest.mark.parametrize(
    ("model", "host"),
    [("claude-auto", "claude"), (OPUS, "claude"), ("claude-x", "openai"), ("gpt-x", "openai")],
)
async def test_beside_the_codex_table_only_routers_and_claude_ids_are_translated(model, host):
    gateway, mock = gateway_with(RELAYING, _answer)
    await RESPONSES.post(gateway, "Go.", model=model)
    assert (mock.seen[0].url.host, "input" in mock.seen[0].json) == (host, host == "openai")


async def test_a_session_that_moves_to_a_relayed_model_leaves_claudes_thinking_behind():
    history = [RESPONSES.say("Go.")]
    history += (await RESPONSES.ask(door(lambda seen: [thinking("Hm."), "ok"])[0], history)).items
    gateway, mock = gateway_with(RELAYING, _answer)
    await RESPONSES.post(gateway, history, model="gpt-x")
    assert mock.seen[0].json["input"] == [history[0], history[2]]


async def test_other_paths_are_relayed_with_their_model_and_only_a_compaction_is_billed():
    gateway, mock = gateway_with(RELAYING, _answer)
    body = json.dumps({"model": "gpt-x", "input": []}).encode()
    await gateway.request("POST", "/v1/responses/compact", body)
    await gateway.get("/v1/responses/resp_1?include=a")
    urls = ["http://openai/v1/responses/compact", "http://openai/v1/responses/resp_1?include=a"]
    assert ([str(seen.url) for seen in mock.seen], mock.seen[0].body) == (urls, body)
    assert (await gateway.get("/status")).json()["turns"] == 1
    refused = await gateway.request("POST", "/v1/responses/compact", {"model": "claude-auto"})
    assert (refused.status, list(refused.json())) == (404, ["error"])
    assert (await gateway.get("/v1/responses/../files")).status == 400


@pytest.mark.parametrize("path", ["/v1/responses/", "/v1/responses/compact/", "/v1/responses/new"])
async def test_a_used_up_budget_refuses_a_relayed_path_that_may_spend(path):
    gateway, mock = gateway_with(RELAYING + table("[budget]", day=0), _answer)
    assert (await gateway.request("POST", path, {"model": "gpt-5.4-mini"})).status == 400
    assert (await gateway.request("POST", "/v1/responses/resp_1/cancel")).status == 200
    assert len(mock.seen) == 1


@both
async def test_a_model_that_cannot_be_forced_to_call_a_tool_is_asked_to(api):
    for choice, asked in ("required", "one of the tools"), (api.tool(), "the tool `run`"):
        body = await sent(api, tools=[api.tool()], tool_choice=choice)
        assert body["tool_choice"] == {"type": "auto"}
        assert body["system"] == [text(f"You must answer by calling {asked}.")]


@both
async def test_a_failed_result_holds_only_text_and_its_image_follows_it(api):
    output = [text(api.failure), api.image(f"data:image/png;base64,{PNG}")]
    body = await sent(api, [api.say("Go."), api.call("a"), api.result("a", output)])
    result, image = body["messages"][-1]["content"]
    assert (result["is_error"], result["content"], image["type"]) == (True, api.failure, "image")


async def test_the_limits_and_the_place_of_a_search_are_kept():
    search = {"type": "web_search", "filters": {"blocked_domains": ["example.com"]}}
    responses = await sent(RESPONSES, tools=[search | {"user_location": {"city": "Oslo"}}])
    place = {"type": "approximate", "approximate": {"city": "Oslo"}}
    chat = await sent(CHAT, web_search_options={"user_location": place})
    assert responses["tools"][0]["blocked_domains"] == ["example.com"]
    for body in responses, chat:
        assert body["tools"][0]["user_location"] == {"type": "approximate", "city": "Oslo"}


async def test_what_an_output_format_is_for_reaches_the_model():
    format = {"name": "a", "description": "In French.", "schema": {"type": "string"}}
    body = await sent(CHAT, response_format={"type": "json_schema", "json_schema": format})
    assert body["output_config"]["format"]["schema"]["description"] == "In French."


async def test_a_call_in_the_old_form_is_refused_and_not_dropped():
    old = {"role": "assistant", "function_call": {"name": "run", "arguments": "{}"}}
    heard = await CHAT.ask(door()[0], [CHAT.say("Go."), old, CHAT.say("Well?")])
    assert "`function_call`" in heard.error["message"]
