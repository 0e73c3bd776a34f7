"""Parse TSV and CSV: find the separator, decide whether fields are quoted, and yield the rows.

In CSV, quotation marks always delimit fields. In TSV they are usually part of the text, unless a spreadsheet saved the
file. To find out, we make an extra pass over a TSV file when its first quotation mark appears.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from fpharness.errors import InputError
from fpharness.translation.data.formats.files import lines_of, split_member
from fpharness.translation.data.formats.limits import MAX_RECORD_SIZE, too_large
from fpharness.translation.data.formats.reading import HEAD_ROWS, Cells, OpenFile
from fpharness.translation.data.text import clean

FAST_ALIGN = "|||"
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", FAST_ALIGN: FAST_ALIGN}
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_FIELD = re.compile(rf'\t({_QUOTED.pattern}|[^"\t\n]*+)')

HeaderFinder = Callable[[Sequence[Sequence[str]]], int | None]


def first_lines(lines: Iterator[str]) -> list[str]:
    """Consume and return the first ``HEAD_ROWS`` lines, or more if those are all blank."""
    head, size, filled = [], 0, False
    for line in lines:
        head.append(line)
        size += len(line) + 1
        filled = filled or bool(clean(line))
        if size > MAX_RECORD_SIZE or (filled and len(head) % HEAD_ROWS == 0):
            break
    return head


def _csv_reader(lines: Iterable[str], separator: str, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE))  # so that our own limit is hit first
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def trial_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Return the cells that the lines would have with this separator."""
    if separator in ("\t", FAST_ALIGN):
        return [line.split(separator) for line in lines]
    return list(_csv_reader(lines, separator, strict=False))


def separator_of(head: Sequence[str], kind: str, candidates: Iterable[str], header_of: HeaderFinder) -> str | None:
    """Return the separator that splits the first lines most evenly, or None. ``kind`` is the file's suffix."""
    lines = [line.replace("\r", " ") for line in head if clean(line)]
    if hint := re.fullmatch(r'"?sep=([;,|\t])"? *', lines[0]):  # Excel can name the separator in the first line
        return hint[1]
    tabbed = sum("\t" in line.strip() for line in lines) / len(lines)
    if (kind == "tsv" and tabbed) or (kind != "csv" and tabbed >= 0.5):
        return "\t"

    def evenness(separator: str) -> float:
        rows = trial_rows(lines, separator)
        if (header := header_of(rows)) is not None:
            return 1 + sum(len(row) == len(rows[header]) for row in rows[header:]) / len(rows[header:])
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0) / len(rows)

    best = max(candidates, key=evenness)
    # Sentences contain commas too, so unless the file is named .csv the columns must be very even.
    return best if evenness(best) > (0 if kind == "csv" else 0.9) and (kind == "csv" or len(lines) > 1) else None


def literal_records(lines: Iterable[str], separator: str) -> Iterator[Cells]:
    return ((number, line.split(separator)) for number, line in enumerate(lines, 1))


def quoted_records(name: str, lines: Iterable[str], separator: str, number: int = 1) -> Iterator[Cells]:
    """Yield rows by CSV's quoting rules. ``number`` is the line number of the first of ``lines``."""
    taken: list[str] = []  # the lines of the current row
    blanks = " " if separator == "\t" else None

    def feed() -> Iterator[str]:
        for line in lines:
            if taken and len(taken) >= HEAD_ROWS:
                raise csv.Error("a quoted field does not end")
            if taken and len(line) + sum(map(len, taken)) > MAX_RECORD_SIZE:
                raise too_large(f"{name}, line {number}")
            taken.append(line.replace("\r", " ").strip(blanks) + "\n")
            yield taken[-1]

    reader = _csv_reader(feed(), separator, strict=True)
    while True:
        try:
            row = next(reader, None)
        except csv.Error:
            try:  # spaces after a closing quotation mark are harmless
                repaired = [re.sub(rf'"\s+(?={re.escape(separator)})', '"', line) for line in taken]
                row = next(_csv_reader(repaired, separator, strict=True))
            except csv.Error:
                raise InputError(
                    f"{name}, line {number}: the quotation marks are not valid CSV. Put the field in quotation marks "
                    "and double those inside it, or add --set data.quoting=false to take them literally."
                ) from None
        if row is None:
            return
        yield number, row
        number += len(taken)
        taken.clear()


def _is_escaped(cell: str) -> bool:
    """Return True if the cell is clearly CSV-escaped: it is quoted, and has doubled quotes or a line break."""
    return bool(_QUOTED.fullmatch(cell)) and ('""' in cell[1:-1] or "\n" in cell) and any(map(str.isalnum, cell))


def _saved_by_spreadsheet(lines: Iterator[str], commas_needed: int) -> bool:
    """Return True if all quotation marks in a TSV file follow CSV's rules, and some were clearly added as quoting."""
    escaped, bare_text, bare_comma, quoted, quoted_commas = False, False, False, 0, 0
    for record in lines:
        open_field, spanned = record.count('"') % 2, 0
        while open_field:
            if (more := next(lines, None)) is None or (spanned := spanned + 1) > HEAD_ROWS:
                return False
            if len(record) > MAX_RECORD_SIZE:
                return True  # the CSV parser then refuses it for its size
            record, open_field = f"{record}\n{more}", (1 + more.count('"')) % 2
        cells = _FIELD.findall("\t" + record) if '"' in record else [record]
        if "\t".join(cells) != record or any("\n" in cell and "\t" in cell for cell in cells):
            return False
        for cell in cells:
            if cell.startswith('"'):
                escaped, quoted, quoted_commas = escaped or _is_escaped(cell), quoted + 1, quoted_commas + ("," in cell)
            else:
                bare_text, bare_comma = bare_text or any(map(str.isalpha, cell)), bare_comma or "," in cell
    # Excel quotes every cell that contains a comma, even in TSV.
    for_commas = quoted == quoted_commas >= commas_needed and not bare_comma
    return escaped or for_commas or (quoted > 2 and not bare_text)


def is_quoted(file: OpenFile, commas_needed: int = 5) -> bool:
    rereadable = Path(split_member(file.name)[0]).is_file()  # a pipe can be read only once
    return rereadable and _saved_by_spreadsheet(lines_of(file.name, file.settings.encoding), commas_needed)


def records_of(file: OpenFile, lines: Iterator[str], separator: str) -> tuple[str, Iterator[Cells]]:
    """Return a description of the table, and its rows."""
    description = f"separated by {_SEPARATORS[separator]}"
    if file.settings.quoting is False or separator == FAST_ALIGN:
        return description, literal_records(lines, separator)
    if file.settings.quoting or separator != "\t" or file.kind == "csv":
        return description, quoted_records(file.name, lines, separator)
    return description, _tsv_records(file, lines)


def _tsv_records(file: OpenFile, lines: Iterator[str]) -> Iterator[Cells]:
    """Yield the rows of a TSV file. The extra pass in ``is_quoted`` is put off until a quotation mark appears."""
    asked, bare = False, False  # bare: some cell has a quotation mark that CSV would not allow
    wrapped, escaped = 0, 0  # the first line with a quoted cell, and the first with an escaped one
    for number, line in enumerate(lines, 1):
        cells = line.split("\t")
        if '"' in line:
            if not asked and is_quoted(file):
                file.note(f"removed the quotation marks that a spreadsheet put around fields, from line {number}.")
                yield from quoted_records(file.name, chain([line], lines), "\t", number)
                return
            asked = True
            bare = bare or any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
            wrapped = wrapped or number * any(map(_QUOTED.fullmatch, cells))
            escaped = escaped or number * any(map(_is_escaped, cells))
        yield number, cells
    if suspect := escaped or (0 if bare else wrapped):
        file.reading.note(
            f"Warning: {file.name}, line {suspect} has a field in quotation marks, which were kept as text. "
            "If a spreadsheet put them there, add --set data.quoting=true."
        )
