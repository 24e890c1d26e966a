"""`shunt opencode`: starts opencode through the gateway, with a variable in place of a file."""

import json
from argparse import Namespace

from shunt_trio.cli import CommandError
from shunt_trio.cli.agents import Launch, prepare
from shunt_trio.cli.programs import become
from shunt_trio.cli.settings import Object
from shunt_trio.cli.settings_file import merged
from shunt_trio.wire.rawjson import view

_PROVIDER = "shunt"  # the name under which opencode knows the gateway
_CONFIG = "OPENCODE_CONFIG_CONTENT"  # opencode lays this over its config files
_USUAL_WINDOW = 200_000  # for a model that the catalog does not know; with none it never compacts
_MAX_OUTPUT = 32_000


def main(arguments: Namespace) -> None:
    """Replace this process with opencode. What the user has put in the variable wins."""
    launch = prepare("opencode", arguments)
    own = view((launch.environ.get(_CONFIG) or "{}").encode(errors="replace"), Object)
    if own is None:
        raise CommandError(f"{_CONFIG} must hold a JSON object, without comments")
    config = json.dumps(merged(_config(launch), own))
    become(launch.program, arguments.args, launch.environ | {_CONFIG: config})


def _config(launch: Launch) -> Object:
    """Return the gateway as one of opencode's providers, with its first router as the model."""
    offer = launch.offer
    labels = {model: model for model in offer.windows}
    for router in offer.routers:
        labels |= {target: target for target in router.targets if target not in labels}
        labels[router.model] = router.label
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        "options": {"baseURL": launch.base_url, "headers": launch.headers},
        "models": {
            model: _model(label, offer.windows.get(model, _USUAL_WINDOW))
            for model, label in labels.items()
        },
    }
    chosen = {"model": f"{_PROVIDER}/{offer.model}"} if offer.routers else {}
    return {"provider": {_PROVIDER: provider}, **chosen}


def _model(label: str, window: int) -> Object:
    """Return opencode's description of one model, which declares every kind of media.

    opencode sends only the media that are declared. The gateway knows which model takes them.
    """
    return {
        "name": label,
        "reasoning": True,
        "modalities": {"input": ["text", "image", "pdf"], "output": ["text"]},
        "limit": {"context": window, "output": min(_MAX_OUTPUT, window // 4)},
    }
