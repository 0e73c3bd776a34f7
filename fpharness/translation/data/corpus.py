"""Load a corpus: read its splits, drop unusable pairs, and hold out a validation set if there is none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np

from fpharness.errors import InputError, abridge
from fpharness.observer import Observer
from fpharness.translation.data.checks.findings import BITS, HARMS, marks_of
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.downloads import Locator
from fpharness.translation.data.formats import legacy
from fpharness.translation.data.formats.readers import read_sides, read_table
from fpharness.translation.data.formats.reading import Directions, Reading, Row
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.split import Split
from fpharness.translation.data.text import clean

# A run from one of these releases resumes with that release's readers. Later runs save their pairs (see kept_pairs.py),
# so this list will not grow.
EARLIER_RELEASES = (2, 1)
_PROGRESS_EVERY = 50_000


@dataclass
class Corpus:
    train: Split
    val: Split
    test: Split | None
    held_out: np.ndarray  # a mask of the pairs of ``train`` that are used for validation instead
    overlap: int  # the number of test pairs whose source is also a training source
    locator: Locator

    def training_pairs(self) -> Iterator[tuple[str, str]]:
        """Iterate over the pairs of ``train`` that are not held out."""
        return compress(self.train, ~self.held_out)

    def splits(self) -> dict[str, Split]:
        return {name: split for name, split in (("train", self.train), ("val", self.val), ("test", self.test)) if split}

    def hashes(self) -> dict[str, str]:
        return {name: split.sha256 for name, split in self.splits().items()}


def _reason_to_drop(row: Row, settings: DataSettings, training: bool) -> str | None:
    if row.fault or not (row.source and row.target):
        return row.fault or "empty"
    if len(row.source) > settings.max_chars or len(row.target) > settings.max_chars:
        return "too_long"
    if training and settings.latin1_only and max(row.source + row.target) > "\xff":
        return "not_latin1"
    return None


def _without_harms(split: Split, settings: DataSettings) -> Split:
    unwanted = [name for name in HARMS if getattr(settings, f"drop_{name}")]
    if not unwanted:
        return split
    reasons = [next((name for name in unwanted if marks & BITS[name]), None) for marks in range(2 ** len(HARMS))]
    return split.without(reasons[marks] for marks in marks_of(split).data)


def _rows(name: str, split: Split, reading: Reading, locator: Locator, release: int | None) -> Iterator[Row]:
    """Yield the rows of each of a split's files, and tell ``split`` where each file begins."""
    settings = reading.settings
    tables, sources, targets = settings.files(name)
    if settings.synthetic and not (tables or sources):
        split.begin_file(f"synthetic {name}")
        yield from (Row(line, *pair) for line, pair in enumerate(demo_corpus()[name], 1))
    for table in tables:
        split.begin_file(table)
        path = locator.locate(table)
        yield from legacy.read_table(path, settings) if release == 1 else read_table(path, reading)
    for source, target in zip(sources, targets, strict=True):
        split.begin_file(source)
        paths = locator.locate(source), locator.locate(target)
        yield from legacy.read_aligned(*paths, settings.encoding) if release == 1 else read_sides(*paths, reading)


def _fill(split: Split, name: str, rows: Iterator[Row], settings: DataSettings, observer: Observer) -> Split:
    """Add the usable rows to an empty split, and record the others as dropped."""
    count, task = 0, f"Reading the {name} pairs"
    for count, row in enumerate(rows, 1):
        if name == "test" and row.fault:
            raise InputError(
                f"{split.files[-1]}, line {row.line}: {row.fault.replace('_', ' ')}. "
                "A test set is never filtered, so fix that line."
            )
        if name != "test" and (reason := _reason_to_drop(row, settings, name == "train")):
            split.drop(row.line, reason)
        else:
            split.keep(row.line, row.source, row.target)
        if count % _PROGRESS_EVERY == 0:
            observer.progress(task, count, None)
    if count >= _PROGRESS_EVERY:
        observer.progress(task, count, count)
    if name == "train" and split:
        split = _without_harms(split, settings)
    if split.files and not split:
        dropped = f" Dropped: {'; '.join(split.describe_drops())}." if split.dropped else ""
        raise InputError(f"{abridge(split.files)} gave no usable {name} pair.{dropped}")
    return split


def _hold_out(train: Split, most: int) -> tuple[np.ndarray, Split]:
    """Choose validation pairs by a hash of the source, so that all translations of a sentence stay in one split."""
    keys = np.frombuffer(train.source_keys, np.uint32)
    distinct = np.unique(keys)
    if len(distinct) < 2:
        raise InputError("The training pairs have only one source sentence, so none can be held out. Give --val files.")
    held = keys <= distinct[min(most, max(1, len(distinct) // 20)) - 1]
    val, pairs = Split(), enumerate(train.untagged())
    for file, size in enumerate(train.sizes):
        if chosen := [(index, pair) for index, pair in islice(pairs, size) if held[index]]:
            val.begin_file(train.files[file])
            val.tags += train.tags[file : file + 1]
            for index, pair in chosen:
                val.keep(train.origin(index)[1], *pair)
    val.notes.append(f"No validation files: held out {len(val):,} pairs that share no source sentence with the rest.")
    return held, val


def _overlap(train: Split, held_out: np.ndarray, test: Split) -> int:
    test_sources = {source for source, _ in test.untagged()}
    if not np.isin(np.frombuffer(test.source_keys, np.uint32), np.frombuffer(train.source_keys, np.uint32)).any():
        return 0
    seen = {source for source, _ in compress(train.untagged(), ~held_out) if source in test_sources}
    return sum(source in seen for source, _ in test.untagged())


def load_corpus(
    settings: DataSettings, observer: Observer, release: int | None = None, kept: Mapping[str, Path] | None = None
) -> Corpus:
    """Read and check every split. The test and validation sets come first, so that a mistake in them shows at once.

    To read the files exactly as one of the ``EARLIER_RELEASES`` did, pass it as ``release``. ``kept`` maps a split's
    name to its saved pairs in the cache, which are then loaded in place of its files.
    """
    locator, directions = Locator(settings, observer), Directions()

    def load(name: str) -> Split | None:
        if kept and name in kept:
            split, (tables, sources, _) = Split.load(kept[name]), settings.files(name)
            split.files = [*tables, *sources] or split.files  # the files may have moved
        else:
            split = Split()
            reading = Reading(settings, split.notes.append, directions, as_second_release=release == 2)
            split = _fill(split, name, _rows(name, split, reading, locator, release), settings, observer)
        split.tags = [clean(tag) for tag in getattr(settings, f"{name}_tags")]
        return split or None

    test, val, train = map(load, ("test", "val", "train"))
    if train is None:
        raise InputError("There is no training data. Give --train-src and --train-tgt, or --train for one file.")
    train.weights = settings.train_weights
    held_out, val = (np.zeros(len(train), bool), val) if val else _hold_out(train, settings.holdout)
    return Corpus(train, val, test, held_out, _overlap(train, held_out, test) if test else 0, locator)
