"""Claude Code's settings: the user's own, and those that shunt adds.

`added_settings` is the one place that says what shunt adds. `shunt claude` hands the result to
Claude Code as a file, and `shunt env --shell json` prints it.
"""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Struct

from shunt_trio.cli.access import Access
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.offer import BACKGROUND_HEADER, RESUMED, Offer, OfferedRouter
from shunt_trio.config.secrets import read_text
from shunt_trio.wire.headers import is_value

Object = dict[str, object]

BASE_URL = "ANTHROPIC_BASE_URL"
REFRESH_SECONDS = 5  # so that a refused edit shows without waiting for a turn
WITHOUT_GATEWAY = "claude --continue --model opus"

# Titles and prompt hooks run on the model that this names. ANTHROPIC_DEFAULT_HAIKU_MODEL moves
# them too, but while that one is set Claude Code does not give a resumed session its model back.
BACKGROUND_MODEL = "ANTHROPIC_SMALL_FAST_MODEL"

_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_TOKEN = "SHUNT_HOOK_TOKEN"  # a hook's header would take a `$` in the token for a variable
_HOOK_EVENTS = ("UserPromptSubmit", "SessionEnd")
_HOOK_SECONDS = 2
_OUR_HOOK = re.compile(r"http://[][\d.:a-f]+:\d+/hooks\?from=claude-code")
_THEIR_LINE = "shunt_users_line="  # opens a command that joins the user's status line to ours

# Claude Code compacts about 33,000 tokens short of the window, which it takes for a million if it
# does not know the id. Its setting for that is for one model, but has a floor. Its variable has
# none, but holds for every id that it does not know.
_WINDOW_SETTING, _WINDOW_VARIABLE = "autoCompactWindow", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"
_USUAL_WINDOW = 1_000_000
_LEAST_SETTING = 100_000
_LEAST_WINDOW = 60_000  # in less, it would compact on every turn


class _Routes(Struct):
    data: list[object]
    claude_code: Offer | None = None


def ask_for_offer(access: Access, model: str | None) -> Offer:
    """Ask the gateway what it offers a session on `model`: its routers, windows and the like."""
    routes = access.get(f"/routes?{urlencode({'session_model': model or ''})}", _Routes)
    # A gateway that has run since before an upgrade may not know the question.
    return routes.claude_code or Offer.of(access.config, model)


class OwnSettings(Struct, rename="camel"):
    """What matters here of one of the user's settings files."""

    model: str | None = None
    effort_level: str | None = None
    auto_compact_window: object = None
    model_settings: dict[str, Object] = {}
    model_picker: Object | None = None
    status_line: object = None
    hooks: dict[str, list[Object]] = {}
    env: Object = {}

    def variables(self) -> dict[str, str]:
        """Return the variables of `env` as text, as Claude Code puts them in its environment."""
        return {name: str(value) for name, value in self.env.items() if value is not None}


def read_own(path: Path) -> OwnSettings:
    """Read one of the user's settings files. One that cannot be read counts as empty.

    Claude Code reports such a file itself.
    """
    with suppress(ConfigError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(read_text(path), type=OwnSettings)
    return OwnSettings()


def is_set(variable: str, own: list[OwnSettings]) -> bool:
    """Return whether the shell, or any of the user's settings, gives the variable a value."""
    return bool(os.environ.get(variable)) or any(each.env.get(variable) for each in own)


def client_environment(own: list[OwnSettings]) -> dict[str, str]:
    """Return the variables that Claude Code would have. Its settings beat the shell."""
    environ = dict(os.environ)
    for each in reversed(own):
        environ |= each.variables()
    return environ


def added_settings(
    access: Access, offer: Offer, own: list[OwnSettings], *, is_resumed: bool = False
) -> Object:
    """Return the settings that shunt adds to the user's `own`, which come strongest first.

    The session `is_resumed` if it keeps a model that the launcher does not know.
    """
    environ = client_environment(own)
    env = variables(access, environ)
    added: Object = {"env": env}
    # The picker's rows and the background model belong together. With the rows alone, a prompt
    # hook would send the whole transcript to the session's own model, which is expensive.
    has_chosen = is_set(BACKGROUND_MODEL, own) or is_set("ANTHROPIC_DEFAULT_HAIKU_MODEL", own)
    if offer.background_model and not has_chosen:
        env[BACKGROUND_MODEL] = offer.background_model
        if is_value(offer.background_model):
            named = offer.background_model + (RESUMED if is_resumed else "")
            env[_HEADERS] = _with_header(environ | env, BACKGROUND_HEADER, named)
    if offer.routers:
        added["modelPicker"] = _picker(offer.routers, own)
    by_model: dict[str, Object] = {}
    for router in offer.routers:
        carried = _carried(router, own)
        if carried:
            by_model[router.model] = carried
    for model, window in _windows(offer, own).items():
        by_model.setdefault(model, {}).setdefault(_WINDOW_SETTING, max(window, _LEAST_SETTING))
        if model == offer.model and _LEAST_WINDOW <= window < _LEAST_SETTING:
            env[_WINDOW_VARIABLE] = str(window)
    if by_model:
        added["modelSettings"] = by_model
    theirs = next((each.status_line for each in own if each.status_line), None)
    added["statusLine"] = status_line(access, theirs if isinstance(theirs, dict) else {})
    added["hooks"] = _hooks(access, own[0].hooks)
    for token in access.headers.values():
        env[_TOKEN] = token
    return added


def _windows(offer: Offer, own: list[OwnSettings]) -> dict[str, int]:
    """Return the context window of each model that Claude Code would overrun if not told.

    A model for which the user has chosen a window is left out.
    """
    variables = _WINDOW_VARIABLE, "CLAUDE_CODE_AUTO_COMPACT_WINDOW"
    if any(is_set(name, own) for name in variables) or any(e.auto_compact_window for e in own):
        return {}
    return {
        model: window
        for model, window in offer.windows.items()
        if window < _USUAL_WINDOW
        and not any(_WINDOW_SETTING in each.model_settings.get(model, {}) for each in own)
    }


def _picker(routers: list[OfferedRouter], own: list[OwnSettings]) -> Object:
    """Return the `modelPicker` setting: the user's rows, and then one for each router.

    Claude Code reads only the strongest picker and merges none, so the user's rows are copied.
    """
    picker = next((each.model_picker for each in own if each.model_picker is not None), {})
    given = picker.get("options")
    rows = [dict(row) for row in given if isinstance(row, dict)] if isinstance(given, list) else []
    for router in routers:
        row = next((row for row in rows if row.get("model") == router.model), None)
        if row is None:
            row = {"model": router.model}
            rows.append(row)
        row.setdefault("label", router.label)
        # A pick in `/model` is saved for plain `claude` too, so the row says what it needs.
        row.setdefault("description", " · ".join(["Only through shunt", *router.targets]))
        if router.behaves_as:
            row["behavesAs"] = router.behaves_as
    return picker | {"options": rows}


def _carried(router: OfferedRouter, own: list[OwnSettings]) -> Object:
    """Return the user's settings for the capable model, such as effort, to apply to `router`.

    `behavesAs` alone does not carry them over.
    """
    carried: Object = {}
    settled: set[str] = set()  # keys for which a stronger setting already applies to the router
    for each in own:
        settled |= each.model_settings.get(router.model, {}).keys()
        for key, value in each.model_settings.get(router.behaves_as or "", {}).items():
            if key not in settled:
                carried.setdefault(key, value)
        if each.effort_level:
            settled.add("effortLevel")
    return carried


def variables(access: Access, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that lead Claude Code to the gateway, given those that it has."""
    wanted = {
        BASE_URL: access.url,
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_ENABLE_GATEWAY_MODEL_DISCOVERY": "1",
    }
    for header, token in access.headers.items():
        wanted[_HEADERS] = _with_header(environ, header, token)
    return wanted | past_the_proxy(access.url, environ)


def without_gateway(access: Access, environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` less the gateway's address and token, which `shunt env` may have set."""
    kept = dict(environ)
    if access.is_at(kept.get(BASE_URL, "")):
        del kept[BASE_URL]
    for header in access.headers:
        kept[_HEADERS] = _with_header(kept, header, None)
    return kept


def _with_header(environ: Mapping[str, str], name: str, value: str | None) -> str:
    """Return the client's custom headers with this one set, or with None taken out."""
    lines = filter(str.strip, environ.get(_HEADERS, "").splitlines())
    others = [line for line in lines if line.partition(":")[0].strip().lower() != name.lower()]
    if value is not None:
        others.append(f"{name}: {value}")
    # In a fixed order, so that settings that were merged once come out the same again.
    others.sort(key=lambda line: line.startswith(BACKGROUND_HEADER))
    return "\n".join(others)


def past_the_proxy(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep a client from asking a proxy for `url`, if it has a proxy."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environ):
        return {}
    listed = f"{environ.get('no_proxy', '')},{environ.get('NO_PROXY', '')}".split(",")
    hosts = dict.fromkeys(filter(None, [*map(str.strip, listed), urlsplit(url).hostname]))
    value = "*" if "*" in hosts else ",".join(hosts)
    return {"no_proxy": value, "NO_PROXY": value}


def _hooks(access: Access, beside: dict[str, list[Object]]) -> Object:
    """Return the `hooks` setting: the user's hooks in `beside`, and then the gateway's.

    `beside` may have the gateway's hooks already, with an old address. Those are replaced.
    """
    hook: Object = {
        "type": "http",
        "url": f"{access.url}/hooks?from=claude-code",
        "timeout": _HOOK_SECONDS,
    }
    for header in access.headers:
        hook |= {"headers": {header: f"${_TOKEN}"}, "allowedEnvVars": [_TOKEN]}
    hooks: Object = dict(beside)
    for event in _HOOK_EVENTS:
        theirs = [group for group in beside.get(event, ()) if not _OUR_HOOK.search(str(group))]
        hooks[event] = [*theirs, {"hooks": [hook]}]
    return hooks


def status_line(access: Access, theirs: Object) -> Object:
    """Return the `statusLine` setting, which shows the user's own line, if any, and then ours."""
    command, ours = _their_command(str(theirs.get("command", ""))), _our_command(access)
    if not command:
        return {"type": "command", "command": ours, "refreshInterval": REFRESH_SECONDS}
    joined = (
        f"{_THEIR_LINE}{shlex.quote(command)}\n"
        "shunt_input=$(cat)\n"
        'shunt_shown=$(printf %s "$shunt_input" | (eval "$shunt_users_line"))\n'
        '[ -z "$shunt_shown" ] || printf "%s\\n" "$shunt_shown"\n'
        f'printf %s "$shunt_input" | {ours}'
    )
    return {"refreshInterval": REFRESH_SECONDS} | theirs | {"type": "command", "command": joined}


def _their_command(command: str) -> str:
    """Return the user's own status line command, without what `shunt env` once added to it."""
    if command.startswith(_THEIR_LINE):
        words = shlex.shlex(command.removeprefix(_THEIR_LINE), posix=True)
        words.whitespace_split = True
        with suppress(ValueError):
            return words.get_token() or ""
    return "" if command.startswith("curl -q -s -g") and "/statusline" in command else command


def _our_command(access: Access) -> str:
    """Return the shell command that fetches the gateway's status line."""
    url = shlex.quote(f"{access.url}/statusline")
    curl = f"curl -q -s -g -m 2 --noproxy '*' --data-binary @- {url}"
    way_on = f"start it with `!shunt restart`, or exit and run `{WITHOUT_GATEWAY}`"
    otherwise = f"|| echo 'shunt: no answer; {way_on}'"
    command = f"{curl} {otherwise}"
    if access.headers:  # in a here-document, since other users can read a process's arguments
        command = f"{curl} -H @/dev/fd/3 3<<EOF {otherwise}\n${_HEADERS}\nEOF\n"
    return command
