"""The manual's links lead somewhere, and its configs load."""

import re
from pathlib import Path

import pytest

from shunt_trio.config.checks import warnings
from shunt_trio.config.dialects import DIALECTS
from shunt_trio.config.load import BUILT_IN, parse

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]
CONFIGS = [
    pytest.param(text, id=f"{page.stem}-{number}")
    for page in DOCS
    for number, text in enumerate(re.findall(r"(?s)```toml\n(.*?)```", page.read_text()))
]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("text", CONFIGS)
def test_each_config_loads_without_a_warning_alone_and_added_to_a_new_file(text):
    names = [*re.findall(r"[A-Z_]+_KEY[A-Z_]*", text), "OPENAI_API_KEY", "SHUNT_CLIENT_TOKENS"]
    environ = dict.fromkeys(names, "me:dummy,ci:other")
    assert warnings(parse(text, environ)) == []
    if 'id = "claude-auto"' not in text:  # that one replaces the new file's own entry
        assert warnings(parse(BUILT_IN.read_text() + text, environ)) == []


def test_the_page_on_providers_names_every_dialect():
    page = (ROOT / "docs" / "providers.md").read_text()
    assert [name for name in DIALECTS if f"`{name}`" not in page] == []
