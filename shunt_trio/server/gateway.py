"""The gateway's state: one runtime that a reload swaps, and what outlives it."""

import time

from msgspec import Struct

from shunt_trio.config import advice
from shunt_trio.config.address import Address
from shunt_trio.config.resolved import Config
from shunt_trio.insight.journal import log, log_turn
from shunt_trio.insight.ledger import Ledger
from shunt_trio.insight.metrics import Metrics
from shunt_trio.insight.record import Record
from shunt_trio.insight.status import ConfigStatus
from shunt_trio.insight.text import printable
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.memory import Memory
from shunt_trio.server.admission import Capacity
from shunt_trio.upstream.chain import Upstreams
from shunt_trio.upstream.link import OpenTransport
from shunt_trio.upstream.transport import open_transport


class Runtime(Struct, frozen=True):
    """A request keeps the one that it began with."""

    config: Config
    dispatcher: Dispatcher


class Gateway:
    def __init__(
        self,
        config: Config,
        listening: Address | None = None,
        open_transport: OpenTransport = open_transport,
    ) -> None:
        self.started_with = config.server  # for the keys that need a restart
        self.listening = listening or Address.parse(config.server.bind)
        self.memory = Memory()
        self.upstreams = Upstreams(open_transport)
        self.ledger = Ledger()
        self.metrics = Metrics()
        self.slots = Capacity("concurrent requests", self.metrics.shed.inc)
        self.buffers = Capacity("bytes of request bodies", self.metrics.shed.inc)
        self.config_status = ConfigStatus("", built_in=False, loaded_at=0)
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        self.runtime = Runtime(config, Dispatcher(config, self.memory))
        waiting = [
            f"server.{key} has changed, but takes effect only after a restart"
            for key in config.server.needs_restart
            if getattr(config.server, key) != getattr(self.started_with, key)
        ]
        status = self.config_status
        status.loaded_at = time.time()
        status.warnings = [printable(text, 500) for text in advice.warnings(config) + waiting]
        for warning in status.warnings:
            log.warning("%s", warning)

    def record(self, record: Record) -> None:
        entry = self.ledger.add(record)
        self.metrics.add(record, entry)
        log_turn(record, entry)
