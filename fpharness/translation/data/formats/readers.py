"""From files to pairs: which parser a file needs, and which member of an archive or sheet of a workbook."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from typing import Any

from fpharness.errors import InputError, abridge
from fpharness.observer import SILENT
from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.headers import named_header
from fpharness.translation.data.formats import files
from fpharness.translation.data.formats.aligned import read_side, unknown_xml, zip_sides
from fpharness.translation.data.formats.archives import ABOUT, aligned_sets, choose_sides
from fpharness.translation.data.formats.files import (
    MEMBER,
    choose_member,
    members_of,
    open_bytes,
    split_member,
    suffix_of,
)
from fpharness.translation.data.formats.nested import level_of_pairs, unnest
from fpharness.translation.data.formats.parsers import delimited, json_records, po, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import BITEXTS
from fpharness.translation.data.formats.parsers.parquet import arrow_records
from fpharness.translation.data.formats.parsers.workbook import Workbook
from fpharness.translation.data.formats.parsers.xml_stream import root_of
from fpharness.translation.data.formats.rows import Directions, Note, Reading, Row, without_blank_end
from fpharness.translation.data.formats.tables import HEAD_ROWS, rows_of_cells, rows_of_keys
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import clean, preview, read_lines

_FOR_TOOLS = ("tmx", "xlf", "xliff", "sdlxliff", "xlsx", "parquet", "arrow")
_ONE_SIDE = "For a file to a language, use --train-src and --train-tgt (or --val-src and so on)."


def read_aligned(source: str, target: str, encoding: str | None, note: Note = SILENT.note) -> Iterator[Row]:
    """The pairs of two files that hold a side each, where no recipe says how to read them."""
    return read_sides(source, target, Reading(DataSettings(encoding=encoding), note))


def read_every_pair(source: str, target: str, encoding: str | None, note: Note) -> Iterator[tuple[str, str]]:
    """The same with the blank pairs at the end, for output that must have a line for each."""
    rows = _all_rows(source, target, Reading(DataSettings(encoding=encoding), note))
    return ((row.source, row.target) for row in rows)


def read_sides(source: str, target: str, reading: Reading) -> Iterator[Row]:
    return without_blank_end(_all_rows(source, target, reading))


def _all_rows(source: str, target: str, reading: Reading) -> Iterator[Row]:
    names = [choose_member(source), choose_member(target)]
    return zip_sides(names, *(read_side(name, bool(side), reading) for side, name in enumerate(names)))


def read_table(name: str, reading: Reading) -> Iterator[Row]:
    """The pairs of one file or archive that holds both sides."""
    members = members_of(name)
    rows = _read_file(name, reading) if members is None else _read_archive(split_member(name)[0], members, reading)
    return without_blank_end(rows)


def _holds_pairs(read: Callable[[Reading], Any], reading: Reading) -> bool:
    try:
        with closing(read(replace(reading.changed(format=None), note=SILENT.note, directions=Directions()))) as rows:
            return any([*islice(rows, 2 * HEAD_ROWS)])
    except InputError as error:
        return isinstance(error, SeveralChoicesError)


def _read_archive(path: str, members: list[str], reading: Reading) -> Iterator[Row]:
    members = [member for member in members if not ABOUT.search(member)] or members
    one_sided = {member for sides in aligned_sets(members) for member in sides.values()}

    def is_table(member: str) -> bool:
        suffix = suffix_of(member)
        if len(members) == 1 or (suffix in ("tsv", "csv", "jsonl", *_FOR_TOOLS) and member not in one_sided):
            return True  # even if it is broken: reading it then reports the real trouble
        read = partial(_read_file, path + MEMBER + member, commas=suffix == "csv" or member not in one_sided)
        return _holds_pairs(read, reading.changed(columns=None))

    tables = [member for member in members if is_table(member)]
    plain = [member for member in tables if suffix_of(member) not in (*_FOR_TOOLS, "po")]
    if len(plain or tables) > 1:
        raise InputError(f"The archive {path} holds {abridge(tables, 8)}. Name one, as in {path}{MEMBER}{tables[0]}")
    if tables:
        chosen = (plain or tables)[0]
        if others := [member for member in members if member != chosen and (member in tables or member in one_sided)]:
            reading.note(f"Warning: read only {chosen} of {path}. It also holds {abridge(others)}.")
        return _read_file(path + MEMBER + chosen, reading)
    sides = choose_sides(path, members, reading.settings.columns)
    reading.directions.check(path, *sides)
    source, target = sides.values()
    reading.note(f"{path}: aligned files; the source is {source} and the target {target}.")
    return read_sides(path + MEMBER + source, path + MEMBER + target, reading)


def _read_file(name: str, reading: Reading, commas: bool = True) -> Iterator[Row]:
    reading = reading.changed(format=None) if reading.settings.format == "text" else reading
    settings = reading.settings
    with open_bytes(name) as stream:
        if stream.peek().startswith((files.PARQUET, files.ARROW)):
            yield from _read_records(name, arrow_records(name, stream), reading)
            return
        if stream.peek().startswith(files.ZIP):
            yield from _read_workbook(name, stream, reading)
            return
        files.require_text(stream, name)
        start, lines = preview(stream, settings.encoding), read_lines(stream, name, settings.encoding)
        root, kind = root_of(start), settings.format or suffix_of(name)
        looks_like_json = not settings.format and (json_records.OBJECT.match(start) or json_records.ARRAY.match(start))
        if root in BITEXTS:
            description, parse = BITEXTS[root]
            yield from rows_of_keys(name, description, parse(name, stream), reading)
        elif root in tagged.SGML_ROOTS:
            raise InputError(f"{name} is SGML, which holds one side. {_ONE_SIDE}")
        elif start.startswith(("<?xml", "<!DOCTYPE")) or (root and kind in ("xml", "html", "htm")):
            raise unknown_xml(name, root)
        elif subtitles.is_subtitles(start, kind) and not reading.as_second_release:
            raise InputError(f"{name} is a subtitle file, which holds one side. {_ONE_SIDE}")
        elif po.is_po(start, kind) and not reading.as_second_release:
            yield from rows_of_keys(name, "a gettext catalogue", po.po_records(name, stream, start, reading), reading)
        elif start and (kind in json_records.SUFFIXES or looks_like_json):
            yield from _read_records(
                name, json_records.records_of(name, stream, start, kind, settings.encoding), reading
            )
        else:
            yield from _read_delimited(name, lines, reading, commas)


def _read_records(name: str, found: json_records.Records, reading: Reading) -> Iterator[Row]:
    found, reading = unnest(name, found, reading, level_of_pairs)
    return rows_of_keys(name, found.description, found.records, reading)


def _read_delimited(name: str, lines: Iterator[str], reading: Reading, commas: bool) -> Iterator[Row]:
    settings, head = reading.settings, delimited.first_lines(lines)
    if not any(map(clean, head)):
        raise InputError(f"{name} is empty.")
    kind, lines = settings.format or suffix_of(name), chain(head, lines)
    candidates = [";", ",", "|"] if settings.format else [delimited.FAST_ALIGN, *"\t;,|"] if commas else ["\t"]
    if head[0].startswith("|"):  # a table in Markdown, whose rule would pass for a pair
        candidates = [candidate for candidate in candidates if candidate != "|"]
    separator = "\t" if settings.format == "tsv" else delimited.separator_of(head, kind, candidates, named_header)
    if separator is None:
        raise InputError(
            f"{name} does not look like a table of pairs. {_ONE_SIDE} "
            "To insist, add --set data.format=tsv, csv or jsonl."
        )
    records = delimited.records_of(name, lines, separator, kind == "csv", reading)
    return rows_of_cells(name, f"separated by {delimited.SEPARATORS[separator]}", records, reading)


def _read_workbook(name: str, stream: BufferedReader, reading: Reading) -> Iterator[Row]:
    with ExitStack() as stack:
        book, path = Workbook(name, stream, stack), split_member(name)[0]

        def read(sheet: str, reading: Reading) -> Iterator[Row]:
            records = book.records(sheet)
            head = list(islice(records, HEAD_ROWS))
            of_all = f", of {abridge(book.visible, 8)}" if len(book.visible) > 1 else ""
            width = max((len(cells) for _, cells in head), default=0)
            # No separator can have strayed, so a row that is shorter or longer than the rest is still sound.
            even = ((number, (cells + [""] * width)[:width]) for number, cells in chain(head, records))
            yield from rows_of_cells(name, f"the sheet {sheet!r}{of_all}", even, reading)

        if named := book.named_sheet():
            sheets = [named]
        else:
            sheets = [sheet for sheet in book.visible if _holds_pairs(partial(read, sheet), reading)]
        if len(sheets) > 1:
            raise SeveralChoicesError(
                f"{name} has pairs in the sheets {abridge(sheets, 8)}. Name one, as in '{path}{MEMBER}{sheets[0]}'"
            )
        if not (sheets or book.visible):
            raise InputError(f"{name} has no sheet that can be read. Save it as CSV, or as an ordinary xlsx workbook.")
        yield from read((sheets or book.visible)[0], reading)
