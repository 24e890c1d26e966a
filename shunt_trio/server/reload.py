"""Noticing that the config was saved, however that was done, and taking it up.

A bad config is refused, and the last good one goes on.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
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


class Reloader:
    def __init__(self, gateway: Gateway, location: Location, supervisor: Supervisor) -> None:
        self._gateway = gateway
        self._location = location
        self._supervisor = supervisor
        self._wait = trio.CancelScope()
        self._is_demanded = False
        gateway.config_status.path = printable(str(location.path), 4096)
        gateway.config_status.built_in = location.is_built_in

    def demand(self) -> None:
        """Reload now, even if nothing has changed."""
        self._is_demanded = True
        self._wait.cancel()

    def announce(self) -> None:
        error = self._gateway.config_status.error
        refused = f"; config refused: {error.splitlines()[0]}" if error else ""
        self._supervisor.ready(f"listening on {self._gateway.listening}{refused}")

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, [self._location.path, self._location.env_path], self._changed)
            while True:
                with self._wait:
                    await trio.sleep_forever()
                is_demanded, self._is_demanded = self._is_demanded, False
                self._wait = trio.CancelScope()
                await self._reload(is_demanded=is_demanded)

    def _changed(self) -> None:
        self._wait.deadline = trio.current_time() + QUIET_SECONDS

    async def _reload(self, *, is_demanded: bool) -> None:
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
        if not isinstance(error, ConfigError):  # its text may hold a key
            faults.log_fault(error)
            problem = f"a fault in the gateway ({type(error).__name__}) while reading it"
            error = ConfigError(str(self._location.path), problem)
        return "\n".join(printable(line, 2000) for line in str(error).split("\n"))

    def _load(self) -> tuple[Config, Predictors, bool]:
        """A file that is gone or empty is most likely being saved, unless it was so before."""
        gateway, location = self._gateway, self._location
        if not gateway.config_status.built_in:
            location = replace(location, required=True)
        is_built_in = location.is_built_in
        blank = File(server=Server(bind=str(location.bind))) if location.bind else File()
        config = location.load(may_be_empty=gateway.runtime.config.file == blank)
        check_exposure(config, gateway.listening)
        predictors = load_predictors(config, location.path, gateway.runtime.predictors, log.info)
        return config, predictors, is_built_in


_POLL_MS = 40
# A folder further up, or a link while the watch is being set, can be swapped without any event.
_SURVEY_MS = 120
_MAX_LINKS = 40


def _entries(path: Path, links_left: int = _MAX_LINKS) -> set[Path]:
    """Each name whose change would change what `path` holds: its links, and where they end."""
    reached = Path(path.anchor)
    for index, part in enumerate(path.parts[1:], 2):
        reached = reached.parent if part == ".." else reached / part
        with suppress(OSError):  # it is no link
            rest = (reached.parent / reached.readlink()).joinpath(*path.parts[index:])
            return {reached} | (_entries(rest, links_left - 1) if links_left else set())
        if not os.path.isdir(reached):  # noqa: PTH112 - `is_dir` raises on a locked folder
            break
    return {reached}


def _survey(paths: Iterable[Path]) -> set[tuple[Path, int]]:
    """With the inode of each entry's folder, since a watch dies with the folder it was set on."""
    return {(entry, entry.parent.stat().st_ino) for path in paths for entry in _entries(path)}


async def watch(paths: list[Path], changed: Callable[[], None]) -> None:
    """Returns only if the system will not watch. A file need not exist, nor its folder."""
    stop = threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_set_when_cancelled, stop)
        while True:
            try:
                await _watch_as_laid_out(paths, changed, stop)
            except Exception as error:
                if not _is_passing(error):
                    why = error if isinstance(error, OSError | RuntimeError) else repr(error)
                    log.warning("the config cannot be watched (%s); send SIGHUP to reload it", why)
                    nursery.cancel_scope.cancel()
                    return
                await trio.sleep(_SURVEY_MS / 1000)


def _is_passing(error: Exception) -> bool:
    """Whether to watch again.

    A folder may go while we look at it. A watch that has begun may also fail in the library's own
    thread, and so in a group, as it does on a neighbour whose name is not UTF-8.
    """
    if isinstance(error, ExceptionGroup):
        return error.split((FileNotFoundError, RuntimeError))[1] is None
    return isinstance(error, FileNotFoundError)


async def _set_when_cancelled(stop: threading.Event) -> None:
    """The watch waits in a thread, which a cancellation does not reach."""
    try:
        await trio.sleep_forever()
    finally:
        stop.set()


async def _watch_as_laid_out(
    paths: list[Path], changed: Callable[[], None], stop: threading.Event
) -> None:
    layout = _survey(paths)
    entries = {str(entry) for entry, _ in layout}
    # Folders, because a watch on the file itself does not outlive a save by rename.
    folders = {str(entry.parent) for entry, _ in layout}
    changes = watchfiles.awatch(
        *folders,
        watch_filter=None,
        recursive=False,
        step=_POLL_MS,
        debounce=_POLL_MS,
        stop_event=stop,  # type: ignore[arg-type]
        rust_timeout=_SURVEY_MS,
        yield_on_timeout=True,
    )
    changed()  # for whatever happened before this watch began
    async with aclosing(changes):
        async for batch in changes:
            touched = {path for _, path in batch}
            if touched & entries:
                changed()
            # A folder that is removed and made again often gets the same inode.
            if touched & folders or _survey(paths) != layout:
                return
