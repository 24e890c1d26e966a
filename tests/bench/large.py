"""Inputs of ten times the usual size or more: what they cost, and what they cost others."""

import base64
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from statistics import median

from shunt_trio.routing.state.table import CAPACITY
from tests.bench import measure
from tests.bench.client import Client, Wrong
from tests.bench.gateways import running, shunt, shunt_with_judge
from tests.bench.sessions import KB, MB, Turn, sessions
from tests.support import configs, conversation
from tests.support.anthropic_streams import compact

_ROUNDS = 5
_BURST = 24


def _turn(messages, **fields):
    return Turn("large", "", compact(conversation.request(messages, **fields)))


def _images(megabytes):
    data = base64.b64encode(random.Random(0).randbytes(MB * 3 // 4)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    return _turn([conversation.user("Compare these.", *[image] * megabytes)])


def _session(size):
    return next(sessions(size, has_system_messages=True))[0]


def _tools(count):
    tools = [conversation.tool(f"mcp__server__tool_{n}", "Does it. " * 200) for n in range(count)]
    return _turn("Read Edit", tools=tools)


_REQUESTS = {
    "300 tools": partial(_tools, 300),
    "5,000 short messages": partial(_turn, "Read Edit " * 1250),
    "Images": partial(_images, 32),
    "A session of 22,000 messages": partial(_session, 30 * MB),
}
_PATHS = {
    "relayed": partial(shunt, router="adaptive"),
    "judged": partial(shunt_with_judge, trigger="every_request", source=None),
    "to Chat": partial(shunt, kind="openai_chat"),
    "to Responses": partial(shunt, kind="responses"),
}


def _longest_wait(port, work):
    """In ms, of a client that keeps asking for `/health` until `work` is done."""
    longest = 0
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        while not work.done():
            began = time.monotonic()
            connection.request("GET", "/health")
            connection.getresponse().read()
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.002)
    return longest * 1000


def _first_event_ms(client, turn):
    return median(client.ask(turn).first_event_ms for _ in range(_ROUNDS))


def requests(url, mock_port):
    for name, build in _REQUESTS.items():
        turn = build()
        with closing(Client(mock_port)) as client:
            direct = _first_event_ms(client, turn)
        for path, setup in _PATHS.items():
            with running(setup(url)) as gateway, ThreadPoolExecutor(1) as pool:
                delay = _first_event_ms(gateway.client, turn) - direct
                work = pool.submit(_first_event_ms, gateway.client, turn)
                stall = _longest_wait(gateway.port, work)
                work.result()
            yield f"{name} | {len(turn.body) / MB:.1f} | {path} | {delay:.1f} | {stall:.0f}"


def crowded(url, mock_port, seconds):
    plain = shunt(url)
    routers = "".join(configs.tiers(id=f"claude-{number}") for number in range(500))
    setups = [replace(plain, config=plain.config + routers), plain]
    many, one = measure.turns(mock_port, setups, sessions(120 * KB), seconds)
    yield f"500 models in the config | {many.delay_ms:.2f} | {one.delay_ms:.2f}"

    numbers, turn = itertools.count(), next(sessions(120 * KB))[0]

    def opening(client):
        """Each turn opens a session, so in a full store it also evicts one."""
        return client.ask(replace(turn, session=str(next(numbers)))).first_event_ms

    with running(plain) as full, running(plain) as empty, closing(Client(mock_port)) as direct:
        for _ in range(CAPACITY):
            opening(full.client)
        rounds = [[*map(opening, (full.client, empty.client, direct))] for _ in range(300)]
    crowd, room, base = map(median, zip(*rounds, strict=True))
    yield f"A full pin store | {crowd - base:.2f} | {room - base:.2f}"


def burst(url):
    turn = _images(30)

    def status(port):
        with closing(Client(port)) as client:
            try:
                client.ask(turn)
            except Wrong:
                return int(client.answer.reads[0][1].split()[1])
            return 200

    with running(shunt(url)) as gateway, ThreadPoolExecutor(_BURST) as pool:
        statuses = Counter(pool.map(status, [gateway.port] * _BURST))
        return f"{_BURST} | {statuses[200]} | {statuses[503]} | {gateway.resident_mb('VmHWM'):.0f}"
