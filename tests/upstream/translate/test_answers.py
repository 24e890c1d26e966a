import json
import re

import pytest

from shunt_trio.upstream.translate.estimate import estimate_tokens
from shunt_trio.upstream.translate.translator import MAX_PENDING_BYTES
from shunt_trio.wire.sse import MAX_FRAME_BYTES
from tests.support.anthropic_streams import text
from tests.support.openai_streams import DONE, call_chunk, chunk, data, event
from tests.support.openai_turns import CHAT, KINDS, THINKING, Heard, call, request, thought

pytestmark = pytest.mark.parametrize("kind", KINDS, ids=str)


def say(kind, piece):
    return chunk(content=piece) if kind is CHAT else event("output_text.delta", delta=piece)


def finish(kind, usage=None):
    if kind is CHAT:
        return chunk("stop") + data({"choices": [], "usage": usage}) + DONE
    return event("completed", response={"usage": usage})


def test_the_message_starts_with_the_public_id_and_the_estimate(kind):
    heard = kind.hear(*kind.stream([text("a")]))
    start = heard.events[0]["message"]
    assert start.pop("id").startswith(("chatcmpl-", "resp_"))
    assert start == {
        "type": "message",
        "role": "assistant",
        "model": "claude-auto",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": estimate_tokens(request()), "output_tokens": 0},
    }
    assert heard.message["stop_reason"] == "end_turn"


def test_text_and_arguments_leave_as_they_arrive(kind):
    translator = kind.translate().translator()
    stream = kind.stream([text("abc"), call(p=1), call("call_2", q=2)])
    sent = [translator.feed(frame) for frame in stream]
    for piece in b'"abc"', b'\\"p\\"', b'\\"q\\"':
        arrival = next(at for at, frame in enumerate(stream) if piece in frame)
        assert piece in sent[arrival]
    assert (translator.end(), translator.hung_up) == (b"", False)


@pytest.mark.parametrize(
    "respell",
    [
        lambda s: s.replace(b"\n", b"\r\n"),
        lambda s: s.replace(b"\n", b"\r"),
        lambda s: s.replace(b"data: ", b"data:"),
        lambda s: s.replace(b'data: {"', b'data: {\ndata: "'),
        lambda s: s.replace(b"\n\n", b"\n\n: PROCESSING\n\nevent: ping\ndata: ping\n\ndata:\n\n"),
        lambda s: b"\xef\xbb\xbf" + re.sub(rb"event: .*\n", b"", s),
        lambda s: re.sub(rb'"type": "response[^"]*", ', b"", s),
        lambda s: s.rstrip(),
        lambda s: s + b"data: nonsense after the end\n\n",
    ],
    ids=["crlf", "cr", "tight", "multi-line", "noise", "bom", "typeless", "unended", "trailing"],
)
def test_any_spelling_of_a_stream_reads_alike(kind, respell):
    stream = say(kind, "é\u2028\u0085\U0001f600") + finish(kind)
    spelt = respell(stream)
    heard = kind.hear(*(spelt[at : at + 1] for at in range(len(spelt))))
    assert heard.content == [text("é\u2028\u0085\U0001f600")]


@pytest.mark.parametrize("half", [rb"\ud83d", b"\xf0\x9f"])
def test_half_a_character_does_not_cost_the_answer(kind, half):
    frame = say(kind, "a?").replace(b"?", half)
    assert kind.hear(frame, finish(kind)).content == [text("a\ufffd")]


def test_blank_text_is_never_a_block_of_its_own(kind):
    heard = kind.hear(*kind.stream([text("\n\n"), call()]))
    assert b'"text"' not in heard.frames
    assert kind.hear(say(kind, "\n"), say(kind, " a"), finish(kind)).content == [text("\n a")]


@pytest.mark.parametrize(
    ("pieces", "sequences", "said", "matched"),
    [
        (["one ST", "OP two"], ["STOP"], "one ", "STOP"),
        (["one ST", "ART"], ["STOP", ""], "one START", None),
        (["one STO"], ["STOP"], "one STO", None),
        (["x abc", "d"], ["bc", "abcd"], "x ", "abcd"),
        (["x abc"], ["bc", "abcd"], "x a", "bc"),
        (["x ab", "c"], ["abc", "ab"], "x ", "abc"),
        (["x abc"], ["ab", "abc"], "x ", "ab"),
        (["xaa", "ab"], ["aab"], "xa", "aab"),
    ],
)
def test_the_earliest_stop_sequence_ends_the_text(kind, pieces, sequences, said, matched):
    frames = [say(kind, piece) for piece in pieces]
    message = kind.hear(*frames, finish(kind), stop_sequences=sequences).message
    assert (message["content"], message["stop_sequence"]) == ([text(said)], matched)
    assert message["stop_reason"] == ("stop_sequence" if matched else "end_turn")


def test_a_stop_sequence_hangs_up_and_is_looked_for_in_text_only(kind):
    translator = kind.translate(stop_sequences=["X"], thinking=THINKING).translator()
    assert kind.hear(*kind.stream([call(a="X")]), stop_sequences=["X"]).content == [call(a="X")]
    frames = translator.feed(b"".join(kind.stream([thought("X"), text("aXb"), call()])))
    assert [block.get("thinking") or block["text"] for block in Heard(frames).content] == ["X", "a"]
    assert translator.hung_up


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ((1000, 900, 0), (100, 900, 0)),
        ((1000, 600, 300), (100, 600, 300)),
        ((1000, 900, 900), (0, 900, 100)),
        ((1000, 2000, 5), (0, 1000, 0)),
        ((1000.0, None, -1), (1000, 0, 0)),
    ],
)
def test_the_three_input_figures_add_up_to_the_prompt(kind, reported, expected):
    prompt, output = ("prompt", "completion") if kind is CHAT else ("input", "output")
    details = {"cached_tokens": reported[1], "cache_write_tokens": reported[2]}
    usage = {
        f"{prompt}_tokens": reported[0],
        f"{prompt}_tokens_details": details,
        f"{output}_tokens": 7,
    }
    names = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
    told = kind.hear(finish(kind, usage)).message["usage"]
    assert told == dict(zip(names, expected, strict=True)) | {"output_tokens": 7}


def test_without_usage_the_estimate_stands(kind):
    assert kind.hear(finish(kind)).message["usage"]["input_tokens"] == estimate_tokens(request())


def test_a_stream_cut_anywhere_before_its_finish_is_an_error(kind):
    stream = b"".join(kind.stream([text("hi"), call(path="somewhere")]))
    finished = stream.index(b'"tool_calls"}]}' if kind is CHAT else b'"status": "completed"')
    for cut in range(0, finished, 5):
        heard = kind.hear(stream[:cut])
        expected = "api_error" if b"content_block" in heard.frames else "overloaded_error"
        assert heard.error["type"] == expected


def test_a_call_cut_in_its_arguments_is_never_closed(kind):
    heard = kind.hear(*kind.stream([call(path="somewhere")])[:3], DONE)
    assert [e["type"] for e in heard.events[-2:]] == ["content_block_delta", "error"]


@pytest.mark.parametrize(
    "frame", [b"data: {oops\n\n", b"data: [1]\n\n", b"data: " + b"[" * 9999 + b"\n\n"], ids=range(3)
)
def test_an_unreadable_event_is_an_error_and_not_a_gap(kind, frame):
    assert "cannot be read" in kind.hear(say(kind, "a"), frame, finish(kind)).error["message"]


@pytest.mark.parametrize(
    "frame",
    [
        data({"error": {"message": "boom", "code": 502}}),
        data({"error": "boom"}),
        b"event: error\ndata: boom\n\n",
    ],
)
def test_an_error_in_the_stream_keeps_its_words(kind, frame):
    assert kind.hear(frame).error == {"type": "overloaded_error", "message": "boom"}
    after = kind.hear(say(kind, "a"), frame, finish(kind))
    assert after.error == {"type": "api_error", "message": "boom"}


@pytest.mark.parametrize("wrap", [data, lambda error: json.dumps(error).encode()])
def test_an_overflow_after_200_still_reads_prompt_is_too_long(kind, wrap):
    error = kind.hear(wrap({"error": {"code": "context_length_exceeded", "message": "no"}})).error
    assert error == {"type": "invalid_request_error", "message": "prompt is too long"}


def test_a_server_that_does_not_stream_is_named_as_such(kind):
    assert "without an event stream" in kind.hear(b'{"choices": []}').error["message"]


def test_an_endless_event_is_refused(kind):
    assert str(MAX_FRAME_BYTES) in kind.hear(b"data: " + b"x" * MAX_FRAME_BYTES).error["message"]


@pytest.mark.parametrize("hoarded", ["blanks", "arguments", "text behind a call"])
def test_what_is_held_back_is_reported_and_bounded(kind, hoarded):
    megabyte = (" " if hoarded == "blanks" else "x") * (1 << 20)
    frame = say(kind, megabyte)
    if hoarded == "arguments":
        delta = event("function_call_arguments.delta", delta=megabyte)
        frame = call_chunk(arguments=megabyte) if kind is CHAT else delta
    translator = kind.translate().translator()
    frames = translator.feed(b"".join(kind.stream([call(path="somewhere")])[:3]) + frame)
    assert translator.pending >= len(megabyte)
    frames += b"".join(translator.feed(frame) for _ in range(MAX_PENDING_BYTES >> 20))
    assert "held back" in Heard(frames).error["message"]
    assert translator.hung_up
