"""Classify what a column holds, from a sample of its cells."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mode

from fpharness.translation.data.columns.labels import label_of
from fpharness.translation.data.text import clean

NOTHING, CODES, CONSTANT = "nothing", "languages", "a constant"
NESTED = "[...]"  # the placeholder for a cell that holds a list or an object
_ENDINGS = {*".!?…。？！؟।۔።"}
_MISSING = {"", "-", "_", "\\N", "NA", "N/A", "n/a", "NaN", "nan", "None", "null", "NULL"}
_NUMBER = r"[^\w\s]*\d(?:[^\w\s]|\d|[eET](?=[-+\d]))*Z?|[Tt]rue|[Ff]alse|TRUE|FALSE"
_URL = r"<?(?:[a-z][a-z0-9]*://|www\.)\S+"
_ID = r"(?=[!-~]*?(?:\d|_|\w[./:#|=@]+\w|[a-z][A-Z]))[!-~]+"
_KINDS = {
    "numbers": re.compile(rf"(?:{_NUMBER})(?: \d\d?:[\d:.,+Z-]+(?: [AP]M| UTC)?| ?[%€$])?"),
    "URLs": re.compile(_URL),
    "ids": re.compile(_ID),
    "lists or objects": re.compile(r"""\{\s*['"].*\}|\[\s*(?:['"{\[].*|[-\d., ]*)\]"""),
    "attributions": re.compile(r"CC[- ](?:BY|0)\b.*"),
}
_MAJORITY = 0.8  # if at least this share of a column's cells are not text, neither is the column
_FEW_ROWS = 5  # with fewer rows, repeated values may be chance


def kind_of(cell: str, lists: bool = False) -> str | None:
    """Return the kind of a cell, or None for text. With ``lists``, a run of numbers, URLs or ids is not text either."""
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(cell)), None)
    if kind is None and lists and " " in cell and all(map(kind_of, words := cell.split())):
        return kind_of(words[0])
    return kind


def _is_language_code(cell: str, repeated: bool) -> bool:
    label = label_of(cell) if repeated or re.fullmatch(r"[A-Za-z]{2,3}([-_]\w+)*", cell) else None
    return label is not None and label.language is not None and (repeated or (label.weight > 1 and not cell.istitle()))


@dataclass(frozen=True)
class Contents:
    cells: list[str]  # only the cells that are not blank
    kind: str | None  # None for text

    @classmethod
    def of(cls, sample: Sequence[str], many_columns: bool) -> "Contents":
        """Classify a sample of cells.

        Set ``many_columns`` if the table has more than two columns. One of them is then probably not text, so we more
        readily take cells for ids, language codes or missing values.
        """
        cells = [cell for cell in map(clean, sample) if cell not in _MISSING or (cell and not many_columns)]
        if not cells:
            return cls(cells, NOTHING)
        counts = Counter(cells)
        kinds = Counter[str | None]()
        for cell, count in counts.items():
            kinds[kind_of(cell, many_columns)] += count
        if kinds.pop(None, 0) <= (1 - _MAJORITY) * len(cells):
            return cls(cells, kinds.most_common(1)[0][0])
        repeated = len(cells) >= max(_FEW_ROWS, 2 * len(counts))
        if (repeated or many_columns) and all(_is_language_code(cell, repeated) for cell in counts):
            return cls(cells, CODES)
        return cls(cells, CONSTANT if repeated and len(counts) == 1 else None)

    @property
    def distinct(self) -> int:
        return len(set(self.cells))

    @property
    def size(self) -> float:
        """The mean length in bytes, which varies less between scripts than the length in characters or words."""
        return fmean([len(cell.encode(errors="replace")) for cell in self.cells] or [0])

    @property
    def terse(self) -> bool:
        """True if the cells look like single words or names, judging by their spaces and final punctuation."""
        scores = [cell.count(" ") + 3 * (cell[-1] in ".!?。？！") for cell in self.cells]  # a full stop counts as 3
        return self.size < 30 and fmean(scores or [0]) < 2

    @property
    def punctuated(self) -> bool:
        """True if over a third of the cells end like a sentence."""
        return 3 * sum(cell.rstrip("\"'”“»」)")[-1:] in _ENDINGS for cell in self.cells) > len(self.cells)

    @property
    def numbered(self) -> bool:
        """True if the cells are short references with a digit, such as ``Genesis 1:3``."""
        return self.terse and not self.punctuated and all(any(map(str.isdigit, cell)) for cell in self.cells)

    @property
    def nested(self) -> bool:
        return 2 * self.cells.count(NESTED) > len(self.cells)

    @property
    def formulaic(self) -> bool:
        """True if all the cells start with the same text."""
        return len(self.cells) > 1 and len({cell[:12] for cell in self.cells}) == 1


def contents_of(rows: Sequence[Sequence[str]], width: int = 0) -> list[Contents]:
    """Classify each column. Rows of an unusual length are ignored, because a stray separator shifts their cells."""
    filled = [row for row in rows if sum(map(bool, row)) > 1] or rows
    usual = mode([len(row) for row in filled] or [0])
    even = [row for row in filled if len(row) == usual]
    samples = [[row[i] for row in even] if i < usual else [] for i in range(max(usual, width))]
    many_columns = sum(any(map(clean, sample)) for sample in samples) > 2
    return [Contents.of(sample, many_columns) for sample in samples]
