"""Finding the level at which JSON or Parquet has its sentences: in the records, or in lists inside them."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from fpharness.translation.data.columns.choice import Columns, SeveralChoicesError
from fpharness.translation.data.columns.contents import Contents
from fpharness.translation.data.columns.labels import find_named, names_id
from fpharness.translation.data.formats.parsers.json_records import Records, fields_of
from fpharness.translation.data.formats.rows import Keyed, Reading
from fpharness.translation.data.formats.tables import SAMPLE_ROWS, columns_of

_MOST_LEVELS = 50
_JUDGED_ROWS = 200

Step = tuple[str, ...]  # the key of a list, or those of lists that run side by side


@dataclass(frozen=True)
class Level:
    steps: tuple[Step, ...]  # from a record down; none for the record itself
    columns: Columns

    @property
    def path(self) -> str:
        return ".".join(step[0] for step in self.steps if len(step) == 1 and step[0])

    @property
    def texts(self) -> list[int]:
        return [i for i, column in enumerate(self.columns.contents) if column.kind is None]

    @property
    def prose(self) -> int:
        """The number of columns that hold whole sentences, as titles and names are not."""
        return sum(self.columns.contents[i].punctuated for i in self.texts)

    @property
    def terse(self) -> bool:
        return all(self.columns.contents[i].terse and not self.columns.contents[i].punctuated for i in self.texts)

    @property
    def named_pair(self) -> list[int] | None:
        return self.columns.by_name(self.texts)

    @property
    def side_by_side(self) -> bool:
        return any(len(step) > 1 for step in self.steps)

    def names_for(self, wanted: Sequence[int | str], within: str) -> tuple[int | str, ...]:
        """``data.columns`` without the path to this level."""
        return tuple(
            name if isinstance(name, int) else name.removeprefix(f"{within}.").removeprefix(f"{self.path}.")
            for name in wanted
        )

    def holding(self, names: Sequence[int | str]) -> list[Contents]:
        """Those of these columns that the level has, and that hold single values."""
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
    """The lists' items. Where a list is missing or they differ in length, an empty record stands for each."""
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
    """Each list by itself, and then each group of lists that mostly have one length."""
    singles: dict[Step, None] = {}
    groups = Counter[Step]()
    for record in records:
        by_length: dict[int, Step] = {}
        for key, items in _lists(record).items():
            singles[(key,)] = None
            by_length[len(items)] = (*by_length.get(len(items), ()), key)
        groups.update(by_length.values())
    return [*singles, *(keys for keys, count in groups.items() if len(keys) > 1 and 2 * count >= len(records))]


def _levels(name: str, sample: list[Keyed], steps: tuple[Step, ...] = ()) -> Iterator[Level]:
    records = [record for _, record in sample if record]
    yield Level(steps, columns_of(name, records[:_JUDGED_ROWS]))
    for step in _steps(records) if all(len(step) == 1 for step in steps) else ():
        yield from _levels(name, list(islice(_descend(sample, step), SAMPLE_ROWS)), (*steps, step))


def level_of_pairs(top: Level, inner: list[Level]) -> Level:
    """Records that are pairs themselves are taken as such, whatever remarks or alternatives they hold."""
    named = [level for level in inner if level.named_pair]
    if top.named_pair:
        return top if top.prose >= 2 else _only([top, *(level for level in named if not level.terse)])
    prose = [level for level in inner if level.prose >= 2]
    if top.prose >= 2:
        return _only([level for level in prose if level.named_pair or not level.columns.names] or [top, *prose])
    candidates = named or prose
    if candidates:
        return _only([level for level in candidates if not level.terse] or candidates)
    wordy = [level for level in inner if level.prose > top.prose or (len(level.texts) == 2 and not level.terse)]
    if not wordy:
        return top
    level = _only([level for level in wordy if len(level.texts) > 1] or wordy[:1])
    if len(level.texts) < 2 or level.prose == 1:  # such as the roles and the turns of a chat
        raise level.columns.too_few(level.texts[:2], f" under {level.path!r}" if level.path else "")
    return level


def level_of_side(top: Level, inner: list[Level]) -> Level:
    if top.prose or top.columns.named_texts(top.texts):
        return top
    wordy = [level for level in inner if level.prose] or [level for level in inner if level.texts and not level.terse]
    wordy = wordy or [level for level in inner if level.texts and not top.texts]
    with_ids = [level for level in wordy if level.side_by_side and any(map(names_id, level.columns.names))]
    return _only(with_ids or wordy or [top])


def _only(levels: list[Level]) -> Level:
    """Lists that have one length by chance add nothing to what each holds by itself."""
    plain = [level for level in levels if not level.side_by_side]
    levels = plain if any(level.steps for level in plain) else levels
    if len(levels) == 1:
        return levels[0]
    options = "".join(f"\n  {level.option(level.named_pair or (level.texts * 2)[:2])}" for level in levels)
    raise SeveralChoicesError(f"{levels[0].columns.file} has sentences in several places. Add one of these:{options}")


def _level_named(levels: list[Level], wanted: Sequence[int | str], within: str) -> Level | None:
    """The level that has both columns, and text in most of them. The record's own fields come first."""
    found = [(level, level.holding(level.names_for(wanted, within))) for level in levels]
    fitting = [(level, sum(column.kind is None for column in pair)) for level, pair in found if len(pair) == 2]
    best = [level for level, texts in fitting if texts == max(texts for _, texts in fitting)]
    if not best:
        return None
    return _only(best) if best[0].steps else best[0]


def unnest(
    name: str, found: Records, reading: Reading, choose: Callable[[Level, list[Level]], Level]
) -> tuple[Records, Reading]:
    """The records of the level that ``data.columns`` names or ``choose`` picks, and how to read them."""
    head = list(islice(found.records, SAMPLE_ROWS))
    records: Iterator[Keyed] = chain(head, found.records)
    wanted, within = reading.settings.columns, found.within
    if reading.as_second_release or not (within or any(record and _lists(record) for _, record in head)):
        return Records(found.description, records), reading
    level, *inner = islice(_levels(name, head), _MOST_LEVELS)
    if wanted and (named := _level_named([level, *inner], wanted, within)):
        level = named
        reading = reading.changed(columns=named.names_for(wanted, within))
    else:
        level = choose(level, inner)
    for step in level.steps:
        records = _descend(records, step)
    place = f", from the lists under {level.path!r}" if level.path else ""
    return Records(found.description + place, records), reading
