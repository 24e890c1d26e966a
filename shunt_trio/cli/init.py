"""`shunt init`: writes a commented config to start from."""

import os
import secrets
import shlex
from argparse import Namespace
from pathlib import Path

from shunt_trio.cli import CommandError
from shunt_trio.cli.files import refuse_existing, write_all
from shunt_trio.config.dialects import PRESETS
from shunt_trio.config.errors import nearest
from shunt_trio.config.load import BUILT_IN, Location
from shunt_trio.config.plan import PLAN
from shunt_trio.config.schema import InboundAuth
from shunt_trio.config.secrets import read_text, read_variables

_TOKENS = InboundAuth().tokens_env

_AUTH = """
# Only a caller with the token in shunt.env may spend your keys. `shunt claude` sends it.
[server.auth]
"""
_ANTHROPIC = """
# Where requests can go. A model that names several upstreams tries them in this order.
[[upstreams]]
name = "anthropic"
provider = "anthropic"
"""
_UPSTREAM = """
[[upstreams]]
name = "{name}"
provider = "{name}"

# Every turn to {name}. Put in the id of a model that it offers you.
[[models]]
id = "claude-via-{name}"
display_name = "{name} (shunt)"
upstream_model = {{ "{name}" = "{model}" }}

# Like claude-auto, with that model as the efficient one.
[[models]]
id = "claude-auto-{name}"
display_name = "Auto with {name} (shunt)"

[models.router]
type = "adaptive"
capable_target = "claude-opus-5-6"
efficient_target = "claude-via-{name}"

# To see its costs, give its prices, in US dollars a million tokens.
# [catalog."{model}"]
# context_window = 128000
# input_price = 0.0
# output_price = 0.0
"""
_VARIABLES = "# NAME=value. Save this file and the next turn uses it. The environment beats it.\n"


def main(arguments: Namespace) -> None:
    """Write the config, and `shunt.env` if a preset needs a key. Then print the next steps."""
    location = Location.find(arguments.config, os.environ)
    if location.is_yaml or location.path.name in ("", "shunt.env"):
        raise CommandError(
            f"{location.path} cannot be the config; give it a name such as shunt.toml"
        )
    names = _presets(arguments.upstream)
    variables = [PRESETS[name].env for name in names]
    keys = [variable for variable in variables if variable]
    if not arguments.force:
        refuse_existing([location.path, location.env_path] if keys else [location.path])
    # The token goes first, or a running gateway would refuse the config for the lack of it.
    texts = {location.env_path: _variables(location.env_path, keys)} if keys else {}
    texts[location.path] = _config(names, has_keys=bool(keys))
    write_all(texts)

    shunt = f"shunt --config {shlex.quote(str(location.path))}" if arguments.config else "shunt"
    print(*(f"wrote {path}" for path in reversed(texts)), sep="\n")
    print("\nNext:")
    if keys:
        print(f"  fill in {' and '.join(keys)} in shunt.env")
    if PLAN in names:
        print(f"  {shunt} login {PLAN}")
    print(f"  {shunt} claude" + (f" --model claude-auto-{names[0]}" if names else ""))


def _presets(given: list[str]) -> list[str]:
    """Check the names of presets, and return each once.

    Anthropic is left out, as it is built in.
    """
    for name in given:
        if name not in PRESETS:
            raise CommandError(
                f"--upstream takes one of {', '.join(PRESETS)}{nearest(name, PRESETS)}"
            )
    return [name for name in dict.fromkeys(given) if name != "anthropic"]


def _config(names: list[str], *, has_keys: bool) -> str:
    """Return the text of a config that has the presets `names`."""
    parts = [read_text(BUILT_IN)]
    if has_keys:
        parts.append(_AUTH)
    if names:
        parts.append(_ANTHROPIC)
    parts += [_UPSTREAM.format(name=name, model=PRESETS[name].model) for name in names]
    return "".join(parts)


def _variables(path: Path, keys: list[str]) -> str:
    """Return the text of `shunt.env`, with a gateway token and an empty line for each of `keys`.

    A file that exists keeps every line, since its keys may be the only copies.
    """
    exists = os.access(path, os.F_OK)
    text = read_text(path, path.name) if exists else _VARIABLES
    known = read_variables(path) if exists else {}
    lines = text.splitlines()
    if not known.get(_TOKENS):
        lines.append(f"{_TOKENS}=local:{secrets.token_urlsafe(32)}")
    lines += [f"{key}=" for key in keys if key not in known]
    return "\n".join(lines) + "\n"
