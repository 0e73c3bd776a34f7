"""Batches in which each pair comes as often, in an epoch, as its corpus's weight says."""

import numpy as np

from fpharness.translation.data.batches import BatchPlan
from fpharness.translation.data.store import TokenStore


def _drawn(weights: np.ndarray, count: int, offset: float) -> np.ndarray:
    """``count`` evenly spaced draws, so that each index comes within one of its expected number of times."""
    running = np.cumsum(weights, dtype=np.float64)
    return running[:-1].searchsorted((np.arange(count) + offset) * (running[-1] / count), side="right")


class WeightedPlan(BatchPlan):
    """``weights`` has one for each pair of the store.

    The lengths in an epoch are fixed, so that all epochs have the same number of batches. Each epoch draws anew which
    of the pairs of those lengths take the places, and so a corpus with a small weight still shows all of itself.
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
        self._weights, keys = weights, self._keys(store, pairs)
        order = keys.argsort(kind="stable")
        self._candidates, self._candidate_keys = pairs[order], keys[order]
        places = _drawn(weights[self._candidates], max(1, round(float(weights[pairs].sum()))), 0.5)
        super().__init__(store, self._candidates[places], seed, sentences, tokens)

    @staticmethod
    def _keys(store: TokenStore, pairs: np.ndarray) -> np.ndarray:
        """Equal for pairs of equal lengths."""
        return store.lengths[pairs].astype(np.int64) @ [2**32, 1]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng, pairs = np.random.default_rng([self._seed, epoch]), self.pairs.copy()
        keys = self._keys(self.store, pairs[self._equals[:-1]])
        firsts, lasts = (self._candidate_keys.searchsorted(keys, side) for side in ("left", "right"))
        for start, end, first, last in zip(self._equals[:-1], self._equals[1:], firsts, lasts, strict=True):
            alike = rng.permutation(self._candidates[first:last])
            pairs[start:end] = rng.permutation(alike[_drawn(self._weights[alike], end - start, rng.random())])
        return pairs, rng.permutation(len(self))
