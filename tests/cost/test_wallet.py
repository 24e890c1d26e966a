"""Who pays: a Console sign-in, a subscription, its overage, a guest, or nobody."""

import pytest
import trio

from shunt_trio.net import peer
from tests.cost.logins import (
    ADAPTIVE,
    CONSOLE,
    FABLE,
    HOUR,
    NO_MONEY,
    TOKEN,
    overage,
    signed_in,
    unified,
    window,
)
from tests.ledger.stored import running
from tests.routing.rig import AUTH, FAILING, TOKENS, Rig
from tests.support.anthropic_streams import error, limit_headers, refusal, reply
from tests.support.configs import OPUS, SONNET, TODAYS, router, table, tiers, upstream
from tests.support.conversation import LONG_MARKER, MARKER, headers, history, login, request


async def paid_and_covered(rig):
    status = (await rig.get("/status", TOKEN)).json()
    return pytest.approx((status["paid"], status["subscription"]))


async def test_a_console_sign_in_is_routed_and_billed_as_a_key_is():
    with_key, with_login = Rig(ADAPTIVE), Rig(ADAPTIVE)
    for step in ("", "Read", FAILING, f"{FAILING} text"):
        assert (await signed_in(with_login, step, **CONSOLE)).route == await with_key.route(step)
    assert await paid_and_covered(with_login) == (with_key.billing.total, 0)


async def test_a_budget_stops_a_console_sign_in_once_it_has_been_answered():
    rig = Rig(NO_MONEY + ADAPTIVE)
    first, second = [await signed_in(rig, **CONSOLE) for _ in range(2)]
    assert (first.status, second.status, len(rig.sent)) == (200, 402, 1)
    said = second.json()["error"]["message"]
    assert '`claude_login = "subscription"` on the upstream `anthropic`' in said
    assert "claude_login" not in (await rig.ask()).json()["error"]["message"]


async def test_one_person_may_hold_both_kinds_of_login():
    rig = Rig(NO_MONEY + ADAPTIVE)
    both = [{}, CONSOLE] * 2
    assert [(await signed_in(rig, **who)).status for who in both] == [200, 200, 200, 402]
    subscribed, paid, subscribed_again = (charge.dollars for charge in rig.billing.charges)
    assert await paid_and_covered(rig) == (paid, subscribed + subscribed_again)


async def test_a_subscription_stays_one_when_its_answers_stop_reporting_windows():
    rig = Rig(NO_MONEY + ADAPTIVE)
    await signed_in(rig)
    rig.api.subscriptions.clear()
    assert [(await signed_in(rig)).status for _ in range(2)] == [200, 200]
    assert await paid_and_covered(rig) == (0, rig.billing.total)


@pytest.mark.parametrize("windows", [{"h5": (0.1, HOUR)}, {"d7": ("nan", HOUR)}])
async def test_one_window_on_an_error_shows_a_subscription(windows):
    rig = Rig(NO_MONEY + ADAPTIVE, answer=error(429, headers=limit_headers(**windows)))
    await signed_in(rig, **CONSOLE)
    rig.answer = "ok"
    assert [(await signed_in(rig, **CONSOLE)).status for _ in range(2)] == [200, 200]


async def test_neither_an_error_nor_a_count_of_tokens_shows_a_console_sign_in():
    rig = Rig(NO_MONEY + ADAPTIVE, answer=error(529))
    said, fields = login()
    assert (await rig.probe(request(**fields), headers() | said)).status == 200
    await signed_in(rig)
    rig.answer = "ok"
    assert (await signed_in(rig)).route == (OPUS, "on_pace")


async def test_the_kind_of_each_login_and_its_overage_outlive_a_restart(tmp_path):
    path, config = tmp_path / "ledger.sqlite", NO_MONEY + ADAPTIVE
    async with running(path, config) as rig:
        await signed_in(rig, **CONSOLE)
        rig.api.headers = overage()
        await signed_in(rig, model=FABLE)
    async with running(path, config) as rig:
        assert (await signed_in(rig, **CONSOLE)).status == 402
        assert (await signed_in(rig, model=FABLE)).status == 402
        assert (await signed_in(rig, session="new", marker=MARKER)).route == (OPUS, "on_pace")
    assert not any(b"-login" in each.read_bytes() for each in tmp_path.iterdir())


async def test_a_console_sign_in_that_looked_like_a_subscription_comes_down_at_the_next_prompt():
    rig, who = Rig(ADAPTIVE), CONSOLE | {"marker": LONG_MARKER}
    steps = ("", "Bash!", "Bash! Read", "Bash! Read text", "Bash! Read text Read")
    models = [(await signed_in(rig, step, **who)).route[0] for step in steps]
    assert models == [OPUS, OPUS, OPUS, SONNET, SONNET]
    assert await paid_and_covered(rig) == (rig.billing.total, 0)


async def test_a_subscription_that_looked_like_a_console_sign_in_goes_up_at_the_next_prompt():
    rig = Rig(ADAPTIVE)
    steps = ("", "Read", "Read Read", "Read Read text")
    models = [(await signed_in(rig, step, marker=MARKER)).route[0] for step in steps]
    assert models == [SONNET, SONNET, SONNET, OPUS]
    assert await paid_and_covered(rig) == (0, rig.billing.total)


async def test_a_renewed_token_keeps_a_subscriber_with_short_markers_on_the_capable_tier():
    rig = Rig(ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.1, 4 * HOUR))
    for step in ("", "text"):
        await signed_in(rig, step, token="old", marker=MARKER)
    assert (await signed_in(rig, "text text", token="new", marker=MARKER)).route[0] == OPUS


async def test_a_renewed_token_does_not_move_a_console_sign_in_with_long_markers_up(autojump_clock):
    rig = Rig(ADAPTIVE)
    for step in ("", "text"):
        await signed_in(rig, step, token="old")
    await trio.sleep(2 * HOUR)
    assert (await signed_in(rig, "text text", token="new")).route[0] == SONNET


async def test_a_session_that_changes_from_a_subscription_to_the_console_comes_down_at_once():
    rig = Rig(ADAPTIVE)
    await signed_in(rig)
    await signed_in(rig, marker=MARKER, more={"x-claude-code-agent-id": "a"})
    await signed_in(rig, marker=MARKER, more={"x-claude-code-request-class": "auxiliary"})
    assert (await signed_in(rig, "text", **CONSOLE)).route[0] == SONNET


async def test_behind_a_proxy_that_drops_the_headers_the_config_names_a_subscription():
    proxy = upstream("http://proxy", "proxy", claude_login="subscription")
    rig = Rig(NO_MONEY + table("[server]", default_provider="proxy") + proxy + ADAPTIVE)
    routes = [(await signed_in(rig, step, **CONSOLE)).route for step in ("", "text")]
    assert routes == [(OPUS, "on_pace")] * 2
    assert await paid_and_covered(rig) == (0, rig.billing.total)
    assert (await rig.ask()).status == 402  # a key is still a key


async def test_an_upstream_that_never_gets_the_login_says_nothing_of_it():
    chain = table("[[models]]", id=OPUS, upstream_model={"anthropic": OPUS, "other": OPUS})
    rig = Rig(upstream("http://other", "other") + chain + ADAPTIVE)
    rig.answer = lambda seen: "ok" if seen.url.host == "other" else error(529)
    await signed_in(rig)
    assert await paid_and_covered(rig) == (rig.billing.total, 0)
    rig.answer = "ok"
    assert (await signed_in(rig, session="another")).route == (OPUS, "on_pace")


@pytest.mark.parametrize(
    ("who", "refreshes"),
    [
        pytest.param(TOKEN, True, id="the owner's key"),
        pytest.param({}, False, id="a guest's key"),
        pytest.param(TOKEN | login(**CONSOLE)[0], False, id="a Console sign-in"),
        pytest.param(TOKEN | login()[0], False, id="a subscription"),
    ],
)
async def test_keep_warm_spends_only_the_owners_key(nursery, autojump_clock, who, refreshes):
    rig = Rig(AUTH + ADAPTIVE)
    nursery.start_soon(rig.gateway.keep_warm.run)
    for step in ("", "text"):
        await rig.turn(request(history(step, "A long task. " * 20_000)), headers() | who)
    await trio.sleep(700)
    assert (len(rig.sent) > 2) == refreshes


async def test_overage_counts_toward_the_budget_and_stops_only_its_model_until_the_reset(
    autojump_clock,
):
    rig = Rig(table("[budget]", month=1e-6) + ADAPTIVE)
    rig.api.headers = overage(seconds=600)
    await signed_in(rig, model=OPUS)
    rig.api.headers = {}
    refused = await signed_in(rig, model=OPUS)
    assert refused.status == 402 and b"charges for more until" in refused.body
    assert (await signed_in(rig, model=SONNET)).status == 200
    assert (await signed_in(rig, FAILING)).route[0] == SONNET
    await trio.sleep(590)
    assert (await signed_in(rig, model=OPUS)).status == 402
    await trio.sleep(20)
    assert (await signed_in(rig, model=OPUS)).status == 200


@pytest.mark.parametrize(
    ("said", "seconds"),
    [
        (limit_headers(h5=(0.1, 9000)), HOUR),
        (limit_headers(h5=(0.1, 9000)) | unified(reset="1e99"), HOUR),
        ({"h5": (1.0, 9000), "d7": (0.5, 90_000)}, 9000),
        ({"h5": (1.0, 9000), "d7": (1.0, 90_000)}, 90_000),
    ],
)
async def test_overage_without_a_reset_ends_with_the_full_window_or_in_an_hour(
    autojump_clock, said, seconds
):
    rig = Rig(NO_MONEY)
    said = limit_headers(**said) if "h5" in said else said
    rig.api.headers = said | unified(overage_in_use="true")
    await signed_in(rig, model=OPUS)
    await trio.sleep(seconds - 10)
    assert (await signed_in(rig, model=OPUS)).status == 402
    await trio.sleep(20)
    assert (await signed_in(rig, model=OPUS)).status == 200


@pytest.mark.parametrize("pace", ["subscription", "always"])
async def test_overage_gives_no_room_until_an_answer_is_within_the_limits_again(pace):
    rig = Rig(tiers("adaptive", pace=pace, **TODAYS))
    rig.api.headers = overage()
    routes = [(await signed_in(rig, step)).route for step in ("", "Read")]
    assert routes == [(OPUS, "on_pace"), (SONNET, "off_pace")]
    rig.answer = error(529)
    await signed_in(rig, model=OPUS)
    rig.api.headers, rig.answer = {}, "ok"
    assert (await signed_in(rig, session="second")).route == (SONNET, "off_pace")
    await signed_in(rig, model=OPUS)
    assert (await signed_in(rig, session="third")).route == (OPUS, "on_pace")


@pytest.mark.parametrize("keys", [{}, {"claude_login": "subscription"}], ids=str)
async def test_a_subscribers_new_token_is_not_refused_for_the_old_ones_overage(keys):
    own = table("[server]", default_provider="own") + upstream("http://own", "own", **keys)
    rig = Rig(NO_MONEY + own)
    rig.api.headers = overage()
    tokens = ("old", "old", "new", "new")
    statuses = [(await signed_in(rig, model=OPUS, token=token)).status for token in tokens]
    assert statuses == [200, 402, 200, 402]


@pytest.mark.parametrize(
    ("name", "used", "source"),
    [
        ("7d_oi", 0.95, "near_limit"),
        ("7d_oi", 0.6, "off_pace"),
        ("7d_oi", 0.4, "on_pace"),
        ("fable", 0.95, "near_limit"),
        ("overage", 0.95, "on_pace"),
    ],
)
async def test_a_window_for_one_model_paces_that_model(name, used, source):
    rig = Rig(tiers("adaptive", capable_target=FABLE, efficient_target=SONNET))
    rig.api.headers = window(name, used)
    await signed_in(rig, session="earlier")
    rig.api.headers = {}
    await signed_in(rig, model=SONNET)
    assert (await signed_in(rig)).route[1] == source


async def test_a_window_for_some_models_binds_no_other():
    rig = Rig(ADAPTIVE)
    rig.api.headers = window("7d_oi", 0.95)
    await signed_in(rig, model=FABLE)
    assert (await signed_in(rig, session="second")).route == (OPUS, "on_pace")
    await signed_in(rig, model=FABLE)
    assert (await signed_in(rig, session="third")).route == (SONNET, "near_limit")


async def test_a_window_for_some_models_alone_does_not_show_a_subscription():
    rig = Rig(NO_MONEY)
    rig.api.headers = {k: v for k, v in window("7d_oi", 0.1).items() if "7d_oi" in k}
    assert [(await signed_in(rig, model=OPUS, **CONSOLE)).status for _ in range(2)] == [200, 402]


async def test_a_flood_of_windows_is_bounded_and_leaves_the_usual_ones():
    rig = Rig(ADAPTIVE)
    for number in range(40):
        rig.api.headers |= window(f"1d_{number}", 0.1, HOUR)
    await signed_in(rig)
    names = [each["name"] for each in (await rig.status())["allowances"]]
    assert (len(names), names[0]) == (16, "5h")


async def test_a_subscriptions_limits_bind_neither_a_console_sign_in_nor_another_upstream():
    other = upstream("http://other", "other") + table("[[routes]]", model=FABLE, provider="other")
    rig = Rig(other + ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.95, HOUR))
    await signed_in(rig, model=FABLE)
    assert (await signed_in(rig)).route == (OPUS, "on_pace")
    rig.api.headers = {}
    assert (await signed_in(rig, FAILING, "another", **CONSOLE)).route == (OPUS, "override")


async def test_a_new_token_gets_no_room_while_its_account_is_in_overage():
    rig = Rig(ADAPTIVE)
    rig.api.headers = overage()
    await signed_in(rig, model=OPUS)
    assert (await signed_in(rig, token="new")).route == (SONNET, "off_pace")


@pytest.mark.parametrize(("used", "dollars"), [(1.0, 100), (0.1, 0.42)], ids=["window", "budget"])
async def test_in_overage_a_full_window_or_budget_keeps_failures_from_moving_up(used, dollars):
    def costing_40_cents(seen):
        answer = reply(seen, usage={"input_tokens": 100_000, "output_tokens": 0})
        answer.headers |= overage() | limit_headers(h5=(used, HOUR))
        return answer

    rig = Rig(table("[budget]", month=dollars) + ADAPTIVE, answer=costing_40_cents)
    await signed_in(rig, model=OPUS)
    assert (await signed_in(rig, FAILING)).route == (SONNET, "near_limit")


async def test_a_count_of_tokens_does_not_end_overage():
    rig = Rig(NO_MONEY)
    rig.api.headers = overage()
    await signed_in(rig, model=OPUS)
    said, fields = login()
    assert (await rig.probe(request(model=OPUS, **fields), headers() | said)).status == 200
    assert (await signed_in(rig, model=OPUS)).status == 402


async def test_of_two_answers_in_one_turn_only_the_one_in_overage_is_paid_for():
    reports = iter([limit_headers(h5=(0.99, HOUR)), overage()])

    def answer(seen):
        rig.api.headers = next(reports)
        return "Done."

    rig = Rig(router("advisor", executor_target=SONNET, advisor_target="judge"))
    rig.answer, rig.judge = answer, "REDO Test it."
    assert (await signed_in(rig, "Read")).route == (SONNET, "advisor_redo")
    within, review, beyond = (charge.dollars for charge in rig.billing.charges)
    assert await paid_and_covered(rig) == (review + beyond, within)


async def test_a_turn_that_fails_before_the_login_is_known_is_not_put_down_to_a_subscription():
    rig = Rig(ADAPTIVE, answer=error(529))
    await signed_in(rig)
    assert (await rig.status())["sessions"][0]["latest"].get("payer") != "subscription"


@pytest.mark.parametrize(("output_price", "status"), [(0, 200), (1, 402)])
async def test_a_used_up_budget_lets_a_model_through_only_if_all_of_it_is_free(
    output_price, status
):
    rig = Rig(NO_MONEY + table("[catalog.homemade]", input_price=0, output_price=output_price))
    assert (await rig.ask(body={"model": "homemade"})).status == status


def reporting_late(*reports):
    """A script whose answers take these seconds, and have these headers."""
    remaining = list(reports)

    async def script(seen):
        seconds, said = remaining.pop(0) if remaining else (0, {})
        await trio.sleep(seconds)
        answer = reply(seen)
        answer.headers |= said
        return answer

    return script


@pytest.mark.parametrize(
    ("older", "newer", "models", "source"),
    [
        pytest.param(("h5", 0.1), ("h5", 0.95), (OPUS, OPUS), "near_limit", id="lower"),
        pytest.param(("h5", 0.95), ("h5", 0.1), (OPUS, OPUS), "on_pace", id="higher"),
        pytest.param(("d7", 0.95), ("h5", 0.1), (OPUS, SONNET), "near_limit", id="another window"),
    ],
)
async def test_an_older_reading_of_a_window_is_ignored(
    nursery, autojump_clock, older, newer, models, source
):
    slow, quick = (limit_headers(**{name: (used, HOUR)}) for name, used in (older, newer))
    rig = Rig(ADAPTIVE, answer=reporting_late((10, slow), (1, quick)))
    for model in models:
        nursery.start_soon(signed_in, rig, "", "earlier", model)
        await trio.sleep(1)
    await trio.sleep(20)
    assert (await signed_in(rig)).route[1] == source


async def test_an_older_answer_does_not_end_overage(nursery, autojump_clock):
    within = limit_headers(h5=(0.1, HOUR))
    rig = Rig(NO_MONEY, answer=reporting_late((10, within), (1, overage())))
    for _ in range(2):
        nursery.start_soon(signed_in, rig, "", "earlier", OPUS)
        await trio.sleep(1)
    await trio.sleep(20)
    assert (await signed_in(rig, model=OPUS)).status == 402


@pytest.mark.parametrize(
    "guest", [{}, login(**CONSOLE)[0], login()[0]], ids=["key", "console", "overage"]
)
async def test_what_a_guest_spent_before_there_was_a_budget_is_no_part_of_it(guest):
    rig = Rig(AUTH)
    rig.api.headers = overage() if guest == login()[0] else {}
    await rig.turn(request(model=OPUS), headers() | guest)
    rig.reload(AUTH + table("[budget]", day=1e-6))
    asking = (TOKEN, guest, TOKEN)
    statuses = [(await rig.turn(request(model=OPUS), headers() | who)).status for who in asking]
    assert statuses == [200, 200, 402]


@pytest.mark.skipif(not peer.is_possible(), reason="this system cannot say who is connecting")
async def test_the_owner_without_a_token_is_no_guest(launch):
    shunt = await launch(AUTH + NO_MONEY + upstream("http://127.0.0.1:1"), env=TOKENS)
    assert (await shunt.turn(request(model=OPUS), headers())).status_code == 402


async def test_a_guests_limits_are_neither_the_owners_nor_shown_as_theirs():
    rig = Rig(AUTH + ADAPTIVE)
    rig.api.headers = limit_headers(h5=(0.95, HOUR))
    await signed_in(rig, session="the guest's", account="")
    assert (await rig.get("/status", TOKEN)).json()["allowances"] == []
    assert (await signed_in(rig, more=TOKEN, account="")).route == (OPUS, "on_pace")
    assert (await signed_in(rig, session="another", account="")).route == (SONNET, "near_limit")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("category", "content", "dollars"),
    [
        *((free, [], 0) for free in ("cyber", "cryptanalysis", "general_harms", None)),
        ("bio", [], 0.2),
        ("a new one", [], 0.2),
        ("cyber", ["First,"], 0.2),
    ],
)
async def test_a_refusal_before_any_output_is_free_in_most_categories(
    category, content, dollars, stream
):
    rig = Rig(table("[budget]", day=1) + ADAPTIVE)
    rig.answer = lambda seen: refusal(seen, category, content)
    await rig.ask(body={"stream": stream})
    status = await rig.status()
    assert (status["paid"], status["allowances"][0]["used"]) == pytest.approx((dollars, dollars))
    assert status["baseline"] == pytest.approx(2 * dollars)  # a free refusal is no saving


async def test_another_makers_refusal_is_billed():
    rig = Rig(table("[catalog.homemade]", input_price=2, output_price=2))
    rig.answer = lambda seen: refusal(seen, None)
    await rig.ask(body={"model": "homemade"})
    assert await paid_and_covered(rig) == (0.2, 0)
