"""How log lines look, on a terminal and under the journal."""

import logging
import select
import sys
import time
from typing import TextIO

from shunt_trio.insight.journal import log
from shunt_trio.insight.text import printable

_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_MAX_LINE = 2000


class _Formatter(logging.Formatter):
    def __init__(self, *, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        first, *rest = (printable(line, _MAX_LINE) for line in record.getMessage().split("\n"))
        if self._for_journal:
            priority = _SYSLOG_PRIORITIES.get(record.levelno, 3)
            return "\n".join(f"<{priority}>{line}" for line in (first, *rest))
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return "\n".join((f"{time.strftime('%F %T')} {level}{first}", *rest))


class _NeverWaiting(logging.StreamHandler[TextIO]):
    """A paused terminal or a pipe that nobody reads costs log lines, and not every stream."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped and self._has_room():
            dropped, self._dropped = self._dropped, 0
            log.warning("%d lines were dropped while the log was not being read", dropped)
        if self._has_room():
            super().emit(record)
        else:
            self._dropped += 1

    def _has_room(self) -> bool:
        return bool(select.select([], [self.stream], [], 0)[1])


def log_to_stderr(*, for_journal: bool) -> None:
    handler = _NeverWaiting(sys.stderr)
    handler.setFormatter(_Formatter(for_journal=for_journal))
    # On the root, or libraries' warnings would go out by a write that can block.
    logging.getLogger().addHandler(handler)
    log.setLevel(logging.INFO)
