import base64
import json

import pytest

from tests.support.anthropic_streams import text
from tests.support.conversation import assistant, user
from tests.support.openai_streams import (
    call_chunk,
    chunk,
    event,
    item,
    responses_stream,
)
from tests.support.openai_turns import (
    CHAT,
    DEEPSEEK,
    KINDS,
    RESPONSES,
    THINKING,
    call,
    result,
    thought,
)

STOP = chunk("stop")
COMPLETED = event("completed")


def state(block):
    return json.loads(base64.urlsafe_b64decode(block["signature"].removeprefix("shunt1.") + "=="))


def think(kind, *chunks):
    return kind.hear(*chunks, thinking=THINKING).content


def test_responses_reasoning_returns_as_the_finished_item_had_it():
    content = think(RESPONSES, *responses_stream([thought("let me see"), call()]))
    assert state(content[0]) == {"id": "rs_1", "enc": "sealed let me see", "up": "up"}
    assert RESPONSES.history_of(assistant(*content), user(result()))[0] == {
        "type": "reasoning",
        "id": "rs_1",
        "encrypted_content": "sealed let me see",
        "summary": [{"type": "summary_text", "text": "let me see"}],
    }


def test_encrypted_state_alone_is_an_empty_block_and_may_return_redacted():
    [block] = think(RESPONSES, *responses_stream([thought("")]))
    redacted = {"type": "redacted_thinking", "data": block["signature"]}
    assert block["thinking"] == ""
    for form in block, redacted:
        assert RESPONSES.history_of(assistant(form, "a"))[0]["summary"] == []


def test_reasoning_with_neither_text_nor_state_is_no_block():
    assert think(RESPONSES, item("done", type="reasoning", id="rs", summary=[]), COMPLETED) == []


def test_reasoning_without_state_is_shown_but_not_replayed():
    content = think(RESPONSES, event("reasoning_text.delta", delta="hm"), COMPLETED)
    assert (content[0]["thinking"], state(content[0])["enc"]) == ("hm", "")
    assert len(RESPONSES.history_of(assistant(*content, "a"))) == 1


def test_reasoning_that_led_to_nothing_is_not_replayed():
    content = think(RESPONSES, *responses_stream([thought("a"), thought("b")]))
    history = RESPONSES.history_of(assistant(*content), user("go on"), assistant(*content))
    assert [entry["type"] for entry in history] == ["message"]


def test_summary_parts_become_paragraphs():
    parts = [(0, "a"), (0, "b"), (1, "c")]
    deltas = [event("reasoning_summary_text.delta", summary_index=i, delta=d) for i, d in parts]
    assert think(RESPONSES, *deltas, COMPLETED)[0]["thinking"] == "ab\n\nc"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_chat_reasoning_returns_under_the_name_it_came_by(field):
    content = think(CHAT, chunk(**{"reasoning_content": "", field: "hm"}), chunk(content="a"), STOP)
    assert CHAT.history_of(assistant(*content)) == [
        {"role": "assistant", "content": "a", field: "hm"}
    ]


def test_reasoning_sent_under_both_names_is_not_doubled():
    assert think(CHAT, chunk(reasoning_content="hm", reasoning="hm"), STOP)[0]["thinking"] == "hm"


def test_details_return_whole_and_in_order_even_if_they_come_late():
    fragment = {"type": "reasoning.text", "index": 0}
    late = {"type": "reasoning.encrypted", "data": "x", "index": 1}
    content = think(
        CHAT,
        *(chunk(reasoning=t, reasoning_details=[fragment | {"text": t}]) for t in "ab"),
        chunk(reasoning_details=[fragment | {"signature": "s"}]),
        call_chunk(id="c", name="Read", arguments="{}"),
        chunk("tool_calls", reasoning_details=[late]),
    )
    assert [block.get("thinking") for block in content] == ["ab", None, ""]
    [message] = CHAT.history_of(assistant(*content))
    assert message["reasoning"] == "ab"
    assert message["reasoning_details"] == [fragment | {"text": "ab", "signature": "s"}, late]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_reasoning_goes_to_no_upstream_but_its_own(kind):
    [own] = think(kind, *kind.stream([thought("hm")]))
    other = {"backend": {"upstream": "other"}}
    plain = kind.history_of(assistant("a"))
    assert kind.history_of(assistant(own, "a")) != plain
    assert kind.history_of(assistant(own, "a"), **other) == plain
    for foreign in "", "EqQBCkYI", "shunt1.", "shunt1.é", "shunt1.e30", "shunt1.A":
        assert kind.history_of(assistant(thought("hm", foreign), "a")) == plain


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("thinking", [None, {"type": "disabled"}])
def test_with_thinking_off_no_thinking_block_is_emitted(kind, thinking):
    stream = kind.stream([thought("hm"), text("a")])
    assert kind.hear(*stream, thinking=thinking).content == [text("a")]


@pytest.mark.parametrize(("thinking", "sent"), [(THINKING, " "), (None, None)])
def test_thinking_deepseek_finds_reasoning_on_calls_that_other_models_made(thinking, sent):
    [message] = CHAT.history_of(assistant(call()), host=DEEPSEEK, thinking=thinking)
    assert message.get("reasoning_content") == sent


def said(content):
    return [(block["type"], block.get("text") or block["thinking"]) for block in content]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(
    ("written", "blocks"),
    [
        ("<think>a < b</think>\n\nSo.", [("thinking", "a < b"), ("text", "So.")]),
        ("\n[THINK]hm[/THINK]So.", [("thinking", "hm"), ("text", "So.")]),
        ("<think></think>So.", [("text", "So.")]),
        ("<think>cut </thi", [("thinking", "cut </thi")]),
        ("</think>\nSo.", [("text", "So.")]),
        ("Use <think>a</think>.", [("text", "Use <think>a</think>.")]),
        ("<thinking>a</thinking>", [("text", "<thinking>a</thinking>")]),
        ("<thi", [("text", "<thi")]),
    ],
)
def test_tags_at_the_start_of_the_text_make_a_thinking_block(kind, written, blocks):
    def say(piece):
        return chunk(content=piece) if kind is CHAT else event("output_text.delta", delta=piece)

    for pieces in [written], written:
        assert said(think(kind, *map(say, pieces), STOP if kind is CHAT else COMPLETED)) == blocks


def test_tagged_reasoning_is_no_part_of_the_text_when_thinking_is_off():
    assert CHAT.hear(chunk("stop", content="<think>hm</think>So.")).content == [text("So.")]


def test_an_answer_that_is_all_hidden_in_an_open_tag_is_an_error():
    begun = chunk(content="<think>It is 4.")
    assert "inside <think>" in CHAT.hear(begun, STOP).error["message"]
    assert CHAT.hear(begun, chunk("length")).message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    "delta",
    [
        {"content": "<think>hm</think>\n\nSo."},
        {"content": [{"type": "thinking", "thinking": [text("hm")]}, text("So.")]},
        {"content": "So.", "reasoning_text": "hm", "reasoning_opaque": "x"},
        {"content": "So.", "reasoning": "hm", "extra_content": {"thought_signature": "x"}},
        {"content": "So.", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
    ],
)
def test_reasoning_in_any_form_is_shown_and_returns_in_that_form(delta):
    content = think(CHAT, chunk("stop", **delta))
    assert said(content) == [("thinking", "hm"), ("text", "So.")]
    assert CHAT.history_of(assistant(*content)) == [{"role": "assistant", **delta}]
