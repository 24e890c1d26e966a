"""The log: a line for each turn, and how lines look on a terminal and under systemd's journal.

A line has no credential, no whole session id and nothing of a body.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from shunt_trio.attempts.cooldowns import NO_GZIP_SECONDS
from shunt_trio.attempts.facts import GzipRefused
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import TimelineEntry, session_name
from shunt_trio.report.log_file import rotate_if_full
from shunt_trio.routing.facts import Bookmarked, Judged, PredictionFailed
from shunt_trio.text import dollars, one_word, printable, short_id
from shunt_trio.upstream.websocket.client import SocketTurn

log = logging.getLogger("shunt")


def log_turn(record: TurnRecord, entry: TimelineEntry) -> None:
    """Write a finished turn's line, after a warning for each trouble that it met."""
    model, hints, served = printable(record.turn.model), record.turn.hints, record.served
    session = session_name(hints.session_id)
    causes = [
        (attempt.backend.upstream.name, attempt.failure.cause)
        for attempt in record.attempts
        if attempt.failure and attempt.failure.cause
    ]
    causes += [
        (fact.upstream, f"{fact.trouble}; using HTTP for a while")
        for fact in record.facts(SocketTurn)
        if fact.trouble
    ]
    for upstream, cause in dict.fromkeys(causes):
        log.warning("upstream %s: %s", upstream, printable(cause, 300))
    for refusal in record.facts(GzipRefused):
        log.warning(
            "upstream %s: a gzipped request was refused with status %d and then accepted"
            " uncompressed, so compression is off for %d minutes",
            refusal.upstream,
            refusal.status,
            NO_GZIP_SECONDS // 60,
        )
    if any(fact.is_first_refusal for fact in record.facts(Judged)):
        log.warning("%s: session %s has spent `max_judge_calls`", model, session)
    for failure in record.facts(PredictionFailed):
        log.warning("%s: the local model failed: %s", model, failure.cause)
    usage = served.usage if served else None
    fields = {
        "model": model,
        "target": entry.source and entry.target,
        "source": entry.source,
        "backend": entry.backend,
        "upstream": served.backend.upstream.name if served else entry.upstream,
        "status": record.status,
        "stream": entry.ending,
        "error": entry.error_type,
        "judge": entry.judge,
        "bookmark": next(("hit" if f.hit else "miss" for f in record.facts(Bookmarked)), None),
        "in": usage and usage.prompt,
        "cached": usage and usage.cache_read,
        "out": usage and usage.output,
        "miss": entry.miss and entry.miss.cause,
        "cost": dollars(entry.cost, 4),
        "estimated": "true" if entry.estimated else None,
        "payer": entry.payer if entry.payer in (Payer.GUEST, Payer.OVERAGE) else None,
        "baseline": record.tiers and dollars(entry.baseline, 4),
        "time": f"{record.seconds:.2f}s",
        "session": session or None,
        "agent": short_id(hints.agent) or None,
        "client": record.client,
        "request_id": entry.request_id,
    }
    log.info(" ".join([_field(name, value) for name, value in fields.items() if value is not None]))


def _field(name: str, value: object) -> str:
    """Return `name=value`. A client chooses some values, so none may look like further fields."""
    return f"{name}={one_word(str(value))}"


def log_refresh(entry: TimelineEntry, session_name: str) -> None:
    """Write the line for one of keep-warm's refreshes."""
    log.info(
        "refresh backend=%s status=%d cached=%d written=%d cost=%s session=%s",
        *(entry.target, entry.status, entry.cache_read, entry.cache_write),
        *(dollars(entry.cost, 4), session_name),
    )


_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_MAX_LINE = 2000
MAX_WAITING_LINES = 1000
_LAST_WORDS_SECONDS = 1
_STDERR = 2


class _Formatter(logging.Formatter):
    """Formats log records for a terminal, or for systemd's journal."""

    def __init__(self, *, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's lines, safe to print, with a time or the journal's priority."""
        first, *rest = (printable(line, _MAX_LINE) for line in record.getMessage().split("\n"))
        if self._for_journal:
            priority = _SYSLOG_PRIORITIES.get(record.levelno, 3)
            return "\n".join(f"<{priority}>{line}" for line in (first, *rest))
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return "\n".join((f"{time.strftime('%F %T')} {level}{first}", *rest))


class _NeverWaiting(logging.Handler):
    """A log handler that drops lines rather than wait for stderr.

    So a paused terminal, or a pipe that nobody reads, cannot stall every stream. No call can tell
    whether a write to a terminal will block, so a thread does the writing.
    """

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        """Queue a record for the writing thread, or drop it if the queue is full."""
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
        else:
            self._report_dropped()
            self._lines.put(self.format(record))

    def close(self) -> None:
        """Give the writing thread a moment to finish the queue."""
        self._report_dropped()
        self._lines.put(None)
        self._writer.join(_LAST_WORDS_SECONDS)

    def _report_dropped(self) -> None:
        """Queue a warning of how many lines were dropped since the last one, if any were."""
        if self._dropped:
            words = f"{self._dropped} lines were dropped while the log was not being read"
            warning = logging.LogRecord(log.name, logging.WARNING, "", 0, words, None, None)
            self._dropped = 0
            self._lines.put(self.format(warning))

    def _write(self) -> None:
        """Write queued lines to stderr until `close`, and rotate the log's file when it is full.

        This runs in the writing thread.
        """
        while (line := self._lines.get()) is not None:
            rest = f"{line}\n".encode(errors="replace")
            with suppress(OSError):  # there is nowhere to say so
                while rest:
                    rest = rest[os.write(_STDERR, rest) :]
                if self._file:
                    rotate_if_full(self._file)


def log_to_stderr(*, for_journal: bool, file: Path | None = None) -> None:
    """Send the log to stderr. If stderr is this `file`, keep the file from growing for ever."""
    handler = _NeverWaiting(file)
    handler.setFormatter(_Formatter(for_journal=for_journal))
    # On the root, or libraries' warnings would go out by a write that can block.
    logging.getLogger().addHandler(handler)
    log.setLevel(logging.INFO)
