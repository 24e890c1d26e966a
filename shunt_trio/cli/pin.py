"""`shunt pin`: keeps a session or a project on one tier, or hands it back to its router."""

import json
import os
from argparse import Namespace

from msgspec import Struct

from shunt_trio.cli import CommandError
from shunt_trio.cli.access import Access
from shunt_trio.cli.files import present_folder
from shunt_trio.cli.starting import ensure_gateway
from shunt_trio.text import printable


class _Pinned(Struct):
    message: str


def main(arguments: Namespace) -> None:
    """Pin a session, or with `--project` the present folder, and print the gateway's answer."""
    asked = {"tier": arguments.tier, "folder": present_folder()}
    if arguments.project:
        if arguments.session or arguments.seconds:
            raise CommandError("--project lasts until it is changed, and takes no SESSION or --for")
        asked["project"] = True
        access = ensure_gateway(arguments)  # a project may be pinned before its first session
    else:
        asked["seconds"] = arguments.seconds
        asked["session"] = printable(arguments.session, 200)
        asked["session_id"] = printable(os.environ.get("CLAUDE_CODE_SESSION_ID", ""), 200)
        access = Access.find(arguments)
    pinned = access.get("/pin", _Pinned, posting=json.dumps(asked).encode())
    print(printable(pinned.message, 1000))
