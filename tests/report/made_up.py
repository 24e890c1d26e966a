"""A store of made-up sessions, for the page's tests and its benchmark."""

import random
import time
import uuid
from contextlib import closing

from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import Bill, Entry, Figures, Names, Purpose, Row
from shunt_trio.ledger.store import Batch, Store, default_path
from shunt_trio.routing.base import Source, Tier
from shunt_trio.routing.signals import Signals
from shunt_trio.wire.hints import digest
from shunt_trio.wire.usage import Usage
from tests.support.configs import OPUS, SONNET

DAY = 86_400
PROJECTS = ("billing-api", "storefront", "infra", "notes-app", "dotfiles", "blog", "scratch")


def row(session, at, cost, baseline, payer=Payer.KEY, tier=Tier.EFFICIENT, **fields):
    """A turn of the session with this id."""
    model, usage = OPUS if tier is Tier.CAPABLE else SONNET, Usage(40_000, 900)
    bills = [Bill(Purpose.ANSWER, model, "anthropic", "", payer, usage, cost)]
    bills[0].budgeted = cost if cost and payer is Payer.KEY else 0.0
    figures = Figures(baseline=baseline, tier=tier)
    figures.take_amounts(bills)
    usual = {"status": 200, "source": Source.FALL_OPEN, "prompt": usage.prompt, "output": 900}
    entry = Entry(
        **usual | fields, n=0, at=at, target=model, cost=cost, baseline=baseline, tier=tier
    )
    entry.payer, is_main = payer, not (entry.agent or entry.side)
    return Row(digest(session.encode()), "claude-auto", is_main, entry, figures, bills)


def write(home, sessions):
    """`sessions` are (id, project, rows)."""
    with closing(Store(default_path({"HOME": str(home)}), patience=5)) as store:
        store.prepare()
        for session, project, rows in sessions:
            names = {digest(session.encode()): Names(name=session[:8], project=project)}
            store.write(Batch(rows, names, []), time.time())


def _turns(rng, session, ended_at, count, payer):
    """Routine work, with spells on the capable tier after failures, and with sub-agents."""
    capable_left = agent_left = 0
    for left in reversed(range(count)):
        baseline, luck, fields = rng.uniform(0.03, 0.09), rng.random(), {}
        cost, signals = baseline * 0.55, Signals(count - left, 0, False, luck < 0.5, 0)
        if capable_left:
            capable_left, cost = capable_left - 1, baseline
            fields = {"tier": Tier.CAPABLE, "source": Source.CAPABLE_HOLD}
        elif agent_left or luck < 0.02:
            agent_left, fields = (agent_left or 7) - 1, {"agent": "Explore"}
        elif luck < 0.05:
            capable_left, cost, signals = 4, baseline * 3, Signals(count - left, 1, False, False, 0)
            fields = {"tier": Tier.CAPABLE, "source": Source.OVERRIDE}
        elif luck < 0.1:
            fields = {"side": True, "source": Source.SIDE_REQUEST}
        elif luck < 0.105:
            cost, baseline, fields = 0.0, 0.0, {"status": 529}
        yield row(session, ended_at - 12 * left, cost, baseline, payer, signals=signals, **fields)


def sessions(count, turns, days, payer=Payer.KEY):
    """`count` sessions over the last `days`, oldest first. `turns(rng)` gives one's length."""
    rng, now = random.Random(7), time.time()
    for ended_at in sorted(now - rng.uniform(0, days * DAY) for _ in range(count)):
        session = str(uuid.UUID(int=rng.getrandbits(128)))
        [project] = rng.choices(PROJECTS, [0.6**rank for rank in range(len(PROJECTS))])
        yield session, project, list(_turns(rng, session, ended_at, turns(rng), payer))
