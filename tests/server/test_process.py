"""The tasks that run beside the turns: no fault ends them, and a stop loses none of their work."""

import math
import signal

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from shunt_trio.config.address import Address
from shunt_trio.config.load import Location
from shunt_trio.cost.pauses import Pauses, read_cost
from shunt_trio.server import process, reload
from shunt_trio.server.systemd import Supervisor
from tests.routing.rig import UPSTREAMS, Rig
from tests.support.anthropic_streams import reply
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

    async def start(**options):
        rig, path = Rig(tiers(), **options), tmp_path / "shunt.toml"
        path.write_text(UPSTREAMS + tiers())
        monkeypatch.setattr(rig.gateway.saving, "run", no_thread)
        supervisor = Supervisor({"WATCHDOG_USEC": "30000000"})
        rig.reloader = reload.Reloader(rig.gateway, Location(path, {}), supervisor)
        sockets = [Address("127.0.0.1", 0).listen()]
        rig.stopped = trio.Event()

        async def serve():
            await process.serve(rig.gateway, sockets, rig.reloader, supervisor, [], None)
            rig.stopped.set()

        nursery.start_soon(serve)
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


@pytest.mark.parametrize(("seconds", "read"), [(5, 900), (55, 1000)], ids=["in time", "cut short"])
async def test_a_refresh_that_is_under_way_at_a_stop_is_in_the_ledger(
    start, autojump_clock, seconds, read
):
    async def answer(seen):
        is_refresh = seen.json["max_tokens"] == 0
        await trio.sleep(seconds if is_refresh else 0)
        tokens = 900 if is_refresh else 1000
        return reply(seen, [], {"cache_read_input_tokens": tokens, "output_tokens": 0})

    rig = await start(strict=False, answer=answer)
    await rig.route()
    await trio.sleep(3)
    await rig.route(session="due during the stop")
    await trio.sleep(238)
    signal.raise_signal(signal.SIGTERM)
    await rig.stopped.wait()
    status, entry = await rig.status(), rig.gateway.runtime.config.catalog[rig.sent[0].model]
    assert status["refreshes"] == 1
    assert status["refresh_cost"] == pytest.approx(read_cost(entry, read))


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
