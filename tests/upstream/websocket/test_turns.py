"""Translated turns over a WebSocket: when they continue, and what happens when a socket fails."""

import pytest
import trio
from wsproto.events import BytesMessage, CloseConnection

from shunt_trio.upstream.websocket import pool
from tests.support import configs
from tests.support.anthropic_streams import blocks_of
from tests.support.conversation import tool, user
from tests.support.openai_api import error
from tests.support.openai_streams import data, event, responses_stream
from tests.support.responses_socket import SocketMode
from tests.support.upstream import CUT, HANG, Answer, sse_answer
from tests.upstream.plan.rig import Plan
from tests.upstream.websocket.rig import KEY, Agent, config, running, sockets_of


def stream_with(*steps):
    """An answer that has `steps` in the middle of its text."""
    frames = responses_stream(blocks_of("A long answer that takes a while."))
    return sse_answer([*frames[:3], *steps, *frames[3:]])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_conversation_keeps_one_socket_and_sends_only_what_is_new(stream, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt, prompt="Read this. " * 5000)
        for _ in range(4):
            await agent.turn(stream=stream)

        [socket] = rig.api.sockets
        assert str(socket.handshake.url) == "http://openai/v1/responses"
        assert socket.handshake.headers["authorization"] == "Bearer first-key"
        assert (rig.api.hows, rig.api.handshakes) == (["whole", *["continued"] * 3], 1)
        assert rig.api.asked[-1].size < 2000 < 55_000 < rig.api.asked[0].size
        assert await rig.counted() == [3, 1, 0]
        assert await rig.shunt.metric("shunt_tokens_total", kind="input") == 4000


@pytest.mark.parametrize("value", [False, "true"])
async def test_without_websocket_true_no_socket_is_opened(value, autojump_clock):
    async with running(config(websocket=value)) as rig:
        await Agent(rig.shunt).turns(2)
        assert (rig.api.handshakes, await rig.counted()) == (0, [0, 0, 0])


CHANGES = {
    "the tier": lambda agent: {"model": "mini"},
    "the tools": lambda agent: {"tools": [tool("Bash")]},
    "the system prompt": lambda agent: {"system": "Be brief."},
    "the effort": lambda agent: {"output_config": {"effort": "low"}},
    "the prompt": lambda agent: agent.messages[0].update(user("Break the build.")),
    "the answer's text": lambda agent: agent.messages[-2]["content"][1].update(text="Other."),
    "a call's input": lambda agent: agent.messages[-2]["content"][2]["input"].update(all=True),
    "the thinking": lambda agent: agent.messages[-2]["content"].__delitem__(0),
    "the length": lambda agent: agent.messages.__delitem__(slice(-2, None)),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_after_any_change_everything_is_sent_on_the_same_socket(change, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turns(2)
        fields = CHANGES[change](agent) or {}
        await agent.turn(**fields)
        await agent.turn(**fields)
        assert (rig.api.hows, rig.api.handshakes) == (["whole", "continued"] * 2, 1)


@pytest.mark.parametrize(("value", "how"), [(False, "continued"), (True, "whole"), (0, "whole")])
async def test_a_client_may_spell_out_an_arguments_default(value, how, autojump_clock):
    schema = {"type": "object", "properties": {"all": {"type": "boolean", "default": False}}}
    tools = [tool("Bash") | {"input_schema": schema}]
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn(tools=tools)
        agent.messages[-2]["content"][2]["input"]["all"] = value
        await agent.turn(tools=tools)
        assert rig.api.hows == ["whole", how]


@pytest.mark.parametrize("type", ["output_item.done", "completed"])
async def test_an_answer_whose_items_are_not_all_known_is_not_continued(type, autojump_clock):
    """The client gets the second message from its deltas, or from the final `output`."""
    frames = responses_stream(blocks_of(["One.", "Two."]))
    if type == "completed":
        said = [[{"type": "output_text", "text": text}] for text in ("One.", "Two.")]
        output = [{"type": "message", "role": "assistant", "content": each} for each in said]
        frames[5:] = [event("completed", response={"id": "resp_1", "output": output})]
    else:
        del frames[-2]
    async with running() as rig:
        rig.next.append(sse_answer(frames))
        await Agent(rig.shunt).turns(2)
        assert rig.api.hows == ["whole", "whole"]
        assert [item["content"] for item in rig.api.asked[1].body["input"][1:3]] == ["One.", "Two."]


@pytest.mark.parametrize("fate", ["forgotten", "too old", "refused in other words"])
async def test_a_socket_that_cannot_continue_is_replaced_and_gets_everything(fate, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        if fate == "forgotten":
            rig.api.sockets[0].forget()
        elif fate == "too old":
            rig.api.sockets[0].expires_at = 0
        else:
            rig.next.append(error(400, "No tool call found for this output"))
        await agent.turns(2)
        assert (await rig.counted(), rig.api.handshakes, len(rig.api.sockets)) == ([1, 2, 0], 2, 1)


async def test_idle_sockets_answer_pings_and_retire_before_the_hour_is_up(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        for _ in range(8):
            await agent.turn()
            await trio.sleep(9 * 60)
        assert rig.api.hows == ["whole", *["continued"] * 5, "whole", "continued"]
        assert rig.api.sockets[0].pongs > 20
        await trio.sleep(pool.MAX_IDLE_SECONDS)
        assert rig.api.sockets == []


async def test_a_socket_is_not_used_after_the_machine_has_slept_for_long(suspend, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        suspend(3600)
        await agent.turn()
        assert (rig.api.hows, rig.api.handshakes) == (["whole", "whole"], 2)


@pytest.mark.parametrize(
    "last_words",
    [None, CloseConnection(1001), BytesMessage(b"?"), {"type": "response.completed"}],
    ids=["a cut", "a closing frame", "a binary message", "a stray event"],
)
async def test_a_socket_that_ends_or_speaks_while_idle_is_replaced(last_words, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        if last_words:
            await rig.api.sockets[0].send(last_words)
        else:
            rig.api.sockets[0].drop()
        await trio.sleep(1)
        await agent.turns(2)
        assert (rig.api.hows, len(rig.api.sockets)) == (["whole", "whole", "continued"], 1)


@pytest.mark.parametrize("death", ["reset", "silent"])
async def test_a_socket_found_dead_sends_the_turn_over_http_and_only_once(death, autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        if death == "silent":
            rig.api.sockets[0].freeze()
            await trio.sleep(10)
        else:
            rig.api.sockets[0].drops_on_next_read = True
        began = trio.current_time()
        await agent.turns(3)
        assert rig.api.hows == ["whole", "http", "whole", "continued"]
        assert trio.current_time() - began <= 3.1


async def test_a_frame_that_the_server_has_taken_is_never_sent_again(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        rig.next.append(sse_answer([0.1, CUT]))
        received = await rig.shunt.turn(agent.body(), agent.headers)
        assert (received.status, rig.api.hows) == (502, ["whole", "continued"])
        await agent.turn()  # the client's retry
        assert rig.api.hows[2:] == ["whole"]


async def test_after_a_new_socket_is_lost_with_its_frame_the_retry_goes_over_http(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        rig.next.append(sse_answer([0.1, CUT]))
        assert (await rig.shunt.turn(agent.body(), agent.headers)).status == 502
        await agent.turn()
        assert rig.api.hows == ["whole", "http"]


async def test_a_request_that_is_too_large_for_the_socket_goes_over_http(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        rig.api.sockets[0].max_message_bytes = 100
        await agent.turn()
        assert rig.api.hows == ["whole", "http"]


WRONG_KEY = {"sec-websocket-accept": "AAAA", "upgrade": "websocket", "connection": "upgrade"}


@pytest.mark.parametrize(
    ("answer", "logged"),
    [
        (error(404), "got status 404"),
        (Answer(b"<html>"), "got status 200"),
        (Answer([], 101, WRONG_KEY), "wrong Sec-WebSocket-Accept"),
        (CUT, "connection error"),
    ],
)
async def test_after_a_failed_handshake_turns_go_over_http_for_a_while(
    answer, logged, caplog, autojump_clock
):
    async with running() as rig:
        agent = Agent(rig.shunt)
        rig.api.on_handshake = lambda seen: answer
        await agent.turns(3)
        assert (rig.api.hows, rig.api.handshakes) == (["http"] * 3, 1)
        assert caplog.text.count(logged) == 1

        rig.api.on_handshake = lambda seen: None
        await trio.sleep(301)
        await agent.turns(2)
        assert await rig.counted() == [1, 1, 3]


OVERFLOW = error(400, "Your input exceeds the context window", code="context_length_exceeded")
HIDDEN = {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}
ANSWERS = {
    "a rate limit": error(429, "Slow down", {"retry-after": "7"}, "rate_limit_exceeded"),
    "no credit": error(429, "Pay up", code="insufficient_quota"),
    "a bad key": error(401, "Who?", code="invalid_api_key"),
    "an overflow": OVERFLOW,
    "a fault": error(500),
    "an error without a status": sse_answer([b"event: error\n" + data(HIDDEN)]),
    "an error in mid-answer": stream_with(b"event: error\n" + data(HIDDEN)),
    "a cut in mid-answer": stream_with(0.1, CUT),
    "silence in mid-answer": stream_with(HANG),
}


@pytest.mark.parametrize("name", ANSWERS)
async def test_trouble_reaches_the_client_and_the_ledger_as_it_does_over_http(name, autojump_clock):
    outcomes = []
    for websocket in True, False:
        async with running(config(websocket=websocket)) as rig:
            agent = Agent(rig.shunt)
            await agent.turn()
            rig.model.script = lambda seen: ANSWERS[name]
            received = await rig.shunt.turn(agent.body(), agent.headers)
            said = received.events[-1] if received.status == 200 else received.json()
            tokens = await rig.shunt.metric("shunt_tokens_total")
            outcomes.append((received.status, received.headers.get("retry-after"), said, tokens))
    assert outcomes[0] == outcomes[1]
    assert "error" in outcomes[0][2]


async def test_a_socket_that_never_answers_times_out_like_http(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        rig.next.append(sse_answer([HANG]))
        received = await rig.shunt.turn(agent.body(), agent.headers)
        await trio.sleep(1)
        assert (received.status, rig.api.hows, rig.api.sockets) == (504, ["whole"], [])


async def test_another_account_of_a_pool_gets_everything_on_a_socket_of_its_own(autojump_clock):
    accounts = "".join(configs.table("[[upstreams.auth.accounts]]", name=n, key=n) for n in "ab")
    async with running(config(auth={"mode": "api_key"}, more=accounts)) as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        first = rig.api.sockets[0].handshake.headers["authorization"]
        rig.next.append(error(429, headers={"retry-after": "600"}))
        await agent.turns(2)
        assert rig.api.hows == ["whole", "continued", "whole", "continued"]
        assert [s.handshake.headers["authorization"] == first for s in rig.api.sockets] == [False]


@pytest.mark.parametrize("cause", ["it was due", "it was refused"])
async def test_a_refreshed_login_loses_no_turn(tmp_path, cause, mock_clock):
    """The clock is moved by hand, or it would run on while a thread saves the login."""
    plan = Plan(tmp_path, websocket=True)
    plan.sign_in(seconds=400)
    plan.mock.handler = api = SocketMode(plan.mock.handler)
    agent = Agent(plan.shunt, model="plan")
    plan.chatgpt.script = lambda seen: [{"type": "tool_use", "name": "Bash", "input": {}}]
    async with sockets_of(plan.shunt, plan.mock), plan.refreshing():
        await agent.turns(2)
        if cause == "it was due":
            mock_clock.jump(401)
        else:
            plan.chatgpt.access.clear()
        await agent.turns(2)
        [socket] = api.sockets
        assert socket.handshake.headers["authorization"].endswith(plan.saved()["access_token"])
    assert (api.hows[:2], api.hows[-2:]) == (["whole", "continued"], ["whole", "continued"])
    assert (plan.chatgpt.refreshes, plan.chatgpt.refusals, api.refusals) == (1, [], [])


@pytest.mark.parametrize("answer", [stream_with(HANG), sse_answer([HANG])])
async def test_a_client_that_leaves_closes_the_socket_which_stops_the_answer(
    answer, autojump_clock
):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        rig.next.append(answer)
        async with rig.shunt.open("POST", "/v1/messages", agent.body(), agent.headers):
            await trio.sleep(1)
        await trio.sleep(1)
        assert rig.api.sockets == []
        await agent.turns(2)
        assert rig.api.hows == ["whole", "continued", "whole", "continued"]


async def test_concurrent_and_side_requests_go_over_http_and_leave_the_socket_alone(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        rig.next.append(stream_with(10))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(agent.turn)
            await trio.sleep(1)
            await Agent(rig.shunt).turn()
        await Agent(rig.shunt, request_class="auxiliary").turn()
        await Agent(rig.shunt, session=None).turn()
        await Agent(rig.shunt, agent="helper").turns(2)
        await agent.turn()
        assert rig.api.hows == ["whole", *["http"] * 3, "whole", "continued", "continued"]


async def test_sockets_are_bounded(monkeypatch, autojump_clock):
    monkeypatch.setattr(pool, "MAX_SOCKETS", 2)
    async with running() as rig:
        agents = [Agent(rig.shunt, name) for name in "abc"]
        for at in 0, 1, 0, 2, 0:  # The second is then the one that was used least recently.
            await agents[at].turn()
        await trio.sleep(1)
        assert rig.api.hows == ["whole", "whole", "continued", "whole", "continued"]
        assert len(rig.api.sockets) == 2

        rig.next += [stream_with(10)] * 3
        async with trio.open_nursery() as nursery:
            for at in 0, 2, 1:
                nursery.start_soon(agents[at].turn)
                await trio.sleep(1)
        assert rig.api.hows[5:] == ["continued", "continued", "http"]


async def test_a_reload_closes_a_socket_only_if_its_upstream_has_changed(autojump_clock):
    async with running() as rig:
        agent = Agent(rig.shunt)
        await agent.turn()
        rig.shunt.reload(config() + configs.table("[budget]", day=100))
        await agent.turn()
        rig.shunt.reload(config(auth=KEY | {"key": "second-key"}))
        await trio.sleep(1)
        assert rig.api.sockets == []
        await agent.turn()
        assert rig.api.hows == ["whole", "continued", "whole"]
        assert rig.api.sockets[0].handshake.headers["authorization"] == "Bearer second-key"
