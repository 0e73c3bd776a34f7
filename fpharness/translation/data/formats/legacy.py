"""The readers of release 1. They chose columns by name or position, and left XML tags and TSV quotes in the text.

They misread many files, but must not change: a run from that release can resume only if it gets the same pairs again.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from fpharness.errors import InputError
from fpharness.translation.data.formats import files
from fpharness.translation.data.formats.aligned import plain_side, zip_sides
from fpharness.translation.data.formats.parsers import delimited, json_records
from fpharness.translation.data.formats.reading import HEAD_ROWS, Row, without_blank_end
from fpharness.translation.data.formats.tables import head_of, pick_cells, pick_keys
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import clean

_SOURCE = ("source", "src", "input", "original", "quelle")
_TARGET = ("target", "tgt", "trg", "output", "translation", "reference", "ziel", "übersetzung")
_LANGUAGES = """
    ar ara arabic bg bulgarian bn bengali ca catalan cs ces czech da dan danish de deu ger german deutsch el greek
    en eng english englisch es spa spanish español et estonian fa persian fi fin finnish fr fra fre french français
    he heb hebrew hi hin hindi hr croatian hu hun hungarian indonesian it ita italian ja jpn japanese ko kor korean
    lt lithuanian lv latvian nl nld dutch nb nor norwegian pl pol polish pt por portuguese ro ron romanian ru rus
    russian sk slovak sl slovenian sr serbian sv swe swedish sw swahili ta tamil th thai tr tur turkish uk ukr
    ukrainian ur urdu vi vie vietnamese zh zho cmn chinese
""".split()  # noqa: SIM905
_FILLERS = {"text", "sentence", "sentences", "segment", "phrase", "words"}
_TITLE_ROWS = 8

Columns = Sequence[int | str] | None


def _label(cell: str) -> str:
    """Normalize a column name: ``Source text`` and ``source_sentence`` give ``source``, and ``en-US`` gives ``en``."""
    name = re.sub(r"^([a-z]{2})[-_][a-z]{2}$", r"\1", clean(cell).strip('"').casefold())
    return " ".join(
        word for word in re.split(r"[\s_/-]+", re.sub(r"\(.*?\)", "", name)) if word and word not in _FILLERS
    )


def _by_role(names: Sequence[str]) -> list[int] | None:
    found = [[i for i, name in enumerate(names) if _label(name) in role] for role in (_SOURCE, _TARGET)]
    return [found[0][0], found[1][0]] if all(found) else None


def _index(names: Sequence[str], wanted: str) -> int | None:
    return next((i for i, name in enumerate(names) if clean(name).casefold() == clean(wanted).casefold()), None)


def _find_header(rows: Sequence[Sequence[str]], columns: Columns = None, forced: bool | None = None) -> int | None:
    """Return the index of the header among a table's first rows. Any rows above it are a title."""
    if forced is False:
        return None
    named = [column for column in columns or () if isinstance(column, str)]
    first_pair = None
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if _by_role(row) or (named and all(_index(row, name) is not None for name in named)):
            return index
        known = {_label(cell) for cell in row} & {*_LANGUAGES, *_SOURCE, *_TARGET}
        only_labels = len(known) == sum(bool(clean(cell)) for cell in row)
        # A title with a comma looks like a pair, so a header may follow the first pair closely.
        if len(known) >= 2 and (first_pair is None or (only_labels and index <= first_pair + 2)):
            return index
        if first_pair is None and sum(bool(clean(cell)) for cell in row) >= 2:
            first_pair = index
    return first_pair if forced else None


def _choose_columns(header: Sequence[str], filled: Sequence[int], columns: Columns) -> list[int]:
    languages = [i for i, cell in enumerate(header) if _label(cell) in _LANGUAGES]
    named = [column - 1 if isinstance(column, int) else _index(header, column) for column in columns or ()]
    found = named or _by_role(header) or (languages if len(languages) > 1 else filled)[:2]
    chosen = [index for index in found if index is not None and index <= max(filled, default=-1)]
    if len(chosen) < 2:
        raise InputError("The file does not have the two columns.")
    return chosen


def _separator(name: str, head: Sequence[str], named: str | None) -> str | None:
    kind = named or files.suffix_of(name)
    if named == "tsv":
        return "\t"
    if kind in json_records.SUFFIXES or (not named and json_records.OBJECT.match(next(filter(clean, head)))):
        return "jsonl"
    return delimited.separator_of(head, kind, ";," if named else "\t;,", _find_header)


def _first_lines(name: str, lines: Iterator[str]) -> list[str]:
    if not any(map(clean, head := delimited.first_lines(lines))):
        raise InputError(f"{name} is empty.")
    return head


def _holds_pairs(name: str, encoding: str | None) -> bool:
    try:
        return _separator(name, _first_lines(name, files.lines_of(name, encoding)), None) is not None
    except InputError:
        return False


def read_aligned(source: str, target: str, encoding: str | None) -> Iterator[Row]:
    names = [files.choose_member(source), files.choose_member(target)]
    return without_blank_end(zip_sides(names, *(plain_side(files.lines_of(name, encoding)) for name in names)))


def read_table(name: str, settings: DataSettings) -> Iterator[Row]:
    if members := [files.split_member(name)[0] + files.MEMBER + member for member in files.members_of(name) or ()]:
        name = next((member for member in members if _holds_pairs(member, settings.encoding)), members[0])
    lines = files.lines_of(name, settings.encoding)
    start = _first_lines(name, lines)
    separator, lines = _separator(name, start, settings.format), chain(start, lines)
    if separator is None:
        raise InputError(f"{name} is not a table.")
    if separator == "jsonl":
        first = next(record for _, record in json_records.line_records(name, start) if record is not None)
        keys = [[*first][i] for i in _choose_columns([*first], range(len(first)), settings.columns)]
        return without_blank_end(pick_keys(json_records.line_records(name, lines), keys))
    if separator == "\t" and (settings.format or files.suffix_of(name)) != "csv":
        records = delimited.literal_records(lines, separator)
    else:
        records = delimited.quoted_records(name, lines, separator)
    head = head_of(records, HEAD_ROWS)
    at = _find_header([row for _, row in head], settings.columns, settings.header)
    header, head = (None, head) if at is None else (head[at][1], head[at + 1 :])
    filled = {i for _, row in head for i, cell in enumerate(row) if clean(cell)}
    if len(filled) < 2 or settings.columns:
        filled |= {i for i, cell in enumerate(header or ()) if clean(cell)}
    pair = _choose_columns(header or (), sorted(filled), settings.columns)
    return without_blank_end(pick_cells(head, records, header, pair))
