"""Taking up an edited config. A bad one is refused, and the last good one goes on."""

import trio
from msgspec.structs import replace

from shunt_trio.config.checks import check_exposure
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location
from shunt_trio.config.resolved import Config
from shunt_trio.config.schema import File, Server
from shunt_trio.insight.journal import log
from shunt_trio.insight.text import printable
from shunt_trio.server.gateway import Gateway
from shunt_trio.server.systemd import Supervisor
from shunt_trio.server.watch import watch

QUIET_SECONDS = 0.1  # an editor may save in several steps


class Reloader:
    def __init__(self, gateway: Gateway, location: Location, supervisor: Supervisor) -> None:
        self._gateway = gateway
        self._location = location
        self._supervisor = supervisor
        self._wait = trio.CancelScope()
        self._is_demanded = False
        gateway.config_status.path = printable(str(location.path), 4096)
        gateway.config_status.built_in = location.is_built_in

    def demand(self) -> None:
        """Reload now, even if nothing has changed."""
        self._is_demanded = True
        self._wait.cancel()

    def announce(self) -> None:
        error = self._gateway.config_status.error
        refused = f"; config refused: {error.splitlines()[0]}" if error else ""
        self._supervisor.ready(f"listening on {self._gateway.listening}{refused}")

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, [self._location.path, self._location.env_path], self._changed)
            while True:
                with self._wait:
                    await trio.sleep_forever()
                is_demanded, self._is_demanded = self._is_demanded, False
                self._wait = trio.CancelScope()
                await self._reload(is_demanded=is_demanded)

    def _changed(self) -> None:
        self._wait.deadline = trio.current_time() + QUIET_SECONDS

    async def _reload(self, *, is_demanded: bool) -> None:
        gateway, status = self._gateway, self._gateway.config_status
        try:
            config, is_built_in = await trio.to_thread.run_sync(self._load, abandon_on_cancel=True)
        except ConfigError as error:
            self._supervisor.reloading()
            status.error = "\n".join(printable(line, 2000) for line in str(error).split("\n"))
            log.error("config refused; the last good one goes on. %s", status.error)
        else:
            status.built_in = is_built_in
            if is_demanded or config != gateway.runtime.config:
                self._supervisor.reloading()
                gateway.adopt(config)
                status.reloads += 1
                log.info("config reloaded")
            elif status.error:
                log.info("config is good again, and unchanged")
            else:
                return
            status.error = None
        self.announce()

    def _load(self) -> tuple[Config, bool]:
        """A file that is gone or empty is most likely being saved, unless it was so before."""
        gateway, location = self._gateway, self._location
        if not gateway.config_status.built_in:
            location = replace(location, required=True)
        is_built_in = location.is_built_in
        blank = File(server=Server(bind=str(location.bind))) if location.bind else File()
        try:
            config = location.load(may_be_empty=gateway.runtime.config.file == blank)
        except ConfigError:
            raise
        except Exception as error:  # running turns must outlive it, and its text may hold a key
            problem = f"a fault in the gateway ({type(error).__name__}) while reading it"
            raise ConfigError(str(location.path), problem) from None
        check_exposure(config, gateway.listening)
        return config, is_built_in
