"""Group pairs of similar length into batches, in an order that depends only on the seed and the position."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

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
        for start, end in pairwise(self._group_bounds):
            rng.shuffle(pairs[start:end])
        return pairs, rng.permutation(len(self))

    def at(self, position: int) -> np.ndarray:
        """Return the indices of the pairs in one batch. ``position`` counts batches from 0, across all epochs."""
        pairs, order = self._epoch(position // len(self))
        index = order[position % len(self)]
        return pairs[self._bounds[index] : self._bounds[index + 1]].copy()

    def largest(self) -> np.ndarray:
        """Return the batch with the most tokens, padding included."""
        longest = np.maximum.reduceat(self.store.lengths[self.pairs], self._bounds[:-1])
        index = int(np.argmax(longest.sum(1) * np.diff(self._bounds)))
        return self.pairs[self._bounds[index] : self._bounds[index + 1]]

    def most_padded_tokens(self) -> int:
        """Return the number of tokens, padding included, on the longer side of the largest batch."""
        return len(pairs := self.largest()) * int(self.store.lengths[pairs].max())


def _bounds_by_tokens(sizes: np.ndarray, most: int) -> np.ndarray:
    running, bounds = np.cumsum(sizes, dtype=np.int64), [0]
    while (start := bounds[-1]) < len(sizes):
        end = np.searchsorted(running, (running[start - 1] if start else 0) + most, side="right")
        bounds.append(max(int(end), start + 1))  # a pair that is too large on its own still gets a batch
    return np.array(bounds)


def _systematic_sample(weights: np.ndarray, count: int, offset: float) -> np.ndarray:
    """Draw ``count`` indices by systematic sampling. An index that is expected 2.3 times is drawn 2 or 3 times."""
    running = np.cumsum(weights, dtype=np.float64)
    return running[:-1].searchsorted((np.arange(count) + offset) * (running[-1] / count), side="right")


class WeightedPlan(BatchPlan):
    """A batch plan that samples pairs by ``weights``, which has one entry for each pair in the store.

    Every epoch has the same number of pairs of each length, and so the same number of batches. Each epoch draws new
    pairs of those lengths, so even a corpus with a small weight is eventually seen in full.
    """

    def __init__(
        self,
        store: TokenStore,
        pairs: np.ndarray,
        weights: np.ndarray,
        seed: int,
        sentences: int | None,
        tokens: int | None,
    ) -> None:
        self._weights, keys = weights, self._length_keys(store, pairs)
        order = keys.argsort(kind="stable")
        self._candidates, self._candidate_keys = pairs[order], keys[order]
        places = _systematic_sample(weights[self._candidates], max(1, round(float(weights[pairs].sum()))), 0.5)
        super().__init__(store, self._candidates[places], seed, sentences, tokens)

    @staticmethod
    def _length_keys(store: TokenStore, pairs: np.ndarray) -> np.ndarray:
        """Return one integer per pair that encodes its source and target lengths."""
        return store.lengths[pairs].astype(np.int64) @ [2**32, 1]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng, pairs = np.random.default_rng([self._seed, epoch]), self.pairs.copy()
        keys = self._length_keys(self.store, pairs[self._group_bounds[:-1]])
        firsts, lasts = (self._candidate_keys.searchsorted(keys, side) for side in ("left", "right"))
        for (start, end), first, last in zip(pairwise(self._group_bounds), firsts, lasts, strict=True):
            alike = rng.permutation(self._candidates[first:last])
            drawn = _systematic_sample(self._weights[alike], end - start, rng.random())
            pairs[start:end] = rng.permutation(alike[drawn])
        return pairs, rng.permutation(len(self))
