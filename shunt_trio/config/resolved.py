"""The config in force: one immutable value, and the way from a model id to its chain."""

import hmac
from functools import cached_property

from msgspec import Struct

from shunt_trio.config.catalog import undated
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.config.schema import CatalogEntry, File, Model, Route, Server
from shunt_trio.config.secrets import Secret
from shunt_trio.config.upstreams import Upstream


class Backend(Struct, frozen=True):
    """A model behind an upstream. A chain is the backends of one id, in failover order."""

    upstream: Upstream
    model: str  # the id that the upstream knows it by
    catalog: CatalogEntry | None
    effort: str | None
    service_tier: str | None

    def __str__(self) -> str:
        return f"{self.model} at {self.upstream.name}"

    @property
    def is_claude(self) -> bool:
        is_named_so = self.model.lstrip("~").startswith(("claude", "anthropic/"))
        return is_named_so and self.upstream.kind == "anthropic"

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


Chain = tuple[Backend, ...]


class Config(Struct, frozen=True, dict=True):
    file: File
    upstreams: dict[str, Upstream]  # in failover order
    models: dict[ModelId, Model]
    routes: dict[ModelId, Route]
    targets: frozenset[ModelId]  # of routers and overlays, judges included
    catalog: dict[str, CatalogEntry]
    tokens: dict[str, Secret]  # by client name; empty without [server.auth]
    unsupported: dict[str, str]  # upstreams that were set aside, and why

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

    def explicit_chain(self, model: ModelId) -> Chain:
        """Empty for an id that falls to the default provider."""
        if (entry := self.models.get(model)) and (mapped := entry.upstream_model):
            return tuple(
                self.backend(name, mapped[name]) for name in self.upstreams if name in mapped
            )
        if route := self.routes.get(model):
            return (self.backend(route.provider, route.upstream_model or model, route),)
        for rule in self.file.route_prefixes:
            if model.startswith(rule.prefix):
                return (self.backend(rule.provider, model),)
        return ()

    def backend(self, name: str, model: str, route: Route | None = None) -> Backend:
        upstream = self.upstreams[name]
        tier = (route and route.service_tier) or upstream.service_tier
        return Backend(
            upstream,
            model,
            self.catalog_entry(model),
            effort=(route and route.effort) or upstream.effort,
            service_tier={"fast": "priority", "default": None}.get(tier or "", tier),
        )

    def names(self, model: ModelId) -> bool:
        """Whether an entry or the catalog has this very id."""
        return any(model in ids for ids in (self.models, self.routes, self.targets, self.catalog))

    def catalog_entry(self, model: str) -> CatalogEntry | None:
        return self.catalog.get(model) or self.catalog.get(undated(model))
