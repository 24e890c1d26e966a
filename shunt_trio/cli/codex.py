"""`shunt codex`: starts Codex CLI through the gateway, with `-c` options in place of a file."""

import json
from argparse import Namespace

from shunt_trio.cli.agents import chosen_model, prepare
from shunt_trio.cli.programs import become

# Codex CLI merges our settings into any provider of this name in the user's config. So it is not
# `shunt`, which the manual suggests for one that is set up by hand, and which asks for a token.
_PROVIDER = "shunt-trio"


def main(arguments: Namespace) -> None:
    """Replace this process with Codex CLI. The user's own options come last, and so they win."""
    launch = prepare("codex", arguments)
    # Codex CLI reads each header from a variable.
    variables = {header: f"SHUNT_SECRET_{at}" for at, header in enumerate(launch.headers)}
    secrets = {variables[header]: value for header, value in launch.headers.items()}
    headers = ",".join(f"{_quoted(header)}={_quoted(name)}" for header, name in variables.items())
    provider = f"name={_quoted(_PROVIDER)},base_url={_quoted(launch.base_url)}"
    settings = [
        f"model_provider={_quoted(_PROVIDER)}",
        f"model_providers.{_PROVIDER}={{{provider},env_http_headers={{{headers}}}}}",
    ]
    model = chosen_model(arguments.args)
    if model is None and launch.offer.routers:
        model = launch.offer.model
        settings.append(f"model={_quoted(model)}")
    if model in launch.offer.windows:
        settings.append(f"model_context_window={launch.offer.windows[model]}")
    options = [word for setting in settings for word in ("-c", setting)]
    become(launch.program, [*options, *arguments.args], launch.environ | secrets)


def _quoted(text: str) -> str:
    """Return `text` as a TOML string."""
    return json.dumps(text, ensure_ascii=False)
