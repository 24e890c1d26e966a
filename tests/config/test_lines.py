"""An error in the config names its line."""

import pytest

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location

CONFIG = """\
[server]
keep_warm = true
limits.max_request_bytes = 1000000

[[models]]
id = "first"
[models.router]
type = "noop"

[[ models ]]  # the second
id = "second"
  [models."router"]
  type = "adaptive"
  capable_target = "claude-opus-5-6"
  efficient_target = "claude-sonnet-5-6"

[[upstreams]]
name = "anthropic"
provider = "anthropic"
auth = { mode = "passthrough" }
"""


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("keep_warm", "keep_worm", 2),
        ("1000000", '"many"', 3),
        ('"noop"', '"nope"', 8),
        ('"adaptive"', '"adoptive"', 13),
        ('  capable_target = "claude-opus-5-6"', "", 12),
        ('"claude-sonnet-5-6"', '"${UNSET}"', 15),
        ("mode =", "mood =", 20),
        ("[server]", "[sever]", 1),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_an_error_names_the_line_of_its_key_or_else_of_its_table(tmp_path, old, new, line, ending):
    path = tmp_path / "shunt.toml"
    path.write_text(CONFIG.replace(old, new), newline=ending)
    with pytest.raises(ConfigError, match=f"shunt.toml: line {line}: "):
        Location(path, {}).load()
