"""Short hashes of a run's training sources, by which the folder alone can tell that a test set overlaps them."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fpharness.storage import atomically
from fpharness.translation.data.text import clean

_TYPE = np.dtype("<u8")


def _fingerprints(sentences: Iterable[str]) -> np.ndarray:
    """Case and spacing do not count, so a tokenized or lowercased copy of a sentence is known too."""
    spellings = (sentence.casefold().replace(" ", "").encode(errors="replace") for sentence in sentences)
    digests = (hashlib.blake2b(spelling, digest_size=_TYPE.itemsize).digest() for spelling in spellings)
    return np.fromiter(digests, f"S{_TYPE.itemsize}").view(_TYPE)


def write_fingerprints(path: Path, sentences: Iterable[str]) -> None:
    """Of clean sentences, and sorted, so that a search reads little of the file."""
    with atomically(path) as draft:
        np.unique(_fingerprints(sentences)).tofile(draft)


def count_known(path: Path, sentences: Sequence[str]) -> int:
    if not path.exists() or not (count := path.stat().st_size // _TYPE.itemsize):
        return 0
    known, asked = np.memmap(path, _TYPE, "r", shape=(count,)), _fingerprints(map(clean, sentences))
    return int((known[np.searchsorted(known, asked).clip(max=count - 1)] == asked).sum())
