"""The formats of the ledger's file, and the statements that lead from each to the next.

A file's format is its `user_version`, and a new file has format 0. `MIGRATIONS[n]` turns format `n`
into format `n + 1`. A step that has been released is never edited: a change is a new step.

So far every step only adds tables and indexes. That has two uses. A gateway of an earlier release
that has the file open can go on writing to it. And a file of an earlier format can be read without
being changed, with empty tables standing in for those that it lacks.
"""

_FORMAT_1 = (
    # One row for each turn or refresh. `entry` is JSON, and amounts that are summed have columns.
    # `day` is written only for release 0.2.0, which reads it. It depends on the time zone.
    """CREATE TABLE turns (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, day INTEGER NOT NULL, session BLOB NOT NULL,
    cost REAL, baseline REAL, paid REAL, subscription REAL, budgeted REAL, spared REAL,
    tier TEXT, judge TEXT, bookmark_hit INTEGER, is_refresh INTEGER,
    is_estimate INTEGER, is_main INTEGER, model TEXT, entry TEXT
)""",
    "CREATE INDEX turns_by_time ON turns (at)",
    # One row for each call that a turn was billed for.
    """CREATE TABLE bills (
    turn INTEGER NOT NULL, n INTEGER NOT NULL, at REAL NOT NULL, dollars REAL,
    purpose TEXT, model TEXT, upstream TEXT, account TEXT, payer TEXT,
    input INTEGER, output INTEGER, cache_read INTEGER, cache_creation INTEGER,
    cache_creation_1h INTEGER, searches INTEGER, is_fast INTEGER, is_in_us INTEGER,
    is_estimate INTEGER,
    PRIMARY KEY (turn, n)
) WITHOUT ROWID""",
    "CREATE INDEX unpriced_bills ON bills (model) WHERE dollars IS NULL",
    # How people know each session.
    """CREATE TABLE sessions (
    session BLOB PRIMARY KEY, at REAL NOT NULL, name TEXT, project TEXT, folder BLOB
) WITHOUT ROWID""",
    # What routing remembers across a restart.
    """CREATE TABLE state (
    name TEXT, model TEXT, session BLOB, agent BLOB, at REAL NOT NULL, value TEXT,
    PRIMARY KEY (name, model, session, agent)
)""",
)

_FORMAT_2 = (
    "CREATE INDEX turns_by_session ON turns (session)",
    # What the dollars of each row of `bills` paid for. A call has no row here if it was written in
    # format 1, or before it had a price. `completes_turn` marks one row of a turn that lacks none.
    """CREATE TABLE parts (
    turn INTEGER NOT NULL, n INTEGER NOT NULL, at REAL NOT NULL, payer TEXT,
    cache_reads REAL, new_input REAL, rewrites REAL, output REAL, keep_warm REAL, other REAL,
    cause TEXT, prompt INTEGER, completes_turn INTEGER,
    PRIMARY KEY (turn, n)
) WITHOUT ROWID""",
    # The sums of a finished day as JSON, so that a long period need not be read turn by turn. They
    # cover `turn_count` turns, from `start` up to `end`, and can always be worked out again.
    "CREATE TABLE day_sums (start REAL PRIMARY KEY, end REAL, turn_count INTEGER, sums TEXT)",
    # The latest reading of each window of a subscription, as JSON.
    """CREATE TABLE meters (
    account BLOB, name TEXT, at REAL NOT NULL, meter TEXT, PRIMARY KEY (account, name)
) WITHOUT ROWID""",
    # Each session's share in a rise of a window. Use that was made elsewhere has no session.
    "CREATE TABLE limit_use (at REAL NOT NULL, session BLOB, name TEXT, share REAL)",
)

MIGRATIONS = (_FORMAT_1, _FORMAT_2)
FORMAT = len(MIGRATIONS)


def steps_from(found: int) -> list[str]:
    """Return the statements that bring a file of format `found` up to date."""
    return [statement for migration in MIGRATIONS[found:] for statement in migration]


def stand_ins_for(found: int) -> dict[str, str]:
    """Return each table that format `found` lacks, with a statement that makes a temporary one."""
    return {
        statement.split()[2]: statement.replace("CREATE", "CREATE TEMP", 1)
        for statement in steps_from(found)
        if statement.startswith("CREATE TABLE")
    }
