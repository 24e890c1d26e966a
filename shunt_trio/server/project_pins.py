"""Setting a project's tier, and keeping such pins in a file in the user's state folder.

They are never kept in the project itself, where a cloned repository could set one. They have a
file of their own because they last until they are changed, even with the ledger turned off.
"""

import tempfile
from pathlib import Path, PurePath

import msgspec
from msgspec import Struct

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.secrets import read_text
from shunt_trio.report.log import log
from shunt_trio.routing.base import Tier
from shunt_trio.routing.state.projects import MAX_DEPTH, ProjectPin, ProjectPins, lineage
from shunt_trio.text import printable
from shunt_trio.wire.rawjson import UNREADABLE
from shunt_trio.wire.response import ApiError

FILE_NAME = "project-pins.json"
FORMAT = 1
MAX_PINS = 500


class _Versioned(Struct):
    format: int


class _File(_Versioned):
    pins: list[ProjectPin]


class ProjectPinFile:
    """Changes the projects' pins, and keeps their file in step with those in memory."""

    def __init__(self, pins: ProjectPins) -> None:
        self._pins = pins
        self._path: Path | None = None  # until `open`, the pins are in memory only
        self.problem: str | None = None  # why the saved pins are not in force

    def open(self, state_folder: Path) -> None:
        """Take up the pins that were saved. A file that cannot be read is named and left alone."""
        self._path = state_folder / FILE_NAME
        try:
            self._read()
        except ApiError as error:
            self.problem = printable(f"no project is pinned: {error.message}", 1000)
            log.warning("%s", self.problem)

    def set(self, folder: str, tier: Tier | None) -> str:
        """Pin `folder` to `tier`, or with None hand it back. Return a sentence for the user."""
        path = PurePath(folder)
        if not path.is_absolute() or len(path.parts) > MAX_DEPTH:
            raise ApiError(400, f"a project is an absolute path, at most {MAX_DEPTH} folders deep")
        self._read()  # a gateway on another port may have changed the file
        pins = [pin for pin in self._pins.all() if pin.folder != str(path)]
        above = self._pins.covering(lineage(folder)[1:])
        if tier or (above and above.tier):
            pins.append(ProjectPin(str(path), tier))
        if len(pins) > MAX_PINS:
            raise ApiError(400, f"{MAX_PINS} projects are pinned already; hand one back first")
        self._write(pins)
        self._pins.replace_all(pins)
        sessions = f"Sessions in {printable(str(path), 500)} and below it"
        if tier is None:
            return f"{sessions} are routed automatically again."
        return f"{sessions} are pinned to {tier}, until `shunt pin auto --project`."

    def _read(self) -> None:
        """Put the file's pins in force. If there is no file, there are none."""
        if self._path is None:
            return
        try:
            pins = _pins_in(self._path) if self._path.exists() else []
        except (ConfigError, OSError, *UNREADABLE) as error:
            raise ApiError(500, f"cannot read {self._path}; mend or delete it: {error}") from None
        self._pins.replace_all(pins)
        self.problem = None

    def _write(self, pins: list[ProjectPin]) -> None:
        """Replace the file in one step, so that it is never half written."""
        if self._path is None:
            return
        text = msgspec.json.format(msgspec.json.encode(_File(FORMAT, pins))) + b"\n"
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, FILE_NAME)
                draft.touch(0o600)
                draft.write_bytes(text)
                draft.replace(self._path)
        except OSError as error:
            raise ApiError(500, f"cannot write {self._path}: {error.strerror}") from None


def _pins_in(path: Path) -> list[ProjectPin]:
    """Return the pins of a file that the user may have edited by hand."""
    text = read_text(path)
    if msgspec.json.decode(text, type=_Versioned).format > FORMAT:
        raise ApiError(500, f"{path} was written by a newer version of shunt")
    pins = []
    for pin in msgspec.json.decode(text, type=_File).pins:
        folder = PurePath(pin.folder)  # which drops a slash at the end
        if not folder.is_absolute():
            raise ConfigError("", f"{printable(pin.folder)!r} is not an absolute path")
        pins.append(ProjectPin(str(folder), pin.tier))
    return pins
