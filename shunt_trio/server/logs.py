"""How log lines look, on a terminal and under the journal."""

import logging
import sys
import time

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


def log_to_stderr(*, for_journal: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(for_journal=for_journal))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
