"""Hold the pairs of one split in a temporary file, so that memory hardly grows with the corpus."""

import hashlib
import json
import shutil
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
from xopen import xopen

from fpharness.observer import Observer
from fpharness.storage import cache_folder, write_json
from fpharness.translation.data.settings import SPLITS
from fpharness.translation.data.text import BLOCK_BYTES

LINES_SHOWN = 20  # for each file and each reason to drop a pair, we keep this many line numbers
_LINES_IN_A_MESSAGE = 5
_PAIRS_AT_ONCE = 5000

Lines = dict[str, list[int]]  # line numbers, by file name


def describe_lines(lines: Lines) -> str:
    shown = (f"{name}, line {', '.join(map(str, numbers[:_LINES_IN_A_MESSAGE]))}" for name, numbers in lines.items())
    return "; ".join(shown) + (", ..." if any(len(numbers) > _LINES_IN_A_MESSAGE for numbers in lines.values()) else "")


def sides_of(block: str) -> tuple[list[str], list[str]]:
    """Return the sources and the targets of a block from ``Split.blocks``."""
    cells = block.replace("\t", "\n").split("\n")
    return cells[:-1:2], cells[1::2]


class Split:
    """A split's pairs, the file and line of each, and what was dropped. Add all pairs before reading any."""

    def __init__(self) -> None:
        self._spool = tempfile.TemporaryFile(dir=cache_folder("spool"))  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._starts: list[int] = []  # the index of each file's first pair
        self._lines = array("I")
        self.files: list[str] = []
        self.tags: list[str] = []  # for each file, the tag that goes before its sources; empty if there are no tags
        self.weights: tuple[float, ...] = ()  # for each file, its weight in training; empty if there are no weights
        self.dropped: Counter[str] = Counter()
        self.dropped_lines: dict[str, Lines] = {}
        self.notes: list[str] = []

    def begin_file(self, name: str) -> None:
        self.files.append(name)
        self._starts.append(len(self))

    def keep(self, line: int, source: str, target: str) -> None:
        self._spool.write(f"{source}\t{target}\n".encode())
        self._lines.append(line)

    def drop(self, line: int, reason: str) -> None:
        self.dropped[reason] += 1
        lines = self.dropped_lines.setdefault(reason, {}).setdefault(self.files[-1], [])
        if len(lines) < LINES_SHOWN:
            lines.append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Iterate over the pairs as the model sees them, with their tags."""
        pairs = self.untagged()
        if not any(self.tags):
            return pairs
        sized = zip(self.tags, self.sizes, strict=True)
        return ((f"{tag} {source}".strip(), target) for tag, size in sized for source, target in islice(pairs, size))

    def chunks(self, task: str, observer: Observer) -> Iterator[list[tuple[str, str]]]:
        """Yield the tagged pairs in chunks. If there is more than one chunk, report the progress of ``task``."""
        pairs = iter(self)
        for start in range(0, len(self), _PAIRS_AT_ONCE):
            yield [*islice(pairs, _PAIRS_AT_ONCE)]
            if len(self) > _PAIRS_AT_ONCE:
                observer.progress(task, min(start + _PAIRS_AT_ONCE, len(self)), len(self))

    def blocks(self) -> Iterator[str]:
        """Yield the untagged pairs in large strings of whole lines, each line with a tab between its sides."""
        position = self._spool.seek(0)
        while block := self._spool.read(BLOCK_BYTES) + self._spool.readline():
            position += len(block)
            yield block.decode()
            self._spool.seek(position)  # another iterator may have moved the file position

    def untagged(self) -> Iterator[tuple[str, str]]:
        return chain.from_iterable(zip(*sides_of(block), strict=True) for block in self.blocks())

    @cached_property
    def source_keys(self) -> array:
        """A hash of each pair's source sentence, ignoring case."""
        keys = array("I")
        for block in self.blocks():
            keys.extend([zlib.crc32(source.casefold().encode()) for source in sides_of(block)[0]])
        return keys

    def words(self) -> tuple[Counter[int], Counter[int]]:
        """Return a histogram of the sentence lengths in words, for each side."""
        counts = Counter[int](), Counter[int]()
        for block in self.blocks():
            for count, side in zip(counts, sides_of(block), strict=True):
                count.update([text.count(" ") + 1 if text else 0 for text in side])
        return counts

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.encode())
        if any(self.tags):
            digest.update(repr([*zip(self.tags, self.sizes, strict=True)]).encode())
        return digest.hexdigest()

    @property
    def sizes(self) -> list[int]:
        """The number of pairs that were kept from each file."""
        return [end - start for start, end in pairwise([*self._starts, len(self)])]

    def origin(self, index: int) -> tuple[str, int]:
        """Return the file and the line that a pair came from."""
        return self.files[bisect_right(self._starts, index) - 1], self._lines[index]

    def lines_of(self, indices: np.ndarray) -> Lines:
        """Return the line numbers of these pairs in ascending order, by file."""
        lines: Lines = {}
        for name, line in map(self.origin, sorted(indices.tolist())):
            lines.setdefault(name, []).append(line)
        return lines

    @property
    def synthetic(self) -> bool:
        return self.files[0] in (f"synthetic {name}" for name in SPLITS)

    def describe_drops(self) -> list[str]:
        return [
            f"{self.dropped[reason]:,} {reason.replace('_', ' ')} ({describe_lines(lines)})"
            for reason, lines in self.dropped_lines.items()
        ]

    def describe_corpora(self, name: str) -> Iterator[str]:
        """If the split has weights or tags, yield a sentence about each file, with its size, weight and tag."""
        for index, (file, size) in enumerate(zip(self.files, self.sizes, strict=True)):
            facts = [f"weight {weight:g}" for weight in self.weights[index : index + 1]]
            facts += [f"tag {tag}" if tag else "no tag" for tag in self.tags[index : index + 1]]
            if facts:
                yield f"{file}: {size:,} {name} pairs, {', '.join(facts)}."

    def save(self, folder: Path) -> None:
        """Write the split, except for its tags and weights, into a new folder."""
        folder.mkdir()
        self._spool.seek(0)
        with xopen(folder / "pairs.tsv.gz", "wb", compresslevel=1, threads=0) as file:
            shutil.copyfileobj(self._spool, file)
        np.asarray(self._lines, "<u4").tofile(folder / "lines")
        facts = {"files": self.files, "starts": self._starts, "notes": self.notes}
        write_json(folder / "split.json", facts | {"dropped": self.dropped, "dropped_lines": self.dropped_lines})

    @classmethod
    def load(cls, folder: Path) -> "Split":
        split, facts = cls(), json.loads((folder / "split.json").read_bytes())
        with xopen(folder / "pairs.tsv.gz", "rb", threads=0) as file:
            shutil.copyfileobj(file, split._spool)
        split._lines.frombytes(np.fromfile(folder / "lines", "<u4").astype(np.uintc).tobytes())
        split.files, split._starts, split.notes = facts["files"], facts["starts"], facts["notes"]
        split.dropped, split.dropped_lines = Counter(facts["dropped"]), facts["dropped_lines"]
        return split

    def without(self, reasons: Iterable[str | None]) -> "Split":
        """Return a copy without some pairs. ``reasons`` has, for each pair, the reason to drop it or None."""
        rest = Split()
        rest.dropped, rest.dropped_lines, rest.notes = self.dropped, self.dropped_lines, self.notes
        rest.tags, pairs = self.tags, zip(self._lines, self.untagged(), reasons, strict=True)
        for name, size in zip(self.files, self.sizes, strict=True):
            rest.begin_file(name)
            for line, pair, reason in islice(pairs, size):
                if reason:
                    rest.drop(line, reason)
                else:
                    rest.keep(line, *pair)
        return rest
