"""Find the sentences in nested JSON or Parquet records.

The sentences may be fields of the records, or be inside lists at any depth. We call each such place a *level*. We
sample every level as if it were a table, and choose the one whose columns look most like sentences. If several are
equally good, the user gets an error that lists them.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from fpharness.translation.data.columns.choice import Columns, SeveralChoicesError
from fpharness.translation.data.columns.contents import Contents
from fpharness.translation.data.columns.labels import find_named, names_id
from fpharness.translation.data.formats.parsers.json_records import Records, fields_of
from fpharness.translation.data.formats.reading import Keyed, OpenFile
from fpharness.translation.data.formats.tables import SAMPLE_ROWS, columns_of, without_varying_keys

_MAX_LEVELS = 50
_ROWS_PER_LEVEL = 200

Step = tuple[str, ...]  # the key of one list, or the keys of parallel lists that are zipped together


@dataclass(frozen=True)
class Level:
    steps: tuple[Step, ...]  # the path from a record to this level; empty for the record itself
    columns: Columns

    @property
    def path(self) -> str:
        return ".".join(step[0] for step in self.steps if len(step) == 1 and step[0])

    @property
    def texts(self) -> list[int]:
        """The indices of the columns that hold text."""
        return [i for i, column in enumerate(self.columns.contents) if column.kind is None]

    @property
    def sentence_columns(self) -> int:
        """The number of columns that hold whole sentences, as opposed to titles or names."""
        return sum(self.columns.contents[i].punctuated for i in self.texts)

    @property
    def terse(self) -> bool:
        return all(self.columns.contents[i].terse and not self.columns.contents[i].punctuated for i in self.texts)

    @property
    def named_pair(self) -> list[int] | None:
        return self.columns.by_name(self.texts)

    @property
    def is_zipped(self) -> bool:
        return any(len(step) > 1 for step in self.steps)

    def names_for(self, wanted: Sequence[int | str], within: str) -> tuple[int | str, ...]:
        """Return the names in ``data.columns`` without the path to this level."""
        return tuple(
            name if isinstance(name, int) else name.removeprefix(f"{within}.").removeprefix(f"{self.path}.")
            for name in wanted
        )

    def columns_named(self, names: Sequence[int | str]) -> list[Contents]:
        """Return the named columns that exist at this level and do not hold lists or objects."""
        places = ([name - 1] if isinstance(name, int) else find_named(self.columns.names, name)[:1] for name in names)
        found = (self.columns.contents[i] for i in chain.from_iterable(places) if i < len(self.columns.contents))
        return [column for column in found if not column.nested]

    def option(self, pair: Sequence[int]) -> str:
        prefix = f"{self.path}." if self.path else ""
        names = [prefix + self.columns.names[i] if self.columns.names else str(i + 1) for i in pair]
        return "--set " + shlex.quote(f"data.columns={','.join(names)}")


def _lists(record: Mapping[Any, Any]) -> dict[str, list[Any]]:
    if 0 in record:  # the record is itself a list
        items = list(record.values())
        return {"": items} if all(isinstance(item, dict | list) for item in items) else {}
    return {key: value for key, value in record.items() if isinstance(value, list)}


def _descend(records: Iterable[Keyed], step: Step) -> Iterator[Keyed]:
    """Yield the items of the lists at ``step``. Lists that are missing or differ in length yield empty records."""
    for number, record in records:
        if record is None:
            continue
        found = _lists(record)
        lists = [found.get(key, []) for key in step]
        if not found.keys() >= set(step) or len(set(map(len, lists))) > 1:
            yield from [(number, {})] * max(1, *map(len, lists))
        elif len(step) == 1:
            yield from ((number, fields_of(item)) for item in lists[0])
        else:
            yield from ((number, fields_of(dict(zip(step, row, strict=True)))) for row in zip(*lists, strict=True))


def _steps(records: Sequence[Mapping[Any, Any]]) -> list[Step]:
    """Return the ways to descend: into each list, and into each group of lists that usually have equal lengths."""
    singles: dict[Step, None] = {}
    groups = Counter[Step]()
    for record in without_varying_keys(records):
        by_length: dict[int, Step] = {}
        for key, items in _lists(record).items():
            singles[(key,)] = None
            by_length[len(items)] = (*by_length.get(len(items), ()), key)
        groups.update(by_length.values())
    return [*singles, *(keys for keys, count in groups.items() if len(keys) > 1 and 2 * count >= len(records))]


def _levels(name: str, sample: list[Keyed], steps: tuple[Step, ...] = ()) -> Iterator[Level]:
    records = [record for _, record in sample if record]
    yield Level(steps, columns_of(name, records[:_ROWS_PER_LEVEL]))
    for step in _steps(records) if all(len(step) == 1 for step in steps) else ():
        yield from _levels(name, list(islice(_descend(sample, step), SAMPLE_ROWS)), (*steps, step))


def level_of_pairs(top: Level, inner: list[Level]) -> Level:
    """Choose the level that holds the pairs. If the records are pairs themselves, any lists in them are ignored."""
    named = [level for level in inner if level.named_pair]
    if top.named_pair:
        return top if top.sentence_columns >= 2 else _require_one([top, *(level for level in named if not level.terse)])
    with_pairs = [level for level in inner if level.sentence_columns >= 2]
    if top.sentence_columns >= 2:
        preferred = [level for level in with_pairs if level.named_pair or not level.columns.names]
        return _require_one(preferred or [top, *with_pairs])
    candidates = named or with_pairs
    if candidates:
        return _require_one([level for level in candidates if not level.terse] or candidates)
    with_text = [
        level
        for level in inner
        if level.sentence_columns > top.sentence_columns or (len(level.texts) == 2 and not level.terse)
    ]
    if not with_text:
        return top
    level = _require_one([level for level in with_text if len(level.texts) > 1] or with_text[:1])
    if len(level.texts) < 2 or level.sentence_columns == 1:  # such as the roles and the turns of a chat
        raise level.columns.too_few(level.texts[:2], f" under {level.path!r}" if level.path else "")
    return level


def level_of_side(top: Level, inner: list[Level]) -> Level:
    """Choose the level that holds the sentences of a file with one language."""
    if top.sentence_columns or top.columns.named_texts(top.texts):
        return top
    with_text = [level for level in inner if level.sentence_columns]
    with_text = with_text or [level for level in inner if level.texts and not level.terse]
    with_text = with_text or [level for level in inner if level.texts and not top.texts]
    with_ids = [level for level in with_text if level.is_zipped and any(map(names_id, level.columns.names))]
    return _require_one(with_ids or with_text or [top])


def _require_one(levels: list[Level]) -> Level:
    """Return the only candidate, or raise an error that lists them.

    Prefer a single list to zipped lists, because lists can have equal lengths by chance.
    """
    plain = [level for level in levels if not level.is_zipped]
    levels = plain if any(level.steps for level in plain) else levels
    if len(levels) == 1:
        return levels[0]
    options = "".join(f"\n  {level.option(level.named_pair or (level.texts * 2)[:2])}" for level in levels)
    raise SeveralChoicesError(f"{levels[0].columns.file} has sentences in several places. Add one of these:{options}")


def _level_named(levels: list[Level], wanted: Sequence[int | str], within: str) -> Level | None:
    """Return the level that has both wanted columns, preferring columns of text and then the records' own fields."""
    found = [(level, level.columns_named(level.names_for(wanted, within))) for level in levels]
    matches = [(level, sum(column.kind is None for column in pair)) for level, pair in found if len(pair) == 2]
    best = [level for level, texts in matches if texts == max(texts for _, texts in matches)]
    if not best:
        return None
    return _require_one(best) if best[0].steps else best[0]


def unnest(
    file: OpenFile, found: Records, choose: Callable[[Level, list[Level]], Level]
) -> tuple[OpenFile, str, Iterator[Keyed]]:
    """Descend to the level that ``data.columns`` names, or else to the one that ``choose`` picks.

    Return the file, a description for the user, and that level's records. In the returned file's settings, the names in
    ``data.columns`` are relative to that level.
    """
    head = list(islice(found.records, SAMPLE_ROWS))
    records: Iterator[Keyed] = chain(head, found.records)
    wanted, within = file.settings.columns, found.within
    if file.reading.as_second_release or not (within or any(record and _lists(record) for _, record in head)):
        return file, found.description, records
    level, *inner = islice(_levels(file.name, head), _MAX_LEVELS)
    if wanted and (named := _level_named([level, *inner], wanted, within)):
        level = named
        file = replace(file, reading=file.reading.changed(columns=named.names_for(wanted, within)))
    else:
        level = choose(level, inner)
    for step in level.steps:
        records = _descend(records, step)
    place = f", from the lists under {level.path!r}" if level.path else ""
    return file, found.description + place, records
