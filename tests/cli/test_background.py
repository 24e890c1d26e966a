"""A gateway in the background: how `shunt claude` starts it, and `stop`, `restart` and `log`."""

import json
import os
import resource
import signal
import socket
import subprocess
import tempfile
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
import trio

from shunt_trio import __version__
from shunt_trio.report import log_file
from tests.cli.commands import BINARY, needs_binary, patched
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import frames, message
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE, SHUNT, detached_gateways, scratch_env, unused_port
from tests.support.upstream import sse_answer

KEYED = {"mode": "api_key", "env": "WORK_KEY", "header": "x_api_key"}
FIRST, *REST = frames(message(model="claude-auto"))


# As releases before 0.3.0 do, it knows no /stop.
OLDER = patched(
    "import shunt_trio",
    "shunt_trio.__version__ = '0.2.0'",
    "from shunt_trio.server.app import ENDPOINTS",
    "del ENDPOINTS['/stop']",
    "import sys",
    "del sys.argv[1]",
)


class Workstation:
    """A user whose config names a free port, and an upstream that can hold an answer back."""

    def __init__(self, user):
        self.user, self.go_on = user, trio.Event()
        self.port = unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = user.home / f".local/state/shunt/gateway-{self.port}.log"
        self.env = user.stand_in_for_claude()
        self.http = httpx.AsyncClient(
            base_url=self.url, trust_env=False, verify=False, timeout=PATIENCE
        )

    def answer(self, seen):
        is_slow = seen.headers["x-claude-code-session-id"] == "slow-session"
        return sse_answer([FIRST, self.go_on, *REST]) if is_slow else "ok"

    def configure(self, auth="passthrough", **server):
        text = configs.table("[server]", bind=f"127.0.0.1:{self.port}", **server)
        text += configs.upstream(self.upstream.url, auth=auth) + configs.tiers()
        self.user.write(self.user.config, text)

    async def claude(self, command=SHUNT, **env):
        done = await self.user.run(*command, "claude", env=self.env | env)
        assert done.returncode == 0, done.stderr
        return done

    async def turn(self):
        return await self.http.post("/v1/messages", json=request(), headers=headers())

    def slow_turn(self):
        sent = headers("slow-session")
        return self.http.stream("POST", "/v1/messages", json=request(), headers=sent)

    async def started_at(self):
        return (await self.http.get("/status")).json()["started_at"]

    @asynccontextmanager
    async def running(self, *command, until, **env):
        """Gives the command's process once its output holds `until`."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "check": False}
        run = partial(trio.run_process, command, env=scratch_env(self.user.home, **env), **options)
        with trio.fail_after(2 * PATIENCE):
            async with trio.open_nursery() as nursery:
                process, said = await nursery.start(run), b""
                while until.encode() not in said:
                    more = await process.stdout.receive_some()
                    assert more, said
                    said += more
                yield process
                nursery.cancel_scope.cancel()


@pytest.fixture
async def station(user, serve):
    station = Workstation(user)
    station.upstream = await serve(Anthropic(station.answer))
    station.configure()
    async with station.http:
        yield station


async def test_launchers_that_start_together_leave_one_gateway_in_a_session_of_its_own(station):
    said = []

    async def launch():
        done = await station.claude()
        assert json.loads(done.stdout)[1]["ANTHROPIC_BASE_URL"] == station.url
        said.extend(done.stderr.splitlines())

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(launch)
    assert said == [f"shunt: started a gateway on {station.url}; `shunt stop` ends it"]
    [pid] = detached_gateways(station.user.home)
    assert os.getsid(pid) != os.getsid(0)
    assert (await station.turn()).headers["x-gateway-routed-model"] == configs.EFFICIENT


async def test_it_takes_the_way_to_the_network_from_the_shell_but_keys_only_from_its_file(
    station, deaf_address
):
    user, proxy = station.user, f"http://{deaf_address}"
    station.configure(auth=KEYED)
    user.set_settings({"env": {"HTTP_PROXY": proxy}})
    done = await station.claude(WORK_KEY="dummy", HTTPS_PROXY=proxy, NODE_EXTRA_CA_CERTS="ca.pem")
    assert f"so use {user.variables} for WORK_KEY" in done.stderr
    [pid] = detached_gateways(user.home)
    variables = (await trio.Path(f"/proc/{pid}/environ").read_text()).split("\0")
    kept = {
        f"HTTP_PROXY={proxy}",
        f"HTTPS_PROXY={proxy}",
        f"NODE_EXTRA_CA_CERTS={user.home}/ca.pem",
    }
    assert kept < set(variables) and "WORK_KEY=dummy" not in variables
    user.write(user.variables, "WORK_KEY=from-the-file")
    await station.turn()
    assert station.upstream.seen[-1].headers["x-api-key"] == "from-the-file"


@pytest.mark.parametrize("broken", ["", "[broken"])
async def test_none_is_started_where_the_config_forbids_it(station, broken):
    station.configure(auto_start=False)
    station.user.config.write_text(station.user.config.read_text() + broken)
    line = await station.user.refusal("claude", env=station.env)
    assert f"no gateway answers at {station.url}; start one with `shunt run`" in line


async def test_a_restart_starts_none_where_the_port_may_be_meant_for_a_tunnel(station):
    station.configure(auto_start=False)
    assert "no gateway answers" in await station.user.refusal("restart")


async def test_a_restart_from_inside_the_client_takes_the_shells_proxy_and_not_the_projects(
    station, deaf_address
):
    shells = f"http://{deaf_address}"
    in_client = json.loads((await station.claude(HTTPS_PROXY=shells)).stdout)[1]
    projects = {"HTTPS_PROXY": f"http://project@{deaf_address}", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    await station.user.shunt("restart", env=in_client | projects)
    [pid] = detached_gateways(station.user.home)
    variables = await trio.Path(f"/proc/{pid}/environ").read_text()
    assert f"HTTPS_PROXY={shells}\0" in variables and "NODE_EXTRA_CA_CERTS" not in variables


async def test_it_dumps_no_core_and_obeys_a_signal_whatever_the_shell_had_set(station):
    odd_shell = patched(
        "import resource, signal, sys",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])",
        "resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]]*2)",
    )
    async with station.running(*odd_shell, "run", until="listening") as gateway:
        assert resource.prlimit(gateway.pid, resource.RLIMIT_CORE) == (0, 0)
        gateway.terminate()
        assert await gateway.wait() == 0


async def test_a_gateway_with_another_config_is_not_used_unnoticed(station):
    user, other = station.user, station.user.home / "a\u00a0b/shunt.toml"
    user.write(other, user.config.read_text())
    await station.claude()
    line = await user.refusal("claude", "--config", other, env=station.env)
    assert f"uses {user.config}, and not" in line and "`shunt restart --config" in line
    await user.shunt("restart", "--config", other)
    await user.shunt("restart")  # it finds that file again, despite the folder's name
    assert (await station.claude(SHUNT_CONFIG=str(other))).stderr == ""
    assert f"and not {user.config}" in (await station.claude()).stderr


async def test_a_gateway_that_cannot_start_gives_its_own_reason(station):
    station.configure(keep_worm=True)
    done = await station.user.run(*SHUNT, "claude", env=station.env)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"did not start: {station.user.config}: line 3: server.keep_worm: unk" in done.stderr


async def test_stop_lets_a_turn_finish_and_returns_when_the_port_is_free(station):
    await station.claude()
    async with (
        station.slow_turn() as answer,
        station.running(*SHUNT, "stop", until="waiting for 1 turn") as stop,
    ):
        station.go_on.set()
        assert await answer.aread() == b"".join([FIRST, *REST])
        assert await stop.wait() == 0
    socket.create_server(("127.0.0.1", station.port)).close()
    assert await station.user.shunt("stop") == f"no gateway is running on {station.url}\n"
    assert "status=200" in await station.user.shunt("log")


async def test_a_restart_waits_for_a_running_turn_and_no_other_turn_fails(station):
    async def keep_working():
        while True:
            assert "message_stop" in (await station.turn()).text
            await trio.sleep(0.3)

    await station.claude()
    before = await station.started_at()
    async with (
        station.slow_turn() as answer,
        station.running(*SHUNT, "restart", until="waiting for 1 turn") as restart,
        trio.open_nursery() as work,
    ):
        assert (await station.turn()).status_code == 200
        assert await station.started_at() == before
        work.start_soon(keep_working)
        station.go_on.set()
        assert await answer.aread() == b"".join([FIRST, *REST])
        assert await restart.wait() == 0
        work.cancel_scope.cancel()
    assert await station.started_at() > before


async def test_a_turn_that_slips_in_as_a_restart_begins_makes_it_wait_again(station):
    longer_last_call = ("import shunt_trio.server.client_socket as c", "c.LAST_CALL_SECONDS = 2")
    async with station.running(*patched(*longer_last_call), "run", until="listening") as gateway:
        before = await station.started_at()  # this leaves a connection open
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as command:
            command.bind(f"{folder}/reply")
            command.listen()
            await station.http.post("/stop", json={"when": "idle", "reply_to": f"{folder}/reply"})
            await trio.sleep(0.1)
            async with station.slow_turn() as answer:
                assert await station.started_at() == before  # it accepts connections again
                station.go_on.set()
                assert await answer.aread() == b"".join([FIRST, *REST])
            assert await gateway.wait() == 0


async def test_an_interrupted_restart_is_forgotten_and_one_that_cannot_wait_ends_the_turn(station):
    await station.claude()
    before = await station.started_at()
    async with station.slow_turn() as answer:
        async with station.running(*SHUNT, "restart", until="waiting for") as restart:
            restart.terminate()
            await restart.wait()
        station.go_on.set()
        await answer.aread()
    await trio.sleep(0.5)
    assert await station.started_at() == before

    station.go_on = trio.Event()
    async with (
        station.slow_turn() as answer,
        station.running(*SHUNT, "restart", until="waiting for") as earlier,
    ):
        assert "restarted the gateway" in await station.user.shunt("restart", "--now")
        assert b"overloaded_error" in await answer.aread()
        assert await earlier.wait() == 1
    assert await station.started_at() > before


async def test_a_restart_that_is_interrupted_too_late_still_starts_the_next_gateway(station):
    slow_to_end = patched("import atexit, time", "atexit.register(time.sleep, 1.5)")
    async with (
        station.running(*slow_to_end, "run", until="listening") as gateway,
        station.running(*SHUNT, "restart", until="") as restart,
    ):
        while b"stopping" not in await gateway.stdout.receive_some():
            pass
        await trio.sleep(0.5)
        restart.send_signal(signal.SIGHUP)
        assert await restart.wait() == 0
    assert (await station.turn()).status_code == 200


async def test_stop_works_with_a_long_temporary_folder_and_names_a_process_that_hangs(station):
    impatient = patched("from shunt_trio.cli import access", "access.TIMEOUT_SECONDS = 0.1")
    await station.claude()
    [pid] = detached_gateways(station.user.home)
    os.kill(pid, signal.SIGSTOP)
    for verb in ("stop", "restart"):
        assert f"`kill -9 {pid}`" in (await station.user.run(*impatient, verb)).stderr
    os.kill(pid, signal.SIGCONT)
    temporary = station.user.home / ("long" * 30)
    temporary.mkdir()
    assert "stopped" in await station.user.shunt("stop", env={"TMPDIR": str(temporary)})


async def test_a_restart_leaves_a_gateway_alone_if_the_next_one_could_not_do_its_work(station):
    station.configure(auth=KEYED)
    async with station.running(*SHUNT, "run", until="listening", WORK_KEY="dummy"):
        done = await station.user.run(*SHUNT, "restart")
        assert done.returncode == 1 and "WORK_KEY is not set" in done.stderr
        station.configure(keep_worm=True)
        done = await station.user.run(*SHUNT, "restart")
        assert done.returncode == 1 and "server.keep_worm" in done.stderr
        assert (await station.turn()).status_code == 200


async def test_a_restart_keeps_the_config_that_the_gateway_was_started_with(station, launch):
    shunt = await launch(configs.tiers(id="mine"))
    await station.user.shunt("restart", "--bind", shunt.url.removeprefix("http://"))
    assert await shunt.process.wait() == 0
    assert (await shunt.status())["pinnable_models"] == ["mine"]


async def test_a_gateway_of_an_older_version_is_pointed_out_and_replaced(station):
    async with station.running(*OLDER, "shunt", "run", until="listening") as older:
        warning = (await station.user.run(*SHUNT, "status")).stderr
        assert "gateway is version 0.2.0" in warning and "`shunt restart`" in warning
        async with (
            station.slow_turn() as answer,
            station.running(*SHUNT, "restart", until="waiting for 1 turn") as restart,
        ):
            station.go_on.set()
            assert await answer.aread() == b"".join([FIRST, *REST])
            assert (await restart.wait(), await older.wait()) == (0, 0)
    assert (await station.http.get("/health")).json()["version"] == __version__


async def test_a_restart_says_when_the_service_runs_another_installation(station):
    user, newer = station.user, patched("import shunt_trio", "shunt_trio.__version__ = '9.0'")
    await station.claude()
    await user.shunt("service", "install")
    # In place of systemd, this starts a gateway of the present version.
    script = f'#!/bin/sh\nrm -r "{user.units}"\nexec "{SHUNT[0]}" restart\n'
    user.write(user.home / "bin/systemctl", script, 0o755)
    done = await user.run(*newer, "restart", env=station.env)
    assert f"as version {__version__}" in done.stdout
    assert "`shunt service install --force`" in done.stderr


async def test_another_program_on_the_port_is_not_stopped(station):
    async with station.running(*OLDER, "tunnel", "run", until="listening") as other:
        done = await station.user.run(*SHUNT, "stop")
        assert (done.returncode, other.returncode) == (1, None)
        assert "its process was not found" in done.stderr


async def test_a_projects_tier_is_set_before_any_session_and_outlives_a_restart(station):
    user, folder = station.user, station.user.home / "a\u00a0b\u3000c\u200dd"
    (folder / "src").mkdir(parents=True)
    station.configure(ledger=False)
    done = await user.run(*SHUNT, "pin", "capable", "--project", cwd=folder)
    assert "pinned to capable" in done.stdout
    await user.shunt("restart")
    await station.http.post("/hooks", json={"session_id": "session-1", "cwd": str(folder / "src")})
    assert (await station.turn()).headers["x-gateway-routed-model"] == configs.CAPABLE
    assert f"project  {user.home}/abcd is pinned to capable" in await user.shunt("status")
    assert [path.name for path in folder.iterdir()] == ["src"]

    done = await user.run(*SHUNT, "pin", "efficient", cwd=folder / "src")
    assert done.returncode == 0, done.stderr
    assert (await station.turn()).headers["x-gateway-routed-model"] == configs.EFFICIENT
    refused = await user.run(*SHUNT, "pin", "auto", "--project", "--for", "1h")
    assert "takes no SESSION or --for" in refused.stderr


async def test_the_log_is_private_and_bounded_and_can_be_followed(station):
    station.user.write(station.log, "an old line\n" * (log_file.MAX_BYTES // 12 + 1), 0o600)
    await station.claude()
    async with station.running(*SHUNT, "log", "-f", until="listening on") as follower:
        await station.turn()
        assert b"status=200" in await follower.stdout.receive_some()
    assert station.log.stat().st_size < 10_000
    assert station.log.stat().st_mode & 0o777 == 0o600
    assert len(list(station.log.parent.glob("gateway-*"))) == 2


async def test_with_the_units_installed_systemd_does_the_work(station):
    user = station.user
    await user.shunt("service", "install")
    for program in ("systemctl", "journalctl"):
        script = f'#!/bin/sh\necho {program} "$@" >>"$HOME/asked"\n'
        user.write(user.home / "bin" / program, script, 0o755)
    for verb in ("claude", "stop", "log"):
        await user.run(*SHUNT, verb, env=station.env)
    assert (user.home / "asked").read_text().splitlines() == [
        "systemctl --user start shunt.socket shunt.service",
        "systemctl --user stop shunt.socket shunt.service",
        "journalctl --user-unit shunt.service --no-pager --lines 200",
    ]
    assert detached_gateways(user.home) == []


async def test_handing_over_to_the_service_warns_of_a_proxy_and_moves_the_units_to_the_port(
    station, deaf_address
):
    user = station.user
    await station.claude()
    done = await user.run(*SHUNT, "service", "install", env={"https_proxy": deaf_address})
    assert "the service will not see HTTPS_PROXY" in done.stderr
    user.write(user.home / "bin/systemctl", '#!/bin/sh\necho "$@" >>"$HOME/asked"\n', 0o755)
    await user.run(*SHUNT, "restart", env=station.env)
    assert (user.home / "asked").read_text() == "--user restart shunt.socket shunt.service\n"


@needs_binary
async def test_the_binary_outlives_a_sweep_of_the_temporary_folder(station, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    await station.claude(BINARY, TMPDIR=str(temporary))
    assert list(temporary.iterdir()) == []  # so a sweep finds nothing of the gateway's
    assert "<script" in (await station.http.get("/ui")).text
    await station.user.shunt("restart", command=BINARY)
    assert (await station.turn()).status_code == 200
    await station.user.shunt("stop", command=BINARY)
    socket.create_server(("127.0.0.1", station.port)).close()
