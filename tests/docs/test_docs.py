"""The generated pages are current, and the links between Markdown files lead somewhere."""

import re
import runpy
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
MARKDOWN = MarkdownIt().enable("table")
FOLDERS = ("asr_train", "benchmarks", "conf", "docs", "egs", "tests")


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(CHECKOUT / "docs/generate.py"))


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    seen = Counter()
    names = set()
    for place, token in enumerate(tokens):
        if token.type != "heading_open":
            continue
        title = "".join(child.content for child in tokens[place + 1].children)
        name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        names.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names


def broken_links(page):
    broken = []
    for token in MARKDOWN.parse(page.read_text()):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if not link or urlsplit(link).scheme:
                continue
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    return broken


def test_the_generated_pages_are_current(generator):
    stale = [path.name for path, text in generator["pages"]().items() if path.read_text() != text]
    assert not stale, "Run: python docs/generate.py"


def test_a_setting_and_its_description_need_each_other(generator):
    settings = {"conformer": {"seed": None, "model.width": None}, "whisper": {"seed": None, "model.width": None}}
    sections = [
        {"title": "All", "keys": {"seed": "", "sead": ""}},
        {"title": "Conformer", "for": ["conformer"], "keys": {"model.width": "", "seed": ""}},
    ]
    assert generator["mismatches"](sections, settings) == [
        "model.width needs one description in descriptions.yaml, and has 0.",
        "sead is described under 'All', but there is no such setting.",
        "seed needs one description in descriptions.yaml, and has 2.",
    ]


def test_no_link_is_broken():
    pages = list(CHECKOUT.glob("*.md"))
    for folder in FOLDERS:
        pages += (CHECKOUT / folder).rglob("*.md")
    assert CHECKOUT / "egs/an4/README.md" in pages
    broken = [f"{page.relative_to(CHECKOUT)}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# How `final/` is chosen\n\n```bash\n# a comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n\n[a](#top) [b](other.md#how-final-is-chosen) [c](https://example.org/x) `[d](code.md)`\n\n"
        "| [e](other.md#a-comment) |\n|---|\n| ![f](gone.png) [g](#bottom) |\n"
    )
    assert broken_links(page) == ["other.md#a-comment", "gone.png", "#bottom"]
