"""Assembles the page as one HTML document: live at `/ui`, or with a replay's report inside it."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from string import Template

from shunt_trio.ledger.rows import CLIENT_LEFT
from shunt_trio.ledger.sessions import MAX_TURNS
from shunt_trio.report import spending, why, words
from shunt_trio.report.status import BUDGET_SHOWN_FROM
from shunt_trio.wire.rawjson import encode

# A page's scripts are joined in this order into one module, so each may use those before it.
_SHARED = ("text.js", "turns.js", "timeline.js", "parts.js", "sessions.js")
_LIVE = (*_SHARED, "fetched.js", "summary.js", "history.js", "why.js", "token.js", "live.js")
_REPLAY = (*_SHARED, "replay.js")
# These come before them all.
_CONSTANTS = {
    "ARROWS": {tier: arrow for tier, arrow in words.ARROWS.items() if tier},
    "OUTCOMES": words.OUTCOMES,
    "CLIENT_LEFT": CLIENT_LEFT,
    "PARTS": spending.LABELS,
    "MISSES_SHOWN": why.MISSES_SHOWN,
    "FAILURES_SHOWN": why.FAILURES_SHOWN,
    "KEPT_TURNS": MAX_TURNS,
    "NEARLY_USED": BUDGET_SHOWN_FROM,
}


@cache
def live_page() -> str:
    """Return the page for `/ui`. It holds no data, and fetches its figures from the gateway."""
    return _assemble(_LIVE, may_connect_to="'self'")


def standalone_page(report: Mapping[str, object]) -> str:
    """Return a page that shows a replay's report and fetches nothing."""
    data = encode(report).decode().replace("<", "\\u003c")  # or a name could end the element
    return _assemble(_REPLAY, may_connect_to="'none'", data=data)


def is_page(opening: bytes) -> bool:
    """Return whether a file that begins with `opening` is one of these pages."""
    return opening.startswith(b"<!doctype html>") and b"<title>shunt</title>" in opening


def _assemble(scripts: tuple[str, ...], may_connect_to: str, data: str = "") -> str:
    """Return the document, with a security policy that allows only its own script and style."""
    constants = [f"const {name} = {encode(value).decode()};" for name, value in _CONSTANTS.items()]
    style, script = _asset("page.css"), "\n".join([*constants, *map(_asset, scripts)])
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:;"
        f" connect-src {may_connect_to}; base-uri 'none'; form-action 'none';"
        " require-trusted-types-for 'script'"
    )
    skeleton = Template(_asset("page.html"))
    return skeleton.substitute(policy=policy, style=style, script=script, data=data)


def _asset(name: str) -> str:
    """Return the text of a file in the package's folder `report/assets`."""
    return (files("shunt_trio.report") / "assets" / name).read_text("utf-8")


def _hash(source: str) -> str:
    """Return the expression by which a content security policy allows this inline source."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
