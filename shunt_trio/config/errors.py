"""Defines the error for a bad config, and helpers that word its key paths and its advice."""

import difflib
from collections.abc import Iterable


class ConfigError(Exception):
    """Raised for a config that cannot be used. It names the key, and what the key should be.

    It never quotes a value, which may be a secret.
    """

    def __init__(self, where: str, problem: str, line: int | None = None) -> None:
        super().__init__(f"{where}: {problem}" if where else problem)
        self.where = where
        self.problem = problem
        self.line = line  # of the config file, if it is known


def child(path: str, key: str) -> str:
    """Return the dotted path of `key` inside the table at `path`, such as `server.bind`."""
    return f"{path}.{key}" if path and key else path or key


def entry(path: str, label: object) -> str:
    """Return the path of one entry of the array at `path`, such as `models['auto']`."""
    return f"{path}[{label!r}]"


def item(path: str, index: int, value: object) -> str:
    """Return the path of an array's item, labelled by its id or name, or else its place from 1."""
    names = (
        (value.get(key) for key in ("id", "name", "model", "prefix"))
        if isinstance(value, dict)
        else ()
    )
    return entry(path, next((name for name in names if isinstance(name, str)), index + 1))


def nearest(word: object, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the `known` word closest to `word`, or "" if none is
    close.
    """
    close = difflib.get_close_matches(word, list(known), n=1) if isinstance(word, str) else []
    return f"; did you mean `{close[0]}`?" if close else ""


_POSES = "It works by posing as {}'s own client. Use {} instead"
# What is not built on purpose -> why, and what to use
_NOT_BUILT = {
    "claude claude_oauth": "Anthropic's terms forbid storing or pooling Claude logins. Use"
    ' auth = "passthrough", which passes on the login that Claude Code sends, or API keys',
    "codex chatgpt_oauth": _POSES.format("OpenAI", "the preset `chatgpt-plan` or `openai`"),
    "cursor cursor_oauth": _POSES.format("Cursor", "a preset such as `openai` or `openrouter`"),
    "grok xai_oauth": _POSES.format("xAI", "the preset `xai`, with a key,"),
    "kimi-code kimi_oauth": _POSES.format("Moonshot", "the preset `kimi`, with a key,"),
    "antigravity antigravity-cli antigravity_cli antigravity_oauth gemini google_oauth": (
        _POSES.format("Google", "the preset `gemini`, with a key,")
    ),
}


def why_not_built(what: str) -> str | None:
    """Return why a preset or auth mode is left out on purpose and what to use, or else None."""
    return next((why for names, why in _NOT_BUILT.items() if what in names.split()), None)


def unsupported(what: str) -> str:
    """Return the message that the feature `what` is unsupported, with the reason if there is
    one.
    """
    why = why_not_built(what)
    return f"`{what}` is unsupported in shunt-trio" + (f". {why}" if why else "")
