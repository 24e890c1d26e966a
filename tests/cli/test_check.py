"""What `shunt check` points out."""

from tests.support import configs


async def test_a_claude_model_with_a_successor_that_costs_no_more_is_mentioned(user):
    older = configs.tiers(capable_target="claude-opus-5-5", efficient_target="claude-sonnet-5-6")
    dated = configs.table(
        "[[routes]]", model="mine", provider="anthropic", upstream_model="claude-sonnet-4-20250514"
    )
    user.write(user.config, older + dated)
    assert [line for line in (await user.shunt("check")).splitlines() if "successor" in line] == [
        "note: claude-opus-5-5 has a successor, claude-opus-5-6, whose list prices are no higher",
        "note: claude-sonnet-4-20250514 has a successor, claude-sonnet-5-6, whose list prices are"
        " no higher",
    ]
