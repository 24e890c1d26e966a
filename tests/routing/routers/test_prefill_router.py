"""`prefill_router` with a stand-in for its model. `tests/prefill/` has the real one."""

import sys

import pytest

from shunt_trio.config import checks
from shunt_trio.config.routers import Prefill
from shunt_trio.replay.simulation import why_not_replayable
from tests.cli.commands import BINARY, User, needs_binary
from tests.config.test_fuzz import outcomes
from tests.config.test_refusals import AT, refusal
from tests.routing.rig import AUTH, SMALL, Rig, parsed
from tests.support.anthropic_streams import text, tool_use
from tests.support.configs import CAPABLE, EFFICIENT, router, table
from tests.support.conversation import assistant, history, system, tool_result, user
from tests.support.prefill import StandIn, pretend_installed

FIRST, SECOND, THIRD = [0.9, 0.5, 0.1], [0.2, 0.3, 0.1], [0.1, 0.5, 0.9]
REMINDER = text("<system-reminder>\nThe project's notes.\n</system-reminder>")


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    pretend_installed(monkeypatch)


def prefill(**keys):
    keys = {"targets": [CAPABLE, EFFICIENT, SMALL], "checkpoint": "router.pt"} | keys
    return router("prefill_router", **{key: v for key, v in keys.items() if v is not None})


class Predicting(Rig):
    def __init__(self, answer, config=None):
        super().__init__(config or prefill(), strict=False)
        self.model = StandIn(answer)
        self.reload_unchanged()

    def reload_unchanged(self):
        self.gateway.adopt(self.gateway.runtime.config, {"claude-auto": self.model})


@pytest.mark.parametrize(
    ("chances", "target"),
    [(FIRST, CAPABLE), (SECOND, EFFICIENT), (THIRD, SMALL), ([0.7, 0.7, 0.1], EFFICIENT)],
)
async def test_the_highest_chance_wins_and_the_later_target_on_a_tie(chances, target):
    assert await Predicting(chances).route() == (target, "prefill")


CALL, RESULT = assistant(tool_use("Read", "toolu_1")), tool_result("toolu_1", "A file.")


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        ([user(text("One."), text("Two."))], "One.\nTwo."),
        ([user("One."), assistant("Said."), {"role": "user", "content": "Two."}], "Two."),
        ([user("One."), CALL, user(RESULT)], "One."),
        ([user("One."), assistant("Said."), user(" \n"), system("Be brief.")], "One."),
        ([user(REMINDER, text("One.")), CALL, user(RESULT, REMINDER)], "One."),
    ],
    ids=["blocks", "latest", "tool result", "blank", "reminders"],
)
async def test_the_model_reads_the_latest_text_of_the_user(messages, prompt):
    rig = Predicting(SECOND)
    await rig.route(messages)
    assert rig.model.prompts == [prompt]


async def test_with_no_text_the_first_target_serves_and_the_model_is_not_run():
    rig, image = Predicting(SECOND), {"type": "image", "source": {"type": "url", "url": "u"}}
    assert (await rig.route([user(image)]), rig.model.prompts) == ((CAPABLE, "prefill_default"), [])


@pytest.mark.parametrize("session", ["session-1", None])
async def test_a_choice_is_kept_until_the_next_prompt_even_without_a_session_id(session):
    rig = Predicting(SECOND)
    await rig.route("", session)
    rig.model.answer = THIRD
    assert await rig.route("Read", session) == (EFFICIENT, "prefill")
    assert await rig.probed("Read", session) == EFFICIENT
    assert await rig.route("Read text", session) == (SMALL, "prefill")
    assert await rig.route("Read text Edit", session) == (SMALL, "prefill")
    assert rig.model.prompts == ["Fix the build.", "Prompt 1."]


async def test_each_conversation_has_a_choice_of_its_own():
    rig = Predicting(SECOND)
    await rig.route()
    await rig.route("", None)
    rig.model.answer = THIRD
    assert (await rig.route("Read", agent="child"))[0] == SMALL
    assert (await rig.route("Read", "session-2"))[0] == SMALL
    assert (await rig.route(history("Read", "Another task."), None))[0] == SMALL
    assert (await rig.route("Read"))[0] == EFFICIENT


async def test_a_reload_forgets_the_choices():
    rig = Predicting(SECOND)
    await rig.route()
    rig.model.answer = THIRD
    rig.reload_unchanged()
    assert await rig.route("Read") == (SMALL, "prefill")


async def test_after_a_failure_the_first_target_serves_until_the_next_prompt(caplog):
    rig = Predicting("it was slow")
    assert await rig.route() == (CAPABLE, "prefill_fail_open")
    assert "claude-auto: the local model failed: it was slow" in caplog.text
    rig.model.answer = THIRD
    assert await rig.route("Read") == (CAPABLE, "prefill")
    assert await rig.route("Read text") == (SMALL, "prefill")


async def test_a_probe_is_decided_like_a_turn_but_leaves_the_session_where_it_was():
    rig = Predicting(SECOND)
    await rig.route()
    rig.model.answer = THIRD
    assert await rig.probed([user("The text of a file.")]) == SMALL
    assert await rig.route("Read") == (EFFICIENT, "prefill")


async def test_a_side_request_follows_the_work_and_runs_no_model():
    rig = Predicting(SECOND)
    assert await rig.route(request_class="auxiliary") == (CAPABLE, "side_request")
    await rig.route()
    assert await rig.route("text", request_class="auxiliary") == (EFFICIENT, "side_request")
    assert len(rig.model.prompts) == 1


async def test_a_caller_that_may_not_use_every_target_is_refused_before_the_model_runs():
    rig = Predicting(FIRST, AUTH + prefill(targets=[CAPABLE, EFFICIENT, "judge"]))
    assert (await rig.ask()).status == 401
    assert (await rig.probe({"model": "claude-auto", "messages": history()})).status == 401
    assert rig.model.prompts == []


async def test_routes_gives_the_first_target_and_runs_no_model():
    rig = Predicting(SECOND)
    assert (await rig.get("/routes")).json()["routers"] == [
        {
            "model": "claude-auto",
            "algorithm": "prefill_router",
            "targets": [CAPABLE, EFFICIENT, SMALL],
            "default_target": CAPABLE,
            "default_source": "prefill_default",
        }
    ]
    assert rig.model.prompts == []


def test_replay_leaves_it_out_with_a_reason():
    assert why_not_replayable(parsed(prefill()).models["claude-auto"]).startswith("it is not")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("targets", None, "missing"),
        ("targets", [], "one or more"),
        ("targets", ["a", "b", "a"], "each once"),
        ("checkpoint", None, "missing"),
        ("checkpoint", " ", "a path"),
        ("checkpoint", "a\0b", "a path"),
        *(("device", bad, "`cuda:N`") for bad in ("gpu", "cuda:", "cuda:-1", "mps:0")),
        ("cache_dir", "", "a path"),
        *(
            (key, 0, "at least 1")
            for key in ("max_length", "batch_size", "timeout_ms", "load_timeout_ms")
        ),
    ],
)
def test_a_bad_key_is_named(key, value, words):
    message = refusal(prefill(**{key: value}))
    assert message.startswith(f"{AT}.router.{key}: ") and words in message


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda", "cuda:12"])
def test_each_kind_of_device_may_be_named(device):
    assert parsed(prefill(device=device)).models["claude-auto"].router.device == device


def test_any_value_of_any_key_loads_or_is_refused():
    keys = table("[models.router]", type="prefill_router", targets=["a"], checkpoint="c")
    assert set(outcomes(table("[[models]]", id="m") + keys, Prefill)) == {True, False}


def test_a_batch_size_is_said_to_have_no_effect():
    def warnings(**keys):
        return "".join(checks.warnings(parsed(prefill(**keys))))

    assert "`batch_size` has no effect" in warnings(batch_size=32)
    assert "batch_size" not in warnings()


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_a_missing_library_is_reported_before_any_other_fault(monkeypatch, library):
    pretend_installed(monkeypatch, but=[library])
    message = refusal(prefill(targets=None, surplus=1))
    assert message.startswith(f"{AT}.router: needs the extra `shunt-trio[prefill]`, for {library};")


@needs_binary
@pytest.mark.parametrize("line", ["check", "run --bind 127.0.0.1:0"])
async def test_the_binary_says_that_it_has_no_extras(tmp_path, line):
    person = User(tmp_path)
    person.write(person.config, prefill())
    assert "binary has no extras" in await person.refusal(*line.split(), command=BINARY)


async def test_libraries_that_cannot_be_imported_are_named_and_cost_other_configs_nothing(tmp_path):
    person, command = User(tmp_path), (sys.executable, "-B", "-m", "shunt_trio")
    for library in ("torch", "transformers"):
        person.write(tmp_path / "broken" / f"{library}.py", "raise ImportError('no libgomp')")
    env = {"PYTHONPATH": str(tmp_path / "broken")}
    assert "config ok" in await person.shunt("check", command=command, env=env)
    person.write(person.config, prefill())
    said = await person.refusal("check", command=command, env=env)
    assert "broken (no libgomp); install `shunt-trio[prefill]` afresh" in said
