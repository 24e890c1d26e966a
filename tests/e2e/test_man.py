import sys

import pytest

from tests.cli.commands import ROOT, User, needs, needs_binary

PAGES = {
    "shunt.1": ["shunt service", "--upstream PRESET", "--shell sh|fish|json"],
    "shunt.toml.5": [
        'bind = "127.0.0.1:3001"',
        "[[upstreams.auth.accounts]]",
        '[models.router], type = "llm_classifier", mode = "escalation"',
        "capable_target (required)",
    ],
}


async def test_the_pages_are_fresh(tmp_path):
    done = await User(tmp_path).run(sys.executable, ROOT / "packaging/manual.py", tmp_path)
    assert done.returncode == 0, done.stderr
    for name in PAGES:
        assert (ROOT / "man" / name).read_text() == (tmp_path / name).read_text(), "run `make man`"


@pytest.mark.parametrize("name", PAGES)
@needs("man")
async def test_man_shows_a_page_without_a_warning(tmp_path, name):
    command = ("man", "--warnings=w", "-l", ROOT / "man" / name)
    done = await User(tmp_path).run(*command, env={"MANWIDTH": "80"})
    assert (done.returncode, done.stderr) == (0, "")
    assert [text for text in PAGES[name] if text not in done.stdout] == []


@needs_binary
@needs("make")
async def test_make_install_puts_the_binary_and_its_pages_under_the_prefix(tmp_path):
    user, prefix = User(tmp_path), tmp_path / "my prefix"
    as_built = "--assume-old=dist/shunt"
    done = await user.run("make", "-C", ROOT, as_built, "install", f"PREFIX={prefix}")
    assert done.returncode == 0, done.stderr
    assert (await user.shunt("--version", command=[prefix / "bin/shunt"])).startswith("shunt ")
    for name in PAGES:
        assert (prefix / "share/man" / f"man{name[-1]}" / name).is_file()
