"""The manual's links lead somewhere, and the messages that it quotes are real."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = [child for token in parse(page) for child in token.children or ()]
    found = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [link for link in found if link and "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = parse(page)
    titles = [tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_exists(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} - set(links(ROOT / "README.md")) == set()


def test_troubleshooting_quotes_messages_that_are_in_the_code():
    files = [
        path for top in ("cluster", "workers", "kernels") for path in (ROOT / top).rglob("*.py")
    ]
    # A long message is written as adjacent literals.
    code = re.sub(r'"\s+f?"', "", "\n".join(path.read_text() for path in files))
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    cells = re.findall(r"^\| (?:\d{3} \| )?(`.*?`) \|", page, re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert quoted
    assert [part for each in quoted for part in each.split("...") if part not in code] == []


def test_the_architecture_page_names_files_that_exist():
    packages = {"cluster": "paceline", "workers": "paceline_workers", "kernels": "paceline_kernels"}
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"`(cluster|workers|kernels|tests|tools)/([\w/.]+)`", page)
    paths = [ROOT / top / packages.get(top, "") / rest for top, rest in named]
    assert [
        path for path in paths if not path.exists() and path.name not in packages.values()
    ] == []
