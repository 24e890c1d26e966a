"""A miss is reported only where there was one, and its words say only what was seen."""

import pytest
import trio

from shunt_trio.cost.causes import find_miss
from shunt_trio.cost.prompt_cache import Prompt, PromptCache
from shunt_trio.wire.usage import Usage
from tests.ledger.reports import SESSION, why
from tests.routing.rig import FAILING, Rig, after, parsed
from tests.server.test_misses import ADAPTIVE, SYSTEM, TASK, TOOLS, work
from tests.support.anthropic_streams import blocks_of, error, reply, text
from tests.support.configs import OPUS, SONNET, table, upstream
from tests.support.conversation import history, login, user
from tests.support.providers import search_results

KEY = {"mode": "api_key", "key": "key"}
TWO_UPSTREAMS = "".join(upstream(f"http://{name}", name, auth=KEY) for name in ("one", "two"))


def using(read=0, written=0, plain=0, content="ok"):
    counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return lambda seen: reply(seen, content, counts | {"input_tokens": plain, "output_tokens": 1})


@pytest.mark.parametrize(("tools", "cause"), [(TOOLS, None), (TOOLS[1:], "tools_changed")])
async def test_counts_that_a_server_tool_has_added_up_do_not_make_the_next_turn_a_miss(
    autojump_clock, tools, cause
):
    found = search_results()
    rig = Rig(ADAPTIVE, answer=using(read=20_000, written=23_000, content=found), strict=False)
    await work(rig, [user(TASK)])
    rig.answer = using(written=23_100) if cause else using(read=20_000, written=3100)
    messages = [user(TASK), {"role": "assistant", "content": blocks_of(found)}, user("Go on.")]
    miss = await work(rig, messages, tools=tools)
    assert (miss and miss["cause"]) == cause


@pytest.mark.parametrize("stream", [True, False])
async def test_a_turn_that_was_sent_before_the_last_one_was_answered_is_no_miss(
    autojump_clock, stream
):
    rig = Rig(ADAPTIVE, answer=after(10, "ok"))
    async with trio.open_nursery() as nursery:
        for task in (TASK, f"Another. {TASK}"):
            nursery.start_soon(lambda task=task: work(rig, [user(task)], stream=stream))
            await trio.sleep(1)
    assert [turn["miss"] for turn in (await why(rig))["turns"]] == [None, None]


async def test_claude_code_s_attribution_line_hides_no_other_change(autojump_clock):
    rig = Rig(ADAPTIVE)
    await work(rig)
    system = [text("x-anthropic-billing-header: cc_version=2.1.359.b47;"), *SYSTEM[1:]]
    miss = await work(rig, "text", system=system, output_config={"effort": "low"})
    assert miss["cause"] == "settings_changed"


async def test_a_move_within_a_chain_of_two_models_is_not_put_down_to_the_client(autojump_clock):
    models = table("[[models]]", id="both", upstream_model={"one": OPUS, "two": SONNET})
    rig = Rig(TWO_UPSTREAMS + models)
    await work(rig, model="both")
    rig.answer = lambda seen: (
        error(429, headers={"retry-after": "30"}) if seen.url.host == "one" else "ok"
    )
    await rig.ask(session="another", body={"model": "both"})
    miss = await work(rig, "text", model="both")
    assert miss["detail"].startswith("Moved from Opus to Sonnet. Opus was passed over")
    await trio.sleep(2000)
    rig.answer = "ok"
    miss = await work(rig, "text text", model="both")
    assert "Opus comes first, and Sonnet had only stood in for it." in miss["detail"]


async def test_a_return_from_the_tier_that_stood_in_says_so(autojump_clock):
    limited = error(429, headers={"retry-after": "200"})
    rig = Rig(ADAPTIVE, answer=lambda seen: limited if seen.model == OPUS else "ok")
    await work(rig, FAILING)
    assert rig.sent[-1].model == SONNET
    rig.answer = "ok"
    await trio.sleep(280)
    miss = await work(rig, f"{FAILING} Read")
    assert "Opus comes first, and Sonnet had only stood in for it." in miss["detail"]


async def test_an_upstream_that_a_budget_bars_is_not_said_to_have_failed(autojump_clock):
    free = table('[catalog."local"]', input_price=0, output_price=0)
    models = table("[[models]]", id="both", upstream_model={"one": OPUS, "two": "local"})
    rig = Rig(TWO_UPSTREAMS + models + free + table("[budget]", day=0.001), strict=False)
    rig.answer = using(written=20_000)
    await work(rig, model="both")
    miss = await work(rig, "text", model="both")
    assert "A budget was used up, and Opus costs money." in miss["detail"]


@pytest.mark.parametrize(("left", "read"), [(1000, 0), (10_200, 8192)])
def test_a_provider_that_caches_in_coarse_steps_has_not_missed_by_a_step(left, read):
    config = parsed(upstream("http://openai/v1", "openai", "responses", KEY, dialect="openai"))
    backend, cache = config.backend("openai", "gpt-5.5"), PromptCache()
    cache.write(backend, Prompt((), 0, 300), Usage(input=left - 1, cache_read=1))
    used = Usage(input=left + 100 - read, cache_read=read)
    assert find_miss(cache.last_turn, backend, Prompt((), 10, 300), used) is None


@pytest.mark.parametrize(
    ("tools", "words"), [(TOOLS, "The cache had probably expired"), (TOOLS[1:], "The tool list")]
)
async def test_a_cache_of_unknown_life_is_not_blamed_where_a_change_was_seen(
    autojump_clock, tools, words
):
    route = table("[[routes]]", model="other", provider="one")
    rig = Rig(TWO_UPSTREAMS + route, answer=using(read=1000, plain=20_000), strict=False)
    await work(rig, model="other")
    await trio.sleep(360)
    assert (await work(rig, "text", model="other", tools=tools))["detail"].startswith(words)


async def test_a_subscriber_s_miss_is_shown_in_tokens_though_a_key_paid_for_something_else(
    autojump_clock,
):
    rig, (said, fields) = Rig(ADAPTIVE), login()
    await work(rig, [user("Title.")], {"x-claude-code-request-class": "auxiliary"})
    for notation, tools in (("", TOOLS), ("Read", TOOLS[1:])):
        await work(rig, history(notation, TASK * 10), said, tools=tools, **fields)
    assert "cache miss of " in await rig.line(SESSION)


@pytest.mark.parametrize(
    ("history_after", "cause"),
    [([user("What was done. " * 400)], "compacted"), (history("text", TASK), "tools_changed")],
)
async def test_a_summary_that_the_client_does_not_announce_is_known_by_the_request_for_it(
    autojump_clock, history_after, cause
):
    rig = Rig(ADAPTIVE)
    await work(rig)
    await work(rig, "text", {"x-claude-code-request-class": "compaction"}, marker=None)
    assert (await work(rig, history_after, tools=TOOLS[1:]))["cause"] == cause
