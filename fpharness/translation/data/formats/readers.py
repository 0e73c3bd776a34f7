"""Read files as pairs: choose each file's reader, and the member of an archive that holds the corpus.

A file is given either as a *table*, which holds both languages, or as a *side*, which holds one. ``_FORMATS`` chooses
its reader from its first bytes and its suffix. The readers are in ``pair_readers.py`` and ``side_readers.py``.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

from fpharness.errors import InputError, abridge
from fpharness.observer import SILENT
from fpharness.translation.data.formats import pair_readers as pairs
from fpharness.translation.data.formats import side_readers as sides
from fpharness.translation.data.formats.aligned import Side, zip_sides
from fpharness.translation.data.formats.archives import NOT_CORPUS, aligned_sets, choose_sides
from fpharness.translation.data.formats.files import (
    MEMBER,
    choose_member,
    members_of,
    open_bytes,
    split_member,
    suffix_of,
)
from fpharness.translation.data.formats.open_file import OpenFile
from fpharness.translation.data.formats.rows import Note, Reading, Row, without_blank_end
from fpharness.translation.data.settings import DataSettings

_NOT_PLAIN_TEXT = ("tmx", "xlf", "xliff", "sdlxliff", "xlsx", "parquet", "arrow")


def _refuse_as_table(file: OpenFile) -> NoReturn:
    kind = "a subtitle file" if file.is_subtitles() else "SGML"
    raise InputError(f"{file.name} is {kind}, which holds one side. {pairs.GIVE_AS_SIDES}")


def _refuse_as_side(file: OpenFile) -> NoReturn:
    kind = "a gettext catalogue" if file.is_gettext() else file.bitext.description
    raise InputError(f"{file.name} is {kind}, which holds both sides. Give it as --train, --val or --test.")


def _refuse_xml(file: OpenFile) -> NoReturn:
    raise InputError(
        f"{file.name} is XML of a kind that cannot be read{f' (<{file.root}>)' if file.root else ''}. Export it as "
        "TMX, XLIFF or text. From OPUS, take the Moses or the TMX download."
    )


class _Format(NamedTuple):
    matches: Callable[[OpenFile], bool]
    as_table: Callable[[OpenFile], Iterator[Row]] | None
    as_side: Callable[[OpenFile], Side] | None


# The first row that matches a file reads it. A row with None is skipped when the file is given in that role.
_FORMATS = (
    _Format(OpenFile.is_arrow, pairs.from_arrow, sides.from_arrow),
    _Format(OpenFile.is_workbook, pairs.from_workbook, sides.from_workbook),
    _Format(OpenFile.is_plain_tsv, pairs.from_delimited, sides.from_lines),
    _Format(OpenFile.is_wmt_xml, pairs.from_bitext, sides.from_wmt_xml),
    _Format(OpenFile.is_bitext_xml, pairs.from_bitext, _refuse_as_side),
    _Format(OpenFile.is_sgml, _refuse_as_table, sides.from_sgml),
    _Format(OpenFile.is_sgml_fragment, None, sides.from_sgml),
    _Format(OpenFile.is_iwslt_text, None, sides.from_iwslt_text),
    _Format(OpenFile.declares_xml, _refuse_xml, _refuse_xml),
    _Format(OpenFile.is_markup, _refuse_xml, None),
    _Format(OpenFile.is_forced_text, None, sides.from_lines),
    _Format(OpenFile.is_subtitles, _refuse_as_table, sides.from_subtitles),
    _Format(OpenFile.is_gettext, pairs.from_gettext, _refuse_as_side),
    _Format(OpenFile.is_unsupported, None, sides.refuse_unsupported),
    _Format(OpenFile.is_json_table, pairs.from_json, None),
    _Format(OpenFile.is_json_side, None, sides.from_json),
    _Format(lambda file: True, pairs.from_delimited, sides.from_lines),
)


def _read_table_file(name: str, reading: Reading, tabs_only: bool = False) -> Iterator[Row]:
    if reading.settings.format == "text":  # that value applies only to sides
        reading = reading.changed(format=None)
    with open_bytes(name) as stream:
        file = OpenFile(name, stream, reading, reading.settings.format or suffix_of(name), tabs_only=tabs_only)
        reader = next(row.as_table for row in _FORMATS if row.as_table and row.matches(file))
        yield from reader(file)


def _read_side_file(name: str, reading: Reading, is_target: bool) -> Side:
    with open_bytes(name) as stream:
        file = OpenFile(name, stream, reading, suffix_of(name), is_target=is_target)
        reader = next(row.as_side for row in _FORMATS if row.as_side and row.matches(file))
        yield from reader(file)


def read_table(name: str, reading: Reading) -> Iterator[Row]:
    """Yield the pairs of one file or archive that holds both sides."""
    members = members_of(name)
    if members is None:
        return without_blank_end(_read_table_file(name, reading))
    return without_blank_end(_read_archive(split_member(name)[0], members, reading))


def read_sides(source: str, target: str, reading: Reading) -> Iterator[Row]:
    """Yield the pairs of two files that hold one side each."""
    return without_blank_end(_zip_files(source, target, reading))


def read_aligned(source: str, target: str, encoding: str | None, note: Note = SILENT.note) -> Iterator[Row]:
    """Call ``read_sides`` with default settings, for files that no recipe describes."""
    return read_sides(source, target, Reading(DataSettings(encoding=encoding), note))


def read_every_pair(source: str, target: str, encoding: str | None, note: Note) -> Iterator[tuple[str, str]]:
    """Like ``read_aligned``, but keep blank pairs at the end, for output that needs one line per input line."""
    rows = _zip_files(source, target, Reading(DataSettings(encoding=encoding), note))
    return ((row.source, row.target) for row in rows)


def _zip_files(source: str, target: str, reading: Reading) -> Iterator[Row]:
    names = [choose_member(source), choose_member(target)]
    return zip_sides(names, _read_side_file(names[0], reading, False), _read_side_file(names[1], reading, True))


def _read_archive(path: str, members: list[str], reading: Reading) -> Iterator[Row]:
    """Read the archive's only table. If it has none, read the two members that are named as its sides."""
    members = [member for member in members if not NOT_CORPUS.search(member)] or members
    one_sided = {member for group in aligned_sets(members) for member in group.values()}

    def is_table(member: str) -> bool:
        suffix = suffix_of(member)
        if len(members) == 1 or (suffix in ("tsv", "csv", "jsonl", *_NOT_PLAIN_TEXT) and member not in one_sided):
            return True  # even if it is broken, so that reading it reports the real problem
        read = partial(_read_table_file, path + MEMBER + member, tabs_only=suffix != "csv" and member in one_sided)
        return pairs.holds_pairs(read, reading.changed(columns=None))

    tables = [member for member in members if is_table(member)]
    preferred = [member for member in tables if suffix_of(member) not in (*_NOT_PLAIN_TEXT, "po")] or tables
    if len(preferred) > 1:
        raise InputError(f"The archive {path} holds {abridge(tables, 8)}. Name one, as in {path}{MEMBER}{tables[0]}")
    if preferred:
        chosen = preferred[0]
        if others := [member for member in members if member != chosen and (member in tables or member in one_sided)]:
            reading.note(f"Warning: read only {chosen} of {path}. It also holds {abridge(others)}.")
        return _read_table_file(path + MEMBER + chosen, reading)
    by_language = choose_sides(path, members, reading.settings.columns)
    reading.directions.check(path, *by_language)
    source, target = by_language.values()
    reading.note(f"{path}: aligned files; the source is {source} and the target {target}.")
    return read_sides(path + MEMBER + source, path + MEMBER + target, reading)
