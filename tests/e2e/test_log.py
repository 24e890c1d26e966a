import os
import re
import resource
import subprocess
from contextlib import contextmanager

import httpx
import pytest
import trio

from shunt_trio.report.log import MAX_WAITING_LINES
from tests.support import configs
from tests.support.process import PATIENCE, SHUNT, scratch_env, unused_port


def test_a_log_that_nobody_reads_stops_no_turn_and_says_what_it_lost(tmp_path):
    config = tmp_path / "shunt.toml"
    config.write_text(configs.router("noop", "claude-noop"))
    command = [*SHUNT, "run", "--config", config, "--bind", "127.0.0.1:0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=scratch_env(tmp_path), bufsize=0, pipesize=8192
    ) as shunt:
        try:
            urls = (re.search(rb"listening on (\S+)", line) for line in shunt.stderr)
            url = next(filter(None, urls))[1].decode()
            with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
                for _ in range(MAX_WAITING_LINES + 200):
                    assert http.post("/v1/messages", json={"model": "claude-noop"}).is_success
        finally:
            shunt.terminate()
        assert re.search(rb"\d+ lines were dropped", shunt.stderr.read())


async def test_running_out_of_descriptors_is_logged_in_plain_lines_and_passes(launch):
    shunt = await launch(configs.router("noop", "claude-noop"))
    resource.prlimit(shunt.pid, resource.RLIMIT_NOFILE, (32, 32))
    port = httpx.URL(shunt.url).port
    crowd = [await trio.open_tcp_stream("127.0.0.1", port) for _ in range(40)]
    assert (await shunt.logged(r"(error: )?accept returned EMFILE"))[1]
    for stream in crowd:
        await stream.aclose()
    assert (await shunt.turn({"model": "claude-noop"})).is_success
    assert not any("Traceback" in line for line in shunt.log)


def test_a_terminal_that_has_stopped_reading_stops_no_turn(tmp_path):
    screen, terminal = os.openpty()
    with os.fdopen(screen), os.fdopen(terminal), quietly(tmp_path, stderr=terminal) as http:
        for _ in range(300):
            assert http.post("/v1/messages", json={"model": "claude-noop"}).is_success


@pytest.mark.parametrize("closing", ["2>&-", "<&- >&- 2>&-"])
def test_it_runs_without_standard_streams(tmp_path, closing):
    with quietly(tmp_path, "sh", "-c", f'exec "$0" "$@" {closing}') as http:
        for _ in range(2):
            assert http.post("/v1/messages", json={"model": "claude-noop"}).json()["role"]


@contextmanager
def quietly(home, *launcher, **streams):
    """A client of a gateway whose log cannot be read for its port."""
    (home / "shunt.toml").write_text(configs.router("noop", "claude-noop"))
    address = f"127.0.0.1:{unused_port()}"
    command = [*launcher, *SHUNT, "run", "--config", home / "shunt.toml", "--bind", address]
    patient = httpx.HTTPTransport(retries=7)  # its waits add up to about PATIENCE
    with (
        subprocess.Popen(command, env=scratch_env(home), **streams) as shunt,
        httpx.Client(
            base_url=f"http://{address}", transport=patient, trust_env=False, timeout=PATIENCE
        ) as http,
    ):
        try:
            yield http
        finally:
            shunt.terminate()
    assert shunt.returncode == 0
