"""Reloads the config whenever its file is saved.

A bad config is refused, and the last good one goes on.

The files are looked at before each request, which waits for an edit that it finds. So the watch,
which finds an edit while no request comes, can be slow and leave an idle machine in peace.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import aclosing
from pathlib import Path

import trio
import watchfiles
from msgspec.structs import replace

from shunt_trio.config.checks import check_exposure
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location
from shunt_trio.config.resolved import Config
from shunt_trio.config.schema import File, Server
from shunt_trio.prefill.predictors import Predictors, load_predictors
from shunt_trio.report.log import log
from shunt_trio.server import faults
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.systemd import Supervisor
from shunt_trio.text import printable

QUIET_SECONDS = 0.1  # an editor may save in several steps
MAX_WAIT_SECONDS = 0.5  # a request waits this long for a reload, and then uses the old config
WAKE_SECONDS = 0.8  # watchfiles wakes this often, and reports a change the second time
SURVEY_SECONDS = 8  # a link, or a folder further up, can be swapped without any event


class Reloader:
    """Watches the config and its `.env` file, and puts each valid edit in force."""

    def __init__(
        self, gateway: Gateway, location: Location, supervisor: Supervisor, revision: object = None
    ) -> None:
        """Watch `location`. `revision` is its revision from before the config was read."""
        self._revision = revision
        self._caught_up: trio.Event | None = None  # while an edit is being taken up
        self._worth_waiting_until = 0.0
        self._gateway = gateway
        self._location = location
        self._supervisor = supervisor
        self._wait = trio.CancelScope()
        self._is_demanded = False
        gateway.config_status.path = printable(str(location.path), 4096)
        gateway.config_status.url = location.path.absolute().as_uri()
        gateway.config_status.built_in = location.is_built_in

    def demand(self) -> None:
        """Ask for a reload now, even if the files have not changed."""
        self._is_demanded = True
        self._wait.deadline = trio.current_time()

    def announce(self) -> None:
        """Tell systemd that the gateway is ready, and whether the last edit was refused."""
        error = self._gateway.config_status.error
        refused = f"; config refused: {error.splitlines()[0]}" if error else ""
        self._supervisor.ready(f"listening on {self._gateway.listening}{refused}")

    async def run(self) -> None:
        """Watch the files, and reload after each change or demand, until cancelled."""
        self._wait = trio.CancelScope(deadline=self._wait.deadline)  # a fault may have used it up
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, [self._location.path, self._location.env_path], self._look)
            while True:
                with self._wait:
                    await trio.sleep_forever()
                is_demanded, self._is_demanded = self._is_demanded, False
                self._wait = trio.CancelScope()
                if self._look() and not is_demanded:  # it is still being saved
                    continue
                await self._reload(is_demanded=is_demanded)
                if self._caught_up is not None and self._wait.deadline == math.inf:
                    self._caught_up.set()
                    self._caught_up = None

    async def catch_up(self) -> None:
        """If the files have just changed, wait briefly for the reload. Each request calls this."""
        self._look()
        if self._caught_up is not None:
            with trio.move_on_at(self._worth_waiting_until):
                await self._caught_up.wait()

    def _look(self) -> bool:
        """Return whether the files have changed since the last look, and if so plan a reload."""
        revision = self._location.revision()
        if revision == self._revision:
            return False
        self._revision = revision
        now = trio.current_time()
        self._wait.deadline = now + QUIET_SECONDS
        if self._caught_up is None:
            self._caught_up = trio.Event()
            self._worth_waiting_until = now + MAX_WAIT_SECONDS
        return True

    async def _reload(self, *, is_demanded: bool) -> None:
        """Load the config and put it in force, or else log why it is refused."""
        gateway, status = self._gateway, self._gateway.config_status
        try:
            loaded = await trio.to_thread.run_sync(self._load, abandon_on_cancel=True)
            config, predictors, is_built_in = loaded
            runtime = gateway.runtime
            is_new = is_demanded or config != runtime.config or predictors != runtime.predictors
            if is_new:
                gateway.adopt(config, predictors)
        except Exception as error:  # running turns must outlive it, whatever it is
            self._supervisor.reloading()
            status.error = self._explain(error)
            log.error("config refused; the last good one goes on. %s", status.error)
        else:
            status.built_in = is_built_in
            if is_new:
                self._supervisor.reloading()
                status.reloads += 1
                log.info("config reloaded")
            elif status.error:
                log.info("config is good again, and unchanged")
            else:
                return
            status.error = None
        self.announce()

    def _explain(self, error: Exception) -> str:
        """Return the text to show for a failed reload. It never quotes an unexpected error."""
        if not isinstance(error, ConfigError):  # its text may hold a key
            faults.log_fault(error)
            problem = f"a fault in the gateway ({type(error).__name__}) while reading it"
            error = ConfigError(str(self._location.path), problem)
        return "\n".join(printable(line, 2000) for line in str(error).split("\n"))

    def _load(self) -> tuple[Config, Predictors, bool]:
        """Return the config, its local models, and whether it is the built-in one. It blocks.

        A file that is gone or empty is refused, unless it was so before: most likely it is being
        saved.
        """
        gateway, location = self._gateway, self._location
        if not gateway.config_status.built_in:
            location = replace(location, required=True)
        is_built_in = location.is_built_in
        blank = File(server=Server(bind=str(location.bind))) if location.bind else File()
        config = location.load(may_be_empty=gateway.runtime.config.file == blank)
        check_exposure(config, gateway.listening)
        predictors = load_predictors(config, location.path, gateway.runtime.predictors, log.info)
        return config, predictors, is_built_in


def _folders(paths: Iterable[Path]) -> set[Path]:
    """Return the folders to watch for these files. A watch on a file ends at a save by rename."""
    folders = {Path(place).parent for path in paths for place in (path, os.path.realpath(path))}
    return set(filter(os.path.isdir, folders))


async def watch(paths: list[Path], look: Callable[[], object]) -> None:
    """Call `look` whenever the files may have changed. They need not exist, nor their folder."""
    stop = threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_set_when_cancelled, stop)
        while True:
            try:
                await _watch_folders(paths, look, stop)
            except Exception:  # no folder, no watches left, a neighbour's name that is not UTF-8
                await trio.sleep(SURVEY_SECONDS)
            look()


async def _set_when_cancelled(stop: threading.Event) -> None:
    """Set `stop` on cancellation, which does not reach the watch's thread by itself."""
    try:
        await trio.sleep_forever()
    finally:
        stop.set()


async def _watch_folders(
    paths: list[Path], look: Callable[[], object], stop: threading.Event
) -> None:
    """Call `look` at each change in the files' folders. Return if the files move to others."""
    folders = _folders(paths)
    if not folders:
        raise FileNotFoundError
    changes = watchfiles.awatch(
        *folders,
        watch_filter=None,
        recursive=False,
        step=int(WAKE_SECONDS * 1000),
        debounce=0,
        stop_event=stop,  # type: ignore[arg-type]
        rust_timeout=SURVEY_SECONDS * 1000,
        yield_on_timeout=True,
    )
    async with aclosing(changes):
        async for _ in changes:
            look()
            if _folders(paths) != folders:
                return
