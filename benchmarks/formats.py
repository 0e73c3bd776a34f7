"""Measures how the time and memory for reading a corpus grow with its size, in each file format."""

import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import Any

from xopen import xopen

from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.recipe.files import load_recipe

Pairs = list[tuple[str, str]]

# A child process inherits its parent's peak memory, so we start the command from this small script and measure it
# there.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def _text_writer(header: str, template: str, footer: str = "") -> Callable[[Path, Pairs], None]:
    def write(path: Path, pairs: Pairs) -> None:
        sides = ([escape(side) if header else side for side in pair] for pair in pairs)
        with xopen(path, "wt", threads=0) as file:
            file.writelines([header, *(template.format(*pair) + "\n" for pair in sides), footer])

    return write


def _records(pairs: Pairs) -> list[dict[str, Any]]:
    return [{"translation": {"en": source, "de": target}} for source, target in pairs]


def _write_opus(path: Path, pairs: Pairs) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for side, language in enumerate(("en", "de")):
            archive.writestr(f"corpus.{language}", "".join(pair[side] + "\n" for pair in pairs))


def _write_parquet(path: Path, pairs: Pairs) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(_records(pairs)), path)


def _write_xlsx(path: Path, pairs: Pairs) -> None:
    import openpyxl

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for pair in (("en", "de"), *pairs):
        sheet.append(pair)
    book.save(path)


_WRITERS: dict[str, Callable[[Path, Pairs], object]] = {
    "corpus.tsv": lambda path, pairs: _text_writer("", "{}\t{}")(path, [("en", "de"), *pairs]),
    "corpus.tsv.zst": lambda path, pairs: _text_writer("", "{}\t{}")(path, [("en", "de"), *pairs]),
    "opus.zip": _write_opus,
    "corpus.json": lambda path, pairs: path.write_text(json.dumps(_records(pairs))),
    "corpus.tmx": _text_writer(
        "<tmx><body>",
        '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="de"><seg>{}</seg></tuv></tu>',
        "</body></tmx>",
    ),
    "corpus.xlf": _text_writer(
        '<xliff><file source-language="en" target-language="de"><body>',
        "<trans-unit><source>{}</source><target>{}</target></trans-unit>",
        "</body></file></xliff>",
    ),
    "corpus.parquet": _write_parquet,
    "corpus.xlsx": _write_xlsx,
}


def _seconds_and_peak(path: Path) -> Iterable[float]:
    check = [sys.executable, "-m", "fpharness", "check", "--train", str(path), "--set", "data.columns=en,de"]
    return map(float, subprocess.check_output([sys.executable, "-c", _MEASURE, *check]).split())


def formats(device: object, rounds: int) -> list[list[str]]:
    """Run `fpharness check` on Multi30k in each file format, and on ten times as many pairs."""
    pairs = list(load_corpus(load_recipe("multi30k", {}).data, SILENT).train)
    corpora = [[(f"{s} {copy}", f"{t} {copy}") for copy in range(copies) for s, t in pairs] for copies in (1, 10)]
    rows = [["File", "CPU seconds", "Ten times", "Peak MiB", "Ten times"]]
    for name, write in _WRITERS.items():
        costs = []
        for corpus in corpora:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, name), corpus)
                costs.append(_seconds_and_peak(path))
        seconds, peaks = zip(*costs, strict=True)
        rows.append([name, *(f"{figure:.1f}" for figure in seconds), *(f"{figure:.0f}" for figure in peaks)])
    return rows
