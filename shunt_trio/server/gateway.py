"""The gateway's state: one runtime that a reload swaps, and what outlives it."""

import time
from typing import Self

from msgspec import Struct

from shunt_trio.config import checks
from shunt_trio.config.address import Address
from shunt_trio.config.resolved import Config
from shunt_trio.ledger.record import Record
from shunt_trio.ledger.totals import Ledger
from shunt_trio.net.client import OpenTransport
from shunt_trio.net.transport import open_transport
from shunt_trio.report.log import log, log_turn
from shunt_trio.report.metrics import Metrics
from shunt_trio.report.status import ConfigStatus
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from shunt_trio.server.admission import Capacity
from shunt_trio.text import printable
from shunt_trio.upstream.chain import Upstreams


class Runtime(Struct, frozen=True):
    """A request keeps the one that it began with."""

    config: Config
    dispatcher: Dispatcher
    warnings: list[str]

    @classmethod
    def build(cls, config: Config, state: State) -> Self:
        return cls(config, Dispatcher(config, state), checks.warnings(config))


class Gateway:
    def __init__(
        self,
        config: Config,
        listening: Address | None = None,
        open_transport: OpenTransport = open_transport,
    ) -> None:
        self.started_with = config.server  # for the keys that need a restart
        self.listening = listening or Address.parse(config.server.bind)
        self.upstreams = Upstreams(open_transport)
        self.ledger = Ledger()
        self.metrics = Metrics()
        self.slots = Capacity("concurrent requests", self.metrics.shed.inc)
        self.buffers = Capacity("bytes of request bodies", self.metrics.shed.inc)
        self.config_status = ConfigStatus("", built_in=False, loaded_at=0)
        self._swap(Runtime.build(config, State()))

    def adopt(self, config: Config) -> None:
        """Build the whole runtime, and only then swap. If building fails, nothing has changed."""
        state = self.runtime.dispatcher.state.reloaded(self.runtime.config, config)
        self._swap(Runtime.build(config, state))

    def _swap(self, runtime: Runtime) -> None:
        self.runtime, config = runtime, runtime.config
        runtime.dispatcher.state.forget_edited(config)
        waiting = [
            f"server.{key} has changed, but takes effect only after a restart"
            for key in config.server.needs_restart
            if getattr(config.server, key) != getattr(self.started_with, key)
        ]
        status = self.config_status
        status.loaded_at = time.time()
        status.warnings = [printable(text, 500) for text in runtime.warnings + waiting]
        for warning in status.warnings:
            log.warning("%s", warning)

    def record(self, record: Record) -> None:
        entry = self.ledger.add(record)
        self.metrics.add(record, entry)
        log_turn(record, entry)
