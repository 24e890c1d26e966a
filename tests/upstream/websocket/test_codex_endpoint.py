"""The Codex endpoint over a WebSocket, where the client itself speaks Responses."""

import pytest
import trio

from tests.support.anthropic_streams import blocks_of
from tests.support.openai_api import error
from tests.support.openai_streams import responses_stream
from tests.support.responses_socket import as_input
from tests.support.upstream import CUT, json_answer, sse_answer
from tests.upstream.websocket.rig import running

PROMPT = {"type": "message", "role": "user", "content": "Fix the build."}
STREAM = responses_stream(blocks_of("All done."))


async def post(rig, items, **fields):
    body = {"model": "gpt-test", "input": items, "store": False} | fields
    return await rig.shunt.request("POST", "/v1/responses", body, {"session-id": "one"})


def output_of(received, stream):
    if not stream:
        assert received.headers["content-type"] == "application/json"
        return received.json()["output"]
    return [e["item"] for name, e in received.events if name == "response.output_item.done"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("returned", [as_input, lambda item: item], ids=["trimmed", "as it came"])
async def test_turns_are_continued_and_counted(stream, returned, autojump_clock):
    async with running() as rig:
        items = [PROMPT]
        for turn in range(3):
            received = await post(rig, items, stream=stream, client_metadata={"turn": str(turn)})
            output = output_of(received, stream)
            result = {"type": "function_call_output", "call_id": output[-1]["call_id"]}
            items += [*map(returned, output), result | {"output": "ok"}]
        assert await rig.counted() == [2, 1, 0]
        assert len(rig.api.asked[-1].body["input"]) == 9
        assert await rig.shunt.metric("shunt_tokens_total", kind="input") == 3000


async def test_a_stream_has_the_same_bytes_as_over_http(autojump_clock):
    async with running() as rig:
        rig.next.append(sse_answer(STREAM))
        received = await post(rig, [PROMPT], stream=True)
        assert (received.body, rig.api.hows) == (b"".join(STREAM), ["whole"])


@pytest.mark.parametrize("stream", [True, False])
async def test_an_error_event_becomes_the_refusal_that_http_gives(stream, autojump_clock):
    async with running() as rig:
        rig.next.append(error(429, "Slow down", {"retry-after": "7"}, "rate_limit_exceeded"))
        received = await post(rig, [PROMPT], stream=stream)
        assert (received.status, received.headers["retry-after"]) == (429, "7")
        assert received.json()["error"]["code"] == "rate_limit_exceeded"


async def test_an_unstreamed_answer_that_is_cut_is_an_error_and_is_paid_for(autojump_clock):
    async with running() as rig:
        rig.next.append(sse_answer([*STREAM[:3], 0.1, CUT]))
        assert (await post(rig, [PROMPT])).status == 502
        assert rig.api.hows == ["whole"]
        assert await rig.shunt.metric("shunt_tokens_total", kind="input") > 0


async def test_an_unstreamed_answer_may_be_silent_for_as_long_as_over_http(autojump_clock):
    async with running() as rig:
        rig.next += [sse_answer([*STREAM[:3], seconds, *STREAM[3:]]) for seconds in (590, 610)]
        assert [(await post(rig, [PROMPT])).status for _ in range(2)] == [200, 504]
        await trio.sleep(1)
        assert rig.api.sockets == []


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"background": True},
        {"generate": False},
        {"type": "response.cancel"},
        {"input": "Just text."},
    ],
    ids=str,
)
async def test_a_request_that_a_socket_would_change_goes_over_http_as_it_came(
    fields, autojump_clock
):
    async def answer(seen):
        await trio.lowlevel.checkpoint()
        return json_answer({"output": []})

    async with running() as rig:
        rig.api.handler = answer
        assert (await post(rig, [PROMPT], **fields)).status == 200
        assert rig.api.hows == ["http"]
        assert rig.api.asked[0].body.items() >= fields.items()


async def test_callers_with_the_same_session_id_never_share_a_socket(autojump_clock):
    async with running() as rig:
        items = [PROMPT]
        for key in "one", "another":
            body = {"model": "gpt-test", "input": items, "store": False}
            body["include"] = ["reasoning.encrypted_content"]
            received = await rig.shunt.request("POST", "/v1/responses", body, {"x-api-key": key})
            assert received.status == 200, received.body
            output = output_of(received, stream=False)
            result = {"type": "function_call_output", "call_id": output[-1]["call_id"]}
            items += [*map(as_input, output), result | {"output": "ok"}]
        assert rig.api.hows == ["whole", "whole"]


async def test_an_unstreamed_answer_that_is_given_up_is_paid_for(autojump_clock):
    async with running() as rig:
        rig.next.append(sse_answer([*STREAM[:3], 800, *STREAM[3:]]))
        body = {"model": "gpt-test", "input": [PROMPT], "store": False}
        async with rig.shunt.open("POST", "/v1/responses", body):
            await trio.sleep(30)
        assert await rig.shunt.metric("shunt_tokens_total", kind="input") > 0
