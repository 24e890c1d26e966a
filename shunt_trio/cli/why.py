"""`shunt why`: where one session's money went."""

import os
from argparse import Namespace
from urllib.parse import urlencode

from msgspec.structs import asdict

from shunt_trio.cli import CommandError
from shunt_trio.cli.access import Access, Ambiguous
from shunt_trio.cli.files import present_folder
from shunt_trio.cli.ledger_file import read_ledger
from shunt_trio.config.errors import ConfigError
from shunt_trio.report.why import NoSuchSession, Question, SeveralSessions, Why, read_why, why_lines
from shunt_trio.text import printable
from shunt_trio.wire.rawjson import encode


def main(arguments: Namespace) -> None:
    """Print a session's report, as text or as JSON."""
    question = _question(arguments)
    why = _from_gateway(arguments, question) or _from_file(arguments, question)
    if arguments.json:
        print(encode(why).decode())
    else:
        print(*why_lines(why), sep="\n")


def _question(arguments: Namespace) -> Question:
    """Return the clues to which session is meant: the argument, our session's id, our folder."""
    own_id = os.environ.get("CLAUDE_CODE_SESSION_ID", "")
    return Question(printable(arguments.session, 200), printable(own_id, 200), present_folder())


def _from_gateway(arguments: Namespace, question: Question) -> Why | None:
    """Ask the running gateway, which also knows what is kept only in memory.

    Returns None if there is no gateway, or it is of an earlier release, or lacks the session.
    """
    try:
        return Access.find(arguments).get(f"/why?{urlencode(asdict(question))}", Why)
    except Ambiguous:
        raise
    except (CommandError, ConfigError):
        return None


def _from_file(arguments: Namespace, question: Question) -> Why:
    """Answer the question from the ledger's file, without a running gateway.

    Raises `CommandError` if no session matches, or several do.
    """
    try:
        return read_ledger(arguments, lambda store, config: read_why(store, config, question, {}))
    except (NoSuchSession, SeveralSessions) as error:
        raise CommandError(str(error)) from None
