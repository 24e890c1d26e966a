"""`shunt status`: shows the gateway's config, the user's limits and the recent sessions."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import msgspec

from shunt_trio.cli.access import Access
from shunt_trio.ledger.rows import TimelineEntry, Totals
from shunt_trio.report import words
from shunt_trio.report.status import BUDGET_SHOWN_FROM, AccountState, Overview, PinStatus
from shunt_trio.routing.base import Tier
from shunt_trio.text import counted, dollars, duration, printable

SESSIONS_SHOWN = 10
BARS_SHOWN = 16
TURNS_FETCHED = 1000  # of all sessions together, for their bars

_NO_TIMELINES = f"/status?since={sys.maxsize}"


class _Session(Totals, kw_only=True):
    name: str
    model: str
    project: str
    title: str
    pin: PinStatus | None
    latest: TimelineEntry | None
    latest_reason: words.Reason | None
    timeline: list[TimelineEntry]


class _Report(Totals, kw_only=True):
    unpriced_models: list[str]
    sessions: list[_Session]


class _Style(StrEnum):
    PLAIN = "0"
    BOLD = "1"
    DIM = "2"
    BAD = "31"
    WARNING = "33"
    CAPABLE = "35"
    EFFICIENT = "36"


class _Span(NamedTuple):
    """A piece of a line, in one style."""

    text: str
    style: _Style = _Style.PLAIN


_Line = list[_Span]

_BARS = {
    Tier.CAPABLE: _Span("█", _Style.CAPABLE),
    Tier.EFFICIENT: _Span("▃", _Style.EFFICIENT),
    None: _Span("·"),
}
_HEADINGS = ("SESSION", "TITLE", "ANSWERED BY", "TURNS", "PAID", "IDLE", "LATELY", "WHY")
_FIGURES = ("TURNS", "PAID", "IDLE")


def main(arguments: Namespace) -> None:
    """Fetch `/status` from the gateway, and print it as a table or as JSON."""
    access = Access.find(arguments)
    turns = access.get(_NO_TIMELINES, _Report).turns
    if arguments.json:
        print(msgspec.json.format(access.get(_NO_TIMELINES, msgspec.Raw)).decode())
        return
    overview = access.get(_NO_TIMELINES, Overview)
    report = access.get(f"/status?since={max(turns - TURNS_FETCHED, 0)}", _Report)
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    colour = sys.stdout.isatty() and not is_plain
    for line in (*_overview(overview, report, access), [], *_sessions(report.sessions, overview)):
        print("".join(_paint(span, colour=colour) for span in line).rstrip())


def _paint(span: _Span, *, colour: bool) -> str:
    """Return a span's text as the terminal can show it, in colour if that is wanted."""
    text = printable(span.text, 5000).encode(sys.stdout.encoding, "replace")
    shown = text.decode(sys.stdout.encoding)
    return f"\x1b[{span.style}m{shown}\x1b[0m" if colour and span.style != _Style.PLAIN else shown


def _row(label: str, *spans: _Span) -> _Line:
    """Return a line of output that has a dim `label` in its first column, and then `spans`."""
    return [_Span(f"{label:9}", _Style.DIM), *spans]


def _overview(overview: Overview, report: _Report, access: Access) -> Iterator[_Line]:
    """Yield the lines above the table: the config, warnings, spend, limits and accounts."""
    config = overview.config
    yield [
        _Span(f"shunt {overview.version}", _Style.BOLD),
        _Span(f" · up {_age(overview.started_at)} · {access.page_url}"),
    ]
    yield []
    path = f"built in, until {config.path} exists" if config.built_in else config.path
    loaded = f" · loaded {_age(config.loaded_at)} ago · {counted(config.reloads, 'reload')}"
    yield _row("config", _Span(path), _Span(loaded, _Style.DIM))
    if config.error:
        yield _row("refused", _Span("the latest edit; the last good config goes on", _Style.BAD))
        for line in config.error.removeprefix(f"{config.path}: ").split("\n"):
            yield _row("", _Span(line, _Style.BAD))
    elif access.problem:
        yield _row("warning", _Span(f"as read from this shell, {access.problem}", _Style.WARNING))
    for warning in filter(
        None, [*config.warnings, overview.store_problem, overview.keep_warm_problem]
    ):
        yield _row("warning", _Span(warning, _Style.WARNING))
    for refused in overview.refused_credentials:
        yield _row("warning", _Span(refused, _Style.WARNING))
    if overview.is_budget_incomplete:
        incomplete = "the budget is incomplete: earlier spend could not be read from the ledger"
        yield _row("warning", _Span(incomplete, _Style.WARNING))
    if report.turns:
        yield _row(f"{overview.days_counted} days", *_spend(report, overview))
    for window in overview.allowances:
        of = (
            f" of {dollars(window.dollars)}"
            if window.upstream is None
            else f" at {window.upstream}"
        )
        resets = f" · resets in {duration(window.resets_at - time.time())}"
        style = _Style.WARNING if window.used >= BUDGET_SHOWN_FROM else _Style.PLAIN
        yield _row("limit", _Span(f"{window}{of}", style), _Span(resets, _Style.DIM))
    shown = (session.latest for session in report.sessions[:SESSIONS_SHOWN])
    if any(latest and latest.console_login for latest in shown):
        yield _row("login", _Span(words.CONSOLE_LOGIN))
    for pin in overview.project_pins:
        tier = f"pinned to {pin.tier}" if pin.tier else "routed automatically"
        yield _row("project", _Span(f"{pin.folder} is {tier}"))
    if overview.refused_turns:
        refused = f"{counted(overview.refused_turns, 'turn')}, for want of a token"
        yield _row("refused", _Span(refused, _Style.WARNING))
    if report.unpriced_models:
        names = ", ".join(report.unpriced_models)
        yield _row("no price", _Span(names), _Span(" · add them to [catalog]", _Style.DIM))
    if report.judge_outcomes:
        outcomes = (f"{n} {words.OUTCOMES[each]}" for each, n in report.judge_outcomes.items())
        yield _row("judge", _Span(" · ".join(outcomes)))
    for each in overview.accounts:
        is_well = each.state in (AccountState.READY, AccountState.DISABLED)
        used = "".join(f" · {limit.name} {limit.used:.0%}" for limit in each.limits)
        yield _row(
            "login" if each.is_login else "key",
            _Span(f"{each.account} of {each.upstream}: "),
            _Span(each.detail, _Style.PLAIN if is_well else _Style.WARNING),
            _Span(used, _Style.DIM),
        )


def _spend(report: _Report, overview: Overview) -> Iterator[_Span]:
    """Yield the parts of the line about turns, spend and savings."""
    capable = words.common_names(overview.tier_names)[Tier.CAPABLE]
    yield _Span(counted(report.turns, "turn"))
    if report.paid or not report.subscription:
        yield _Span(f" · paid {words.spent(report.paid, report.unpriced_turns)}", _Style.BOLD)
    yield from (_Span(f" · {saving}") for saving in words.savings(report, capable))


def _cells(session: _Session) -> list[_Span]:
    """Return a session's cells in the table, up to the column `IDLE`."""
    answerer = _Span("-", _Style.DIM)
    latest = session.latest
    if latest:
        name = f"{words.ARROWS[latest.tier]} {printable(latest.answerer, 30)}"
        answerer = _Span(name, _BARS[latest.tier].style)
    last = session.timeline[-1] if session.timeline else latest
    paid = dollars(session.paid)
    if session.unpriced_turns:
        paid += "+"
    return [
        _Span(f"{printable(session.project, 24)} {session.name}".strip()),
        _Span(printable(session.title, 30)),
        answerer,
        _Span(str(session.turns)),
        _Span("-" if session.subscription and not session.paid else paid),
        _Span(_age(last.at) if last else "-", _Style.DIM),
    ]


def _tail(session: _Session, overview: Overview) -> _Line:
    """Return the rest of a session's row: the bars of its latest turns, and the last reason."""
    bars, why = _bars(session), session.latest_reason.brief if session.latest_reason else ""
    has_failed = session.latest and session.latest.has_failed
    has_tiers = session.latest is None or session.model in overview.tier_names
    if session.pin and has_tiers and not has_failed:
        names = words.common_names(overview.tier_names, session.model)
        why = f"pinned to {names[session.pin.tier]}"
    gap = _Span(" " * (BARS_SHOWN - len(bars) + 2))
    return [*bars, gap, _Span(why, _Style.BAD if has_failed else _Style.PLAIN)]


def _sessions(sessions: list[_Session], overview: Overview) -> Iterator[_Line]:
    """Yield the lines of the table of sessions."""
    if not sessions:
        yield [_Span("No sessions yet. Start one with `shunt claude`.", _Style.DIM)]
        return
    shown = sessions[:SESSIONS_SHOWN]
    rows = [[_Span(heading, _Style.DIM) for heading in _HEADINGS[:-2]], *map(_cells, shown)]
    tails = [
        [_Span(f"{_HEADINGS[-2]:{BARS_SHOWN + 2}}{_HEADINGS[-1]}", _Style.DIM)],
        *(_tail(session, overview) for session in shown),
    ]
    widths = [max(len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    for cells, tail in zip(rows, tails, strict=True):
        line = []
        for heading, width, (text, style) in zip(_HEADINGS, widths, cells, strict=False):
            pad = str.rjust if heading in _FIGURES else str.ljust
            line.append(_Span(f"{pad(text, width)}  ", style))
        yield line + tail
    more = len(sessions) - len(shown)
    if more:
        yield [_Span(f"and {more} more, on the page", _Style.DIM)]


def _bars(session: _Session) -> _Line:
    """Return a character for each of a session's latest main turns, which shows its tier."""
    main = [entry for entry in session.timeline if not entry.agent and not entry.side]
    return [
        _Span("x", _Style.BAD) if entry.has_failed else _BARS[entry.tier]
        for entry in main[-BARS_SHOWN:]
    ]


def _age(since: float) -> str:
    """Return how long ago the Unix time `since` was, as text for the user."""
    return duration(max(time.time() - since, 0))
