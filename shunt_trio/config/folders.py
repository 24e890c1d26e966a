"""Finds the user's folders for config, state and cache, by the XDG rules."""

from collections.abc import Mapping
from pathlib import Path

from shunt_trio.config.errors import ConfigError


def config_home(environ: Mapping[str, str]) -> Path:
    """Return the folder that holds all programs' configs: `$XDG_CONFIG_HOME` or `~/.config`."""
    return _home(environ, "XDG_CONFIG_HOME", ".config")


def state_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder for the ledger and logins, by default `~/.local/state/shunt`."""
    return _home(environ, "XDG_STATE_HOME", ".local/state") / "shunt"


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder for files that can be made again, by default `~/.cache/shunt`."""
    return _home(environ, "XDG_CACHE_HOME", ".cache") / "shunt"


def _home(environ: Mapping[str, str], variable: str, usual: str) -> Path:
    """Return the folder that an XDG variable names, if absolute, or else `usual` under home.

    Raises `ConfigError` if the home folder is needed and there is none.
    """
    given = Path(environ.get(variable, ""))
    if given.is_absolute():
        return given
    try:
        return Path(environ.get("HOME") or Path.home()) / usual
    except RuntimeError:
        raise ConfigError("", f"there is no home folder; set HOME or {variable}") from None
