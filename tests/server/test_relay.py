"""An answer on its way back: its model, pings, and every way in which it can end."""

import json
import logging

import pytest
import trio

from shunt_trio.wire.response import ApiError
from shunt_trio.wire.sse import PING
from tests.support.anthropic_streams import frame, frames, message, tool_use
from tests.support.configs import table, tiers, upstream
from tests.support.conversation import assistant, headers, request, system, user
from tests.support.gateway import gateway_with, playing
from tests.support.upstream import CUT, HANG, Answer, paced, sse_answer

ROUTE = table("[[routes]]", model="m", provider="anthropic", upstream_model="backend")
USAGE = {
    "input_tokens": 1,
    "output_tokens": 2,
    "cache_read_input_tokens": 3,
    "cache_creation_input_tokens": 4,
}
FRAMES = frames(message(tool_use("Bash", command="x" * 40), "backend", USAGE))
ERROR = frame("error", error={"type": "overloaded_error", "message": "theirs"})
BODY = request(model="backend")


def answering(answer, **server):
    answer = answer if isinstance(answer, Answer) else sse_answer(answer)
    config = table("[server]", **server) + upstream("http://up") + ROUTE
    return gateway_with(config, playing(lambda seen: answer))


@pytest.mark.parametrize(
    ("asked", "told"), [("m", "m"), ("m[1m]", "m[1m]"), ("dated", "backend"), ('"é\n[1m]', None)]
)
async def test_the_answer_names_the_model_as_it_was_asked_for(asked, told):
    streamed = await answering(FRAMES)[0].turn(request(model=asked))
    assert streamed.events[0][1]["message"]["model"] == (told or asked)
    assert streamed.body.endswith(b"".join(FRAMES[1:]))
    assert streamed.headers.get("x-gateway-model") == (told and asked)
    whole = await answering(Answer(b'{"n":1.0,"model":"backend"}'))[0].turn(request(model=asked))
    assert whole.body.startswith(b'{"n":1.0,')
    assert whole.json()["model"] == (told or asked)
    assert whole.headers["content-length"] == str(len(whole.body))


async def test_frames_go_out_as_they_arrive_and_pings_only_between_them(autojump_clock):
    first, second, *rest = FRAMES
    gateway, _ = answering([20, first + second[:9], 40, second[9:], 14, b"".join(rest)])
    received = await gateway.turn(BODY)
    assert received.chunks == [
        (15, PING),
        (20, first),
        (35, PING),
        (50, PING),
        (60, second),
        (74, b"".join(rest)),
    ]


async def test_pings_and_the_idle_limit_can_be_turned_off(autojump_clock):
    off = {"sse_keepalive_seconds": 0, "timeouts": {"upstream_idle_ms": 0}}
    gateway, _ = answering([FRAMES[0], 10**6, *FRAMES[1:]], **off)
    assert (await gateway.turn(BODY)).body == b"".join(FRAMES)


async def test_a_slow_json_answer_gets_no_ping(autojump_clock):
    received = await answering(Answer([b"{", 100, b"}"]))[0].turn(BODY)
    assert received.body == b"{}"


@pytest.mark.parametrize("ending", [[], [CUT], [HANG]], ids=["closed", "cut", "silent"])
@pytest.mark.parametrize(
    ("count", "type"), [(0, "overloaded_error"), (1, "overloaded_error"), (3, "api_error")]
)
async def test_an_unfinished_stream_ends_in_an_error_event(autojump_clock, ending, count, type):
    gateway, mock = answering([*FRAMES[:count], FRAMES[count][:-5], *ending])
    received = await gateway.turn(BODY)
    *_, (name, data) = received.events
    assert (name, data["error"]["type"]) == ("error", type)
    assert received.body.replace(PING, b"").rpartition(b"event: error")[0] == b"".join(
        FRAMES[:count]
    )
    assert trio.current_time() == (300 if ending == [HANG] else 0)
    assert mock.seen[0].closed.is_set()
    assert await gateway.metric("shunt_stream_outcome_total", outcome="upstream_cut") == 1


@pytest.mark.parametrize("ending", [[], [CUT], [HANG]], ids=["closed", "cut", "silent"])
@pytest.mark.parametrize(
    ("script", "outcome"), [(FRAMES, "completed"), ([FRAMES[0], ERROR], "error_event")]
)
async def test_a_stream_with_an_ending_gets_no_other(autojump_clock, ending, script, outcome):
    gateway, _ = answering([*script, *ending])
    assert (await gateway.turn(BODY)).body == b"".join(script)
    assert await gateway.metric("shunt_stream_outcome_total", outcome=outcome) == 1


@pytest.mark.parametrize("ending", [CUT, HANG], ids=["cut", "silent"])
async def test_an_unfinished_json_answer_is_a_502(autojump_clock, ending):
    received = await answering(Answer([b"{", ending]))[0].turn(BODY)
    assert (received.status, received.json()["error"]["type"]) == (502, "api_error")


@pytest.mark.parametrize("stage", ["headers", "json", "stream"])
async def test_a_client_that_leaves_closes_the_upstream_call_at_once(autojump_clock, stage):
    gateway, mock = answering([FRAMES[0], HANG] if stage == "stream" else Answer([HANG]))
    if stage == "headers":
        mock.handler = playing(lambda seen: HANG)
    async with gateway.open("POST", "/v1/messages", BODY):
        await trio.sleep(20)
    assert (mock.seen[0].closed.is_set(), trio.current_time()) == (True, 20)
    left = await gateway.metric("shunt_stream_outcome_total", outcome="client_disconnect")
    assert left == (stage == "stream")


async def test_a_stream_finishes_on_the_config_that_it_began_with(autojump_clock):
    gateway, mock = answering([FRAMES[0], 10, *FRAMES[1:]])
    async with gateway.open("POST", "/v1/messages", request(model="m")) as received:
        await received.begun.wait()
        gateway.reload(table("[server]", sse_keepalive_seconds=1) + upstream("http://new"))
        await received.finished.wait()
    assert [name for name, _ in received.events].count("ping") == 0
    assert received.events[-1][0] == "message_stop"
    await gateway.turn(request(model="m"))
    assert [(seen.url.host, seen.model) for seen in mock.seen] == [("up", "backend"), ("new", "m")]


async def test_a_stream_is_measured(autojump_clock):
    gateway, _ = answering([2, *FRAMES])
    await gateway.turn(request(model="m[1m]"))
    labels = {"provider": "anthropic", "model": "m"}
    kinds = ("input", "output", "cache_read", "cache_creation")
    tokens = [await gateway.metric("shunt_tokens_total", kind=kind, **labels) for kind in kinds]
    assert tokens == [1, 2, 3, 4]
    assert await gateway.metric("shunt_ttft_sum", **labels) == 2000


async def test_callers_cannot_add_series():
    gateway, _ = answering(FRAMES)
    for model in ("x", "y"):
        await gateway.turn(request(model=model))
    assert await gateway.metric("shunt_requests_total", model="other") == 2


async def test_a_turn_logs_one_line_without_credential_id_or_prompt(caplog):
    gateway, _ = answering(FRAMES)
    with caplog.at_level(logging.INFO):
        await gateway.turn(request(model="m\n\x1b[2J"), headers(agent="agent-1"))
    [line] = caplog.messages
    assert line.isprintable()
    assert "200" in line
    assert not any(each in line for each in ("dummy-key", "session-1", "agent-1", "Fix the"))


@pytest.mark.parametrize(
    ("play", "ended_by", "logged"),
    [
        (HANG, "client", "status=499"),
        (HANG, "shutdown", "status=503"),
        (RuntimeError(), "itself", "status=500"),
        (ApiError(400, "no"), "itself", "status=400"),
        (sse_answer([FRAMES[0], HANG]), "client", "status=200 stream=client_disconnect"),
        (sse_answer([FRAMES[0], HANG]), "shutdown", "status=200 stream=error_event"),
    ],
)
async def test_the_log_blames_the_client_only_if_it_left(
    autojump_clock, caplog, play, ended_by, logged
):
    gateway, _ = gateway_with(upstream("http://up"), playing(lambda seen: play))
    with caplog.at_level(logging.INFO):
        async with gateway.open("POST", "/v1/messages", BODY) as received:
            await trio.sleep(1)
            if ended_by == "shutdown":
                gateway.app.abort()
                await received.finished.wait()
    [line] = [line for line in caplog.messages if line.startswith("model=")]
    assert f" {logged} " in line
    assert f"status={received.status or 499} " in line


async def test_no_depth_of_nesting_is_a_fault_of_the_gateways():
    gateway, _ = gateway_with(upstream("http://up") + tiers("auto"), playing(lambda seen: 400))
    turns = [user("a"), system("b"), assistant(tool_use("Bash", x="@")), user("c")]
    body = json.dumps(request(turns)).encode()
    for depth in range(850, 1000, 2):
        received = await gateway.turn(body.replace(b'"@"', b"[" * depth + b"]" * depth))
        assert received.status == 400, depth


async def test_silence_is_counted_from_the_last_event(autojump_clock):
    *begun, _ = frames(message())
    shunt, _ = gateway_with("", playing(lambda seen: sse_answer([*paced(begun, 299), HANG])))
    received = await shunt.turn(request(model="m"))
    assert "sent nothing for 300 s" in received.events[-1][1]["error"]["message"]
    assert 300 <= trio.current_time() - 299 * (len(begun) - 1) <= 303
