"""The user's systemd units: where they are, and asking systemd to start or stop them."""

import os
import subprocess
from pathlib import Path

from shunt_trio.cli import CommandError
from shunt_trio.cli.programs import users_environment
from shunt_trio.config.address import Address
from shunt_trio.config.folders import config_home
from shunt_trio.config.secrets import read_text

SOCKET, SERVICE = "shunt.socket", "shunt.service"


def units_folder() -> Path:
    """Return the folder in which systemd looks for the user's own units."""
    return config_home(os.environ) / "systemd" / "user"


def has_units_for(address: Address) -> bool:
    """Return whether the units are installed, and serve this address rather than another."""
    folder = units_folder()
    if not (folder / SOCKET).is_file():
        return False
    for path in (folder / SOCKET, *folder.glob(f"{SOCKET}.d/*.conf")):
        for line in read_text(path, str(path)).splitlines():
            if "".join(line.split()) == f"ListenStream={address}":
                return True
    return False


def systemctl(*words: str) -> None:
    """Run `systemctl --user` with these words.

    If it fails, this raises `CommandError` with what it said.
    """
    command = ["systemctl", "--user", *words]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", env=users_environment()
        )
    except OSError as error:
        why = str(error.strerror)
    else:
        if done.returncode == 0:
            return
        why = done.stderr.strip()
    raise CommandError(
        f"`{' '.join(command)}` failed: {why}\n"
        "`shunt log` may say more. To do without systemd, run `shunt service uninstall`"
    )
