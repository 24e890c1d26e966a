"""Takes the picture of the page that the README shows, with made-up sessions.

python -m tests.bench.picture docs/ui.png [--width 390] [--height 1000] [--dark]
"""

import argparse
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import trio

from tests.report import made_up
from tests.support import configs
from tests.support.browser import Browser
from tests.support.process import run_shunt

CONFIG = (
    configs.tiers("adaptive", **configs.TODAYS)
    + configs.table("[[route_prefixes]]", prefix="claude-", provider="anthropic")
    + configs.table("[budget]", day=25, month=400)
)
TITLES = (
    "Fix the checkout form",
    "Retry failed webhooks",
    "Upgrade Postgres",
    "Export to Markdown",
)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--height", type=int, default=1060)
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    view = {"width": arguments.width, "height": arguments.height, "touch": arguments.width < 600}
    sessions = list(made_up.sessions(110, lambda rng: rng.randint(20, 120), days=30))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        made_up.write(home, sessions)
        async with run_shunt(home, CONFIG) as shunt:
            for (session, _, _), title in zip(reversed(sessions), TITLES, strict=False):
                said = {"session_id": session, "session_name": title}
                await shunt.http.post("/statusline", json=said)
            with closing(Browser(shutil.which("chromium"), home)) as page:
                page.call("Emulation.setScrollbarsHidden", hidden=True)
                page.open(f"{shunt.url}/ui", scheme="dark" if arguments.dark else "light", **view)
                page.wait_for("110 sessions")
                page.wait_for("By project")
                page.click(".history [value='30d']")
                page.wait_for("Paid in the last 30 days")
                page.click(".opener")
                page.wait_for("Costliest misses")
                arguments.file.write_bytes(page.picture())


if __name__ == "__main__":
    trio.run(main)
