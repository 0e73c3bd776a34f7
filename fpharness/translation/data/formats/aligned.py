"""Pairs from two files, one for each side."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import BufferedReader
from itertools import chain, count, repeat, zip_longest

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.contents import CONSTANT, NOTHING, Contents
from fpharness.translation.data.columns.headers import find_side_header
from fpharness.translation.data.formats import files
from fpharness.translation.data.formats.nested import level_of_side, unnest
from fpharness.translation.data.formats.parsers import delimited, json_records, po, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import BITEXTS, wmt_side
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.parsers.xml_stream import root_of
from fpharness.translation.data.formats.rows import Reading, Row, Sentence, Span
from fpharness.translation.data.formats.side_tables import by_id, sentences_of_cells, sentences_of_keys, side_separator
from fpharness.translation.data.formats.tables import Cells
from fpharness.translation.data.text import clean, preview, read_lines

_UNREAD = {
    **dict.fromkeys(("ass", "ssa", "sbv"), "SRT or WebVTT"),
    **dict.fromkeys(("yaml", "yml", "toml", "properties", "strings"), "JSON or CSV"),
}

Side = Iterator[tuple[int, str, str, str, Span | None]]  # as Sentence; a plain tuple is quicker to make


def plain_side(lines: Iterator[str]) -> Side:
    return zip(count(1), lines, repeat(""), repeat(""), repeat(None))


def _doubt(lines: list[str]) -> str | None:
    """Why the first lines of a side do not look like sentences."""
    if len(lines) < 5:
        return None
    if all("\t" in line.strip() for line in lines):
        return "it has columns. A file with both sides is given as --train, --val or --test"
    kind = Contents.of(lines, crowded=False).kind
    return f"it begins with {kind}" if kind not in (None, NOTHING, CONSTANT) else None


def read_side(name: str, is_target: bool, reading: Reading) -> Side:
    with ExitStack() as stack:
        stream = stack.enter_context(files.open_bytes(name))
        if stream.peek().startswith((files.PARQUET, files.ARROW)):
            yield from _record_side(name, arrow_records(name, stream), is_target, reading)
        elif stream.peek().startswith(files.ZIP) and files.suffix_of(name) != "zip":
            yield from _sheet_side(name, Workbook(name, stream, stack), is_target, reading)
        else:
            files.require_text(stream, name)
            yield from _text_side(name, stream, is_target, reading)


def _text_side(name: str, stream: BufferedReader, is_target: bool, reading: Reading) -> Side:
    encoding, note, suffix = reading.settings.encoding, reading.note, files.suffix_of(name)
    start, lines = preview(stream, encoding), read_lines(stream, name, encoding)
    root = root_of(start)
    if root == "dataset":
        note(f"{name}: WMT's XML; took the text of each <seg>.")
        return (Sentence(*segment) for segment in wmt_side(name, stream, is_target))
    if root in BITEXTS:
        raise _both_sides(name, BITEXTS[root][0])
    if root in tagged.SGML_ROOTS or (root in ("doc", "seg", "p") and tagged.SEGMENT.search(start)):
        note(f"{name}: SGML; took the text of each <seg>.")
        return tagged.segments(name, lines)
    if root in tagged.TALK_ROOTS or (root and ".tags." in name):
        note(f"{name}: IWSLT's tagged text; passed over the lines about each talk.")
        return tagged.talk_lines(lines)
    if start.startswith("<?xml"):
        raise unknown_xml(name, root)
    if reading.as_second_release or reading.settings.format == "text":
        return plain_side(lines)
    if po.is_po(start, suffix):
        raise _both_sides(name, "a gettext catalogue")
    if subtitles.is_subtitles(start, suffix):
        note(f"{name}: subtitles; took the text of each cue.")
        return subtitles.cues(name, lines)
    if suffix in _UNREAD:
        raise InputError(f"{name} is in a format that cannot be read. Convert it to {_UNREAD[suffix]}.")
    if json_records.is_side(start, suffix):
        found = json_records.records_of(name, stream, start, suffix, encoding, one_side=True)
        return _record_side(name, found._replace(records=by_id(found.records)), is_target, reading)
    return _line_side(name, lines, is_target, reading)


def _both_sides(name: str, kind: str) -> InputError:
    return InputError(f"{name} is {kind}, which holds both sides. Give it as --train, --val or --test.")


def _record_side(name: str, found: json_records.Records, is_target: bool, reading: Reading) -> Side:
    found, reading = unnest(name, found, reading, level_of_side)
    return sentences_of_keys(name, found.description, found.records, is_target, reading)


def _sheet_side(name: str, book: Workbook, is_target: bool, reading: Reading) -> Side:
    named = book.named_sheet()
    sheets = [named] if named else [sheet for sheet in book.visible if any(cells for _, cells in book.records(sheet))]
    if len(sheets) != 1:
        raise InputError(f"{name} has the sheets {abridge(book.visible, 8)}. Name one, as in 'book.xlsx::Sheet2'.")

    def every_row() -> Iterator[Cells]:
        """A workbook leaves out an empty row, which here keeps the place of a sentence."""
        last = 0
        for number, cells in book.records(sheets[0]):
            yield from ((blank, []) for blank in range(last + 1, min(number, book.MOST_ROWS)))
            yield number, cells
            last = number

    return sentences_of_cells(name, f"the sheet {sheets[0]!r}", every_row(), is_target, reading)


def _line_side(name: str, lines: Iterator[str], is_target: bool, reading: Reading) -> Side:
    """A sentence to a line, unless the lines are the rows of a table."""
    head, suffix, settings = delimited.first_lines(lines), files.suffix_of(name), reading.settings
    lines = chain(head, lines)
    if separator := side_separator(head, suffix):
        records = delimited.records_of(name, lines, separator, suffix == "csv", reading)
        return sentences_of_cells(name, f"separated by {delimited.SEPARATORS[separator]}", records, is_target, reading)
    if suffix in ("csv", "tsv"):
        quoted = settings.quoting is not False and delimited.is_quoted(name, settings.encoding, commas_needed=1)
        if quoted or find_side_header([[line] for line in head], settings.header) is not None:
            lines = (line.replace("\t", " ") for line in lines)
            cells = delimited.quoted_records(name, lines, "\t") if quoted else delimited.literal_records(lines, "\t")
            return sentences_of_cells(name, "a single column", cells, is_target, reading)
    if doubt := _doubt(head):
        reading.note(f"Warning: {name} is read as a sentence to a line, but {doubt}.")
    return plain_side(lines)


def unknown_xml(name: str, root: str | None) -> InputError:
    return InputError(
        f"{name} is XML of a kind that cannot be read{f' (<{root}>)' if root else ''}. Export it as TMX, XLIFF or "
        "text. From OPUS, take the Moses or the TMX download."
    )


def _check_ids(names: Sequence[str], left: Sentence, right: Sentence, documents: dict[str, str]) -> None:
    """``documents`` has the target's name for each of the source's, where they differ."""
    documents[left.document] = right.document
    if left.id != right.id or right.document in documents:
        first, second = (
            f"{name}, line {side.line} "
            + (f"is segment {side.id} of {side.document!r}" if side.document else f"has the id {side.id!r}")
            for name, side in zip(names, (left, right), strict=True)
        )
        raise InputError(f"{first}, but {second}. Give two files with the same segments in the same order.")


def _cues_apart(names: Sequence[str], lines: Sequence[int], spans: Sequence[Span]) -> InputError:
    first, second = (
        f"{name}, line {line} is shown from {start / 1000:.1f} to {end / 1000:.1f} seconds"
        for name, line, (start, end) in zip(names, lines, spans, strict=True)
    )
    return InputError(
        f"The cues do not line up: {first}, but {second}. Give two files with the same cues at the same times."
    )


def zip_sides(names: Sequence[str], sources: Side, targets: Side) -> Iterator[Row]:
    same_length, timed = True, False
    last_source = last_target = 0  # the counts, without blank lines at the end
    documents: dict[str, str] = {}
    for number, (left, right) in enumerate(zip_longest(sources, targets), 1):
        source = clean(left[1]) if left else ""
        target = clean(right[1]) if right else ""
        last_source = number if source else last_source
        last_target = number if target else last_target
        if not (left and right):
            same_length = False
        elif left[3] and right[3] and left[2:] != right[2:]:
            _check_ids(names, Sentence(*left), Sentence(*right), documents)
        elif left[4] and right[4]:
            timed = True
            if not subtitles.coincide(left[4], right[4]):
                raise _cues_apart(names, (left[0], right[0]), (left[4], right[4]))
        yield Row(left[0] if left else number, source, target)
    if not same_length and last_source != last_target:
        raise InputError(
            f"{names[0]} has {last_source} {'cues' if timed else 'lines'} and {names[1]} has {last_target}. "
            "Aligned files need the same number, with each translation in its sentence's place."
        )
