"""Installed outside the checkout, as a user would install it, `shunt` serves a routed turn."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.conversation import headers, request
from tests.support.process import scratch_env

ROOT = Path(__file__).parents[2]
# How pip finds and trusts its index. The installed gateway gets none of them.
INDEX_SETTINGS = ("PIP_", "SSL_CERT_", "REQUESTS_CA_", "XDG_CONFIG_HOME", "XDG_CACHE_HOME")
PROXY_SETTINGS = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def run(*command, cwd, env):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def pip(*arguments, cwd):
    wanted = INDEX_SETTINGS + PROXY_SETTINGS
    settings = {
        name: value for name, value in os.environ.items() if name.upper().startswith(wanted)
    }
    run(sys.executable, "-m", "pip", *arguments, cwd=cwd, env=scratch_env(Path.home(), **settings))


def wheel(folder):
    pip("wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("shunt_trio-*.whl"))


def git_url(folder):
    """A repository of the files as they are now, so that work not yet committed is tested."""
    source = folder / "source"
    shutil.copytree(ROOT / "shunt_trio", source / "shunt_trio")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        run("git", *step.split(), cwd=source, env=scratch_env(folder))
    return f"git+{source.as_uri()}"


@pytest.fixture(params=[wheel, git_url])
def installed(request, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    source = request.param(tmp_path)
    pip("--python", environment / "bin/python", "install", "--no-compile", source, cwd=tmp_path)
    return environment / "bin/shunt"


async def test_an_installed_shunt_serves_a_routed_turn(installed, serve, launch):
    upstream = await serve(Anthropic())
    # A judge needs the packaged prompt, and fitting the packaged catalog.
    judged = configs.tiers(classifier={"target": "judge"})
    config = configs.upstream(upstream.url) + configs.judge(upstream.url) + judged
    shunt = await launch(config, command=[installed])

    answer = await shunt.turn(request("Read", output_config={"effort": "xhigh"}), headers())

    assert answer.status_code == 200
    assert answer.headers["x-gateway-routed-model"] == configs.EFFICIENT
    assert "event: message_stop" in answer.text
    assert upstream.models == [configs.JUDGE, configs.EFFICIENT]
