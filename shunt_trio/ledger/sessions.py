"""The last month in memory: its sums, and the latest sessions turn by turn."""

import time
from collections import OrderedDict, deque
from datetime import date
from pathlib import PurePath, PureWindowsPath

from msgspec import Struct, field
from msgspec.structs import replace

from shunt_trio.ledger.rows import LedgerRow, Names, Subtotal, TimelineEntry, Totals, session_name
from shunt_trio.text import printable, short_id
from shunt_trio.wire.hints import digest

MAX_SESSIONS = 200
MAX_TURNS = 500
MAX_UNPRICED = 20
MAX_PROJECTS = 100  # on one day; further ones count as having none
DAYS = 32  # enough for any month's budget


class DayUse(Struct, gc=False):
    """What a project or a session used on one day."""

    turns: int = 0
    paid: float = 0.0
    subscription: float = 0.0
    unpriced_turns: int = 0

    @classmethod
    def of(cls, subtotal: Subtotal) -> "DayUse":
        """Return the use of a turn or a refresh, or of a group of like ones."""
        turns = 0 if subtotal.is_refresh else subtotal.count
        unpriced_turns = subtotal.count if subtotal.cost is None else 0
        return cls(turns, subtotal.paid, subtotal.subscription, unpriced_turns)

    def add(self, more: "DayUse") -> None:
        """Add some more use."""
        self.turns += more.turns
        self.paid += more.paid
        self.subscription += more.subscription
        self.unpriced_turns += more.unpriced_turns


class Session(Struct):
    """One run of a client: its names, its sums and its latest turns."""

    id: str  # the start of its id's digest
    model: str = ""
    totals: Totals = field(default_factory=Totals)
    latest: TimelineEntry | None = None  # of the main conversation
    timeline: deque[TimelineEntry] = field(default_factory=lambda: deque(maxlen=MAX_TURNS))
    names: Names = field(default_factory=Names)
    title: str = ""  # it tells of the conversation, so it is never stored
    ended_at: float | None = None  # by `clock.now`, until it is resumed

    @property
    def label(self) -> str:
        """The project and the name, such as "webshop f7a554dc"."""
        return " ".join(filter(None, (self.names.project, self.names.name or self.id)))

    def know_as(self, session_id: bytes) -> None:
        """Name the session after the client's id for it, unless it has a name already."""
        self.names.name = self.names.name or session_name(session_id)

    def place_in(self, folder: str) -> None:
        """Make `folder` the session's project. A client on Windows gives a Windows path."""
        path = PurePath(folder) if folder.startswith("/") else PureWindowsPath(folder)
        self.names.project = printable(path.name, 60)
        self.names.folder = digest(folder.encode())


class Day(Struct):
    """One calendar day's sums: what counts toward a budget, and who used what.

    A session may learn its project late, so its use is kept apart while it is in memory.
    """

    budgeted: float = 0.0
    sessions: dict[bytes, DayUse] = {}  # of the sessions in memory
    projects: dict[str, DayUse] = {}  # of all other turns


class Ledger:
    """The sums of recent days, and the latest sessions."""

    def __init__(self) -> None:
        self.built_at = time.time()  # turns are numbered anew whenever this changes
        self.totals = Totals()
        self.sessions: OrderedDict[bytes, Session] = OrderedDict()  # least recent first
        self.days: dict[int, Day] = {}
        self.unpriced: set[str] = set()

    def add(self, row: LedgerRow) -> None:
        """Count a turn or a refresh, and put a turn on its session's timeline."""
        session = self.session(row.session) if row.session else None
        self.count(row.subtotal, row.day, row.session)
        if len(self.unpriced) < MAX_UNPRICED:
            self.unpriced.update(bill.model for bill in row.bills if bill.dollars is None)
        if not row.subtotal.is_refresh:
            row.entry.n = self.totals.turns
            if session:
                self.sessions.move_to_end(row.session)
                show(session, row)

    def count(self, subtotal: Subtotal, day: int, key: bytes, project: str = "") -> None:
        """Add `subtotal` to the totals, and to those of its day and of the session `key`.

        `project` is used only if that session is not in memory.
        """
        if day not in self.days:
            # With room to spare, so that a turn under a wrong date pushes out no day of a budget.
            if len(self.days) >= 2 * DAYS:
                del self.days[max(self.days, key=lambda n: abs(day - n))]
            self.days[day] = Day()
        self.days[day].budgeted += subtotal.budgeted
        self.totals.add(subtotal)
        use = DayUse.of(subtotal)
        if key in self.sessions:
            self.sessions[key].totals.add(subtotal)
            self.days[day].sessions.setdefault(key, DayUse()).add(use)
        else:
            _add_to(self.days[day].projects, project, use)

    def by_project(self, day: int) -> dict[str, DayUse]:
        """Return what each project used on a day, with each session in its present project."""
        projects = {name: replace(use) for name, use in self.days[day].projects.items()}
        for key, use in self.days[day].sessions.items():
            _add_to(projects, self.sessions[key].names.project, use)
        return projects

    def session(self, key: bytes) -> Session:
        """Return the session with this key, which is made if there is none."""
        if key not in self.sessions:
            self.sessions[key] = Session(short_id(key))
            if len(self.sessions) > MAX_SESSIONS:
                self._forget_oldest_session()
        return self.sessions[key]

    def _forget_oldest_session(self) -> None:
        """Drop the least recent session, and move its daily sums to those of its project."""
        key, session = self.sessions.popitem(last=False)
        for day in self.days.values():
            if key in day.sessions:
                _add_to(day.projects, session.names.project, day.sessions.pop(key))

    def budgeted(self, start: date, end: date) -> float:
        """Return the dollars that count toward a budget from `start` up to, but not on, `end`."""
        days = range(start.toordinal(), end.toordinal())
        return sum([self.days[day].budgeted for day in days if day in self.days])


def _add_to(projects: dict[str, DayUse], project: str, use: DayUse) -> None:
    """Add `use` to a project's, or to that of no project if there are too many."""
    has_room = project in projects or len(projects) < MAX_PROJECTS
    projects.setdefault(project if has_room else "", DayUse()).add(use)


def show(session: Session, row: LedgerRow) -> None:
    """Put a turn on its session's timeline."""
    session.timeline.append(row.entry)
    session.model = row.model if row.is_main else session.model or row.model
    if row.is_main:
        session.latest = row.entry
