"""From files to pairs: two aligned files, or one table in TSV, CSV or JSON Lines."""

import csv
import json
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from fpharness.data.files import choose_member, lines_of
from fpharness.data.headers import Directions, choose_columns, find_header
from fpharness.data.settings import DataSettings
from fpharness.data.text import MAX_LINE_CHARS, SET_ENCODING, clean
from fpharness.errors import InputError

_HEAD_LINES = 200
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas"}

Note = Callable[[str], None]


class Row(NamedTuple):
    line: int
    source: str
    target: str
    fault: str | None = None  # why the two sides cannot be told apart


def _without_blank_end(rows: Iterable[Row]) -> Iterator[Row]:
    first_blank = None
    for row in rows:
        if not (row.source or row.target or row.fault):
            first_blank = first_blank or row.line
            continue
        if first_blank:
            yield from (Row(line, "", "") for line in range(first_blank, row.line))
            first_blank = None
        yield row


def read_aligned(source: str, target: str, encoding: str | None, remedy: str = SET_ENCODING) -> Iterator[Row]:
    """The pairs of two files that have a sentence to a line."""
    return _without_blank_end(_zip_sides([choose_member(source), choose_member(target)], encoding, remedy))


def _zip_sides(names: list[str], encoding: str | None, remedy: str) -> Iterator[Row]:
    same_length, counts = True, [0, 0]  # the counts leave out blank lines at the end
    for number, (left, right) in enumerate(zip_longest(*(lines_of(name, encoding, remedy) for name in names)), 1):
        same_length = left is not None and right is not None
        source, target = clean(left or ""), clean(right or "")
        counts = [number if source else counts[0], number if target else counts[1]]
        yield Row(number, source, target)
    if not same_length and counts[0] != counts[1]:
        raise InputError(
            f"{names[0]} has {counts[0]} lines and {names[1]} has {counts[1]}. "
            "Aligned files need the same number, with each translation on its sentence's line."
        )


def read_table(name: str, settings: DataSettings, note: Note, directions: Directions | None = None) -> Iterator[Row]:
    """The pairs of one file that holds both sides."""
    chosen = choose_member(name, lambda member: _holds_pairs(member, settings))
    lines = lines_of(chosen, settings.encoding)
    head = list(islice(lines, _HEAD_LINES))
    if not any(map(clean, head)):
        head += lines
        if not any(map(clean, head)):
            raise InputError(f"{chosen} is empty.")
    separator = _separator(chosen, head, settings.format)
    if separator is None:
        raise InputError(
            f"{chosen} does not look like TSV, CSV or JSON Lines. For one file to a language, use --train-src and "
            "--train-tgt (or --val-src and so on). To insist, add --set data.format=tsv, csv or jsonl."
        )
    directions = directions or Directions()
    if separator == "jsonl":
        return _without_blank_end(_read_json(chosen, chain(head, lines), settings, note, directions))
    return _without_blank_end(_read_separated(chosen, chain(head, lines), separator, settings, note, directions))


def _holds_pairs(name: str, settings: DataSettings) -> bool:
    try:
        head = list(islice(lines_of(name, settings.encoding), _HEAD_LINES))
    except InputError:
        return _suffix(name) in ("tsv", "csv", "jsonl")  # so that reading it reports the real trouble
    return _separator(name, head, None) is not None


def _suffix(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", name.lower()).rpartition(".")[2]


def _separator(name: str, head: Sequence[str], named: str | None) -> str | None:
    """The separator that gives the first lines the most even columns, or ``jsonl``."""
    lines = [line.replace("\r", " ") for line in head if clean(line)]
    kind = named or _suffix(name)
    if not lines or named == "tsv":
        return "\t" if lines else None
    if kind in ("jsonl", "ndjson", "json") or (not named and re.match(r'\s*\{\s*"[^"]*"\s*:', lines[0])):
        return "jsonl"
    if hint := re.fullmatch(r'"?sep=([;,\t])"? *', lines[0]):  # Excel's
        return hint[1]
    tabbed = sum("\t" in line.strip() for line in lines) / len(lines)
    if (kind == "tsv" and tabbed) or (kind != "csv" and tabbed >= 0.5):
        return "\t"

    def evenness(separator: str) -> float:
        csv.field_size_limit(max(csv.field_size_limit(), _HEAD_LINES * MAX_LINE_CHARS))
        rows = (
            [line.split("\t") for line in lines]
            if separator == "\t"
            else list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        )
        if (header := find_header(rows, None, None)) is not None:
            return 1 + sum(len(row) == len(rows[header]) for row in rows[header:]) / len(rows[header:])
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0) / len(rows)

    best = max((";", ",") if named else _SEPARATORS, key=evenness)
    # Prose has commas too, so without a telling name the columns must be very even.
    return best if evenness(best) > (0 if kind == "csv" else 0.9) and (kind == "csv" or len(lines) > 1) else None


def _records(name: str, lines: Iterable[str], separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t" and not quoted:
        yield from ((number, line.split("\t")) for number, line in enumerate(lines, 1))
        return
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line.replace("\r", " ").strip(" " if separator == "\t" else None) + "\n")
            if len(taken) > _HEAD_LINES:
                raise csv.Error("a quoted field does not end")
            yield taken[-1]

    def parser(text: Iterable[str]) -> Any:
        return csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)

    reader, number = parser(feed()), 1
    while True:
        try:
            row = next(reader, None)
        except csv.Error:
            try:  # spaces after a closing quotation mark are harmless
                row = next(parser([re.sub(f'"\\s+{separator}', f'"{separator}', line) for line in taken]))
            except csv.Error:
                raise InputError(
                    f"{name}, line {number}: the quotation marks are not valid CSV. Put the field in quotation marks "
                    "and double those inside it, or use TSV, where they are literal."
                ) from None
        if row is None:
            return
        yield number, row
        number += len(taken)
        taken.clear()


def _width(row: Sequence[str]) -> int:
    width = len(row)
    while width and not clean(row[width - 1]):
        width -= 1
    return width


def _looks_quoted(rows: Sequence[Sequence[str]]) -> bool:
    """Whether every field is in quotation marks, or some field is and has those inside it doubled."""
    cells = [cell for row in rows for cell in row if cell]
    wrapped = [cell for cell in cells if cell[0] == cell[-1] == '"']
    return len(wrapped) == len(cells) > 2 or any('""' in cell[1:-1] for cell in wrapped)


def _read_separated(
    name: str, lines: Iterable[str], separator: str, settings: DataSettings, note: Note, directions: Directions
) -> Iterator[Row]:
    quoted = (settings.format or _suffix(name)) == "csv"
    records = _records(name, lines, separator, quoted)
    head = list(islice((record for record in records if _width(record[1])), 1))
    head += islice(records, _HEAD_LINES)
    if head and re.fullmatch(r"sep=", "".join(head[0][1]).strip().rstrip(";,")):
        head.pop(0)
    at = find_header([row for _, row in head], settings.columns, settings.header)
    header = None if at is None else head[at][1]
    passed = ""
    if at is not None:
        title = f", and the title above it ({clean(' '.join(head[0][1]))[:60]!r})" if at else ""
        passed = f" Passed over the header on line {head[at][0]}{title}."
        head = head[at + 1 :]

    rows = [row for _, row in head if _width(row)]
    filled = sorted({i for row in rows for i, cell in enumerate(row) if clean(cell)})
    if len(filled) < 2 or settings.columns:
        filled = sorted({*filled, *(i for i, cell in enumerate(header or ()) if clean(cell))})
    left, right = choose_columns(name, header, filled, settings.columns)
    if (
        settings.columns is None
        and len(filled) > 2
        and rows
        and all("".join(row[left : left + 1]).strip().isdecimal() for row in rows)
    ):
        raise InputError(
            f"The first column of {name} holds numbers. Name the text columns, as in --set data.columns=2,3."
        )
    if header and max(left, right) < len(header):
        directions.check(name, header[left], header[right])
    if separator == "\t" and not quoted and _looks_quoted(rows):
        passed += (
            " Fields are in quotation marks as a spreadsheet writes them, and TSV takes those literally."
            " To remove them, name the file .csv."
        )
    labels = [
        f"column {i + 1}" + (f" ({clean(header[i])})" if header and i < len(header) else "") for i in (left, right)
    ]
    note(
        f"{name}: separated by {_SEPARATORS[separator]}; the source is {labels[0]} and the target {labels[1]}.{passed}"
    )

    cells, width = (statistics.mode([*map(size, rows)] or [2]) for size in (len, _width))
    cells, width = (len(header), _width(header)) if header else (cells, width)
    for number, row in chain(head, records):
        if len(row) > cells and _width(row) > max(
            width, left + 1, right + 1
        ):  # a separator inside a sentence: which one, nobody can tell
            yield Row(number, "", "", "extra_column")
        elif len(row) <= max(left, right):
            yield Row(number, "", "", "missing_column" if _width(row) else None)
        elif row == header:
            yield Row(number, "", "", "repeated_header")
        else:
            yield Row(number, clean(row[left]), clean(row[right]))


def _read_json(
    name: str, lines: Iterable[str], settings: DataSettings, note: Note, directions: Directions
) -> Iterator[Row]:
    keys: list[str] = []
    for number, line in enumerate(lines, 1):
        if not clean(line):
            yield Row(number, "", "")
            continue
        try:
            record = json.loads(line.strip(), strict=False)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{name}, line {number}: this is not a whole JSON object. JSON Lines has one to a line.")
        record = record["translation"] if isinstance(record.get("translation"), dict) else record
        if not keys:
            names = list(record)
            keys = [names[i] for i in choose_columns(name, names, range(len(names)), settings.columns)]
            if any(not isinstance(record[key], str | None) for key in keys):
                raise InputError(
                    f"{name}, line {number}: the keys {keys[0]!r} and {keys[1]!r} do not both hold text. "
                    f"Name two of {', '.join(names)}, as in --set data.columns=en,de."
                )
            directions.check(name, *keys)
            note(f"{name}: JSON Lines; the source is the key {keys[0]!r} and the target {keys[1]!r}.")
        source, target = (record.get(key) for key in keys)
        if not (isinstance(source, str) and isinstance(target, str)):
            yield Row(number, "", "", "missing_column")
        elif "\\u" in line and re.search("[\ud800-\udfff]", source + target):
            yield Row(number, "", "", "broken_character")
        else:
            yield Row(number, clean(source), clean(target))
