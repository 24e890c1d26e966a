"""The report of `shunt usage` and `GET /usage`: its JSON, and its table for a terminal."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import asdict

from shunt_trio.config.resolved import Config
from shunt_trio.cost.parts import Parts
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger import queries
from shunt_trio.ledger.queries import Breakdown, Grouping, PeriodUse, Use
from shunt_trio.ledger.store import Store
from shunt_trio.report import spending
from shunt_trio.report.misses import BRIEFLY
from shunt_trio.text import aligned, counted, dollars

_CAUSE_LABELS: Mapping[str, str] = {
    **spending.LABELS,
    **{cause: f"{spending.LABELS['rewrites']}: {brief}" for cause, brief in BRIEFLY.items()},
}


class UsageReport(Struct, omit_defaults=True):
    """What was used in a period."""

    rows: list[Use]
    total: Use
    notes: list[str]  # what the reader should know of these figures, in sentences
    parts: Parts | None = None  # only by cause; of all the use, whoever paid


def read_usage(store: Store, config: Config, since: float, by: Grouping) -> UsageReport:
    """Return what was used from the Unix time `since` on. It blocks on the database."""
    with store.reading():
        used = queries.period_use(store, config, since, by)
    report = UsageReport(used.rows, used.total, list(_notes(used, by)))
    if by is Grouping.CAUSE:
        report.rows, report.parts = _rows_by_cause(used.breakdown), used.breakdown.parts
        report.notes += spending.notes(used.breakdown)
    if store.may_lack_turns:
        report.notes.append(spending.MAY_LACK_TURNS)
    for use in (*report.rows, report.total):
        use.limit_words = spending.limit_words(use.limit_use)
    return report


def _rows_by_cause(breakdown: Breakdown) -> list[Use]:
    """Return a row for each part, with rewrites split by cause, and the costliest first.

    Only a cause has `turns`, which are the turns that missed the cache for that cause.
    """
    rows: dict[str, Use] = {}
    for each in breakdown.spendings:
        if each.cause:
            rows.setdefault(each.cause, Use(each.cause)).turns += each.misses
        for part, amount in asdict(each.parts).items():
            if not amount or each.payer is Payer.NOBODY:
                continue
            key = each.cause if each.cause and part == "rewrites" else part
            row = rows.setdefault(key, Use(key))
            if each.payer is Payer.SUBSCRIPTION:
                row.subscription += amount
            else:
                row.paid += amount
    return sorted(rows.values(), key=lambda use: (-use.paid, -use.subscription))


def _notes(used: PeriodUse, by: Grouping) -> Iterator[str]:
    """Yield the sentences that go under the table."""
    total = used.total
    if total.subscription:
        yield spending.AT_LIST_PRICES
    if used.used_elsewhere.limit_use:
        elsewhere = spending.limit_words(used.used_elsewhere.limit_use)
        yield f"Besides, {elsewhere} was used elsewhere, while no turn passed through the gateway."
    if total.unpriced_turns and by is Grouping.CAUSE:
        yield spending.unpriced_note(total.unpriced_turns)
    if total.estimated_turns:
        yield spending.estimated_note(total.estimated_turns)
    if total.refresh_cost and by is not Grouping.MODEL:
        yield (
            f"Keep-warm's refreshes cost {dollars(total.refresh_cost)} of what was paid, and"
            f" spared about {dollars(total.refresh_spared)} of cache writes."
        )


def usage_lines(report: UsageReport, by: Grouping) -> Iterator[str]:
    """Yield the report as a table, and then its notes."""
    yield from _table_by_cause(report) if by is Grouping.CAUSE else _table(report, by)
    yield from spending.note_lines(report.notes)


def _table(report: UsageReport, by: Grouping) -> Iterator[str]:
    """Return the lines of the table for any grouping but by cause."""
    rows = [*report.rows, report.total]
    columns = [
        [by, *(row.key or "(none)" for row in rows)],
        ["turns", *(f"{row.turns:,}" for row in rows)],
        ["paid", *(_amount(row.paid) for row in rows)],
        ["subscription", *(_amount(row.subscription) for row in rows)],
    ]
    if report.total.unpriced_turns:
        columns.append(["unpriced turns", *(f"{row.unpriced_turns:,}" for row in rows)])
    sides = "<".ljust(len(columns), ">")
    if any(row.limit_words for row in report.rows):
        columns.append(["limit used", *(row.limit_words for row in rows)])
        sides += "<"
    return aligned(list(zip(*columns, strict=True)), sides)


def _table_by_cause(report: UsageReport) -> Iterator[str]:
    """Return the lines of the table by cause, which gives each amount's share too."""
    labels = [_cause_label(row) for row in report.rows]
    columns, rows = [["cause", *labels, "total"]], [*report.rows, report.total]
    amounts = {
        "paid": [row.paid for row in rows],
        "subscription": [row.subscription for row in rows],
    }
    for heading, column in amounts.items():
        total = column[-1]
        if total:
            columns.append([heading, *map(_amount, column)])
            columns.append(["", *(f"{each / total:.0%}" if each else "" for each in column)])
    return aligned(list(zip(*columns, strict=True)), "<".ljust(len(columns), ">"))


def _cause_label(row: Use) -> str:
    """Return the table's label for a cause of spending, with how often it arose, if counted."""
    label = _CAUSE_LABELS[row.key]
    return f"{label}, {counted(row.turns, 'time')}" if row.turns else label


def _amount(amount: float) -> str:
    """Format an amount in dollars for the table, or as a dash if it is zero."""
    return dollars(amount) if amount else "-"
