"""The secret by which a gateway knows its owner, where the system cannot say who connects.

On Linux the kernel names the user at the other end of a connection, and no secret is made.
Elsewhere, as on macOS, the gateway and its owner's commands share a file that only the owner can
read. Whichever of them needs it first creates it.
"""

import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.folders import state_folder
from shunt_trio.config.secrets import Secret, read_text
from shunt_trio.wire.headers import is_value

OWNER_HEADER = "x-shunt-admin-token"  # no version of the gateway sends this one upstream

_PREFIX = "shunt-owner-1-"  # the number is the version of the file's format


def owner_secret(environ: Mapping[str, str]) -> Secret:
    """Return the secret from the state folder, creating it if there is none."""
    path = state_folder(environ) / "owner-secret"
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise ConfigError(str(path), f"cannot write the file: {error.strerror}") from None
    secret = read_text(path, str(path)).strip()
    if not is_value(secret) or not secret.startswith(_PREFIX) or secret == _PREFIX:
        raise ConfigError(str(path), "the file is damaged; delete it, and a new one is made")
    return Secret(secret)


class OwnerCheck:
    """The gateway's test of whether a caller has the secret."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._secret = owner_secret(environ)

    def accepts(self, given: bytes) -> bool:
        """Return whether `given` is the secret.

        Before it refuses one, it reads the file again. The owner may have deleted the old file, and
        could otherwise not even stop the gateway.
        """
        if given and not self._matches(given):
            with suppress(ConfigError):
                self._secret = owner_secret(self._environ)
        return self._matches(given)

    def _matches(self, given: bytes) -> bool:
        """Return whether `given` is the owner's secret, comparing in constant time."""
        return hmac.compare_digest(given, self._secret.encode())


def _create(path: Path) -> None:
    """Write a new secret with mode 0600. If several processes try at once, the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(_PREFIX + secrets.token_urlsafe(32), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, path)
