"""The page in headless Chromium, against a real gateway."""

import itertools
import json
import os
import re
import select
import shutil
import subprocess
import time
from contextlib import closing

import pytest
import trio

from shunt_trio.cli import main
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.sessions import MAX_SESSIONS
from shunt_trio.report import words
from shunt_trio.routing.base import Outcome, Source, Tier
from tests.cli.commands import User
from tests.replay import scribe
from tests.report import made_up
from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import error, limit_headers
from tests.support.chatgpt import SECRET, ChatGPT, plan_config
from tests.support.conversation import headers, login, request
from tests.support.process import PATIENCE, SHUNT, scratch_env

ADAPTIVE = configs.tiers("adaptive")
FIRST, SECOND = "aaaa1111-0000-4000-8000", "bbbb2222-0000-4000-8000"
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
        self.point_to(0, 0)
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
        self.wait_until_drawn()

    def wait_until_drawn(self):
        """A row has no `innerText` until the browser has found it to be in view."""
        self.value("new Promise(go => requestAnimationFrame(() => requestAnimationFrame(go)))")

    def wait_for(self, shown):
        self.wait(f"document.body.innerText.includes({json.dumps(shown)})")

    def wait_until_gone(self, shown):
        self.wait(f"!document.body.innerText.includes({json.dumps(shown)})")

    def text(self, selector="body"):
        return self.value(f"document.querySelector({selector!r}).innerText")

    def count(self, selector):
        return self.value(f"document.querySelectorAll({selector!r}).length")

    def press(self, key, **more):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **more)

    def texts(self, selector):
        """Of rows that are out of view too, which have no `innerText`."""
        return self.value(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    def box(self, selector):
        return self.value(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    def point_to(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def point_at(self, selector, x=3):
        box = self.box(selector)
        place = {"x": box["x"] + x, "y": box["y"] + box["height"] / 2}
        self.point_to(**place)
        return place

    def click(self, selector):
        place = self.point_at(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.wait_until_drawn()

    def enter(self, text):
        self.call("Input.insertText", text=text)
        self.press("Enter", text="\r")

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
    async def start(*plays, more="", router=ADAPTIVE, api=None, **options):
        upstream = await serve(api or Anthropic(in_order(*plays or ["ok"])))
        return await launch(configs.upstream(upstream.url) + router + more, **options)

    return start


@pytest.fixture
def show_stored(page, start, tmp_path):
    """Opens the page of a gateway whose store has these sessions, each (id, project, rows)."""

    async def show(*sessions, more="", **view):
        made_up.write(tmp_path, sessions)
        shunt = await start(more=more, env={"XDG_STATE_HOME": str(tmp_path / ".local/state")})
        page.open(f"{shunt.url}/ui", **view)
        page.wait(f"document.querySelectorAll('.session').length == {len(sessions)}")
        return shunt

    return show


@pytest.fixture
def replay(page, tmp_path, capsys):
    """Opens the page that `shunt replay` makes of these sessions. Gives what it printed."""

    def replay(*scribes, config=ADAPTIVE, **view):
        for each in scribes:
            each.save(tmp_path)
        (path := tmp_path / "shunt.toml").write_text(config)
        html = tmp_path / "replay.html"
        assert main(["replay", "--config", str(path), str(tmp_path), "--html", str(html)]) == 0
        page.open(html.as_uri(), **view)
        page.wait("document.querySelector('.timeline path')")
        return capsys.readouterr().out

    return replay


def stored(session, project, cost=1.0, baseline=2.0, days_ago=0, **fields):
    """A session of one turn."""
    at = time.time() - days_ago * made_up.DAY
    return session, project, [made_up.row(session, at, cost, baseline, **fields)]


async def name(shunt, session, project, title=""):
    said = {"session_id": session, "cwd": f"/home/me/{project}", "session_name": title}
    await shunt.http.post("/statusline", json=said)


async def test_turns_appear_as_they_happen_and_only_new_ones_are_fetched(page, start):
    shunt = await start()
    page.open(f"{shunt.url}/ui")
    page.wait_for("No turns yet")
    await shunt.turn(request("Read"), headers())
    page.wait_for("↓ sonnet-4-6")
    assert page.text(".routing .figure") == "40% less"
    await shunt.turn(request("Read Bash! Bash!"), headers())
    page.wait_for("↑ opus-4-8")

    page.point_at(".timeline", 3)
    assert "claude-sonnet-4-6" in page.text("#tip")
    page.point_at(".timeline", 12)
    for shown in ("Turn 2", "claude-opus-4-8", "failed twice", "override", "serious tool failures"):
        assert shown in page.text("#tip")

    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    fetched = {url.removeprefix(shunt.url) for url in urls if not url.startswith("data:")}
    polls = {"/status?since=0", "/status?since=1"}
    assert fetched - {"/status?since=2"} == {"/ui", "/status?sessions=12", *polls}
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

    page.value("document.querySelector('.pins button').focus()")
    for key, modifiers, shown in [
        ("Tab", SHIFT, "failed: overloaded"),
        ("ArrowLeft", SHIFT, "side request"),
        ("Home", 0, "Turn 1"),
        ("ArrowRight", 0, "sub-agent Explore"),
    ]:
        page.press(key, modifiers=modifiers)
        assert shown in page.text("#tip")
        assert shown in page.value("document.activeElement.ariaValueText")
    page.press("Escape")
    assert page.count("#tip[hidden]")


async def test_markup_and_escapes_in_names_show_as_text(page, start):
    shunt = await start()
    await shunt.turn(request(model=f"{HOSTILE}\x1b[31m\u202e"), headers())
    await shunt.turn(request(), headers(agent="a1", agent_type=f"{HOSTILE}\x1b[2J"))
    page.open(f"{shunt.url}/ui")
    page.wait("document.querySelector('.timeline path')")
    page.point_at(".timeline", 12)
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
    page.wait_until_gone("Config refused")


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
    shunt = await start(more="[server.auth]\n", env={"SHUNT_CLIENT_TOKENS": "me:open:sesame"})
    page.open(f"{shunt.url}/ui")
    page.wait_for("needs a token")
    for token, shown in [("wrong ✓", "not accepted"), (" open:sesame ", "No turns yet")]:
        page.enter(token)
        page.wait_for(shown)
    assert "needs a token" not in page.text()
    page.open(f"{shunt.url}/ui")
    page.wait_for("No turns yet")


async def test_the_token_is_taken_as_shunt_env_and_its_file_write_it(page, launch, tmp_path):
    user, line = User(tmp_path), "SHUNT_CLIENT_TOKENS=me:sesame,you:other"
    user.write(user.variables, line)
    user.write(user.config, "[server.auth]\n")
    shunt, pasted = await launch(user.config), [line, "me:sesame", "x-shunt-token: sesame"]
    for shell in ("sh", "fish", "json"):
        printed = (await user.shunt("env", "--shell", shell)).splitlines()
        pasted.append(next(each for each in printed if "sesame" in each))
    for each in pasted:
        page.open(f"{shunt.url}/ui")
        page.wait_for("needs a token")
        page.enter(each)
        page.wait_for("No turns yet")
        page.value("sessionStorage.clear()")


async def test_polling_goes_on_behind_the_token_form(page, start):
    shunt = await start(more="[server.auth]\n", env={"SHUNT_CLIENT_TOKENS": "me:sesame"})
    page.open(f"{shunt.url}/ui")
    page.wait_for("needs a token")
    shunt.config_path.write_text(ADAPTIVE)
    page.wait_for("No turns yet")
    assert "needs a token" not in page.text()


async def test_turns_that_lack_a_token_are_not_passed_off_as_no_turns(page, start):
    more = configs.judge("http://127.0.0.1:1") + "[server.auth]\n"
    shunt = await start(more=more, env={"SHUNT_CLIENT_TOKENS": "me:sesame"})
    page.open(f"{shunt.url}/ui")
    page.wait_for("needs a token")
    page.enter("sesame")
    assert (await shunt.turn(request(model="judge"), headers())).status_code == 401
    page.wait_for("1 turn refused for want of a token")
    assert "No turns yet" not in page.text()


@pytest.mark.parametrize(("session", "rows"), [(FIRST, 1), (None, 0)])
async def test_a_first_turn_shows_while_it_runs(page, start, nursery, session, rows):
    arrived, may_answer = trio.Event(), trio.Event()

    async def slowly(seen):
        arrived.set()
        await may_answer.wait()
        return "ok"

    shunt = await start(api=Anthropic(slowly))
    nursery.start_soon(shunt.turn, request(), headers(session))
    await arrived.wait()
    page.open(f"{shunt.url}/ui")
    page.wait_for("1 turn in progress")
    assert "No turns yet" not in page.text()
    assert ["answering" in row for row in page.texts(".session")] == [True] * rows
    may_answer.set()
    await shunt.logged("status=200")
    page.wait_until_gone("in progress")
    assert page.texts(".session .latest") == ["↓ sonnet-4-6routine"] * rows


async def test_turns_without_a_session_give_figures_and_no_blank_panel(page, start):
    shunt = await start()
    await shunt.turn(request(), headers(None))
    page.open(f"{shunt.url}/ui")
    page.wait_for("without a session id")
    assert all(re.search(r"\$\d|\d%", panel) for panel in page.texts(".panel"))
    assert "0 sessions" not in page.text()


async def test_the_empty_pages_command_reaches_this_gateway_from_any_shell(page, start, tmp_path):
    shunt, user = await start(), User(tmp_path)
    page.open(f"{shunt.url}/ui")
    page.wait_for("No turns yet")
    done = await user.run("sh", "-c", page.text(".empty pre"), env=user.stand_in_for_claude())
    assert json.loads(done.stdout)[1]["ANTHROPIC_BASE_URL"] == shunt.url


async def test_the_pages_address_may_end_in_a_slash(page, start):
    shunt = await start()
    page.open(f"{shunt.url}/ui/")
    page.wait_for("No turns yet")


async def test_a_session_shows_its_project_id_and_title_as_text_before_any_turn(page, start):
    shunt = await start()
    await name(shunt, FIRST, "<img src=x>")
    page.open(f"{shunt.url}/ui")
    page.wait_for("<img src=x>")
    await name(shunt, FIRST, "", HOSTILE)
    page.wait_for(HOSTILE)
    assert page.texts(".who p") == ["<img src=x> aaaa1111", HOSTILE, ""]
    await shunt.turn(request(), headers(FIRST))
    page.wait_for("By project")
    page.click(".pins [value=capable]")
    page.wait_for("<img src=x> aaaa1111 is pinned")
    assert "<img src=x>" in page.text(".projects") and not page.count("img")


async def test_a_button_pins_its_session_alone_and_shows_what_the_gateway_said(page, start):
    shunt = await start(more="[server.auth]\n", env={"SHUNT_CLIENT_TOKENS": "me:sesame"})
    shunt.http.headers["x-shunt-token"] = "sesame"

    async def sources():
        answers = [await shunt.turn(request(), headers(each)) for each in (FIRST, SECOND)]
        return [answer.headers["x-gateway-route-source"] for answer in answers]

    await shunt.turn(request(model=configs.CAPABLE), headers("has no tiers"))
    await sources()
    page.open(f"{shunt.url}/ui")
    page.wait_for("needs a token")
    page.enter("sesame")
    page.wait_for("3 sessions")
    page.click(".session:nth-child(2) [value=capable]")
    page.wait_for("aaaa1111 is pinned to capable. On claude-opus-4-8")
    page.wait("document.querySelector('[value=capable][aria-pressed=true]')")
    assert page.texts(".pins [aria-pressed=true]") == ["auto", "capable"]
    assert await sources() == ["pinned", "no_signal"]
    page.click(".session:nth-child(2) [value=auto]")
    page.wait_for("aaaa1111 is routed automatically again")

    shunt.process.terminate()
    await shunt.process.wait()
    page.wait_for("This page keeps trying")
    page.click(".session [value=efficient]")
    page.wait("document.querySelector('#answer .severe')")


async def test_rows_keep_their_places_while_the_pointer_is_on_any_part_of_one(page, start):
    shunt = await start()
    for session in (FIRST, SECOND):
        await shunt.turn(request(), headers(session))
    page.open(f"{shunt.url}/ui")
    page.wait_for("2 sessions")
    page.point_at(".pins [value=capable]")
    for session in (FIRST, "cccc3333-0000"):
        await shunt.turn(request(), headers(session))
    page.wait_for("3 sessions")
    assert page.texts(".who code") == ["bbbb2222", "aaaa1111", "cccc3333"]
    page.point_to(0, 0)
    page.wait("document.querySelector('.who code').textContent == 'cccc3333'")


async def test_banners_stay_in_view_and_a_warning_can_be_dismissed(page, show_stored):
    shunt = await show_stored(*(stored(f"session-{n}", "api") for n in range(40)))
    warnings = page.count("#alerts .banner")
    page.click("#alerts .close")
    page.value("scrollTo(0, 1500)")
    shunt.config_path.write_text("oops")
    page.wait_for("Config refused")
    assert page.value("scrollY") > 1000 and 0 <= page.box(".banner.severe")["y"] < 50
    assert page.count("#alerts .mild") == warnings - 1


async def test_an_unpriced_tier_gives_no_percentage_until_its_price_is_added(page, start):
    shunt = await start(router=configs.tiers("adaptive", efficient_target="mystery"))
    for notation in ("Read", "Read Bash! Bash!"):
        await shunt.turn(request(notation), headers())
    page.open(f"{shunt.url}/ui")
    page.wait_for('[catalog."mystery"]')
    for selector in (".paid", ".cost", ".projects"):
        assert "and 1 unpriced turn" in page.text(selector)
    assert not re.search("% (less|more)", page.text())

    price = configs.table('[catalog."mystery"]', input_price=1.0, output_price=1.0)
    shunt.config_path.write_text(shunt.config_path.read_text() + price)
    page.wait_until_gone("No price")
    assert "unpriced" not in page.text() and re.search("% (less|more)", page.text(".cost"))
    page.point_at(".timeline")
    assert "Turn 1" in page.text("#tip") and "unknown" not in page.text("#tip")
    assert "restarted" not in page.text()


async def test_a_loss_reads_as_more_and_is_an_estimate_with_the_capable_share(page, show_stored):
    await show_stored(stored(FIRST, "api", cost=2.72, tier=Tier.CAPABLE))
    assert page.texts(".routing > *") == [
        "Routing, as an estimate",
        "36% more",
        "than all capable, with 100% of routed turns on capable",
    ]
    assert page.texts(".cost p") == ["$2.72", "est. 36% more than all capable", "100% on capable"]


async def test_keep_warm_is_shown_net_and_is_no_part_of_routings_estimate(page, show_stored):
    session, project, [turn] = stored(FIRST, "api")
    refresh = made_up.row(session, turn.entry.at, 0.25, 0.25, tier=None)
    refresh.figures.is_refresh, turn.figures.spared = True, 1.0
    await show_stored((session, project, [refresh, turn]))
    assert page.texts(".figure") == ["$1.25", "50% less"]
    assert "Keep-warm saved $0.75 net" in page.text(".paid")


async def test_each_account_of_a_pool_shows_and_no_secret_does(page, serve, launch, tmp_path):
    api = Anthropic()
    said = {"limit": "100", "remaining": "1", "reset": "1h"}
    api.headers = {f"x-ratelimit-{key}-tokens": value for key, value in said.items()}
    keys = configs.upstream((await serve(api)).url, auth={"mode": "api_key"})
    keys += configs.table("[[upstreams.auth.accounts]]", name="office", key=SECRET)
    chatgpt = ChatGPT()
    chatgpt.sign_in(tmp_path, "home")
    chatgpt.sign_in(tmp_path, "work").write_text(SECRET)
    shunt = await launch(keys + plan_config("http://127.0.0.1:1"), env={"HOME": str(tmp_path)})
    await shunt.turn(request(model=configs.EFFICIENT), headers())
    page.open(f"{shunt.url}/ui")
    page.wait_for("office key of anthropic")
    shown = " ".join(page.text(".accounts").split())
    assert "new sessions avoid it tokens 99%" in shown and "home login of chatgpt ready" in shown
    assert "is damaged; run `shunt login chatgpt-plan --name work`" in shown
    assert SECRET not in f"{shown}{await shunt.status()}"


async def test_a_subscriber_sees_windows_and_no_dollars(page, start):
    api, (said, fields) = Anthropic(), login()
    api.headers = limit_headers(h5=(0.86, 3600), d7=(0.12, 99 * 3600))
    shunt = await start(api=api)
    await shunt.turn(request(**fields), {k: v for k, v in (headers() | said).items() if v})
    page.open(f"{shunt.url}/ui")
    page.wait_for("Limits used")
    assert page.texts(".limits .meter") == ["5 hours86%", "7 days12%"]
    assert ["no room" in each for each in page.texts(".limits p")] == [True, False]
    page.point_at(".timeline")
    assert "on your subscription" in page.text("#tip")
    assert not re.search(r"\$|% (less|more)", page.text())


async def test_history_and_budgets_never_add_subscription_use_to_what_was_paid(page, show_stored):
    await show_stored(
        stored("older", "api", cost=4.0, days_ago=3),
        stored("keyed", "site", cost=1.0),
        stored("subscribed", "site", cost=20.0, payer=Payer.SUBSCRIPTION),
        more=configs.table("[budget]", day=10),
    )
    assert page.text(".paid .figure") == "$5.00"
    assert "$1.00 of $10.00" in page.text(".limits")
    assert page.texts(".projects .meter") == ["api$4.00", "site$1.00"]
    assert page.texts(".days b")[-4:] == ["$4.00", "$0.00", "$0.00", "$1.00"]
    page.click(".history [value=subscription]")
    assert page.texts(".projects .meter") == ["site$20.00"]
    assert page.texts(".days b")[-4:] == ["$0.00", "$0.00", "$0.00", "$20.00"]


async def test_the_smaller_projects_share_one_line(page, show_stored):
    await show_stored(*(stored(f"session-{n}", f"p{n}", cost=n) for n in range(1, 8)))
    assert page.texts(".projects .meter")[-2:] == ["p4$4.00", "3 others$6.00"]


async def test_every_source_and_judge_outcome_is_in_the_gateways_plain_words(page, show_stored):
    rows = [made_up.row(FIRST, time.time(), 1.0, 2.0, source=source) for source in Source]
    for row, outcome in zip(rows, Outcome, strict=False):
        row.figures.judge = outcome
    await show_stored((FIRST, "api", rows))
    page.value("document.querySelector('.timeline').focus()")
    page.press("Home")
    for row in rows:
        assert page.text("#tip p:last-of-type") == words.reason(row.entry).sentence
        page.press("ArrowRight")
    assert all(f"1 {words.OUTCOMES[outcome]}" in page.text(".notes") for outcome in Outcome)


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (340, "dark")])
async def test_a_full_ledger_fits_the_window_in_either_scheme(page, show_stored, width, scheme):
    sessions = made_up.sessions(MAX_SESSIONS, lambda rng: 15, days=30)
    long = ((session, project * 6, rows) for session, project, rows in sessions)
    await show_stored(*long, width=width, scheme=scheme)
    assert page.value(
        "document.documentElement.scrollWidth <= document.documentElement.clientWidth"
    )
    red = page.value("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) is (scheme == "dark")
    page.value("document.querySelector('.session:last-child').scrollIntoView()")
    page.wait("document.querySelector('.session:last-child path')")
    assert (
        page.value("document.querySelector('.session:last-child .timeline').ariaValueNow") == "15"
    )


def test_a_replay_is_set_against_what_was_recorded_as_in_its_table(page, replay, tmp_path):
    on_sonnet = scribe.Scribe().say()
    for _ in range(2):
        on_sonnet.call(("Bash", True), model=configs.EFFICIENT)
    on_sonnet.answer(model=configs.EFFICIENT, output=50_000)
    (tmp_path / "damaged.jsonl").write_text("{\n" * 3)
    printed = replay(on_sonnet, config=ADAPTIVE + configs.tiers("plan_execute", id="planner"))
    shown = " ".join(page.text().split())
    for line in printed.splitlines():  # the period, each option, the skipped lines, the warning
        assert " ".join(line.split()) in shown
    assert "Skipped lines, damaged or of no transcript: 3" in shown
    assert page.texts("tbody th") == ["as recorded", "keep-warm alone", "claude-auto", "planner"]
    assert page.text("tbody tr:nth-child(3) .bad").endswith("% more")
    assert "saved" not in shown.lower()


def test_a_replay_with_an_unpriced_tier_gives_no_percentage(page, replay):
    config = configs.tiers("adaptive", efficient_target="mystery")
    replay(scribe.session("Read Bash! Bash!"), config=config)
    assert not re.search("% (less|more)", page.text())
    assert '[catalog."mystery"]' in page.text(".notes")


def test_a_replays_headings_count_the_turns_of_the_sessions_that_they_count(page, replay):
    replay(*(scribe.session("Read") for _ in range(MAX_SESSIONS + 3)))
    assert page.text(".period").startswith("203 sessions, 406 turns, ")
    assert page.text(".heading h2").startswith("200 sessions 400 turns · 3 older")


def test_a_replays_sessions_can_be_put_dearer_first_under_each_router(page, replay):
    dear = scribe.session("Read Read Bash! Bash!", cwd="/dear")
    cheap = scribe.session("Read", start=scribe.START + 999, cwd="/cheap")
    replay(dear, cheap, config=ADAPTIVE + configs.tiers("plan_execute", id="planner"))
    assert page.texts(".who b") == ["cheap", "dear"]
    page.click('[value="dearer first"]')
    assert page.texts(".who b") == ["dear", "cheap"]
    assert "more than all capable" in page.text(".cost")
    page.click("[value=planner]")
    assert page.texts(".why") == ["planning"] * 2


@pytest.mark.parametrize("width", [1200, 340])
def test_a_replays_dates_show_whole(page, replay, width):
    replay(scribe.session("Read " * 1100, cwd="/storefront"), width=width, height=2000)
    assert re.fullmatch(r"1,101 turns · .*2026", page.text(".who .quiet"))
    cut = "[...document.querySelectorAll('.who *')].some(e => e.scrollWidth > e.clientWidth)"
    assert not page.value(cut)


def test_a_saved_report_fetches_nothing_and_keeps_names_as_text(page, replay):
    config = configs.tiers("adaptive", efficient_target=f"<!--{HOSTILE}")
    replay(scribe.session(cwd="/<img src=x>\x1b$script"), config=config)
    assert page.text(".latest .model") == f"↓ <!--{HOSTILE}"
    assert page.text(".who b") == "<img src=x>$script"
    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.value("location.href")]
