"""`shunt service`: writes or removes the systemd user units that run the gateway."""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from shunt_trio.cli import CommandError, complain, detached
from shunt_trio.cli.files import refuse_existing, this_program, write_all
from shunt_trio.cli.starting import shell_only_variables
from shunt_trio.cli.systemctl import SERVICE, SOCKET, units_folder
from shunt_trio.config.address import Address
from shunt_trio.config.load import Location
from shunt_trio.config.secrets import read_text

UNITS = {SOCKET: "sockets.target", SERVICE: "default.target"}  # each with its `WantedBy`
STOP_MARGIN_SECONDS = 10

_TEMPLATES = Path(__file__).with_name("units")
_OUR_MARK = "Documentation=man:shunt(1)"


def main(arguments: Namespace) -> None:
    """Write or remove the units, and print the commands to run next."""
    folder = units_folder()
    if arguments.action == "install":
        location = Location.find(arguments.config, os.environ, arguments.bind)
        _install(folder, location, force=arguments.force)
    else:
        _uninstall(folder, force=arguments.force)


def _install(folder: Path, location: Location, *, force: bool) -> None:
    """Write the two units into `folder`, and print the commands that start them."""
    config = location.load()
    address = Address.parse(config.server.bind)
    if not address.port:
        raise CommandError("a service needs a fixed port, not 0")
    # A named file must exist, so the built-in config goes without the option.
    options = [] if location.is_built_in else ["--config", str(location.path)]
    settings = {
        "ListenStream": str(address),
        "ExecStart": _command_line([*this_program(), "run", *options]),
        "TimeoutStopSec": str(config.server.shutdown_timeout_seconds + STOP_MARGIN_SECONDS),
    }
    texts = {folder / name: _fill(read_text(_TEMPLATES / name), settings) for name in UNITS}
    if not force:
        refuse_existing(texts)
    write_all(texts)
    alone = replace(location, environ={})
    for warning in shell_only_variables(alone, config):
        complain(f"warning: {warning}")
    _warn_of_lost_network(alone)
    _report("wrote", list(texts), "daemon-reload", "enable {units}")
    print(f"  {shlex.join(['shunt', 'restart', *location.options])}")


def _warn_of_lost_network(alone: Location) -> None:
    """Name the proxy and certificate variables that a detached gateway has and a service lacks."""
    wanted = {name.upper() for name, value in detached.network_variables().items() if value}
    given = {name.upper() for name in alone.variables()}
    lost = ", ".join(sorted(wanted - given))
    if lost:
        complain(f"warning: the service will not see {lost}; if it should, use {alone.env_path}")


def _uninstall(folder: Path, *, force: bool) -> None:
    """Remove the units from `folder`. Without `force`, only if shunt wrote them."""
    units = [folder / name for name in UNITS if os.path.lexists(folder / name)]
    if not units:
        raise CommandError(f"there are no units to remove in {folder}")
    for unit in units:
        if not force and _OUR_MARK not in read_text(unit, str(unit)):
            raise CommandError(
                f"shunt did not write {unit}, so nothing was removed; --force goes ahead"
            )
    try:
        for unit in units:
            unit.unlink()
            # `systemctl disable` would no longer find the unit that this link belongs to.
            (folder / f"{UNITS[unit.name]}.wants" / unit.name).unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot remove {error.filename}: {error.strerror}") from None
    _report("removed", units, "stop {units}", "daemon-reload")


def _report(done: str, paths: list[Path], *commands: str) -> None:
    """Print what was `done` to each file, and the `systemctl` commands to run next."""
    print(*(f"{done} {path}" for path in paths), "", "Now run:", sep="\n")
    for command in commands:
        print(f"  systemctl --user {command.format(units=' '.join(UNITS))}")


def _fill(template: str, settings: dict[str, str]) -> str:
    """Return a unit's text with these settings in place of the template's."""
    line = re.compile(rf"^({'|'.join(settings)})=.*", re.MULTILINE)
    return line.sub(lambda match: f"{match[1]}={settings[match[1]]}", template)


def _command_line(words: list[str]) -> str:
    """Return a command as the value of `ExecStart`."""
    # However they are escaped, systemd takes these in arguments but not in a program's name.
    if re.search(r"""["'\\$]""", words[0]) or not words[0].isprintable():
        words = ["/bin/sh", "-c", 'exec "$@"', "sh", *words]
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    """Quote one word by the rules of systemd.service(5), which are not those of a shell."""
    if re.fullmatch(r"[\w./-]+", word, re.ASCII):
        return word
    special = {"%": "%%", "$": "$$", '"': '\\"', "\\": "\\\\"}
    escaped = (
        special.get(char, char)
        if char.isprintable()
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in word
    )
    return f'"{"".join(escaped)}"'
