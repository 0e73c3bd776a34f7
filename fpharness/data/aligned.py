"""Pairs from two files, one for each side."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fpharness.data.contents import CONSTANT, NOTHING, Contents
from fpharness.data.files import open_bytes, require_text
from fpharness.data.parsers import tagged
from fpharness.data.parsers.bitext_xml import BITEXTS, wmt_side
from fpharness.data.parsers.tagged import Sentence
from fpharness.data.parsers.xml_stream import root_of
from fpharness.data.rows import Note, Row
from fpharness.data.tables import HEAD_ROWS
from fpharness.data.text import clean, preview, read_lines
from fpharness.errors import InputError

Side = Iterator[tuple[int, str, str, str]]  # as Sentence; a plain tuple is quicker to make


def plain_side(lines: Iterator[str]) -> Side:
    return ((number, line, "", "") for number, line in enumerate(lines, 1))


def _doubt(lines: list[str]) -> str | None:
    """Why the first lines of a side do not look like sentences."""
    if len(lines) < 5:
        return None
    if all("\t" in line.strip() for line in lines):
        return "it has columns. A file with both sides is given as --train, --val or --test"
    kind = Contents.of(lines, crowded=False).kind
    return f"it begins with {kind}" if kind not in (None, NOTHING, CONSTANT) else None


def read_side(name: str, is_target: bool, encoding: str | None, remedy: str, note: Note) -> Side:
    with open_bytes(name) as stream:
        require_text(stream, name)
        start, lines = preview(stream, encoding), read_lines(stream, name, encoding, remedy)
        root = root_of(start)
        if root == "dataset":
            note(f"{name}: WMT's XML; took the text of each <seg>.")
            yield from (Sentence(*segment) for segment in wmt_side(name, stream, is_target))
        elif root in BITEXTS:
            raise InputError(
                f"{name} is {BITEXTS[root][0]}, which holds both sides. Give it as --train, --val or --test."
            )
        elif root in tagged.SGML_ROOTS or (root in ("doc", "seg", "p") and tagged.SEGMENT.search(start)):
            note(f"{name}: SGML; took the text of each <seg>.")
            yield from tagged.segments(name, lines)
        elif root in tagged.TALK_ROOTS or (root and ".tags." in name):
            note(f"{name}: IWSLT's tagged text; passed over the lines about each talk.")
            yield from tagged.talk_lines(lines)
        elif start.startswith("<?xml"):
            raise unknown_xml(name, root)
        else:
            if doubt := _doubt(start.splitlines()[:HEAD_ROWS][:-1]):
                note(f"Warning: {name} is read as a sentence to a line, but {doubt}.")
            yield from plain_side(lines)


def unknown_xml(name: str, root: str | None) -> InputError:
    return InputError(
        f"{name} is XML of a kind that cannot be read{f' (<{root}>)' if root else ''}. Export it as TMX, XLIFF or "
        "text. From OPUS, take the Moses or the TMX download."
    )


def zip_sides(names: Sequence[str], sources: Side, targets: Side) -> Iterator[Row]:
    same_length, counts = True, [0, 0]  # the counts leave out blank lines at the end
    documents: dict[str, str] = {}  # the target's name for each of the source's, where they differ
    for count, (left, right) in enumerate(zip_longest(sources, targets), 1):
        same_length = left is not None and right is not None
        source, target = clean(left[1]) if left else "", clean(right[1]) if right else ""
        counts = [count if source else counts[0], count if target else counts[1]]
        if left and right and left[3] and right[3] and left[2:] != right[2:]:
            documents[left[2]] = right[2]
            if left[3] != right[3] or right[2] in documents:
                raise InputError(
                    f"{names[0]}, line {left[0]} is segment {left[3]} of {left[2]!r}, but {names[1]}, line {right[0]} "
                    f"is segment {right[3]} of {right[2]!r}. Give two files with the same segments in the same order."
                )
        yield Row(left[0] if left else count, source, target)
    if not same_length and counts[0] != counts[1]:
        raise InputError(
            f"{names[0]} has {counts[0]} lines and {names[1]} has {counts[1]}. "
            "Aligned files need the same number, with each translation on its sentence's line."
        )
