"""`shunt codex` and `shunt opencode`, with stand-ins. The real agents are in `tests/e2e`."""

import json
import tomllib

import pytest

from tests.cli.commands import TOKEN

KEY = {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy"}


async def started(user, agent, *args, env=None):
    """Return the agent's arguments and its environment."""
    env = user.stand_in_for_claude(agent) | KEY | (env or {})
    return json.loads(await user.shunt(agent, *args, env=env))


async def test_codex_gets_the_gateway_in_options_and_its_secrets_in_variables(
    user, launch, upstream
):
    shunt = await user.start(launch, upstream)
    args, environ = await started(user, "codex", "exec", "--json", "Go.")
    *ours, _, _, _ = args
    settings = tomllib.loads("\n".join(ours[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], provider["base_url"]) == ("claude-auto", f"{shunt.url}/v1")
    sent = {header: environ[name] for header, name in provider["env_http_headers"].items()}
    assert sent == {"x-door": TOKEN, "x-api-key": KEY["ANTHROPIC_API_KEY"]}
    assert args[-3:] == ["exec", "--json", "Go."] and "dummy" not in str(args)

    args, _ = await started(user, "codex", "-m", "other")
    assert not [arg for arg in args if arg.startswith(("model=", "model_context_window="))]


async def test_opencode_gets_the_gateway_as_a_provider_under_the_users_own_variable(
    user, launch, upstream
):
    shunt = await user.start(launch, upstream)
    own = {"OPENCODE_CONFIG_CONTENT": '{"model": "shunt/mine", "share": "disabled"}'}
    args, environ = await started(user, "opencode", "run", "Go.", env=own)
    config = json.loads(environ["OPENCODE_CONFIG_CONTENT"])
    assert (args, config["model"], config["share"]) == (["run", "Go."], "shunt/mine", "disabled")
    provider = config["provider"]["shunt"]
    assert provider["options"]["baseURL"] == f"{shunt.url}/v1"
    assert provider["options"]["headers"]["x-door"] == TOKEN
    assert provider["models"]["claude-auto"]["limit"]["context"] == 1_000_000


@pytest.mark.parametrize("agent", ["codex", "opencode"])
async def test_an_agent_that_is_not_installed_is_named_and_nothing_is_started(user, agent):
    assert f"`{agent}` is not on PATH" in await user.refusal(agent, env={"PATH": "/nowhere"})
