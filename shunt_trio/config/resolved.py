"""Defines the loaded config, an immutable value that maps each model id to its backends."""

import hmac
from functools import cached_property
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from shunt_trio.config.catalog import undated
from shunt_trio.config.dialects import (
    DIALECTS,
    GPT_EFFORTS,
    MAX_ID,
    PLAIN,
    Dialect,
    is_among,
    spoken_by,
)
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.config.schema import CatalogEntry, File, Kind, Model, Route, Server
from shunt_trio.config.secrets import Secret
from shunt_trio.config.upstreams import Upstream
from shunt_trio.wire.needs import Need

# The service tier to send for each name in the config. Any other name gets the standard tier.
SERVICE_TIERS: dict[str | None, str] = {"priority": "priority", "fast": "priority", "flex": "flex"}


class Backend(Struct, frozen=True, dict=True):
    """One model at one upstream, with what it accepts and what it costs.

    A *chain* is the backends of one model id, in failover order.
    """

    upstream: Upstream
    model: str  # the id that the upstream knows it by
    catalog: CatalogEntry | None
    effort: str | None
    service_tier: str | None
    login: str = ""  # of a ChatGPT plan, once the pool has picked one
    is_other_origin: bool = False  # a passthrough that the caller's credential is not meant for
    alias: str = ""  # its id in the catalog, if `model` is Claude's name for another model
    prices: CatalogEntry | None = None  # the entry of `priced_as`

    def __str__(self) -> str:
        return self.id

    @cached_property
    def id(self) -> str:
        """The backend's name in messages and in tables, as "MODEL at UPSTREAM"."""
        return f"{self.model[:MAX_ID]} at {self.upstream.name}"

    @cached_property
    def priced_as(self) -> str:
        """The id under which the backend is priced and recorded. It includes any service tier."""
        name, kind = self.alias or self.model, self.kind
        has_tiers = kind == "openai_chat" or (kind == "responses" and self.dialect.openai_extras)
        return f"{name}@{self.service_tier}" if self.service_tier and has_tiers else name

    @cached_property
    def dialect(self) -> Dialect:
        """The provider's habits, combined with those that this model's maker brings along."""
        return spoken_by(self.upstream.dialect, self.model[:MAX_ID])

    @cached_property
    def kind(self) -> Kind:
        """The protocol in which the backend is called.

        It is the upstream's, except that a model which does not work over Chat Completions is
        called over Responses.
        """
        kind = self.upstream.kind
        must_move = kind == "openai_chat" and is_among(self.model, self.dialect.responses_only)
        return "responses" if must_move else kind

    @cached_property
    def is_claude(self) -> bool:
        """Whether this is known to be a Claude model, reached over the Messages protocol."""
        is_named_so = self.model.lstrip("~").startswith(("claude", "anthropic/"))
        return is_named_so and self.upstream.kind == "anthropic" and self.dialect.serves_claude

    @property
    def may_be_claude(self) -> bool:
        """Whether this is Claude, or could be Claude under another name behind an unknown proxy."""
        return self.is_claude or (self.kind == "anthropic" and self.dialect.name == PLAIN.name)

    @property
    def owner(self) -> str:
        """A name that is shared by the backends which can read each other's reasoning.

        It is the upstream's name, plus the ChatGPT login, or the maker in an id like `maker/model`.
        """
        if self.login:  # each may be another person's, or in another workspace
            return f"{self.upstream.name}#{self.login}"
        maker, slash, _ = self.model.lstrip("~").partition("/")
        return f"{self.upstream.name}/{maker}" if slash else self.upstream.name

    @cached_property
    def lacks(self) -> frozenset[Need]:
        """The things, such as images or web search, that the backend is known not to support."""
        entry, dialect, kind = self.catalog or CatalogEntry(), self.dialect, self.kind

        def has(stated: bool | None, usual: bool) -> bool:
            return (self.is_claude or usual) if stated is None else stated

        documents = has(entry.documents, kind in dialect.documents)
        abilities = {
            Need.IMAGE: has(entry.images, not is_among(self.model, dialect.text_only)),
            Need.DOCUMENT: documents,
            Need.LINKED_DOCUMENT: documents and kind != "openai_chat",
            Need.UPLOAD: self.may_be_claude,
            Need.WEB_SEARCH: kind != "openai_chat"
            and has(entry.web_search, kind in dialect.web_search),
            Need.BUILT_IN_TOOL: self.may_be_claude,
        }
        return frozenset(need for need, is_able in abilities.items() if not is_able)

    def without(self, media: frozenset[Need]) -> Self:
        """Return a copy of the backend that is marked as not accepting the given kinds of media."""
        keys = {"images" if need is Need.IMAGE else "documents": False for need in media}
        return replace(self, catalog=replace(self.catalog or CatalogEntry(), **keys))

    @cached_property
    def efforts(self) -> list[str] | None:
        """The effort levels that the model accepts, or None if they are not known."""
        stated = self.catalog.effort if self.catalog else None
        if stated is not None:
            return stated.split() if isinstance(stated, str) else list(stated)
        known = {} if self.is_claude else self.dialect.efforts
        if self.kind == "responses" and self.dialect.openai_extras:
            known = known or GPT_EFFORTS
        levels = (levels for models, levels in known.items() if is_among(self.model, models))
        return next(map(str.split, levels), None)

    @property
    def loses_reasoning(self) -> bool:
        """Whether the model accepts tools only with its reasoning turned off."""
        return self.kind == "openai_chat" and is_among(
            self.model, self.dialect.tools_without_effort
        )

    def takes_forced_tools(self, *, is_thinking: bool) -> bool:
        """Return whether the model accepts a `tool_choice` that forces it to call a tool."""
        if self.catalog and not self.catalog.forced_tools:
            return False
        return self.dialect.forced_tools or (self.dialect.thinking_switch and not is_thinking)

    @property
    def takes_sampling(self) -> bool:
        """Whether the model accepts `temperature`, `top_p` and `top_k`."""
        is_usual = self.is_claude or self.dialect.sampling
        return is_usual and (not self.catalog or self.catalog.sampling)

    @property
    def takes_system_messages(self) -> bool:
        """Whether the model accepts messages with the role `system` inside the conversation."""
        stated = self.catalog.system_messages if self.catalog else None
        return self.is_claude if stated is None else stated

    @property
    def binds_thinking(self) -> bool:
        """Whether the model refuses its earlier thinking if the history before it has changed.

        Newer Claude models do, and one that the catalog does not know is assumed to be new.
        """
        return self.is_claude and not (self.catalog and self.catalog.binds_thinking is False)

    @property
    def takes_message_effort(self) -> bool:
        """Whether the model accepts an effort that is set on a system message."""
        stated = self.catalog.message_effort if self.catalog else None
        return self.is_claude if stated is None else stated

    @property
    def is_passthrough(self) -> bool:
        """Whether the upstream uses the caller's own credential, and not one from the config."""
        return self.upstream.auth == "passthrough"

    @property
    def gets_callers_credential(self) -> bool:
        """Whether it is a passthrough at the origin that the caller's credential is meant for."""
        return self.is_passthrough and not self.is_other_origin


Chain = tuple[Backend, ...]


def _with_origins_marked(backends: list[Backend]) -> Chain:
    """Return the backends as a chain, marking those that may not get the caller's credential.

    That credential is meant for one origin: that of the chain's first passthrough. Each backend
    carries its own mark, so the mark still holds when a turn uses only a part of the chain.
    """
    first = next((each.upstream.origin for each in backends if each.is_passthrough), None)
    return tuple(
        replace(each, is_other_origin=each.is_passthrough and each.upstream.origin != first)
        for each in backends
    )


class Config(Struct, frozen=True, dict=True):
    """A checked config file, with its presets applied and its keys read. A reload replaces it."""

    file: File
    upstreams: dict[str, Upstream]  # in failover order
    models: dict[ModelId, Model]
    routes: dict[ModelId, Route]
    targets: frozenset[ModelId]  # of routers and overlays, judges included
    catalog: dict[str, CatalogEntry]
    tokens: dict[str, Secret]  # by client name; empty without [server.auth]
    unsupported: dict[str, str]  # upstreams that were set aside, and why
    unused_variables: list[str]  # of the environment's settings for the network, and why

    def __repr__(self) -> str:
        return "Config(...)"  # `file` holds expanded secrets

    @property
    def server(self) -> Server:
        """The file's `[server]` table."""
        return self.file.server

    def client_with(self, token: bytes) -> str | None:
        """Return the name of the client that has this gateway token, or None if none has it."""
        tokens = self.tokens.items()
        names = [name for name, known in tokens if hmac.compare_digest(known.encode(), token)]
        return names[0] if names else None

    def chain(self, model: str) -> Chain:
        """Return the backends that serve a model id, in failover order.

        An id that matches no entry or route goes to the default provider.
        """
        return self._chains_of_targets.get(model) or self._resolve(public_id(model))

    @cached_property
    def _chains_of_targets(self) -> dict[ModelId, Chain]:
        """The chains of all routers' targets, cached since a routed turn needs them repeatedly."""
        return {target: self._resolve(target) for target in self.targets}

    def _resolve(self, model: ModelId) -> Chain:
        """Return the backends that the config gives `model`, or else the default provider's."""
        return self.explicit_chain(model) or (self.backend(self.server.default_provider, model),)

    def binds_thinking(self, model: str) -> bool:
        """Return whether any backend of this id refuses thinking whose history has changed."""
        return any(backend.binds_thinking for backend in self.chain(model))

    def window(self, model: ModelId) -> int | None:
        """Return the context window of a model id in tokens, or None if it is not known.

        A router with two tiers has the larger of their windows, since a long turn can move. Any
        other router has the smallest of its targets' windows.
        """

        def of(target: ModelId) -> int | None:
            entry = self.chain(target)[0].catalog
            return entry.context_window if entry else None

        router = self.models[model].router if model in self.models else None
        tiers = router.tiers if router else None
        if tiers:
            # If the capable tier's window is not known, it may well be the larger one.
            return of(tiers.capable) and max(of(tier) or 0 for tier in tiers)
        return min(filter(None, map(of, router.answerers if router else [model])), default=None)

    def explicit_chain(self, model: ModelId) -> Chain:
        """Return the backends that an entry, a route or a prefix gives this id, which may be
        none.
        """
        entry = self.models.get(model)
        mapped = entry.upstream_model if entry else None
        if mapped:
            names = [name for name in self.upstreams if name in mapped]
            return _with_origins_marked([self.backend(name, mapped[name]) for name in names])
        route = self.routes.get(model)
        if route:
            return (self.backend(route.provider, route.upstream_model or model, route),)
        for rule in self.file.route_prefixes:
            if model.startswith(rule.prefix):
                return (self.backend(rule.provider, model),)
        return ()

    def backend(self, name: str, model: str, route: Route | None = None) -> Backend:
        """Build the backend for `model` at the upstream called `name`, with any settings of
        `route`.
        """
        upstream = self.upstreams[name]
        tier = (route and route.service_tier) or upstream.service_tier
        is_alias = model.startswith("claude") and not DIALECTS[upstream.dialect].serves_claude
        alias = f"{model}@{name}" if is_alias else ""
        written = self.file.catalog
        if model in written and alias not in written:
            alias = ""
        backend = Backend(
            upstream,
            model,
            self.catalog_entry(alias or model),
            effort=(route and route.effort) or upstream.effort,
            service_tier=SERVICE_TIERS.get(tier),
            alias=alias,
        )
        return self.priced(backend)

    def priced(self, backend: Backend) -> Backend:
        """Return a copy of `backend` with its `prices` looked up in the catalog."""
        return replace(backend, prices=self.catalog_entry(backend.priced_as))

    def names(self, model: ModelId) -> bool:
        """Return whether this exact id is in the config's models, routes or targets, or the
        catalog.
        """
        return any(model in ids for ids in (self.models, self.routes, self.targets, self.catalog))

    def catalog_entry(self, model: str) -> CatalogEntry | None:
        """Return the catalog's entry for a model, trying it without its date too, or else None."""
        return self.catalog.get(model) or self.catalog.get(undated(model))
