"""Turn the records of a file that holds both languages into pairs. A record is a row of cells or a mapping."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from statistics import mode
from typing import Any

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.choice import Columns
from fpharness.translation.data.columns.contents import NESTED, NOTHING, Contents, contents_of
from fpharness.translation.data.columns.headers import find_header, named_header
from fpharness.translation.data.columns.labels import label_of
from fpharness.translation.data.formats.reading import HEAD_ROWS, Cells, Keyed, OpenFile, Reading, Row
from fpharness.translation.data.text import clean

SAMPLE_ROWS = 1000  # this many rows decide what each column holds


def _width(row: Sequence[str]) -> int:
    """Return the number of cells, not counting blank ones at the end."""
    width = len(row)
    while width and not clean(row[width - 1]):
        width -= 1
    return width


def head_of(records: Iterator[Cells], rows: int) -> list[Cells]:
    """Consume and return the first record that is not blank, and ``rows`` more."""
    head = [*islice((record for record in records if _width(record[1])), 1), *islice(records, rows)]
    return head[1:] if head and "".join(head[0][1]).strip().rstrip(";,|") == "sep=" else head  # Excel's "sep=;" line


def pick_cells(head: list[Cells], rest: Iterable[Cells], header: list[str] | None, pair: list[int]) -> Iterator[Row]:
    """Yield the two chosen columns of each row. A row with the wrong number of cells gets a ``fault``."""
    left, right = pair
    rows = [row for _, row in head[: HEAD_ROWS + 1] if _width(row)]
    typical = [header] if header else rows
    cells, width = mode([*map(len, typical)] or [2]), mode([*map(_width, typical)] or [2])
    last = max(pair)
    for number, row in chain(head, rest):
        if len(row) > cells and _width(row) > max(width, last + 1):
            yield Row(number, "", "", "extra_column")  # some cell contains the separator, and we cannot tell which
        elif len(row) <= last:
            yield Row(number, "", "", "missing_column" if _width(row) else None)
        elif row == header:
            yield Row(number, "", "", "repeated_header")
        else:
            yield Row(number, clean(row[left]), clean(row[right]))


def pick_keys(records: Iterable[Keyed], keys: Sequence[str]) -> Iterator[Row]:
    for number, record in records:
        if record is None:
            yield Row(number, "", "")
            continue
        source, target = record.get(keys[0]), record.get(keys[1])
        if not (isinstance(source, str) and isinstance(target, str)):
            yield Row(number, "", "", "missing_column")
            continue
        try:
            (source + target).encode()
        except UnicodeEncodeError:  # half of a surrogate pair
            yield Row(number, "", "", "broken_character")
        else:
            yield Row(number, clean(source), clean(target))


def _choose(columns: Columns, description: str, remark: str, reading: Reading) -> list[int]:
    """Return the indices of the source and target columns, and tell the user what was chosen."""
    wanted = reading.settings.columns
    pair = columns.given(wanted) if wanted else columns.choose()
    if all(map(columns.name, pair)):
        reading.directions.check(columns.file, *map(columns.name, pair))
    others = [i for i, column in enumerate(columns.contents) if i not in pair and column.kind != NOTHING]
    left_out = abridge([f"{columns.title(i)} with {columns.holding(i)}" for i in others], 6)
    reading.note(
        f"{columns.file}: {description}; the source is {columns.title(pair[0])} and the target "
        f"{columns.title(pair[1])}.{remark}" + (f" Left out {left_out}." if others else "")
    )
    return pair


def _requiring_sentences(rows: Iterator[Row], columns: Columns, pair: list[int], reading: Reading) -> Iterator[Row]:
    """Yield the rows, and raise an error at the end if a chosen column never held sentences.

    The first rows are not enough to tell, because a sorted corpus can start with thousands of numbers.
    """
    doubts = columns.doubts(pair)
    while doubts and (block := list(islice(rows, SAMPLE_ROWS))):
        yield from block
        sides = dict(zip(pair, ([row.source for row in block], [row.target for row in block]), strict=True))
        enough = len(block) >= 10
        doubts = [i for i in doubts if not (enough and Contents.of(sides[i], many_columns=True).kind is None)]
    if doubts:
        toy_task = all(columns.contents[i].kind == "ids" for i in pair)  # such as reversing strings of symbols
        if not (reading.settings.columns or toy_task):
            raise columns.too_few(pair)
        held = " and ".join(f"{columns.title(i)} holds {columns.holding(i)}" for i in doubts)
        reading.note(f"Warning: in {columns.file}, {held}, not sentences.")
    yield from rows


def _header_index(file: OpenFile, head: Sequence[Cells], prose: Container[int]) -> int | None:
    rows, columns, forced = [row for _, row in head], file.settings.columns, file.settings.header
    if file.reading.as_second_release and forced is not False and (at := named_header(rows, columns)) is not None:
        return at  # release 2 always skipped the rows above a header as a title
    return find_header(file.name, rows, columns, forced, [i for i, (line, _) in enumerate(head) if line in prose])


def rows_of_cells(
    file: OpenFile, description: str, records: Iterator[Cells], prose: Container[int] = ()
) -> Iterator[Row]:
    """Yield the pair in each row of a table, which may start with a title and a header.

    ``prose`` has the numbers of the lines whose separators could all be ordinary punctuation.
    """
    head, header, remark = head_of(records, SAMPLE_ROWS), None, " There is no header."
    if not head:
        raise InputError(f"{file.name} is empty.")
    if (at := _header_index(file, head[:HEAD_ROWS], prose)) is not None:
        title = f", and the title above it ({clean(' '.join(head[0][1]))[:60]!r})" if at else ""
        header, remark, head = head[at][1], f" Skipped the header on line {head[at][0]}{title}.", head[at + 1 :]
    body = [row for _, row in head if row != header]
    if not any(map(_width, body)):
        raise InputError(f"{file.name} has a header and no pairs. If that line is a pair, add --set data.header=false.")
    columns = Columns(file.name, header or [], contents_of(body, len(header or ())))
    pair = _choose(columns, description, remark, file.reading)
    return _requiring_sentences(pick_cells(head, records, header, pair), columns, pair, file.reading)


def as_cell(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, str | int | float) else NESTED


def without_varying_keys(sample: Sequence[Mapping[Any, Any]]) -> Sequence[Mapping[Any, Any]]:
    """Remove the fields of nested objects whose keys are data and not column names, such as a glossary's terms.

    Such an object is recognized because most of its keys are rare. Language names do not count as rare keys, since a
    multilingual corpus has many that appear only now and then.
    """
    objects, names = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for record in sample:
        for key, value in record.items():
            if isinstance(value, dict) and value:
                objects[key] += 1
                names[key].update({name: int(item is not None) for name, item in value.items()})  # Parquet has nulls
    varying: set[str] = set()
    for key, counts in names.items():  # an outer object is visited before the objects nested in it
        rare = [name for name, count in counts.items() if 2 * count <= objects[key] or key in varying]
        if key in varying or 2 * sum(not label_of(name) for name in rare[:HEAD_ROWS]) > min(len(counts), HEAD_ROWS):
            varying.update(f"{key}.{name}" for name in rare)
    return [{key: record[key] for key in record if key not in varying} for record in sample] if varying else sample


def keys_of(sample: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """Return the keys of the records, in the order in which they appear."""
    sample = without_varying_keys(sample)
    usual = mode([frozenset(record) for record in sample] or [frozenset[str]()])
    # A first record with a missing key must not swap the source and the target.
    whole_first = sorted(sample, key=lambda record: not usual <= record.keys())
    keys = list(dict.fromkeys(chain.from_iterable(whole_first)))
    return [key for key in keys if isinstance(key, str)] or keys


def columns_of(name: str, sample: Sequence[Mapping[Any, Any]]) -> Columns:
    keys = keys_of(sample)[: SAMPLE_ROWS + 1]
    contents = [Contents.of([as_cell(record.get(key)) for record in sample], len(keys) > 2) for key in keys]
    return Columns(name, [key for key in keys if isinstance(key, str)], contents)


def rows_of_keys(file: OpenFile, description: str, records: Iterator[Keyed]) -> Iterator[Row]:
    """Yield the pairs of records with named fields. Each key counts as a column."""
    head = list(islice(records, SAMPLE_ROWS))
    sample = [record for _, record in head if record]
    # The records are lists, and the first may be a header.
    if sample and all(isinstance(key, int) for key in sample[0]):
        cells = ((line, [*map(as_cell, (record or {}).values())]) for line, record in chain(head, records))
        return rows_of_cells(file, description, cells)
    keys = keys_of(sample)
    if not keys:
        raise InputError(f"{file.name} is {description}, but holds no pairs.")
    if len(keys) > SAMPLE_ROWS:
        raise InputError(f"{file.name} has {len(keys):,} different keys. Save it with a record for each pair.")
    columns = columns_of(file.name, sample)
    pair = _choose(columns, description, "", file.reading)
    return _requiring_sentences(pick_keys(chain(head, records), [keys[i] for i in pair]), columns, pair, file.reading)
