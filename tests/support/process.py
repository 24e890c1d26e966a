"""A real `shunt` process, with a scratch home and none of this machine's environment."""

import os
import random
import re
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import trio

from tests.support import warm_start

SHUNT = (warm_start.SCRIPT,)
PATIENCE = 30  # seconds; only a failing test waits this long


def scratch_env(home, **more):
    return {"PATH": os.defpath, "HOME": str(home), "LANG": "C.UTF-8"} | more


def unused_port():
    """A free port below the range that the system hands out, so no other test's mock takes it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def detached_gateways(home):
    """The ids of the live processes that were started as detached gateways with this HOME."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
            is_detached = any(each.startswith(b"SHUNT_DETACHED_SOCKET=") for each in variables)
            if is_detached and b"HOME=" + bytes(home) in variables:
                found.append(int(folder.name))
    return found


def end_detached_gateways(home):
    """Kills those that a test has started, since they would outlive the test run."""
    for pid in detached_gateways(home):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Shunt:
    def __init__(self, process, config_path):
        self.process, self.pid, self.config_path = process, process.pid, config_path
        self.url = self.http = None  # `http` is an httpx.AsyncClient with `url` as its base
        self.log = []
        self._logged = trio.Event()
        self._has_ended = False

    async def _read_log(self):
        rest = b""
        async for data in self.process.stdout:
            *lines, rest = (rest + data).split(b"\n")
            self.log += [line.decode() for line in lines]
            self._logged.set()
            self._logged = trio.Event()
        self._has_ended = True
        self._logged.set()

    async def logged(self, pattern, after=0):
        """Waits for a line of `log[after:]` that the regex is found in, and gives the match."""
        with trio.move_on_after(PATIENCE):
            while after < len(self.log) or not self._has_ended:
                if after >= len(self.log):
                    await self._logged.wait()
                elif found := re.search(pattern, self.log[after]):
                    return found
                else:
                    after += 1
        raise AssertionError("\n".join([f"shunt never logged {pattern!r}:", *self.log]))

    async def turn(self, body, headers=None):
        return await self.http.post("/v1/messages?beta=true", json=body, headers=headers)

    async def status(self):
        return (await self.http.get("/status")).raise_for_status().json()


@asynccontextmanager
async def run_shunt(home, config, env=None, command=SHUNT):
    """`config` is text, or the Path of a file that is already there."""
    path = config if isinstance(config, Path) else home / "shunt.toml"
    if path is not config:
        path.write_text(config)
    process = await warm_start.open_process(
        [*command, "run", "--config", str(path), "--bind", "127.0.0.1:0"],
        stderr=subprocess.STDOUT,
        cwd=home,
        env=scratch_env(home, **env or {}),
    )
    shunt = Shunt(process, path)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(shunt._read_log)
            shunt.url = (await shunt.logged(r"listening on (http://\S+)"))[1]
            async with httpx.AsyncClient(
                base_url=shunt.url,
                trust_env=False,
                verify=False,  # there is no TLS here, and loading certificates is slow
                timeout=PATIENCE,
                limits=httpx.Limits(max_connections=None),
            ) as shunt.http:
                yield shunt
            nursery.cancel_scope.cancel()
    finally:
        # Not a kill at first: a launcher such as the single binary's has a child to pass it to.
        process.terminate()
        with trio.move_on_after(2, shield=True):
            await process.wait()
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()
