"""One reader for each format of a file that holds both sides."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from fpharness.errors import InputError, abridge
from fpharness.observer import SILENT
from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.headers import named_header
from fpharness.translation.data.formats.files import MEMBER, split_member
from fpharness.translation.data.formats.nested import level_of_pairs, unnest
from fpharness.translation.data.formats.open_file import OpenFile
from fpharness.translation.data.formats.parsers import delimited, json_records, po
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.rows import HEAD_ROWS, Directions, Reading, Row
from fpharness.translation.data.formats.tables import rows_of_cells, rows_of_keys
from fpharness.translation.data.text import clean

GIVE_AS_SIDES = "If each language has its own file, use --train-src and --train-tgt (or --val-src and so on)."


def holds_pairs(read: Callable[[Reading], Any], reading: Reading) -> bool:
    """Return True if a silent trial of ``read`` finds pairs, even if the user would have to choose their columns."""
    trial = replace(reading.changed(format=None), note=SILENT.note, directions=Directions())
    try:
        with closing(read(trial)) as rows:
            return bool(list(islice(rows, 2 * HEAD_ROWS)))
    except InputError as error:
        return isinstance(error, SeveralChoicesError)


def from_bitext(file: OpenFile) -> Iterator[Row]:
    return rows_of_keys(file.name, file.bitext.description, file.bitext.parse(file.name, file.stream), file.reading)


def from_gettext(file: OpenFile) -> Iterator[Row]:
    records = po.po_records(file.name, file.stream, file.start, file.reading)
    return rows_of_keys(file.name, "a gettext catalogue", records, file.reading)


def from_arrow(file: OpenFile) -> Iterator[Row]:
    return _from_records(file, arrow_records(file.name, file.stream))


def from_json(file: OpenFile) -> Iterator[Row]:
    encoding = file.reading.settings.encoding
    return _from_records(file, json_records.records_of(file.name, file.stream, file.start, file.kind, encoding))


def _from_records(file: OpenFile, found: json_records.Records) -> Iterator[Row]:
    found, reading = unnest(file.name, found, file.reading, level_of_pairs)
    return rows_of_keys(file.name, found.description, found.records, reading)


def from_delimited(file: OpenFile) -> Iterator[Row]:
    name, lines, named_format = file.name, file.lines(), file.reading.settings.format
    head = delimited.first_lines(lines)
    if not any(map(clean, head)):
        raise InputError(f"{name} is empty.")
    candidates = [";", ",", "|"] if named_format else ["\t"] if file.tabs_only else [delimited.FAST_ALIGN, *"\t;,|"]
    if head[0].startswith("|"):  # a Markdown table, whose line of dashes would be read as a pair
        candidates = [candidate for candidate in candidates if candidate != "|"]
    separator = "\t" if named_format == "tsv" else delimited.separator_of(head, file.kind, candidates, named_header)
    if separator is None:
        raise InputError(
            f"{name} does not look like a table of pairs. {GIVE_AS_SIDES} "
            "If it is a table, add --set data.format=tsv, csv or jsonl."
        )
    records = delimited.records_of(name, chain(head, lines), separator, file.kind == "csv", file.reading)
    return rows_of_cells(name, f"separated by {delimited.SEPARATORS[separator]}", records, file.reading)


def from_workbook(file: OpenFile) -> Iterator[Row]:
    name = file.name
    with ExitStack() as stack:
        book, path = Workbook(name, file.stream, stack), split_member(name)[0]

        def read(sheet: str, reading: Reading) -> Iterator[Row]:
            records = book.records(sheet)
            head = list(islice(records, HEAD_ROWS))
            of_all = f", of {abridge(book.visible, 8)}" if len(book.visible) > 1 else ""
            width = max((len(cells) for _, cells in head), default=0)
            # A sheet cannot have a stray separator, so a short or long row is padded or cut, and not dropped.
            even = ((number, (cells + [""] * width)[:width]) for number, cells in chain(head, records))
            yield from rows_of_cells(name, f"the sheet {sheet!r}{of_all}", even, reading)

        if named := book.named_sheet():
            sheets = [named]
        else:
            sheets = [sheet for sheet in book.visible if holds_pairs(partial(read, sheet), file.reading)]
        if len(sheets) > 1:
            raise SeveralChoicesError(
                f"{name} has pairs in the sheets {abridge(sheets, 8)}. Name one, as in '{path}{MEMBER}{sheets[0]}'"
            )
        if not (sheets or book.visible):
            raise InputError(f"{name} has no sheet that can be read. Save it as CSV, or as an ordinary xlsx workbook.")
        yield from read((sheets or book.visible)[0], file.reading)
