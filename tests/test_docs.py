"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PYTHON_BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```")


def pages(paths):
    return pytest.mark.parametrize("page", list(paths), ids=lambda path: path.name)


@pages(page for page in (README, *MANUAL) if PYTHON_BLOCK.search(page.read_text("utf-8")))
def test_examples_run(page, tmp_path, monkeypatch):
    """The blocks of a page share their names, and a traceback gives the page's own line."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": f"manual.{page.stem}"}
    for block in PYTHON_BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), names)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", PYTHON_BLOCK.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages([README, ROOT / "CHANGELOG.md", *MANUAL])
def test_links_lead_to_files_and_headings(page):
    prose = PYTHON_BLOCK.sub("", page.read_text("utf-8"))
    for link, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


@pages(MANUAL)
def test_the_readme_lists_the_page(page):
    assert f"(docs/{page.name})" in README.read_text("utf-8")
