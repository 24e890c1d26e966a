"""The tiers that the user has set for whole folders, with `shunt pin --project`."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath

from msgspec import Struct

from shunt_trio.routing.base import Tier
from shunt_trio.wire.hints import digest

MAX_DEPTH = 64  # of a session's folder; what lies deeper counts as the folder at that depth
_MAX_PATH = 4096


class ProjectPin(Struct, frozen=True):
    """The tier for every session in a folder or below it."""

    folder: str
    tier: Tier | None  # None leaves it to the router, though a folder above is pinned


def lineage(folder: str) -> list[bytes]:
    """Return the digests of `folder` and of each folder above it, nearest first.

    This is how a session's place is kept, so that its path need not be stored.
    """
    parts = PurePath(folder[:_MAX_PATH]).parts[:MAX_DEPTH]
    return [digest(str(PurePath(*parts[:depth])).encode()) for depth in range(len(parts), 0, -1)]


class ProjectPins:
    """The pins that the user has set for folders. The nearest one above a folder applies to it."""

    def __init__(self) -> None:
        self._pins: Mapping[bytes, ProjectPin] = {}

    def all(self) -> list[ProjectPin]:
        """Return the pins in the order of their folders."""
        return sorted(self._pins.values(), key=lambda pin: pin.folder)

    def replace_all(self, pins: Iterable[ProjectPin]) -> None:
        """Put these pins in place of the present ones."""
        self._pins = {digest(pin.folder.encode()): pin for pin in pins}

    def covering(self, folders: Iterable[bytes]) -> ProjectPin | None:
        """Return the pin that counts for the folder with this `lineage`, if there is one."""
        return next((self._pins[each] for each in folders if each in self._pins), None)
