"""What each provider gets, where that differs from what a plain server does."""

import json
import re

import pytest

from tests.support.anthropic_streams import text
from tests.support.conversation import assistant, system, user
from tests.support.openai_streams import DONE, call_chunk, chunk, event, item, responses_stream
from tests.support.openai_turns import (
    CHAT,
    DEEPSEEK,
    KINDS,
    OPENAI,
    OPENROUTER,
    RESPONSES,
    THINKING,
    XAI,
    backend_at,
    call,
    media,
    result,
    thought,
    tool,
)

AZURE, KIMI, MISTRAL = "mine.openai.azure.com", "api.moonshot.ai", "api.mistral.ai"
GEMINI, GROQ, GLM = "generativelanguage.googleapis.com", "api.groq.com", "api.z.ai"
SEALED = {"google": {"thought_signature": "c2ln"}}


@pytest.mark.parametrize(
    ("host", "keys", "dialect"),
    [
        (AZURE, {}, "azure"),
        ("eu.api.openai.com", {}, "openai"),
        ("API.Groq.com", {}, "groq"),
        ("gpu:11434", {}, "ollama"),
        ("notmistral.ai", {}, "plain"),
        ("gpu", {"provider": "vllm"}, "vllm"),
        ("gpu", {"provider": "openai"}, "plain"),
        (OPENAI, {"dialect": "kimi"}, "kimi"),
    ],
)
def test_the_key_sets_the_dialect_and_else_the_host_or_the_preset_suggests_it(host, keys, dialect):
    assert backend_at("openai_chat", host, **keys).dialect.name == dialect


@pytest.mark.parametrize(
    ("host", "keys", "changes"),
    [
        (AZURE, {}, {"max_tokens": None, "max_completion_tokens": 32000, "temperature": None}),
        (GROQ, {}, {"max_tokens": None, "max_completion_tokens": 32000}),
        (KIMI, {}, {"temperature": None}),
        (MISTRAL, {}, {"stream_options": None}),
        ("gpu", {"dialect": "vllm"}, {"max_tokens": None}),
        ("gpu", {"dialect": "vllm", "max_tokens": 64000}, {}),
    ],
)
def test_a_provider_gets_the_fields_that_it_takes(host, keys, changes):
    fields = {"max_tokens": 32000, "temperature": 0}
    expected = {k: v for k, v in (CHAT.send(**fields) | changes).items() if v is not None}
    assert CHAT.send(host, backend=keys, **fields) == expected


@pytest.mark.parametrize(
    ("kind", "host", "model", "asked", "sent"),
    [
        (RESPONSES, OPENAI, "gpt-6-sol", "max", "max"),
        (RESPONSES, AZURE, "gpt-7.1", "max", "max"),
        (RESPONSES, OPENAI, "gpt-5.5", "max", "xhigh"),
        (RESPONSES, OPENAI, "gpt-5.1", "xhigh", "high"),
        (RESPONSES, OPENAI, "gpt-5.4-pro", "low", "medium"),
        (RESPONSES, OPENAI, "gpt-4.1", "high", None),
        (RESPONSES, XAI, "grok-4.7", "max", "high"),
        (RESPONSES, XAI, "grok-build-0.1", "low", None),
        (CHAT, OPENAI, "gpt-6-sol", "max", "xhigh"),
        (CHAT, OPENAI, "gpt-4o", "high", None),
        (CHAT, DEEPSEEK, "deepseek-flash", "medium", "high"),
        (CHAT, KIMI, "kimi-k3", "xhigh", "high"),
        (CHAT, KIMI, "kimi-k2.6", "high", None),
        (CHAT, GLM, "glm-5.3", "max", "max"),
        (CHAT, GEMINI, "gemini-3.8-flash", "max", "high"),
        (CHAT, GROQ, "llama-3.3-70b", "high", None),
    ],
)
def test_the_effort_is_the_nearest_that_the_model_takes(kind, host, model, asked, sent):
    body = kind.send(host, backend={"model": model}, output_config={"effort": asked})
    assert body.get("reasoning_effort", body.get("reasoning", {}).get("effort")) == sent


@pytest.mark.parametrize(
    ("model", "sent"), [("gpt-5.2", "high"), ("gpt-5.6-sol", "none"), ("gpt-6-luna", "none")]
)
def test_newer_gpt_models_take_tools_on_chat_only_without_reasoning(model, sent):
    body = CHAT.send(OPENAI, backend={"model": model, "effort": "high"}, tools=[tool()])
    assert body["reasoning_effort"] == sent


@pytest.mark.parametrize(
    ("model", "kind"),
    [("gpt-6-astra", "responses"), ("gpt-6.2-sol", "responses"), ("gpt-5-prod", "openai_chat")],
)
def test_one_that_cannot_stop_reasoning_is_asked_over_responses(model, kind):
    assert backend_at("openai_chat", AZURE, model=model).kind == kind


@pytest.mark.parametrize(
    ("host", "thinking", "sent"),
    [(DEEPSEEK, THINKING, "auto"), (DEEPSEEK, None, "required"), (KIMI, None, "auto")],
)
def test_a_tool_is_not_forced_on_a_model_that_refuses_that_while_it_thinks(host, thinking, sent):
    body = CHAT.send(host, tools=[tool()], tool_choice={"type": "any"}, thinking=thinking)
    assert body["tool_choice"] == sent


def test_a_name_that_starts_with_a_digit_gets_a_letter():
    assert CHAT.send(tools=[tool("3d")])["tools"][0]["function"]["name"].startswith("t3d_")


def test_kimi_finds_reasoning_on_every_answer_that_claude_gave():
    past = assistant(thought("t", "Claude's"), call()), user(result()), assistant("Done.")
    answers = CHAT.history_of(*past, host=KIMI)[::2]
    assert [answer["reasoning_content"] for answer in answers] == [" ", " "]


@pytest.mark.parametrize(("host", "model"), [(MISTRAL, "m"), (OPENROUTER, "mistralai/devstral-2")])
def test_mistral_gets_short_ids_and_the_users_text_in_the_last_result(host, model):
    past = (
        assistant(call("toolu_01"), call("abcDEF123")),
        user(result("toolu_01"), result("abcDEF123"), "Wait."),
    )
    calls, first, last = CHAT.history_of(
        *past, system("Note."), host=host, backend={"model": model}
    )
    assert [each["id"] for each in calls["tool_calls"]] == [first["tool_call_id"], "abcDEF123"]
    assert re.fullmatch("[A-Za-z0-9]{9}", first["tool_call_id"])
    assert last["content"] == "ok\n\nWait.\n\nNote."


def test_mistral_gets_a_results_pdf_after_a_word_from_the_assistant():
    past = CHAT.history_of(
        assistant(call()), user(result(content=[media("document")])), host=MISTRAL
    )
    assert [message["role"] for message in past] == ["assistant", "tool", "assistant", "user"]
    assert past[-1]["content"][1] == {
        "type": "document_url",
        "document_url": "data:application/pdf;base64,QUJD",
    }


def test_a_system_message_joins_the_users_so_that_roles_alternate():
    effort_only = system([]) | {"output_config": {"effort": "low"}}
    assert CHAT.history_of(user("a"), system("b"), effort_only) == [
        {"role": "user", "content": "a\nb"}
    ]


def _signed(**piece):
    return chunk(tool_calls=[{"index": 0, "extra_content": SEALED, **piece}])


@pytest.mark.parametrize("thinking", [THINKING, None])
@pytest.mark.parametrize(
    "first",
    [
        [_signed(id="a", function={"name": "Read", "arguments": "{}"})],
        [call_chunk(0, "a", name="Read", arguments="{}"), _signed()],
    ],
    ids=["with the call", "after it"],
)
def test_extra_content_returns_on_its_own_call(first, thinking):
    second = call_chunk(1, "b", name="Read", arguments="{}")
    content = CHAT.hear(*first, second, DONE, host=GEMINI, thinking=thinking).content
    [message] = CHAT.history_of(assistant(*content), host=GEMINI)
    assert [each.get("extra_content") for each in message["tool_calls"]] == [SEALED, None]
    assert "c2ln" not in json.dumps(CHAT.history_of(assistant(*content), backend={"upstream": "b"}))


def test_gemini_is_told_not_to_check_a_call_that_another_model_made():
    [message] = CHAT.history_of(assistant(call("a"), call("b")), host=GEMINI)
    unsigned = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert [each.get("extra_content") for each in message["tool_calls"]] == [unsigned, None]


@pytest.mark.parametrize("thinking", [THINKING, None])
def test_a_phase_returns_on_its_own_message(thinking):
    said = [text("a") | {"phase": "commentary"}, text("b") | {"phase": "final_answer"}]
    content = RESPONSES.hear(*responses_stream(said), thinking=thinking, tools=[tool()]).content
    past = RESPONSES.history_of(assistant(*content), user("On."), assistant("Claude's."))
    assert [each.get("phase") for each in past] == ["commentary", "final_answer", None, None]


@pytest.mark.parametrize("deltas", [[], [event("output_text.delta", delta="a")]])
def test_so_does_a_phase_that_is_only_stated_at_the_end(deltas):
    done = item("done", type="message", phase="commentary", content=[{"text": "a"}])
    content = RESPONSES.hear(*deltas, done, event("completed"), thinking=THINKING).content
    assert RESPONSES.history_of(assistant(*content))[0]["phase"] == "commentary"


def test_a_plain_answer_stays_one_text_block_in_spite_of_its_phase():
    stream = responses_stream([text("a") | {"phase": "final_answer"}])
    assert RESPONSES.hear(*stream).content == [text("a")]


@pytest.mark.parametrize(("model", "is_kept"), [("google/pro", True), ("openai/gpt", False)])
def test_at_one_upstream_reasoning_stays_with_its_maker(model, is_kept):
    stream = chunk(reasoning="hm"), chunk("stop", content="a")
    content = CHAT.hear(*stream, backend={"model": "google/flash"}, thinking=THINKING).content
    assert (
        "reasoning" in CHAT.history_of(assistant(*content), backend={"model": model})[0]
    ) == is_kept


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            assistant(
                {"type": "server_tool_use", "name": "web_search", "input": {"query": "trio"}}
            ),
            "trio",
        ),
        (
            assistant({"type": "web_search_tool_result", "content": [{"title": "T", "url": "u"}]}),
            "T u",
        ),
        (assistant({"type": "compaction", "content": "So far."}), "So far."),
        (
            user({"type": "search_result", "source": "u", "title": "T", "content": [text("Hit.")]}),
            "Hit.",
        ),
        (user({"type": "novel"}), "[novel omitted"),
    ],
)
def test_a_block_that_the_protocol_lacks_is_put_in_words(kind, message, words):
    assert words in json.dumps(kind.history_of(message))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_deferred_tool_is_offered_if_a_system_message_adds_it_or_no_search_can_find_it(kind):
    tools = [tool(defer_loading=True)]
    added = system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Read"}}])
    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert len(kind.send(tools=tools, messages=[user("a"), added])["tools"]) == 1
    assert len(kind.send(tools=[search, *tools])["tools"]) == 1


def test_xai_searches_with_its_own_name_for_blocked_domains():
    search = {"type": "web_search_20250305", "name": "web_search", "blocked_domains": ["a.b"]}
    filters = {"excluded_domains": ["a.b"]}
    assert RESPONSES.send(XAI, tools=[search])["tools"] == [
        {"type": "web_search", "filters": filters}
    ]
