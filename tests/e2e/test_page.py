"""The page in headless Chromium, against a real gateway."""

import itertools
import json
import os
import select
import shutil
import subprocess
import time
from contextlib import closing

import pytest

from shunt_trio.report.page import standalone_page
from shunt_trio.routing.base import Outcome, Source
from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import error
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE, SHUNT, scratch_env

SHIFT = 8
HOSTILE = "</script><img src=x onerror=f()>"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe""".split()
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class Browser:
    """One tab, driven by the DevTools protocol: JSON ended by NUL, on descriptors 3 and 4."""

    def __init__(self, program, home):
        flags = [*FLAGS, LOOPBACK_ONLY, f"--user-data-dir={home}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=scratch_env(home),
        )
        self._ids, self._unread, self._tab = itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._tab = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        with self._process:
            self._process.terminate()

    def call(self, method, **params):
        sent = {"id": next(self._ids), "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(sent).encode() + b"\0")
        while (message := self._receive()).get("id") != sent["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium is silent"
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1200, height=800, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        theme = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[theme])
        self.call("Page.navigate", url="about:blank")
        self.wait("location.href == 'about:blank'")
        self.events.clear()
        self.call("Page.navigate", url=url)
        self.wait("location.href != 'about:blank' && document.readyState == 'complete'")

    def value(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not self.value(f"!!({condition})"):
            assert time.monotonic() < deadline, f"never true: {condition}\n{self.text()}"
            time.sleep(0.05)

    def wait_for(self, words):
        self.wait(f"document.body.innerText.includes({json.dumps(words)})")

    def text(self, selector="body"):
        return self.value(f"document.querySelector({selector!r}).innerText")

    def count(self, selector):
        return self.value(f"document.querySelectorAll({selector!r}).length")

    def press(self, key, **more):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **more)

    def point_at(self, selector, x):
        box = self.value(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["x"] + x, y=box["y"] + 20)

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("there is no `chromium` on PATH")
    with closing(Browser(program, tmp_path_factory.mktemp("chromium"))) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    """No test may make the page throw, or break its own content security policy."""
    yield chromium
    assert not chromium.seen("Runtime.exceptionThrown")
    assert not [e for e in chromium.seen("Log.entryAdded") if e["entry"]["source"] == "security"]


@pytest.fixture
def start(serve, launch):
    async def start(*plays, more="", **options):
        upstream = await serve(Anthropic(in_order(*plays or ["ok"])))
        config = configs.upstream(upstream.url) + configs.tiers("adaptive") + more
        return await launch(config, **options)

    return start


@pytest.fixture
def replay(page, tmp_path):
    def replay(*sessions, totals=None, **view):
        figures = {"turns": 1, "spend": 1.0, "baseline": 2.0} | (totals or {})
        named = [{"id": f"s{n}", "model": "m", **figures, **s} for n, s in enumerate(sessions)]
        path = tmp_path / "replay.html"
        report = {"routers": [{"model": "claude-auto", **figures, "sessions": named}]}
        path.write_text(standalone_page(report), "utf-8")
        page.open(path.as_uri(), **view)
        page.wait("document.querySelector('.timeline path')")

    return replay


def session(*turns):
    plain = {"at": 1.7e9, "target": "m", "status": 200, "prompt": 9, "output": 1, "cost": 0.1}
    timeline = [plain | {"n": n} | turn for n, turn in enumerate(turns, 1)]
    return {"turns": len(turns), "timeline": timeline}


async def test_turns_appear_as_they_happen_and_only_new_ones_are_fetched(page, start):
    shunt = await start()
    page.open(f"{shunt.url}/ui")
    page.wait_for("No turns yet")
    await shunt.turn(request("Read"), headers())
    page.wait_for("↓ sonnet-4-6")
    assert page.text(".figure") == "40%"
    await shunt.turn(request("Read Bash! Bash!"), headers())
    page.wait_for("↑ opus-4-8")

    page.point_at(".timeline", 3)
    assert "claude-sonnet-4-6" in page.text("#tip")
    page.point_at(".timeline", 12)
    for words in ("Turn 2", "claude-opus-4-8", "failed twice", "override", "serious tool failures"):
        assert words in page.text("#tip")

    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    fetched = {url.removeprefix(shunt.url) for url in urls if not url.startswith("data:")}
    assert fetched - {"/status?since=2"} == {"/ui", "/status?since=0", "/status?since=1"}
    sent = [each["headers"] for each in page.seen("Network.requestWillBeSentExtraInfo")]
    assert sent and not any("origin" in map(str.lower, names) for names in sent)


async def test_each_kind_of_turn_has_a_shape_of_its_own_and_is_reached_by_keyboard(page, start):
    shunt = await start("ok", "ok", "ok", "ok", error(529))
    await shunt.turn(request(), headers())
    await shunt.turn(request(), headers(agent="a1", agent_type="Explore"))
    await shunt.turn(request(), headers(request_class="auxiliary"))
    await shunt.turn(request("Bash! Bash!"), headers())
    await shunt.turn(request("Bash! Bash! Read"), headers())
    page.open(f"{shunt.url}/ui")
    page.wait("document.querySelector('.timeline path')")
    boxes = page.value("""Object.fromEntries([...document.querySelectorAll('.timeline path')].map(
        path => [path.classList[0], [path.getBBox().y, path.getBBox().height]]))""")
    assert len({tuple(boxes[kind]) for kind in ("capable", "efficient", "side", "error")}) == 4
    assert sum(boxes["efficient"]) > sum(boxes["capable"])  # the sub-agent, below the line

    for key, modifiers, words in [
        ("Tab", 0, "error 529"),
        ("ArrowLeft", SHIFT, "side request"),
        ("Home", 0, "Turn 1"),
        ("ArrowRight", 0, "sub-agent Explore"),
    ]:
        page.press(key, modifiers=modifiers)
        assert words in page.text("#tip")
        assert words in page.value("document.activeElement.ariaValueText")
    page.press("Escape")
    assert page.count("#tip[hidden]")


async def test_markup_and_escapes_in_names_show_as_text(page, start):
    shunt = await start()
    await shunt.turn(request(model=f"{HOSTILE}\x1b[31m\u202e"), headers())
    await shunt.turn(request(), headers(agent="a1", agent_type=f"{HOSTILE}\x1b[2J"))
    page.open(f"{shunt.url}/ui")
    page.wait("document.querySelector('.timeline path')")
    page.press("Tab")
    assert page.text(".latest .model") == f"{HOSTILE}[31m"
    assert f"sub-agent {HOSTILE}[2J" in page.text("#tip")
    assert not page.count("img")


async def test_a_refused_config_shows_until_it_is_mended(page, start):
    shunt = await start()
    good = shunt.config_path.read_text()
    page.open(f"{shunt.url}/ui")
    shunt.config_path.write_text(good + '"<b>typo" = 1\n')
    page.wait_for("Config refused")
    assert "<b>typo" in page.text("#alerts")
    shunt.config_path.write_text(good)
    page.wait("!document.body.innerText.includes('Config refused')")


async def test_the_page_outlives_the_gateway_and_starts_afresh_with_the_next(page, start):
    shunt = await start()
    for _ in range(2):
        await shunt.turn(request(), headers())
    page.open(f"{shunt.url}/ui")
    page.wait_for("2 turns")
    shunt.process.terminate()
    page.wait_for("The gateway is not answering")
    assert page.count(".session") == 1

    same_port = f'exec "$@" --bind {shunt.url.removeprefix("http://")}'
    shunt = await start(command=("sh", "-c", same_port, "sh", *SHUNT))
    await shunt.turn(request("Bash! Bash!"), headers())
    page.wait_for("The gateway restarted")
    page.wait("document.querySelector('.timeline .capable')")
    assert page.count(".timeline path") == 1


async def test_a_token_is_asked_for_until_it_is_right_and_then_remembered(page, start):
    shunt = await start(more="[server.auth]\n", env={"SHUNT_CLIENT_TOKENS": "me:sesame"})
    page.open(f"{shunt.url}/ui")
    page.wait_for("needs a token")
    for token, words in [("wrong ✓", "not accepted"), (" sesame ", "No turns yet")]:
        page.call("Input.insertText", text=token)
        page.press("Enter", text="\r")
        page.wait_for(words)
    page.open(f"{shunt.url}/ui")
    page.wait_for("No turns yet")


async def test_a_cost_without_a_price_is_unknown_and_the_remedy_is_given(page, start):
    shunt = await start()
    await shunt.turn(request(), headers())
    await shunt.turn(request(model="mystery"), headers())
    page.open(f"{shunt.url}/ui")
    page.wait("document.querySelector('.timeline path')")
    assert page.text(".figure") == page.text(".amount") == "unknown"
    assert "On priced turns 40%" in page.text(".saving")
    assert '[catalog."mystery"]' in page.text(".notes")


def test_a_loss_is_shown_as_a_loss(page, replay):
    replay(session({}), totals={"spend": 2.5})
    assert page.text(".figure") == "-25%"
    assert "$0.50 more" in page.text(".saving")
    assert "saved -25%" in page.text(".cost")


def test_a_saved_report_fetches_nothing_and_keeps_names_as_text(page, replay):
    replay(session({"target": f"<!--{HOSTILE}\x1b$script"}))
    assert page.text(".latest .model") == f"<!--{HOSTILE}$script"
    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.value("location.href")]


def test_every_source_and_judge_outcome_is_put_in_plain_words(page, replay):
    outcomes = {"judge_outcomes": dict.fromkeys(Outcome, 1)}
    replay(session(*({"source": source} for source in Source), {}), totals=outcomes)
    page.press("Tab")
    sentences = {page.text("#tip p:last-of-type")}
    for _ in Source:
        page.press("ArrowLeft")
        sentences.add(page.text("#tip p:last-of-type"))
    assert len(sentences) == len(Source) + 1
    assert page.text(".notes").count("1 ") == len(Outcome)
    assert "_" not in page.text(".notes")


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (340, "dark")])
def test_a_full_ledger_fits_the_window_in_either_scheme(page, replay, width, scheme):
    turns = [{"target": "long" * 30, "tier": "capable"}] * 500
    replay(*[session(*turns)] * 200, width=width, scheme=scheme)
    assert page.count(".session") == 200
    assert page.value(
        "document.documentElement.scrollWidth <= document.documentElement.clientWidth"
    )
    red = page.value("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) is (scheme == "dark")
    page.value("document.querySelector('.session:last-child').scrollIntoView()")
    page.wait("document.querySelector('.session:last-child path')")
