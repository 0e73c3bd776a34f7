"""One reader for each format of a file that holds one side."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import NoReturn

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.contents import CONSTANT, NOTHING, Contents
from fpharness.translation.data.columns.headers import find_side_header
from fpharness.translation.data.formats.aligned import Side, plain_side
from fpharness.translation.data.formats.nested import level_of_side, unnest
from fpharness.translation.data.formats.open_file import UNSUPPORTED, OpenFile
from fpharness.translation.data.formats.parsers import delimited, json_records, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import wmt_side
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.rows import Cells, Sentence
from fpharness.translation.data.formats.side_tables import by_id, sentences_of_cells, sentences_of_keys, side_separator


def from_wmt_xml(file: OpenFile) -> Side:
    file.reading.note(f"{file.name}: WMT's XML; took the text of each <seg>.")
    return (Sentence(*segment) for segment in wmt_side(file.name, file.stream, file.is_target))


def from_sgml(file: OpenFile) -> Side:
    file.reading.note(f"{file.name}: SGML; took the text of each <seg>.")
    return tagged.segments(file.name, file.lines())


def from_iwslt_text(file: OpenFile) -> Side:
    file.reading.note(f"{file.name}: IWSLT's tagged text; ignored the lines about each talk.")
    return tagged.talk_lines(file.lines())


def from_subtitles(file: OpenFile) -> Side:
    file.reading.note(f"{file.name}: subtitles; took the text of each cue.")
    return subtitles.cues(file.name, file.lines())


def refuse_unsupported(file: OpenFile) -> NoReturn:
    raise InputError(f"{file.name} is in a format that cannot be read. Convert it to {UNSUPPORTED[file.kind]}.")


def from_arrow(file: OpenFile) -> Side:
    return _from_records(file, arrow_records(file.name, file.stream))


def from_json(file: OpenFile) -> Side:
    encoding = file.reading.settings.encoding
    found = json_records.records_of(file.name, file.stream, file.start, file.kind, encoding, one_side=True)
    return _from_records(file, found._replace(records=by_id(found.records)))


def _from_records(file: OpenFile, found: json_records.Records) -> Side:
    found, reading = unnest(file.name, found, file.reading, level_of_side)
    return sentences_of_keys(file.name, found.description, found.records, file.is_target, reading)


def from_workbook(file: OpenFile) -> Side:
    with ExitStack() as stack:
        book = Workbook(file.name, file.stream, stack)
        if named := book.named_sheet():
            sheets = [named]
        else:
            sheets = [sheet for sheet in book.visible if any(cells for _, cells in book.records(sheet))]
        if len(sheets) != 1:
            raise InputError(
                f"{file.name} has the sheets {abridge(book.visible, 8)}. Name one, as in 'book.xlsx::Sheet2'."
            )
        rows = _with_empty_rows(book.records(sheets[0]))
        yield from sentences_of_cells(file.name, f"the sheet {sheets[0]!r}", rows, file.is_target, file.reading)


def _with_empty_rows(records: Iterator[Cells]) -> Iterator[Cells]:
    """Restore the empty rows that a workbook does not store, so that the two sides stay aligned."""
    last = 0
    for number, cells in records:
        yield from ((blank, []) for blank in range(last + 1, min(number, Workbook.MAX_ROWS)))
        yield number, cells
        last = number


def from_lines(file: OpenFile) -> Side:
    """Read one sentence per line, unless the lines are the rows of a CSV or TSV file."""
    name, lines, reading, settings = file.name, file.lines(), file.reading, file.reading.settings
    if file.is_forced_text():
        return plain_side(lines)
    head = delimited.first_lines(lines)
    lines = chain(head, lines)
    if separator := side_separator(head, file.kind):
        records = delimited.records_of(name, lines, separator, file.kind == "csv", reading)
        description = f"separated by {delimited.SEPARATORS[separator]}"
        return sentences_of_cells(name, description, records, file.is_target, reading)
    if file.kind in ("csv", "tsv"):
        quoted = settings.quoting is not False and delimited.is_quoted(name, settings.encoding, commas_needed=1)
        if quoted or find_side_header([[line] for line in head], settings.header) is not None:
            lines = (line.replace("\t", " ") for line in lines)
            cells = delimited.quoted_records(name, lines, "\t") if quoted else delimited.literal_records(lines, "\t")
            return sentences_of_cells(name, "a single column", cells, file.is_target, reading)
    if reason := _why_not_sentences(head):
        reading.note(f"Warning: {name} is read as a sentence to a line, but {reason}.")
    return plain_side(lines)


def _why_not_sentences(lines: list[str]) -> str | None:
    if len(lines) < 5:
        return None
    if all("\t" in line.strip() for line in lines):
        return "it has columns. A file with both sides is given as --train, --val or --test"
    kind = Contents.of(lines, many_columns=False).kind
    return f"it begins with {kind}" if kind not in (None, NOTHING, CONSTANT) else None
