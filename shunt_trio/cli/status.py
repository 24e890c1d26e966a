"""`shunt status`"""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import msgspec

from shunt_trio.cli.access import Access
from shunt_trio.ledger.totals import Entry, Totals
from shunt_trio.report.status import ARROWS, ConfigStatus, RestingAccount
from shunt_trio.routing.base import Tier
from shunt_trio.text import dollars, printable, saving

SESSIONS_SHOWN = 10
BARS_SHOWN = 16
TURNS_FETCHED = 1000  # of all sessions together, for their bars

_NO_TIMELINES = f"/status?since={sys.maxsize}"


class _Session(Totals, kw_only=True):
    id: str
    latest: Entry | None
    timeline: list[Entry]


class _Report(Totals, kw_only=True):
    version: str
    started_at: float
    config: ConfigStatus
    unpriced_models: list[str]
    cooling_keys: list[RestingAccount]
    sessions: list[_Session]


class _Style(StrEnum):
    PLAIN = "0"
    BOLD = "1"
    DIM = "2"
    BAD = "31"
    GOOD = "32"
    WARNING = "33"
    CAPABLE = "35"
    EFFICIENT = "36"


class _Span(NamedTuple):
    text: str
    style: _Style = _Style.PLAIN


_Line = list[_Span]

_BARS = {
    Tier.CAPABLE: _Span("█", _Style.CAPABLE),
    Tier.EFFICIENT: _Span("▃", _Style.EFFICIENT),
    None: _Span("·"),
}
_HEADINGS = ("SESSION", "ANSWERED BY", "WHY", "TURNS", "SPEND", "SAVED", "IDLE", "LATELY")
_FIGURES = ("TURNS", "SPEND", "SAVED", "IDLE")


def main(arguments: Namespace) -> None:
    access = Access.find(arguments)
    turns = access.get(_NO_TIMELINES, _Report).turns
    if arguments.json:
        print(msgspec.json.format(access.get(_NO_TIMELINES, msgspec.Raw)).decode())
        return
    report = access.get(f"/status?since={max(turns - TURNS_FETCHED, 0)}", _Report)
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    colour = sys.stdout.isatty() and not is_plain
    for line in (*_overview(report, access), [], *_sessions(report.sessions)):
        print("".join(_paint(span, colour=colour) for span in line).rstrip())


def _paint(span: _Span, *, colour: bool) -> str:
    text = printable(span.text, 5000).encode(sys.stdout.encoding, "replace")
    shown = text.decode(sys.stdout.encoding)
    return f"\x1b[{span.style}m{shown}\x1b[0m" if colour and span.style != _Style.PLAIN else shown


def _row(label: str, *spans: _Span) -> _Line:
    return [_Span(f"{label:9}", _Style.DIM), *spans]


def _overview(report: _Report, access: Access) -> Iterator[_Line]:
    config = report.config
    yield [
        _Span(f"shunt {report.version}", _Style.BOLD),
        _Span(f" · up {_age(report.started_at)} · {access.url}/ui"),
    ]
    yield []
    path = f"built in, until {config.path} exists" if config.built_in else config.path
    loaded = f" · loaded {_age(config.loaded_at)} ago · {_count(config.reloads, 'reload')}"
    yield _row("config", _Span(path), _Span(loaded, _Style.DIM))
    if config.error:
        yield _row("refused", _Span("the latest edit; the last good config goes on", _Style.BAD))
        for line in config.error.removeprefix(f"{config.path}: ").split("\n"):
            yield _row("", _Span(line, _Style.BAD))
    elif access.problem:
        yield _row("warning", _Span(f"as read from this shell, {access.problem}", _Style.WARNING))
    for warning in config.warnings:
        yield _row("warning", _Span(warning, _Style.WARNING))
    if report.turns:
        yield _row("spend", *_spend(report))
    if report.unpriced_models:
        names = ", ".join(report.unpriced_models)
        yield _row("no price", _Span(names), _Span(" · add them to [catalog]", _Style.DIM))
    if report.judge_outcomes:
        outcomes = (f"{count} {outcome}" for outcome, count in report.judge_outcomes.items())
        yield _row("judge", _Span(" · ".join(outcomes)))
    for key in report.cooling_keys:
        cooling = f"key {key.account} of {key.upstream}, for {_duration(key.seconds)} more"
        yield _row("cooling", _Span(cooling, _Style.WARNING))


def _spend(report: _Report) -> Iterator[_Span]:
    yield _Span(dollars(report.spend), _Style.BOLD)
    yield _Span(f" in {_count(report.turns, 'turn')}")
    if report.spend is None:
        yield _Span(f" · {dollars(report.priced_spend)} in those with a price")
    elif report.baseline:
        yield _Span(f" · {dollars(report.baseline)} on the capable model alone · saved ")
        yield _saved(report)


def _saved(totals: Totals) -> _Span:
    share = saving(totals.spend, totals.baseline)
    if share is None:
        return _Span("-", _Style.DIM)
    return _Span(f"{round(share * 100)}%", _Style.GOOD if share >= 0 else _Style.BAD)


def _sessions(sessions: list[_Session]) -> Iterator[_Line]:
    if not sessions:
        yield [_Span("No sessions yet. Start one with `shunt claude`.", _Style.DIM)]
        return
    shown = sessions[:SESSIONS_SHOWN]
    rows = [[_Span(heading, _Style.DIM) for heading in _HEADINGS[:-1]], *map(_cells, shown)]
    tails = [[_Span(_HEADINGS[-1], _Style.DIM)], *map(_bars, shown)]
    widths = [max(len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    for cells, tail in zip(rows, tails, strict=True):
        line = []
        for heading, width, (text, style) in zip(_HEADINGS, widths, cells, strict=False):
            pad = str.rjust if heading in _FIGURES else str.ljust
            line.append(_Span(f"{pad(text, width)}  ", style))
        yield line + tail
    if more := len(sessions) - len(shown):
        yield [_Span(f"and {more} more, on the page", _Style.DIM)]


def _cells(session: _Session) -> list[_Span]:
    answerer = why = _Span("-", _Style.DIM)
    if latest := session.latest:
        name = f"{ARROWS[latest.tier]} {printable(latest.answerer, 30)}"
        answerer = _Span(name, _BARS[latest.tier].style)
        why = _Span(latest.source or "as asked")
        if latest.failure:
            why = _Span(latest.failure, _Style.BAD)
    last = session.timeline[-1] if session.timeline else latest
    return [
        _Span(session.id),
        answerer,
        why,
        _Span(str(session.turns)),
        _Span(dollars(session.spend)),
        _saved(session),
        _Span(_age(last.at) if last else "-", _Style.DIM),
    ]


def _bars(session: _Session) -> _Line:
    main = [entry for entry in session.timeline if not entry.agent and not entry.side]
    return [
        _Span("x", _Style.BAD) if entry.failure else _BARS[entry.tier]
        for entry in main[-BARS_SHOWN:]
    ]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _age(since: float) -> str:
    return _duration(max(time.time() - since, 0))


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"
