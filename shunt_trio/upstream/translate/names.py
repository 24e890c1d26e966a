"""Tool names and call ids, fitted to what the other side accepts, and back again."""

import base64
import hashlib
import re
import secrets

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_MAX_NAME = 64
_WRAPPED = "shunt_"


def fingerprint(text: str, digits: int) -> str:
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


class ToolNames(dict[str, str]):
    """The client's name of a tool -> the upstream's."""

    def __missing__(self, name: str) -> str:
        fitted = _ILLEGAL.sub("_", name)
        if fitted != name or not 0 < len(name) <= _MAX_NAME:
            fitted = f"{fitted[:55]}_{fingerprint(name, 8)}"
        self[name] = fitted
        return fitted

    def originals(self) -> dict[str, str]:
        return {fitted: name for name, fitted in self.items()}


class CallIds(dict[str, str]):
    """The client's id of a call -> the upstream's. Its keys are the ids that are taken."""

    def __init__(self, upstream: str, max_length: int) -> None:
        # Only the upstream that made an odd id gets it back: another might refuse it.
        self._wrapper = f"{_WRAPPED}{fingerprint(upstream, 4)}_"
        self._max_length = max_length

    def __missing__(self, id: str) -> str:
        fitted = id if len(id) <= self._max_length else f"call_{fingerprint(id, 24)}"
        if id.startswith(self._wrapper):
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
