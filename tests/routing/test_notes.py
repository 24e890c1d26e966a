"""What the gateway adds stays in place, for models that bind their thinking to the conversation."""

import json

import pytest

from shunt_trio.routing.notes import MAX_NOTES
from tests.routing.rig import NOTES, Rig
from tests.support import anthropic_binding
from tests.support.anthropic_api import in_order
from tests.support.anthropic_streams import error, thinking, tool_use
from tests.support.configs import OPUS, SONNET, TODAYS, router, tiers
from tests.support.conversation import assistant, system, tool_result, user

NOTING = tiers("adaptive", handoff_notes=NOTES, settle_turns=2, **TODAYS)
PLANNING = tiers(
    "plan_execute",
    planning_prompt="Plan.",
    handoff_prompt="Go.",
    planner_reasoning_as_text=True,
    **TODAYS,
)
REVIEWING = router("advisor", executor_target=SONNET, advisor_target="judge")
WORK = "Read Bash! Bash! Edit Edit Edit text Edit Read"


class Client:
    """Keeps the history as Claude Code does: with the model's thinking, and without our notes."""

    def __init__(self, config):
        self.rig = Rig(config, judge="REDO Test it.")
        self.messages = [user("Fix the build."), system("Today is Monday.")]

    async def work(self, notation, **hints):
        for word in notation.split():
            said = "Done." if word == "text" else tool_use(word.rstrip("!"))
            self.rig.answer = [thinking(f"Thought {len(self.messages)}."), said]
            content = await self.ask(self.messages, **hints)
            result = word != "text" and tool_result(said["id"], failed=word.endswith("!"))
            self.messages += [assistant(*content), user(result or "Go on.")]

    async def ask(self, messages, body=(), **hints):
        received = await self.rig.ask(messages, body={"stream": False, **dict(body)}, **hints)
        assert received.status == 200, received.body
        return received.json()["content"]

    def times_said(self, words):
        return json.dumps(self.rig.sent[-1].json["messages"]).count(words)

    @property
    def has_lost_thinking(self):
        return any(list(anthropic_binding.misfits(seen.json)) for seen in self.rig.sent)


adding = pytest.mark.parametrize(
    ("config", "words"),
    [
        pytest.param(NOTING, ["Up.", "Down."], id="handoff notes"),
        pytest.param(PLANNING, ["Plan.", "Go.", "stage is over", "<planner_r"], id="plan_execute"),
        pytest.param(REVIEWING, ["Test it."], id="advisor"),
    ],
)


@adding
async def test_a_note_is_added_once_and_costs_no_thinking_and_no_cache(config, words):
    client = Client(config)
    await client.work(WORK)
    assert [client.times_said(each) for each in words] == [1] * len(words)
    assert not client.has_lost_thinking
    assert len({json.dumps(seen.json["system"]) for seen in client.rig.sent}) == 1
    before = {}
    for charge in client.rig.billing.charges:
        if charge.model in (OPUS, SONNET):
            assert charge.read >= before.get(charge.model, 0)
            before[charge.model] = charge.prompt - charge.input


@adding
@pytest.mark.parametrize(
    "how",
    [
        {"request_class": "auxiliary"},
        {"agent": "fork", "request_class": "subagent"},
        {"body": {"model": OPUS}},
        {"session": "a fork of the session"},
    ],
    ids=str,
)
async def test_a_note_goes_on_every_request_that_carries_its_history(config, words, how):
    client = Client(config)
    await client.work(WORK)
    await client.ask(client.messages, **how)
    assert client.times_said(words[0]) and not client.has_lost_thinking


@adding
async def test_a_note_outlives_the_router_that_added_it(config, words):
    client = Client(config)
    await client.work(WORK)
    client.rig.reload(tiers(**TODAYS))
    await client.work("Read Read")
    assert client.times_said(words[0]) == 1 and not client.has_lost_thinking


@adding
async def test_after_a_restart_the_api_is_told_to_drop_what_no_longer_fits(config, words):
    client = Client(config)
    await client.work(WORK)
    assert all("block_binding" not in seen.json["thinking"] for seen in client.rig.sent)
    client.rig = Rig(config, judge="APPROVE")
    await client.work("Read Read")
    assert client.has_lost_thinking


async def test_the_retry_of_a_failed_turn_has_its_note_once():
    client = Client(NOTING)
    await client.work("Bash! Bash!")
    client.rig.answer = in_order(error(529), "ok")
    await client.rig.ask(client.messages)
    await client.ask(client.messages)
    assert client.times_said("Up.") == 1


async def test_another_session_with_the_same_prompt_gets_no_note():
    client = Client(PLANNING)
    await client.work("Read")
    await client.ask(client.messages[:2], {"model": OPUS}, session="another")
    assert client.times_said("Plan.") == 0


async def test_a_rewind_to_the_planning_takes_the_planning_prompt_back_again():
    client = Client(PLANNING)
    await client.work("Read Edit Edit")
    del client.messages[4:]
    await client.work("Read Read")
    assert client.times_said("stage is over") == 1 and not client.has_lost_thinking


async def test_sub_agents_do_not_push_their_parents_notes_out():
    client = Client(PLANNING)
    await client.work("Read Read")
    for agent in range(MAX_NOTES + 1):
        await client.ask([user(f"Task {agent}.")], agent=str(agent))
    await client.work("Read")
    assert not client.has_lost_thinking


@pytest.mark.parametrize("who", [{"agent": "twin"}, {"session": "another"}])
async def test_a_history_that_only_begins_alike_gets_no_note(who):
    client = Client(REVIEWING)
    await client.work("text Read")
    client.rig.judge = "APPROVE"
    await client.ask([*client.messages[:2], assistant("Another answer."), user("On.")], **who)
    assert client.times_said("Test it.") == 0


async def test_a_note_stays_when_the_client_drops_its_early_thinking():
    client = Client(NOTING)
    await client.work("Bash! Bash! Read")
    for message in client.messages[2:6:2]:
        del message["content"][0]
    await client.work("Read")
    assert client.times_said("Up.") == 1 and not client.has_lost_thinking


async def test_a_fork_that_goes_on_under_a_plain_model_keeps_its_notes():
    client = Client(NOTING)
    await client.work("Bash! Bash! Read")
    await client.ask(client.messages, {"model": OPUS}, session="fork")
    assert client.times_said("Up.") == 1


async def test_planning_without_a_session_loses_no_thinking():
    client = Client(PLANNING)
    await client.work("Read Read Read", session=None)
    assert not client.has_lost_thinking


async def test_thinking_between_tools_survives_a_lost_note_without_a_block_binding():
    config = tiers("plan_execute", capable_target=OPUS, efficient_target="claude-sonnet-5-5")
    client = Client(config)
    await client.work("Read Edit Edit Edit")
    client.rig = Rig(config)
    await client.ask(client.messages, {"thinking": {"type": "between_tools"}})
    assert client.rig.sent[-1].json["thinking"] == {"type": "between_tools"}


def searching(call):
    """A call of the client's, beside one of the server's that waits for the client's result."""
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    return [assistant(search, call), user(tool_result(call["id"], failed=call["name"] == "Bash"))]


@pytest.mark.parametrize(
    ("config", "before", "call", "words"),
    [
        pytest.param(NOTING, "Bash!", "Bash", "Up.", id="handoff note"),
        pytest.param(PLANNING, "Read", "Edit", "Go.", id="plan_execute"),
    ],
)
async def test_a_note_waits_until_a_server_tools_call_has_its_result(config, before, call, words):
    client = Client(config)
    await client.work(before)
    client.messages += searching(tool_use(call))
    await client.ask(client.messages)
    assert client.times_said(words) == 0
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    client.messages += [assistant(found, tool_use("Read", "a")), user(tool_result("a"))]
    await client.ask(client.messages)
    assert client.times_said(words) == 1


async def test_an_answer_that_ends_a_server_tools_call_is_not_sent_back():
    client = Client(REVIEWING)
    await client.ask([*client.messages, *searching(tool_use("Read"))])
    assert (len(client.rig.sent), client.rig.asked) == (1, [])
