"""Faults of the gateway's own during a reload. `e2e/test_reload.py` has the ways of saving."""

import trio
import watchfiles

from shunt_trio.config.load import Location
from shunt_trio.config.routers import Random
from shunt_trio.routing.dispatch import ROUTERS
from shunt_trio.server.reload import SURVEY_SECONDS, Reloader, watch
from shunt_trio.server.systemd import Supervisor
from tests.routing.rig import FAILING, QUIET, UPSTREAMS, Rig
from tests.support.configs import CAPABLE, router, tiers


async def test_a_router_that_cannot_be_built_refuses_the_edit_and_changes_nothing(
    tmp_path, monkeypatch, nursery, caplog
):
    def broken(table, context):
        raise ValueError("sk-" + "secret")

    rig, path = Rig(tiers()), tmp_path / "shunt.toml"
    await rig.route(FAILING)
    monkeypatch.setitem(ROUTERS, Random, broken)
    path.write_text(UPSTREAMS + tiers(min_dwell_turns=9) + router("random", "b", targets=["c"]))
    reloader = Reloader(rig.gateway, Location(path, {}), Supervisor({}))
    reloader.demand()
    nursery.start_soon(reloader.run)
    while not (error := (await rig.get("/status")).json()["config"]["error"]):  # noqa: ASYNC110
        await trio.sleep(0.01)
    assert "a fault in the gateway (ValueError)" in error
    assert "sk-secret" not in error + caplog.text
    assert await rig.route(QUIET) == (CAPABLE, "sticky")


async def test_the_files_are_still_looked_at_if_they_cannot_be_watched(
    tmp_path, monkeypatch, autojump_clock
):
    async def failing(*folders, **options):
        raise ExceptionGroup("in the thread", [PermissionError()])
        yield

    monkeypatch.setattr(watchfiles, "awatch", failing)
    looks = []
    with trio.move_on_after(2.5 * SURVEY_SECONDS):
        await watch([tmp_path / "shunt.toml"], lambda: looks.append(1))
    assert len(looks) == 2
