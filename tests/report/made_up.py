"""A store of made-up sessions, for the page's tests and its benchmark."""

import random
import time
import uuid
from contextlib import closing

from shunt_trio.config.load import parse
from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.rows import CallBill, LedgerRow, Names, Purpose, Subtotal, TimelineEntry
from shunt_trio.ledger.store import Batch, Store, default_path
from shunt_trio.routing.base import Source, Tier
from shunt_trio.routing.signals import Signals
from shunt_trio.wire.hints import digest
from shunt_trio.wire.usage import Usage
from tests.support.configs import OPUS, SONNET

DAY = 86_400
PROJECTS = ("billing-api", "storefront", "infra", "notes-app", "dotfiles", "blog", "scratch")
_CONFIG = parse("", {})
_MOVED = "Moved from Sonnet to Opus. Tool calls failed twice in a row. Opus had no cache of it."
_EXPIRED = "The cache expired in a pause of 40 minutes. Keep-warm had stopped after 20 minutes."


def row(session, at, cost, baseline, payer=Payer.KEY, tier=Tier.EFFICIENT, **fields):
    """A turn of the session with this id."""
    model = OPUS if tier is Tier.CAPABLE else SONNET
    read = 0 if fields.get("miss") else 117_000
    usage = Usage(0, 500, read, 120_000 - read)
    bills = [CallBill(Purpose.ANSWER, model, "anthropic", "", payer, usage, cost)]
    bills[0].budgeted = cost if cost and payer is Payer.KEY else 0.0
    subtotal = Subtotal(baseline=baseline, tier=tier)
    subtotal.take_amounts(bills)
    usual = {"status": 200, "source": Source.FALL_OPEN, "prompt": usage.prompt, "output": 500}
    usual |= {"cache_read": read, "cache_write": usage.cache_creation}
    entry = TimelineEntry(
        **usual | fields, n=0, at=at, target=model, cost=cost, baseline=baseline, tier=tier
    )
    entry.payer, is_main = payer, not (entry.agent or entry.side)
    made = LedgerRow(digest(session.encode()), "claude-auto", is_main, entry, subtotal, bills)
    made.split_bills(_CONFIG)
    return made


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
            miss = Miss(Cause.MODEL_CHANGED, 117_000, cost * 0.9, _MOVED)
            fields = {"tier": Tier.CAPABLE, "source": Source.OVERRIDE, "miss": miss}
        elif luck < 0.1:
            fields = {"side": True, "source": Source.SIDE_REQUEST}
        elif luck < 0.105:
            cost, baseline, fields = 0.0, 0.0, {"status": 529}
        elif luck < 0.115:
            cost = baseline * 4
            fields = {"miss": Miss(Cause.EXPIRED, 117_000, cost * 0.9, _EXPIRED)}
        yield row(session, ended_at - 12 * left, cost, baseline, payer, signals=signals, **fields)


def sessions(count, turns, days, payer=Payer.KEY):
    """`count` sessions over the last `days`, oldest first. `turns(rng)` gives one's length."""
    rng, now = random.Random(7), time.time()
    for ended_at in sorted(now - rng.uniform(0, days * DAY) for _ in range(count)):
        session = str(uuid.UUID(int=rng.getrandbits(128)))
        [project] = rng.choices(PROJECTS, [0.6**rank for rank in range(len(PROJECTS))])
        yield session, project, list(_turns(rng, session, ended_at, turns(rng), payer))
