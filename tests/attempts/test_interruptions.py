"""The client leaves, or the config is reloaded, at each step of a turn that meets trouble."""

import itertools
import logging

import pytest
import trio

from tests.routing.rig import EVERY_ROUTER, Rig
from tests.support.anthropic_streams import error
from tests.support.configs import EFFICIENT, table, tiers
from tests.support.conversation import headers, request

CHAIN = table(
    "[[models]]", id=EFFICIENT, upstream_model=dict.fromkeys(["anthropic", "judge"], EFFICIENT)
)
CONFIGS = {
    "the other tier": tiers("adaptive"),
    "a chain": tiers("adaptive") + CHAIN,
    "a judge": EVERY_ROUTER["capability"],
    "a held answer": EVERY_ROUTER["escalation"],
}


def refusing_once(config):
    plays = iter([error(404, f"model: {EFFICIENT}")])
    return Rig(config, answer=lambda seen: next(plays, "ok"))


@pytest.mark.parametrize("is_reload", [False, True], ids=["Esc", "reload"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
async def test_a_turn_that_is_interrupted_at_any_step_leaves_nothing_behind(
    config, is_reload, caplog, autojump_clock
):
    for steps in itertools.count(step=2):
        rig = refusing_once(config)
        async with rig.open("POST", "/v1/messages", request(), headers()) as received:
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            was_over = received.finished.is_set()
            if is_reload:
                rig.reload(config)
                await received.finished.wait()
                assert received.events[-1][0] == "message_stop"
        assert all(seen.closed.is_set() for seen in rig.sent + rig.asked)
        assert not rig.gateway.running and not rig.gateway.buffers.in_use
        assert (await rig.ask()).status == 200
        spend = (await rig.status())["spend"]
        assert spend <= rig.billing.total * 1.001
        assert not is_reload or spend == pytest.approx(rig.billing.total)
        if was_over:
            break
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]
