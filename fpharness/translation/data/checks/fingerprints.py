"""Store short hashes of a run's training sources, so that overlap with a test set can be found without the corpus."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fpharness.storage import atomically
from fpharness.translation.data.text import clean

_TYPE = np.dtype("<u8")


def _fingerprints(sentences: Iterable[str]) -> np.ndarray:
    """Hash each sentence without its case and spaces, so that a tokenized or lowercased copy matches too."""
    spellings = (sentence.casefold().replace(" ", "").encode(errors="replace") for sentence in sentences)
    digests = (hashlib.blake2b(spelling, digest_size=_TYPE.itemsize).digest() for spelling in spellings)
    return np.fromiter(digests, f"S{_TYPE.itemsize}").view(_TYPE)


def write_fingerprints(path: Path, sentences: Iterable[str]) -> None:
    """Write the hashes of cleaned sentences. They are sorted, so that a lookup reads little of the file."""
    with atomically(path) as draft:
        np.unique(_fingerprints(sentences)).tofile(draft)


def count_known(path: Path, sentences: Sequence[str]) -> int:
    if not path.exists() or not (count := path.stat().st_size // _TYPE.itemsize):
        return 0
    known, asked = np.memmap(path, _TYPE, "r", shape=(count,)), _fingerprints(map(clean, sentences))
    return int((known[np.searchsorted(known, asked).clip(max=count - 1)] == asked).sum())
