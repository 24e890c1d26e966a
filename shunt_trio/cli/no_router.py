"""What the commands say of a config that has no router.

A config file replaces the built-in one, so a file that holds only a `[budget]` has no
`claude-auto`. Everything else still works, and the user might not notice.
"""

import shlex

from shunt_trio.cli import complain
from shunt_trio.config.load import Location
from shunt_trio.config.offer import Offer

DEFAULT_ROUTER = "claude-auto"


def advice(location: Location) -> str:
    """Return one line that says that the config has no router, and how to get one."""
    options = ["--config", str(location.path)] if location.required else []
    init = shlex.join(["shunt", "init", *options])
    return (
        f"the config has no router, so there is no {DEFAULT_ROUTER}. To get it, rename the file,"
        f" run `{init}`, and add your lines to the new one"
    )


def point_out(location: Location, offer: Offer, model: str | None) -> None:
    """Print the advice if a client would have started on a router, but the gateway offers none.

    `model` is the one that the user chose, or None if they left the choice to shunt.
    """
    wants_router = model is None or (model == DEFAULT_ROUTER and model not in offer.windows)
    if wants_router and not offer.routers:
        complain(f"note: {advice(location)}")
