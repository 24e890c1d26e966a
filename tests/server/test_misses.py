"""Each cache miss gets the cause that was made, and the price that the mock billed for it."""

import copy
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pytest
import trio
import trio.testing
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shunt_trio.cost.causes import Finding
from shunt_trio.cost.changes import first_change
from shunt_trio.cost.miss import Cause
from shunt_trio.routing.state import Conversation
from shunt_trio.server import miss_finder
from shunt_trio.upstream.translate.chat_request import to_chat
from shunt_trio.upstream.translate.responses_request import to_responses
from shunt_trio.wire.rawjson import encode
from shunt_trio.wire.request import Request
from tests.ledger.reports import SESSION, why
from tests.ledger.stored import running
from tests.routing.rig import FAILING, Rig, parsed
from tests.support.anthropic_streams import error, reply, text
from tests.support.configs import OPUS, SONNET, TODAYS, table, tiers, upstream
from tests.support.conversation import MARKER, headers, history, login, request, tool, user

ADAPTIVE = tiers("adaptive", **TODAYS)
NO_KEEP_WARM = table("[server]", keep_warm=False)
TASK = "A long task. " * 2000
SUMMARY = "This session is being continued from a previous conversation. " + "So far. " * 800
TOOLS = request()["tools"]
SYSTEM = request()["system"]


@pytest.fixture
def start(nursery):
    def start(config=ADAPTIVE, **options):
        rig = Rig(config, **options)
        nursery.start_soon(rig.gateway.keep_warm.run)
        return rig

    return start


async def work(rig, notation="", said=(), **body):
    """Send a turn, and return its miss as `/status` shows it."""
    messages = history(notation, TASK) if isinstance(notation, str) else notation
    received = await rig.turn(request(messages, **body), headers(SESSION) | dict(said))
    assert received.status == 200, received.body
    return (await rig.status())["sessions"][0]["timeline"][-1].get("miss")


async def test_a_move_names_both_models_and_the_reason_and_is_priced_above_a_read(
    start, autojump_clock
):
    rig = start()
    assert await work(rig, "Read") is None
    miss = await work(rig, f"Read {FAILING}")
    left = rig.billing.charges[0].prompt
    assert (miss["cause"], miss["tokens"]) == ("model_changed", left)
    assert miss["dollars"] == pytest.approx(left * (5 - 0.2) / 1e6)
    assert miss["detail"].startswith("Moved from Sonnet to Opus. Tool calls failed twice")
    assert miss["detail"].endswith("Opus had no cache of this session.")


async def test_a_return_to_a_model_pays_only_for_what_was_added_meanwhile(start, autojump_clock):
    rig = start()
    await work(rig, model=SONNET)
    messages = [*history("text", TASK)[:-1], user("A long reply. " * 1000)]
    await work(rig, messages, model=OPUS)
    miss = await work(rig, messages + history("Read")[1:], model=SONNET)
    first, second, _ = rig.billing.charges
    assert miss["tokens"] == second.prompt - first.prompt
    assert miss["detail"] == (
        "Moved from Opus to Sonnet. The client asked for another model."
        " Sonnet had only an earlier part of this session cached."
    )


async def test_another_id_for_the_same_model_is_no_miss(start, autojump_clock):
    rig = start()
    await work(rig)
    assert await work(rig, "text", model=SONNET) is None
    assert await work(rig, "text text") is None


LOGIN, LOGINS_FIELDS = login()
HOUR_LONG = {"marker": MARKER | {"ttl": "1h"}}


@pytest.mark.parametrize(
    ("config", "said", "body", "reason"),
    [
        (ADAPTIVE, {}, {}, "Keep-warm had stopped after 20 minutes."),
        (NO_KEEP_WARM + ADAPTIVE, {}, {}, "turned off"),
        (ADAPTIVE, LOGIN, {"model": OPUS}, "needs an API key"),
        (ADAPTIVE, {}, HOUR_LONG, "one-hour cache"),
        (ADAPTIVE, {"user-agent": "claude-cli/2 (external, sdk-cli)"}, {}, "`-p` run"),
        (ADAPTIVE, {"user-agent": "Anthropic/Python"}, {}, "covers other clients only"),
        (ADAPTIVE, {}, {"compaction": {}}, "such settings"),
        (table("[budget]", day=0.001) + ADAPTIVE, {}, {}, "budget was used up"),
    ],
)
async def test_an_expiry_tells_the_pause_and_why_keep_warm_did_not_bridge_it(
    start, autojump_clock, config, said, body, reason
):
    rig = start(config)
    await work(rig, "", said, **body)
    await trio.sleep(70 * 60)
    rig.reload(ADAPTIVE)
    miss = await work(rig, "text", said, **body)
    assert miss["cause"] == "expired"
    assert "a pause of 70 minutes" in miss["detail"] and reason in miss["detail"]


async def test_an_expiry_during_a_sleep_says_so(start, suspend):
    rig = start()
    await work(rig)
    suspend(3 * 3600)
    detail = (await work(rig, "text"))["detail"]
    assert "a pause of 3 hours" in detail and "the machine slept" in detail


@pytest.mark.parametrize(
    ("pause", "cause", "words"),
    [(10, "unknown", "cannot be told"), (600, "expired", "the gateway was restarted")],
)
async def test_after_a_restart_only_what_is_still_known_is_named(
    tmp_path, suspend, pause, cause, words
):
    path = tmp_path / "ledger.sqlite"
    async with running(path, ADAPTIVE) as rig:
        await work(rig, model=OPUS)
    suspend(pause)
    async with running(path, ADAPTIVE, rig.api) as rig:
        miss = await work(rig, "text", model=OPUS, tools=TOOLS[1:])
    assert miss["cause"] == cause and words in miss["detail"]


async def test_a_miss_puts_no_text_of_a_request_on_the_disk_or_in_the_log(tmp_path, caplog):
    caplog.set_level("INFO")
    async with running(tmp_path / "ledger.sqlite", ADAPTIVE) as rig:
        await work(rig)
        assert await work(rig, "text", tools=[*TOOLS, tool("mcp__private")])
    written = b"".join(file.read_bytes() for file in tmp_path.iterdir()) + caplog.text.encode()
    assert b"1 tool added" in written
    assert b"mcp__private" not in written and b"A long task" not in written


def test_a_cache_that_release_0_2_0_saved_still_tells_what_its_last_turn_left():
    sample = Path(__file__).parents[1] / "ledger/format-1.sqlite"
    with closing(sqlite3.connect(f"file:{sample}?immutable=1", uri=True)) as database:
        rows = database.execute("SELECT value FROM state WHERE name = 'conversations'").fetchall()
    last_turns = [msgspec.json.decode(row, type=Conversation).cache.last_turn for [row] in rows]
    assert sorted(last.prefix.cached for last in last_turns) == [181, 181, 269]


async def test_a_pause_that_keep_warm_bridged_is_no_miss_and_hides_no_other_cause(
    start, autojump_clock
):
    rig = start()
    await work(rig)
    await trio.sleep(700)
    assert await work(rig, "text") is None
    await trio.sleep(700)
    assert (await work(rig, "text text", tools=TOOLS[1:]))["cause"] == "tools_changed"


async def test_changed_tools_are_named_in_why_and_nowhere_else(start, autojump_clock):
    rig = start()
    await work(rig)
    await work(rig, "text", tools=[tool("Agent", "Other."), *TOOLS[2:], tool("mcp__new")])
    miss = (await why(rig))["turns"][-1]["miss"]
    counts = "The tool list changed: 1 tool added, 1 tool removed and 1 tool edited"
    assert miss["detail"] == f"{counts} (mcp__new, Bash, Agent)."
    assert "mcp__new" not in (await rig.get("/status")).body.decode()


async def test_a_failover_names_both_upstreams_and_the_error(start, autojump_clock):
    chain = "".join(upstream(f"http://{name}", name) for name in ("one", "two"))
    chain = chain.replace('"passthrough"', '{ mode = "api_key", key = "key" }')
    rig = start(chain + table("[[models]]", id="both", upstream_model={"one": OPUS, "two": OPUS}))
    await work(rig, model="both")
    rig.answer = lambda seen: error(529) if seen.url.host == "one" else "ok"
    miss = await work(rig, "text", model="both")
    assert miss["cause"] == "account_changed"
    assert "two answered in place of one" in miss["detail"] and "overloaded" in miss["detail"]
    await trio.sleep(2000)
    rig.answer = "ok"
    miss = await work(rig, "text text", model="both")
    assert miss["detail"].endswith("one comes first, and two had only stood in for it.")


async def test_a_key_that_a_reload_changed_is_named(start, autojump_clock):
    def keyed(key):
        own = upstream("http://own", "own", auth={"mode": "api_key", "key": key})
        return own + table("[[routes]]", model=OPUS, provider="own")

    rig = start(keyed("old"))
    await work(rig, model=OPUS)
    rig.reload(keyed("new"))
    miss = await work(rig, "text", model=OPUS)
    assert miss["cause"] == "account_changed" and "A reload changed the key" in miss["detail"]


async def test_a_login_s_new_token_is_not_taken_for_another_account(start, autojump_clock):
    rig = start()
    await work(rig, "", LOGIN, **LOGINS_FIELDS)
    renewed = LOGIN | {"authorization": "Bearer renewed"}
    miss = await work(rig, "text", renewed, tools=TOOLS[1:], **LOGINS_FIELDS)
    assert miss["cause"] == "tools_changed"


def never_reads(seen):
    return reply(seen, "ok", {"cache_creation_input_tokens": 9000, "output_tokens": 1})


async def test_what_a_cache_ignores_is_not_named_as_a_cause(start, autojump_clock):
    rig = start(answer=never_reads)
    await work(rig)
    prompt = {"content": TASK, "role": "user"}
    deferred = tool("mcp__later") | {"defer_loading": True}
    miss = await work(rig, [prompt, *history("text")[1:]], tools=[*TOOLS, deferred])
    assert miss["cause"] == "unknown" and "Nothing in the request had changed" in miss["detail"]


async def test_markers_that_are_gone_put_the_cache_out_of_reach(start):
    rig = start()
    await work(rig)
    miss = await work(rig, "text", {"x-claude-code-request-class": "main"}, marker=None)
    assert miss["cause"] == "out_of_reach"


@pytest.mark.parametrize("kind", ["responses", "openai_chat"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": TOOLS}, "tools_changed"),
        ({"system": [*SYSTEM, text("More.")]}, "system_changed"),
        ({"output_config": {"effort": "low"}}, "settings_changed"),
        ({"messages": history("text", "Another task.")}, "history_changed"),
        ({}, "unknown"),
    ],
)
def test_a_change_is_found_in_a_translated_request_too(kind, change, cause):
    key = {"mode": "api_key", "key": "k"}
    config = parsed(upstream("http://openai/v1", "openai", kind, key, dialect="openai"))
    translate = {"responses": to_responses, "openai_chat": to_chat}[kind]
    before, after = (
        bytes(translate(Request.parse(encode(body)), config.backend("openai", "gpt-5.5")).body)
        for body in (request(tools=None), request("text", tools=None) | change)
    )
    found = first_change(Finding(Cause.UNKNOWN, 1, 0), before, after, has_longer_life=False)
    assert (found.cause, found.was_compared) == (cause, not change)


async def test_without_the_previous_request_it_says_that_it_cannot_tell(
    start, autojump_clock, monkeypatch
):
    monkeypatch.setattr(miss_finder, "MAX_BYTES", len(TASK) * 3 // 2)
    rig = start()
    await work(rig)
    await rig.ask(history("", TASK), "another session")
    miss = await work(rig, "text", tools=TOOLS[1:])
    assert miss["cause"] == "unknown" and "cannot be told" in miss["detail"]


async def test_side_requests_and_sub_agents_neither_miss_nor_make_a_miss(start, autojump_clock):
    rig = start()
    await work(rig)
    assert await work(rig, [user("Title.")], {"x-claude-code-request-class": "auxiliary"}) is None
    assert await work(rig, [user("Look. " * 900)], {"x-claude-code-agent-id": "a"}) is None
    assert await work(rig, "text") is None


async def test_a_client_that_caches_nothing_has_no_misses(start, autojump_clock):
    rig = start()
    said = {"x-claude-code-request-class": "main"}
    assert [await work(rig, each, said, marker=None) for each in ("", "text")] == [None, None]


async def test_the_status_line_shows_a_costly_miss_until_the_next_prompt(start, autojump_clock):
    rig = start()
    long = "A very long task. " * 20_000

    async def line_after(notation, tools):
        await work(rig, history(notation, long), tools=tools)
        return await rig.line(SESSION)

    assert "miss" not in await line_after("", TOOLS)
    assert "cache miss +$0.22 (tools changed)" in await line_after("Read", TOOLS[1:])
    assert "cache miss +$0.22" in await line_after("Read Read", TOOLS[1:])
    assert "miss" not in await line_after("Read Read text", TOOLS[1:])


async def test_the_status_line_leaves_out_a_cheap_miss(start, autojump_clock):
    rig = start()
    await work(rig)
    assert await work(rig, "text", tools=TOOLS[1:])
    assert "miss" not in await rig.line(SESSION)


# One change in a random conversation.


@dataclass
class Client:
    """What a client will send next. Each change below edits it, and returns the words to expect."""

    messages: list
    body: dict
    said: dict = field(default_factory=dict)
    once: dict = field(default_factory=dict)  # headers for the next turn alone
    pause: int = 0


def compact_with_a_hint(client, draw):
    client.messages = [user("What was done. " * 400)]
    client.once["x-claude-code-context-compacted"] = "auto"
    return "compacted", "summary"


def compact_without_a_hint(client, draw):
    client.messages = [user(SUMMARY)]
    return "compacted", "summary"


def change_model(client, draw):
    client.body["model"] = OPUS
    return "model_changed", "from Sonnet to Opus"


def change_key(client, draw):
    client.said["x-api-key"] = "another-key"
    return "account_changed", "another key"


def pause(client, draw):
    client.pause = 60 * (26 + draw % 60)
    return "expired", f"{client.pause // 60} minutes"


def change_tools(client, draw):
    tools, words = [
        ([*TOOLS, tool("mcp__new")], "added"),
        (TOOLS[:-1], "removed"),
        ([tool("Agent", "Another."), *TOOLS[1:]], "edited"),
        (TOOLS[::-1], "order"),
    ][draw % 4]
    client.body["tools"] = tools
    return "tools_changed", words


def change_system(client, draw):
    index = 1 + draw % 2
    client.body["system"] = system = copy.deepcopy(SYSTEM)
    system[index]["text"] += " Today is Monday."
    return "system_changed", f"Block {index + 1} "


def change_setting(client, draw):
    change, words = [
        ({"output_config": {"effort": "low"}}, "effort"),
        ({"thinking": {"type": "adaptive", "display": "summarized"}}, "thinking"),
        ({"tool_choice": {"type": "none"}}, "tool_choice"),
        (HOUR_LONG, "life"),
    ][draw % 4]
    client.body |= change
    return "settings_changed", words


def edit_a_message(client, draw):
    prompts = [at for at, each in enumerate(client.messages[:-2]) if each["role"] == "user"]
    index = prompts[draw % len(prompts)]
    client.messages[index]["content"][0]["content" if index else "text"] = "Other. " * 900
    return "history_changed", f"message {index + 1} "


def rewind(client, draw):
    index = 2 * (draw % ((len(client.messages) - 1) // 2))
    client.messages = client.messages[: max(index - 1, 0)]
    client.messages += history("text")[1:2] * bool(index) + [user("Try another way. " * 300)]
    return "history_changed", f"message {max(index, 1)} "


def add_many_blocks(client, draw):
    client.messages[-1]["content"] += [text(f"File {number}.") for number in range(20)]
    return "out_of_reach", "marker"


def change_nothing(client, draw):
    return None, ""


CHANGES = [
    compact_with_a_hint,
    compact_without_a_hint,
    change_model,
    change_key,
    pause,
    change_tools,
    change_system,
    change_setting,
    edit_a_message,
    rewind,
    add_many_blocks,
    change_nothing,
]


def exchange(step, calls):
    """Return an answer with parallel calls, and their long results."""
    answer, results = history("text " * step + "+".join(["Read"] * calls))[-2:]
    for result in results["content"]:
        result["content"] = f"Line {step}. " * 500
    return [answer, results]


async def converse(steps, change, at, draw, model):
    """Return the gateway's account of a conversation, the mock's bill, and what was changed."""
    rig, client = Rig(ADAPTIVE), Client([user(TASK)], {"model": model})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.gateway.keep_warm.run)
        await work(rig, client.messages, **client.body)
        for step, (calls, seconds) in enumerate(steps, 1):
            client.messages += exchange(step, calls)
            client.pause = seconds
            if step == at:
                made = change(client, draw)
            await trio.sleep(client.pause)
            await work(rig, client.messages, client.said | client.once, **client.body)
            client.once = {}
        nursery.cancel_scope.cancel()
    return await why(rig), rig.billing, made


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=6, phases=[Phase.generate])
@given(
    steps=st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1200)), min_size=1, max_size=5),
    place=st.integers(0, 100),
    draw=st.integers(0, 1000),
    model=st.sampled_from(["claude-auto", SONNET]),
)
def test_the_named_cause_is_the_one_that_was_made_and_the_parts_add_up_to_the_bill(
    change, steps, place, draw, model
):
    at = 1 + place % len(steps)
    clock = trio.testing.MockClock(autojump_threshold=0)
    told, billing, (cause, words) = trio.run(converse, steps, change, at, draw, model, clock=clock)
    turns = told["turns"]
    found = {number: turn["miss"] for number, turn in enumerate(turns) if turn.get("miss")}
    assert {number: miss["cause"] for number, miss in found.items()} == (
        {at: cause} if cause else {}
    )
    if cause:
        before, missed = [charge for charge in billing.charges if charge.output > 0][
            at - 1 : at + 1
        ]
        assert words in found[at]["detail"]
        assert found[at]["tokens"] == min(before.prompt, missed.prompt) - missed.read
    parts = told["parts"]
    assert sum(parts.values()) == pytest.approx(billing.total)
    refreshes = [charge for charge in billing.charges if not charge.output]
    assert parts["keep_warm"] == pytest.approx(sum(charge.dollars for charge in refreshes))
    assert parts["rewrites"] == pytest.approx(sum(miss["dollars"] for miss in found.values()))
