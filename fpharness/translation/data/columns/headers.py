"""Tell a table's header from its first row of data.

A row is a header if it names languages, or a source and a target, or if it holds another kind of value than the rows
below. A glossary is the hard case: its first pair can be "English, Englisch", so its header needs more evidence.

Any rows above a header are a title, and are skipped. But a crawled page's language menu looks just like a header, so a
row of names counts as one only if the rows above it are not sentence pairs. If that is unclear, the user must decide.
"""

import re
from collections.abc import Container, Sequence

from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.contents import CODES, CONSTANT, NOTHING, Contents, contents_of, kind_of
from fpharness.translation.data.columns.labels import Label, label_of, names_id, names_text
from fpharness.translation.data.text import clean

_TITLE_ROWS = 8
_BODY_ROWS = 100
# A row is a header only if the weights of its two strongest labels add up to at least this.
_MIN_WEIGHT, _MIN_WEIGHT_IN_GLOSSARY = 2, 4
_NAME_WEIGHT = 3  # the weight of a language's name. "en", "source" and "target" weigh more

Rows = Sequence[Sequence[str]]


def _filled(row: Sequence[str]) -> int:
    return sum(bool(clean(cell)) for cell in row)


def _holds_names(row: Sequence[str], below: Rows, strict: bool) -> bool:
    """Return True if two cells name different languages or roles. If ``strict``, each text column needs a name."""
    labels = {i: label for i, label in enumerate(map(label_of, row)) if label}
    if len(labels) < 2:
        return False
    body = contents_of(below, len(row))
    for cell, column in zip(map(clean, row), body, strict=False):
        if column.kind in ("numbers", "URLs") and kind_of(cell) == column.kind:
            return False
    labels = {i: label for i, label in labels.items() if body[i].kind != CODES}
    if strict and any(body[i].kind is None and clean(cell) and i not in labels for i, cell in enumerate(row)):
        return False
    glossary = all(body[i].terse for i in labels) and any(body[i].cells for i in labels)

    def weight(i: int, label: Label) -> int:
        """Return the label's weight, which is raised for a word like ``it`` at the top of a glossary.

        That word is probably a language code, unless the column below holds many other words that are as short.
        """
        small = sum(len(cell) <= 3 and cell.isascii() for cell in body[i].cells) * 5 > len(body[i].cells)
        return label.weight + (glossary and label.everyday and label.weight == 1 and not small)

    weights = sorted({label[:3]: weight(i, label) for i, label in labels.items()}.values())
    return len(weights) > 1 and sum(weights[-2:]) >= (_MIN_WEIGHT_IN_GLOSSARY if glossary or strict else _MIN_WEIGHT)


def _stands_out(cell: str, column: Contents) -> bool:
    """Return True if the cell is a word, and the column below it holds something else, such as numbers."""
    if column.kind in (None, NOTHING) or not any(char.isalpha() for char in cell) or cell in column.cells:
        return False
    if column.kind in (CODES, CONSTANT):
        return (label := label_of(cell)) is None or label.language is None
    if column.kind == "ids" and all(any(map(str.isdigit, other)) for other in column.cells):
        return not any(map(str.isdigit, cell))
    return kind_of(cell) != column.kind and all(kind_of(other) == column.kind for other in column.cells)


def _unlike_the_rest(row: Sequence[str], below: Rows) -> bool:
    """Return True if the row holds other kinds of values than those below. This finds headers with unknown names."""
    cells, body = [*map(clean, row)], contents_of(below)
    if len(cells) != len(body) or any(cell.count(" ") > 3 or cell.endswith((".", "!", "?")) for cell in cells):
        return False
    if [cell for cell in cells if cell] == [*map(str, range(_filled(row)))]:  # pandas' default column names
        return body[-1].kind is None and not body[-1].terse
    if len(body) < 3 or any(kind_of(c) == b.kind == "numbers" for c, b in zip(cells, body, strict=True)):
        return False
    unnamed_index = not cells[0] and body[0].cells[:3] in (["0", "1", "2"], ["1", "2", "3"])
    return unnamed_index or any(map(_stands_out, cells, body))


def named_header(rows: Rows, columns: Sequence[int | str] | None = None) -> int | None:
    """Return the index of the row that names the languages, the roles or ``columns``.

    That row could still be data, which ``_is_header`` decides.
    """
    wanted = {clean(column).casefold() for column in columns or () if isinstance(column, str)}
    first_pair = None
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        roles = {label.role for label in map(label_of, row) if label}
        if roles >= {"source", "target"} or (wanted and wanted <= {clean(cell).casefold() for cell in row}):
            return index
        near = first_pair is None or index <= first_pair + 2  # a title with a comma looks like a pair
        if near and _holds_names(row, rows[index + 1 :][:_BODY_ROWS], strict=first_pair is not None):
            return index
        if first_pair is None and _filled(row) > 1:
            first_pair = index
    return None


def _shares_metadata(cells: Sequence[str], body: Sequence[Contents]) -> bool:
    """Return True if the row has an id, a score or a constant like those in the rows below. Digits are ignored."""
    return any(
        column.kind and re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in column.cells}
        for cell, column in zip(cells, body, strict=False)
    )


def _could_be_pair(sides: Sequence[str]) -> bool:
    """Return False for a single cell, a comment, or a key and its value, such as "Exported" and a date."""
    if len(sides) < 2:
        return False
    first, second = ((side.startswith("#"), side.endswith(":"), kind_of(side) == "numbers") for side in sides[:2])
    return first == second


def _is_header(rows: Rows, at: int, prose: Container[int]) -> bool | None:
    """Return whether the row of names at index ``at`` is a header and not a pair, or None if it could be either."""
    *above, names = ([*map(clean, row)] for row in rows[: at + 1])
    body = contents_of([row for row in rows[at + 1 :][:_BODY_ROWS] if row != rows[at]], len(names))
    named = [i for i, name in enumerate(names) if name]
    texts = [i for i in named if body[i].kind is None]
    if len(texts) > 1 and _shares_metadata(names, body):
        return False
    texts, found, like_pairs = texts if len(texts) > 1 else named, False, False
    for index, row in enumerate(above):
        sides = [row[i] for i in texts if i < len(row) and row[i]]
        if _could_be_pair(sides) and (index not in prose or at in prose):
            sentences = sum(not Contents([side], None).terse for side in sides)
            found, like_pairs = True, like_pairs or sentences > 1 or _shares_metadata(row, body)
    if not found:
        return True
    weight = max((label.weight for label in map(label_of, names) if label), default=0)
    like_pairs |= weight == _NAME_WEIGHT and all(body[i].terse for i in texts)  # the table could be a glossary
    set_apart = not any(above[-1])  # a blank row usually follows a title
    return None if like_pairs == set_apart else set_apart


def find_header(
    file: str, rows: Rows, columns: Sequence[int | str] | None, forced: bool | None, prose: Container[int] = ()
) -> int | None:
    """Return the index of the header among a table's first rows, or None. ``forced`` is ``data.header``.

    ``prose`` has the indices of rows that may be ordinary text with commas, such as the title "My corpus, version 2".
    """
    if forced is False:
        return None
    if (index := named_header(rows, columns)) is not None:
        is_header = _is_header(rows, index, prose)
        if is_header is None and not forced:
            raise SeveralChoicesError(
                f"In {file}, the row {', '.join(filter(None, map(clean, rows[index])))!r} could be a header below a "
                "title, or a pair below other pairs. Add --set data.header=true to skip it and the rows above it, or "
                "--set data.header=false to keep them all."
            )
        if is_header is not False:
            return index
    first = next((i for i, row in enumerate(rows[:_TITLE_ROWS]) if _filled(row) > 1), None)
    return first if first is not None and (forced or _unlike_the_rest(rows[first], rows[first + 1 :])) else None


def _is_side_header(cells: Sequence[str], below: Rows) -> bool:
    body = contents_of([row[: len(cells)] for row in below if _filled(row)], len(cells))
    texts = [i for i, column in enumerate(body) if column.kind is None]
    if not all(cells[i] and cells[i].count(" ") < 3 and not cells[i].endswith((".", "!", "?")) for i in texts):
        return False
    if all(cell in ("", "0") for cell in cells):  # pandas' default column name
        return bool(texts)
    if any(kind_of(cell) == column.kind == "numbers" for cell, column in zip(cells, body, strict=True)):
        return False
    if any(names_id(cell) for cell in cells) and any(map(names_text, cells)):
        return True
    if len(cells) > 1 and (not cells[0] or any(map(_stands_out, cells, body))):
        return bool(texts)
    if len(cells) > 1 and body[0].cells and body[0].numbered and not any(map(str.isdigit, cells[0])):
        return bool(texts)
    return any(names_text(cells[i]) and (body[i].punctuated or not body[i].terse or cells[i].islower()) for i in texts)


def find_side_header(rows: Rows, forced: bool | None) -> int | None:
    """Like ``find_header``, for a table that holds one language and may have a single column."""
    if forced is False:
        return None
    filled = [index for index, row in enumerate(rows[:_TITLE_ROWS]) if _filled(row)]
    first_full = [index for index in filled if _filled(rows[index]) > 1][:1]
    for index in [*filled[:1], *first_full]:
        if _is_side_header([*map(clean, rows[index])], rows[index + 1 :][:_BODY_ROWS]):
            return index
    return next(iter(first_full or filled), None) if forced else None
