import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_examples_for_ones_own_loop_run_and_show_their_real_output(caplog):
    page, names = (DOCS / "python.md").read_text(encoding="utf-8"), {}
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example, names)
    assert len(examples) > 10 and next(text for text in caplog.messages if "own list" in text) in page


def test_the_files_that_the_architecture_names_are_there():
    named = set(re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text(encoding="utf-8")))
    files = [path.as_posix() for folder in ("fpharness", "tests") for path in (DOCS.parent / folder).rglob("*.py")]
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
