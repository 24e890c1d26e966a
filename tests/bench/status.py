"""With a full ledger: the page's first view, `/statusline`, and how a page holds up a stream.

    python -m tests.bench.status

A real gateway starts on a store of a year's turns. Its timelines are then filled by real turns, as
if it had run for weeks, which takes a minute or two. The page is open in Chromium.
"""

import gc
import itertools
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import trio

from shunt_trio.ledger.sessions import MAX_SESSIONS, MAX_TURNS
from tests.report import made_up
from tests.support import configs
from tests.support.anthropic_streams import frame, frames, message
from tests.support.browser import Browser
from tests.support.conversation import headers, request
from tests.support.process import run_shunt
from tests.support.upstream import Upstream, json_answer, sse_answer

PHASE_SECONDS = 10
EVENT_SECONDS = 0.005
STATUS_LINES = 2000
STORED_SESSIONS, STORED_TURNS = 5000, 100  # in a year; in each
VIEWS = 20
# It notes the end of the first frame that has a timeline drawn, counted from the navigation.
STOPWATCH = """(function look() {
    if (document.querySelector('.timeline path')) setTimeout(() => viewedAt = performance.now());
    else requestAnimationFrame(look);
})()"""
WHOLE_ANSWER = json_answer(message())


def stamped_events():
    start, block, *_, stop, delta, end = frames(message())
    yield start + block
    for _ in range(int(PHASE_SECONDS / EVENT_SECONDS)):
        yield EVENT_SECONDS
        stamp = {"type": "text_delta", "text": f"sent {time.monotonic()}"}
        yield frame("content_block_delta", index=0, delta=stamp)
    yield stop + delta + end


async def model(seen):
    return sse_answer(stamped_events()) if b'"stream":true' in seen.body else WHOLE_ANSWER


def post_all(url, path, posts):
    """The seconds that each took, over one connection."""
    seconds = []
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        for body, sent_headers in posts:
            began = time.monotonic()
            connection.request("POST", path, body, sent_headers)
            response = connection.getresponse()
            answer = response.read()
            seconds.append(time.monotonic() - began)
            assert response.status == 200 and b"no turns" not in answer, answer
    return seconds


async def fill(shunt, upstream):
    body = json.dumps(request("Read Edit", stream=None, tools=None, system=None)).encode()
    for session in range(MAX_SESSIONS):
        posts = [(body, headers(f"s{session}", request_class="main"))] * MAX_TURNS
        await trio.to_thread.run_sync(post_all, shunt.url, "/v1/messages", posts)
        upstream.seen.clear()
    kept = [len(session["timeline"]) for session in (await shunt.status())["sessions"]]
    assert kept == [MAX_TURNS] * MAX_SESSIONS


async def event_delays(shunt):
    """From the mock's sending an event until the client has it."""
    delays = []
    body, sent_headers = request(), headers("s0")
    async with shunt.http.stream("POST", "/v1/messages", json=body, headers=sent_headers) as answer:
        async for line in answer.aiter_lines():
            if stamp := re.search(r"sent ([\d.]+)", line):
                delays.append(time.monotonic() - float(stamp[1]))
    return delays


def load(browser, url):
    browser.open(f"{url}/ui")
    browser.wait_for(f"{MAX_SESSIONS} sessions")


def first_views(browser, url):
    seconds = []
    browser.call("Page.enable")
    script = browser.call("Page.addScriptToEvaluateOnNewDocument", source=STOPWATCH)
    for _ in range(VIEWS):
        browser.open(f"{url}/ui")
        browser.wait("window.viewedAt")
        seconds.append(browser.value("viewedAt") / 1000)
        time.sleep(1)
    browser.call("Page.removeScriptToEvaluateOnNewDocument", **script)
    browser.call("Page.navigate", url="about:blank")
    return seconds


def fetch_status(url):
    """What loading the page asks of the gateway, without a browser to compete for the cores."""
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/status")
        response = connection.getresponse()
        while response.read(1 << 16):
            pass


async def event_delays_during(shunt, work, pause):
    async def repeat():
        while True:
            await trio.to_thread.run_sync(work, shunt.url)
            await trio.sleep(pause)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(repeat)
        delays = await event_delays(shunt)
        nursery.cancel_scope.cancel()
    return delays


def report(what, seconds):
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
    figures = statistics.median(seconds), p99, max(seconds)
    print(f"{what:<36}", *(f"{figure * 1000:7.2f}" for figure in figures), flush=True)


async def measure(shunt, upstream, browser):
    print(f"{'milliseconds':<36}", " median", "    p99", "    max")
    views = partial(trio.to_thread.run_sync, first_views, browser, shunt.url)
    report("first view, after a start", await views())
    await fill(shunt, upstream)
    gc.freeze()  # a collection in this process would count as the gateway's delay
    report("first view, every timeline full", await views())
    sessions = itertools.islice(itertools.cycle(range(MAX_SESSIONS)), STATUS_LINES)
    posts = [(json.dumps({"session_id": f"s{session}"}).encode(), {}) for session in sessions]
    seconds = await trio.to_thread.run_sync(post_all, shunt.url, "/statusline", posts)
    report("/statusline", seconds)
    report("event, no page", await event_delays(shunt))
    report("event, all of /status, nonstop", await event_delays_during(shunt, fetch_status, 0))
    await trio.to_thread.run_sync(load, browser, shunt.url)
    await trio.sleep(1)
    report("event, page open", await event_delays(shunt))
    delays = await event_delays_during(shunt, partial(load, browser), 1)
    report("event, page reloaded every second", delays)


async def main(chromium, home):
    made_up.write(home, made_up.sessions(STORED_SESSIONS, lambda rng: STORED_TURNS, days=365))
    async with trio.open_nursery() as nursery:
        upstream = await nursery.start(Upstream(model).serve)
        config = configs.upstream(upstream.url) + configs.tiers("adaptive")
        async with run_shunt(home, config) as shunt:
            with closing(Browser(chromium, home / "chromium")) as browser:
                await trio.sleep(2)  # for it to finish starting
                await measure(shunt, upstream, browser)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    chromium = shutil.which("chromium") or sys.exit("there is no `chromium` on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        trio.run(main, chromium, Path(scratch))
