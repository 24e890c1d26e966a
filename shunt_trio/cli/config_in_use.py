"""Which config the running gateway has loaded. It need not be the one that a command was given."""

import os
from pathlib import Path
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from shunt_trio.cli.access import Access
from shunt_trio.config.load import Location


class ConfigInUse(Struct):
    """What the gateway's `/status` says of its config."""

    path: str
    url: str = ""  # versions before 0.3.0 give only `path`
    built_in: bool = False
    error: str | None = None
    warnings: list[str] = []

    @property
    def file(self) -> Path:
        """The config's file, with every character of its name."""
        exact = os.fsdecode(unquote_to_bytes(self.url.removeprefix("file://")))
        return Path(exact or self.path)

    def is_at(self, location: Location) -> bool:
        """Return whether `location` names this same config."""
        if self.built_in and location.is_built_in:
            return True
        return os.path.realpath(self.file) == os.path.realpath(location.path)


class _Status(Struct):
    config: ConfigInUse


def ask_for_config(access: Access) -> ConfigInUse:
    """Ask the gateway which config it uses. Raises `CommandError` if it does not say."""
    return access.request("/status?sessions=0", _Status).config
