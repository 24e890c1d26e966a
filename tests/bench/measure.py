"""The measurements: turns one at a time or after a pause, many streams at once, and starting up."""

import itertools
import selectors
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median, quantiles

from tests.bench.client import Client, Wrong
from tests.bench.gateways import running
from tests.bench.mock import PIECE, WORDS
from tests.bench.sessions import KB, sessions

_WARM_UP_TURNS = 5
_MIN_TURNS = 10
_SETTLE = 0.001  # for a gateway to finish its bookkeeping before the next one is timed


@dataclass
class Cost:
    """What a gateway adds to a turn. `direct_ms` is the wait for the first event without it."""

    delay_ms: float
    cpu_ms: float
    turns: int
    direct_ms: float


def _check(answer, turn, setup):
    said = "".join(text for _, text in answer.deltas)
    if not said.startswith(WORDS):
        raise Wrong(f"{setup.name} changed the answer to {said!r}")
    model, ticket, size = said.removeprefix(WORDS).split()
    # A translation leaves out thinking blocks, which are about a tenth of a request.
    expected = (turn.asks_for_capable and setup.capable) or setup.efficient
    if (model, ticket) != (expected, turn.ticket) or int(size) < 0.75 * len(turn.body):
        raise Wrong(f"{setup.name} sent {model} {size} of {len(turn.body)} bytes, up to {ticket}")
    source = answer.headers.get(b"x-gateway-route-source", b"").decode()
    if turn.is_timed and setup.source not in (None, source):
        raise Wrong(f"the turn was decided by {source}, not {setup.source}")


def turns(mock_port, setups, workload, seconds, **direct_options):
    """Return a `Cost` for each setup. `direct_options` are for the `Client` that has no gateway.

    Every turn goes to each gateway and straight to the mock, in an order that keeps changing.
    """
    with ExitStack() as stack:
        gateways = [stack.enter_context(running(setup)) for setup in setups]
        direct = stack.enter_context(closing(Client(mock_port, **direct_options)))
        clients = [*(gateway.client for gateway in gateways), direct]
        orders = itertools.cycle(itertools.permutations(range(len(clients))))
        samples, deadline = [], time.monotonic() + seconds
        for turn in itertools.chain.from_iterable(workload):
            before, answers = [gateway.cpu_ms() for gateway in gateways], {}
            for at in next(orders):
                answers[at] = clients[at].ask(turn)
                time.sleep(_SETTLE)
            for at, setup in enumerate(setups):
                _check(answers[at], turn, setup)
            if turn.is_timed:
                cpu = [g.cpu_ms() - start for g, start in zip(gateways, before, strict=True)]
                samples.append(([answers[at].first_event_ms for at in sorted(answers)], cpu))
            if time.monotonic() > deadline and len(samples) >= _WARM_UP_TURNS + _MIN_TURNS:
                break
    delays, cpu = (zip(*rows, strict=True) for rows in zip(*samples[_WARM_UP_TURNS:], strict=True))
    *through, direct = map(median, delays)
    return [
        Cost(delay - direct, sum(spent) / len(spent), len(spent), direct)
        for delay, spent in zip(through, cpu, strict=True)
    ]


def after_pause(mock_port, setups, conversations, seconds, **direct_options):
    """Return, for each conversation, the ms to a first event through each setup and then direct.

    The timed turn comes `seconds` after the one before. Each conversation has gateways of its own,
    so that all can pause at once and none keeps another's connection open.
    """
    with ExitStack() as stack:
        paused = []
        for *earlier, turn in conversations:
            gateways = [stack.enter_context(running(setup)) for setup in setups]
            direct = stack.enter_context(closing(Client(mock_port, **direct_options)))
            clients = [*(gateway.client for gateway in gateways), direct]
            for each, client in itertools.product(earlier, clients):
                client.ask(each)
            paused.append((time.monotonic() + seconds, turn, gateways, direct))
        waits = []
        for due, turn, gateways, direct in paused:
            time.sleep(max(due - time.monotonic(), 0))
            answers = []
            for gateway in gateways:
                with closing(Client(gateway.port)) as client:  # it may have closed the idle one
                    answers.append(client.ask(turn))
                _check(answers[-1], turn, gateway.setup)
            answers.append(direct.ask(turn))
            waits.append([answer.first_event_ms for answer in answers])
    return waits


@dataclass
class Pace:
    streams: int
    events: int
    milliseconds: int

    @property
    def prefix(self):
        return f"/paced/{self.streams}/{self.events}/{self.milliseconds}"


def paced(port, pace, cpu_ms=lambda: 0, prefix=""):
    """The median and 99th-percentile delay of an event in ms, and the CPU for one in µs."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        clients = []
        for session in itertools.islice(sessions(KB), pace.streams):
            clients.append(client := stack.enter_context(closing(Client(port, prefix))))
            client.send(session[0])
            client.receive()
            selector.register(client.sock, selectors.EVENT_READ, client)
        before = cpu_ms()
        while selector.get_map():
            if not (ready := selector.select(30)):
                raise Wrong(f"{len(selector.get_map())} streams have stalled")
            for key, _ in ready:
                key.data.receive()
                if key.data.answer.is_whole:
                    selector.unregister(key.fileobj)
        spent = cpu_ms() - before
    delays = []
    for client in clients:
        (_, opening), *ticks = client.answer.deltas
        stamps = [int(text.strip("<>")) for _, text in ticks]
        if opening != WORDS[:PIECE] or len(stamps) != pace.events or stamps != sorted(stamps):
            raise Wrong(f"a stream had {len(stamps)} of {pace.events} events, or out of order")
        delays += [(at - stamp) / 1e6 for (at, _), stamp in zip(ticks, stamps, strict=True)]
    return median(delays), quantiles(delays, n=100)[98], spent * 1000 / len(delays)


def start(setup, idle_seconds):
    """Seconds from launch to a first answer's end. Once it is idle, MB and wake-ups a second."""
    turn = next(sessions(KB))[0]
    with running(setup) as gateway:
        answer = gateway.client.ask(turn)
        _check(answer, turn, setup)
        time.sleep(1)
        before = gateway.wake_ups()
        time.sleep(idle_seconds)
        rate = (gateway.wake_ups() - before) / idle_seconds
        return (answer.reads[-1][0] - gateway.started_at) / 1e9, gateway.resident_mb(), rate
