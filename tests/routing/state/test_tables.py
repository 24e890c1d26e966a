"""Bounds on what routers remember. These need thousands of turns, so they skip the server."""

import gc
import json

import pytest

from shunt_trio.config.routers import Noop
from shunt_trio.routing.base import HeldAnswer, Key, Tier
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from shunt_trio.routing.state.pins import Pin, Pins
from shunt_trio.routing.state.table import CAPACITY, SessionTable
from shunt_trio.wire.message import Message
from shunt_trio.wire.response import Response
from shunt_trio.wire.usage import Usage
from tests.routing.rig import (
    EASY,
    EVERY_ROUTER,
    FAILING,
    QUIET,
    bare_turn,
    capability,
    parsed,
    with_fallback,
)
from tests.support.configs import tiers
from tests.support.conversation import history


def body(notation):
    return json.dumps({"model": "claude-auto", "messages": history(notation)}).encode()


UP, CALM = body(FAILING), body(QUIET)


class Sessions:
    """A dispatcher, and models that answer at once."""

    def __init__(self, config):
        self.state, self.now = State(), 0
        self.config = parsed(config)
        self.dispatcher = Dispatcher(self.config, self.state)
        self.meanwhile = None

    async def ask(self, judge, request, limits):
        if meanwhile := self.meanwhile:
            self.meanwhile = None
            await meanwhile()
        return EASY

    async def hold(self, target, bounds):
        return HeldAnswer(Response(200, [], b""), Message("assistant", "Done."))

    async def source(self, body, session, agent=None):
        kind = "subagent" if agent else "main"
        turn = bare_turn(body, self.now, session, agent, request_class=kind)
        dispatcher = self.dispatcher
        decision = await dispatcher.settle(turn, dispatcher.plan(turn), self)
        routed, backend = dispatcher.prepare(turn, decision), self.config.chain(decision.target)[0]
        dispatcher.commit(turn, routed, backend, Usage(1, 1), is_whole=True)
        return decision.source

    def is_unusable(self, target, tiers):
        return False

    async def crowd(self, count, agent=None, body=UP):
        for number in range(count):
            await self.source(body, f"crowd-{number}", agent)


@pytest.mark.slow
async def test_a_full_store_evicts_the_pin_that_was_decided_first():
    sessions = Sessions(tiers())
    for session in ("renewed", "oldest", "renewed"):
        await sessions.source(UP, session)
    await sessions.crowd(CAPACITY - 1)
    assert await sessions.source(CALM, "renewed") == "sticky"
    assert await sessions.source(CALM, "oldest") == "fall_open"


@pytest.mark.slow
async def test_a_pin_that_was_written_late_is_evicted_in_the_order_of_deciding():
    sessions = Sessions(with_fallback(picker="capable_first"))
    sessions.meanwhile = lambda: sessions.source(UP, "overtaker")
    await sessions.source(CALM, "slow")
    await sessions.crowd(CAPACITY - 1)
    assert await sessions.source(body(""), "slow") == "no_signal"


@pytest.mark.slow
async def test_expired_pins_of_any_router_go_before_a_live_one():
    sessions = Sessions(tiers() + tiers(id="claude-brief", session_ttl_seconds=10))
    await sessions.source(UP, "oldest")
    await sessions.crowd(CAPACITY - 1, body=UP.replace(b"claude-auto", b"claude-brief"))
    sessions.now = 11
    await sessions.source(UP, "newest")
    assert len(sessions.state.pins) == 2
    assert await sessions.source(CALM, "oldest") == "sticky"


@pytest.mark.slow
async def test_children_never_evict_a_parent():
    sessions = Sessions(tiers())
    await sessions.source(UP, "session")
    await sessions.source(UP, "session", "first child")
    await sessions.crowd(CAPACITY, "child")
    assert await sessions.source(CALM, "session") == "sticky"
    assert await sessions.source(CALM, "session", "first child") == "fall_open"


@pytest.mark.slow
async def test_a_retained_target_that_is_in_use_outlasts_one_that_is_not():
    sessions = Sessions(capability(classify_trigger="new_session"))
    for session in ("used", "idle", "used"):
        await sessions.source(CALM, session)
    await sessions.crowd(CAPACITY - 1)
    assert await sessions.source(CALM, "used") == "classifier_retained"
    assert await sessions.source(CALM, "idle") == "llm-classifier"


def every_store():
    """Return each store of sessions in this process, by its `id`."""
    return {id(each): each for each in gc.get_objects() if type(each) in (SessionTable, Pins)}


@pytest.mark.parametrize("config", EVERY_ROUTER.values(), ids=EVERY_ROUTER)
async def test_a_crowd_of_sessions_stays_within_every_store_s_bound(config, monkeypatch):
    capacity = 100  # the tests above fill the stores at their real size
    monkeypatch.setattr("shunt_trio.routing.state.table.CAPACITY", capacity)
    monkeypatch.setattr("shunt_trio.routing.state.pins.CAPACITY", capacity)
    others = every_store()  # of earlier tests
    sessions, editing = Sessions(config), body("Edit")
    await sessions.crowd(2 * capacity, body=editing)
    await sessions.crowd(2 * capacity, "child", editing)
    sizes = [len(store) for key, store in every_store().items() if key not in others]
    assert max(sizes) == 2 * capacity


@pytest.mark.parametrize("order", [(1, 2), (2, 1)], ids=["replaced", "discarded"])
def test_the_compaction_latch_survives_a_race_whichever_write_comes_first(order):
    pins, key, table = Pins(), Key("claude-auto", b"session"), Noop(type="noop")
    for sequence in order:
        state = {"compacted": sequence == 1, "last_seen": 0, "expires": 1, "sequence": sequence}
        pins.write(key, Pin(Tier.CAPABLE, 1, 0, by_judge=False, router=table, **state))
    survivor = pins.live(key, table, now=0)
    assert (survivor.sequence, survivor.compacted) == (2, True)
