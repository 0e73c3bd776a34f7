"""The pairs of one split. They go to a temporary file, so memory hardly grows with their number."""

import hashlib
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fpharness.storage import cache_folder

LINES_SHOWN = 20  # for each reason and file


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
