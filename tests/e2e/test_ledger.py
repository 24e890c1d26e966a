"""The ledger of a real process: kills, a disk that fails, the commands, and other users."""

import json
import os
import random
import sqlite3
import sys
import time
from contextlib import closing, suppress

import httpx
import pytest
import trio

from tests.cli.commands import User, needs_namespaces
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.conversation import headers, history, login, request
from tests.support.process import SHUNT, run_shunt

KILLS = 5  # `make soak` makes many more
STORE = ".local/state/shunt/ledger.sqlite"
NOBODY = 65534


@pytest.fixture
async def upstream(serve):
    return await serve(Anthropic())


def adaptive(upstream, auth="passthrough"):
    return configs.upstream(upstream.url, auth=auth) + configs.tiers("adaptive")


async def rows(home, *options):
    return json.loads(await User(home).shunt("usage", "--json", *options))["rows"]


async def kill_under_load(home, config, seconds):
    """The numbers of turns that were answered: over a second before the kill, and in all."""
    answered = []

    async def work(session):
        with suppress(httpx.TransportError):
            while True:
                (await shunt.turn(request("Read"), headers(session))).raise_for_status()
                answered.append(time.monotonic())

    async with run_shunt(home, config) as shunt, trio.open_nursery() as load:
        for session in "abcd":
            load.start_soon(work, session)
        await trio.sleep(seconds)
        shunt.process.kill()
        killed_at = time.monotonic()
    return sum(at < killed_at - 1 for at in answered), len(answered)


async def test_a_kill_loses_at_most_the_last_second(tmp_path, upstream):
    home, rng, stored = tmp_path, random.Random(1), 0
    for _ in range(KILLS):
        safe, answered = await kill_under_load(home, adaptive(upstream), rng.uniform(0.2, 1.8))
        upstream.seen.clear()
        before, stored = stored, sum(row["turns"] for row in await rows(home))
        assert safe <= stored - before <= answered + 4
    with closing(sqlite3.connect(home / STORE)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert stored > 0


async def test_usage_equals_the_bill_across_restarts_and_nothing_private_is_stored(
    tmp_path, upstream
):
    billing, (said, fields) = upstream.handler.billing, login()
    said = {name: value for name, value in (headers("subscriber") | said).items() if value}
    for project, notation in (("api", ""), ("it's <b>", "Bash! Bash!")):
        async with run_shunt(tmp_path, adaptive(upstream)) as shunt:
            session = f"{len(project):08}-PLANTED"
            hook = {"session_id": session, "cwd": f"/PLANTED/{project}", "prompt": "PLANTED"}
            await shunt.http.post("/hooks", json=hook)
            await shunt.http.post("/statusline", json=hook | {"session_name": "PLANTED"})
            own = headers(session) | {"x-api-key": "PLANTED"}
            await shunt.turn(request(history(notation, "PLANTED")), own)
            await shunt.turn(request(**fields), said)
    paid, used = (sum(charge.dollars for charge in billing.charges[at::2]) for at in (0, 1))
    for by in ("day", "project", "model", "session"):
        found = await rows(tmp_path, "--by", by, "--since", "1h")
        sums = [sum(row[name] for row in found) for name in ("turns", "paid", "subscription")]
        assert sums == pytest.approx([4, paid, used])
    assert {row["key"] for row in found} == {"api 00000003", "it's <b> 00000008", "subscrib"}
    assert "it's <b>" in await User(tmp_path).shunt("usage", "--by", "project")
    stored = b"".join(path.read_bytes() for path in (tmp_path / STORE).parent.iterdir())
    assert b"PLANTED" not in stored and b"dummy" not in stored


async def test_usage_without_a_store_makes_none_and_a_damaged_one_is_named(tmp_path):
    user = User(tmp_path)
    assert (await rows(tmp_path), user.files()) == ([], {})
    user.write(tmp_path / STORE, "not SQLite " * 100)
    assert "ledger.sqlite: file is not a database" in await user.refusal("usage")


@needs_namespaces
@pytest.mark.parametrize(
    ("options", "why"), [("size=96k", "disk is full"), ("ro", "Read-only file system")]
)
async def test_a_disk_that_takes_nothing_more_stops_no_turn(tmp_path, upstream, options, why):
    mount = f'mkdir -p .local && mount -t tmpfs -o {options} none .local && exec "$@"'
    command = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *SHUNT)
    async with run_shunt(tmp_path, adaptive(upstream), command=command) as shunt:
        for session in map(str, range(200)):
            assert (await shunt.turn(request(), headers(session))).status_code == 200
        await shunt.logged(f"{why}; the ledger is in memory only")
        assert (await shunt.status())["turns"] == 200


@needs_namespaces
@pytest.mark.parametrize("was_killed", [False, True], ids=["after a stop", "after a kill"])
@pytest.mark.parametrize(
    "trouble",
    [
        "mount -t tmpfs -o size=1m none .local && cp -a kept/. .local"
        " && (cat /dev/zero >.local/filler 2>/dev/null || true)",
        "mount --bind -o ro kept .local",
    ],
    ids=["full", "read-only"],
)
async def test_a_disk_that_takes_nothing_more_still_gives_the_budget_and_usage(
    tmp_path, upstream, trouble, was_killed
):
    config = configs.table("[budget]", day=0.0001) + adaptive(upstream)
    async with run_shunt(tmp_path, config) as shunt:
        assert (await shunt.turn(request(), headers())).status_code == 200
        if was_killed:
            while not await rows(tmp_path):  # noqa: ASYNC110
                await trio.sleep(0.1)
            shunt.process.kill()
    (tmp_path / ".local").rename(tmp_path / "kept")
    script = f'mkdir -p .local && {trouble} && exec "$@"'
    command = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *SHUNT)
    async with run_shunt(tmp_path, config, command=command) as shunt:
        assert (await shunt.turn(request(), headers())).status_code == 402
    [day] = json.loads(await User(tmp_path).shunt("usage", "--json", command=command))["rows"]
    assert day["paid"] == pytest.approx(upstream.handler.billing.total)


async def test_a_stop_waits_for_another_process_to_unlock_the_ledger(tmp_path, upstream):
    async with run_shunt(tmp_path, adaptive(upstream)) as shunt:
        await shunt.turn(request(), headers())
        while not await rows(tmp_path):  # noqa: ASYNC110
            await trio.sleep(0.1)
        with closing(sqlite3.connect(tmp_path / STORE, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            for _ in range(5):
                await shunt.turn(request(), headers())
            shunt.process.terminate()
            await trio.sleep(2.5)
        await shunt.process.wait()
    assert [day["turns"] for day in await rows(tmp_path)] == [6]


async def test_a_stop_that_finds_the_ledger_locked_to_the_end_logs_what_was_lost(
    tmp_path, upstream
):
    config = configs.table("[server]", shutdown_timeout_seconds=1) + adaptive(upstream)
    async with run_shunt(tmp_path, config) as shunt:
        with closing(sqlite3.connect(tmp_path / STORE, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            for _ in range(5):
                await shunt.turn(request(), headers())
            shunt.process.terminate()
            await shunt.logged("the ledger has lost 5 turns")


async def test_shunt_pin_finds_the_session_of_its_client_or_of_its_folder(tmp_path, upstream):
    user = User(tmp_path)
    async with run_shunt(tmp_path, adaptive(upstream)) as shunt:
        pin = ("pin", "--bind", shunt.url.removeprefix("http://"))
        assert "no session matches this folder" in await user.refusal(*pin, "capable")
        await shunt.http.post("/hooks", json={"session_id": "here", "cwd": str(tmp_path)})
        assert "pinned to Opus for 30m" in await user.shunt(*pin, "capable", "--for", "30m")
        await user.shunt(*pin, "efficient", env={"CLAUDE_CODE_SESSION_ID": "inside"})
        for session in ("here", "inside"):
            await shunt.turn(request("Bash! Bash!" * (session == "inside")), headers(session))
    assert upstream.models == [configs.CAPABLE, configs.EFFICIENT]


_ASK = """
import http.client, json, os, sys
import encodings.idna
os.setuid(int(sys.argv[1]))
for method, path, model in json.loads(sys.argv[3]):
    connection = http.client.HTTPConnection(sys.argv[2])
    body = {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi."}]}
    connection.request(method, path, json.dumps(body), {"x-api-key": "own"})
    print(connection.getresponse().status)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
@pytest.mark.parametrize(("uid", "status"), [(0, 200), (NOBODY, 403)])
async def test_another_user_may_use_only_a_credential_of_their_own(launch, upstream, uid, status):
    keyed = configs.judge(upstream.url)
    shunt = await launch(adaptive(upstream) + keyed)
    guarded = [("POST", "/v1/messages", "judge"), ("GET", "/status", ""), ("POST", "/hooks", "")]
    asked = json.dumps([("POST", "/v1/messages", "claude-auto"), *guarded])
    command = [sys.executable, "-c", _ASK, str(uid), shunt.url.removeprefix("http://"), asked]
    done = await trio.run_process(command, capture_stdout=True, env={})
    assert list(map(int, done.stdout.split())) == [200, *[status] * len(guarded)]
    assert len(upstream.seen) == 1 + (status == 200)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
@pytest.mark.parametrize(("uid", "status"), [(0, 402), (NOBODY, 200)])
async def test_the_budget_holds_for_its_owner_without_a_token(launch, upstream, uid, status):
    config = adaptive(upstream) + "[server.auth]\n" + configs.table("[budget]", day=0)
    shunt = await launch(config, env={"SHUNT_CLIENT_TOKENS": "me:gateway-token"})
    asked = json.dumps([("POST", "/v1/messages", "claude-auto")])
    command = [sys.executable, "-c", _ASK, str(uid), shunt.url.removeprefix("http://"), asked]
    assert int((await trio.run_process(command, capture_stdout=True, env={})).stdout) == status
