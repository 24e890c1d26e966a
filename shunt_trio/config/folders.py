"""Where shunt keeps what it must remember between runs."""

from collections.abc import Mapping
from pathlib import Path

from shunt_trio.config.errors import ConfigError


def state_folder(environ: Mapping[str, str]) -> Path:
    if (given := Path(environ.get("XDG_STATE_HOME", ""))).is_absolute():
        return given / "shunt"
    try:
        return Path(environ.get("HOME") or Path.home()) / ".local/state/shunt"
    except RuntimeError:
        raise ConfigError("", "there is no home folder; set HOME or XDG_STATE_HOME") from None
