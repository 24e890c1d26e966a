import json
import re

import pytest

from tests.support.anthropic_streams import text
from tests.support.conversation import assistant, user
from tests.support.openai_rules import Refused
from tests.support.openai_turns import (
    CHAT,
    KINDS,
    OPENAI,
    OPENROUTER,
    RESPONSES,
    XAI,
    call,
    media,
    result,
    thought,
)

PNG = "data:image/png;base64,QUJD"
PDF = "data:application/pdf;base64,QUJD"
URL = "https://example.com/a"
UPLOADED = "omitted: this model takes no files that were uploaded to Anthropic"
NOTE = {"role": "system", "content": "note"}


def in_text(text):
    return {"type": "input_text", "text": text}


def shape(history):
    return [entry.get("role") or entry["type"] for entry in history]


@pytest.mark.parametrize(
    ("block", "part"),
    [
        (media(), {"type": "input_image", "image_url": PNG, "detail": "auto"}),
        (media(kind="url", url=URL), {"type": "input_image", "image_url": URL, "detail": "auto"}),
        (media("document"), {"type": "input_file", "file_data": PDF, "filename": "document.pdf"}),
        (
            media("document") | {"title": "a"},
            {"type": "input_file", "file_data": PDF, "filename": "a"},
        ),
        (media("document", "url", url=URL), {"type": "input_file", "file_url": URL}),
        (media("document", "text", data="words"), in_text("words")),
        (media("document", "content", content=[text("a"), text("b")]), in_text("a\nb")),
        (media("document", "file", file_id="f"), in_text(f"[document {UPLOADED}]")),
        (media("image", "file", file_id="f"), in_text(f"[image {UPLOADED}]")),
    ],
)
def test_media_become_responses_parts(block, part):
    body = RESPONSES.send(messages=[user(block)])
    assert body["input"][0]["content"] == [part]
    RESPONSES.check(body)


@pytest.mark.parametrize(
    ("host", "block", "content"),
    [
        (OPENAI, media(), [{"type": "image_url", "image_url": {"url": PNG}}]),
        (
            OPENAI,
            media(data="QQ", media_type='a"b'),
            [{"type": "image_url", "image_url": {"url": 'data:a"b;base64,QQ'}}],
        ),
        (OPENAI, media(kind="url", url=URL), [{"type": "image_url", "image_url": {"url": URL}}]),
        (
            OPENROUTER,
            media("document"),
            [{"type": "file", "file": {"file_data": PDF, "filename": "document.pdf"}}],
        ),
        (
            "localhost",
            media("document") | {"title": "a"},
            "[document 'a' omitted: this model takes no PDFs]",
        ),
        (
            OPENAI,
            media("document", "url", url=URL),
            "[document omitted: this model takes no PDFs by URL]",
        ),
        (OPENAI, media("document", "text", data="words"), "words"),
    ],
)
def test_media_become_chat_parts(host, block, content):
    body = CHAT.send(host, messages=[user(block)])
    assert body["messages"][0]["content"] == content
    CHAT.check(body)


@pytest.mark.parametrize(
    ("kind", "host", "role"),
    [(RESPONSES, OPENAI, "developer"), (RESPONSES, XAI, "user"), (CHAT, OPENAI, "developer")],
)
def test_a_system_message_keeps_its_place(kind, host, role):
    history = kind.history_of(user("a"), NOTE, assistant("b"), host=host)
    assert shape(history) == ["user", role, "assistant"]


def test_responses_items_keep_the_order_of_their_blocks():
    history = RESPONSES.history_of(
        assistant("a", call(path="é"), "b"), user("c", "d", result(), "e")
    )
    assert history == [
        {"type": "message", "role": "assistant", "content": "a"},
        {
            "type": "function_call",
            "call_id": "call_1",
            "name": "Read",
            "arguments": json.dumps({"path": "é"}),
        },
        {"type": "message", "role": "assistant", "content": "b"},
        {"type": "message", "role": "user", "content": [in_text("c"), in_text("d")]},
        {"type": "function_call_output", "call_id": "call_1", "output": "ok"},
        {"type": "message", "role": "user", "content": [in_text("e")]},
    ]


def test_chat_results_come_first_and_their_images_after():
    results = user(result("a", [text("seen"), media()]), "next", result("b"))
    calls, *rest = CHAT.history_of(assistant(call("a"), call("b")), results)
    assert calls["content"] is None
    assert calls["tool_calls"][1] == {
        "id": "b",
        "type": "function",
        "function": {"name": "Read", "arguments": "{}"},
    }
    image = {"type": "image_url", "image_url": {"url": PNG}}
    assert rest == [
        {"role": "tool", "tool_call_id": "a", "content": "seen"},
        {"role": "tool", "tool_call_id": "b", "content": "ok"},
        {"role": "user", "content": [text("From tool call a:"), image, text("next")]},
    ]


def test_neighbouring_messages_never_part_chat_calls_from_their_results():
    calls = [assistant(call("a")), assistant("and", call("b"))]
    body = CHAT.send(messages=[*calls, user(result("a"), "wait"), NOTE, user(result("b"))])
    assert shape(body["messages"]) == ["assistant", "tool", "tool", "user"]
    CHAT.check(body)


def test_a_responses_result_with_media_is_an_array():
    _, output = RESPONSES.history_of(assistant(call()), user(result(content=[text("a"), media()])))
    assert [part["type"] for part in output["output"]] == ["input_text", "input_image"]


@pytest.mark.parametrize(
    ("block", "said"),
    [
        (result(content=[text("a\\"), text('"b')]), 'a\\\n"b'),
        (result(content="no such file", is_error=True), "no such file"),
        (result(content="", is_error=True), "Tool execution failed"),
        (result(content=[text("")], is_error=True), "Tool execution failed"),
        (result(content=None), ""),
        ({"type": "tool_result", "tool_use_id": "call_1"}, ""),
        (
            result(content="cut \ud83d, whole \U0001f600, \\ud83d"),
            "cut \ufffd, whole \U0001f600, \\ud83d",
        ),
    ],
)
def test_a_result_reads_the_same_in_both_protocols(block, said):
    chat, responses = (kind.history_of(assistant(call()), user(block))[1] for kind in KINDS)
    assert chat["content"] == responses["output"] == said


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_what_says_nothing_to_the_model_is_dropped_along_with_the_messages_it_empties(kind):
    marked = text("hi") | {"cache_control": {"type": "ephemeral"}}
    messages = [user(marked), assistant(thought("t", "Claude's"), ""), user("")]
    assert kind.history_of(*messages) == kind.history_of({"role": "user", "content": "hi"})


@pytest.mark.parametrize(
    ("kind", "length", "kept"),
    [(CHAT, 40, True), (CHAT, 41, False), (RESPONSES, 64, True), (RESPONSES, 65, False)],
)
def test_a_long_id_is_shortened_alike_in_call_and_result(kind, length, kept):
    id = "i" * length
    body = kind.send(messages=[assistant(call(id)), user(result(id))])
    kind.check(body)
    assert len(re.findall(id if kept else '"call_[0-9a-f]{24}"', json.dumps(body))) == 2


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("id", ["functions.Read:0", "appel é/1", "shunt_0000_QQ"])
def test_an_odd_id_goes_back_only_to_the_upstream_that_made_it(kind, id):
    [block] = kind.hear(*kind.stream([call(id)])).content
    assert re.fullmatch(r"[A-Za-z0-9_-]+", block["id"])
    turn = assistant(block), user(result(block["id"]))
    assert json.dumps(kind.history_of(*turn)).count(json.dumps(id)) == 2
    assert json.dumps(id) not in json.dumps(kind.history_of(*turn, backend={"upstream": "other"}))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_missing_or_repeated_id_is_replaced(kind):
    stream = kind.stream([call("new"), call("old"), call("new"), call(None)])
    content = kind.hear(*stream, messages=[assistant(call("old")), user(result("old"))]).content
    first, *replaced = (block["id"] for block in content)
    assert (first, len({*replaced})) == ("new", 3)
    assert all(re.fullmatch("toolu_[A-Za-z0-9]{24}", id) for id in replaced)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(
    "messages",
    [
        [user(result())],
        [assistant(call()), user("no result")],
        [assistant(call()), user(result()), assistant(call()), user(result())],
    ],
)
def test_the_strict_rules_refuse_a_broken_history(kind, messages):
    with pytest.raises(Refused):
        kind.check(kind.send(messages=messages))


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("extra", [{"cache_control": {}}, {"role": "robot"}, {"content": [{}]}])
def test_the_strict_rules_refuse_what_the_sdk_has_no_type_for(kind, extra):
    body = kind.send()
    body[kind.history][0] |= extra
    with pytest.raises(Refused):
        kind.check(body)
