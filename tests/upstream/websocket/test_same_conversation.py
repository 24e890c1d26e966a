"""Whatever a session does, the model gets the same conversation as over HTTP."""

import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.anthropic_streams import thinking, tool_use
from tests.support.conversation import user
from tests.support.responses_socket import as_the_model_sees
from tests.upstream.websocket.rig import Agent, config, running

TEXTS = st.text('ab "\\\né😀', min_size=1, max_size=6).map(lambda text: f"x{text}")
ANSWERS = st.lists(st.tuples(st.sampled_from(["think", "say", "call"]), TEXTS), max_size=3)
MISHAPS = "rewind edit-prompt edit-answer lose-thinking compact tier forget drop pause".split()
SESSIONS = st.lists(
    st.tuples(ANSWERS, st.none() | st.sampled_from(MISHAPS)), min_size=2, max_size=6
)


def answer_of(parts, turn):
    blocks = [
        {
            "think": thinking(f"{text} {turn}.{at}"),
            "say": text,
            "call": tool_use("Bash", f"call_{turn}_{at}", z=text, a=[1, None]),
        }[kind]
        for at, (kind, text) in enumerate(parts)
    ]
    return blocks if parts and parts[-1][0] != "think" else [*blocks, "Done."]


async def undergo(mishap, agent, sockets):
    answer = agent.messages[-2]
    if mishap == "rewind":
        del agent.messages[-2:]
    elif mishap == "edit-prompt":
        agent.messages[0] = user(f"Prompt {len(agent.messages)}.")
    elif mishap == "edit-answer":
        last = answer["content"][-1]
        last |= {"text": "Edited."} if last["type"] == "text" else {"input": {"a": 2}}
    elif mishap == "lose-thinking":
        answer["content"] = [each for each in answer["content"] if each["type"] != "thinking"]
    elif mishap == "compact":
        agent.messages = [user("A summary.")]
    elif mishap == "tier":
        agent.model = "mini" if agent.model == "gpt" else "gpt"
    elif mishap == "pause":
        await trio.sleep(100)
    elif sockets:
        getattr(sockets[0], mishap)()


async def asked_in(session, websocket):
    async with running(config(websocket=websocket)) as rig:
        agent = Agent(rig.shunt)
        for turn, (parts, mishap) in enumerate(session):
            rig.next.append(answer_of(parts, turn))
            await agent.turn()
            if mishap:
                await undergo(mishap, agent, rig.api.sockets)
        return rig.api.asked


@settings(max_examples=25)
@given(SESSIONS)
def test_the_model_gets_what_it_would_get_over_http(session):
    on_socket, on_http = (
        trio.run(asked_in, session, websocket, clock=trio.testing.MockClock(autojump_threshold=0))
        for websocket in (True, False)
    )
    assert [as_the_model_sees(asked.body) for asked in on_socket] == [
        as_the_model_sees(asked.body) for asked in on_http
    ]
    for (_, mishap), following in zip(session, on_socket[1:], strict=False):
        assert following.how == "continued" or mishap or "http" in [a.how for a in on_socket]
