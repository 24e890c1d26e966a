"""Sessions that move between providers, and what a relayed model that is not Claude gets."""

import json
import random

import pytest

from shunt_trio.wire import sse
from tests.support import configs, mcp_server
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import (
    error,
    frame,
    frames,
    message,
    reply,
    text,
    thinking,
    tool_use,
)
from tests.support.conversation import (
    MARKER,
    assistant,
    headers,
    request,
    system,
    tool_result,
    user,
)
from tests.support.gateway import gateway_with, playing
from tests.support.openai_api import error as openai_error
from tests.support.openai_streams import chat_stream, data
from tests.support.openai_turns import Heard, media, tool
from tests.support.providers import PROVIDERS, Strict, provider, search_results
from tests.support.upstream import json_answer, sse_answer
from tests.upstream.test_fit import sent
from tests.upstream.translate.test_properties import mutated

LONG = f"mcp__tracker__{mcp_server.NAME}"
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
OTHER = configs.upstream("http://claude") + provider("glm-anthropic").config("http://other")


def heard(received):
    assert received.status == 200, received.body
    is_streamed = received.body.startswith(b"event:")
    return Heard(received.body).message if is_streamed else received.json()


@pytest.mark.parametrize("home", ["claude", *map(str, PROVIDERS)])
@pytest.mark.slow
async def test_a_session_moves_from_any_provider_to_any_other_and_back(home):
    def script(seen):
        return [thinking(f"Thought {len(seen.body)}."), "Next.", tool_use(LONG), tool_use("Read")]

    mocks = {str(each): Strict(each, script) for each in PROVIDERS} | {"claude": Anthropic(script)}
    config = configs.upstream("http://claude")
    config += configs.table(
        "[[routes]]", model="claude", provider="anthropic", upstream_model=configs.OPUS
    )
    config += "".join(each.config(f"http://{each}", str(each)) for each in PROVIDERS)
    gateway, _ = gateway_with(config, lambda seen: mocks[seen.url.host](seen))
    tools = [tool(), tool(LONG, input_schema=mcp_server.SCHEMA)]
    messages = [user("Go."), system("Note.") | {"output_config": {"effort": "medium"}}]
    for at, name in enumerate(name for away in mocks for name in (home, away)):
        body = request(messages, name, tools=tools, max_tokens=128_000, stream=at % 3 > 0)
        content = heard(await gateway.turn(body, headers()))["content"]
        calls = [block for block in content if block["type"] == "tool_use"]
        assert [block["name"] for block in calls] == [LONG, "Read"]
        seen = [text("Seen."), media(), media("document")] if at == 4 else "ok"
        results = [tool_result(block["id"], seen) for block in calls]
        messages += [assistant(*content), user(*results, "And?")]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_third_partys_reasoning_and_ids_go_back_to_it_as_they_were_and_never_to_claude(
    stream,
):
    sealed = {"type": "redacted_thinking", "data": "theirs"}
    said = [
        thinking("t") | {"signature": "theirs"},
        sealed,
        tool_use("Read", "Read:0", signature="x"),
    ]
    gateway, mock = gateway_with(OTHER, playing(lambda seen: reply(seen, said)))
    content = heard(await gateway.turn(request(model="other", stream=stream)))["content"]
    messages = [user("a"), assistant(*content), user(tool_result(content[-1]["id"]))]
    for model in "other", configs.OPUS:
        await gateway.turn(request(messages, model, marker=None))
    assert mock.seen[1].json["messages"][1:] == [assistant(*said), user(tool_result("Read:0"))]
    assert mock.seen[2].json["messages"][1] == assistant(content[-1])


async def test_a_third_partys_own_tools_reach_claude_as_text():
    use, found, _ = search_results()
    look = {"type": "server_tool_use", "id": "call_1", "name": "analyze_image", "input": {}}
    cited = text("So.") | {"citations": [{"encrypted_index": "theirs"}]}
    said = [use, found, look, tool_result("call_1", "A dot."), text("\n"), cited]
    gateway, mock = gateway_with(OTHER, playing(lambda seen: reply(seen, said)))
    content = heard(await gateway.turn(request(model="other", stream=False)))["content"]
    await gateway.turn(request([user("a"), assistant(*content), user("b")], configs.OPUS))
    assert mock.seen[1].json["messages"][1] == assistant(
        '[called web_search with {"query": "q"}]',
        "[search results]\nFound https://example.com/found",
        "[called analyze_image with {}]",
        "[tool_result]\nA dot.",
        "So.",
    )


async def test_claudes_own_answer_reaches_it_untouched():
    body = request(
        [user("a"), assistant("\n", thinking("t"), *search_results()), user("b")], configs.OPUS
    )
    assert (await sent(body, "unused")).json == body


async def test_odd_and_repeated_ids_in_a_history_are_mended_for_claude_alike_on_each_turn():
    gateway, mock = gateway_with(configs.upstream("http://claude"))
    messages = [user("Go.")]
    for id in "functions.Read:0", "functions.Read:0", "a", "a":
        messages += [assistant(tool_use("Read", id)), user(tool_result(id))]
        assert (await gateway.turn(request(messages, configs.OPUS, marker=None))).status == 200
    pasts = [seen.json["messages"] for seen in mock.seen]
    assert all(past == pasts[-1][: len(past)] for past in pasts)


async def test_another_makers_model_reads_a_tool_reference_and_a_text_document_as_text():
    found = [
        {"type": "tool_reference", "tool_name": "Grep"},
        media("document", "text", data="Words."),
    ]
    pdf = media("document") | {"cache_control": MARKER}
    messages = [
        user("a"),
        assistant(tool_use("ToolSearch", "t")),
        user(tool_result("t", found), pdf),
    ]
    seen = await sent(request(messages, marker=None), "m", dialect="kimi")
    omitted = text("[document omitted: this model takes no PDFs]") | {"cache_control": MARKER}
    results = tool_result("t", [text("Tool: Grep"), text("Words.")])
    assert seen.json["messages"][2] == user(results, omitted)


async def test_a_claude_id_at_a_provider_that_only_borrows_the_name_is_not_claude():
    seen = await sent(request([user("a"), system("b")], configs.OPUS), "unused", dialect="deepseek")
    assert [each["role"] for each in seen.json["messages"]] == ["user"]


def ending(reason, *content):
    def answer(seen):
        whole = message(list(content)) | {"stop_reason": reason}
        return sse_answer(frames(whole)) if seen.json["stream"] else json_answer(whole)

    return answer


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (ending("model_context_window_exceeded"), b'"message":"prompt is too long"'),
        (ending("network_error", "Half"), b"gave up on the answer: network_error"),
        (ending("sensitive", "Half"), b'"stop_reason":"refusal"'),
        (lambda _: error(400, "Your request exceeded model token limit"), b"prompt is too long"),
        (
            lambda _: json_answer(
                {"error": {"message": "Failed", "metadata": {"raw": "Why"}}}, 400
            ),
            b"Failed: Why",
        ),
        (
            lambda _: json_answer({"code": 500, "msg": "404 NOT_FOUND", "success": False}),
            b'"message":"404 NOT_FOUND"',
        ),
        (
            lambda _: sse_answer([frame("error", error={"message": "Prompt too long"})]),
            b"prompt is too long",
        ),
    ],
)
async def test_a_third_partys_endings_and_errors_are_put_in_claudes_words(answer, words, stream):
    gateway, _ = gateway_with(OTHER, playing(answer))
    assert words in (await gateway.turn(request(model="other", stream=stream))).body


@pytest.mark.parametrize(
    ("content", "is_served"),
    [(search_results(), True), ("I know.", False), (tool_use("web_search"), False)],
)
async def test_a_lone_relayed_model_is_asked_to_search_and_fails_if_it_does_not(content, is_served):
    gateway, _ = gateway_with(OTHER, playing(lambda seen: reply(seen, content)))
    received = await gateway.turn(request(model="other", tools=[SEARCH]))
    assert received.status == 200
    assert (b"answered without searching" not in received.body) == is_served


def two_tiers(name, more=""):

    other, claude = Strict(provider(name)), Anthropic()
    config = configs.upstream("http://claude") + other.provider.config("http://other") + more
    config += configs.tiers("adaptive", efficient_target="other")
    gateway, mock = gateway_with(config, lambda s: (claude if s.url.host == "claude" else other)(s))
    return gateway, mock


@pytest.mark.parametrize(
    ("name", "fields", "catalog", "host"),
    [
        ("kimi-openai_chat", {"tools": [SEARCH]}, {}, "claude"),
        (
            "kimi-openai_chat",
            {"tools": [{"type": "web_fetch_20250910", "name": "f"}]},
            {},
            "claude",
        ),
        ("kimi-openai_chat", {"tools": [{"type": "advisor_20260301", "name": "a"}]}, {}, "other"),
        ("kimi-openai_chat", {"messages": [user(media("document"))]}, {}, "claude"),
        (
            "kimi-openai_chat",
            {"messages": [user(media("document", "text", data="a"))]},
            {},
            "other",
        ),
        ("kimi-openai_chat", {"messages": [user(media())]}, {}, "other"),
        ("kimi-openai_chat", {"messages": [user(media())]}, {"images": False}, "claude"),
        ("openai-responses", {"tools": [SEARCH]}, {}, "other"),
        ("openai-responses", {"tools": [SEARCH]}, {"web_search": False}, "claude"),
        (
            "openai-responses",
            {"messages": [user(media("document"))]},
            {"documents": False},
            "claude",
        ),
        ("openai-responses", {"messages": [user(media(kind="file", file_id="f"))]}, {}, "claude"),
    ],
)
async def test_a_turn_starts_on_the_tier_that_has_what_it_needs(name, fields, catalog, host):
    entry = configs.table(f"[catalog.{provider(name).model}]", **catalog)
    gateway, mock = two_tiers(name, entry)
    assert (await gateway.turn(request(**fields), headers())).status == 200
    assert [seen.url.host for seen in mock.seen] == [host]


async def test_a_search_never_falls_back_to_a_tier_that_cannot_make_it():
    gateway, mock = two_tiers("kimi-openai_chat")
    mock.handler = playing(lambda seen: error(404, f"model: {configs.CAPABLE}"))
    for _ in range(2):
        assert (await gateway.turn(request(tools=[SEARCH]), headers())).status == 404
    assert {seen.url.host for seen in mock.seen} == {"claude"}


@pytest.mark.parametrize("fields", [{"tools": [SEARCH]}, {"messages": [user(media("document"))]}])
async def test_a_chain_passes_over_a_backend_that_lacks_what_the_turn_needs(fields):
    config = configs.upstream("http://other", "other", "openai_chat", "none") + configs.upstream(
        "http://claude"
    )
    config += configs.table(
        "[[models]]", id="m", upstream_model={"other": "m", "anthropic": configs.OPUS}
    )
    gateway, mock = gateway_with(config)
    assert (await gateway.turn(request(model="m", **fields))).status == 200
    assert [seen.url.host for seen in mock.seen] == ["claude"]


async def test_with_nowhere_to_search_the_turn_fails_openly_and_costs_nothing():
    gateway, mock = two_tiers("kimi-openai_chat")
    received = await gateway.turn(request(model="other", tools=[SEARCH]))
    assert (received.status, mock.seen) == (400, [])
    assert "kimi-k3 at other has no web search" in received.json()["error"]["message"]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (404, "No endpoints found that support image input"),
        (400, "messages[1].content must be a string"),
        (400, "messages.content.type is invalid, allowed values: ['text']"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_refused_media_become_a_placeholder_where_there_is_no_other_tier(status, words):
    def answer(seen):
        is_refused = b"image_url" in seen.body
        return openai_error(status, words) if is_refused else sse_answer(chat_stream([text("a")]))

    gateway, mock = gateway_with(configs.upstream("http://up", kind="openai_chat"), playing(answer))
    assert heard(await gateway.turn(request([user(media())], "m")))["content"] == [text("a")]
    assert (
        mock.seen[1].json["messages"][1]["content"] == "[image omitted: this model takes no images]"
    )


async def test_refused_media_become_a_placeholder_only_once_both_tiers_have_refused():
    def answer(seen):
        is_refused = b"image_url" in seen.body
        return (
            openai_error(400, "No images.") if is_refused else sse_answer(chat_stream([text("a")]))
        )

    config = configs.upstream("http://up", kind="openai_chat")
    config += configs.tiers("adaptive", capable_target="large", efficient_target="small")
    gateway, mock = gateway_with(config, playing(answer))
    assert heard(await gateway.turn(request([user(media())]), headers()))["content"] == [text("a")]
    assert mock.models == ["small", "large", "large"]


async def test_a_pools_next_key_gets_a_translator_that_has_not_seen_the_first_ones_error():
    def answer(seen):
        limited = data({"error": {"message": "Slow down.", "code": 429}})
        return sse_answer([limited] if len(mock.seen) == 1 else chat_stream([text("a")]))

    config = configs.upstream("http://up", kind="openai_chat", auth={"mode": "api_key"})
    config += 'auth.accounts = [{ name = "a", key = "a" }, { name = "b", key = "b" }]\n'
    gateway, mock = gateway_with(config, playing(answer))
    assert heard(await gateway.turn(request(model="m")))["content"] == [text("a")]


@pytest.mark.parametrize(("dialect", "limit"), [("gemini", 65536), ("groq", 16384)])
async def test_the_clients_limit_is_lowered_to_what_the_provider_takes(dialect, limit):
    config = configs.upstream("http://up", kind="openai_chat", dialect=dialect)
    gateway, mock = gateway_with(config, playing(lambda seen: 500))
    await gateway.turn(request(model="m", max_tokens=128_000))
    assert limit in json.loads(mock.seen[0].body).values()


@pytest.mark.slow
async def test_no_odd_history_or_relayed_answer_is_a_fault_of_the_gateways():
    said = [thinking("t") | {"signature": "shunt1.x"}, *search_results(), tool_use(LONG, "a:0")]
    found = [media("document"), {"type": "tool_reference", "tool_name": LONG}]
    messages = [user("a"), system("b"), assistant(*said), user(tool_result("a:0", found))]
    tools, chance = [tool(LONG, input_schema=mcp_server.SCHEMA), SEARCH], random.Random(0)

    def answer(seen):
        events = [json.loads(each.partition(b"data:")[2]) for each in frames(message(said))]
        odd = [
            sse.frame(event["type"], json.dumps(mutated(event, chance, 0.03)).encode())
            for event in events
        ]
        whole = mutated(message(said), chance, 0.03)
        return sse_answer(odd) if chance.random() < 0.5 else json_answer(whole)

    gateway, mock = gateway_with(OTHER, playing(answer))
    for _ in range(600):
        body = request(model=chance.choice(["other", configs.OPUS]))
        body |= {"messages": mutated(messages, chance, 0.03), "tools": mutated(tools, chance, 0.03)}
        assert (await gateway.turn(body)).status != 500
    assert len(mock.seen) > 500
