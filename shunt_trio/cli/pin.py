"""`shunt pin`"""

import json
import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from shunt_trio.cli.access import Access
from shunt_trio.text import printable


class _Pinned(Struct):
    message: str


def main(arguments: Namespace) -> None:
    asked = {
        "tier": arguments.tier,
        "seconds": arguments.seconds,
        "session": printable(arguments.session, 200),
        "session_id": printable(os.environ.get("CLAUDE_CODE_SESSION_ID", ""), 200),
    }
    with suppress(OSError):  # the folder has been removed
        asked["folder"] = printable(str(Path.cwd()), 4096)
    pinned = Access.find(arguments).get("/pin", _Pinned, posting=json.dumps(asked).encode())
    print(printable(pinned.message, 1000))
