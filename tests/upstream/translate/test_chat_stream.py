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


@pytest.mark.parametrize("arguments", [None, "", " ", "null", '{"x":'])
def test_empty_or_broken_arguments_fold_to_an_empty_object(arguments):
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
