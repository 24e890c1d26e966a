"""What the real client makes of the settings that `shunt claude` gives it."""

import json

import pytest

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import error, reply, thinking, tool_use
from tests.support.claude_code import CLIENT, bash, playing, turns
from tests.support.process import SHUNT

OPUS, SONNET = "claude-opus-5-6", "claude-sonnet-5-6"
ROUTER = configs.tiers("adaptive", capable_target=OPUS, efficient_target=SONNET)


@pytest.fixture
def start(serve, launch):
    async def start(script=lambda seen: "ok"):
        upstream = await serve(Anthropic(script))
        return upstream, await launch(configs.upstream(upstream.url) + ROUTER)

    return start


def effort(level, model=OPUS):
    return {"modelSettings": {model: {"effortLevel": level}}}


async def test_a_resumed_session_keeps_its_model_and_its_thinking(claude, start):
    upstream, shunt = await start(lambda seen: [thinking("A thought."), "ok"])
    claude.start_afresh({"model": "haiku"})
    env = {"ANTHROPIC_MODEL": "sonnet"}
    on_opus = await claude.run_through(shunt, "One.", "--model", "opus", env=env)
    await claude.run_through(shunt, "Two.", env=env)
    for arguments, model in ((["-c"], "claude-auto"), (["--resume", on_opus["session_id"]], OPUS)):
        report = await claude.run_through(shunt, "More.", *arguments, env=env)
        assert list(report["modelUsage"]) == [model]
        assert b"A thought." in turns(upstream)[-1].body


async def test_the_jobs_of_a_resumed_local_session_stay_with_the_local_model(claude, serve, launch):
    anthropic = await serve(Anthropic())
    local = await serve(Anthropic(lambda seen: '{"ok": true}'))
    config = configs.upstream(anthropic.url) + configs.upstream(local.url, "local", auth="none")
    config += ROUTER + configs.table("[[models]]", id="private", upstream_model={"local": "qwen"})
    shunt = await launch(config)
    judged = [{"hooks": [{"type": "prompt", "prompt": "Is this fine? $ARGUMENTS"}]}]
    claude.start_afresh({"hooks": {"UserPromptSubmit": judged}})
    await claude.run_through(shunt, "One.", "--model", "private")
    local.seen.clear()
    await claude.run_through(shunt, "Two.", "--continue")
    classes = [seen.headers.get("x-claude-code-request-class") for seen in local.seen]
    assert ("auxiliary" in classes, "main" in classes) == (True, True)
    assert [seen.path for seen in anthropic.seen if "/messages" in seen.path] == []


async def test_one_command_gives_a_turn_on_the_projects_tier_despite_a_proxy_in_the_settings(
    claude, serve
):
    upstream, proxy = await serve(Anthropic()), await serve(Anthropic())
    config = claude.home / ".config/shunt/shunt.toml"
    config.parent.mkdir(parents=True)
    config.write_text(configs.upstream(upstream.url) + ROUTER)
    claude.start_afresh({"env": {"HTTP_PROXY": proxy.url}})
    await claude.report([*SHUNT, "claude"], "One.")
    await claude.attempt(*SHUNT, "pin", "capable", "--project")
    await claude.report([*SHUNT, "claude"], "Two.")
    assert [seen.model for seen in turns(upstream)] == [SONNET, OPUS]
    assert turns(proxy) == []


async def test_the_users_effort_for_the_capable_model_applies_to_the_router(claude, start):
    upstream, shunt = await start()
    (claude.project / ".claude").mkdir()
    both = {"modelSettings": {OPUS: {"effortLevel": "low"}, "claude-auto": {"effortLevel": "high"}}}
    cases = [
        (effort("low") | {"effortLevel": "high"}, {}, [], "low"),
        ({"modelSettings": {OPUS: {"maxEffortLevel": "low"}}}, {}, [], "low"),
        (effort("low"), effort("xhigh"), [], "xhigh"),
        (effort("low"), {"effortLevel": "high"}, [], "high"),
        (effort("low"), {}, ["--effort", "max"], "max"),
        (both, {}, [], "high"),
    ]
    for users, projects, arguments, _ in cases:
        claude.start_afresh(users)
        (claude.project / ".claude/settings.json").write_text(json.dumps(projects))
        await claude.run_through(shunt, "Hello.", *arguments)
    sent = [seen.json["output_config"]["effort"] for seen in turns(upstream)]
    assert sent == [level for *_, level in cases]


async def test_a_rule_in_the_users_settings_file_still_denies_what_it_did(claude, start):
    folder = claude.project / "team [a]"
    folder.mkdir()
    for name in ("secret", "notes"):
        (folder / name).write_text(f"the {name} text")
    (folder / "own.json").write_text(json.dumps({"permissions": {"deny": ["Read(/secret)"]}}))
    link = claude.project / "link.json"
    link.symlink_to(folder / "own.json")
    (claude.project / "secret").write_text("the other text")
    files = (folder / "secret", folder / "notes", claude.project / "secret")
    reads = [tool_use("Read", file_path=str(path)) for path in files]
    upstream, shunt = await start(playing({"Read them.": [reads, "Done."]}))

    def was_read():
        last = turns(upstream)[-1].body.decode()
        return [f"the {name} text" in last for name in ("secret", "notes", "other")]

    for given in (folder / "own.json", link):
        await claude.run(upstream.url, "Read them.", "--settings", given, model=OPUS)
        directly = was_read()
        await claude.run_through(shunt, "Read them.", "--settings", given)
        assert was_read() == directly
        assert directly.count(False) == 1


async def test_the_command_that_the_client_prints_on_exit_resumes_through_the_gateway(
    claude, start
):
    upstream, shunt = await start()
    session = (await claude.run_through(shunt, "One."))["session_id"]
    [settings] = (claude.home / ".cache/shunt").iterdir()
    await claude.report([CLIENT, "--settings", settings, "--resume", session], "Two.")
    sent = [(seen.model, seen.json["max_tokens"]) for seen in turns(upstream)]
    assert sent == [(SONNET, 128_000)] * 2


async def test_plain_claude_names_the_way_on_after_a_routed_session_and_it_works(claude, start):
    upstream, shunt = await start(lambda seen: error(404) if seen.model == "claude-auto" else "ok")
    first = await claude.run_through(shunt, "One.")
    direct = {"ANTHROPIC_BASE_URL": upstream.url}
    refused = await claude.attempt(CLIENT, "-p", "Two.", "--continue", env=direct)
    assert b"Run --model to pick a different model" in refused.stdout
    second = await claude.run(upstream.url, "Two.", "--continue", model="opus")
    assert (second["session_id"], turns(upstream)[-1].model) == (first["session_id"], OPUS)


@pytest.mark.parametrize(
    ("capable", "windows", "model", "own", "compacts_at"),
    [
        ("large", (262_144, 131_072), "claude-auto", {}, 230_000),
        (OPUS, (150_000, 200_000), "claude-auto", {}, 170_000),
        ("large", (262_144, 65_536), "small", {}, 40_000),
        ("large", (262_144, 131_072), "claude-auto", {"autoCompactWindow": 150_000}, 120_000),
    ],
)
async def test_the_client_compacts_short_of_the_roomier_tiers_window(
    claude, serve, launch, capable, windows, model, own, compacts_at
):
    sizes, compacted = [0], []

    def script(seen):
        if seen.headers["x-claude-code-request-class"] == "compaction":
            compacted.append(sizes[-1])
        if compacted or sizes[-1] > 300_000:
            return "<summary>Done.</summary>"
        sizes.append(sizes[-1] + 10_000)
        return reply(seen, bash("true"), {"input_tokens": sizes[-1], "output_tokens": 1})

    config = configs.upstream((await serve(Anthropic(script))).url)
    config += configs.tiers("adaptive", capable_target=capable, efficient_target="small")
    config += configs.table("[[routes]]", model="small", provider="anthropic")
    for name, window in zip((capable, "small"), windows, strict=True):
        config += configs.table(f"[catalog.{name}]", context_window=window)
    claude.start_afresh(own)
    await claude.run_through(await launch(config), "Go.", "--model", model)
    assert compacted == [compacts_at]
