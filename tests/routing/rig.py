"""A gateway with one router, between a scripted model and a scripted judge."""

import inspect
import json
from collections import Counter

import trio

from shunt_trio.config.load import parse
from shunt_trio.cost.wallet import Wallet
from shunt_trio.routing.base import Turn
from shunt_trio.routing.state import State
from shunt_trio.wire.hints import Hints
from shunt_trio.wire.request import Request
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, reply
from tests.support.configs import CAPABLE, EFFICIENT, router, tiers
from tests.support.conversation import headers, login, request
from tests.support.inprocess import InProcess
from tests.support.upstream import CUT, Answer, Upstream

UPSTREAMS = configs.upstream("http://127.0.0.1:1") + configs.judge("http://127.0.0.1:2")
SMALL = "claude-haiku-4-5"

# Histories, by what the default stage router makes of them.
QUIET, EDITING, STRUGGLING, FAILING = (
    "Read",
    "Read Edit Edit Write",
    "Read Read Bash! Read",
    "Bash! Bash!",
)
NOTES = {"escalation_note": "Up.", "deescalation_note": "Down."}
TOKENS = {"SHUNT_CLIENT_TOKENS": "me:gateway-token"}
AUTH = "[server.auth]\n"
TOO_LONG = error(400, "prompt is too long: 300000 tokens > 200000 maximum")


def verdict(p_solve, rule="SUP-1", boundary="supported", **more):
    fields = {"crux": "c", "primary_rule": rule, "capability_boundary": boundary}
    return json.dumps(fields | {"p_solve": p_solve} | more)


def escalate(answer):
    return json.dumps({"reason": "r", "escalate": answer})


EASY, HARD = verdict(0.9), verdict(0.1)
_JUDGED = {"classifier_target": "judge", "strong_target": CAPABLE, "weak_target": EFFICIENT}
CUSTOM = {
    "mode": "custom",
    "models": {
        "judge": ["judge"],
        "any": [SMALL, EFFICIENT, CAPABLE],
        "quick": [EFFICIENT, SMALL],
        "deep": [CAPABLE],
        "empty": [],
    },
    "default_target": "deep",
    "prompt": "Name a group.",
    "response_schema": '{"type": "object", "required": ["target"]}',
    "policy": {"type": "target_selector", "selector": "/target"},
}


def capability(**keys):
    return router("llm_classifier", mode="capability", **_JUDGED | {"base_threshold": 0.5} | keys)


def custom(**keys):
    return router("llm_classifier", **CUSTOM | keys)


def escalation(**keys):
    return router("llm_classifier", mode="escalation", **_JUDGED | keys)


def advisor(**keys):
    return router("advisor", executor_target=EFFICIENT, advisor_target="judge", **keys)


def composite(trigger="user_turn", classifier=(), stage=(), **keys):
    asking = {"target": "judge", "base_threshold": 0.5, "classify_trigger": trigger}
    scoring = {"capable_target": CAPABLE, "efficient_target": EFFICIENT}
    scoring |= {"confidence_threshold": 0.5, **dict(stage)}
    return router("composite", classifier=asking | dict(classifier), stage=scoring, **keys)


def with_fallback(type="stage_router", classifier=(), **keys):
    return tiers(type, classifier={"target": "judge", **dict(classifier)}, **keys)


def overlay(**keys):
    """To follow a `[[models]]` entry."""
    return configs.table("[models.subagents]", **keys)


EVERY_ROUTER = {
    "auto": tiers("auto"),
    "stage_router": with_fallback(handoff_notes=NOTES),
    "adaptive": with_fallback("adaptive", handoff_notes=NOTES),
    "capability": capability(classify_trigger="new_session", message_hash_fallback=True),
    "custom": custom(recent_turn_window=3, classify_trigger="user_turn"),
    "escalation": escalation(),
    "composite": composite(stage={"capable_hold_turns": 1}),
    "advisor": advisor(gate_stall_turns=1),
    "plan_execute": tiers("plan_execute", handoff_prompt="Go.", planner_reasoning_as_text=True),
    "random": router("random", targets=[EFFICIENT]),
    "overlay": tiers("auto") + overlay(type="llm_classifier", **CUSTOM),
}


def after(seconds, play):
    async def script(seen):
        await trio.sleep(seconds)
        return play

    return script


async def _played(script, seen):
    play = script(seen) if callable(script) else script
    return await play if inspect.isawaitable(play) else play


class Rig(InProcess):
    """`judge` and `answer` are plays for the mock, or scripts that give them. Set them any time.

    Unless `strict` is off, the mock refuses what Anthropic would, and bills by its cache rules.
    """

    def __init__(self, config, *, judge=EASY, answer="ok", strict=True, **billing):
        self.judge, self.answer = judge, answer
        self.asked, self.sent = [], []
        self.api = Anthropic(self._play, **billing) if strict else self._accept
        super().__init__(UPSTREAMS + config, Upstream(self._hear), TOKENS)

    @property
    def billing(self):
        return self.api.billing

    def reload(self, config):
        super().reload(UPSTREAMS + config)

    async def _hear(self, seen):
        (self.asked if seen.url.port == 2 else self.sent).append(seen)
        return await self.api(seen)

    def _play(self, seen):
        return _played(self.judge if seen.url.port == 2 else self.answer, seen)

    async def _accept(self, seen):
        play = await self._play(seen)
        return play if isinstance(play, Answer) or play is CUT else reply(seen, play)

    async def ask(self, messages="", session="session-1", agent=None, body=(), **hints):
        return await self.turn(request(messages, **dict(body)), headers(session, agent, **hints))

    async def subscriber(self, messages="", session="session-1", account="account-1", **body):
        """The source of a subscriber's turn."""
        said, fields = login(account)
        received = await self.turn(request(messages, **fields | body), headers(session) | said)
        assert received.status == 200, received.body
        return received.headers.get("x-gateway-route-source")

    async def status(self):
        return (await self.get("/status")).json()

    async def line(self, session="session-1"):
        return (await self.request("POST", "/statusline", {"session_id": session})).body.decode()

    async def route(self, *args, **keys):
        """The target and the source of a turn that must succeed."""
        received = await self.ask(*args, **keys)
        assert received.status == 200, received.body
        return received.route

    async def sources(self, *histories, **keys):
        return " ".join([(await self.route(each, **keys))[1] for each in histories])

    async def probed(self, messages="", session="session-1", agent=None, **hints):
        """The model that a `count_tokens` request reaches."""
        received = await self.probe(request(messages), headers(session, agent, **hints))
        assert received.status == 200
        assert "x-gateway-route-source" not in received.headers
        return self.sent[-1].model

    async def at_once(self, count, *args, **keys):
        """How many of `count` concurrent turns had each source."""
        sources = Counter()

        async def one():
            sources.update([(await self.route(*args, **keys))[1]])

        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(one)
        return sources

    async def outcomes(self):
        lines = (await self.get("/metrics", {"x-shunt-token": "gateway-token"})).body.decode()
        counted = [line for line in lines.splitlines() if line.startswith("shunt_router_judge_c")]
        return {line.split('"')[-2]: float(line.split()[-1]) for line in counted}


def parsed(config):
    return parse(UPSTREAMS + config, {})


def bare_turn(body, now, *who, **hints):
    """For a `Dispatcher` without a server, where a test needs thousands of turns."""
    pairs = [(name.encode(), value.encode()) for name, value in headers(*who, **hints).items()]
    asked = Request.parse(body)
    said = Hints.read(pairs)
    return Turn(asked.model, said, asked, now, Wallet(State(), said, asked, now))
