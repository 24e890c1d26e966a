"""No credential goes to another user's listener, and no key is spent for another user."""

import json
import os
import socket

import pytest

from shunt_trio.config.owner_secret import OwnerCheck, owner_secret
from shunt_trio.net import peer
from tests.cli.commands import AS_ON_MACOS, patched
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.conversation import headers, request
from tests.support.inprocess import InProcess
from tests.support.upstream import Upstream

NOBODY = 65534
OWNER = "x-shunt-admin-token"
# A command that takes every listener for another user's, unless root's.
AS_SOMEONE_ELSE = patched("import os", "os.geteuid = lambda: 54321")
# The same, with little patience, for a listener that never answers.
IMPATIENT = patched(
    "import os",
    "os.geteuid = lambda: 54321",
    "from shunt_trio.cli import access",
    "access.TIMEOUT_SECONDS = 0.1",
)


@pytest.fixture
def stranger():
    if not peer.is_possible():
        pytest.skip("this system cannot say who listens")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if os.geteuid() == 0:
            os.fchown(listener.fileno(), NOBODY, NOBODY)
        listener.settimeout(5)
        yield listener


def address_of(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def received_by(listener):
    with listener.accept()[0] as connection:
        return connection.recv(4096)


@pytest.mark.parametrize("line", ["claude", "claude --plain", "claude respawn", "status", "stop"])
async def test_another_users_listener_is_refused_and_is_sent_nothing(user, stranger, line):
    user.write(user.config, configs.table("[server]", bind=address_of(stranger)))
    env = user.stand_in_for_claude()
    said = await user.refusal(*line.split(), command=AS_SOMEONE_ELSE, env=env)
    assert "another user of this machine" in said and f"--bind {address_of(stranger)}" in said
    assert received_by(stranger) == b""


async def test_an_address_or_a_token_shows_that_another_users_gateway_is_meant(user, stranger):
    env = user.stand_in_for_claude()
    await user.run(*IMPATIENT, "claude", "--bind", address_of(stranger), env=env)
    assert received_by(stranger).startswith(b"GET /health")
    user.guard("", address_of(stranger))
    await user.run(*IMPATIENT, "claude", env=env)
    assert received_by(stranger).startswith(b"GET /health")


async def test_where_the_system_cannot_say_only_the_owners_commands_spend_the_keys(
    user, launch, upstream
):
    config = configs.upstream(upstream.url) + configs.judge(upstream.url)
    shunt = await launch(config, command=AS_ON_MACOS, env={"HOME": str(user.home)})
    secret = user.home / ".local/state/shunt/owner-secret"
    assert secret.stat().st_mode & 0o777 == 0o600

    for guess in ({}, {OWNER: "shunt-owner-1-wrong"}):
        refused = await shunt.turn(request(model="judge"), headers() | guess)
        assert refused.status_code == 403 and "run `shunt env` again" in refused.text
    assert (await shunt.http.get("/status")).status_code == 403
    assert upstream.seen == []

    bind, env = shunt.url.removeprefix("http://"), user.stand_in_for_claude()
    started = await user.shunt("claude", "--bind", bind, command=AS_ON_MACOS, env=env)
    passed_on = dict([json.loads(started)[1]["ANTHROPIC_CUSTOM_HEADERS"].split(": ")])
    assert (await shunt.turn(request(model="judge"), headers() | passed_on)).status_code == 200
    assert OWNER not in upstream.seen[0].headers
    assert passed_on[OWNER] in await user.shunt("env", "--bind", bind, command=AS_ON_MACOS)
    assert passed_on[OWNER] not in "".join(shunt.log)


async def test_a_secret_that_an_earlier_release_made_is_kept_and_a_damaged_one_is_refused(user):
    secret = user.home / ".local/state/shunt/owner-secret"
    user.write(secret, "shunt-owner-1-sample\r\n", 0o600)
    assert f"{OWNER}: shunt-owner-1-sample'" in await user.shunt("env", command=AS_ON_MACOS)
    secret.write_text("")
    assert "delete it" in await user.refusal("env", command=AS_ON_MACOS)


async def test_a_secret_that_is_made_anew_replaces_the_old_one_in_a_running_gateway(tmp_path):
    environ = {"HOME": str(tmp_path)}
    gateway = InProcess("", Upstream(Anthropic()), owner_secret=OwnerCheck(environ))
    old = owner_secret(environ)
    (tmp_path / ".local/state/shunt/owner-secret").unlink()
    assert (await gateway.get("/status", {OWNER: owner_secret(environ)})).status == 200
    assert (await gateway.get("/status", {OWNER: old})).status == 403


async def test_a_caller_without_the_secret_uses_its_own_key_and_counts_toward_the_budget(tmp_path):
    environ = {"HOME": str(tmp_path)}
    config = configs.upstream("http://up") + configs.table("[budget]", day=5)
    gateway = InProcess(config, Upstream(Anthropic()), owner_secret=OwnerCheck(environ))
    assert (await gateway.turn(request(model=configs.EFFICIENT), headers())).status == 200
    [budget] = (await gateway.get("/status", {OWNER: owner_secret(environ)})).json()["allowances"]
    assert budget["used"] > 0


@pytest.mark.parametrize("path", ["/stop", "/pin"])
async def test_a_token_alone_neither_stops_the_gateway_nor_pins_a_project(path, tmp_path):
    check = OwnerCheck({"HOME": str(tmp_path)})
    tokens = {"SHUNT_CLIENT_TOKENS": "guest:token"}
    gateway = InProcess("[server.auth]", Upstream(Anthropic()), tokens, owner_secret=check)
    body = {"tier": "capable", "folder": "/work", "project": True}
    assert (await gateway.request("POST", path, body, {"x-shunt-token": "token"})).status == 403
