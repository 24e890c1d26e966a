"""What Claude Code must be told of a config: its routers, their windows, and a background model.

A running gateway gives this in `/routes`, and `shunt claude` turns it into the client's settings.
"""

from typing import Self

from msgspec import Struct

from shunt_trio.config.catalog import undated
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import Conditional, Prefill, RouterTable, public_id

HAIKU = "claude-haiku-5-5"  # what Claude Code runs background jobs on, without a gateway
# Claude Code turns these into Claude ids before it asks for them.
_CLIENT_ALIASES = ("default", "best", "fable", "opus", "opusplan", "sonnet", "haiku")

# The header in which the client repeats the background model that the launcher chose for it.
BACKGROUND_HEADER = "x-shunt-background"
RESUMED = "; resumed"  # ends its value if the launcher could not know the session's model


class OfferedRouter(Struct):
    """A router as Claude Code's list of models shows it.

    `behaves_as` is the Claude model whose abilities the client should assume for it.
    """

    model: str
    label: str
    targets: list[str]
    behaves_as: str | None = None


class Offer(Struct):
    """What a launcher needs to set up Claude Code for a config: routers, windows and models."""

    routers: list[OfferedRouter] = []
    background_model: str | None = None
    model: str = ""  # the session's
    windows: dict[str, int] = {}  # in tokens, by id

    @classmethod
    def of(cls, config: Config, model: str | None) -> Self:
        """Build the offer for a session on `model`, or on the first router if `model` is None."""
        routers = [
            OfferedRouter(
                each.id,
                each.display_name or each.id,
                list(dict.fromkeys(each.router.answerers)),
                _capable_claude_model(config, each.router),
            )
            for each in config.models.values()
            if each.router
        ]
        model = public_id(model or (routers[0].model if routers else "default"))
        ids = (*config.models, *config.routes)
        sizes = {id: config.window(id) for id in ids}
        windows = {id: size for id, size in sizes.items() if size}
        return cls(routers, background_model(config, model), model, windows)


def _capable_claude_model(config: Config, table: RouterTable) -> str | None:
    """Return the router's first target's model if that is Claude, or else None.

    Claude Code has no description of any other maker's models.
    """
    capable = config.chain(table.answerers[0])[0].model if table.answerers else ""
    return undated(capable) if "claude" in capable else None


def background_model(config: Config, model: str) -> str | None:
    """Return the model for the background jobs of a session on `model`.

    It is Haiku, if that is served where the session goes anyway, or else the session's cheapest.
    Titles and prompt hooks hold the conversation's text, so they must reach no further provider.
    """
    entry = config.models.get(model)
    if entry and isinstance(entry.router, Conditional | Prefill):
        targets, cheapest = entry.router.answerers, model  # their order says nothing of price
    elif entry and entry.router:
        targets, cheapest = entry.router.answerers, (model, *entry.router.answerers)[-1]
    elif model in _CLIENT_ALIASES:
        targets, cheapest = (f"claude-{model}",), None  # the client then uses the session's model
    else:
        targets, cheapest = (model,), model
    serving_claude = {
        backend.upstream.name
        for backend in (config.chain(target)[0] for target in targets)
        if backend.is_claude and backend.model.startswith("claude-")  # by Anthropic's own names
    }
    stays_there = all(backend.upstream.name in serving_claude for backend in config.chain(HAIKU))
    return HAIKU if stays_there else cheapest


def is_right_for_all(config: Config, background: str) -> bool:
    """Return whether `background` would be the background model of a session on any model."""
    prefixes = [rule.prefix for rule in config.file.route_prefixes]
    models = (*config.models, *config.routes, *prefixes, "default")
    return all(background_model(config, model) == background for model in models)
