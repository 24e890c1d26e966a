"""The log's line for a turn. It has no credential, no id in the clear and nothing of a body."""

import logging

from shunt_trio.insight.ledger import Entry, short_id
from shunt_trio.insight.record import Record
from shunt_trio.insight.text import dollars, printable
from shunt_trio.routing.facts import Bookmarked, Judged
from shunt_trio.upstream.facts import Attempted

log = logging.getLogger("shunt")


def log_turn(record: Record, entry: Entry) -> None:
    model, hints, served = printable(record.turn.model), record.turn.hints, record.served
    for attempt in record.facts(Attempted):
        if attempt.cause:
            log.warning("upstream %s: %s", attempt.hop.upstream.name, printable(attempt.cause, 300))
    if any(fact.is_first_refusal for fact in record.facts(Judged)):
        log.warning("%s: session %s has spent `max_judge_calls`", model, short_id(hints.session))
    usage = served.usage if served else None
    fields = {
        "model": model,
        "target": record.decision and entry.target,
        "source": entry.source,
        "backend": entry.backend,
        "upstream": served and served.hop.upstream.name,
        "status": record.status,
        "stream": entry.ending,
        "judge": entry.judge,
        "bookmark": next(("hit" if f.hit else "miss" for f in record.facts(Bookmarked)), None),
        "in": usage and usage.prompt,
        "cached": usage and usage.cache_read,
        "out": usage and usage.output,
        "cost": dollars(entry.cost, 4),
        "baseline": record.tiers and dollars(entry.baseline, 4),
        "time": f"{record.seconds:.2f}s",
        "session": short_id(hints.session) or None,
        "agent": short_id(hints.agent) or None,
        "client": record.client,
    }
    log.info(" ".join([f"{name}={value}" for name, value in fields.items() if value is not None]))
