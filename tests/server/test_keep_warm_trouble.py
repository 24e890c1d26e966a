"""Keep-warm after errors, misses, Esc, failover and reloads."""

import pytest
import trio

from shunt_trio.config.load import parse
from shunt_trio.cost.pauses import FIRST_HORIZON
from tests.routing.rig import AUTH, UPSTREAMS, Rig, after
from tests.support.anthropic_api import workspace_of
from tests.support.anthropic_streams import error, frame, frames, message, reply
from tests.support.configs import OPUS, SONNET, TODAYS, table, tiers, upstream
from tests.support.conversation import headers, history, request
from tests.support.upstream import CUT, HANG, sse_answer

ADAPTIVE = tiers("adaptive", **TODAYS)
TASK = "A long task. " * 2000
HOUR = 3600


class Troubled(Rig):
    """`trouble(seen)` may give an answer for any request, which is then not billed."""

    def trouble(self, seen):
        return None

    async def _hear(self, seen):
        answer = self.trouble(seen)
        if answer is None:
            return await super()._hear(seen)
        self.sent.append(seen)
        return answer

    def meets(self, *answers):
        """Have the next refreshes get these answers. None lets one through."""
        waiting = list(answers)

        def trouble(seen):
            answer = waiting.pop(0) if waiting and is_refresh(seen) else None
            return answer(seen) if callable(answer) else answer

        self.trouble = trouble

    async def work(self, notation="", session="session-1", **body):
        return await self.ask(history(notation, TASK), session, body=body)

    @property
    def refreshes(self):
        return [seen for seen in self.sent if is_refresh(seen)]

    @property
    def has_read_its_cache(self):
        return self.billing.charges[-1].read > len(TASK) // 4

    async def refreshes_in_a_pause(self, seconds=250, **body):
        before = len(self.refreshes)
        await self.work(**body)
        await trio.sleep(seconds)
        return len(self.refreshes) - before


@pytest.fixture
def warm(nursery):
    def start(config=ADAPTIVE, **options):
        rig = Troubled(config, **options)
        nursery.start_soon(rig.gateway.keep_warm.run)
        return rig

    return start


def is_refresh(seen):
    return seen.json["max_tokens"] == 0


def a_write(seen):
    return reply(seen, [], {"cache_creation_input_tokens": 1000, "output_tokens": 0})


def a_whole_answer(seen):
    return reply(seen, "ok", {"cache_read_input_tokens": 1000, "output_tokens": 400})


# Errors that pass.


@pytest.mark.parametrize("answer", [error(529), error(429), error(500), error(503), CUT])
async def test_a_refresh_that_meets_a_passing_error_is_tried_again_and_saves_the_cache(
    warm, autojump_clock, answer
):
    rig = warm()
    rig.meets(answer, answer)
    await rig.work()
    await trio.sleep(700)
    await rig.work("text")
    assert rig.has_read_its_cache
    status = await rig.status()
    assert status["keep_warm_problem"] is None
    assert status["spend"] == pytest.approx(rig.billing.total)


async def test_an_outage_ends_the_tries_before_the_cache_expires_and_turns_nothing_off(
    warm, autojump_clock
):
    rig = warm()
    rig.meets(*[error(529)] * 100)
    for _ in range(3):
        start = trio.current_time()
        assert 1 < await rig.refreshes_in_a_pause(2000) <= 5
        assert rig.refreshes[-1].at - start < 300
    assert (await rig.status())["keep_warm_problem"] is None


@pytest.mark.parametrize(("wait", "times"), [("30", [240, 270]), ("60", [240])])
async def test_a_refresh_waits_as_long_as_it_is_asked_to_if_the_cache_lasts(
    warm, autojump_clock, wait, times
):
    rig = warm()
    rig.meets(error(429, headers={"retry-after": wait}))
    await rig.work()
    await trio.sleep(400)
    assert [seen.at for seen in rig.refreshes] == pytest.approx(times, abs=0.01)


@pytest.mark.parametrize("status", [401, 402, 403])
async def test_a_refused_key_ends_that_pause_s_refreshes_and_no_others(
    warm, autojump_clock, status
):
    rig = warm()
    rig.meets(error(status), error(status))
    counts = [await rig.refreshes_in_a_pause(2000) for _ in range(3)]
    assert counts == [1, 1, FIRST_HORIZON]


# Real misses.


@pytest.mark.parametrize(
    ("miss", "why"),
    [(a_write, "no cache"), (a_whole_answer, "answered in full"), (error(400), "status 400")],
)
async def test_two_misses_suspend_it_for_an_hour_and_it_comes_back_by_itself(
    warm, autojump_clock, miss, why
):
    rig = warm()
    rig.meets(miss, miss)
    assert [await rig.refreshes_in_a_pause(1000) for _ in range(3)] == [1, 1, 0]
    assert "keep-warm" in await rig.line()
    assert why in (await rig.status())["keep_warm_problem"]
    await trio.sleep(HOUR - 1700)
    assert (await rig.status())["keep_warm_problem"] is None
    assert await rig.refreshes_in_a_pause(2000) == FIRST_HORIZON


async def test_each_further_miss_doubles_the_suspension(warm, autojump_clock):
    rig = warm()
    rig.meets(*[a_write] * 4)
    await rig.refreshes_in_a_pause()
    for hours in (1, 2, 4):
        assert await rig.refreshes_in_a_pause() == 1
        await trio.sleep(hours * HOUR - 300)
        assert await rig.refreshes_in_a_pause() == 0
    assert await rig.refreshes_in_a_pause() == 1


async def test_misses_that_were_under_way_together_make_one_suspension(warm, autojump_clock):
    rig = warm()
    rig.meets(*[a_write] * 5)
    for session in "12345":
        await rig.work(session=session)
    await trio.sleep(250 + HOUR)
    assert await rig.refreshes_in_a_pause() == 1


async def test_a_suspension_is_for_one_backend(warm, autojump_clock):
    rig = warm()
    rig.meets(a_write, a_write)
    assert [await rig.refreshes_in_a_pause(model=OPUS) for _ in range(3)] == [1, 1, 0]
    assert await rig.refreshes_in_a_pause(model=SONNET) == 1


async def test_a_good_refresh_resets_the_count_of_misses(warm, autojump_clock):
    rig = warm()
    rig.meets(a_write, None, a_write, None, a_write)
    assert [await rig.refreshes_in_a_pause() for _ in range(6)] == [1] * 6
    assert (await rig.status())["keep_warm_problem"] is None


async def test_a_reload_ends_a_suspension(warm, autojump_clock):
    rig = warm()
    rig.meets(a_write, a_write)
    assert [await rig.refreshes_in_a_pause() for _ in range(3)] == [1, 1, 0]
    rig.reload(ADAPTIVE)
    assert await rig.refreshes_in_a_pause() == 1


# Turns that do not end well.


async def interrupted(rig, notation, ending):
    """Send a turn that the API accepts and bills, and whose client leaves if it hangs."""

    def begun(seen):
        usage = rig.billing.charge(seen.json, [], workspace_of(seen)).usage
        return sse_answer([*frames(message("Well", usage=usage))[:3], ending])

    rig.answer = begun
    with trio.move_on_after(5):
        await rig.work(notation)
    rig.answer = "ok"


OVERLOADED = frame("error", error={"type": "overloaded_error", "message": "Overloaded"})


@pytest.mark.parametrize("ending", [HANG, CUT, OVERLOADED], ids=["Esc", "a cut", "an error event"])
async def test_a_turn_that_was_accepted_and_then_interrupted_is_kept_warm(
    warm, autojump_clock, ending
):
    rig = warm()
    await rig.work()
    await interrupted(rig, "text", ending)
    await trio.sleep(700)
    assert [len(seen.json["messages"]) for seen in rig.refreshes] == [3, 3]
    await rig.work("text text")
    assert rig.has_read_its_cache


async def test_a_prompt_that_the_model_refused_is_never_sent_again(warm, autojump_clock):
    def refused(seen):
        usage = rig.billing.charge(seen.json, [], workspace_of(seen)).usage
        return sse_answer(frames(message([], usage=usage) | {"stop_reason": "refusal"}))

    rig = warm()
    await rig.work()
    rig.answer = refused
    await rig.work("text")
    rig.answer = "ok"
    await trio.sleep(700)
    assert [len(seen.json["messages"]) for seen in rig.refreshes] == [1, 1]


@pytest.mark.parametrize(
    "answer",
    [error(400), error(529), CUT, after(1000, "ok")],
    ids=["400", "529", "no response", "Esc before a response"],
)
@pytest.mark.parametrize("request_class", ["main", "compaction"])
@pytest.mark.parametrize("at", [100, 238], ids=["early", "when a refresh is due"])
async def test_after_a_turn_that_was_not_accepted_the_one_before_it_is_kept_warm(
    warm, autojump_clock, answer, request_class, at
):
    rig = warm()
    await rig.work()
    await trio.sleep(at)
    rig.answer = answer
    with trio.move_on_after(20):
        await rig.ask(history("text", TASK), request_class=request_class)
    rig.answer = "ok"
    await trio.sleep_until(700)
    assert [len(seen.json["messages"]) for seen in rig.refreshes] == [1, 1]
    await rig.work("text")
    assert rig.has_read_its_cache


async def test_no_refresh_is_paid_for_while_a_turn_renews_the_cache(warm, autojump_clock):
    rig = warm()
    await rig.work()
    await trio.sleep(230)
    rig.answer = after(100, "ok")
    await rig.work("text")
    assert rig.refreshes == []


# Failover.


def keyed(name):
    return upstream(f"http://{name}", name, auth={"mode": "api_key", "key": f"{name}-key"})


CHAIN = (
    keyed("first")
    + keyed("second")
    + table("[[models]]", id="chained", upstream_model={"first": OPUS, "second": OPUS})
)


async def fails_over(rig, notation, answer):
    rig.trouble = lambda seen: answer if seen.url.host == "first" else None
    await rig.work(notation, model="chained")
    assert rig.sent[-1].url.host == "second"
    rig.trouble = lambda seen: None


async def test_an_upstream_that_stood_in_for_one_turn_is_not_kept_warm(warm, autojump_clock):
    rig = warm(CHAIN)
    await fails_over(rig, "", error(529))
    await trio.sleep(2000)
    assert rig.refreshes == []


async def test_the_upstream_that_the_next_turn_returns_to_is_kept_warm(warm, autojump_clock):
    rig = warm(CHAIN)
    await rig.work(model="chained")
    await fails_over(rig, "text", error(529))
    await trio.sleep(700)
    assert [seen.url.host for seen in rig.refreshes] == ["first", "first"]
    await rig.work("text text", model="chained")
    assert rig.sent[-1].url.host == "first" and rig.has_read_its_cache
    assert (await rig.status())["refresh_spared"] > 0


async def test_a_stand_in_is_kept_warm_for_as_long_as_it_would_be_tried_first(warm, autojump_clock):
    rig = warm(CHAIN)
    await rig.work(model="chained")
    await fails_over(rig, "text", error(429, headers={"retry-after": "600"}))
    await trio.sleep(2000)
    assert [seen.url.host for seen in rig.refreshes] == ["second", "second"]


async def test_a_tier_that_stood_in_for_one_turn_is_not_kept_warm(warm, autojump_clock):
    rig = warm()
    await rig.work()
    rig.trouble = lambda seen: error(529) if seen.model == SONNET else None
    statuses = [(await rig.work("text")).status for _ in range(3)]
    assert (statuses, rig.sent[-1].model) == ([529, 529, 200], OPUS)
    rig.trouble = lambda seen: None
    await trio.sleep(700)
    assert [seen.model for seen in rig.refreshes] == [SONNET, SONNET]
    await rig.work("text text")
    assert rig.sent[-1].model == SONNET and rig.has_read_its_cache


async def test_a_tier_that_goes_on_standing_in_is_kept_warm(warm, autojump_clock):
    rig = warm()
    await rig.work()
    unknown = error(404, f"model: {SONNET}")
    rig.trouble = lambda seen: unknown if seen.model == SONNET else None
    await rig.work("text")
    await trio.sleep(500)
    assert [seen.model for seen in rig.refreshes] == [OPUS, OPUS]


async def test_an_account_that_another_session_found_limited_is_not_kept_warm(warm, autojump_clock):
    pool = table("[[upstreams]]", name="pool", kind="anthropic", base_url="http://pool")
    accounts = ", ".join(f'{{ name = "{name}", key = "{name}" }}' for name in "ab")
    pool += f'auth = {{ mode = "api_key", accounts = [{accounts}] }}\n'
    rig = warm(pool + table("[[routes]]", model=OPUS, provider="pool"))
    await rig.work(model=OPUS)
    key = rig.sent[0].headers["authorization"]
    limited = error(429, headers={"retry-after": "3000"})
    rig.trouble = lambda seen: limited if seen.headers["authorization"] == key else None
    for session in "123456":
        await rig.work(session=session, model=OPUS)
    await trio.sleep(250)
    assert rig.refreshes and all(seen.headers["authorization"] != key for seen in rig.refreshes)


# Reloads that take a caller's rights away.

OWN_KEY = keyed("own") + table("[[routes]]", model=OPUS, provider="own")
OTHER_MODELS = table("[server.auth.models]", me=[SONNET])


@pytest.mark.parametrize("at", [5, 15], ids=["during the turn", "after it"])
@pytest.mark.parametrize(
    ("before", "tokens", "after_it", "count"),
    [
        (AUTH, "me:gateway-token,you:another-token", AUTH, FIRST_HORIZON),
        (AUTH, "you:another-token", AUTH, 0),
        (AUTH, "me:a-new-token", AUTH, 0),
        (AUTH, "me:gateway-token", AUTH + OTHER_MODELS, 0),
        ("", "you:another-token", AUTH, 0),
    ],
    ids=["another is added", "revoked", "replaced", "other models", "tokens are now needed"],
)
async def test_the_owner_s_key_is_not_spent_for_a_caller_who_has_lost_the_right(
    warm, autojump_clock, nursery, at, before, tokens, after_it, count
):
    rig = warm(OWN_KEY + before, answer=after(10, "ok"))
    with_token = headers() | {"x-shunt-token": "gateway-token"}
    nursery.start_soon(rig.turn, request(model=OPUS), with_token)
    await trio.sleep(at)
    rig.gateway.adopt(parse(UPSTREAMS + OWN_KEY + after_it, {"SHUNT_CLIENT_TOKENS": tokens}))
    await trio.sleep(2000)
    assert (len(rig.sent), len(rig.refreshes)) == (1 + count, count)
