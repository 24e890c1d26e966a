"""A session of the real client that moves an `adaptive` router up and down twice."""

from dataclasses import dataclass
from pathlib import Path

from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.anthropic_streams import thinking, tool_use
from tests.support.claude_code import bash, failing, playing, turns
from tests.support.process import Shunt

_TIERS = {configs.CAPABLE: "capable", configs.EFFICIENT: "efficient"}
_PROMPT = "Read the three modules and get the checks to pass."


@dataclass
class Run:
    shunt: Shunt  # still running; its config is at `shunt.config_path`
    api: Anthropic
    turns: list  # of Seen
    transcripts: Path
    session: str

    @property
    def tiers(self):
        return [_TIERS[seen.model] for seen in self.turns]


def _play(modules):
    def routine(count):
        """Eight positions a turn, so that three turns outrun the cache's lookback."""
        return [
            [thinking(f"Step {step}."), *["Checking."] * 5, *(bash(f"echo {n}") for n in range(3))]
            for step in range(count)
        ]

    def trouble():
        return [failing(), failing(), *routine(8)]

    reading = [tool_use("Read", file_path=str(module)) for module in modules]
    return [reading, *routine(1), *trouble(), *trouble(), "The checks pass."]


async def up_and_down(claude, serve, launch, *, mock_bookmarks=True, server=""):
    """The first three are the fixtures of those names. `server` is config text to add."""
    # They outweigh the system prompt and tools, which a tier reads from its cache in any case.
    modules = [claude.project / f"{name}.py" for name in "abc"]
    for module in modules:
        module.write_text("".join(f"{module.stem}_{n} = compute({n}, 'x')\n" for n in range(900)))
    api = Anthropic(playing({_PROMPT: _play(modules)}), bookmarks=mock_bookmarks)
    upstream = await serve(api)
    shunt = await launch(server + configs.upstream(upstream.url) + configs.tiers("adaptive"))
    report = await claude.run(shunt.url, _PROMPT)
    assert (report["result"], api.refusals) == ("The checks pass.", [])
    return Run(shunt, api, turns(upstream), claude.transcripts, report["session_id"])
