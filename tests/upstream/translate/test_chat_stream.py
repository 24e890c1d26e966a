import pytest

from tests.support.anthropic_streams import text
from tests.support.openai_streams import DONE, call_chunk, chunk, data
from tests.support.openai_turns import CHAT, call

A, B = call("a", x=1), call("b", "Bash", y=2)
X, Y = '{"x":1}', '{"y":2}'
STOP = chunk("stop")


@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param(
            [
                call_chunk(0, "a", name="Read", arguments='{"x"'),
                call_chunk(1, "b", name="Bash", arguments='{"y"'),
                call_chunk(1, arguments=":2}"),
                call_chunk(0, arguments=":1}"),
            ],
            id="interleaved",
        ),
        pytest.param(
            [
                call_chunk(0, "a", name="Read", arguments=X),
                call_chunk(0, "b", name="Bash", arguments=Y),
            ],
            id="all numbered 0",
        ),
        pytest.param(
            [
                call_chunk(None, "a", name="Read"),
                call_chunk(None, arguments=X),
                call_chunk(None, "b", name="Bash", arguments=Y),
            ],
            id="unnumbered",
        ),
        pytest.param(
            [
                call_chunk(0, "a", arguments='{"x"'),
                call_chunk(0, name="Read", arguments=":1}"),
                call_chunk(1, "b", name="Bash", arguments=Y),
            ],
            id="late name",
        ),
        pytest.param(
            [
                *(call_chunk(0, "a", name="Read", arguments=piece) for piece in X),
                call_chunk(1, "b", name="Bash", arguments=Y),
                call_chunk(0, "", name="", arguments="\n"),
            ],
            id="name and id repeated",
        ),
        pytest.param(
            [
                call_chunk(1, "a", name="Read", arguments={"x": 1}),
                call_chunk(2, "b", name="Bash", arguments={"y": 2}),
            ],
            id="arguments as objects",
        ),
        pytest.param(
            [
                call_chunk(0, "a", name="Read", arguments='{"x"'),
                chunk(content="\n"),
                call_chunk(0, arguments=":1}"),
                call_chunk(1, "b", name="Bash", arguments=Y),
            ],
            id="blanks between pieces",
        ),
    ],
)
def test_parallel_calls_arrive_whole_however_the_server_sends_them(chunks):
    message = CHAT.hear(*chunks, STOP).message
    assert (message["content"], message["stop_reason"]) == ([A, B], "tool_use")


def test_calls_with_neither_index_nor_id_are_told_apart():
    chunks = [call_chunk(None, "", name="Read", arguments=arguments) for arguments in (X, Y)]
    assert [block["input"] for block in CHAT.hear(*chunks, STOP).content] == [{"x": 1}, {"y": 2}]


def test_text_in_the_middle_of_a_call_waits_for_it():
    begun = call_chunk(0, "a", name="Read", arguments='{"x"')
    heard = CHAT.hear(begun, chunk(content="so"), call_chunk(arguments=":1}"), STOP)
    assert heard.content == [A, text("so")]


@pytest.mark.parametrize("arguments", [None, "", " ", "null"])
def test_empty_arguments_fold_to_an_empty_object(arguments):
    assert CHAT.hear(call_chunk(0, "a", name="Read", arguments=arguments), STOP).content == [
        call("a")
    ]


@pytest.mark.parametrize(
    ("chunks", "complaint"),
    [
        ([call_chunk(0, "a", arguments=X), STOP], "without a name"),
        (
            [
                call_chunk(0, "a", name="Read", arguments=X),
                call_chunk(1, "b", name="Bash"),
                call_chunk(0, arguments="}"),
                STOP,
            ],
            "more arguments",
        ),
        ([chunk(content="a"), DONE], "before the answer was complete"),
        ([chunk("", content="a")], "before the answer was complete"),
        ([chunk(content=7), STOP], "cannot be read"),
        ([chunk("error")], "gave up"),
        ([chunk("abort")], "gave up"),
        ([chunk("insufficient_system_resource")], "gave up"),
        ([data({"choices": [{"error": {"message": "boom"}, "finish_reason": "stop"}]})], "boom"),
        ([data({"object": "error", "message": "boom"})], "boom"),
        ([STOP, data({"error": {"message": "boom"}}), DONE], "boom"),
    ],
)
def test_a_bad_ending_is_an_error(chunks, complaint):
    assert complaint in CHAT.hear(*chunks).error["message"]


@pytest.mark.parametrize(
    ("finish", "reason"),
    [("length", "max_tokens"), ("content_filter", "refusal"), ("eos", "tool_use")],
)
def test_a_limit_or_a_filter_outranks_a_call(finish, reason):
    heard = CHAT.hear(call_chunk(0, "a", name="Read"), chunk(finish))
    assert heard.message["stop_reason"] == reason


@pytest.mark.parametrize("delta", [{"refusal": "no"}, {"content": [text("n"), text("o")]}])
def test_refusals_and_content_parts_are_text(delta):
    assert CHAT.hear(chunk("stop", **delta)).content == [text("no")]


USAGE = {"prompt_tokens": 10, "prompt_cache_hit_tokens": 6}


@pytest.mark.parametrize("report", [{"usage": USAGE}, {"choices": [{"usage": USAGE}]}])
def test_usage_is_read_where_deepseek_and_moonshot_put_it(report):
    usage = CHAT.hear(STOP, data(report), DONE).message["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (4, 6)


@pytest.mark.parametrize("id", [None, "", "chatcmpl-512"])
def test_a_message_id_that_is_missing_or_will_recur_is_replaced(id):
    assert len({CHAT.hear(chunk("stop", id=id)).message["id"] for _ in range(2)}) == 2


USED = data({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})


def test_text_usage_and_done_are_a_normal_end_without_a_finish_reason():
    message = CHAT.hear(chunk("", content="Hi."), USED, DONE).message
    assert (message["content"], message["stop_reason"]) == ([text("Hi.")], "end_turn")


def test_whole_calls_and_done_are_a_normal_end_without_a_finish_reason():
    message = CHAT.hear(call_chunk(0, "a", name="Read", arguments=X), DONE).message
    assert (message["content"], message["stop_reason"]) == ([A], "tool_use")


@pytest.mark.parametrize(
    ("chunks", "complaint"),
    [
        ([call_chunk(0, "a", name="Read", arguments=X)], "before the answer was complete"),
        ([chunk(content="a"), USED], "before the answer was complete"),
        ([chunk(reasoning="a"), USED, DONE], "before the answer was complete"),
        ([call_chunk(0, "a", name="Read"), chunk(content="a"), USED, DONE], "before the answer"),
        ([call_chunk(0, "a", name="Read"), DONE], "before the answer was complete"),
        ([call_chunk(0, "a", name="Read", arguments='{"x":'), chunk("tool_calls")], "not a whole"),
        ([chunk("tool_calls")], "sent no call"),
        ([chunk("network_error", content="a")], "network_error"),
        ([chunk("function_call_filter: MALFORMED_FUNCTION_CALL")], "MALFORMED_FUNCTION_CALL"),
        ([chunk("novel", content="a"), DONE], "novel"),
        ([STOP, data({"x_groq": {"error": "over_capacity"}})], "over_capacity"),
        ([data({"base_resp": {"status_code": 1008, "status_msg": "No money."}})], "No money."),
    ],
)
def test_an_ending_that_is_not_known_to_be_good_is_an_error(chunks, complaint):
    heard = CHAT.hear(*chunks)
    assert complaint in heard.error["message"]
    assert b"content_block_stop" not in heard.frames or b"tool_use" not in heard.frames


@pytest.mark.parametrize(
    ("finishes", "reason"),
    [
        (["STOP"], "end_turn"),
        (["tool_calls"], "end_turn"),
        (["MAX_TOKENS"], "max_tokens"),
        (["length", "stop"], "max_tokens"),
        (["sensitive"], "refusal"),
        (["content_filter: PROHIBITED_CONTENT"], "refusal"),
        (["model_context_window_exceeded"], "model_context_window_exceeded"),
    ],
)
def test_each_providers_word_for_an_ending_is_understood(finishes, reason):
    assert CHAT.hear(chunk(content="a"), *map(chunk, finishes)).message["stop_reason"] == reason


@pytest.mark.parametrize("finish", ["model_context_window_exceeded", "model_length", "length"])
def test_an_answer_that_had_no_room_to_begin_is_an_overflow(finish):
    usage = data({"usage": {"prompt_tokens": 9000, "completion_tokens": 0}})
    assert CHAT.hear(chunk(finish), usage, DONE).error["message"] == "prompt is too long"


def test_an_answer_that_spent_its_limit_on_reasoning_is_no_overflow():
    usage = data({"usage": {"prompt_tokens": 9000, "completion_tokens": 100}})
    assert CHAT.hear(chunk("length"), usage, DONE).message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    "choice",
    [
        {"delta": {"function_call": {"name": "Read", "arguments": X}}},
        {"message": {"tool_calls": [{"function": {"name": "Read", "arguments": X}}]}},
    ],
)
def test_a_call_in_an_older_or_unstreamed_form_is_not_lost(choice):
    assert CHAT.hear(data({"choices": [choice]}), STOP).content[0]["input"] == {"x": 1}


REASONED = {"completion_tokens_details": {"reasoning_tokens": 300}}


@pytest.mark.parametrize(
    ("report", "counts"),
    [
        ({"total_tokens": 312, **REASONED}, (10, 0, 302)),
        ({"total_tokens": 312}, (10, 0, 302)),
        (REASONED, (10, 0, 302)),
        ({"completion_tokens": 302, "total_tokens": 312, **REASONED}, (10, 0, 302)),
        ({"cached_tokens": 6}, (4, 6, 2)),
        ({"cache_read_input_tokens": 90, "total_tokens": 102}, (10, 90, 2)),
    ],
)
@pytest.mark.parametrize("place", [lambda u: {"usage": u}, lambda u: {"x_groq": {"usage": u}}])
def test_every_token_that_is_billed_is_counted_once(report, counts, place):
    told = data(place({"prompt_tokens": 10, "completion_tokens": 2} | report))
    usage = CHAT.hear(STOP, told, data({"usage": {"prompt_tokens": 0}}), DONE).message["usage"]
    names = "input_tokens", "cache_read_input_tokens", "output_tokens"
    assert tuple(usage[name] for name in names) == counts


def test_output_that_nobody_counted_is_estimated():
    assert CHAT.hear(chunk("stop", content="word" * 50)).message["usage"]["output_tokens"] == 50


@pytest.mark.parametrize(
    "streamed",
    [
        [],
        [chunk(content="hi")],
        [chunk(content="hi"), call_chunk(0, "a", name="Read", arguments=X)],
    ],
)
def test_a_final_message_supplies_what_the_deltas_did_not(streamed):
    calls = [{"id": "a", "function": {"name": "Read", "arguments": X}}]
    last = {"message": {"content": "hi", "tool_calls": calls}, "finish_reason": "stop"}
    chunks = [chunk(reasoning="hm"), *streamed, data({"choices": [last]})]
    assert CHAT.hear(*chunks, thinking={"type": "adaptive"}).content[1:] == [text("hi"), A]
