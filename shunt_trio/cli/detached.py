"""A gateway that runs in the background without systemd.

The command that starts one opens the listening socket itself, and hands it to the new process.
Only one process can listen on a port, so of several commands that try at once exactly one starts a
gateway. The others connect, and the kernel holds their requests until that gateway is ready.
"""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shunt_trio.cli import CommandError
from shunt_trio.cli.files import claude_home, this_program
from shunt_trio.cli.settings import read_own
from shunt_trio.config.address import DETACHED_SOCKET, Address
from shunt_trio.config.folders import state_folder
from shunt_trio.config.load import Location
from shunt_trio.report.log_file import log_path, open_log

_USER_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "TZ")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")  # in either case
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
_SHELLS_NETWORK = "SHUNT_SHELL_NETWORK"  # see `note_of_network`
_MAX_REASON_BYTES = 4000


def environment() -> dict[str, str]:
    """Return the few variables that a detached gateway gets.

    One gateway serves every project, so it takes no key from the shell that happens to start it.
    It does need the way to the network.
    """
    kept = {name: os.environ[name] for name in _USER_VARIABLES if name in os.environ}
    return kept | network_variables() | {"PATH": os.defpath}


def network_variables() -> dict[str, str]:
    """Return the proxy and certificate variables of the shell and of the user's own settings.

    A project's settings do not count: its proxy would get the turns of every other project.
    """
    from_settings = read_own(claude_home() / "settings.json").variables()
    return _of_network(_shells_variables() | from_settings)


def note_of_network() -> dict[str, str]:
    """Return a variable for Claude Code that records the shell's way to the network.

    Claude Code lays a project's `env` over the shell's for the commands that it runs. With this
    note, `!shunt restart` can still tell which were the shell's.
    """
    return {_SHELLS_NETWORK: json.dumps(_of_network(_shells_variables()))}


def _shells_variables() -> dict[str, str]:
    """Return the shell's variables as `note_of_network` recorded them, or else our environment."""
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(os.environ[_SHELLS_NETWORK], type=dict[str, str])
    return dict(os.environ)


def _of_network(environ: dict[str, str]) -> dict[str, str]:
    """Return only the proxy and certificate variables, with the certificates' paths absolute."""
    kept = {}
    for name, value in environ.items():
        if name.lower() in _PROXY_VARIABLES:
            kept[name] = value
        elif name in _CERTIFICATE_VARIABLES and value:
            kept[name] = str(Path(value).absolute())
    return kept


def as_it_sees(location: Location) -> Location:
    """Return the config's location with the variables that a detached gateway has."""
    return replace(location, environ=environment())


def take_port(address: Address) -> socket.socket | None:
    """Listen on `address`. Return None if another process already does."""
    try:
        return address.listen()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise CommandError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None


class StartedGateway:
    """A gateway process that has been started, and may not be ready yet."""

    def __init__(self, location: Location, listener: socket.socket) -> None:
        """Start a gateway that takes over `listener`, which is closed here."""
        port = listener.getsockname()[1]
        self._log = log_path(os.environ, port)
        environ = environment() | {DETACHED_SOCKET: str(listener.fileno())}
        # The shell exits at once, so the gateway is no child of ours, or of the client that this
        # process becomes. In a session of its own, it gets no signal from the terminal.
        command = ["/bin/sh", "-c", '"$@" &', "sh", *this_program(), "run", *location.options]
        try:
            with listener, open_log(self._log) as log:
                self._logged_before = log.tell()
                if getattr(sys, "frozen", False):
                    environ["TMPDIR"] = str(_folder_to_unpack_in(port))
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[listener.fileno()],
                    cwd="/",
                    env=environ,
                    umask=0o077,
                    start_new_session=True,
                )
        except OSError as error:
            raise CommandError(
                f"cannot start a gateway: {error.filename}: {error.strerror}"
            ) from None

    def last_words(self) -> str:
        """Return the end of what the gateway has logged, which says why it did not start."""
        try:
            logged = self._log.read_bytes()[self._logged_before :]
        except OSError:
            return ""
        text = logged[-_MAX_REASON_BYTES:].decode(errors="replace")
        return text.strip().removeprefix("shunt: ")


def _folder_to_unpack_in(port: int) -> Path:
    """Return an empty folder for the single binary's files.

    The binary reads them for as long as it runs, and the system's temporary folder may be swept
    meanwhile. Whatever is in this one was left by a gateway that no longer has the port.
    """
    folder = state_folder(os.environ) / f"unpacked-{port}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
