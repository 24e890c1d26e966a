"""Finds the session that the user means, for `shunt pin` and `shunt why`."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from shunt_trio.ledger.sessions import Session
from shunt_trio.text import printable
from shunt_trio.wire.hints import digest

CHOICES_LISTED = 10

Sessions = Mapping[bytes, Session]  # by the digest of their id, least recent first


def matching(sessions: Sessions, in_use: Sessions, wanted: str, folder: str) -> list[bytes]:
    """Return the keys of the sessions that the user may mean, least recent first.

    `wanted` is a whole id, a project, or the start of an id. If it is empty, the sessions of
    `folder` are meant, or else those of the nearest folder above it that has any. A project or a
    folder stands only for sessions that are `in_use`.
    """
    if wanted:
        whole_id = digest(wanted.encode())
        if whole_id in sessions:
            return [whole_id]
        of_project = [key for key, each in in_use.items() if each.names.project == wanted]
        return of_project or [key for key, each in sessions.items() if _is_called(each, wanted)]
    path = PurePath(folder)
    for place in (path, *path.parents):
        place_digest = digest(str(place).encode())
        found = [key for key, each in in_use.items() if each.names.folder == place_digest]
        if found:
            return found
    return []


def why_not_one(matches: Sequence[Session], others: Sequence[Session], wanted: str) -> str:
    """Return the message for a search that found several sessions, or none but the `others`."""
    what = _describe(wanted)
    problem = f"{len(matches)} sessions match {what}" if matches else f"no session matches {what}"
    return _with_choices(problem, matches or others)


def why_none_in_use(others: Sequence[Session], wanted: str) -> str:
    """Return the message for a project or a folder that has sessions, but none in use."""
    problem = f"every session of {_describe(wanted)} has ended, or has been idle for a day"
    return _with_choices(problem, others)


def _describe(wanted: str) -> str:
    """Return how an error message names what was asked for: `wanted`, or else "this folder"."""
    return f"`{printable(wanted)}`" if wanted else "this folder"


def _with_choices(problem: str, sessions: Sequence[Session]) -> str:
    """Return `problem`, followed by the latest of `sessions` for the user to choose from."""
    choices = reversed(sessions[-CHOICES_LISTED:])
    listed = "".join(f"\n  {each.label}  {each.title}".rstrip() for each in choices)
    return f"{problem}; name one by its id:{listed}" if listed else problem


def _is_called(session: Session, start: str) -> bool:
    """Return whether `start` is the start of the session's id, or matches its name.

    The name matches if either it or `start` begins with the other. Case is ignored.
    """
    name, start = session.names.name.lower(), start.lower()
    return session.id.startswith(start) or bool(name and name[: len(start)] == start[: len(name)])
