"""The gateway under test: one process after another, on a socket that outlives them all."""

import json
import signal
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from contextlib import closing
from pathlib import Path

import trio

from tests.soak import world
from tests.soak.sockets import Connection
from tests.support.process import scratch_env

PATIENCE = 120  # seconds; only a failing run waits this long

LISTENING = "is listening on"
RELOADED, REFUSED = "config reloaded", "config refused"
NOT_SAVING, SAVING_AGAIN = "the ledger is in memory only", "the ledger is being saved again"

_AWAITED = (LISTENING, RELOADED, REFUSED, NOT_SAVING, SAVING_AGAIN)
_ALARMING = (
    *world.SECRETS,
    *("a fault in the gateway", "a connection failed", "a damaged ledger"),
    *("Traceback", "MemoryError", "Exception ignored"),
)
_CHECKOUT = Path(__file__).parents[2]


async def until(condition, what):
    with trio.move_on_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)
        return
    raise AssertionError(f"waited in vain for {what}")


class Gateway:
    def __init__(self, home, scale, nursery, findings):
        self.home, self.config_path = home, home / "shunt.toml"
        self.store_path = home / ".local/state/shunt/ledger.sqlite"
        self.process = None
        self.kills = []  # for each, the times between which the process died
        self.stops = 0  # graceful ones that have begun
        self.is_ending = False
        self.peak_bytes = 0  # resident, of any of the processes
        self.logged = Counter()  # how often each awaited phrase has been
        self.last_lines = deque(maxlen=30)
        self._scale, self._nursery, self._findings = scale, nursery, findings
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._jumps, self._suspended_seconds, self._suspended_at = 0, 0.0, None

    def now(self):
        """A clock that stands still while the gateway is suspended."""
        return (self._suspended_at or time.monotonic()) - self._suspended_seconds

    async def connect(self):
        return await Connection.open(self._listener.getsockname()[1])

    async def ask(self, method, path, body=b""):
        with closing(await self.connect()) as connection, trio.fail_after(PATIENCE):
            await connection.request(method, path, world.AUTH, body)
            return await connection.read()

    async def status(self):
        return json.loads((await self.ask("GET", "/status?sessions=0")).body)

    async def logs(self, phrase):
        """Waits for the next line that has it."""
        before = self.logged[phrase]
        await until(lambda: self.logged[phrase] > before, f"`{phrase}` in the log")

    async def start(self):
        arguments = map(str, (self.config_path, self._scale, self._jumps))
        tokens = f"soak:{world.TOKEN}"
        self.process = await trio.lowlevel.open_process(
            [sys.executable, "-m", "tests.soak.launcher", *arguments],
            stdin=self._listener,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self.home,
            env=scratch_env(self.home, PYTHONPATH=str(_CHECKOUT), SHUNT_CLIENT_TOKENS=tokens),
        )
        self.is_ending, self._log_ended = False, trio.Event()
        self._nursery.start_soon(self._read_log)
        await self.logs(LISTENING)

    async def _read_log(self):
        rest = b""
        async with self.process.stdout as log:
            async for data in log:
                lines, _, rest = (rest + data).rpartition(b"\n")
                self._read_lines(lines.decode())
        self._log_ended.set()
        assert self.is_ending, "\n".join(["the gateway died:", *self.last_lines])

    def _read_lines(self, text):
        self.last_lines += text.splitlines()
        for phrase in _AWAITED:
            self.logged[phrase] += text.count(phrase)
        for alarm in _ALARMING:
            if alarm in text:
                self._findings.fault(f"the log says `{alarm}`", text[text.index(alarm) :][:2000])

    async def stop(self):
        """Its shutdown would wait an hour for any task that outlives its request."""
        self.stops += 1
        if status := await self._end(signal.SIGTERM):
            self._findings.fault("a graceful stop failed", f"exit status {status}")

    async def kill(self):
        self.kills.append([self.now(), float("inf")])
        await self._end(signal.SIGKILL)
        self.kills[-1][1] = self.now()

    async def _end(self, number):
        self.peak_bytes = max(self.peak_bytes, self.memory("VmHWM"))
        self.is_ending = True
        self.process.send_signal(number)
        with trio.fail_after(PATIENCE):
            await self._log_ended.wait()
            return await self.process.wait()

    async def suspend(self, seconds, *, with_jump):
        self.process.send_signal(signal.SIGSTOP)
        self._suspended_at = time.monotonic()
        await trio.sleep(seconds)
        if with_jump:
            self._jumps += 1
            self.process.send_signal(signal.SIGUSR1)
        self.process.send_signal(signal.SIGCONT)
        self._suspended_seconds += time.monotonic() - self._suspended_at
        self._suspended_at = None

    def memory(self, name="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{name}:")[2].split()[0]) << 10

    def open_files(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def close(self):
        self._listener.close()
        if self.process:
            self.process.kill()
