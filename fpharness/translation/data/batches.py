"""Group pairs of similar length into batches, in an order that depends only on the seed and the position."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fpharness.translation.data.store import TokenStore


@dataclass(frozen=True)
class Batch:
    source: Tensor  # [B, S]
    target: Tensor  # [B, T]
    positions: Tensor  # flat indices of the non-padding labels in target[:, 1:], precomputed to avoid a GPU sync

    @classmethod
    def of(cls, store: TokenStore, pairs: np.ndarray, pinned: bool = False) -> "Batch":
        source, target = store.padded(pairs, 0), store.padded(pairs, 1)
        tensors = map(torch.from_numpy, (source, target, np.flatnonzero(target[:, 1:] != store.pad)))
        return cls(*(tensor.pin_memory() if pinned else tensor for tensor in tensors))

    def on(self, device: torch.device) -> list[Tensor]:
        """Return the arguments for the model's ``forward``, on ``device``."""
        return [tensor.to(device, non_blocking=True) for tensor in (self.source, self.target, self.positions)]


class BatchPlan:
    """Cuts ``pairs`` into batches of ``sentences`` pairs, or of at most ``tokens`` tokens.

    Each epoch shuffles the pairs of equal length among themselves, and then shuffles the batches. So every epoch has
    the same number of batches, with very little padding.
    """

    def __init__(
        self, store: TokenStore, pairs: np.ndarray, seed: int, sentences: int | None, tokens: int | None
    ) -> None:
        self.store, self._seed = store, seed
        source, target = store.lengths[pairs].T
        # Sort by target length, then by source length, alternately up and down. A batch that spans two target lengths
        # then still has similar source lengths.
        order = np.lexsort((np.where(target % 2, -source, source), target))
        self.pairs, source, target = pairs[order], source[order], target[order]
        changes = np.flatnonzero((source[1:] != source[:-1]) | (target[1:] != target[:-1])) + 1
        self._group_bounds = np.concatenate([[0], changes, [len(pairs)]])  # where each group of equal lengths starts
        if tokens is None:
            self._bounds = np.append(np.arange(0, len(pairs), sentences), len(pairs))
        else:
            self._bounds = _bounds_by_tokens(source + target, tokens)
        self._epoch = lru_cache(maxsize=1)(self._shuffle)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng, pairs = np.random.default_rng([self._seed, epoch]), self.pairs.copy()
        for start, end in zip(self._group_bounds[:-1], self._group_bounds[1:], strict=True):
            rng.shuffle(pairs[start:end])
        return pairs, rng.permutation(len(self))

    def at(self, position: int) -> np.ndarray:
        """Return the indices of the pairs in the batch at ``position``, which counts from 0 through all epochs."""
        pairs, order = self._epoch(position // len(self))
        index = order[position % len(self)]
        return pairs[self._bounds[index] : self._bounds[index + 1]].copy()

    def largest(self) -> np.ndarray:
        """Return the batch with the most tokens, padding included."""
        longest = np.maximum.reduceat(self.store.lengths[self.pairs], self._bounds[:-1])
        index = int(np.argmax(longest.sum(1) * np.diff(self._bounds)))
        return self.pairs[self._bounds[index] : self._bounds[index + 1]]

    def most_padded_tokens(self) -> int:
        """Return the padded size of the largest batch's longer side."""
        return len(pairs := self.largest()) * int(self.store.lengths[pairs].max())


def _bounds_by_tokens(sizes: np.ndarray, most: int) -> np.ndarray:
    running, bounds = np.cumsum(sizes, dtype=np.int64), [0]
    while (start := bounds[-1]) < len(sizes):
        end = np.searchsorted(running, (running[start - 1] if start else 0) + most, side="right")
        bounds.append(max(int(end), start + 1))  # a pair that is too large on its own still gets a batch
    return np.array(bounds)
