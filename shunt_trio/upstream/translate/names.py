"""Converts tool names and call ids into forms that the other side accepts, and back again."""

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
is_legal_name = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch
_is_short_id = re.compile(r"[A-Za-z0-9]{9}").fullmatch


def short_hash(text: str, digits: int) -> str:
    """Return the first `digits` hexadecimal digits of the SHA-256 hash of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def pack(data: bytes) -> str:
    """Encode `data` as URL-safe base64, without padding."""
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def unpack(text: str) -> bytes:
    """Decode what `pack` encoded. Return empty bytes if `text` cannot be decoded."""
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return b""


def random_id(prefix: str) -> str:
    """Return `prefix` followed by 24 random hexadecimal digits."""
    return prefix + secrets.token_hex(12)


def server_id(upstream_id: str | None) -> str:
    """Return the id that the client sees for a tool call, such as a search, that an upstream ran.

    Its prefix shows on later turns that Claude did not make the call.
    """
    return FOREIGN_SERVER_ID + short_hash(upstream_id or "", 16)


class ToolNames(dict[str, str]):
    """Maps the client's name for a tool to a name that upstreams accept, made on first use.

    A legal name stays as it is. Any other is cleaned, shortened and given a hash.
    """

    def __missing__(self, name: str) -> str:
        fitted = name
        if not is_legal_name(name):
            legal = _ILLEGAL.sub("_", name)
            if not legal[:1].isalpha():
                legal = f"t{legal}"
            fitted = f"{legal[:55]}_{short_hash(name, 8)}"
        self[name] = fitted
        return fitted

    def originals(self) -> dict[str, str]:
        """Return the reverse mapping, from the upstream's names to the client's."""
        return {fitted: name for name, fitted in self.items()}


def _short(id: str) -> str:
    """Hash an id into the nine letters and digits that a strict server demands."""
    return base64.b64encode(hashlib.sha256(id.encode()).digest(), b"Az")[:9].decode()


class CallIds(dict[str, str]):
    """Maps the client's id for a tool call to one that the backend accepts, made on first use.

    The keys are therefore the ids that the conversation has used so far.
    """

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
        """Register a new call from the upstream, and return the id that the client will see.

        Anthropic refuses an id with unusual characters, so such an id is encoded reversibly. A
        missing or repeated id is replaced by a random one.
        """
        id = upstream_id or ""
        if _ILLEGAL.search(id) or id.startswith(_WRAPPED):
            id = self._wrapper + pack(id.encode())
        if not id or id in self:
            id = random_id("toolu_")
        self[id] = upstream_id or id
        return id
