"""The page in headless Chromium, against a real gateway."""

import json
import os
import re
import shutil
import time
from contextlib import closing
from datetime import date

import pytest
import trio

from shunt_trio.cli import main
from shunt_trio.cost.prices import Payer
from shunt_trio.ledger.sessions import MAX_SESSIONS
from shunt_trio.ledger.store import TURNS_LOADED
from shunt_trio.report import words
from shunt_trio.report.spending import LABELS
from shunt_trio.routing.base import Outcome, Source, Tier
from shunt_trio.text import counted, dollars, model_name
from tests.cli.commands import AS_ON_MACOS, User
from tests.replay import scribe
from tests.report import made_up
from tests.support import configs
from tests.support.anthropic_api import Anthropic, in_order
from tests.support.anthropic_streams import error, limit_headers
from tests.support.browser import Browser
from tests.support.chatgpt import SECRET, ChatGPT, plan_config
from tests.support.conversation import headers, login, request
from tests.support.process import SHUNT

ADAPTIVE = configs.tiers("adaptive")
FIRST, SECOND = "aaaa1111-0000-4000-8000", "bbbb2222-0000-4000-8000"
SHIFT = 8
HOSTILE = "</script><img src=x onerror=f()>"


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
        page.wait("document.querySelector('.history:not([hidden])')")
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
    page.wait("document.querySelector('.timeline path')", hurry=False)
    assert page.text(".latest .model") == "↓ Sonnet 4.6"
    assert page.text(".routing .figure") == "40% less"
    await shunt.turn(request("Read Bash! Bash!"), headers())
    page.wait_for("↑ Opus 4.8")

    page.point_at(".timeline", 3)
    assert "Sonnet 4.6" in page.text("#tip")
    page.point_at(".timeline", 12)
    for shown in (
        "Turn 2",
        "Opus 4.8",
        "failed twice",
        "Opus alone",
        "serious tool failures",
    ):
        assert shown in page.text("#tip")

    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    fetched = {url.removeprefix(shunt.url) for url in urls if not url.startswith("data:")}
    polls = {"/status?since=0", "/status?since=1"}
    polls |= {f"/usage?since=7d&by={by}" for by in ("day", "project", "cause")}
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
    page.click(".session [value=efficient]")
    page.wait_for("The session was not pinned")

    same_port = f'exec "$@" --bind {shunt.url.removeprefix("http://")}'
    shunt = await start(command=("sh", "-c", same_port, "sh", *SHUNT))
    await shunt.turn(request("Bash! Bash!"), headers())
    page.wait_for("The gateway restarted")
    page.wait("document.querySelector('.timeline .capable')")
    assert page.count(".timeline path") == 1
    assert "not pinned" not in page.text()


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


async def test_the_link_from_shunt_status_opens_the_page_where_a_secret_is_needed(
    page, launch, tmp_path
):
    shunt = await launch(ADAPTIVE, command=AS_ON_MACOS, env={"HOME": str(tmp_path)})
    bind = shunt.url.removeprefix("http://")
    status = await User(tmp_path).shunt("status", "--bind", bind, command=AS_ON_MACOS)
    page.open(f"{shunt.url}/ui")
    page.wait_for("the link in `shunt status`")
    page.open(re.search(r"http\S+", status)[0])
    page.wait_for("No turns yet")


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
    assert page.texts(".who code") == ["aaaa1111"] * rows
    may_answer.set()
    await shunt.logged("status=200")
    page.wait_until_gone("in progress")
    assert page.texts(".session .latest") == ["↓ Sonnet 4.6routine"] * rows


async def test_turns_without_a_session_give_figures_and_no_blank_panel(page, start):
    shunt = await start()
    await shunt.turn(request(), headers(None))
    page.open(f"{shunt.url}/ui")
    page.wait_for("without a session id")
    page.wait_for("By project")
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
    page.wait_for("aaaa1111 is pinned to Opus. There, the")
    page.wait("document.querySelector('[value=capable][aria-pressed=true]')")
    assert page.texts(".pins [aria-pressed=true]") == ["auto", "Opus"]
    assert await sources() == ["pinned", "no_signal"]
    page.click(".session:nth-child(2) [value=auto]")
    page.wait_for("aaaa1111 is routed automatically again")
    assert page.texts(".pins button")[:3] == ["Opus", "Sonnet", "auto"]


async def test_a_row_says_what_a_pin_will_change_and_not_pinned_after_auto(page, start):
    shunt = await start()
    await shunt.turn(request(), headers())
    page.open(f"{shunt.url}/ui")
    page.wait_for("1 session")
    page.click("[value=capable]")
    page.wait_for("next turn: pinned to Opus")
    await shunt.turn(request(), headers())
    page.wait_for("↑ Opus 4.8")
    assert page.text(".why").startswith("pinned")
    page.click("[value=auto]")
    page.wait_for("next turn: auto")
    assert "pinned" not in page.text(".session")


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
    assert page.text(".newcomers") == "Show 1 new session"
    assert 0 < page.box(".newcomers")["bottom"] < page.value("innerHeight")
    page.point_to(0, 0)
    page.wait("document.querySelector('.who code').textContent == 'cccc3333'")
    assert "new session" not in page.text()

    page.value("document.querySelector('.pins button').focus()")
    page.press("Tab")
    await shunt.turn(request(), headers("dddd4444-0000"))
    page.wait_for("Show 1 new session")
    page.click(".newcomers")
    assert page.texts(".who code")[0] == "dddd4444"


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
    page.wait_for("By project")
    for selector in (".paid", ".cost", ".projects"):
        assert "and 1 unpriced turn" in page.text(selector)
    assert not re.search("% (less|more)", page.text())

    price = configs.table('[catalog."mystery"]', input_price=1.0, output_price=1.0)
    shunt.config_path.write_text(shunt.config_path.read_text() + price)
    page.wait_until_gone("No price")
    page.wait_until_gone("unpriced")
    assert re.search("% (less|more)", page.text(".cost"))
    page.point_at(".timeline")
    assert "Turn 1" in page.text("#tip") and "unknown" not in page.text("#tip")
    assert "restarted" not in page.text()


async def test_a_loss_reads_as_more_and_is_an_estimate_with_the_capable_share(page, show_stored):
    await show_stored(stored(FIRST, "api", cost=2.72, tier=Tier.CAPABLE))
    assert page.texts(".routing > *") == [
        "Routing in 32 days, as an estimate",
        "36% more",
        "than Opus alone, with 100% of routed turns on Opus",
    ]
    assert page.texts(".cost p") == ["$2.72", "est. 36% more than Opus alone", "100% on Opus"]


async def test_keep_warm_is_shown_net_and_is_no_part_of_routings_estimate(page, show_stored):
    session, project, [turn] = stored(FIRST, "api")
    refresh = made_up.row(session, turn.entry.at, 0.25, 0.25, tier=None)
    refresh.subtotal.is_refresh, turn.subtotal.spared = True, 1.0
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
    page.wait_for("By project")
    assert not re.search(r"\$|% (less|more)", page.text())

    api.headers = limit_headers(h5=(0.9, -1), d7=(0.13, 99 * 3600))
    await shunt.turn(request(**fields), {k: v for k, v in (headers() | said).items() if v})
    page.wait_for("was reset")
    assert page.texts(".limits .meter") == ["5 hours0%", "7 days13%"]
    page.wait("document.querySelector('.projects').textContent.includes('about 1% of the week')")
    page.click(".opener")
    page.wait("document.querySelector('.explanation').textContent.includes('1% of the week')")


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


PHONE = {"width": 390, "height": 800, "touch": True}


def said_of(measure, row):
    """A row of `shunt usage --json`, as the page should give it."""
    return dollars(row["paid"]) if measure == "paid" else counted(row["turns"], "turn")


def day_of(row):
    return f"{date.fromisoformat(row['key']):%b %-d}"


def shares(parts):
    """The label, the dollars and the share of each part, in the order of the page."""
    total, ranked = sum(parts.values()), sorted(parts.items(), key=lambda item: -item[1])
    return [(LABELS[part], f"{dollars(x)} {x / total:.0%}") for part, x in ranked if x]


def shown_shares(page, within):
    labels = [label.split(",")[0] for label in page.texts(f"{within} .meter > :first-child")]
    return list(zip(labels, page.texts(f"{within} .meter > :last-child"), strict=True))


@pytest.mark.parametrize("view", [{"width": 1280}, PHONE], ids=["wide", "phone"])
async def test_each_figure_agrees_with_shunt_usage_and_shunt_why(page, show_stored, tmp_path, view):
    edges = [stored(f"edge-{days}", "edge", days_ago=days) for days in (30.01, 29.99, 7.01, 6.99)]
    shunt = await show_stored(*edges, *made_up.sessions(24, lambda rng: 60, days=31), **view)
    await shunt.turn(request(), headers(FIRST))
    await name(shunt, FIRST, "named-late")  # its turn must move to that project
    page.wait("document.querySelector('.projects').textContent.includes('named-late')")

    async def printed(*arguments):
        return json.loads(await User(tmp_path).shunt(*arguments, "--json"))

    for period, phrase in [("30d", "30 days"), ("today", "Paid today"), ("7d", "7 days")]:
        days, projects, causes = [
            await printed("usage", "--since", period, "--by", by)
            for by in ("day", "project", "cause")
        ]
        page.click(f".history [value='{period}']")
        page.wait(f"document.querySelector('.paid').textContent.includes('{phrase}')")
        assert page.text(".paid .figure") == dollars(days["total"]["paid"])
        assert shown_shares(page, ".history .parts") == shares(causes["parts"])
        for measure in ("turns", "paid"):
            page.click(f".history [value={measure}]")
            drawn = {text.removeprefix("Part of ") for text in page.texts(".days li")}
            by_day = {f"{day_of(row)}: {said_of(measure, row)}" for row in days["rows"]}
            assert by_day <= drawn
            assert all(text.endswith((" $0.00", " 0 turns")) for text in drawn - by_day)
            listed = [row["key"] + said_of(measure, row) for row in projects["rows"]]
            assert sorted(page.texts(".projects .meter")) == sorted(listed)

    row = ".session:nth-child(2)"
    page.click(f"{row} .opener")
    page.wait_for("Costliest misses")
    why = await printed("why", page.text(f"{row} code"))
    assert page.text(f"{row} .amount") == dollars(why["spend"])
    assert shown_shares(page, row) == shares(why["parts"])
    missed = [turn for turn in why["turns"] if turn["miss"]]
    worst = max(missed, key=lambda turn: turn["miss"]["dollars"])
    assert f"writing the cache again, {counted(len(missed), 'time')}" in page.text(row)
    first = page.texts(f"{row} .troubles li")[0]
    assert first.startswith(f"turn {worst['number']} · ")
    assert first.endswith(f"+{dollars(worst['miss']['dollars'])} {worst['miss']['detail']}")
    assert page.fits_window()

    page.value(f"document.querySelector('{row} .timeline').focus()")
    page.press("Home")
    for turn in why["turns"][: worst["number"]]:
        tip = page.text("#tip")
        assert f"{turn['cache_read']:,} read, {turn['cache_write']:,} written" in tip
        assert dollars(turn["cost"], 4) in tip and ("Cache miss" in tip) is bool(turn["miss"])
        page.press("ArrowRight")
    assert worst["miss"]["detail"] in tip and dollars(worst["miss"]["dollars"], 4) in tip


async def test_an_open_session_shows_a_providers_error_as_text_as_it_happens(page, start):
    shunt = await start("ok", error(400, HOSTILE))
    await shunt.turn(request(), headers())
    page.open(f"{shunt.url}/ui")
    page.wait_for("1 session")
    page.click(".opener")
    page.wait_for("Costliest misses")
    await shunt.turn(request(), headers())
    page.wait_for("Failed turns")
    [_, failed] = (await shunt.http.get("/why?session=" + page.text(".who code"))).json()["turns"]
    assert failed["error"] in page.text(".troubles") and not page.count("img")
    page.click(".opener")
    assert not page.count(".explanation")


async def test_a_tap_on_a_tooltip_closes_it_and_presses_nothing_beneath(page, show_stored):
    shunt = await show_stored(stored(FIRST, "api"), **PHONE | {"height": 2000})
    page.click(".timeline")
    button, tip = page.box("[value=efficient]"), page.box("#tip")
    x, y = button["x"] + button["width"] / 2, button["y"] + button["height"] / 2
    assert tip["left"] < x < tip["right"] and tip["top"] < y < tip["bottom"]
    page.tap(x, y)
    page.wait("document.querySelector('#tip').hidden")
    page.click("[value=capable]")
    page.wait_for("next turn: pinned to Opus")
    sent = [each["request"] for each in page.seen("Network.requestWillBeSent")]
    pins = [json.loads(each["postData"]) for each in sent if each["url"] == f"{shunt.url}/pin"]
    assert [each["tier"] for each in pins] == ["capable"]


async def test_a_timeline_that_a_restart_has_cut_short_says_so(page, show_stored):
    older = [made_up.row(FIRST, time.time() - 99, 1.0, 2.0) for _ in range(5)]
    newer = [made_up.row(SECOND, time.time(), 1.0, 2.0)] * TURNS_LOADED
    await show_stored((FIRST, "api", older), (SECOND, "site", newer))
    assert page.texts(".remark") == ["Only 500 of 3,000 turns drawn", "Only 1 of 5 turns drawn"]


async def test_half_a_cent_is_rounded_as_the_commands_round_it(page, show_stored):
    costs = (2.675, 1.005, 0.375, 0.125)
    await show_stored(*(stored(f"{n}-session", "", cost=cost) for n, cost in enumerate(costs)))
    assert sorted(page.texts(".amount"), reverse=True) == [dollars(cost) for cost in costs]


async def test_models_have_the_names_that_the_commands_give_them(page, show_stored):
    models = ["claude-haiku-4-5-20251001", "claude-sonnet-4-20250514", "claude-opus-5-6", "a/b-1"]
    await show_stored(*(stored(model[::-1], "", backend=model) for model in reversed(models)))
    assert page.texts(".latest .model") == [f"↓ {model_name(model)}" for model in models]


async def test_overage_is_not_said_to_be_paid_with_keys(page, show_stored):
    await show_stored(stored(FIRST, "api", payer=Payer.OVERAGE))
    assert page.text(".paid .figure") == "$1.00"
    assert "beyond a subscription's limits" in page.text(".history h2")


@pytest.mark.parametrize("view", [{"width": 1280}, PHONE], ids=["wide", "phone"])
async def test_every_project_is_listed_with_its_whole_name(page, show_stored, view):
    names = [f"customer-portal-backend-services-{n}" for n in range(9)]
    shunt = await show_stored(*(stored(f"session-{each}"[::-1], each) for each in names), **view)
    await shunt.turn(request(), headers(FIRST))
    await shunt.http.post("/statusline", json={"session_id": FIRST, "cwd": r"C:\Users\me\shop"})
    page.wait("document.querySelector('.projects').textContent.includes('shop')")
    assert sorted(page.texts(".projects .meter > :first-child")) == [*names, "shop"]
    named = "[...document.querySelectorAll('.who *, .projects span')]"
    assert not page.value(f"{named}.some(e => e.clientWidth && e.scrollWidth > e.clientWidth)")
    assert page.fits_window()


async def test_every_time_has_its_date_in_one_format(page, show_stored):
    budget = configs.table("[budget]", day=10, month=100)
    shunt = await show_stored(stored(FIRST, "api", days_ago=2), more=budget)
    await shunt.http.post("/pin", json={"tier": "capable", "session": FIRST, "seconds": 600})
    page.wait_for("Pinned until")
    page.point_at(".timeline")
    times = re.findall(r"(\w{3} \d\d?, (?:\d{4}, )?)?\b\d\d?:\d\d(:\d\d|\s[AP]M)?", page.text())
    assert len(times) == 6 and all(day and not suffix for day, suffix in times)


async def test_each_days_value_is_reached_by_keyboard(page, show_stored):
    await show_stored(stored(FIRST, "api", cost=4.0, days_ago=2), stored(SECOND, "api"))
    page.value("document.querySelector('.history [value=turns]').focus()")
    page.press("Tab")
    for key, shown in [("End", "$1.00"), ("ArrowLeft", "$0.00"), ("ArrowLeft", "$4.00")]:
        page.press(key)
        assert page.text(".days .chosen b") == shown
        assert page.value("document.activeElement.ariaValueText").endswith(shown)


async def test_every_source_and_judge_outcome_is_in_the_gateways_plain_words(page, show_stored):
    rows = [made_up.row(FIRST, time.time(), 1.0, 2.0, source=source) for source in Source]
    for row, outcome in zip(rows, Outcome, strict=False):
        row.subtotal.judge = outcome
    await show_stored((FIRST, "api", rows))
    page.value("document.querySelector('.timeline').focus()")
    page.press("Home")
    for row in rows:
        assert page.text("#tip .reason") == words.reason(row.entry).sentence
        page.press("ArrowRight")
    assert all(
        f"1 {words.OUTCOMES[outcome]}" in page.text(".summary .notes") for outcome in Outcome
    )


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (340, "dark")])
async def test_a_full_ledger_fits_the_window_in_either_scheme(page, show_stored, width, scheme):
    sessions = made_up.sessions(MAX_SESSIONS, lambda rng: 15, days=30)
    long = ((session, project * 6, rows) for session, project, rows in sessions)
    await show_stored(*long, width=width, scheme=scheme)
    assert page.fits_window()
    red = page.value("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) is (scheme == "dark")
    page.value("document.querySelector('.session:last-child').scrollIntoView()")
    page.wait("document.querySelector('.session:last-child path')")
    assert (
        page.value("document.querySelector('.session:last-child .timeline').ariaValueNow") == "15"
    )


def test_a_replays_page_has_the_figures_of_its_table_and_the_same_baseline(page, replay, tmp_path):
    on_sonnet = scribe.Scribe().say()
    for _ in range(2):
        on_sonnet.call(("Bash", True), model=configs.EFFICIENT)
    on_sonnet.answer(model=configs.EFFICIENT, output=50_000)
    (tmp_path / "damaged.jsonl").write_text("{\n" * 3)
    printed = replay(on_sonnet, config=ADAPTIVE + configs.tiers("plan_execute", id="planner"))
    shown = " ".join(page.text().split())
    heading, table, *_, skipped, caveat = printed.split("\n\n")
    assert all(" ".join(words.split()) in shown for words in (heading, skipped, caveat))
    for line, row in zip(table.splitlines()[1:], page.texts("tbody tr"), strict=True):
        assert all(cell in row for cell in re.split(" {2,}", line))
    assert "Skipped lines, damaged or of no transcript: 3" in shown
    cost, change = page.texts("tbody tr:nth-child(4) td")[:2]
    assert change.endswith("% more") and page.text("thead th:nth-child(3)") == "vs Opus 4.8 alone"
    points = round(float(change.removesuffix("% more")))
    assert page.texts(".cost p")[:2] == [cost, f"est. {points}% more than Opus alone"]
    assert "writing the cache again" in page.text(".parts")
    assert "saved" not in shown.lower()


def test_a_replay_with_an_unpriced_tier_gives_no_percentage(page, replay):
    config = configs.tiers("adaptive", efficient_target="mystery")
    replay(scribe.session("Read Bash! Bash!"), config=config)
    assert page.texts("tbody tr:last-child td")[:2] == ["unknown", "unknown"]
    assert not re.search("% (less|more)", page.text(".sessions"))
    assert '[catalog."mystery"]' in page.text(".notes")


def test_a_replays_headings_count_the_turns_of_the_sessions_that_they_count(page, replay):
    replay(*(scribe.session("Read") for _ in range(MAX_SESSIONS + 3)))
    assert page.text(".period").startswith("203 sessions, 406 turns, ")
    assert page.texts(".heading h2")[-1].startswith("200 sessions 400 turns · 3 older")


def test_a_replays_sessions_can_be_put_in_order_of_loss_under_each_router(page, replay):
    dear = scribe.session("Read Read Bash! Bash!", cwd="/dear")
    cheap = scribe.session("Read", start=scribe.START + 999, cwd="/cheap")
    replay(dear, cheap, config=ADAPTIVE + configs.tiers("plan_execute", id="planner"))
    assert page.texts(".who b") == ["cheap", "dear"]
    page.click('[value="largest loss first"]')
    assert page.texts(".who b") == ["dear", "cheap"]
    assert "more than Opus alone" in page.text(".cost")
    page.click("[value=planner]")
    assert page.texts(".why") == ["planning"] * 2


@pytest.mark.parametrize("width", [1200, 340])
def test_a_replays_dates_show_whole(page, replay, width):
    replay(scribe.session("Read " * 1100, cwd="/storefront"), width=width, height=2000)
    assert re.fullmatch(r"1,101 turns · Feb \d, 2026, \d\d:\d\d", page.text(".who .quiet"))
    cut = "[...document.querySelectorAll('.who *')].some(e => e.scrollWidth > e.clientWidth)"
    assert not page.value(cut) and page.fits_window()


def test_a_saved_report_fetches_nothing_and_keeps_names_as_text(page, replay):
    config = configs.tiers("adaptive", efficient_target=f"<!--{HOSTILE}")
    replay(scribe.session(cwd="/<img src=x>\x1b$script"), config=config)
    assert page.text(".latest .model") == f"↓ <!--{HOSTILE}"
    assert page.text(".who b") == "<img src=x>$script"
    urls = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.value("location.href")]
