"""Reading and checking a corpus. The kept pairs go to a temporary file, so memory hardly grows with their number."""

import hashlib
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpharness.data import legacy
from fpharness.data.demo import demo_corpus
from fpharness.data.downloads import Locator
from fpharness.data.readers import read_aligned, read_table
from fpharness.data.rows import Directions, Row
from fpharness.data.settings import DataSettings
from fpharness.errors import InputError, abridge
from fpharness.observer import Observer
from fpharness.storage import cache_folder

LINES_SHOWN = 20  # for each reason and file
_PROGRESS_EVERY = 50_000


class Split:
    """The kept pairs of one split, where each came from, and what was dropped."""

    def __init__(self) -> None:
        self._spool = tempfile.TemporaryFile(dir=cache_folder("spool"))  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._hash = hashlib.sha256()
        self._words = (Counter[int](), Counter[int]())
        self._starts: list[int] = []  # the index of each file's first pair
        self._lines = array("I")
        self.files: list[str] = []
        self.source_keys = array("I")  # equal for equal source sentences
        self.dropped: Counter[str] = Counter()
        self.dropped_lines: dict[str, dict[str, list[int]]] = {}
        self.notes: list[str] = []

    def begin_file(self, name: str) -> None:
        self.files.append(name)
        self._starts.append(len(self))

    def keep(self, line: int, source: str, target: str) -> None:
        record = f"{source}\t{target}\n".encode()
        self._spool.write(record)
        self._hash.update(record)
        self._lines.append(line)
        self.source_keys.append(zlib.crc32(source.casefold().encode()))
        self._words[0][source.count(" ") + bool(source)] += 1
        self._words[1][target.count(" ") + bool(target)] += 1

    def drop(self, line: int, reason: str) -> None:
        self.dropped[reason] += 1
        lines = self.dropped_lines.setdefault(reason, {}).setdefault(self.files[-1], [])
        if len(lines) < LINES_SHOWN:
            lines.append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        self._spool.seek(0)
        for record in self._spool:
            source, target = record[:-1].decode().split("\t")
            yield source, target

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def origin(self, index: int) -> tuple[str, int]:
        """The file and the line of a kept pair."""
        return self.files[bisect_right(self._starts, index) - 1], self._lines[index]

    def describe_drops(self) -> list[str]:
        return [
            f"{self.dropped[reason]:,} {reason.replace('_', ' ')} ("
            + "; ".join(f"{name}, line {', '.join(map(str, lines[:5]))}" for name, lines in files.items())
            + (", ...)" if any(len(lines) > 5 for lines in files.values()) else ")")
            for reason, files in self.dropped_lines.items()
        ]

    def report(self) -> dict[str, Any]:
        return {
            "files": self.files,
            "pairs": len(self) + self.dropped.total(),
            "kept": len(self),
            "dropped": dict(self.dropped),
            "dropped_lines": self.dropped_lines,
            "sha256": self.sha256,
            "words": dict(zip(("source", "target"), map(_statistics, self._words), strict=True)),
            "notes": self.notes,
        }


def _statistics(counts: Counter[int]) -> dict[str, float]:
    lengths = sorted(counts)
    running = np.cumsum([counts[length] for length in lengths])
    median, p99 = (lengths[int(np.searchsorted(running, share * running[-1]))] for share in (0.5, 0.99))
    mean = sum(length * count for length, count in counts.items()) / counts.total()
    return {"min": lengths[0], "mean": round(mean, 2), "median": median, "p99": p99, "max": lengths[-1]}


@dataclass
class Corpus:
    train: Split
    val: Split
    test: Split | None
    held_out: np.ndarray  # for each pair of ``train``, whether it went to ``val`` instead
    overlap: int  # test pairs whose source sentence is among the training sentences
    download_hashes: dict[str, str]

    def splits(self) -> dict[str, Split]:
        return {name: split for name, split in (("train", self.train), ("val", self.val), ("test", self.test)) if split}

    def hashes(self) -> dict[str, str]:
        return {name: split.sha256 for name, split in self.splits().items()}

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"train": None, "val": None, "test": None}
        report |= {name: split.report() for name, split in self.splits().items()}
        report["train"]["held_out"] = int(self.held_out.sum())
        return report | {"overlap": self.overlap}


def _reason_to_drop(row: Row, settings: DataSettings, training: bool) -> str | None:
    if row.fault or not (row.source and row.target):
        return row.fault or "empty"
    if max(len(row.source), len(row.target)) > settings.max_chars:
        return "too_long"
    if training and settings.latin1_only and max(row.source + row.target) > "\xff":
        return "not_latin1"
    return None


class _Sources:
    """Reads the files that a recipe names."""

    def __init__(self, settings: DataSettings, observer: Observer, as_first_release: bool) -> None:
        self.locator = Locator(settings, observer)
        self._settings, self._directions, self._as_first_release = settings, Directions(), as_first_release

    def rows(self, name: str, split: Split) -> Iterator[Row]:
        settings, locate, note = self._settings, self.locator.locate, split.notes.append
        tables, sources, targets = settings.files(name)
        if settings.synthetic and not (tables or sources):
            split.begin_file(f"synthetic {name}")
            yield from (Row(line, *pair) for line, pair in enumerate(demo_corpus()[name], 1))
        for table in tables:
            split.begin_file(table)
            if self._as_first_release:
                yield from legacy.read_table(locate(table), settings)
            else:
                yield from read_table(locate(table), settings, note, self._directions)
        for source, target in zip(sources, targets, strict=True):
            split.begin_file(source)
            if self._as_first_release:
                yield from legacy.read_aligned(locate(source), locate(target), settings.encoding)
            else:
                yield from read_aligned(locate(source), locate(target), settings.encoding, note=note)


def _read_split(name: str, settings: DataSettings, sources: _Sources, observer: Observer) -> Split | None:
    split, count, task = Split(), 0, f"Reading the {name} pairs"
    for count, row in enumerate(sources.rows(name, split), 1):
        if name == "test" and row.fault:
            raise InputError(
                f"{split.files[-1]}, line {row.line}: {row.fault.replace('_', ' ')}. "
                "A test set is never filtered, so mend that line."
            )
        if name != "test" and (reason := _reason_to_drop(row, settings, name == "train")):
            split.drop(row.line, reason)
        else:
            split.keep(row.line, row.source, row.target)
        if count % _PROGRESS_EVERY == 0:
            observer.progress(task, count, None)
    if count >= _PROGRESS_EVERY:
        observer.progress(task, count, count)
    if split.files and not split:
        dropped = f" Dropped: {'; '.join(split.describe_drops())}." if split.dropped else ""
        raise InputError(f"{abridge(split.files)} gave no usable {name} pair.{dropped}")
    return split or None


def _hold_out(train: Split, most: int) -> tuple[np.ndarray, Split]:
    """Choose validation pairs by a hash of the source, so that all translations of a sentence go the same way."""
    keys = np.frombuffer(train.source_keys, np.uint32)
    distinct = np.unique(keys)
    if len(distinct) < 2:
        raise InputError("The training pairs have only one source sentence, so none can be held out. Give --val files.")
    held = keys <= distinct[min(most, max(1, len(distinct) // 20)) - 1]
    val = Split()
    for index, (pair, chosen) in enumerate(zip(train, held, strict=True)):
        if chosen:
            name, line = train.origin(index)
            if val.files[-1:] != [name]:
                val.begin_file(name)
            val.keep(line, *pair)
    val.notes.append(f"No validation files: held out {len(val):,} pairs that share no source sentence with the rest.")
    return held, val


def _overlap(train: Split, held_out: np.ndarray, test: Split) -> int:
    suspects: Container[str] = {source for source, _ in test}
    if not np.isin(np.frombuffer(test.source_keys, np.uint32), np.frombuffer(train.source_keys, np.uint32)).any():
        return 0
    seen = {source for (source, _), held in zip(train, held_out, strict=True) if source in suspects and not held}
    return sum(source in seen for source, _ in test)


def load_corpus(settings: DataSettings, observer: Observer, as_first_release: bool = False) -> Corpus:
    """Read and check every split. The small ones come first, so that a mistake in them shows at once."""
    sources = _Sources(settings, observer, as_first_release)
    test, val, train = (_read_split(name, settings, sources, observer) for name in ("test", "val", "train"))
    if train is None:
        raise InputError("There is no training data. Give --train-src and --train-tgt, or --train for one file.")
    held_out, val = (np.zeros(len(train), bool), val) if val else _hold_out(train, settings.holdout)
    return Corpus(train, val, test, held_out, _overlap(train, held_out, test) if test else 0, sources.locator.hashes)
