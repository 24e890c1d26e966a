"""What `shunt codex` and `shunt opencode` share: finding the agent, the gateway and the models."""

import shutil
from argparse import Namespace
from itertools import takewhile
from typing import NamedTuple

from shunt_trio.cli import CommandError, no_router
from shunt_trio.cli.programs import users_environment
from shunt_trio.cli.settings import ask_for_offer, past_the_proxy
from shunt_trio.cli.starting import ensure_gateway
from shunt_trio.config.offer import Offer


class Launch(NamedTuple):
    """All that an agent must be told to work through the gateway."""

    program: str
    base_url: str
    headers: dict[str, str]  # these hold secrets, so they must stay off the command line
    offer: Offer
    environ: dict[str, str]


def prepare(name: str, arguments: Namespace) -> Launch:
    """Find the program `name`, and make sure that a gateway runs. Raises `CommandError`."""
    program = shutil.which(name)
    if program is None:
        raise CommandError(f"`{name}` is not on PATH; install it first")
    access = ensure_gateway(arguments)
    environ = users_environment()
    headers = dict(access.headers)
    key = environ.get("ANTHROPIC_API_KEY", "").strip()
    if key:  # The gateway takes it in either header, and its own token may have one of them.
        is_taken = "x-api-key" in map(str.lower, headers)
        headers["authorization" if is_taken else "x-api-key"] = key
    environ |= past_the_proxy(access.url, environ)
    offer = ask_for_offer(access, None)
    no_router.point_out(access.location, offer, chosen_model(arguments.args))
    return Launch(program, f"{access.url}/v1", headers, offer, environ)


def chosen_model(args: list[str]) -> str | None:
    """Return the model that the user's own arguments name, if they do."""
    options = list(takewhile("--".__ne__, args))
    for previous, word in zip(["", *options], options, strict=False):
        if previous in ("-m", "--model"):
            return word
        if word.startswith(("--model=", "model=")):
            return word.partition("=")[2].strip("\"'")
    return None
