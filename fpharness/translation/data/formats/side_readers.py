"""Recognize the format of a file that holds one side, and read its sentences."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.contents import CONSTANT, NOTHING, Contents
from fpharness.translation.data.columns.headers import find_side_header
from fpharness.translation.data.formats.aligned import Side, plain_side
from fpharness.translation.data.formats.files import ZIP, open_bytes, suffix_of
from fpharness.translation.data.formats.nested import level_of_side, unnest
from fpharness.translation.data.formats.parsers import delimited, json_records, po, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import BITEXTS, wmt_side
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.reading import Cells, OpenFile, Reading
from fpharness.translation.data.formats.side_tables import by_id, sentences_of_cells, sentences_of_keys, side_separator

_UNSUPPORTED = {  # for each suffix that we cannot read, the formats that we suggest instead
    **dict.fromkeys(("ass", "ssa", "sbv"), "SRT or WebVTT"),
    **dict.fromkeys(("yaml", "yml", "toml", "properties", "strings"), "JSON or CSV"),
}


def read_side_file(name: str, reading: Reading, is_target: bool) -> Side:
    with open_bytes(name) as stream, ExitStack() as stack:
        yield from _by_format(OpenFile(name, stream, stack, reading, suffix_of(name), is_target))


def _by_format(file: OpenFile) -> Side:
    as_text = file.settings.format == "text" or file.reading.as_second_release
    if file.is_arrow():
        return sentences_of_keys(*unnest(file, arrow_records(file), level_of_side))
    if file.stream.peek().startswith(ZIP):
        return _from_workbook(file)
    if file.is_plain_tsv():  # this skips the slower tests below
        return plain_side(file.lines()) if as_text else _from_lines(file)
    if tagged_side := _from_tags(file):
        return tagged_side
    if as_text:
        return plain_side(file.lines())
    if subtitles.is_subtitles(file):
        file.note("subtitles; took the text of each cue.")
        return subtitles.cues(file)
    if po.is_po(file):
        raise InputError(f"{file.name} is a gettext catalogue, which holds both sides. {file.reading.for_both_sides}.")
    if file.kind in _UNSUPPORTED:
        raise InputError(f"{file.name} is in a format that cannot be read. Convert it to {_UNSUPPORTED[file.kind]}.")
    if json_records.is_side(file):
        found = json_records.records_of(file, one_side=True)
        return sentences_of_keys(*unnest(file, found._replace(records=by_id(found.records)), level_of_side))
    return _from_lines(file)


def _from_tags(file: OpenFile) -> Side | None:
    """Return the sentences of XML, SGML or IWSLT's tagged text, or None if the file is none of those."""
    if file.root == "dataset":
        file.note("WMT's XML; took the text of each <seg>.")
        return wmt_side(file)
    if file.root in BITEXTS:
        kind = BITEXTS[file.root][0]
        raise InputError(f"{file.name} is {kind}, which holds both sides. {file.reading.for_both_sides}.")
    if file.root in tagged.SGML_ROOTS or (file.root in ("doc", "seg", "p") and tagged.SEGMENT.search(file.start)):
        file.note("SGML; took the text of each <seg>.")
        return tagged.segments(file.name, file.lines())
    if file.root in tagged.TALK_ROOTS or (file.root and ".tags." in file.name):
        file.note("IWSLT's tagged text; ignored the lines about each talk.")
        return tagged.talk_lines(file.lines())
    if file.start.startswith("<?xml"):
        raise file.unknown_xml()
    return None


def _from_workbook(file: OpenFile) -> Side:
    book = Workbook(file)
    if named := book.named_sheet():
        sheets = [named]
    else:
        sheets = [sheet for sheet in book.visible if any(cells for _, cells in book.records(sheet))]
    if len(sheets) != 1:
        raise InputError(f"{file.name} has the sheets {abridge(book.visible, 8)}. Name one, as in 'book.xlsx::Sheet2'.")
    return sentences_of_cells(file, f"the sheet {sheets[0]!r}", _with_empty_rows(book.records(sheets[0])))


def _with_empty_rows(records: Iterator[Cells]) -> Iterator[Cells]:
    """Restore the empty rows that a workbook does not store, so that the two sides stay aligned."""
    last = 0
    for number, cells in records:
        yield from ((blank, []) for blank in range(last + 1, min(number, Workbook.MAX_ROWS)))
        yield number, cells
        last = number


def _from_lines(file: OpenFile) -> Side:
    """Read one sentence per line, unless the lines are the rows of a CSV or TSV file."""
    name, lines, settings = file.name, file.lines(), file.settings
    head = delimited.first_lines(lines)
    lines = chain(head, lines)
    if separator := side_separator(head, file.kind):
        return sentences_of_cells(file, *delimited.records_of(file, lines, separator))
    if file.kind in ("csv", "tsv"):
        quoted = settings.quoting is not False and delimited.is_quoted(file, commas_needed=1)
        if quoted or find_side_header([[line] for line in head], settings.header) is not None:
            lines = (line.replace("\t", " ") for line in lines)
            cells = delimited.quoted_records(name, lines, "\t") if quoted else delimited.literal_records(lines, "\t")
            return sentences_of_cells(file, "a single column", cells)
    if reason := _why_not_sentences(head, file.reading):
        file.reading.note(f"Warning: {name} is read as one sentence per line, but {reason}.")
    return plain_side(lines)


def _why_not_sentences(lines: list[str], reading: Reading) -> str | None:
    if len(lines) < 5:
        return None
    if all("\t" in line.strip() for line in lines):
        return f"it has columns. {reading.for_both_sides}"
    kind = Contents.of(lines, many_columns=False).kind
    return f"it begins with {kind}" if kind not in (None, NOTHING, CONSTANT) else None
