"""Noticing that a file may have changed, however it was saved."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from pathlib import Path

import trio
import watchfiles

from shunt_trio.insight.journal import log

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
            # A folder went while we were looking at it, or a watch that had begun failed, as it
            # does on a neighbour whose name is not UTF-8.
            except (FileNotFoundError, ExceptionGroup):
                await trio.sleep(_SURVEY_MS / 1000)
            except (OSError, RuntimeError) as error:
                log.warning("the config cannot be watched (%s); send SIGHUP to reload it", error)
                nursery.cancel_scope.cancel()
                return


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
