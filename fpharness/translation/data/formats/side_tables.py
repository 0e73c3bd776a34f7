"""Turn the records of a structured file that holds one language into sentences with their ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from fpharness.errors import InputError
from fpharness.translation.data.columns.choice import Columns, SeveralChoicesError
from fpharness.translation.data.columns.contents import NOTHING, Contents, contents_of
from fpharness.translation.data.columns.headers import find_side_header
from fpharness.translation.data.columns.labels import find_named, names_id, names_text
from fpharness.translation.data.formats.parsers.delimited import trial_rows
from fpharness.translation.data.formats.reading import Cells, Keyed, OpenFile, Sentence
from fpharness.translation.data.formats.tables import SAMPLE_ROWS, as_cell, columns_of, keys_of
from fpharness.translation.data.text import clean

_FEW_ROWS = 5  # with fewer rows, sentences that start with a number could be mistaken for a table


def _as_id(value: Any) -> str:
    return clean(as_cell(value)).removesuffix(".0")  # pandas saves integers as floats if their column has a gap


def _is_key(column: Contents) -> bool:
    """Return True if the column could hold the ids of the rows, as opposed to scores or text."""
    integers = column.kind == "numbers" and all(_as_id(cell).isdecimal() for cell in column.cells)
    like_ids = integers or column.kind == "ids" or (column.kind is None and column.numbered)
    return like_ids and 2 * column.distinct > len(column.cells)


def side_separator(head: Sequence[str], suffix: str) -> str | None:
    """Return the separator if these first lines are a table, and None if they are plain sentences.

    Sentences contain commas and tabs too, so a table needs more evidence: a header, a column of ids, or the suffix
    ``.csv`` or ``.tsv`` with the same number of cells in each row.
    """
    lines = [line.replace("\r", " ") for line in head if clean(line)]
    by_suffix = suffix in ("csv", "tsv")
    for separator in "\t,;|":
        rows = trial_rows(lines, separator)
        if (at := find_side_header(rows, None)) is not None and len(rows[at]) > 1:
            named = any(map(names_text, rows[at])) and any(names_id(cell) or not cell for cell in rows[at])
            if named or (by_suffix and all(len(row) > 1 for row in rows[at:])):
                return separator
        if rows and all(len(row) > 1 for row in rows) and (by_suffix or (separator == "\t" and len(rows) >= _FEW_ROWS)):
            first = Contents.of([row[0] for row in rows], many_columns=False)
            no_space_after = separator == "\t" or not any(f"{separator} " in line for line in lines if '"' not in line)
            even = by_suffix and no_space_after and len(set(map(len, rows))) == 1
            if (even or _is_key(first)) and any(column.kind is None for column in contents_of(rows)):
                return separator
    return None


def _text_column(file: OpenFile, columns: Columns) -> int:
    wanted = file.settings.columns[file.is_target] if file.settings.columns else None
    if isinstance(wanted, str) and len(found := find_named(columns.names, wanted)) == 1:
        return found[0]
    filled = [i for i, column in enumerate(columns.contents) if column.kind != NOTHING and not column.nested]
    texts = [i for i in filled if columns.contents[i].kind is None]
    texts = [i for i in texts or columns.named_texts(filled) if not names_id(columns.name(i))] or texts
    if len(texts) != 1 and wanted:
        return columns.given([wanted])[0]
    role = [i for i in find_named(columns.names, "target" if file.is_target else "source") if i in texts]
    sentences = [i for i in texts if columns.contents[i].punctuated or not columns.contents[i].terse]
    for candidates in (texts, sentences, role, columns.named_texts(texts)):
        if len(candidates) == 1:
            return candidates[0]
    if not texts:
        raise InputError(f"{file.name} has no column of sentences:{columns.listing()}")
    raise SeveralChoicesError(
        f"{file.name} should hold one language, but several columns could be its sentences:{columns.listing()}\n"
        "Give the column to read in the source file and in the target file, as in --set data.columns=2,2. "
        f"{file.reading.for_both_sides}. To take each line as it is, add --set data.format=text."
    )


def _id_columns(columns: Columns, text: int) -> list[int]:
    """Return one column whose values are unique ids or, failing that, every column that looks like an id."""
    others = [i for i, column in enumerate(columns.contents) if i != text and column.cells]
    named = sorted((i for i in others if names_id(columns.name(i))), key=lambda i: len(columns.name(i)))
    only_other = len(others) == 1 and not columns.names
    unnamed = [i for i in others if _is_key(columns.contents[i]) and (i == 0 or only_other)]
    unique = [i for i in named + unnamed if columns.contents[i].distinct == len(columns.contents[i].cells)]
    return unique[:1] or named or unnamed


def _sentences(
    file: OpenFile, description: str, records: Iterable[Keyed], columns: Columns, keys: Sequence[Any]
) -> Iterator[Sentence]:
    text = _text_column(file, columns)
    ids = _id_columns(columns, text)
    with_ids = f", with ids in {' and '.join(map(columns.title, ids))}" if ids else ""
    file.note(f"{description}; took {columns.title(text)}{with_ids}.")
    for number, record in records:
        if record is None or (ids and not any(map(clean, map(as_cell, record.values())))):
            continue
        sentence = record.get(keys[text])
        if isinstance(sentence, dict | list | bytes) or (record and keys[text] not in record and not ids):
            raise InputError(f"{file.name}, line {number}: {columns.title(text)} holds no text. Fix that record.")
        try:
            as_cell(sentence).encode()
        except UnicodeEncodeError:
            raise InputError(f"{file.name}, line {number} holds half of a surrogate pair. Fix it.") from None
        yield Sentence(number, as_cell(sentence), id=" ".join(_as_id(record.get(keys[i])) for i in ids))


def sentences_of_cells(file: OpenFile, description: str, records: Iterator[Cells]) -> Iterator[Sentence]:
    """Yield the sentence in each row of a table, which may start with a title and a header."""
    head, header = list(islice(records, SAMPLE_ROWS)), []
    if (at := find_side_header([row for _, row in head], file.settings.header)) is not None:
        description += f", with a header on line {head[at][0]}"
        header, head = head[at][1], head[at + 1 :]
    contents = contents_of([row[: len(header) or None] for _, row in head if any(row)], len(header))

    def checked(number: int, row: list[str]) -> Keyed:
        if any(map(clean, row[len(contents) :])):
            raise InputError(
                f"{file.name}, line {number} has more columns than the others. Put its sentence in quotation marks, or "
                "add --set data.format=text to take each line as it is."
            )
        return number, dict(enumerate(row))

    rows = (checked(number, row) for number, row in chain(head, records))
    return _sentences(file, description, rows, Columns(file.name, header, contents), range(len(contents)))


def _leaves(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[dict[str, Any]]:
    for key, value in mapping.items():
        if str(key).startswith("@"):  # Flutter's metadata for a message
            continue
        if isinstance(value, dict | list):
            yield from _leaves(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}.")
        else:
            yield {"id": f"{prefix}{key}", "text": value}


def by_id(records: Iterator[Keyed]) -> Iterator[Keyed]:
    """Return the records unchanged, unless the file is one object that maps ids to sentences.

    Software localization files have that layout. Each entry then becomes a record with an ``id``.
    """
    head = list(islice(records, 2))
    only = head[0][1] if len(head) == 1 else None
    if not only or 0 in only:
        return chain(head, records)
    nested = {f"{key}." for key, value in only.items() if isinstance(value, dict)}
    entries = {key: value for key, value in only.items() if not key.startswith(tuple(nested))}
    strings = sum(isinstance(value, str) for value in only.values())
    listed = sum(len(value) for value in only.values() if isinstance(value, list))
    if listed > strings or (strings < _FEW_ROWS and not nested and any(map(names_text, entries))):
        return iter(head)
    shared = set.intersection(*map(set, entries.values())) if len(nested) == len(entries) > 1 else set()
    if any(map(names_text, shared)):
        return enumerate(({"id": key} | value for key, value in entries.items()), 1)
    # Pandas saves {column: {row: value}}.
    if shared and all(map(str.isdecimal, shared)) and any(map(names_text, entries)):
        rows = next(iter(entries.values()))
        return enumerate(({key: column.get(row) for key, column in entries.items()} for row in rows), 1)
    return enumerate(_leaves(entries), 1)


def sentences_of_keys(file: OpenFile, description: str, records: Iterator[Keyed]) -> Iterator[Sentence]:
    head = list(islice(records, SAMPLE_ROWS))
    sample = [record for _, record in head if record]
    if sample and 0 in sample[0]:  # the records are lists, and the first may be a header
        rows = ((line, record) for line, record in chain(head, records) if record is not None)
        return sentences_of_cells(file, description, ((line, [*map(as_cell, row.values())]) for line, row in rows))
    return _sentences(file, description, chain(head, records), columns_of(file.name, sample), keys_of(sample))
