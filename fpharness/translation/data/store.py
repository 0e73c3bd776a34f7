"""Tokenize a split once into the cache, and memory-map its token ids."""

import hashlib
from itertools import chain
from pathlib import Path

import numpy as np

from fpharness.observer import Observer
from fpharness.translation.data.cache import cached
from fpharness.translation.data.split import Split
from fpharness.translation.data.tokenizers.base import BaseTokenizer


class TokenStore:
    """The token ids of a split, concatenated: pair 0's source, its target, pair 1's source, and so on."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, pad: int) -> None:
        self._ids, self.pad = ids, pad
        self.lengths = lengths.reshape(-1, 2)  # [pair, side]
        self._ends = np.cumsum(self.lengths.sum(1, dtype=np.int32), dtype=np.int64)

    @classmethod
    def of(cls, sentences: list[list[int]], pad: int) -> "TokenStore":
        return cls(np.concatenate(sentences), np.array([*map(len, sentences)], np.int32), pad)

    def padded(self, pairs: np.ndarray, side: int) -> np.ndarray:
        """Return the sources (side 0) or targets (side 1) of these pairs as a padded matrix."""
        lengths = self.lengths[pairs, side]
        starts = self._ends[pairs] - self.lengths[pairs, side:].sum(1)
        steps = np.arange(lengths.max())
        inside = steps < lengths[:, None]
        matrix = np.full(inside.shape, self.pad, np.int64)
        matrix[inside] = self._ids[(starts[:, None] + steps)[inside]]
        return matrix


def open_store(split: Split, tokenizer: BaseTokenizer, observer: Observer) -> TokenStore:
    key = hashlib.sha256(f"{split.sha256} {tokenizer.source_prefix!r} ".encode() + tokenizer.identity).hexdigest()[:32]
    dtype = np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)

    def write(draft: Path) -> None:
        draft.mkdir()
        with (draft / "ids").open("wb") as ids, (draft / "lengths").open("wb") as lengths:
            for sentences in map(tokenizer.encode_pairs, split.chunks("Tokenizing", observer)):
                ids.write(np.fromiter(chain.from_iterable(sentences), dtype).tobytes())
                lengths.write(np.fromiter(map(len, sentences), np.int32).tobytes())

    folder = cached("tokens", key, write, observer)
    lengths = np.fromfile(folder / "lengths", np.int32)
    return TokenStore(np.memmap(folder / "ids", dtype, "r"), lengths, tokenizer.vocabulary.pad)
