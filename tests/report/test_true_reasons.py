"""Every reason that is shown is true of its turn, and what it promises comes true.

Random sessions run through the gateway. The test keeps its own account of what happened, and holds
each sentence against that. At a session's end it acts on what the last sentence promised.
"""

import random
import re
import time
from collections import Counter

import pytest

from tests.routing.rig import Rig
from tests.support.anthropic_streams import text
from tests.support.configs import OPUS, SONNET, TODAYS, tiers
from tests.support.conversation import headers, history, login, request

HOUR = 3600
LENGTHS = {"5h": 5 * HOUR, "7d": 168 * HOUR}
WINDOWS = {"5-hour": "5h", "7-day": "7d"}
SESSIONS, STEPS = 48, 8


class Session:
    """One user's session, and what is true of it when its latest turn is decided."""

    def __init__(self, dice, suspend):
        self.dice, self.suspend = dice, suspend
        self.is_subscriber = dice.random() < 0.6
        self.trouble = dice.choice([0, 1, 3])
        self.windows = dice.choice([["5h"], ["7d"], ["5h", "7d"]])
        cheap = dice.choice([0, 1])
        self.rig = Rig(tiers("adaptive", cheap_move_dollars=cheap, **TODAYS))
        self.steps, self.asking, self.effort = [], set(), "high"
        self.reporting, self.reported, self.known = {}, {}, {}  # name: (used, reset)
        self.models, self.moved_at, self.pause = [], None, 0

    async def send(self, session):
        messages = history(" ".join(self.steps))
        for step in self.asking:
            messages[2 * step]["content"].append(text("Ultrathink."))
        said, fields = login() if self.is_subscriber else ({}, {})
        self.rig.api.headers = {
            f"anthropic-ratelimit-unified-{name}-{key}": str(value)
            for name, figures in self.reporting.items()
            for key, value in zip(("utilization", "reset"), figures, strict=True)
        } | {"x-mock": "reports only these"}
        body = request(messages, output_config={"effort": self.effort}, **fields)
        return (await self.rig.turn(body, headers(session) | said)).route[0]

    async def take(self, step=None):
        """Take one more step, and return the model that answered it."""
        self.steps += [step] if step else []
        self.known = {name: each for name, each in self.reported.items() if each[1] > time.time()}
        self.models.append(await self.send("session-1"))
        self.reported = dict(self.reporting)
        # After an idle hour the router has forgotten the session, which then begins anew.
        if self.models[-2:-1] != self.models[-1:] or self.pause > HOUR:
            self.moved_at = time.time()
        return self.models[-1]

    async def take_random_step(self):
        dice = self.dice
        self.pause = dice.choice([0] * 10 + [400, 2 * HOUR])
        self.suspend(self.pause)
        if self.is_subscriber and dice.random() < 0.4:
            self.report(dice.choice(self.windows), dice.choice([0.1, 0.1, 0.1, 0.6, 0.85, 0.95]))
        step = dice.choice(["text", "Read", "Edit"] + ["Bash!"] * self.trouble)
        if step == "text" and dice.random() < 0.2:
            self.asking.add(len(self.steps) + 1)
        self.effort = "max" if dice.random() < 0.04 else "high"
        await self.take(step)

    def report(self, name, used):
        self.reporting[name] = (
            used,
            round(time.time() + self.dice.uniform(0.2, 1) * LENGTHS[name]),
        )

    @property
    def short(self):
        """The windows that have no room, by the rule in the manual."""
        left = {
            name: (reset - time.time()) / LENGTHS[name] for name, (_, reset) in self.known.items()
        }
        return {n for n, (used, _) in self.known.items() if used >= 0.25 + 0.55 * (1 - left[n])}

    @property
    def failed(self):
        """For each batch, newest first, whether it failed."""
        return [step.endswith("!") for step in reversed(self.steps) if step != "text"]

    @property
    def said_ultrathink(self):
        prompts = [at for at, step in enumerate(self.steps, 1) if step == "text"]
        return bool(prompts) and prompts[-1] in self.asking

    def is_on(self, model):
        return self.models[-1] == model

    def is_short(self, window, percent):
        name = WINDOWS[window]
        return name in self.short and round(self.known[name][0] * 100) == int(percent)

    def came_at(self, clock):
        moments = (self.moved_at + slack for slack in (-1, 1))
        return clock in [time.strftime("%H:%M", time.localtime(each)) for each in moments]

    @property
    def is_routine(self):
        is_asked = self.said_ultrathink or self.effort == "max"
        return self.is_on(SONNET) and not is_asked and self.failed[:2] != [True, True]


# Each sentence that may be shown, and what must then be true. Any other sentence fails the test.
CLAIMS = {
    r"Nothing called for Opus\.": lambda s: s.is_routine and not s.is_subscriber,
    r"Nothing called for Opus any more\.": lambda s: (
        s.is_routine and s.models[-2] == OPUS and not s.short
    ),
    r"Tool calls failed twice in a row.*": lambda s: s.is_on(OPUS) and all(s.failed[:2]),
    r"A recent tool call failed, which called for Opus\.": lambda s: (
        s.is_on(OPUS) and any(s.failed[:3])
    ),
    r"The recent tool calls pointed to Opus, but not enough .*": lambda s: (
        s.is_routine and sum(s.failed[:5]) == 1
    ),
    r"The cache had expired, so nothing was lost by moving to Sonnet\.": lambda s: (
        s.is_routine and s.models[-2] == OPUS and s.pause > (HOUR if s.is_subscriber else 300)
    ),
    r"You said ultrathink, so Opus has this prompt\.": lambda s: (
        s.is_on(OPUS) and s.said_ultrathink
    ),
    r"The effort was xhigh or max, .*": lambda s: s.is_on(OPUS) and s.effort == "max",
    r"No limit was known to be short, so Opus answered\.": lambda s: (
        s.is_on(OPUS) and s.is_subscriber and not s.known
    ),
    r"Your limits had room for Opus\.": lambda s: s.is_on(OPUS) and s.known and not s.short,
    r"Your limits had room for Opus, but a move would have lost the cache\..*": lambda s: (
        s.is_routine and s.is_subscriber and not s.short and s.pause < HOUR
    ),
    r"Opus: (\S+) limit at (\d+)%, which leaves no room\. This prompt finishes .*": (
        lambda s, *limit: (
            s.models[-2:] == [OPUS] * 2 and s.is_short(*limit) and s.steps[-1] != "text"
        )
    ),
    r"Sonnet: (\S+) limit at (\d+)%\. Opus is back .*": lambda s, *limit: (
        s.is_on(SONNET) and s.is_short(*limit)
    ),
    r"It has been on Opus since (\S+) .* after (\d) more tool rounds? without a failure\.": (
        lambda s, clock, left: s.came_at(clock) and s.failed.index(True) == 5 - int(left)
    ),
    r"It has been on Opus since (\S+) .* at your next prompt, unless .*": lambda s, clock: (
        s.is_on(OPUS) and s.came_at(clock) and s.short
    ),
}


async def opus_is_back(session, day, clock):
    """A new session starts on Sonnet just before the time that was named, and on Opus at it."""
    minutes = range(int(time.time()) // 60 * 60, int(time.time()) + 8 * 24 * HOUR, 60)
    form = f"{'' if not day else 'on %a ' if len(day) == len('on Mon ') else 'on %d %b '}%H:%M"
    named = next(at for at in minutes if time.strftime(form, time.localtime(at)) == day + clock)
    session.steps, session.asking = [], set()
    if named - 65 > time.time():
        session.suspend(named - 65 - time.time())
        assert await session.send("too early") == SONNET
    session.suspend(max(named + 2 - time.time(), 0))
    assert await session.send("in time") == OPUS


async def rounds_bring_it_down(session, left):
    models = [await session.take("Edit") for _ in range(int(left))]
    assert models == [OPUS] * (int(left) - 1) + [SONNET]


async def a_prompt_brings_it_down(session):
    await session.take("Edit")
    assert await session.take("text") == SONNET


async def a_pause_brings_it_up(session):
    session.suspend(HOUR + 10)
    assert await session.take("text") == OPUS


PROMISES = {
    r"Opus is back (on .* |)at about (\d\d:\d\d)": opus_is_back,
    r"after (\d) more tool round": rounds_bring_it_down,
    r"at your next prompt|takes the next one": a_prompt_brings_it_down,
    r"after a pause in which the cache expires\.$": a_pause_brings_it_up,
}


@pytest.mark.slow
async def test_each_reason_is_true_of_its_turn_and_keeps_its_promise(suspend):
    seen = Counter()
    for seed in range(SESSIONS):
        session = Session(random.Random(seed), suspend)
        if session.is_subscriber:
            session.report("5h", 0.1)
        await session.take()
        for count in range(STEPS + 1):
            if count:
                await session.take_random_step()
            brief, sentence = (await session.rig.status())["sessions"][0]["latest_reason"]
            story = (seed, session.steps, session.models, session.pause, session.known, sentence)
            claims = [(claim, m) for claim in CLAIMS if (m := re.fullmatch(claim, sentence))]
            assert len(claims) == 1, story
            [(claim, match)] = claims
            assert CLAIMS[claim](session, *match.groups()), story
            assert brief in await session.rig.line()
            seen[claim] += 1

        # A promise holds if nothing else changes: no new figures, and no ask.
        live = {name: each for name, each in session.reported.items() if each[1] > time.time()}
        session.effort = "high"
        for promise, keep in PROMISES.items():
            match = re.search(promise, sentence)
            if match and live == session.known:
                await keep(session, *match.groups())
                seen[promise] += 1
    assert seen.keys() == CLAIMS.keys() | PROMISES.keys()
