"""The two gateways as processes, configured alike."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shunt_trio.config.load import BUILT_IN
from tests.bench.client import Client
from tests.bench.mock import AUTHORITY
from tests.support import configs
from tests.support.configs import CAPABLE, EFFICIENT, OPUS, SONNET, table
from tests.support.process import SHUNT, scratch_env, unused_port

_FORMATS = {
    "anthropic": "anthropic_messages",
    "openai_chat": "openai_chat",
    "responses": "openai_responses",
}
_RUN = [*SHUNT, "run", "--config", "CONFIG", "--bind", "127.0.0.1:PORT"]
_SWITCHYARD = """
import signal, sys
from switchyard_rust.server import Server
with Server(sys.argv[1], int(sys.argv[2])):
    signal.pause()
"""


@dataclass
class Setup:
    name: str
    command: list  # with CONFIG and PORT to fill in
    config: str
    efficient: str
    source: str | None = None  # that every timed answer must report
    capable: str | None = None  # for a turn that asks for it, if the router listens


def _backend(mock, kind):
    """The base URL, and the capable and efficient ids."""
    return (mock, CAPABLE, EFFICIENT) if kind == "anthropic" else (f"{mock}/v1", "large", "small")


def shunt(mock, kind="anthropic", router="stage_router", **server):
    url, capable, efficient = _backend(mock, kind)
    tiers = configs.tiers(router, capable_target=capable, efficient_target=efficient)
    return _shunt(url, kind, tiers + table("[server]", **server), efficient)


def built_in(mock, *, gzips=False, **server):
    """Return what users run, with the store and keep-warm on, and `mock` in Anthropic's place.

    Compression is on by default only for Anthropic's own address, so here `gzips` turns it on.
    """
    anthropic = table("[providers.anthropic]", base_url=mock, request_compression=gzips)
    config = BUILT_IN.read_text() + anthropic
    return Setup("shunt", _RUN, config + table("[server]", **server), SONNET, capable=OPUS)


def shunt_with_judge(mock, trigger, source):
    router = configs.router(
        "llm_classifier",
        mode="capability",
        classifier_target="judge",
        strong_target=CAPABLE,
        weak_target=EFFICIENT,
        base_threshold=0.5,
        classify_trigger=trigger,
        max_judge_calls=1000,
    )
    return _shunt(mock, "anthropic", configs.judge(f"{mock}/judge") + router, EFFICIENT, source)


def _shunt(url, kind, routing, efficient, source=None):
    upstream = configs.upstream(url, kind=kind, auth={"mode": "api_key", "env": "UPSTREAM_KEY"})
    return Setup("shunt", _RUN, upstream + routing, efficient, source)


def switchyard(mock, kind="anthropic"):
    url, capable, efficient = _backend(mock, kind)
    config = table(
        "schema_version = 1",
        llm_clients={
            "up": {"format": _FORMATS[kind], "base_url": url, "api_key_env": "UPSTREAM_KEY"}
        },
        targets={
            "capable": {"id": capable, "llm_client": "up"},
            "efficient": {"id": efficient, "llm_client": "up"},
        },
    ) + table(
        "[routes.auto]",
        id="claude-auto",
        type="stage_router",
        capable_target="capable",
        efficient_target="efficient",
        picker="efficient_first",
        confidence_threshold=0.5,
    )
    command = [sys.executable, "-c", _SWITCHYARD, "CONFIG", "PORT"]
    return Setup("Switchyard", command, config, efficient)


@dataclass
class Running:
    setup: Setup
    pid: int
    port: int
    started_at: int
    client: Client

    def cpu_ms(self):
        """Of all threads, to the nanosecond. This is the id that clock_getcpuclockid(3) gives."""
        return time.clock_gettime_ns(~self.pid << 3 | 2) / 1e6

    def wake_ups(self):
        """Of all threads, so far."""
        threads = (path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/status"))
        return sum(int(re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", t)[1]) for t in threads)

    def resident_mb(self, field="VmRSS"):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def _connect(process, port, log):
    while process.poll() is None:
        try:
            return Client(port)
        except ConnectionRefusedError:
            time.sleep(0.002)
    raise SystemExit(f"{process.args[0]} did not start:\n{log.read_text()}")


@contextmanager
def running(setup):
    with tempfile.TemporaryDirectory() as home:
        config, log, port = Path(home, "config/gateway.toml"), Path(home, "log"), unused_port()
        config.parent.mkdir()  # apart from the log, whose every line would wake a config watcher
        config.write_text(setup.config)
        command = [
            str(config) if word == "CONFIG" else re.sub("PORT$", str(port), word)
            for word in setup.command
        ]
        env = scratch_env(home, UPSTREAM_KEY="dummy", RUST_LOG="error", OTEL_SDK_DISABLED="true")
        Path(home, "authority.pem").write_bytes(AUTHORITY.cert_pem.bytes())
        env["SSL_CERT_FILE"] = f"{home}/authority.pem"
        started_at = time.monotonic_ns()
        with (
            log.open("wb") as output,
            subprocess.Popen(command, stdout=output, stderr=output, cwd=home, env=env) as process,
        ):
            try:
                with closing(_connect(process, port, log)) as client:
                    yield Running(setup, process.pid, port, started_at, client)
            finally:
                process.kill()
