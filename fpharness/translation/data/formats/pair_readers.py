"""Recognize the format of a file that holds both sides, and read its pairs."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.headers import named_header
from fpharness.translation.data.formats.files import MEMBER, ZIP, open_bytes, split_member, suffix_of
from fpharness.translation.data.formats.nested import level_of_pairs, unnest
from fpharness.translation.data.formats.parsers import delimited, json_records, po, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import BITEXTS
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.reading import HEAD_ROWS, OpenFile, Reading, Row
from fpharness.translation.data.formats.tables import rows_of_cells, rows_of_keys
from fpharness.translation.data.text import clean

_GIVE_AS_SIDES = "If each language has its own file, use --train-src and --train-tgt (or --val-src and so on)."


def read_table_file(name: str, reading: Reading, tabs_only: bool = False) -> Generator[Row, None, None]:
    """Yield a file's pairs. With ``tabs_only``, only a tab is accepted as the separator."""
    if reading.settings.format == "text":  # this format is only for files with one language
        reading = reading.changed(format=None)
    with open_bytes(name) as stream, ExitStack() as stack:
        file = OpenFile(name, stream, stack, reading, reading.settings.format or suffix_of(name))
        yield from _by_format(file, tabs_only)


def _by_format(file: OpenFile, tabs_only: bool) -> Iterator[Row]:
    if file.is_arrow():
        return rows_of_keys(*unnest(file, arrow_records(file), level_of_pairs))
    if file.stream.peek().startswith(ZIP):
        return _from_workbook(file)
    if file.is_plain_tsv():  # the most common format skips the slower tests below
        return _from_delimited(file, tabs_only)
    if file.root in BITEXTS:
        description, parse = BITEXTS[file.root]
        return rows_of_keys(file, description, parse(file.name, file.stream))
    if file.root in tagged.SGML_ROOTS:
        raise InputError(f"{file.name} is SGML, which holds one side. {_GIVE_AS_SIDES}")
    if file.start.startswith(("<?xml", "<!DOCTYPE")) or (file.root and file.kind in ("xml", "html", "htm")):
        raise file.unknown_xml()
    if not file.reading.as_second_release:
        if subtitles.is_subtitles(file):
            raise InputError(f"{file.name} is a subtitle file, which holds one side. {_GIVE_AS_SIDES}")
        if po.is_po(file):
            return rows_of_keys(file, "a gettext catalogue", po.po_records(file))
    if json_records.is_table(file):
        return rows_of_keys(*unnest(file, json_records.records_of(file), level_of_pairs))
    return _from_delimited(file, tabs_only)


def holds_pairs(rows: Generator[Row, None, None]) -> bool:
    """Return True if a trial read finds pairs, even if the user would have to choose their columns."""
    try:
        with closing(rows):
            return bool(list(islice(rows, 2 * HEAD_ROWS)))
    except InputError as error:
        return isinstance(error, SeveralChoicesError)


def _from_delimited(file: OpenFile, tabs_only: bool) -> Iterator[Row]:
    name, lines, named_format = file.name, file.lines(), file.settings.format
    head = delimited.first_lines(lines)
    if not any(map(clean, head)):
        raise InputError(f"{name} is empty.")
    candidates = [";", ",", "|"] if named_format else ["\t"] if tabs_only else [delimited.FAST_ALIGN, *"\t;,|"]
    if head[0].startswith("|"):  # a Markdown table, whose line of dashes would be read as a pair
        candidates = [candidate for candidate in candidates if candidate != "|"]
    separator = "\t" if named_format == "tsv" else delimited.separator_of(head, file.kind, candidates, named_header)
    if separator is None:
        raise InputError(
            f"{name} does not look like a table of pairs. {_GIVE_AS_SIDES} "
            "If it is a table, add --set data.format=tsv, csv or jsonl."
        )
    spaced = [
        number
        for number, line in enumerate(head, 1)
        if separator not in line.replace(f"{separator} ", "").rstrip(separator)
    ]
    prose = spaced if separator != "\t" else ()  # such as the title "My corpus, version 2"
    return rows_of_cells(file, *delimited.records_of(file, chain(head, lines), separator), prose)


def _from_sheet(file: OpenFile, book: Workbook, sheet: str) -> Generator[Row, None, None]:
    records = book.records(sheet)
    head = list(islice(records, HEAD_ROWS))
    of_all = f", of {abridge(book.visible, 8)}" if len(book.visible) > 1 else ""
    width = max((len(cells) for _, cells in head), default=0)
    # A sheet cannot have a stray separator, so a short or long row is padded or cut, and not dropped.
    even = ((number, (cells + [""] * width)[:width]) for number, cells in chain(head, records))
    yield from rows_of_cells(file, f"the sheet {sheet!r}{of_all}", even)


def _from_workbook(file: OpenFile) -> Iterator[Row]:
    book = Workbook(file)
    if named := book.named_sheet():
        return _from_sheet(file, book, named)
    trials = {sheet: replace(file, reading=file.reading.for_trial()) for sheet in book.visible}
    sheets = [sheet for sheet, trial in trials.items() if holds_pairs(_from_sheet(trial, book, sheet))]
    if len(sheets) > 1:
        raise SeveralChoicesError(
            f"{file.name} has pairs in the sheets {abridge(sheets, 8)}. "
            f"Name one, as in '{split_member(file.name)[0]}{MEMBER}{sheets[0]}'"
        )
    if not (sheets or book.visible):
        raise InputError(f"{file.name} has no sheet that can be read. Save it as CSV, or as an ordinary xlsx workbook.")
    return _from_sheet(file, book, (sheets or book.visible)[0])
