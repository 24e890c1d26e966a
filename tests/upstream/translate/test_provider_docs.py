import re
from pathlib import Path

import pytest

from shunt_trio.config.checks import warnings
from shunt_trio.config.dialects import DIALECTS
from shunt_trio.config.load import parse

PAGE = (Path(__file__).parents[3] / "docs" / "providers.md").read_text()
CONFIGS = dict(re.findall(r"(?ms)^#+ ([^\n]+)\n(?:(?!^#).)*?```toml\n(.*?)```", PAGE))


def test_the_page_has_a_row_for_each_dialect_and_no_config_that_goes_unchecked():
    assert [name for name in DIALECTS if f"`{name}`" not in PAGE] == []
    assert PAGE.count("```toml") == len(CONFIGS) == 2


@pytest.mark.parametrize("title", CONFIGS)
def test_each_config_loads_without_a_warning(title):
    keys = dict.fromkeys(re.findall(r"[A-Z_]+_KEY[A-Z_]*", PAGE), "dummy")
    assert warnings(parse(CONFIGS[title], keys)) == []
