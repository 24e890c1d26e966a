"""`conditional`: its conditions, the order of its rules, and its table."""

import time
from datetime import UTC, datetime

import pytest

from shunt_trio import clock
from shunt_trio.config import checks
from shunt_trio.config.offer import Offer
from shunt_trio.config.routers import Conditional, Rule, When
from shunt_trio.replay.simulation import why_not_replayable
from shunt_trio.routing.dispatch import Dispatcher
from shunt_trio.routing.state import State
from tests.cli.commands import User
from tests.config.test_fuzz import outcomes
from tests.config.test_refusals import AT, refusal
from tests.routing.rig import SMALL, Rig, bare_turn, parsed
from tests.support.configs import CAPABLE, EFFICIENT, router, table
from tests.support.conversation import headers, request

HELD, DEFAULT = (CAPABLE, "conditional"), (EFFICIENT, "conditional_default")
ALWAYS = {"model_starts_with": "claude"}
TAGGED = {"header": {"name": "x-task", "value": "design"}}


def conditional(*rules, **keys):
    return router("conditional", **{"default_target": EFFICIENT} | keys) + "".join(rules)


def rule(when, target=CAPABLE, **keys):
    return table("[[models.router.rules]]", name="mine", target=target, when=when, **keys)


def between(start, end):
    return {"time_between": {"start": start, "end": end}}


@pytest.fixture
def set_clock(monkeypatch):
    """To a time in UTC of the week that began on Monday 1 June 2026."""

    def set_to(at, day=1):
        moment = datetime.fromisoformat(f"2026-06-0{day}T{at}").replace(tzinfo=UTC)
        monkeypatch.setattr(time, "time", moment.timestamp)

    yield set_to
    monkeypatch.undo()
    clock.slept()  # or the next test would begin with this one's jump


async def route(rig, said=(), model="claude-auto"):
    return (await rig.turn(request(model=model), headers() | dict(said))).route


@pytest.mark.parametrize(
    ("start", "end", "inside", "outside"),
    [
        ("09:00", "17:00", "09:00 12:00 16:59:59", "08:59:59 17:00 00:00"),
        ("22:00", "06:00", "22:00 23:59:59 00:00 05:59:59", "21:59:59 06:00 12:00"),
        ("18:00", "00:00", "18:00 23:59:59", "00:00 17:59:59"),
        ("07:30", "07:30", "07:29 07:30 07:31 00:00", ""),
    ],
)
async def test_a_window_has_its_start_but_not_its_end_and_wraps_past_midnight(
    set_clock, start, end, inside, outside
):
    rig = Rig(conditional(rule(between(start, end))))
    for times, expected in ((inside, HELD), (outside, DEFAULT)):
        for at in times.split():
            set_clock(at)
            assert await rig.route() == expected, at


@pytest.mark.parametrize(("number", "day"), [*enumerate("mon tue wed thu fri sat sun".split(), 1)])
async def test_a_day_holds_on_that_day_alone(set_clock, number, day):
    rig, held = Rig(conditional(rule({"days": [day]}))), []
    for each in range(1, 8):
        set_clock("12:00", each)
        held += [each] * (await rig.route() == HELD)
    assert held == [number]


@pytest.mark.parametrize(
    ("offset", "day", "before", "at"),
    [
        (9, 1, "14:59:59", "15:00"),
        (14, 1, "09:59:59", "10:00"),
        (5.75, 1, "18:14:59", "18:15"),
        (-12, 2, "11:59:59", "12:00"),
        (0.0002, 1, "23:59:58", "23:59:59"),  # 0.72 s, so one second
    ],
)
async def test_the_offset_moves_both_the_day_and_the_time(set_clock, offset, day, before, at):
    when = {"days": ["tue"]} | between("00:00", "01:00")
    rig = Rig(conditional(rule(when), utc_offset_hours=offset))
    set_clock(before, day)
    assert await rig.route() == DEFAULT
    set_clock(at, day)
    assert await rig.route() == HELD


@pytest.mark.parametrize(
    ("mode", "matching"),
    [
        ({}, ["design", "DESIGN"]),
        ({"mode": "equals"}, ["design", "DESIGN"]),
        ({"mode": "starts_with"}, ["design", "DESIGN", "designer"]),
        ({"mode": "contains"}, ["design", "DESIGN", "designer", "redesign"]),
    ],
)
async def test_a_header_matches_by_its_mode_in_any_case(mode, matching):
    rig = Rig(conditional(rule({"header": {"name": "X-Task", "value": "Design"} | mode})))
    values = ["design", "DESIGN", "designer", "redesign", "des", "", None]
    assert [each for each in values if await route(rig, {"x-task": each}) == HELD] == matching


async def test_only_ascii_case_is_ignored():
    rig = Rig(conditional(rule({"header": {"name": "x-task", "value": "Café"}})))
    assert [await route(rig, {"x-task": each}) for each in ("CAFé", "CAFÉ")] == [HELD, DEFAULT]


@pytest.mark.parametrize(
    ("values", "target"), [((b"design", b"x"), CAPABLE), ((b"x", b"design"), EFFICIENT)]
)
def test_only_the_first_value_of_a_header_counts(values, target):
    turn = bare_turn(b'{"model": "claude-auto"}', 0)
    turn.headers = [(b"x-task", value) for value in values]
    assert Dispatcher(parsed(conditional(rule(TAGGED))), State()).plan(turn).target == target


@pytest.mark.parametrize(
    ("start", "expected"),
    [("claude-a", HELD), ("Claude-a", DEFAULT), ("auto", DEFAULT), ("claude-auto[", DEFAULT)],
)
async def test_the_start_of_the_id_is_matched_in_its_case_and_without_1m(start, expected):
    rig = Rig(conditional(rule({"model_starts_with": start})))
    assert await route(rig, model="claude-auto[1m]") == expected


async def test_a_rule_needs_all_of_its_conditions(set_clock):
    rig = Rig(conditional(rule(TAGGED | ALWAYS | {"days": ["mon"]})))
    set_clock("12:00")
    assert (await route(rig), await route(rig, {"x-task": "design"})) == (DEFAULT, HELD)
    set_clock("12:00", day=2)
    assert await route(rig, {"x-task": "design"}) == DEFAULT


async def test_the_lowest_priority_goes_first_and_ties_keep_the_order_of_the_file():
    rules = rule(ALWAYS, "z", priority=2), rule(ALWAYS, "y", priority=1)
    rig = Rig(conditional(*rules, rule(ALWAYS, "x", priority=1), rule(TAGGED)), strict=False)
    assert (await route(rig), await route(rig, {"x-task": "design"})) == (
        ("y", "conditional"),
        HELD,
    )


async def test_a_probe_and_a_first_side_request_go_by_the_rules(set_clock):
    when = {"header": {"name": "x-claude-code-task", "value": "a"}} | between("09:00", "10:00")
    rig = Rig(conditional(rule(when)))
    set_clock("12:00")
    assert await rig.probed(task="a") == EFFICIENT
    set_clock("09:30")
    assert (await rig.probed(task="a"), await rig.probed()) == (CAPABLE, EFFICIENT)
    assert await rig.route(task="a", request_class="auxiliary") == (CAPABLE, "side_request")


async def test_routes_goes_by_the_clock_and_fails_header_conditions(set_clock):
    rig = Rig(conditional(rule(TAGGED, SMALL), rule({"days": ["tue"]}), rule(TAGGED)))
    for day, (target, source) in ((1, DEFAULT), (2, HELD)):
        set_clock("12:00", day)
        assert (await rig.get("/routes", {"x-task": "design"})).json()["routers"] == [
            {
                "model": "claude-auto",
                "algorithm": "conditional",
                "targets": [EFFICIENT, SMALL, CAPABLE],
                "default_target": target,
                "default_source": source,
            }
        ]


async def test_check_shows_every_target_and_the_one_for_now(tmp_path):
    user = User(tmp_path)
    user.write(user.config, conditional(rule(ALWAYS)))
    said = await user.shunt("check")
    assert f"claude-auto -> {CAPABLE} (conditional) -> " in said
    assert f"or -> {EFFICIENT} -> " in said


def test_check_says_what_a_rule_over_the_clock_costs():
    def notes(when):
        return "".join(checks.notes(parsed(conditional(rule(when), utc_offset_hours=-3.5))))

    assert "UTC-3.5 all year" in notes({"days": ["mon"]}) and notes(TAGGED) == ""


def test_background_jobs_do_not_go_around_the_rules():
    config = parsed(conditional(rule(TAGGED, "far"), default_target="near"))
    assert Offer.of(config, None).background_model == "claude-auto"


def test_replay_leaves_it_out_with_a_reason():
    model = parsed(conditional(rule(TAGGED))).models["claude-auto"]
    assert why_not_replayable(model) == "it is not a router with two tiers"


def without(key, text):
    return "".join(line for line in text.splitlines(True) if f'"{key}"' not in line)


RULE, VALID = "rules['mine']", conditional(rule(ALWAYS))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (without("default_target", VALID), "default_target: missing"),
        (conditional(rule(ALWAYS), default_target=" "), "default_target: expected a model id"),
        *(
            (conditional(rule(ALWAYS), utc_offset_hours=hours), "utc_offset_hours: expected a fin")
            for hours in (-12.01, 14.01, "9")
        ),
        (conditional(), "rules: missing"),
        (conditional(rules=[]), "rules: expected one or more"),
        (without("name", VALID), "rules[1].name: missing"),
        (without("target", VALID), f"{RULE}.target: missing"),
        (conditional(rule(ALWAYS, "")), f"{RULE}.target: expected a model id"),
        (conditional(rule(ALWAYS, priority=-1)), f"{RULE}.priority: expected an integer, at least"),
        (without("when", VALID), f"{RULE}.when: missing"),
        (without("when", VALID) + "when = {}", f"{RULE}.when: expected one or more of"),
        *(
            (conditional(rule(when)), f"{RULE}.when.{expected}")
            for when, expected in [
                *(
                    (between(bad, "01:00"), "time_between.start: expected a time")
                    for bad in ("24:00", "9:00", "09:60", "09:00:00", "09:00\n")
                ),
                ({"time_between": {"start": "09:00"}}, "time_between.end: missing"),
                ({"days": []}, "days: expected one or more"),
                ({"days": ["monday"]}, "days[1]: expected one of `mon`"),
                ({"day": ["mon"]}, "day: unknown key; did you mean `days`"),
                ({"header": {"name": " ", "value": "a"}}, "header.name: expected a header name"),
                ({"header": {"name": "a", "value": " "}}, "header.value: expected a string that"),
                ({"header": TAGGED["header"] | {"mode": "is"}}, "header.mode: expected one of"),
                ({"model_starts_with": " "}, "model_starts_with: expected a string that"),
            ]
        ),
    ],
    ids=lambda value: "" if "[[" in value else value,
)
def test_a_bad_key_is_named(text, expected):
    assert refusal(text).startswith(f"{AT}.router.{expected}")


def test_a_rule_cannot_name_a_router():
    assert "one hop" in refusal(conditional(rule(ALWAYS, "claude-auto")))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (
            '[[models]]\nid = "m"\n[models.router]\ntype = "conditional"\ndefault_target = "a"\n'
            'rules = [{ name = "n", target = "b", when.days = ["mon"] }]',
            Conditional,
        ),
        (VALID, Rule),
        (without("when", VALID) + '[models.router.rules.when]\ndays = ["mon"]', When),
    ],
    ids=["router", "rule", "when"],
)
def test_any_value_of_any_key_loads_or_is_refused(text, shape):
    assert set(outcomes(text, shape)) == {True, False}
