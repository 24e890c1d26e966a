"""One of the soak's clients. It sends turn after turn, and judges what comes back."""

import json
import math
from contextlib import suppress

import msgspec
import trio

from tests.soak import world
from tests.soak.answers import OVER_BUDGET, WHOLE, outcome_of
from tests.soak.books import Sent
from tests.soak.gateway import PATIENCE
from tests.soak.sockets import Closed

VANISHED, STOPPED_READING, KILLED = "client vanished", "client stopped reading", "cut by a kill"
LOST = "a turn was lost outside a kill"


class Client:
    def __init__(self, soak, rng):
        self._soak, self._gateway, self._findings = soak, soak.gateway, soak.findings
        self._rng, self._connection = rng, None

    async def work(self):
        try:
            while not self._soak.is_over:
                turn = self._soak.traffic.next_turn()
                self._findings.count(f"turns: {await self._take(turn)}")
                turn.session.is_busy = False
                self._soak.done += 1
                if self._rng.random() < 0.02 or not turn.session.turns_left:
                    await self._tell(turn.session)
        finally:
            self._hang_up()

    def _hang_up(self):
        if self._connection:
            self._connection.close()
            self._connection = None

    async def _take(self, turn):
        soak, gateway, number = self._soak, self._gateway, turn.tag.turn
        sent = Sent(number, gateway.now(), 0, was_answered=False, was_left=True)
        budgets_before = soak.troubles.budget_changes
        manner = self._rng.random() / soak.plan.fault_share
        soak.providers.was_called[number], outcome = False, VANISHED
        try:
            with trio.move_on_after(self._rng.uniform(0, 0.05) if manner < 0.2 else math.inf):
                with trio.fail_after(PATIENCE):
                    head = await self._send(turn)
                    sent.was_answered = True
                    if manner < 0.3:
                        await trio.sleep(self._rng.uniform(0, 0.3))
                        return STOPPED_READING
                    response = await self._connection.read_body(head)
                sent.was_left = False
                is_tight = budgets_before % 2 or soak.troubles.budget_changes != budgets_before
                outcome = self._judge(turn, response, may_be_over_budget=is_tight)
        except (Closed, trio.TooSlowError) as error:
            if gateway.kills and sent.began < gateway.kills[-1][1]:
                return KILLED
            self._findings.fault(LOST, f"{turn.tag} ended with {type(error).__name__}")
            return "lost"
        finally:
            sent.ended = gateway.now()
            soak.books.add(turn.tag.session, sent)
            del soak.providers.was_called[number]
            if sent.was_left:
                self._hang_up()
        return outcome

    async def _send(self, turn):
        """Gives the head of the response.

        A gateway that is stopping closes a kept connection, perhaps just as the next turn is sent
        on it. Like any HTTP client, this one then sends again, but not if an upstream had the turn.
        """
        gateway, body = self._gateway, msgspec.json.encode(turn.fields)
        if self._connection and self._connection.is_stale:
            self._hang_up()
        if kept := self._connection:
            received, kills = kept.received, len(gateway.kills)
            try:
                await kept.request("POST", turn.path, turn.headers, body)
                return await kept.read_head()
            except Closed:
                was_taken = (
                    kept.received > received or self._soak.providers.was_called[turn.tag.turn]
                )
                if was_taken or not gateway.is_ending or len(gateway.kills) > kills:
                    raise
            self._findings.count("turns sent again, on a new connection")
            self._hang_up()
        self._connection = await gateway.connect()
        await self._connection.request("POST", turn.path, turn.headers, body)
        return await self._connection.read_head()

    def _judge(self, turn, response, *, may_be_over_budget):
        model, headers = turn.fields["model"], response.headers
        try:
            outcome = outcome_of(turn, response)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            example = f"{turn.tag} {model} {error!r} {response.body[-500:]}"
            self._findings.fault("an answer was neither whole nor a well-formed error", example)
            return "malformed"
        is_refusable = may_be_over_budget and model not in world.FREE_MODELS
        if not (outcome == WHOLE or turn.tag.fault or (outcome == OVER_BUDGET and is_refusable)):
            self._findings.fault(LOST, f"{turn.tag} {model} {outcome} {response.body[-500:]}")
        if source := headers.get("x-gateway-route-source"):
            self._findings.count(f"routed by: {source}")
            is_ruled = model == world.CONDITIONAL and source != "side_request"
            if (
                is_ruled
                and headers["x-gateway-routed-model"] != world.TEAMS[turn.headers["x-team"]]
            ):
                self._findings.fault("a rule was not followed", f"{turn.tag} {headers}")
        if outcome == WHOLE:
            self._findings.count(f"whole answers to {turn.client}")
        return outcome

    async def _tell(self, session):
        """What Claude Code and its user say between turns."""
        said = {"session_id": session.id, "cwd": f"/{world.MARK}/project-{session.number % 7}"}
        path, said = self._rng.choice(
            [
                ("/statusline", said),
                ("/hooks", said | {"hook_event_name": "SessionEnd"}),
                ("/hooks", said | {"hook_event_name": "UserPromptSubmit", "prompt": world.MARK}),
                ("/pin", {"session_id": session.id, "tier": "capable", "seconds": 0.5}),
            ]
        )
        with suppress(Closed):  # by a kill
            response = await self._gateway.ask("POST", path, json.dumps(said).encode())
            if response.status != 200 or world.has_secret(response.body.decode()):
                self._findings.fault(f"{path} failed or told a secret", response)
