"""A fault in a task that runs beside the turns ends neither the process nor that task."""

import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from shunt_trio.config.address import Address
from shunt_trio.config.load import Location
from shunt_trio.cost.pauses import Pauses
from shunt_trio.server import process, reload
from shunt_trio.server.systemd import Supervisor
from tests.routing.rig import UPSTREAMS, Rig
from tests.support.configs import tiers


def fail_once(monkeypatch, owner, name):
    def broken(*arguments):
        monkeypatch.setattr(owner, name, sound)
        raise OverflowError("sk-" + "secret")

    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, broken)


@pytest.fixture
def start(nursery, tmp_path, monkeypatch):
    async def no_thread(*arguments, task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()

    async def start():
        rig, path = Rig(tiers()), tmp_path / "shunt.toml"
        path.write_text(UPSTREAMS + tiers())
        monkeypatch.setattr(rig.gateway.saving, "run", no_thread)
        supervisor = Supervisor({"WATCHDOG_USEC": "30000000"})
        rig.reloader = reload.Reloader(rig.gateway, Location(path, {}), supervisor)
        sockets = [process.listen(Address("127.0.0.1", 0))]
        nursery.start_soon(process.serve, rig.gateway, sockets, rig.reloader, supervisor, [], None)
        await wait_all_tasks_blocked()
        return rig

    monkeypatch.setattr(reload, "watch", no_thread)
    return start


async def test_keep_warm_goes_on(start, monkeypatch, autojump_clock, caplog):
    rig = await start()
    fail_once(monkeypatch, Pauses, "horizon")
    await rig.route()
    await trio.sleep(250)
    assert rig.sent[-1].json["max_tokens"] == 0
    assert "OverflowError" in caplog.text and "sk-secret" not in caplog.text


async def test_reloading_goes_on(start, monkeypatch, autojump_clock, caplog):
    rig, announced = await start(), trio.Event()
    monkeypatch.setattr(rig.reloader, "announce", announced.set)
    fail_once(monkeypatch, Location, "revision")
    rig.reloader.demand()
    await trio.sleep(5)
    autojump_clock.autojump_threshold = math.inf  # the config is read in a thread
    rig.reloader.demand()
    await announced.wait()
    assert rig.gateway.config_status.reloads == 1 and "OverflowError" in caplog.text


async def test_the_watchdog_is_still_fed(start, monkeypatch, autojump_clock):
    await start()
    notices = []
    monkeypatch.setattr(Supervisor, "notify", lambda self, *lines: notices.extend(lines))
    fail_once(monkeypatch, Supervisor, "notify")
    await trio.sleep(15)
    assert notices == ["WATCHDOG=1"]
