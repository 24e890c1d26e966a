"""The page, as one document: live at `/ui`, or with a replay's report inside it."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from string import Template

from shunt_trio.wire.rawjson import encode

_SCRIPTS = ("text.js", "words.js", "timeline.js", "board.js")


@cache
def live_page() -> str:
    """It holds no data: it polls `/status`."""
    return _assemble("live.js", may_connect_to="'self'")


def standalone_page(report: Mapping[str, object]) -> str:
    """Each of the report's `routers` has a `model`, and the totals and `sessions` of `/status`."""
    data = encode(report).decode().replace("<", "\\u003c")  # or a name could end the element
    return _assemble("replay.js", may_connect_to="'none'", data=data)


def is_page(opening: bytes) -> bool:
    """Whether a file that starts so was made here, and is nobody's own work."""
    return opening.startswith(b"<!doctype html>") and b"<title>shunt</title>" in opening


def _assemble(main: str, may_connect_to: str, data: str = "") -> str:
    style, script = _asset("page.css"), "\n".join(map(_asset, (*_SCRIPTS, main)))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:;"
        f" connect-src {may_connect_to}; base-uri 'none'; form-action 'none';"
        " require-trusted-types-for 'script'"
    )
    skeleton = Template(_asset("page.html"))
    return skeleton.substitute(policy=policy, style=style, script=script, data=data)


def _asset(name: str) -> str:
    return (files("shunt_trio.report") / "assets" / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
