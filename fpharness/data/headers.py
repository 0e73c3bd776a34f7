"""Recognising a table's header row, and choosing its source and target columns."""

import re
from collections.abc import Sequence

from fpharness.data.text import clean
from fpharness.errors import InputError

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
    """``Source text``, ``source_sentence`` and ``en-US`` come out as ``source``, ``source`` and ``en``."""
    name = re.sub(r"^([a-z]{2})[-_][a-z]{2}$", r"\1", clean(cell).strip('"').casefold())
    return " ".join(
        word for word in re.split(r"[\s_/-]+", re.sub(r"\(.*?\)", "", name)) if word and word not in _FILLERS
    )


def _by_role(names: Sequence[str]) -> list[int] | None:
    found = [[i for i, name in enumerate(names) if _label(name) in role] for role in (_SOURCE, _TARGET)]
    return [found[0][0], found[1][0]] if all(found) else None


def _index(names: Sequence[str], wanted: str) -> int | None:
    return next((i for i, name in enumerate(names) if clean(name).casefold() == clean(wanted).casefold()), None)


def find_header(rows: Sequence[Sequence[str]], columns: Columns, forced: bool | None) -> int | None:
    """The index of the header among a table's first rows. Whatever stands above it is a title."""
    if forced is False:
        return None
    named = [column for column in columns or () if isinstance(column, str)]
    first_pair = None
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if _by_role(row) or (named and all(_index(row, name) is not None for name in named)):
            return index
        known = {_label(cell) for cell in row} & {*_LANGUAGES, *_SOURCE, *_TARGET}
        only_labels = len(known) == sum(bool(clean(cell)) for cell in row)
        if len(known) >= 2 and (
            first_pair is None or (only_labels and index <= first_pair + 2)
        ):  # a title has commas too
            return index
        if first_pair is None and sum(bool(clean(cell)) for cell in row) >= 2:
            first_pair = index
    return first_pair if forced else None


def choose_columns(name: str, header: Sequence[str] | None, filled: Sequence[int], columns: Columns) -> list[int]:
    """The source's and the target's index: those named, or called so, or after languages, or else the first two."""
    if columns is None:
        languages = [i for i, cell in enumerate(header or ()) if _label(cell) in _LANGUAGES]
        chosen = _by_role(header or ()) or list((languages if len(languages) > 1 else filled)[:2])
        if len(chosen) < 2:
            raise InputError(
                f"{name} begins with only one side. For a file to a language, use --train-src and --train-tgt."
            )
        return chosen
    chosen = []
    for column in columns:
        index = column - 1 if isinstance(column, int) else _index(header or (), column)
        if index is None or index > max(filled, default=0):
            there = ", ".join(map(clean, header)) if header else f"{max(filled, default=0) + 1} columns and no header"
            raise InputError(f"data.columns names {column!r}, but {name} has {there}.")
        chosen.append(index)
    if chosen[0] == chosen[1]:
        raise InputError("data.columns names the same column twice.")
    return chosen


class Directions:
    """Refuses files of one corpus whose columns are the same two languages in opposite orders."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], str] = {}

    def check(self, name: str, source: str, target: str) -> None:
        source, target = clean(source).casefold(), clean(target).casefold()
        if source != target and (other := self._seen.get((target, source))):
            raise InputError(
                f"{name} has {source} before {target}, and {other} has them the other way round. "
                f"Say which is the source, as in --set data.columns={source},{target}."
            )
        self._seen[source, target] = name
