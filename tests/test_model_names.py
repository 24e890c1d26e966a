"""Models are named as people say them."""

import pytest

from shunt_trio.text import model_name, tier_names


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("claude-opus-5-6", "Opus 5.6"),
        ("claude-haiku-4-5-20251001", "Haiku 4.5"),
        ("claude-sonnet-4-20250514", "Sonnet 4"),
        ("claude-auto", "claude-auto"),
        ("qwen/qwen3-coder\x1b", "qwen/qwen3-coder"),
    ],
)
def test_a_claude_id_becomes_a_name_and_any_other_id_stays(model, name):
    assert model_name(model) == name


@pytest.mark.parametrize(
    ("efficient", "names"),
    [
        ("claude-sonnet-5-6", ("Opus", "Sonnet")),
        ("claude-opus-4-8", ("Opus 5.6", "Opus 4.8")),
        ("gpt-5", ("Opus", "gpt-5")),
    ],
)
def test_two_tiers_get_the_shortest_names_that_differ(efficient, names):
    assert tier_names("claude-opus-5-6", efficient) == names
