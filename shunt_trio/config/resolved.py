"""The config in force: one immutable value, and the way from a model id to its chain."""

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

# Any other is the usual one.
SERVICE_TIERS: dict[str | None, str] = {"priority": "priority", "fast": "priority", "flex": "flex"}


class Backend(Struct, frozen=True, dict=True):
    """A model behind an upstream. A chain is the backends of one id, in failover order."""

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
        """What it is known by, in messages and as a key. A copy `without` media has the same."""
        return f"{self.model[:MAX_ID]} at {self.upstream.name}"

    @cached_property
    def priced_as(self) -> str:
        """Its id in the ledger, and in the catalog for prices. Each service tier has its own."""
        name, kind = self.alias or self.model, self.kind
        has_tiers = kind == "openai_chat" or (kind == "responses" and self.dialect.openai_extras)
        return f"{name}@{self.service_tier}" if self.service_tier and has_tiers else name

    @cached_property
    def dialect(self) -> Dialect:
        return spoken_by(self.upstream.dialect, self.model[:MAX_ID])

    @cached_property
    def kind(self) -> Kind:
        """The upstream's, except for a model that does not work over Chat Completions."""
        kind = self.upstream.kind
        must_move = kind == "openai_chat" and is_among(self.model, self.dialect.responses_only)
        return "responses" if must_move else kind

    @cached_property
    def is_claude(self) -> bool:
        is_named_so = self.model.lstrip("~").startswith(("claude", "anthropic/"))
        return is_named_so and self.upstream.kind == "anthropic" and self.dialect.serves_claude

    @property
    def may_be_claude(self) -> bool:
        """A proxy can give it any name."""
        return self.is_claude or (self.kind == "anthropic" and self.dialect.name == PLAIN.name)

    @property
    def owner(self) -> str:
        """Who can read its reasoning. One upstream may sell models as `maker/model`."""
        if self.login:  # each may be another person's, or in another workspace
            return f"{self.upstream.name}#{self.login}"
        maker, slash, _ = self.model.lstrip("~").partition("/")
        return f"{self.upstream.name}/{maker}" if slash else self.upstream.name

    @cached_property
    def lacks(self) -> frozenset[Need]:
        """What is known beforehand to be beyond it."""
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
        """As if the catalog had said that it takes none of `media`."""
        keys = {"images" if need is Need.IMAGE else "documents": False for need in media}
        return replace(self, catalog=replace(self.catalog or CatalogEntry(), **keys))

    @cached_property
    def efforts(self) -> list[str] | None:
        """The levels that it takes, or None if they are not known."""
        if self.catalog and (stated := self.catalog.effort) is not None:
            return stated.split() if isinstance(stated, str) else list(stated)
        known = {} if self.is_claude else self.dialect.efforts
        if self.kind == "responses" and self.dialect.openai_extras:
            known = known or GPT_EFFORTS
        levels = (levels for models, levels in known.items() if is_among(self.model, models))
        return next(map(str.split, levels), None)

    @property
    def loses_reasoning(self) -> bool:
        """Whether it takes tools only with its reasoning turned off."""
        return self.kind == "openai_chat" and is_among(
            self.model, self.dialect.tools_without_effort
        )

    def takes_forced_tools(self, *, is_thinking: bool) -> bool:
        if self.catalog and not self.catalog.forced_tools:
            return False
        return self.dialect.forced_tools or (self.dialect.thinking_switch and not is_thinking)

    @property
    def takes_sampling(self) -> bool:
        is_usual = self.is_claude or self.dialect.sampling
        return is_usual and (not self.catalog or self.catalog.sampling)

    @property
    def takes_system_messages(self) -> bool:
        stated = self.catalog.system_messages if self.catalog else None
        return self.is_claude if stated is None else stated

    @property
    def binds_thinking(self) -> bool:
        """A Claude model that the catalog does not know is taken for a new one."""
        return self.is_claude and not (self.catalog and self.catalog.binds_thinking is False)

    @property
    def takes_message_effort(self) -> bool:
        stated = self.catalog.message_effort if self.catalog else None
        return self.is_claude if stated is None else stated

    @property
    def is_passthrough(self) -> bool:
        return self.upstream.auth == "passthrough"

    @property
    def gets_callers_credential(self) -> bool:
        """Whether it is a passthrough at the origin that the caller's credential is meant for."""
        return self.is_passthrough and not self.is_other_origin


Chain = tuple[Backend, ...]


def _with_origins_marked(backends: list[Backend]) -> Chain:
    """The caller's credential is for one origin: that of the chain's first passthrough.

    Each backend carries the answer, so it still holds when a turn uses only a part of the chain.
    """
    first = next((each.upstream.origin for each in backends if each.is_passthrough), None)
    return tuple(
        replace(each, is_other_origin=each.is_passthrough and each.upstream.origin != first)
        for each in backends
    )


class Config(Struct, frozen=True, dict=True):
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
        return self.file.server

    def client_with(self, token: bytes) -> str | None:
        """The name of the client whose inbound token this is."""
        tokens = self.tokens.items()
        names = [name for name, known in tokens if hmac.compare_digest(known.encode(), token)]
        return names[0] if names else None

    def chain(self, model: str) -> Chain:
        return self._chains_of_targets.get(model) or self._resolve(public_id(model))

    @cached_property
    def _chains_of_targets(self) -> dict[ModelId, Chain]:
        """A routed turn asks for these several times."""
        return {target: self._resolve(target) for target in self.targets}

    def _resolve(self, model: ModelId) -> Chain:
        return self.explicit_chain(model) or (self.backend(self.server.default_provider, model),)

    def binds_thinking(self, model: str) -> bool:
        return any(backend.binds_thinking for backend in self.chain(model))

    def window(self, model: ModelId) -> int | None:
        """How long a conversation on this id can grow, if the catalog says."""

        def of(target: ModelId) -> int | None:
            entry = self.chain(target)[0].catalog
            return entry.context_window if entry else None

        router = self.models[model].router if model in self.models else None
        if router and (tiers := router.tiers):  # one that is not known may well be the roomier
            return of(tiers.capable) and max(of(tier) or 0 for tier in tiers)
        return min(filter(None, map(of, router.answerers if router else [model])), default=None)

    def explicit_chain(self, model: ModelId) -> Chain:
        """Empty for an id that falls to the default provider."""
        if (entry := self.models.get(model)) and (mapped := entry.upstream_model):
            names = [name for name in self.upstreams if name in mapped]
            return _with_origins_marked([self.backend(name, mapped[name]) for name in names])
        if route := self.routes.get(model):
            return (self.backend(route.provider, route.upstream_model or model, route),)
        for rule in self.file.route_prefixes:
            if model.startswith(rule.prefix):
                return (self.backend(rule.provider, model),)
        return ()

    def backend(self, name: str, model: str, route: Route | None = None) -> Backend:
        upstream = self.upstreams[name]
        tier = (route and route.service_tier) or upstream.service_tier
        is_alias = model.startswith("claude") and not DIALECTS[upstream.dialect].serves_claude
        alias, written = f"{model}@{name}" if is_alias else "", self.file.catalog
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
        return replace(backend, prices=self.catalog_entry(backend.priced_as))

    def names(self, model: ModelId) -> bool:
        """Whether an entry or the catalog has this very id."""
        return any(model in ids for ids in (self.models, self.routes, self.targets, self.catalog))

    def catalog_entry(self, model: str) -> CatalogEntry | None:
        return self.catalog.get(model) or self.catalog.get(undated(model))
