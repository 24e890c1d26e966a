import os
import re
import subprocess

import httpx

from tests.support import configs
from tests.support.process import PATIENCE, SHUNT, scratch_env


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
                for _ in range(200):
                    assert http.post("/v1/messages", json={"model": "claude-noop"}).is_success
            os.read(shunt.stderr.fileno(), 8192)
        finally:
            shunt.terminate()
        assert re.search(rb"\d+ lines were dropped", shunt.stderr.read())
