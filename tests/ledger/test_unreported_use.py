"""What a turn costs when it fails, is cut short, or never says what it used."""

import logging

import pytest
import trio

from tests.support.anthropic_streams import frame, frames, message
from tests.support.configs import OPUS, table, tiers, upstream
from tests.support.conversation import headers, history, request
from tests.support.gateway import gateway_with, playing
from tests.support.openai_streams import (
    DONE,
    call_chunk,
    chat_stream,
    chunk,
    data,
    event,
    responses_stream,
)
from tests.support.upstream import CUT, HANG, Answer, json_answer, sse_answer

KEY = {"mode": "api_key", "key": "ours"}
CONFIG = (
    upstream("http://claude")
    + "".join(
        upstream(f"http://{kind}/v1", kind, kind, KEY)
        + table("[[routes]]", model=kind, provider=kind, upstream_model="gpt")
        for kind in ("responses", "openai_chat")
    )
    + table("[catalog.gpt]", input_price=1, output_price=10, cache_read_price=0.1)
    + table("[server.codex_endpoint]", provider="responses")
    + table("[budget]", day=1)
    + tiers("adaptive", capable_target=OPUS, efficient_target="responses")
)
TASK = "word" * 100_000  # a token each
CREATED = event("created", response={"id": "r"})
REFUSED = {"error": {"code": "rate_limit_exceeded", "message": "Slow down."}}


def gateway(*plays):
    script = iter(plays)
    return gateway_with(CONFIG, playing(lambda seen: next(script)))[0]


async def send(shunt, model, **fields):
    """The client leaves after five seconds. Gives the turn as the ledger has it."""
    if model == "codex":
        asked = "/v1/responses", {"model": "gpt", "stream": True, "input": TASK} | fields
    else:
        asked = "/v1/messages", request(history("", TASK), model, **fields), headers()
    async with shunt.open("POST", *asked):
        await trio.sleep(5)
    status = (await shunt.get("/status")).json()
    assert status["allowances"][0]["used"] == pytest.approx(status["paid"])
    return status["sessions"][0]["timeline"][-1]


@pytest.mark.parametrize("model", ["claude-auto", "responses", "codex"])
@pytest.mark.parametrize("ending", [event("failed", response=REFUSED), CUT])
async def test_a_turn_that_is_refused_inside_a_200_costs_nothing(autojump_clock, model, ending):
    assert (await send(gateway(sse_answer([CREATED, ending])), model))["cost"] == 0


USAGE = {"prompt_tokens": 100, "completion_tokens": 30_000}
BROKEN_CALL = [call_chunk(0, "c", name="Write", arguments='{"a'), chunk("tool_calls")]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("model", "events"),
    [
        ("openai_chat", [*BROKEN_CALL, data({"usage": USAGE}), DONE]),
        ("openai_chat", [chunk(content="So"), data(REFUSED | {"usage": USAGE})]),
        ("openai_chat", [data({"choices": [REFUSED | {"usage": USAGE}]})]),
        *(
            (model, [CREATED, event("failed", response=REFUSED | {"usage": USAGE})])
            for model in ("responses", "claude-auto", "codex")
        ),
    ],
)
async def test_a_failed_turn_costs_what_it_reported(autojump_clock, model, events, stream):
    turn = await send(gateway(sse_answer(events)), model, stream=stream)
    assert (turn["cost"], turn.get("estimated")) == (pytest.approx(0.3001), None)


WRITTEN = [{"type": "text", "text": "word" * 1000}]
TOKEN_BY_TOKEN = [event("output_text.delta", delta="word")] * 1000
PROMPTED = {"input_tokens": 100_000, "output_tokens": 1000}
BEGUN = {
    "codex": [CREATED, *TOKEN_BY_TOKEN],
    "responses": responses_stream(WRITTEN)[:-3],
    "openai_chat": chat_stream(WRITTEN)[:-3],
    OPUS: frames(message(WRITTEN, usage=PROMPTED), piece=80)[:-3],
}


@pytest.mark.parametrize("model", BEGUN)
@pytest.mark.parametrize("ending", [HANG, CUT, frame("error", **REFUSED)])
async def test_an_interrupted_turn_is_estimated_and_says_so(autojump_clock, caplog, model, ending):
    caplog.set_level(logging.INFO, "shunt")
    turn = await send(gateway(sse_answer([*BEGUN[model], ending])), model)
    assert (turn["prompt"], turn["output"]) == pytest.approx((100_000, 1000), rel=0.1)
    assert turn["estimated"] and "estimated=true" in caplog.text


@pytest.mark.parametrize(
    ("model", "answer", "fields"),
    [
        ("codex", sse_answer([CREATED, HANG]), {}),
        ("claude-auto", sse_answer([CREATED, HANG]), {}),
        ("responses", sse_answer([CREATED, HANG]), {"stream": False}),
        ("codex", json_answer({"status": "queued", "usage": None}), {"background": True}),
        ("openai_chat", sse_answer([chunk("stop"), DONE]), {}),
        (
            "codex",
            sse_answer([event("completed", response={"usage": {"output_tokens": 2**64 - 1}})]),
            {},
        ),
    ],
)
async def test_a_prompt_that_was_taken_is_paid_for(autojump_clock, model, answer, fields):
    turn = await send(gateway(answer), model, **fields)
    assert (turn["cost"], turn["estimated"]) == (pytest.approx(0.1, rel=0.01), True)


@pytest.mark.parametrize("model", ["codex", "responses", "claude-auto"])
@pytest.mark.parametrize(("pause", "cost"), [(60, 0.009 + 0.01), (600, 0.1)])
async def test_an_estimate_takes_the_last_prompt_for_cached(
    autojump_clock, suspend, model, pause, cost
):
    completed = event("completed", response={"usage": {"input_tokens": 90_000, "output_tokens": 1}})
    shunt = gateway(sse_answer([completed]), sse_answer([CREATED, HANG]))
    await send(shunt, model)
    suspend(pause)
    assert (await send(shunt, model))["cost"] == pytest.approx(cost, rel=0.02)


async def test_an_image_is_not_estimated_as_text(autojump_clock):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{TASK}"}
    turn = await send(gateway(sse_answer([CREATED, HANG])), "codex", input=[{"content": [image]}])
    assert turn["prompt"] == pytest.approx(1600, rel=0.05)


async def test_a_whole_answer_that_the_gateway_turns_down_is_paid_for(autojump_clock):
    given_up = message(usage=PROMPTED) | {"stop_reason": "gave_up"}
    turn = await send(gateway(json_answer(given_up)), "gpt", stream=False)
    assert (turn["status"], turn["cost"]) == (502, pytest.approx(0.11))


async def test_the_events_before_the_first_word_are_not_taken_for_output(autojump_clock):
    opening = b"".join(frames(message(WRITTEN, usage=PROMPTED), piece=4)[:4])
    assert (await send(gateway(sse_answer([opening, CUT])), OPUS))["output"] <= 5


async def test_the_results_of_a_search_are_not_taken_for_output(autojump_clock):
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": ["page" * 15_000]}
    start, *text = frames(message("Found", usage=PROMPTED))[:-3]
    searched = frame("content_block_start", index=0, content_block=found)
    stream = b"".join([start, *text, searched, *text])
    assert (await send(gateway(sse_answer([stream, HANG])), OPUS))["output"] < 50


async def test_an_answer_that_is_not_streamed_and_is_cut_is_estimated(autojump_clock):
    cut = Answer([b'{"content": [', CUT], 200, {"content-type": "application/json"})
    turn = await send(gateway(cut), "gpt", stream=False)
    assert (turn["cost"], turn["estimated"]) == (pytest.approx(0.1, rel=0.01), True)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_call_that_is_left_while_the_model_works_costs_its_prompt(stream, autojump_clock):
    turn = await send(gateway(HANG), "responses", stream=stream)
    assert (turn["status"], turn["estimated"]) == (499, True)
    assert turn["cost"] == pytest.approx(0.1, rel=0.01)


async def test_a_call_that_is_left_at_once_costs_nothing(autojump_clock):
    shunt = gateway(HANG)
    async with shunt.open("POST", "/v1/messages", request(model="responses"), headers()):
        await trio.sleep(0.5)
    assert (await shunt.get("/status")).json()["paid"] == 0


@pytest.mark.parametrize(("read", "ending"), [(2050, "error"), (60_000, "message_stop")])
async def test_an_answer_to_a_prompt_that_ollama_has_cut_ends_in_an_error(read, ending):
    usage = data({"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": 2}})
    answer = sse_answer([chunk(content="Sure."), chunk("stop"), usage, DONE])
    config = upstream("http://localhost:11434/v1", kind="openai_chat", auth="none")
    shunt, _ = gateway_with(config, playing(lambda seen: answer))
    received = await shunt.turn(request(history("", TASK), "qwen3-coder"))
    assert received.events[-1][0] == ending
    assert (b"OLLAMA_CONTEXT_LENGTH" in received.body) == (ending == "error")


@pytest.mark.parametrize(("stream", "dollars"), [(False, 0.1), (True, 0)])
async def test_a_timeout_costs_the_prompt_if_the_answer_was_not_to_be_streamed(
    stream, dollars, autojump_clock
):
    shunt = gateway(HANG)
    received = await shunt.turn(request(history("", TASK), "responses", stream=stream), headers())
    paid = (await shunt.get("/status")).json()["paid"]
    assert (received.status, paid) == (504, pytest.approx(dollars, rel=0.01))
