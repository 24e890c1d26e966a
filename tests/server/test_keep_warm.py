"""Refreshing a paused conversation's prompt cache, and every reason not to."""

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt_trio.cost.pauses import ENOUGH_PAUSES, FIRST_HORIZON, MAX_REFRESHES
from shunt_trio.server import keep_warm
from shunt_trio.server.keep_warm import MAX_CONVERSATIONS
from tests.routing.rig import FAILING, Rig, after, overlay
from tests.support.anthropic_streams import frames, message, reply, tool_use
from tests.support.configs import CAPABLE, OPUS, SONNET, TODAYS, router, table, tiers, upstream
from tests.support.conversation import MARKER, headers, history, request
from tests.support.upstream import CUT, sse_answer

ADAPTIVE = tiers("adaptive", **TODAYS)
TASK = "A long task. " * 20_000


@pytest.fixture
def warm(nursery):
    def start(config=ADAPTIVE, **options):
        rig = Rig(config, **options)
        nursery.start_soon(rig.gateway.keep_warm.run)
        return rig

    return start


def keyed(key="key"):
    """Sonnet, on a key of the gateway's."""
    own = upstream("http://own", "own", auth={"mode": "api_key", "key": key})
    return own + table("[[routes]]", model=SONNET, provider="own")


def refreshes(rig):
    return [seen for seen in rig.sent + rig.asked if seen.json["max_tokens"] == 0]


@pytest.mark.parametrize("model", ["claude-auto", OPUS])
async def test_a_pause_past_the_caches_life_ends_in_a_read_and_all_is_in_the_ledger(
    warm, autojump_clock, model
):
    rig = warm()
    await rig.ask(history("", TASK), body={"model": model})
    await trio.sleep(700)
    await rig.ask(history("text", TASK), body={"model": model})
    first, *sent = rig.sent[:3]
    assert [seen.at for seen in sent] == [240, 480]
    for seen in sent:
        assert seen.json | {"stream": True, "max_tokens": 32000} == first.json
        assert "stream" not in seen.json
        assert (seen.url, seen.headers["x-api-key"]) == (first.url, "dummy-key")
    written, *_, resumed = rig.billing.charges
    assert resumed.read == written.prompt
    status = await rig.status()
    assert (status["turns"], status["refreshes"]) == (2, 2)
    assert status["spend"] == status["paid"] == pytest.approx(rig.billing.total)
    assert status["refresh_spared"] == pytest.approx(written.dollars - resumed.dollars, rel=0.01)
    assert "keep-warm saved $0." in await rig.line()


async def test_a_session_that_was_kept_warm_is_not_taken_for_cold(warm, autojump_clock):
    rig = warm()
    await rig.route(FAILING)
    await trio.sleep(700)
    assert await rig.sources(f"{FAILING} Edit") == "sticky"


async def test_a_refresh_goes_to_the_same_account_of_a_pool(warm, autojump_clock):
    pool = table("[[upstreams]]", name="pool", kind="anthropic", base_url="http://pool")
    accounts = ", ".join(f'{{ name = "{name}", key = "{name}" }}' for name in "ab")
    pool += f'auth = {{ mode = "api_key", accounts = [{accounts}] }}\n'
    rig = warm(pool + table("[[routes]]", model=OPUS, provider="pool"))
    for session in "123456":
        await rig.ask(session=session, body={"model": OPUS})
    await trio.sleep(250)
    used = [(s.headers["x-claude-code-session-id"], s.headers["authorization"]) for s in rig.sent]
    assert sorted(used[:6]) == sorted(used[6:]) and len({key for _, key in used}) == 2


async def test_a_judge_on_the_same_backend_is_not_what_is_kept_warm(warm, autojump_clock):
    config = keyed() + router("advisor", executor_target=SONNET, advisor_target=SONNET)
    rig = warm(config, answer=lambda seen: "done" if "tools" in seen.json else "APPROVE")
    await rig.route(history("Read Edit Bash", TASK))
    await trio.sleep(250)
    work, _review, refresh = rig.sent
    assert refresh.json["messages"] == work.json["messages"]


UNATTENDED = {"user-agent": "claude-cli/2.1.358 (external, sdk-cli)"}
LOGIN = {"x-api-key": None, "authorization": "Bearer sk-ant-oat01-dummy"}
OTHER_LOGIN = {"x-api-key": None, "authorization": "Bearer x", "anthropic-beta": "oauth-2025-04-20"}


@pytest.mark.parametrize(
    ("body", "said", "answer", "count"),
    [
        ({}, {}, "ok", FIRST_HORIZON),
        ({}, LOGIN, "ok", 0),
        ({}, OTHER_LOGIN, "ok", 0),
        ({}, {"user-agent": "Anthropic/Python"}, "ok", 0),
        ({}, {"x-claude-code-request-class": "auxiliary"}, "ok", 0),
        ({}, UNATTENDED, "ok", 0),
        ({}, UNATTENDED, tool_use("Bash"), FIRST_HORIZON),
        ({"stream": False}, UNATTENDED, tool_use("Bash"), FIRST_HORIZON),
        ({}, {"x-claude-code-agent-id": "a"}, "ok", 0),
        ({}, {"x-claude-code-agent-id": "a"}, tool_use("Bash"), FIRST_HORIZON),
        ({}, {}, sse_answer([*frames(message())[:2], CUT]), 0),
        ({"marker": MARKER | {"ttl": "1h"}}, {}, "ok", 0),
        ({"marker": None}, {}, "ok", 0),
        ({"model": "claude-unpriced"}, {}, "ok", 0),
        ({"model": "kimi-k2"}, {}, "ok", 0),
        ({"model": CAPABLE, "tool_choice": {"type": "any"}}, {}, "ok", 0),
        ({"output_config": {"format": {"type": "json_schema"}}}, {}, "ok", 0),
        ({"compaction": {}}, {}, "ok", 0),
        (
            {"model": "claude-sonnet-4-6", "thinking": {"type": "enabled", "budget_tokens": 2000}},
            {},
            "ok",
            0,
        ),
    ],
)
async def test_only_a_cached_turn_of_claude_code_on_a_key_is_kept_warm(
    warm, autojump_clock, body, said, answer, count
):
    rig = warm(answer=answer)
    assert (await rig.turn(request(**body), headers() | said)).status == 200
    await trio.sleep(10_000)
    assert (len(refreshes(rig)), rig.api.refusals) == (count, [])


async def ended(rig, suspend):
    said = {"hook_event_name": "SessionEnd", "session_id": "session-1"}
    await rig.request("POST", "/hooks", said)


async def compacted(rig, suspend):
    await rig.ask(request_class="compaction")


async def suspended(rig, suspend):
    suspend(20)


async def turned_off(rig, suspend):
    rig.reload(table("[server]", keep_warm=False) + ADAPTIVE)


async def out_of_budget(rig, suspend):
    rig.reload(table("[budget]", day=0.0001) + ADAPTIVE)


async def pin(rig, tier):
    await rig.request("POST", "/pin", {"tier": tier, "session_id": "session-1"})


async def pinned_elsewhere(rig, suspend):
    await pin(rig, "capable")


async def routed_elsewhere(rig, suspend):
    rig.reload(tiers("adaptive"))


@pytest.mark.parametrize(
    "stop",
    [
        ended,
        compacted,
        suspended,
        turned_off,
        out_of_budget,
        pinned_elsewhere,
        routed_elsewhere,
    ],
)
async def test_refreshing_stops(warm, autojump_clock, suspend, stop):
    rig = warm()
    await rig.route()
    await trio.sleep(250)
    await stop(rig, suspend)
    await trio.sleep(10_000)
    assert len(refreshes(rig)) == 1


@pytest.mark.parametrize(("tier", "agent"), [("efficient", None), ("capable", "a")])
async def test_a_pin_that_leaves_a_conversation_where_it_is_stops_nothing(
    warm, autojump_clock, tier, agent
):
    rig = warm(ADAPTIVE + overlay(type="passthrough", target=SONNET), answer=tool_use("Bash"))
    await rig.route(agent=agent)
    await pin(rig, tier)
    await trio.sleep(10_000)
    assert len(refreshes(rig)) == FIRST_HORIZON


async def test_an_answer_that_took_nearly_the_caches_life_gets_no_refresh(warm, autojump_clock):
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 1000, "output_tokens": 1}
    *events, last = frames(message(usage=usage))
    rig = warm(answer=sse_answer([*events, 290, last]))
    await rig.route()
    await trio.sleep(10_000)
    assert refreshes(rig) == []


WRITE = {"input_tokens": 0, "cache_creation_input_tokens": 1000, "output_tokens": 0}
READ = {"input_tokens": 0, "cache_read_input_tokens": 1000, "output_tokens": 0}


async def test_a_turn_does_not_wait_for_a_refresh(warm, autojump_clock):
    async def answer(seen):
        await trio.sleep(50 if seen.json["max_tokens"] == 0 else 0)
        return reply(seen, "ok", WRITE)

    rig = warm(strict=False, answer=answer)
    await rig.route()
    await trio.sleep(241)
    await rig.route("text")
    assert (trio.current_time(), len(refreshes(rig))) == (241, 1)


async def test_only_the_latest_conversations_are_kept(warm, autojump_clock):
    rig = warm()
    for session in range(MAX_CONVERSATIONS + 5):
        await rig.route(session=str(session))
    await trio.sleep(250)
    kept = {int(seen.headers["x-claude-code-session-id"]) for seen in refreshes(rig)}
    assert kept == set(range(5, MAX_CONVERSATIONS + 5))


@pytest.mark.parametrize(
    ("body", "goes_on"),
    [
        (lambda n: {"model": OPUS}, True),
        (lambda n: {"model": (OPUS, SONNET)[n % 2]}, False),
        (lambda n: {"model": OPUS, "system": f"It is {n} o'clock."}, False),
    ],
    ids=["read", "another model", "another start"],
)
async def test_it_goes_on_only_if_the_kept_cache_is_read(warm, autojump_clock, body, goes_on):
    rig = warm()
    for n in range(40):
        await rig.ask(history("text " * n, "A task. " * 3000), body=body(n))
        await trio.sleep(700)
    assert len(refreshes(rig)) == 2 * (40 if goes_on else ENOUGH_PAUSES)


async def test_only_as_many_bytes_are_kept_as_fit(warm, autojump_clock, monkeypatch):
    monkeypatch.setattr(keep_warm, "MAX_BYTES", len(TASK) * 5 // 2)
    rig = warm()
    for session in "123":
        await rig.route(history("", TASK), session)
    await trio.sleep(250)
    assert {seen.headers["x-claude-code-session-id"] for seen in refreshes(rig)} == {"2", "3"}


@pytest.mark.parametrize("at", [5, 15], ids=["during the turn", "after it"])
@pytest.mark.parametrize(("key", "count"), [("old", FIRST_HORIZON), ("new", 0)])
async def test_a_key_that_a_reload_took_away_is_not_used(
    warm, autojump_clock, nursery, at, key, count
):
    rig = warm(keyed("old") + ADAPTIVE, answer=after(10, "ok"))
    nursery.start_soon(rig.route)
    await trio.sleep(at)
    rig.reload(keyed(key) + ADAPTIVE)
    await trio.sleep(10_000)
    assert len(refreshes(rig)) == count


async def test_a_turn_that_outlasts_its_session_is_not_kept_warm(warm, autojump_clock, nursery):
    rig = warm(answer=after(10, "ok"))
    nursery.start_soon(rig.route)
    await trio.sleep(5)
    await ended(rig, None)
    await trio.sleep(10_000)
    assert refreshes(rig) == []


@pytest.mark.parametrize(
    ("model", "cut", "count"), [(OPUS, False, 1), (OPUS, True, 1), ("kimi-k2", False, 0)]
)
async def test_a_priced_cache_is_kept_only_at_claude(warm, autojump_clock, model, cut, count):
    prices = {"input_price": 4, "output_price": 20, "cache_read_price": 0.2, "cache_write_price": 5}
    *events, last = frames(message(usage=READ | {"output_tokens": 5}))
    answer = sse_answer([*events, CUT if cut else last])
    rig = warm(table("[catalog.kimi-k2]", **prices), strict=False, answer=answer)
    await rig.ask(body={"model": model})
    await trio.sleep(250)
    assert len(refreshes(rig)) == count


def refreshes_in(pauses):
    """For each pause of one session: the refreshes that it got, and the horizon before it."""

    async def main():
        rig, counts = Rig(ADAPTIVE), []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.gateway.keep_warm.run)
            for pause in pauses:
                await rig.route()
                before, entry = len(refreshes(rig)), rig.gateway.runtime.config.catalog[SONNET]
                horizon = rig.gateway.keep_warm.policy.pauses.horizon(entry)
                await trio.sleep(pause)
                counts.append((len(refreshes(rig)) - before, horizon))
            nursery.cancel_scope.cancel()
        assert all(not any(c.written.values()) for c in rig.billing.charges if c.output == 0)
        return counts

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9000), min_size=25, max_size=40))
def test_no_pause_gets_more_refreshes_than_the_horizon_and_none_writes(pauses):
    for pause, (count, horizon) in zip(pauses, refreshes_in(pauses), strict=True):
        assert count <= min(horizon, pause // 240, MAX_REFRESHES)


@settings(max_examples=10)
@given(st.lists(st.integers(241, 300) | st.integers(4000, 90_000), min_size=25, max_size=30))
@pytest.mark.slow
def test_it_stops_for_a_user_whose_pauses_never_pay(pauses):
    counts = [count for count, _ in refreshes_in(pauses)]
    assert all(counts[:19]) and not any(counts[21:])
