"""`shunt replay`, from its arguments to what it prints."""

import json
import os
import pty
import re
import subprocess
import time

import pytest

from shunt_trio.cli import main
from shunt_trio.ledger.sessions import MAX_SESSIONS
from tests.replay.scribe import START, Scribe, session
from tests.support import configs
from tests.support.anthropic_streams import text, tool_use
from tests.support.configs import OPUS
from tests.support.conversation import tool_result
from tests.support.process import SHUNT, scratch_env

ADAPTIVE = configs.tiers("adaptive")
TODAYS = configs.tiers("adaptive", **configs.TODAYS)
STAGE = configs.tiers(id="stage")
URL = "http://127.0.0.1:1"
JUDGED = (
    configs.upstream(URL)
    + configs.judge(URL)
    + configs.tiers(id="judged", classifier={"target": "judge"})
)
UP_AND_DOWN = "Bash! Bash! " + "Edit+Edit+Edit " * 6


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "projects").mkdir()
    return tmp_path / "projects"


@pytest.fixture
def replay(tmp_path, folder, capsys):
    """Gives the standard output and error, having checked the exit status."""

    def run(*arguments, config=ADAPTIVE, status=0):
        path = tmp_path / "shunt.toml"
        path.write_text(config)
        assert main(["replay", "--config", str(path), str(folder), *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def timeline(replay, folder):
    def run(scribe, config=ADAPTIVE):
        scribe.save(folder)
        shown = replay("--json", "--session", scribe.session, config=config).out
        return json.loads(shown)["routers"][0]["timeline"]

    return run


def millionths(turns, key="cost"):
    return [round(turn[key] * 1e6) for turn in turns]


def test_json_has_each_routers_totals(replay, folder):
    path = session("Bash! Bash!").save(folder)
    path.write_text(path.read_text() + '{"type":"assis')
    session().save(folder / "another-project")
    efficient = 2 * 21_000 * 3.75 + 21_000 * 0.3 + 1000 * 3.75 + 3 * 100 * 15
    baseline = 2 * 21_000 * 6.25 + 43_000 * 0.5 + 2000 * 6.25 + 4 * 100 * 25
    router = {
        "model": "claude-auto",
        "sessions": 2,
        "turns": 4,
        "capable_turns": 1,
        "flips": 1,
        "cost": pytest.approx((efficient + 23_000 * 6.25 + 100 * 25) / 1e6),
        "baseline_cost": pytest.approx(baseline / 1e6),
        "dearer_sessions": 1,
    }
    written = pytest.approx(((21_000 * 2 + 22_000) * 3.75 + 23_000 * 6.25 + 4500 + 2500) / 1e6)
    report = json.loads(replay("--json").out)
    assert report.pop("keep_warm_cost") > report.pop("recorded_cost") == written
    assert (report["routers"], report["skipped_lines"]) == ([router], 1)


def test_the_table_compares_the_routers_that_need_no_judge_and_names_the_others(replay, folder):
    session(UP_AND_DOWN).save(folder)
    noop = configs.router("noop", "wiring")
    out, err = replay(config=ADAPTIVE + STAGE + JUDGED + noop)
    assert out.startswith("1 session, 9 turns, 2026-02-0")
    assert re.search(r"\nclaude-auto +\$\S+ +\S+ more +56% +1 +shunt claude ", out)
    assert re.search(r"\nstage +\$\S+ +\S+ more +78% +1 +shunt claude --model stage\n", out)
    assert "nothing of how well Sonnet would have answered" in " ".join(out.split())
    assert "judged is left out, as it needs a judge" in err and "wiring is left out" in err


def test_model_picks_routers(replay, folder):
    session().save(folder)
    out, _ = replay("--json", "--model", "stage[1m]", "--model", "stage", config=ADAPTIVE + STAGE)
    assert [router["model"] for router in json.loads(out)["routers"]] == ["stage"]


def test_one_session_is_shown_turn_by_turn(replay, folder):
    wanted = session("Bash! Read+Bash!")
    wanted.save(folder)
    session("Grep").save(folder)
    out, _ = replay("--session", wanted.session[:8].upper())
    third = " ".join(out.splitlines()[4].split())
    assert third == "3 0:20 main Opus 4.8 tools failing $0.1462 Read Bash!"
    assert "Grep" not in out


def test_a_tools_name_cannot_drive_the_terminal(replay, folder):
    scribe = session("\x1b[2JRead")
    scribe.save(folder)
    assert "  [2JRead\n" in replay("--session", scribe.session).out


@pytest.mark.parametrize(
    ("between", "ttl", "cost"),
    [
        (lambda s: s.wait(300), "5m", 21_000 * 0.3 + 1000 * 3.75),
        (lambda s: s.wait(301), "5m", 22_000 * 3.75),
        (lambda s: s.wait(3600), "1h", 21_000 * 0.3 + 1000 * 6),
        (lambda s: s.wait(3601), "1h", 22_000 * 6),
        (lambda s: s.compact(), "5m", 22_000 * 3.75),
    ],
)
def test_a_cache_lasts_its_life_or_until_a_compaction(timeline, between, ttl, cost):
    turns = timeline(between(session(ttl=ttl)).say().answer())
    assert millionths(turns)[1] == cost + 100 * 15
    assert turns[1]["baseline"] == pytest.approx(turns[1]["cost"] * 5 / 3)


@pytest.mark.parametrize(
    ("first", "second", "cost"),
    [("5m", "1h", 22_000 * 6), ("1h", "5m", 21_000 * 0.3 + 1000 * 3.75)],
)
def test_a_cache_lives_as_long_as_the_turn_that_wrote_it_asked(timeline, first, second, cost):
    scribe = session(ttl=first).wait(600)
    scribe.ttl = second
    assert millionths(timeline(scribe.say().answer()))[1] == cost + 100 * 15


def test_a_handoff_note_costs_the_cache_on_the_turn_after_it_too(timeline):
    scribe = session("Bash! Bash! Edit Edit")
    plain = millionths(timeline(scribe))
    noted = configs.tiers("adaptive", handoff_notes={"escalation_note": "Up."})
    extra = [a - b for a, b in zip(millionths(timeline(scribe, noted)), plain, strict=True)]
    assert extra == [0, 0, 0, (23_000 - 15_000) * (6.25 - 0.5), 0]


@pytest.fixture
def options(replay, folder):
    """Gives the rows of the table by name, and the notes below it as one text."""

    def run(*scribes, config=TODAYS):
        for scribe in scribes:
            scribe.save(folder)
        report = json.loads(replay("--json", config=config).out)
        return {row["name"]: row for row in report["options"]}, " ".join(report["notes"])

    return run


def with_a_pause(**options):
    """Two turns of 100,000 tokens on an older and dearer Opus, ten minutes apart."""
    tokens = {"prompt": 100_000, "output": 0, "model": "claude-opus-4-1"}
    return Scribe(**options).say().answer(**tokens).wait(600).say().answer(**tokens)


def test_a_price_cut_that_needs_no_gateway_is_not_shown_as_a_saving(replay, folder):
    with_a_pause().save(folder)
    lines = [" ".join(line.split()) for line in replay(config=TODAYS).out.splitlines()]
    # Keep-warm makes two refreshes in the pause, and five after the last turn.
    assert lines[2:7] == [
        "option cost vs Opus 5.6 alone on Opus 5.6 costlier sessions run",
        "as recorded $3.75 275.0% more",
        "Opus 5.6 alone $1.00 100% claude --model claude-opus-5-6",
        "Opus 5.6 with keep-warm $0.66 34.0% less 100% 0 shunt claude --model claude-opus-5-6",
        "claude-auto $0.33 67.0% less 0% 0 shunt claude --model claude-auto",
    ]
    assert "close them at once, Opus 5.6 with keep-warm costs about $0.10 less" in " ".join(lines)


def test_each_router_is_compared_with_its_own_capable_model(options):
    rows, _ = options(with_a_pause(), config=TODAYS + STAGE)
    assert [(name, row["compared_with"][-3:]) for name, row in rows.items()][3:] == [
        ("claude-auto", "5-6"),
        ("Opus 4.8 alone", "4-8"),
        ("Opus 4.8 with keep-warm", "4-8"),
        ("stage", "4-8"),
    ]
    assert rows["stage"]["baseline_cost"] == rows["Opus 4.8 alone"]["cost"] == pytest.approx(1.25)


def test_a_router_with_one_model_costs_what_that_model_does_with_keep_warm(options):
    one_model = configs.tiers("adaptive", capable_target=OPUS, efficient_target=OPUS)
    scribe = session("Read Bash! Edit").wait(700).say().play("Read").compact().play("Edit")
    rows, _ = options(scribe.wait(9000).say().answer(), config=one_model)
    assert rows["claude-auto"]["cost"] == pytest.approx(rows["Opus 5.6 with keep-warm"]["cost"])


@pytest.mark.parametrize(
    ("made", "why"),
    [({"ttl": "1h"}, "the one-hour cache"), ({"entrypoint": "sdk-cli"}, "`-p` run")],
)
def test_it_says_when_keep_warm_does_not_apply_and_why(options, made, why):
    rows, notes = options(with_a_pause(**made), with_a_pause(**made))
    assert rows["Opus 5.6 with keep-warm"]["cost"] == rows["Opus 5.6 alone"]["cost"]
    assert "Keep-warm does little or nothing for 2 of 2 sessions" in notes and why in notes


def test_routers_run_without_keep_warm_if_the_config_turns_it_off(options):
    rows, notes = options(with_a_pause(), config="server.keep_warm = false\n" + TODAYS)
    assert rows["claude-auto"]["cost"] == pytest.approx(0.5) and "turned off" in notes
    assert rows["Opus 5.6 with keep-warm"]["run"].endswith("keep_warm = true in [server]")


def test_a_budget_adds_the_router_paced_to_it_on_the_days_of_the_sessions(options):
    """A session costs about $0.11 on Opus, so the day's room is gone after its first few."""
    noon = time.mktime((2026, 2, 2, 12, 0, 0, 0, 0, -1))
    day = [session(start=noon + 60 * n, entrypoint="sdk-cli") for n in range(8)]
    next_day = session(start=noon + 86_400, entrypoint="sdk-cli")
    rows, notes = options(*day, next_day, config=TODAYS + configs.table("[budget]", day=1))
    assert rows["claude-auto"]["capable_share"] == 0
    assert rows["claude-auto, paced"]["capable_share"] == pytest.approx((5 + 1) / 9)
    assert 'pace = "always"' in rows["claude-auto, paced"]["run"] and "budget" not in notes


def test_it_says_how_many_turns_a_budget_would_have_stopped(options):
    config = TODAYS + configs.table("[budget]", month=0.01)
    _, notes = options(session("Read Read"), config=config)
    assert "With claude-auto, your budget would have stopped 2 turns" in notes


@pytest.mark.parametrize("stamp", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"])
def test_a_time_that_cannot_be_true_does_not_break_a_budget(options, stamp):
    scribe = session().say().answer(timestamp=stamp)
    rows, _ = options(scribe, config=TODAYS + configs.table("[budget]", week=9, month=9))
    assert rows["claude-auto, paced"]["capable_share"] == 1


def test_a_router_that_is_left_out_is_not_said_to_need_a_price(replay, folder):
    session().save(folder)
    out, _ = replay("--model", "stage", config=ADAPTIVE + STAGE)
    assert "went through claude-auto, which is left out" in out and "catalog" not in out


def test_it_says_when_output_is_estimated(options):
    scribe = Scribe().say().answer(text("x" * 4000), output=1, stop_reason=None)
    rows, notes = options(scribe, config=TODAYS)
    assert rows["Opus 5.6 alone"]["cost"] == pytest.approx((21_000 * 5 + 1000 * 20) / 1e6)
    assert "The output of 1 turn is estimated" in notes


@pytest.mark.parametrize(
    ("between", "second", "cause"),
    [
        (lambda s: s, {"cached": 100_000}, None),
        (lambda s: s.compact(), {}, "compacted"),
        (lambda s: s, {"model": "claude-opus-5-5"}, "model_changed"),
        (lambda s: s.wait(301), {}, "expired"),
        (lambda s: s, {"effort": "max"}, "settings_changed"),
        (lambda s: s, {}, "unknown"),
    ],
)
def test_the_recorded_cost_is_split_into_parts_and_each_miss_has_its_cause(
    replay, folder, between, second, cause
):
    first = {"prompt": 100_000, "output": 1000, "model": OPUS, "effort": "high"}
    between(Scribe().say().answer(**first)).say().answer(**first | second).save(folder)
    report = json.loads(replay("--json").out)
    missed = {"misses": 1, "tokens": 100_000, "dollars": pytest.approx(0.48)}
    assert report["causes"] == ({cause: missed} if cause else {})
    assert report["parts"]["rewrites"] == pytest.approx(0.48 if cause else 0)
    assert report["parts"]["output"] == pytest.approx(0.04)
    assert sum(report["parts"].values()) == pytest.approx(1.04 if cause else 0.56)
    assert ("writing the cache again, 1 time" in replay().out) is bool(cause)


def test_a_change_of_model_that_replay_only_guesses_is_not_named_as_a_cause(replay, folder):
    session("Bash! Bash!").save(folder)
    assert list(json.loads(replay("--json").out)["causes"]) == ["unknown"]


def test_keep_warm_alone_turns_the_write_after_a_pause_into_reads(replay, folder):
    scribe = Scribe().say().answer(prompt=100_000, model=configs.OPUS)
    scribe.wait(600).say().answer(prompt=100_000, model=configs.OPUS).save(folder)
    report = json.loads(replay("--json").out)
    two_in_the_pause, five_at_the_end = 2 * 0.02, 5 * 0.02
    assert report["recorded_cost"] - report["keep_warm_cost"] == pytest.approx(
        0.5 - 0.02 - two_in_the_pause - five_at_the_end
    )


def test_keep_warm_spares_nothing_if_another_model_follows_the_pause(replay, folder):
    scribe = Scribe().say().answer(prompt=100_000, model=configs.SONNET)
    scribe.wait(600).say().answer(prompt=100_000, model=configs.OPUS).save(folder)
    report = json.loads(replay("--json").out)
    assert report["keep_warm_cost"] > report["recorded_cost"]


def test_keep_warm_is_not_charged_where_nobody_would_come_back(replay, folder):
    scribe = Scribe(entrypoint="sdk-cli").say().answer(prompt=100_000, model=configs.OPUS)
    scribe.wait(600).say().answer(prompt=100_000, model=configs.OPUS).save(folder)
    report = json.loads(replay("--json").out)
    assert report["keep_warm_cost"] == report["recorded_cost"]


def test_an_answer_is_paid_for_once_however_many_transcripts_hold_it(replay, folder):
    for project in "abc":
        Scribe().say().answer(id="msg_copied").say().answer().save(folder / project)
    assert json.loads(replay("--json").out)["routers"][0]["turns"] == 1 + 3


def test_a_tool_id_that_repeats_stands_for_its_latest_call(timeline):
    scribe = Scribe().say()
    for failed in (True, True, False, False, False):
        scribe.answer(tool_use("Edit", "same")).say([tool_result("same", failed=failed)])
    assert timeline(scribe.answer())[-1]["signals"]["severity"] == 0


def test_ultrathink_in_a_recorded_prompt_asks_for_the_capable_tier(timeline):
    scribe = Scribe().say("Please ULTRATHINK.").play("Read text").answer()
    assert [turn["source"] for turn in timeline(scribe)] == ["asked", "asked", "settled"]


@pytest.mark.parametrize(
    ("bookmarks", "detour", "cached"),
    [("true", 11, 21_000), ("false", 11, 15_000), ("false", 9, 21_000)],
)
def test_a_tier_that_is_returned_to_from_far_needs_a_bookmark(timeline, bookmarks, detour, cached):
    both_ways = {"confidence_threshold": 0.4, "deescalate_threshold": 0.4, "min_dwell_turns": 1}
    config = f"server.cache_bookmarks = {bookmarks}\n" + configs.tiers(**both_ways)
    turns = timeline(session("Bash! " * (detour - 3) + "Edit Edit Edit"), config)
    assert [turn["tier"][0] for turn in turns] == ["e", *"c" * (detour - 1), "e"]
    written = turns[-1]["prompt"] - cached
    assert millionths(turns)[-1] == cached * 0.3 + written * 3.75 + 100 * 15


def test_a_prompt_too_long_for_the_efficient_model_is_priced_on_the_capable_one(timeline):
    config = configs.tiers("adaptive", efficient_target="claude-haiku-4-5")
    turns = timeline(session().say().answer(prompt=200_001), config)
    assert [turn["source"] for turn in turns] == ["no_signal", "context_window"]


def test_a_sub_agent_goes_where_the_overlay_sends_it(timeline, folder):
    parent = Scribe().say().play("Agent").answer()
    child = session(session=parent.session, start=START + 5)
    path = child.save(folder / parent.session / "subagents", "agent-1")
    path.with_suffix(".meta.json").write_text('{"agentType": "Explore"}')
    by_type = {"target": configs.CAPABLE, "by_type": {"Explore": "claude-haiku-4-5"}}
    turns = timeline(
        parent, ADAPTIVE + configs.table("[models.subagents]", type="passthrough", **by_type)
    )
    assert [(turn["agent"], turn["target"]) for turn in turns] == [
        (None, configs.EFFICIENT),
        ("Explore", "claude-haiku-4-5"),
        (None, configs.EFFICIENT),
    ]


def test_the_handoff_of_a_router_without_pins_is_a_flip(replay, folder):
    session("Read Edit Read").save(folder)
    [router] = json.loads(replay("--json", config=configs.tiers("plan_execute")).out)["routers"]
    assert (router["capable_turns"], router["flips"]) == (2, 1)


def test_a_model_without_a_price_makes_the_cost_unknown(replay, folder):
    session().save(folder)
    config = configs.tiers("adaptive", efficient_target="homemade")
    [router] = json.loads(replay("--json", config=config).out)["routers"]
    assert (router["cost"], router["dearer_sessions"]) == (None, None)
    out, _ = replay(config=config)
    assert re.search(r"claude-auto +unknown +unknown +0% +shunt claude", out)
    assert '[catalog."homemade"]' in out


@pytest.mark.parametrize("since", ["2", ".15e1", "2d", "36h", "1w"])
def test_since_takes_the_whole_of_each_session_with_a_recent_turn(replay, folder, since):
    long_ago = time.time() - 10 * 86_400
    session(start=long_ago).save(folder)
    session(start=long_ago).wait(9 * 86_400).say().answer().save(folder)
    [router] = json.loads(replay("--json", "--since", since).out)["routers"]
    assert (router["sessions"], router["turns"]) == (1, 2)


def test_the_page_has_the_totals_of_all_sessions_and_the_timelines_of_the_newest(replay, folder):
    for day in range(MAX_SESSIONS + 2):
        session(start=START + day * 86_400).say("A secret plan.").save(folder)
    page = folder / "page.html"
    assert "oldest 2" in replay("--html", page).err
    report = json.loads(re.search(r'\{"routers".*\}', page.read_text())[0])
    [router] = report["routers"]
    assert report["heading"].startswith("202 sessions, 202 turns")
    assert report["sessions_left_out"] == 2
    days = [(each["timeline"][0]["at"] - START) / 86_400 for each in router["sessions"]]
    assert days == list(range(MAX_SESSIONS + 1, 1, -1))
    assert "secret" not in page.read_text()
    assert "Sonnet 4.6" in replay("--session", router["sessions"][0]["id"]).out


def test_the_page_replaces_an_earlier_one_and_no_other_file(replay, folder):
    page, other = folder / "page.html", folder / "index.html"
    other.write_text("<!doctype html>\n<title>Mine</title>")
    (link := folder / "link.html").hardlink_to(session().save(folder))
    for path in (link, other):
        before = path.read_bytes()
        assert "exists" in replay("--html", path, status=1).err
        assert path.read_bytes() == before
    page.touch()
    replay("--html", page)
    session().save(folder)
    replay("--html", page)
    assert "2 sessions, 2 turns" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "config", "words"),
    [
        (["--model", "typo"], ADAPTIVE, "typo is not a router; the config has claude-auto"),
        (["--model", "judged"], JUDGED, "it needs a judge"),
        ([], JUDGED, "no router with two tiers and no judge"),
        (["--session", "typo"], ADAPTIVE, "no session matches `typo`"),
        (["--session", ""], ADAPTIVE, "2 sessions match"),
        (["--since", "today"], ADAPTIVE, "no transcripts with turns that recent"),
        (["no-such-folder"], ADAPTIVE, "no-such-folder: No such file"),
        (["--html", "no-such-folder/page.html"], ADAPTIVE, "No such file"),
        (["--html", "no-such-folder/page.jsonl"], ADAPTIVE, "pass for a transcript"),
        (["--html", "."], ADAPTIVE, "Is a directory"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(replay, folder, arguments, config, words):
    session().save(folder)
    session().save(folder)
    out, err = replay(*arguments, config=config, status=1)
    assert not out and words in err


def test_with_no_transcripts_it_says_where_it_looked(replay, folder):
    (folder / "server-log.jsonl").write_text('{"level": "info"}\n')
    os.mkfifo(folder / "pipe.jsonl")
    (folder / "gone.jsonl").symlink_to("nowhere")
    _, err = replay(status=1)
    assert f"in {folder} (skipped lines: 1)" in err and "gone.jsonl: No such file" in err


@pytest.mark.parametrize("place", [".claude", "elsewhere"])
def test_it_reads_the_clients_folder_by_default_and_shows_progress_on_a_terminal(tmp_path, place):
    session().save(tmp_path / place / "projects" / "-project")
    moved = {"CLAUDE_CONFIG_DIR": str(tmp_path / place)} if place == "elsewhere" else {}
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as stderr:
        env = scratch_env(tmp_path, **moved)
        out = subprocess.check_output([*SHUNT, "replay", "--json"], stderr=stderr, env=env)
        assert b"100%" in shown.read(1000)
    assert json.loads(out)["routers"][0]["turns"] == 1


@pytest.mark.parametrize(("model", "cached"), [("claude-auto", 15_000), (OPUS, 0)])
def test_it_says_where_the_recorded_row_is_a_guess_or_had_a_head_start(
    replay, folder, model, cached
):
    scribe = Scribe()
    scribe.say()
    scribe.answer(prompt=20_000, cached=cached, model=model).save(folder)
    shown = " ".join(json.loads(replay("--json").out)["notes"])
    assert ("name only a router for 1 turn" in shown) == (model != OPUS)
    assert ("a cache that earlier sessions had left, which saved $0.05" in shown) == bool(cached)
