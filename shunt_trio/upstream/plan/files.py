"""Stores ChatGPT logins on disk, where several processes share them.

| File | Holds |
|---|---|
| `NAME.json` | The login. It is only ever replaced by a rename, so reading it takes no lock |
| `NAME.draft` | The next `NAME.json`, while that is being made |
| `NAME.lock` | Nothing. Whoever spends the refresh token or writes the login has it locked |
"""

import fcntl
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Self

import msgspec
import trio
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from shunt_trio.config.plan import ACCOUNT_NAME, DEFAULT_LOGIN, ISSUER, PLAN, may_stand_for
from shunt_trio.wire.rawjson import view
from shunt_trio.wire.response import ApiError

FORMAT = 1
MAX_LOGINS = 64
MAX_FILE_BYTES = 64 << 10
LOCK_SECONDS = 40  # longer than a holder waits for the issuer
_LOCK_POLL_SECONDS = 0.02

Token = Annotated[str, Meta(pattern=r"\A[!-~]{0,16384}\Z")]  # fit for a header, and for the file


class LoginError(ApiError):
    """Raised when a login cannot be used. The message gives the cause and the next step.

    It never holds a token. The status is 401 if only a new login will help, and 503 if the trouble
    may pass.
    """


class NoLogin(LoginError):
    """Raised when a login's file is missing, unreadable or damaged, so it may be replaced."""


class Login(Struct, frozen=True, kw_only=True):
    """The tokens and identity of one ChatGPT account, as they are stored. Times are Unix times."""

    format: int = FORMAT
    issuer: str  # its refresh token goes nowhere else
    client_id: Token  # what the issuer registered this gateway as, for this one account
    subject: str = ""  # whose account it is
    email: str = ""
    access_token: Token = ""
    refresh_token: Token = ""
    expires_at: float = 0
    earliest_refresh_at: float = 0
    # It shows whether the two times above came from a clock that was ahead. Release 0.2.0 lacks it.
    granted_at: float | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not may_stand_for(self.issuer, ISSUER):
            raise ValueError("the issuer is neither OpenAI nor on loopback")

    def __repr__(self) -> str:
        return "Login(...)"

    def signed_out(self) -> Self:
        """Return a copy without tokens. It keeps its `client_id`, for the next sign-in."""
        return replace(self, access_token="", refresh_token="", expires_at=0, earliest_refresh_at=0)


class _Versioned(Struct):
    format: int = FORMAT


def names_in(folder: Path) -> list[str]:
    """Return the sorted names of the logins in `folder`, including those that are signed out."""
    names = []
    with suppress(OSError):  # reading the default login will say what is wrong
        names = [path.stem for path in folder.glob("*.json")]
    return sorted(name for name in names if re.fullmatch(ACCOUNT_NAME, name))[:MAX_LOGINS]


def _open_private(path: Path | str, flags: int) -> int:
    """Open a file and return its descriptor, creating it for its owner alone if it is missing."""
    return os.open(path, flags | os.O_CREAT, 0o600)


class LoginFile(Struct, frozen=True):
    """Reads, locks and writes the file of one named login.

    Every failure raises `LoginError`. The methods that write may block, and must be called inside
    `locked`.
    """

    folder: Path
    name: str

    def __str__(self) -> str:
        return f"the ChatGPT login {self.name!r}"

    @property
    def path(self) -> Path:
        """The path of the login's JSON file."""
        return self.folder / f"{self.name}.json"

    @property
    def _draft(self) -> Path:
        """The path that a new login is written to, before it is renamed over the stored one."""
        return self.path.with_suffix(".draft")

    @property
    def remedy(self) -> str:
        """The advice, for an error message, to run the command that signs this login in again."""
        option = "" if self.name == DEFAULT_LOGIN else f" --name {self.name}"
        return f"run `shunt login {PLAN}{option}`"

    def read(self) -> Login:
        """Return the stored login, signed in or not. Raises `NoLogin` if the file is unusable."""
        try:
            text = _start_of(self.path)
        except FileNotFoundError:
            raise NoLogin(401, f"there is no ChatGPT login in {self.path}; {self.remedy}") from None
        except OSError as error:
            why = f"cannot read {self.path}: {error.strerror}; mend that, or {self.remedy}"
            raise NoLogin(401, why) from None
        if (view(text, _Versioned) or _Versioned()).format > FORMAT:
            why = f"{self.path} is from a newer shunt; upgrade, or delete it and {self.remedy}"
            raise LoginError(401, why)
        login = view(text, Login)
        if login:
            return login
        raise NoLogin(401, f"{self.path} is damaged; {self.remedy}")

    def read_signed_in(self) -> Login:
        """Return the stored login, or raise `LoginError` if it is missing or signed out."""
        login = self.read()
        if not login.refresh_token:
            raise LoginError(401, f"{self} was signed out or revoked; {self.remedy}")
        return login

    def problem(self) -> str | None:
        """Return a message that says why the login cannot serve a turn, or None if it can."""
        try:
            self.read_signed_in()
        except LoginError as error:
            return error.message
        return None

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the login's lock against other processes, waiting up to `LOCK_SECONDS` for it.

        The operating system releases the lock if its holder dies.
        """
        with self._writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = _open_private(self.path.with_suffix(".lock"), os.O_WRONLY)
        try:
            with self._writing(), trio.move_on_after(LOCK_SECONDS) as wait:
                while not _try_to_lock(descriptor):  # noqa: ASYNC110 - a blocking flock cannot be cancelled
                    await trio.sleep(_LOCK_POLL_SECONDS)
            if wait.cancelled_caught:
                raise LoginError(503, f"another shunt keeps {self} locked; try again, or stop it")
            yield
        finally:
            os.close(descriptor)

    def recover(self) -> Login:
        """Finish any `write` that a crash interrupted, and then return the stored login.

        The draft that such a write leaves holds the only refresh token that still works.
        """
        with self._writing(), suppress(FileNotFoundError):
            if view(_start_of(self._draft), Login):
                self._draft.replace(self.path)
        return self.read()

    def reserve(self) -> None:
        """Reserve disk space for a `write`, so that a full disk shows before a token is spent."""
        self._fill_draft(b" " * MAX_FILE_BYTES)

    def write(self, login: Login) -> None:
        """Replace the stored login atomically, by writing a draft and renaming it."""
        self._fill_draft(msgspec.json.format(msgspec.json.encode(login)) + b"\n")
        with self._writing():
            self._draft.replace(self.path)

    def delete(self) -> None:
        """Remove the login's file and any draft."""
        with self._writing():
            for path in (self._draft, self.path):
                path.unlink(missing_ok=True)

    def _fill_draft(self, text: bytes) -> None:
        """Write `text` to the draft file, and flush it to disk.

        The file is overwritten in place, since emptying it first would free the reserved space.
        """
        with self._writing(), os.fdopen(_open_private(self._draft, os.O_WRONLY), "wb") as draft:
            draft.write(text)
            draft.truncate()
            os.fsync(draft.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn an `OSError` inside the block into a `LoginError`."""
        try:
            yield
        except OSError as error:
            why = f"cannot write {self.path}: {error.strerror}; mend that, and try again"
            raise LoginError(503, why) from None


def _start_of(path: Path) -> bytes:
    """Return a file's contents, up to `MAX_FILE_BYTES`."""
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)


def _try_to_lock(descriptor: int) -> bool:
    """Take an exclusive lock on an open file without waiting, and return whether that worked."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
