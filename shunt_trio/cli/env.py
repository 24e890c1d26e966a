"""`shunt env`: what Claude Code must be told."""

import json
import os
import shlex
from argparse import Namespace
from collections.abc import Mapping
from urllib.parse import urlsplit

from shunt_trio.cli import complain
from shunt_trio.cli.access import Access

REFRESH_SECONDS = 5  # so that a refused edit shows without waiting for a turn

_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"


def main(arguments: Namespace) -> None:
    access = Access.find(arguments)
    if access.problem:
        complain(f"warning: {access.problem}")
    wanted = variables(access, os.environ)
    if arguments.shell == "json":
        print(json.dumps({"env": wanted, "statusLine": status_line(access)}, indent=2))
        return
    for name, value in wanted.items():
        if arguments.shell == "fish":
            escaped = value.replace("\\", "\\\\").replace("'", "\\'")
            print(f"set -gx {name} '{escaped}';")
        else:
            print(f"export {name}={shlex.quote(value)};")


def variables(access: Access, environ: Mapping[str, str]) -> dict[str, str]:
    wanted = {
        "ANTHROPIC_BASE_URL": access.url,
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_ENABLE_GATEWAY_MODEL_DISCOVERY": "1",
    }
    for header, token in access.headers.items():
        lines = filter(str.strip, environ.get(_HEADERS, "").splitlines())
        own = [line for line in lines if line.partition(":")[0].strip().lower() != header.lower()]
        wanted[_HEADERS] = "\n".join([*own, f"{header}: {token}"])
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environ):
        listed = f"{environ.get('no_proxy', '')},{environ.get('NO_PROXY', '')}".split(",")
        hosts = dict.fromkeys(
            filter(None, [*map(str.strip, listed), urlsplit(access.url).hostname])
        )
        wanted["no_proxy"] = wanted["NO_PROXY"] = "*" if "*" in hosts else ",".join(hosts)
    return wanted


def status_line(access: Access) -> dict[str, object]:
    """The `statusLine` of Claude Code's settings."""
    url = shlex.quote(f"{access.url}/statusline")
    curl = f"curl -q -s -g -m 2 --noproxy '*' --data-binary @- {url}"
    otherwise = "|| echo 'shunt: no answer'"
    command = f"{curl} {otherwise}"
    if access.headers:  # in a here-document, since other users can read a process's arguments
        command = f"{curl} -H @/dev/fd/3 3<<EOF {otherwise}\n${_HEADERS}\nEOF\n"
    return {"type": "command", "command": command, "refreshInterval": REFRESH_SECONDS}
