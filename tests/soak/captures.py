"""A reader like `shunt capture`, which comes and goes, and at times stops reading."""

import json
from contextlib import closing, suppress

import msgspec
import trio

from shunt_trio.report.capture import CapturedTurn
from tests.soak import world
from tests.soak.sockets import Closed
from tests.soak.world import Tag

TURNS = 20  # in one capture
TURNS_BETWEEN = 200
STALL_CHANCE = 0.3


async def capture_often(soak, rng):
    """Run until cancelled."""
    while True:
        with suppress(Closed):  # by a kill
            await _capture(soak, stalls=rng.random() < STALL_CHANCE)
        await soak.more_turns(TURNS_BETWEEN)


async def _capture(soak, stalls):
    gateway, findings = soak.gateway, soak.findings
    wish = json.dumps({"turns": 10 * TURNS if stalls else TURNS}).encode()
    stops, was_ending = gateway.stops, gateway.is_ending
    with closing(await gateway.connect()) as connection:
        await connection.request("POST", "/capture", world.AUTH, wish)
        head = await connection.read_head()
        if head.status != 200:
            findings.fault("a capture was refused", head)
        elif stalls:
            await trio.sleep(1)
            findings.count("captures whose reader stalled")
        else:
            lines = (await connection.read_body(head)).body.splitlines()
            turns = [msgspec.json.decode(line, type=CapturedTurn) for line in lines]
            for turn in turns:
                _check(turn, findings)
            is_whole = sum(not turn.is_side for turn in turns) == TURNS
            if not (is_whole or was_ending or gateway.stops > stops):
                findings.fault("a capture ended early", f"after {len(turns)} turns")


def _check(turn, findings):
    """A capture holds the turn's own bodies, and no key, token or session id."""
    findings.count("turns captured")
    heads = [turn.request.head]
    tag = Tag.find(turn.request.body)
    for attempt in turn.attempts:
        heads += [attempt.sent.head, attempt.answer.head]
        if not attempt.is_for_judge and Tag.find(attempt.sent.body) != tag:
            findings.fault("a capture has another turn's request", tag)
    if world.has_secret(f"{turn.session} {heads}"):
        findings.fault("a capture holds a secret", heads)
