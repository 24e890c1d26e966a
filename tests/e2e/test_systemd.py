"""The package and the binary under systemd's protocols, with the test as the service manager."""

import os
import signal
import socket
import time
from contextlib import asynccontextmanager, suppress
from functools import partial

import httpx
import pytest
import trio

from tests.cli.commands import BINARY, User, needs, needs_binary
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import frames, message
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE, SHUNT, scratch_env
from tests.support.upstream import sse_answer

pytestmark = needs("systemd-socket-activate")

# Hands the socket on stdin to systemd-socket-activate, which waits for a client and executes shunt.
HAND_OVER = """export LISTEN_FDS=1 LISTEN_PID=$$
exec systemd-socket-activate -E WATCHDOG_PID=$$ "$@" 3<&0 </dev/null"""


class Manager:
    def __init__(self, home, command, listener, notices):
        self.config, self.journal = home / "shunt.toml", home / "journal"
        port = listener.getsockname()[1] if listener.family == socket.AF_INET else 0
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.AsyncClient(
            base_url=self.url,
            trust_env=False,
            timeout=PATIENCE,
            limits=httpx.Limits(max_keepalive_connections=0),
        )
        self._home, self._command = home, command
        self._listener, self._notices = listener, notices

    @asynccontextmanager
    async def service(self):
        with self.journal.open("ab") as journal:
            stream = os.fstat(journal.fileno())
            variables = [
                f"--setenv=NOTIFY_SOCKET={self._home / 'notify'}",
                "--setenv=WATCHDOG_USEC=150000",
                f"--setenv=JOURNAL_STREAM={stream.st_dev}:{stream.st_ino}",
                f"--setenv=TMPDIR={self._home}",
            ]
            activate = ["sh", "-c", HAND_OVER, "sh", *variables]
            process = await trio.lowlevel.open_process(
                [*activate, *self._command, "run", "--config", self.config],
                stdin=self._listener,
                stderr=journal,
                env=scratch_env(self._home, SYSTEMD_LOG_LEVEL="warning"),
                start_new_session=True,
            )
        try:
            with trio.fail_after(PATIENCE):
                yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with trio.CancelScope(shield=True):
                    await process.wait()

    async def receive(self):
        lines = (await self._notices.recv(4096)).decode().split("\n")
        return dict(line.split("=", 1) for line in lines)

    async def notice(self):
        """The next one that is not for the watchdog."""
        while (notice := await self.receive()) == {"WATCHDOG": "1"}:
            pass
        return notice


@pytest.fixture(
    params=[
        pytest.param(SHUNT, id="package"),
        pytest.param(BINARY, id="binary", marks=needs_binary),
    ]
)
def manage(request, tmp_path):
    command = request.param

    @asynccontextmanager
    async def manage(config, listener=None):
        with (
            listener or socket.create_server(("127.0.0.1", 0)) as listener,
            trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
        ):
            await notices.bind(str(tmp_path / "notify"))
            manager = Manager(tmp_path, command, listener, notices)
            manager.config.write_text(config)
            async with manager.http:
                yield manager

    return manage


async def test_notices_follow_a_start_reloads_a_refusal_and_a_stop(manage):
    async with manage(configs.tiers()) as manager, manager.service() as process:
        await manager.http.get("/health")
        ready = {"READY": "1", "STATUS": f"listening on {manager.url.removeprefix('http://')}"}
        assert await manager.notice() == ready
        assert [await manager.receive() for _ in range(3)] == [{"WATCHDOG": "1"}] * 3

        asked_at = time.monotonic_ns() // 1000
        process.send_signal(signal.SIGHUP)
        reloading = await manager.notice()
        assert reloading["RELOADING"] == "1"
        assert asked_at <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        assert await manager.notice() == ready

        manager.config.write_text("oops")
        assert "RELOADING" in await manager.notice()
        refused = await manager.notice()
        assert refused["READY"] == "1"
        assert "config refused" in refused["STATUS"]

        process.terminate()
        assert await manager.notice() == {"STOPPING": "1"}
        assert await process.wait() == 0
    lines = manager.journal.read_text().splitlines()
    assert {line[:3] for line in lines} == {"<6>", "<4>", "<3>"}
    assert any(line.startswith("<3>config refused") for line in lines)


async def test_sigterm_to_the_whole_group_lets_a_stream_finish(manage, serve):
    go_on, (first, *rest) = trio.Event(), frames(message())
    upstream = await serve(Anthropic(lambda seen: sse_answer([first, go_on, 0.3, *rest])))
    body = request(model=configs.EFFICIENT)
    async with (
        manage(configs.upstream(upstream.url)) as manager,
        manager.service() as process,
        manager.http.stream("POST", "/v1/messages", json=body, headers=headers()) as response,
    ):
        assert "READY" in await manager.notice()
        os.killpg(process.pid, signal.SIGTERM)
        assert await manager.notice() == {"STOPPING": "1"}
        go_on.set()
        assert await response.aread() == b"".join([first, *rest])
        assert await process.wait() == 0
    assert not list(manager.config.parent.glob("_MEI*"))


async def test_no_connection_is_refused_across_restarts(manage):
    lives = set()

    async def keep_asking():
        while True:
            lives.add((await manager.http.get("/status")).json()["started_at"])

    async with manage("") as manager, trio.open_nursery() as clients:
        for _ in range(4):
            clients.start_soon(keep_asking)
        for life in (1, 2, 3):
            async with manager.service() as process:
                while len(lives) < life:
                    await manager.receive()
                process.terminate()
                assert await process.wait() == 0
        clients.cancel_scope.cancel()
    assert len(lives) == 3


async def test_shunt_restart_ends_the_service_when_it_is_idle_and_has_systemd_start_it(
    manage, tmp_path
):
    user = User(tmp_path)
    user.write(tmp_path / "bin/systemctl", '#!/bin/sh\necho "$@" >>"$HOME/asked"\n', 0o755)
    env = {"PATH": str(tmp_path / "bin")}
    async with manage("") as manager, trio.open_nursery() as nursery:
        bind = ("--bind", manager.url.removeprefix("http://"))
        await user.shunt("service", "install", *bind)

        async def restart():
            assert "restarted the gateway" in await user.shunt("restart", *bind, env=env)
            nursery.cancel_scope.cancel()

        nursery.start_soon(restart)
        async with manager.service() as first:
            assert await first.wait() == 0
        async with manager.service():
            await trio.sleep_forever()
    assert (tmp_path / "asked").read_text() == "--user start shunt.socket shunt.service\n"


async def test_a_socket_that_is_not_tcp_is_refused(manage, tmp_path):
    path = str(tmp_path / "listen")
    listener = socket.create_server(path, family=socket.AF_UNIX)
    async with (
        manage("", listener) as manager,
        manager.service() as process,
        await trio.open_unix_socket(path),
    ):
        assert await process.wait() == 1
        why = "cannot start: the socket unit must listen on a TCP address"
        assert await manager.notice() == {"STATUS": why}
    assert manager.journal.read_text() == f"<3>{why}\n"


async def test_an_inherited_socket_beyond_loopback_needs_a_token(manage):
    # The kernel keeps it to this machine, though its address says otherwise.
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    listener.bind(("0.0.0.0", 0))
    listener.listen()
    async with manage("", listener) as manager, manager.service():
        answer = await manager.http.post("/v1/messages", json=request(), headers=headers())
    assert answer.status_code == 424
    assert "server.auth: missing" in answer.json()["error"]["message"]


async def test_a_broken_config_is_shown_on_each_turn_and_the_first_after_its_repair_is_served(
    manage, serve
):
    upstream = await serve(Anthropic())
    good = configs.upstream(upstream.url) + configs.tiers()
    async with manage(f"[server]\nkeep_worm = true\n{good}") as manager, manager.service():
        turn = partial(manager.http.post, "/v1/messages", json=request(), headers=headers())
        fault = f"{manager.config}: line 2: server.keep_worm: unknown key"
        refused = await turn()
        assert fault in refused.json()["error"]["message"]
        assert (refused.headers["x-should-retry"], upstream.seen) == ("false", [])
        notice = await manager.notice()
        assert notice["READY"] == "1" and fault in notice["STATUS"]
        assert await manager.receive() == {"WATCHDOG": "1"}
        assert fault in (await manager.http.post("/statusline", json={})).text
        assert (await manager.http.post("/hooks", json={})).json() == {}

        manager.config.write_text(good)
        assert "message_stop" in (await turn()).text


async def test_a_gateway_that_waits_for_its_config_survives_a_reload_and_stops_cleanly(manage):
    async with manage("oops") as manager, manager.service() as process:
        await manager.http.get("/health")
        process.send_signal(signal.SIGHUP)
        assert "line 1" in (await manager.http.get("/health")).text
        process.terminate()
        assert await process.wait() == 0
