"""Find pairs that would harm a model, such as duplicates, markup or mojibake."""

import re
from array import array
from itertools import compress, count
from operator import eq
from typing import NamedTuple

import numpy as np

from fpharness.translation.data.checks.drift import misaligned
from fpharness.translation.data.split import Split, sides_of


class Harm(NamedTuple):
    title: str
    predicate: str  # completes the sentence "5 of the 100 train pairs ..."
    remedy: str = ""  # a better remedy than dropping the pairs, if there is one
    serious: float = 0.01  # if it affects at least this share of a split, the user gets a warning
    # Clean text has this share of false positives, so only a larger share is reported.
    chance: float = 0


# The keys appear in the report, and in the recipe keys data.drop_NAME. Each pair has a bit mask, called its *marks*,
# with one bit for each harm.
HARMS = {
    "duplicates": Harm("Duplicates", "are duplicates of earlier ones"),
    "copies": Harm("Copies of the source", "have a copy of the source for a target"),
    "length_ratios": Harm("Extreme length ratios", "have an extreme length ratio"),
    "markup": Harm("Markup", "hold markup, such as tags or entities", "Remove it from the files"),
    "mojibake": Harm("Mojibake", "were once decoded wrongly, as in Ã¤", "Export the files again"),
    "tokenized": Harm("Already tokenized", "are already tokenized", "Use the raw text", serious=0.1, chance=0.02),
    "subwords": Harm("Split into subwords", "are already split into subwords", "Use the raw text"),
    "misaligned": Harm(
        "Out of alignment", "seem to drift out of alignment", "Look for a lost or added line there", serious=0
    ),
}
BITS = {name: 1 << place for place, name in enumerate(HARMS)}

# Each regex comes with substrings for a fast prefilter: every match contains at least one of them.
_PATTERNS = {
    "markup": (
        ("<", "&", "{\\", "-->"),
        r"""</?[A-Za-z][\w:-]*(\s+[\w:-]+\s*=[^<>]*)?\s*/?>|<!--|&(\w{2,8}|#\d+|#x\w+);|\{\\\w|\d --> \d""",
    ),
    "mojibake": (("Ã", "â€", "Ð", "\ufffd"), r"Ã[\xa1-\xbfŸœ–„]|â€|Ð[\xb0-\xbf]|\ufffd"),
    "tokenized": (
        (" .", " ,", " 。", " ，", "@-@"),
        # French has a space before ? and !, so only a space before a period or a comma counts.
        r"[^.\s] [.,。，](\s|$)(?!\.)| @-@ ",
    ),
    "subwords": (("@@", "\u2581", " ##"), r"[^@\s]@@ |(^|\s)\u2581|\S ##\w"),  # subword-nmt, sentencepiece, WordPiece
}
_CLUES = [(clue, BITS[name], re.compile(pattern)) for name, (clues, pattern) in _PATTERNS.items() for clue in clues]
_RATIO, _GAP = 3, 20  # an extreme ratio: one side is 3 times as long as the other, and 20 characters longer
_MAX_TYPICAL_RATIO = 4  # English has about 4 times as many characters as Chinese
_QUESTION_MARKS = [ord(mark) for mark in "?？؟"]
_BLOCK = 2**14


def _mark_duplicates(keys: np.ndarray, marks: np.ndarray) -> None:
    ordered = np.sort(keys)
    seen = np.zeros(len(keys), bool)  # indexed by a key's first position in ``ordered``
    for start in range(0, len(keys), _BLOCK):
        places, firsts = np.unique(ordered.searchsorted(keys[start : start + _BLOCK]), return_index=True)
        repeated = np.ones(min(_BLOCK, len(keys) - start), bool)
        repeated[firsts], seen[places] = seen[places], True
        marks[start : start + _BLOCK][repeated] |= BITS["duplicates"]


def _mark_ratios(lengths: np.ndarray, marks: np.ndarray) -> None:
    """Mark extreme length ratios, after correcting for the corpus's median ratio, which varies by language."""
    sample = lengths[:: 1 + len(lengths) // _BLOCK] + 1.0
    usual = np.clip(np.median(sample[:, 1] / sample[:, 0]), 1 / _MAX_TYPICAL_RATIO, _MAX_TYPICAL_RATIO)
    for start in range(0, len(lengths), _BLOCK):
        short, long = np.sort(lengths[start : start + _BLOCK] * np.maximum([usual, 1 / usual], 1)).T
        marks[start : start + _BLOCK][(long > _RATIO * short) & (long - short > _GAP)] |= BITS["length_ratios"]


def _marks_in(block: str, lines: list[str]) -> bytearray:
    """Return each pair's marks, for the harms that can be detected without looking at other pairs."""
    flags = bytearray(len(lines))
    for index in compress(count(), map(eq, *sides_of(block.casefold()))):
        if any(map(str.isalpha, lines[index].partition("\t")[0])):
            flags[index] |= BITS["copies"]
    for clue, bit, pattern in _CLUES:
        if clue in block:
            for index in [index for index, line in enumerate(lines) if clue in line and pattern.search(line)]:
                flags[index] |= bit
    return flags


def marks_of(split: Split) -> np.ndarray:
    """Return one byte for each pair, in which ``BITS[name]`` is set if the pair has that harm."""
    flags, keys, questions, sizes = bytearray(), array("q"), bytearray(), bytearray()
    for block in split.blocks():
        lines = block.split("\n")[:-1]
        flags += _marks_in(block, lines)
        keys.extend(map(hash, lines))
        characters = np.frombuffer(block.encode("utf-32-le"), "<u4")
        ends = np.flatnonzero((characters == ord("\t")) | (characters == ord("\n")))
        sizes += (np.diff(ends, prepend=-1) - 1).clip(max=0xFFFF).astype(np.uint16).tobytes()
        questions += np.isin(characters[ends - 1], _QUESTION_MARKS).tobytes()
    marks, lengths = np.frombuffer(flags, np.uint8), np.frombuffer(sizes, np.uint16).reshape(-1, 2)
    _mark_duplicates(np.frombuffer(keys, np.uint64), marks)
    _mark_ratios(lengths, marks)
    columns = marks, lengths, np.frombuffer(questions, np.uint8).reshape(-1, 2)
    # Check each file's alignment separately, since a lost line shifts only the rest of that file.
    by_file = (np.split(column, np.cumsum(split.sizes)[:-1]) for column in columns)
    for own_marks, *features in zip(*by_file, strict=True):
        own_marks[misaligned(*features)] |= BITS["misaligned"]
    return marks
