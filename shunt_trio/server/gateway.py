"""The state that all requests share. A reload replaces its `Runtime`, and keeps the rest."""

import time
from typing import Self

from msgspec import Struct

from shunt_trio import clock
from shunt_trio.attempts.pools import Pools
from shunt_trio.config import checks
from shunt_trio.config.address import Address
from shunt_trio.config.owner_secret import OwnerCheck
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId
from shunt_trio.cost import allowances
from shunt_trio.cost.allowances import Allowance
from shunt_trio.cost.keep_warm import Policy
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import LedgerRow
from shunt_trio.ledger.sessions import Ledger
from shunt_trio.net.client import OpenTransport
from shunt_trio.net.transport import open_transport
from shunt_trio.prefill.predictors import Predictors
from shunt_trio.report import words
from shunt_trio.report.log import log, log_refresh, log_turn
from shunt_trio.report.metrics import Metrics
from shunt_trio.report.status import ConfigStatus
from shunt_trio.routing.base import Tier, whole_session
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State, wallet_keys
from shunt_trio.server.admission import Capacity, Visitor
from shunt_trio.server.captures import Captures
from shunt_trio.server.exchange import Exchange
from shunt_trio.server.keep_warm import KeepWarm, Surroundings
from shunt_trio.server.miss_finder import MissFinder
from shunt_trio.server.project_pins import ProjectPinFile
from shunt_trio.server.saving import Saving
from shunt_trio.server.shutdown import Shutdown
from shunt_trio.text import printable
from shunt_trio.upstream.call import Caller
from shunt_trio.upstream.sender import Sender
from shunt_trio.wire.parse_cache import ParseCache


class Runtime(Struct, frozen=True):
    """A config and all that is built from it. A request keeps the one that it began with."""

    config: Config
    dispatcher: Dispatcher
    warnings: list[str]
    predictors: Predictors

    @classmethod
    def build(cls, config: Config, state: State, predictors: Predictors | None) -> Self:
        """Return the runtime for `config`, with routers that go on from `state`."""
        dispatcher = Dispatcher(config, state, predictors)
        return cls(config, dispatcher, checks.warnings(config), predictors or {})


class Gateway:
    """Holds what outlives a request: the config, connections, cooldowns, ledger and metrics."""

    def __init__(
        self,
        config: Config,
        listening: Address | None = None,
        open_transport: OpenTransport = open_transport,
        *,
        knows_users: bool = False,
        owner_secret: OwnerCheck | None = None,
        predictors: Predictors | None = None,
    ) -> None:
        """Set up a gateway for `config`, which does no I/O until it is served.

        `knows_users` says that the system can tell which user connects. Where it cannot, the owner
        proves who they are with `owner_secret`.
        """
        self.started_at = time.time()
        self.started_with = config.server  # for the keys that need a restart
        self.listening = listening or Address.parse(config.server.bind)
        self.sender = Sender(open_transport)
        self.pools = Pools()
        self.captures = Captures()
        self.parse_cache = ParseCache()
        self.metrics = Metrics()
        policy = Policy()
        self.saving = Saving(
            lambda: self.runtime.config, lambda: self.runtime.dispatcher, policy.pauses
        )
        self.slots = Capacity("concurrent requests", self.metrics.shed.inc)
        self.buffers = Capacity("bytes of request bodies", self.metrics.shed.inc)
        self.running: dict[int, TurnRecord] = {}  # turns in progress
        self.miss_finder = MissFinder()
        surroundings = Surroundings(
            dispatcher=lambda: self.runtime.dispatcher,
            sender=self.sender,
            pools=self.pools,
            running=self.running.values(),
            is_over_budget=lambda: any(window.used >= 1 for window in self.budget()),
            enter=self._enter_refresh,
            changed=self.saving.changed,
        )
        self.keep_warm = KeepWarm(policy, surroundings)
        self.refused_turns = 0  # because their senders were not trusted
        self.config_status = ConfigStatus("", built_in=False, loaded_at=0)
        self.claude_command = "shunt claude"  # as the user must type it to reach this gateway
        self.shutdown = Shutdown()
        self._knows_users = knows_users
        self._owner_secret = owner_secret
        self._swap(Runtime.build(config, State(), predictors))
        self.project_pins = ProjectPinFile(self.state.project_pins)

    @property
    def state(self) -> State:
        """What the routers remember of sessions and conversations."""
        return self.runtime.dispatcher.state

    @property
    def ledger(self) -> Ledger:
        """The sums and the latest sessions. It may be replaced at any `await`."""
        return self.saving.ledger

    def adopt(self, config: Config, predictors: Predictors | None = None) -> None:
        """Put a reloaded config in force. If its runtime cannot be built, nothing changes."""
        old = self.runtime.config
        state = self.state.reloaded(old, config)
        self._swap(Runtime.build(config, state, predictors))
        self.pools.cooldowns.reloaded()
        self.sender.sockets.pool.reloaded(config.upstreams)
        self.keep_warm.reloaded(old)
        self.saving.reloaded()

    def _swap(self, runtime: Runtime) -> None:
        """Put `runtime` in force, and log its warnings."""
        self.runtime, config = runtime, runtime.config
        self.state.forget_edited(config)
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

    def visitor(self, exchange: Exchange, config: Config | None = None) -> Visitor:
        """Return the sender of a request, as judged by `config` or else by the one in force."""
        config = config or self.runtime.config
        return Visitor(config, exchange, knows_users=self._knows_users, secret=self._owner_secret)

    def tier_names(self) -> dict[ModelId, dict[Tier, str]]:
        """Return what people call the two models of each router that has tiers."""
        dispatcher = self.runtime.dispatcher
        tiers = {model: dispatcher.tiers(model) for model in dispatcher.routers}
        return {model: words.names_by_tier(pair) for model, pair in tiers.items() if pair}

    def budget(self) -> list[Allowance]:
        """Return the windows of `[budget]`, each with the share that has been spent."""
        budget = self.runtime.config.file.budget
        return allowances.of_budget(budget, self.ledger.budgeted, clock.now())

    def learn_who_pays(self, record: TurnRecord, *, is_turn: bool) -> None:
        """Show the turn's wallet every answer that the turn got, and save what it learns."""
        wallet = record.turn.wallet
        for each in record.attempts:
            status = each.failure.status if each.failure and not each.usage else each.status
            is_proof = is_turn and each.caller is Caller.CLIENT
            wallet.learn(each.backend, status, each.headers, each.began, is_turn=is_proof)
        self.saving.changed(*wallet_keys(wallet))

    def record(self, record: TurnRecord) -> None:
        """Put a finished turn into the ledger, the metrics and the log."""
        turn = record.turn
        row = record.row(round(time.time(), 1))
        row.subtotal.spared = self.keep_warm.turn_ended(record)
        row.entry.miss = self.miss_finder.explain(record, row.entry)
        if turn.hints.session:
            session = self.ledger.session(turn.hints.session)
            session.know_as(turn.hints.session_id)
            if session.ended_at is not None and turn.now > session.ended_at:
                session.ended_at = None
        self.enter(row)
        self.saving.changed(
            turn.key, turn.conversation_key, turn.history_key, whole_session(turn.hints.session)
        )
        self.metrics.add(record, row.entry)
        log_turn(record, row.entry)

    def enter(self, row: LedgerRow) -> None:
        """Add a row to the ledger: in memory at once, and on disk soon after."""
        self.ledger.add(row)
        self.saving.add(row)

    def _enter_refresh(self, row: LedgerRow) -> None:
        """Put one of keep-warm's refreshes into the ledger, the metrics and the log."""
        self.enter(row)
        self.metrics.add_refresh(self.runtime.config, row.model, row.entry)
        session = self.ledger.session(row.session)
        log_refresh(row.entry, session.names.name or session.id)
