"""Tool names and call ids, fitted to what the other side accepts, and back again."""

import base64
import hashlib
import re
import secrets

from shunt_trio.config.resolved import Backend

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_WRAPPED = "shunt_"
_MAX_ID = {"openai_chat": 40, "responses": 64, "anthropic": 256}

FOREIGN_SERVER_ID = "srvtoolu_shunt_"  # opens the id of a search that Claude did not make

is_legal = re.compile(r"[A-Za-z0-9_-]+").fullmatch
_is_legal_name = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch
_is_short_id = re.compile(r"[A-Za-z0-9]{9}").fullmatch


def short_hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def pack(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def unpack(text: str) -> bytes:
    """Empty for text that `pack` cannot have made."""
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return b""


def random_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def server_id(upstream_id: str | None) -> str:
    return FOREIGN_SERVER_ID + short_hash(upstream_id or "", 16)


class ToolNames(dict[str, str]):
    """The client's name of a tool -> the upstream's."""

    def __missing__(self, name: str) -> str:
        fitted = name
        if not _is_legal_name(name):
            legal = _ILLEGAL.sub("_", name)
            fitted = f"{(legal if legal[:1].isalpha() else f't{legal}')[:55]}_{short_hash(name, 8)}"
        self[name] = fitted
        return fitted

    def originals(self) -> dict[str, str]:
        return {fitted: name for name, fitted in self.items()}


def _short(id: str) -> str:
    return base64.b64encode(hashlib.sha256(id.encode()).digest(), b"Az")[:9].decode()


class CallIds(dict[str, str]):
    """The client's id of a call -> the upstream's. Its keys are the ids that are taken."""

    def __init__(self, backend: Backend) -> None:
        # Only the upstream that made an odd id gets it back: another might refuse it.
        self._wrapper = f"{_WRAPPED}{short_hash(backend.upstream.name, 4)}_"
        self._max_length = _MAX_ID[backend.kind]
        self._are_short = backend.dialect.is_strict

    def __missing__(self, id: str) -> str:
        fitted = id if len(id) <= self._max_length else f"call_{short_hash(id, 24)}"
        if self._are_short:
            fitted = id if _is_short_id(id) else _short(id)
        elif id.startswith(self._wrapper):
            fitted = unpack(id.removeprefix(self._wrapper)).decode(errors="replace") or fitted
        self[id] = fitted
        return fitted

    def admit(self, upstream_id: str | None) -> str:
        """The id under which the client sees a new call. Anthropic refuses odd or repeated ones."""
        id = upstream_id or ""
        if _ILLEGAL.search(id) or id.startswith(_WRAPPED):
            id = self._wrapper + pack(id.encode())
        if not id or id in self:
            id = random_id("toolu_")
        self[id] = upstream_id or id
        return id
