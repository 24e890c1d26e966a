import pytest

from tests.support.anthropic_streams import text
from tests.support.openai_streams import data, event, item
from tests.support.openai_turns import RESPONSES, call

X = '{"x":1}'
READ = {"type": "function_call", "id": "fc_a", "call_id": "a", "name": "Read"}
MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "hi"}]}
COMPLETED = event("completed", response={"status": "completed"})
ADDED, FINISHED = item("added", **READ), item("done", **READ, arguments=X)


def arguments(delta, **place):
    return event("function_call_arguments.delta", delta=delta, **place)


def arguments_done(arguments):
    return event("function_call_arguments.done", output_index=0, arguments=arguments)


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([ADDED, arguments(X, item_id="fc_a"), arguments_done(X), FINISHED], id="all"),
        pytest.param([ADDED, arguments_done(X)], id="arguments.done"),
        pytest.param([ADDED, arguments_done(""), FINISHED], id="empty arguments.done"),
        pytest.param([ADDED, arguments(X)], id="deltas"),
        pytest.param([FINISHED, FINISHED], id="item.done, twice"),
        pytest.param(
            [ADDED, arguments(X, item_id="2", output_index=0), item("done", **READ | {"id": "3"})],
            id="item ids that change",
        ),
        pytest.param(
            [event("completed", response={"output": [READ | {"arguments": X}]})],
            id="only the response",
        ),
    ],
)
def test_arguments_reach_the_client_once_wherever_they_are_stated(events):
    heard = RESPONSES.hear(*events, COMPLETED)
    assert (heard.content, heard.message["stop_reason"]) == ([call("a", x=1)], "tool_use")
    assert heard.frames.count(b"input_json_delta") == 1


A, B = READ | {"arguments": X}, READ | {"id": "fc_b", "call_id": "b", "arguments": X}
OTHER = READ | {"id": "fc_c", "call_id": "c", "arguments": '{"y": 2}'}
LONGER = MESSAGE | {"content": [{"type": "output_text", "text": "Let me look."}]}
HI = event("output_text.delta", delta="hi")


@pytest.mark.parametrize(
    ("events", "output", "content"),
    [
        ([HI], [MESSAGE, A], [text("hi"), call("a", x=1)]),
        ([HI], [MESSAGE, MESSAGE], [text("hi"), text("hi")]),
        ([ADDED], [A], [call("a", x=1)]),
        ([FINISHED], [A, MESSAGE], [call("a", x=1), text("hi")]),
        ([item("done", **B)], [A, B], [call("b", x=1), call("a", x=1)]),
        ([FINISHED], [B], [call("a", x=1)]),
        ([FINISHED], [B, OTHER], [call("a", x=1), call("c", y=2)]),
        ([HI], [LONGER, MESSAGE], [text("hi")]),
    ],
)
def test_the_final_output_supplies_what_no_event_did(events, output, content):
    completed = event("completed", response={"output": output})
    assert RESPONSES.hear(*events, completed).content == content


def test_a_call_in_the_final_output_that_the_client_cannot_run_is_an_error():
    completed = event("completed", response={"output": [MESSAGE, {"type": "shell_call"}]})
    assert "cannot run" in RESPONSES.hear(HI, completed).error["message"]


def test_interleaved_calls_leave_one_after_the_other():
    second = READ | {"id": "fc_b", "call_id": "b"}
    heard = RESPONSES.hear(
        ADDED,
        item("added", 1, **second),
        arguments('{"x"', item_id="fc_a"),
        arguments('{"y":2}', item_id="fc_b"),
        item("done", 1, **second),
        arguments(":1}", item_id="fc_a"),
        FINISHED,
        COMPLETED,
    )
    assert heard.content == [call("a", x=1), call("b", y=2)]


@pytest.mark.parametrize(
    "events",
    [
        [event("refusal.delta", delta="hi"), event("done")],
        [item("done", **MESSAGE), COMPLETED],
        [
            event("output_text.delta", delta="hi"),
            event("completed", response={"output": [MESSAGE]}),
        ],
        [
            event("novel", delta={"a": 1}, item=3),
            event("novel"),
            item("done", **MESSAGE),
            COMPLETED,
        ],
    ],
)
def test_text_reaches_the_client_once_wherever_it_is_stated(events):
    assert RESPONSES.hear(*events).content == [text("hi")]


def test_each_text_part_is_a_block():
    part = event("output_text.delta", delta="hi"), event("content_part.done")
    assert RESPONSES.hear(*part, *part, COMPLETED).content == [text("hi")] * 2


def test_a_web_search_and_its_citations_take_anthropics_form():
    action, found = {"type": "search", "query": "q"}, {"url": "https://example.com", "title": "T"}
    cite = event("output_text.annotation.added", annotation={"type": "url_citation", **found})
    message = RESPONSES.hear(
        item("done", type="web_search_call", id="ws_1", action=action, results=[found]),
        cite,
        event("output_text.delta", delta="hi"),
        cite,
        COMPLETED,
    ).message
    citation = {
        "type": "web_search_result_location",
        **found,
        "cited_text": "",
        "encrypted_index": "",
    }
    assert message["stop_reason"] == "end_turn"
    id, link = message["content"][0]["id"], {"type": "web_search_result", "encrypted_content": ""}
    assert message["usage"]["server_tool_use"] == {"web_search_requests": 1}
    assert message["content"] == [
        {"type": "server_tool_use", "id": id, "name": "web_search", "input": action},
        {"type": "web_search_tool_result", "tool_use_id": id, "content": [link | found]},
        text("hi") | {"citations": [citation] * 2},
    ]


@pytest.mark.parametrize(
    ("why", "reason"), [("max_output_tokens", "max_tokens"), ("content_filter", "refusal")]
)
def test_an_incomplete_response_says_why(why, reason):
    incomplete = event("incomplete", response={"incomplete_details": {"reason": why}})
    assert RESPONSES.hear(ADDED, incomplete).message["stop_reason"] == reason


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (event("failed", response={"error": {"message": "boom"}}), "boom"),
        (event("completed", response={"error": {"message": "boom"}}), "boom"),
        (data({"type": "error", "message": "boom"}), "boom"),
        (
            event("failed", response={"error": {"code": "context_length_exceeded"}}),
            "prompt is too long",
        ),
        (event("done", response={"status": "cancelled"}), "cancelled"),
        (event("incomplete", response={"incomplete_details": {"reason": "outage"}}), "outage"),
        (item("added", type="function_call", call_id="a"), "without a name"),
        (arguments(X, item_id="fc_z"), "had not begun"),
        (event("output_text.delta", delta=7), "cannot be read"),
    ],
)
def test_a_bad_ending_is_an_error(frame, complaint):
    assert complaint in RESPONSES.hear(frame, COMPLETED).error["message"]


@pytest.mark.parametrize(("output", "reason"), [(99, "end_turn"), (100, "max_tokens")])
def test_an_answer_that_fills_its_limit_was_cut_whatever_the_server_calls_it(output, reason):
    completed = event("completed", response={"usage": {"output_tokens": output}})
    assert RESPONSES.hear(completed, max_tokens=100).message["stop_reason"] == reason


SEARCH = {
    "tools": [{"type": "web_search_20250305", "name": "web_search"}],
    "tool_choice": {"type": "any"},
}
URL = "https://example.com"


def searched(**fields):
    return item("done", type="web_search_call", id="ws_1", **fields)


@pytest.mark.parametrize(
    "events",
    [
        [searched(action={"type": "search", "sources": [{"url": URL}, {"type": "api"}]})],
        [searched(action={"type": "open_page", "url": URL})],
        [
            searched(),
            event("output_text.annotation.added", annotation={"type": "url_citation", "url": URL}),
        ],
    ],
)
def test_a_search_gives_its_links_as_results_wherever_the_server_names_them(events):
    assert RESPONSES.send(**SEARCH)["include"] == ["web_search_call.action.sources"]
    message = RESPONSES.hear(*events, COMPLETED, **SEARCH).message
    links = [link for block in message["content"] for link in block.get("content", ())]
    assert [(link["title"], link["url"]) for link in links] == [(URL, URL)]
    assert message["usage"]["server_tool_use"] == {"web_search_requests": 1}


def test_a_search_that_failed_or_was_never_made_says_so():
    failed = RESPONSES.hear(searched(status="failed"), COMPLETED, **SEARCH).content[1]
    assert failed["content"]["type"] == "web_search_tool_result_error"
    made_up = RESPONSES.hear(item("done", **MESSAGE), COMPLETED, **SEARCH)
    assert "without searching" in made_up.error["message"]


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([event("done", response={"status": "in_progress"})], "in_progress"),
        ([ADDED, arguments_done('{"x"'), COMPLETED], "not a whole"),
        ([item("done", type="custom_tool_call"), COMPLETED], "cannot run"),
        (
            [
                event(
                    "incomplete",
                    response={"incomplete_details": {"reason": "context_length_exceeded"}},
                )
            ],
            "prompt is too long",
        ),
    ],
)
def test_an_ending_that_is_not_known_to_be_good_is_an_error(events, complaint):
    heard = RESPONSES.hear(*events)
    assert complaint in heard.error["message"]
    assert b"content_block_stop" not in heard.frames
