"""shunt beside Switchyard 0.3.0, against a mock on loopback. Prints Markdown tables.

On the uplink, a wait is the median time from a request's first byte to its answer's first event,
less the round trip. Everywhere else, delay is that time less the same straight to the mock. CPU is
the gateway's mean for a whole turn, on all its threads. An answer has 200 events: the opening ones,
a pause of 2 ms, and the rest in one burst.
"""

import argparse
import gc
import gzip
import itertools
import multiprocessing
import os
import platform
import resource
import socket
from functools import partial
from statistics import median

from tests.bench import agents, large, line, measure, mock
from tests.bench.gateways import built_in, running, shunt, shunt_with_judge, switchyard
from tests.bench.sessions import KB, MB, changing_tier, sessions, unseen

SIZES = {"1k": KB, "120k": 120 * KB, "400k": 400 * KB, "500k": 500 * KB, "1m": MB, "2m": 2 * MB}
UPLINK_SIZES = ["120k", "400k", "1m"]
# name: (label, the workload)
UPLINK = {
    "uplink_next": ("The next turn", sessions),
    "uplink_move": ("A change of tier", changing_tier),
    "uplink_unseen": ("A history not seen before", unseen),
}
_UPLINK_HEAD = (
    f"Turn on {line.MEGABITS} Mbit/s | Request | gzip makes it smaller by | shunt wait, ms"
    " | Switchyard wait, ms | Times lower | No gateway, gzipped beforehand, ms"
    " | shunt above that, ms | Above that, % | Turns timed"
)
_FITTED = partial(sessions, has_system_messages=True)
# name: (label, sizes, shunt's setup, Switchyard's, the workload)
BESIDE_SWITCHYARD = {
    "default": ("Built-in config", "1k 120k 500k 2m", built_in, switchyard, sessions),
    "tls": ("The same, over TLS", "120k 500k 2m", built_in, switchyard, sessions),
    "move": ("A change of tier", "120k 500k 2m", built_in, switchyard, changing_tier),
    "unseen": ("A history not seen before", "120k 2m", built_in, switchyard, unseen),
    "fit": ("Stage router, fitted", "120k 2m", shunt, switchyard, _FITTED),
} | {
    name: (label, "120k 2m", partial(shunt, kind=kind), partial(switchyard, kind=kind), sessions)
    for name, label, kind in [
        ("chat", "To Chat Completions", "openai_chat"),
        ("responses", "To Responses", "responses"),
    ]
}
# name: (label, the client's protocol, the workload)
TRANSLATED = {
    "codex": ("From Responses", agents.as_responses, sessions),
    "opencode": ("From Chat Completions", agents.as_chat, sessions),
    "codex_unseen": ("From Responses, not seen before", agents.as_responses, unseen),
    "opencode_unseen": ("From Chat Completions, not seen before", agents.as_chat, unseen),
}
# name: (label, trigger, source)
JUDGED = {
    "retained": ("Retained verdict", "user_turn", "classifier_retained"),
    "judged": ("Judged", "every_request", "llm-classifier"),
}


class Bench:
    """Each public method yields a table: its head, and then the rows that were asked for."""

    def __init__(self, port, tls_port, line_port, arguments):
        self._port, self._url = port, f"http://127.0.0.1:{port}"
        self._tls_port, self._tls_url = tls_port, f"https://127.0.0.1:{tls_port}"
        self._line_port, self._line_url = line_port, f"https://127.0.0.1:{line_port}"
        self._pause = arguments.pause
        self._wanted, self._is_quick = set(arguments.rows), arguments.quick
        self._seconds = arguments.seconds or (1 if arguments.quick else 6)

    def _wants(self, name, size=None):
        return not self._wanted or self._wanted & {name, size, f"{name}-{size}"}

    def _on_line(self, **server):
        return [built_in(self._line_url, gzips=True, **server), switchyard(self._line_url)]

    def uplink(self):
        yield _UPLINK_HEAD
        for (name, (label, workload)), size in itertools.product(UPLINK.items(), UPLINK_SIZES):
            if self._wants(name, size) or self._wants("uplink", size):
                turns = workload(SIZES[size])
                ours, theirs = measure.turns(
                    self._line_port, self._on_line(), turns, self._seconds, has_tls=True, gzips=True
                )
                waits = [ours.direct_ms + delay for delay in (ours.delay_ms, theirs.delay_ms, 0)]
                yield _uplink_row(label, size, waits, ours.turns)

    def pause(self):
        yield _UPLINK_HEAD
        if not self._wants("pause"):
            return
        count = 1 if self._is_quick else 3
        conversations = []
        for size in UPLINK_SIZES:
            long_enough = (turns[:3] for turns in sessions(SIZES[size]) if len(turns) >= 3)
            conversations += itertools.islice(long_enough, count)
        # A refresh would use the connection, which would then not have been idle for so long.
        setups = self._on_line(keep_warm=False)
        samples = measure.after_pause(
            self._line_port, setups, conversations, self._pause, has_tls=True, gzips=True
        )
        for at, size in enumerate(UPLINK_SIZES):
            waits = map(median, zip(*samples[at * count : (at + 1) * count], strict=True))
            yield _uplink_row(f"After a pause of {self._pause:g} s", size, waits, count)

    def compression(self):
        yield "Request | Delay with compression, ms | Without, ms | More, ms | Turns timed"
        for size in filter(partial(self._wants, "compression"), UPLINK_SIZES):
            setups = [built_in(self._url, gzips=gzips) for gzips in (True, False)]
            on, off = self._turns(setups, size)
            delays = f"{on.delay_ms:.2f} | {off.delay_ms:.2f} | {on.delay_ms - off.delay_ms:+.2f}"
            yield f"{_label(size)} | {delays} | {on.turns}"

    def beside_switchyard(self):
        yield (
            "Turn | Request | shunt delay, ms | Switchyard delay, ms | Times lower"
            " | shunt CPU, ms | Switchyard CPU, ms | Turns timed"
        )
        for name, (label, sizes, *setups, workload) in BESIDE_SWITCHYARD.items():
            for size in filter(partial(self._wants, name), sizes.split()):
                url = self._tls_url if name == "tls" else self._url
                pair = [setup(url) for setup in setups]
                ours, theirs = self._turns(pair, size, workload, has_tls=name == "tls")
                yield (
                    f"{label} | {_label(size)} | {ours.delay_ms:.2f} | {theirs.delay_ms:.2f}"
                    f" | {theirs.delay_ms / ours.delay_ms:.1f}"
                    f" | {ours.cpu_ms:.2f} | {theirs.cpu_ms:.2f} | {ours.turns}"
                )

    def translated(self):
        yield agents.HEAD
        for name, (label, written_as, workload) in TRANSLATED.items():
            for size in ("120k", "2m"):
                if self._wants(name, size) or self._wants("agents", size):
                    pair, turns = (
                        [built_in(self._url), switchyard(self._url)],
                        workload(SIZES[size]),
                    )
                    cells = agents.row(self._port, pair, turns, written_as, self._seconds)
                    yield f"{label} | {_label(size)} | {cells}"

    def judged(self):
        yield (
            "Turn | Request | Delay, ms | Stage router's delay, ms | More, ms | More, %"
            " | CPU, ms | Stage router's CPU, ms | Turns timed"
        )
        for name, (label, *rule) in JUDGED.items():
            for size in filter(partial(self._wants, name), ["120k", "2m"]):
                setups = [shunt_with_judge(self._url, *rule), shunt(self._url)]
                ours, stage = self._turns(setups, size)
                more = ours.delay_ms - stage.delay_ms
                yield (
                    f"{label} | {_label(size)} | {ours.delay_ms:.2f} | {stage.delay_ms:.2f}"
                    f" | {more:+.2f} | {100 * more / stage.delay_ms:+.0f}"
                    f" | {ours.cpu_ms:.2f} | {stage.cpu_ms:.2f} | {ours.turns}"
                )

    def store(self):
        yield "Request | Delay with the store, ms | Without, ms | More, % | Turns timed"
        for size in filter(partial(self._wants, "store"), ["120k", "2m"]):
            setups = [built_in(self._url, ledger=on) for on in (True, False)]
            on, off = self._turns(setups, size)
            more = 100 * (on.delay_ms / off.delay_ms - 1)
            delays = f"{on.delay_ms:.2f} | {off.delay_ms:.2f}"
            yield f"{_label(size)} | {delays} | {more:+.1f} | {on.turns}"

    def _turns(self, setups, size, workload=sessions, *, has_tls=False):
        port = self._tls_port if has_tls else self._port
        return measure.turns(port, setups, workload(SIZES[size]), self._seconds, has_tls=has_tls)

    def streams(self):
        pace = measure.Pace(streams=500, events=15 if self._is_quick else 60, milliseconds=100)
        yield (
            f"{pace.streams} streams, an event every {pace.milliseconds} ms on each"
            " | Median event delay, ms | 99th percentile, ms | CPU an event, µs"
        )
        if not self._wants("streams"):
            return
        middle, tail, _ = measure.paced(self._port, pace, prefix=pace.prefix)
        yield f"No gateway | {middle:.2f} | {tail:.2f} | "
        for url, how in ((self._url, ""), (self._tls_url, ", over TLS")):
            for setup in (built_in, switchyard):
                with running(setup(url + pace.prefix)) as gateway:
                    middle, tail, cpu = measure.paced(gateway.port, pace, gateway.cpu_ms)
                yield f"{gateway.setup.name}{how} | {middle:.2f} | {tail:.2f} | {cpu:.0f}"

    def large(self):
        yield "Request | Size, MB | Path | Delay, ms | Longest stall of another client, ms"
        if self._wants("large"):
            yield from large.requests(self._url, self._port)

    def crowded(self):
        yield "Gateway | Delay at 120 KB, ms | A plain gateway's, ms"
        if self._wants("large"):
            yield from large.crowded(self._url, self._port, self._seconds)

    def burst(self):
        yield "Requests of 30 MB at once | Served | Refused with 503 | Peak memory, MB"
        if self._wants("large"):
            yield large.burst(self._url)

    def start(self):
        yield "Gateway | Start to first answer, s | Idle memory, MB | Idle wake-ups a second"
        if not self._wants("start"):
            return
        setups, idle = [built_in(self._url), switchyard(self._url)], 8
        rounds = [
            [measure.start(s, idle) for s in setups] for _ in range(1 if self._is_quick else 3)
        ]
        for setup, starts in zip(setups, zip(*rounds, strict=True), strict=True):
            seconds, megabytes, wake_ups = map(median, zip(*starts, strict=True))
            yield f"{setup.name} | {seconds:.2f} | {megabytes:.0f} | {wake_ups:.1f}"


def _uplink_row(label, size, first_events_ms, turns):
    """`first_events_ms` are through shunt, through Switchyard, and with no gateway."""
    ours, theirs, direct = (each - line.ROUND_TRIP_MS for each in first_events_ms)
    body = next(sessions(SIZES[size]))[-1].body
    return (
        f"{label} | {_label(size)} | {len(body) / len(gzip.compress(body, 6)):.1f}"
        f" | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {direct:.1f}"
        f" | {ours - direct:+.1f} | {100 * (ours / direct - 1):+.0f} | {turns}"
    )


def _label(size):
    return f"{size[:-1]} {size[-1].upper()}B"


def _print_table(lines):
    head = next(lines)
    for number, row in enumerate(lines):
        if number == 0:
            print(f"\n| {head} |\n|---|{'---:|' * head.count('|')}")
        print(f"| {row} |", flush=True)


def _arguments():
    names = ["uplink", *UPLINK, "pause", "compression", *BESIDE_SWITCHYARD, *JUDGED]
    names += ["agents", *TRANSLATED, "store", "streams", "large", "start"]
    known = {*names, *SIZES, *(f"{name}-{size}" for name in names for size in SIZES)}
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        help=f"any of {', '.join(names)}; a size ({', '.join(SIZES)}); or both, as in default-2m",
    )
    parser.add_argument("--quick", action="store_true", help="fewer samples, more noise")
    parser.add_argument("--seconds", type=float, help="how long to time each row of turns")
    parser.add_argument("--pause", type=float, default=240, help="the seconds of the `pause` rows")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - known:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments = _arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # a collection in the client or the mock would be charged to a gateway
    listeners = [socket.create_server(("127.0.0.1", 0), backlog=1024) for _ in range(3)]
    plain, tls, shaped = listeners
    port, tls_port, line_port = (listener.getsockname()[1] for listener in listeners)
    process = partial(multiprocessing.get_context("fork").Process, daemon=True)
    process(target=mock.serve, args=(plain, tls)).start()
    process(target=line.serve, args=(shaped, tls_port)).start()
    bench = Bench(port, tls_port, line_port, arguments)
    print(
        f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores,"
        f" load {os.getloadavg()[0]:.1f} at the start."
    )
    tables = "uplink pause compression beside_switchyard judged store streams large crowded burst"
    for table in [*tables.split(), "translated", "start"]:
        _print_table(getattr(bench, table)())


if __name__ == "__main__":
    main()
