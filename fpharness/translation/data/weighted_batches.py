"""Build batches in which each pair appears as many times per epoch, on average, as its corpus's weight says."""

from itertools import pairwise

import numpy as np

from fpharness.translation.data.batches import BatchPlan
from fpharness.translation.data.store import TokenStore


def _systematic_sample(weights: np.ndarray, count: int, offset: float) -> np.ndarray:
    """Draw ``count`` indices by systematic sampling, so that each appears within one of its expected count."""
    running = np.cumsum(weights, dtype=np.float64)
    return running[:-1].searchsorted((np.arange(count) + offset) * (running[-1] / count), side="right")


class WeightedPlan(BatchPlan):
    """A batch plan that samples pairs by ``weights``, which has one entry for each pair in the store.

    The lengths in an epoch are fixed, so that all epochs have the same number of batches. Each epoch draws new pairs of
    those lengths, so a corpus with a small weight is still seen in full over time.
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
            pairs[start:end] = rng.permutation(
                alike[_systematic_sample(self._weights[alike], end - start, rng.random())]
            )
        return pairs, rng.permutation(len(self))
