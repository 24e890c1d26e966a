"""Noticing that a file may have changed, however it was saved."""

from collections.abc import Callable, Iterable
from pathlib import Path

import trio
import watchfiles

_POLL_MS = 40
_MAX_LINKS = 40


def _entries(path: Path, links_left: int = _MAX_LINKS) -> set[Path]:
    """Each name whose change would change what `path` holds: its links, and where they end."""
    reached = Path(path.anchor)
    for index, part in enumerate(path.parts[1:], 2):
        reached = reached.parent if part == ".." else reached / part
        if links_left and reached.is_symlink():
            rest = (reached.parent / reached.readlink()).joinpath(*path.parts[index:])
            return {reached} | _entries(rest, links_left - 1)
        if not reached.is_dir():
            break
    return {reached}


def _survey(paths: Iterable[Path]) -> set[tuple[Path, int]]:
    """With the inode of each entry's folder, since a watch dies with the folder it was set on."""
    return {(entry, entry.parent.stat().st_ino) for path in paths for entry in _entries(path)}


async def watch(paths: list[Path], changed: Callable[[], None]) -> None:
    """Raises `OSError` if the system will not watch. A file need not exist, nor its folder."""
    while True:
        try:
            await _watch_as_laid_out(paths, changed)
        except FileNotFoundError:  # a link or a folder went while we were looking at it
            await trio.sleep(_POLL_MS / 1000)


async def _watch_as_laid_out(paths: list[Path], changed: Callable[[], None]) -> None:
    layout = _survey(paths)
    # Folders, because a watch on the file itself does not outlive a save by rename.
    folders = {str(entry.parent) for entry, _ in layout}
    wanted = folders | {str(entry) for entry, _ in layout}
    changes = watchfiles.awatch(
        *folders,
        watch_filter=lambda change, path: path in wanted,
        recursive=False,
        step=_POLL_MS,
        debounce=_POLL_MS,
        rust_timeout=500,  # a cancelled watch takes this long to end
        yield_on_timeout=True,
    )
    changed()  # for whatever happened before this watch began
    try:
        async for batch in changes:
            if batch:
                changed()
            if _survey(paths) != layout:
                return
    finally:
        await changes.aclose()
