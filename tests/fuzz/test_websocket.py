"""Damaged WebSocket frames and events from an upstream cause no fault, in a turn or between two."""

import json
import random
from contextlib import suppress

import trio
from wsproto import Connection, ConnectionType, events

from tests.support.anthropic_streams import blocks_of, thinking, tool_use
from tests.support.openai_streams import responses_stream
from tests.support.responses_socket import Socket
from tests.upstream.websocket.rig import Agent, running

ODD_VALUES = [None, 0, 429, True, "", "error", "a\nb", [], [0], {}, {"headers": {"é": 1}}]


def damaged_answer(rng):
    """Return the frames of an answer and a ping, with one value replaced or some bytes changed."""
    stream = responses_stream(blocks_of([thinking("Hm."), "Next.", tool_use("Bash", "call_1")]))
    answer = [json.loads(frame.partition(b"data: ")[2]) for frame in stream]
    if rng.random() < 0.2:
        answer.insert(0, {"type": "error", "status": 429, "error": {"code": "x", "headers": {}}})
    event = rng.choice([answer[0], answer[-1], answer[-2], rng.choice(answer)])
    spot = rng.choice([event, *(each for each in event.values() if isinstance(each, dict))])
    spot[rng.choice([*spot])] = rng.choice(ODD_VALUES)
    send = Connection(ConnectionType.SERVER).send
    frames = bytearray().join(send(events.TextMessage(json.dumps(each))) for each in answer)
    ping = bytearray(send(events.Ping(b"?")))
    for data in frames, ping:
        if rng.random() < 0.4:
            data[rng.randrange(len(data))] = rng.randrange(256)
    return frames, ping


async def test_a_turn_always_ends_in_order(autojump_clock, monkeypatch):
    monkeypatch.setattr("shunt_trio.upstream.websocket.client.COOLDOWN_SECONDS", 0)
    rng, endings = random.Random(1), set()

    async def serve(socket, stream):
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
            for data in damaged_answer(rng):
                await stream.send_all(data)
                await trio.sleep(1)
        await stream.aclose()

    monkeypatch.setattr(Socket, "serve", serve)
    async with running() as rig:
        agent = Agent(rig.shunt)
        for _ in range(150):
            received = await rig.shunt.turn(agent.body(), agent.headers)
            ending = received.events[-1][1] if received.status == 200 else received.json()
            endings.add(ending["type"])
            await trio.sleep(3)
    assert endings == {"message_stop", "error"}
