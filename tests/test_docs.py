import re
from pathlib import Path

import pytest

import fpharness

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_examples_for_ones_own_loop_run_and_show_their_real_output(caplog):
    page, names = (DOCS / "python.md").read_text(encoding="utf-8"), {}
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example, names)
    assert len(examples) > 10 and next(text for text in caplog.messages if "own list" in text) in page


def test_the_files_that_the_architecture_names_are_there():
    named = set(re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text(encoding="utf-8")))
    files = [path.as_posix() for folder in ("fpharness", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@each_page
def test_every_repository_path_exists(page):
    folders = r"(?:\.ci|benchmarks|docs|examples|fpharness|recipes|scripts|tests)"
    paths = re.findall(rf"(?<![\w/.-]){folders}/[\w/.-]*\w", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_every_relative_link_and_anchor_exists(page):
    for link in re.findall(r"\]\((?!https?://)(.+?)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_the_changelog_starts_with_the_current_version():
    assert re.findall(r"^## (.*)", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[0] == fpharness.__version__
