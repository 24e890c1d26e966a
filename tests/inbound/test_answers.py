"""Claude's answers, as clients of OpenAI's protocols get them."""

import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import configs
from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import error, frame, frames, message, text, thinking, tool_use
from tests.support.configs import OPUS
from tests.support.openai_clients import BOTH, CHAT, RESPONSES, door
from tests.support.providers import LINK, search_results
from tests.support.upstream import CUT, json_answer, sse_answer

both = pytest.mark.parametrize("api", BOTH, ids=repr)
either_way = pytest.mark.parametrize("stream", [True, False])


async def hear(api, played, **fields):
    gateway, _ = door(lambda seen: played)
    return await api.ask(gateway, [api.say("Go.")], **{"model": OPUS} | fields)


async def round_trip(played, **fields):
    """Return what a Responses client hears, and the answer that Claude then gets back."""
    gateway, mock = door(in_order(played, "ok"))
    history = [RESPONSES.say("Go.")]
    heard = await RESPONSES.ask(gateway, history, **fields)
    history += heard.items + [RESPONSES.result(id) for id, *_ in heard.calls]
    assert (await RESPONSES.ask(gateway, history, **fields)).ending == "whole"
    return heard, mock.seen[1].json["messages"][1]["content"]


@both
@either_way
async def test_text_calls_and_usage_arrive(api, stream):
    used = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    blocks = [thinking("Hm."), "Déjà vu.", tool_use("run", "a", n=1), tool_use("run", "b")]
    whole = message(blocks, usage=used | {"output_tokens": 4})
    # For a call without arguments, Claude streams no JSON at all.
    events = [each for each in frames(whole, 3) if b'"partial_json":"{}"' not in each]
    played = sse_answer(events) if stream else json_answer(whole)
    heard = await hear(api, played, stream=stream, stream_options={"include_usage": True})
    assert (heard.ending, heard.text, heard.usage) == ("whole", "Déjà vu.", (321, 20, 4))
    assert [(id, json.loads(input)) for id, _, input in heard.calls] == [("a", {"n": 1}), ("b", {})]


@either_way
async def test_namespaced_and_free_form_calls_have_the_form_that_codex_needs(stream):
    long = "look_up_" + "a_ticket_" * 8
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "namespace", "name": "mcp__tracker", "tools": [RESPONSES.tool(long)]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
    ]
    gateway, mock = door()
    await RESPONSES.ask(gateway, "Go.", tools=tools)
    ticket, patch = mock.seen[0].json["tools"]
    assert "start: PATCH" in str(patch)
    played = [tool_use(ticket["name"], n=1), tool_use("apply_patch", input='*** "A"\n')]
    heard, back = await round_trip(played, tools=tools, stream=stream)
    function, custom = heard.items
    assert (function["namespace"], function["name"]) == ("mcp__tracker", long)
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '*** "A"\n')
    assert back == played


@either_way
async def test_a_search_is_shown_and_comes_back_in_order_with_all_thinking(stream):
    use, found, _ = search_results()
    cited = text("a page.") | {"citations": [{"url": LINK, "title": "Found"}]}
    redacted = {"type": "redacted_thinking", "data": "sealed"}
    played = [redacted, "I will look.", use, found, thinking("So."), "There is ", cited]
    heard, back = await round_trip(played, tools=[{"type": "web_search"}], stream=stream)
    assert [item["action"]["query"] for item in heard.items if "action" in item] == ["q"]
    [note] = heard.items[-1]["content"][0]["annotations"]
    assert (note["url"], note["start_index"], note["end_index"]) == (LINK, 9, 16)
    assert back[:4] == [redacted, text("I will look."), use, found]
    assert (back[4]["thinking"], back[5:]) == ("So.", [text("There is a page.")])


@both
@either_way
@pytest.mark.parametrize("reason", ["max_tokens", "model_context_window_exceeded", "refusal"])
async def test_an_answer_that_was_cut_short_is_never_complete_nor_is_its_last_call(
    api, stream, reason
):
    whole = message(["Now.", tool_use("run")]) | {"stop_reason": reason}
    events = [each for each in frames(whole) if b"partial_json" not in each]
    heard = await hear(api, sse_answer(events) if stream else json_answer(whole), stream=stream)
    assert (heard.ending, heard.text) == ("cut", "Now.")
    assert [arguments for *_, arguments in heard.calls if arguments] == []


_BLOCKS = [thinking("Let me see."), "Déjà vu.", tool_use("run", "a", path="x" * 20)]
_STREAM = b"".join(frames(message(_BLOCKS), 8))


@both
@settings(max_examples=80)
@given(
    end=st.integers(0, len(_STREAM)) | st.just(len(_STREAM)),
    piece=st.integers(1, 900),
    ending=st.sampled_from([[], [CUT], [b"\n\n"]]),
)
def test_any_cut_of_a_stream_gives_a_whole_answer_or_an_error(api, end, piece, ending):
    chunks = [_STREAM[at : min(at + piece, end)] for at in range(0, end, piece)]
    heard = trio.run(hear, api, sse_answer(chunks + ending))
    if heard.ending == "error":
        assert end < len(_STREAM)
        assert not any("call_id" in item for item in heard.items)
    else:
        call = ("a", "run", json.dumps({"path": "x" * 20}))
        assert (heard.ending, heard.text, heard.calls) == ("whole", "Déjà vu.", [call])


@both
async def test_an_overflow_has_the_words_and_the_code_that_each_client_knows(api):
    heard = await hear(api, error(400, "prompt is too long: 1100000 tokens > 1000000 maximum"))
    assert heard.error["code"] == "context_length_exceeded"
    assert heard.error["message"].startswith("prompt is too long")
    assert "maximum context length is 1000000 tokens" in heard.error["message"]


@both
@pytest.mark.parametrize(("status", "told"), [(400, 400), (402, 400), (429, 429), (529, 503)])
async def test_an_upstreams_error_keeps_its_words_and_gets_a_status_that_clients_heed(
    api, status, told
):
    gateway, _ = door(lambda seen: error(status, "the cause"))
    received = await api.post(gateway, [api.say("Go.")], model=OPUS)
    assert (received.status, received.json()["error"]["message"]) == (told, "the cause")
    assert ("retry-after" in received.headers) == (status == 429)


@pytest.mark.parametrize(
    ("type", "code"),
    [("overloaded_error", "server_error"), ("invalid_request_error", "invalid_prompt")],
)
async def test_an_error_in_a_stream_tells_codex_whether_to_try_again(type, code):
    events = [*frames(message("Hi."))[:3], frame("error", error={"type": type, "message": "Why."})]
    assert (await hear(RESPONSES, sse_answer(events))).error == {"code": code, "message": "Why."}


@both
async def test_a_stream_whose_last_event_is_garbled_ends_in_an_error(api):
    events = [*frames(message("Hi."))[:-1], b'event: message_stop\ndata: {"type":"other"}\n\n']
    assert (await hear(api, sse_answer(events))).ending == "error"


@both
async def test_a_call_without_an_id_is_an_error(api):
    played = json_answer(message({"type": "tool_use", "name": "run", "input": {}}))
    assert "not valid Messages" in (await hear(api, played, stream=False)).error["message"]


async def test_a_stream_that_breaks_off_has_the_error_on_which_opencode_tries_again():
    heard = await hear(CHAT, sse_answer([*frames(message("Hi."))[:3], CUT]))
    assert heard.error["type"] == "server_error"


@both
@either_way
async def test_an_answer_that_the_gateway_makes_itself_is_translated_too(api, stream):
    gateway, _ = door(config=configs.upstream("http://claude") + configs.router("noop"))
    heard = await api.ask(gateway, [api.say("Go.")], stream=stream)
    assert (heard.ending, heard.text) == ("whole", "")


async def test_a_quiet_stream_gets_pings_that_are_no_events(autojump_clock):
    opening, *rest = frames(message("Hi."))
    gateway, _ = door(lambda seen: sse_answer([opening, 100, *rest]))
    received = await CHAT.post(gateway, [CHAT.say("Go.")], model=OPUS)
    assert b"\n: ping\n" in received.body
    assert b"event:" not in received.body


SEARCHING = {
    RESPONSES: {"tools": [RESPONSES.tool(), {"type": "web_search"}]},
    CHAT: {"tools": [CHAT.tool()], "web_search_options": {}},
}


@both
@pytest.mark.parametrize("then", ["it is answered", "its result is lost", "the user speaks"])
async def test_a_search_beside_a_call_never_leaves_a_history_that_claude_refuses(api, then):
    use, found, _ = search_results()
    second = [found, "Done."] if then == "it is answered" else "Done."
    gateway, mock = door(in_order([use, tool_use("run", "a")], second, "ok"))
    history = [api.say("Go.")]
    first_reply = [api.result("a"), *[api.say("Wait.")] * (then == "the user speaks")]
    for reply in first_reply, [api.say("More.")], []:
        heard = await api.ask(gateway, history, **SEARCHING[api])
        assert heard.ending == "whole", heard.error
        history += heard.items + reply
    assert mock.seen[1].json["messages"][1]["content"][0] == use
    assert mock.seen[2].json["messages"][1] == mock.seen[1].json["messages"][1]


async def test_a_search_result_whose_call_is_lost_is_left_out():
    _, found, _ = search_results()
    _, back = await round_trip([found, tool_use("run", "a")])
    assert [block["type"] for block in back] == ["tool_use"]


@either_way
async def test_a_chat_client_gets_the_pages_that_an_answer_cites(stream):
    cited = text("a page.") | {"citations": [{"url": LINK, "title": "Found"}]}
    heard = await hear(CHAT, ["There is ", cited], stream=stream)
    citation = {"url": LINK, "title": "Found", "start_index": 9, "end_index": 16}
    assert heard.items[0]["annotations"] == [{"type": "url_citation", "url_citation": citation}]


@pytest.mark.parametrize(("metadata", "status"), [("{}", "completed"), (None, "incomplete")])
async def test_a_paused_answer_is_complete_only_for_a_client_that_then_asks_again(metadata, status):
    gateway, _ = door(lambda seen: json_answer(message("So far.") | {"stop_reason": "pause_turn"}))
    headers = {"x-codex-turn-metadata": metadata}
    answer = (await RESPONSES.post(gateway, "Go.", stream=False, headers=headers)).json()
    assert (answer["status"], answer["end_turn"]) == (status, False)
