"""Every interval: for a mean over seeds, and for a held-out loss, given the noise of seeds and of sentences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

ERROR_BUDGET = 0.05
CONFIDENCE = 0.95  # of the two-sided intervals, for BLEU and for speed
LEAST_SEEDS = 3
_FIRST_LOOK, _DECAY = 0.03, 2.1


@cache
def t_quantile(degrees: int, error: float) -> float:
    """The value that Student's t exceeds with that chance.

    With t = sqrt(degrees) tan(a), the density of a is cos(a)^(degrees - 1), which is summed from the far end.
    """
    angles = np.linspace(min(math.pi / 2, 12 / math.sqrt(degrees)), 0, 2**17)
    beyond = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(2 * error * beyond[-1], beyond, angles[1:]))


def half_width(seed_deviation: Any, seeds: int, error: float = (1 - CONFIDENCE) / 2, sample_part: Any = 0.0) -> Any:
    """Of a mean over seeds, with ``error`` beyond each end. ``sample_part`` is the same for the choice of sentences.

    Banerjee's (1961) sum of the two keeps its level however they compare.
    """
    return np.hypot(t_quantile(seeds - 1, error) * seed_deviation / math.sqrt(seeds), sample_part)


class Difference(Protocol):
    @property
    def seeds(self) -> int: ...

    def half_width(self, seeds: int) -> Any: ...


def seeds_to_settle(difference: Difference, room: float, most: int) -> int | None:
    """The fewest with which its half width would be under ``room``, if the figures held."""
    return next((seeds for seeds in range(difference.seeds + 1, most + 1) if difference.half_width(seeds) < room), None)


def error_at(seeds: int) -> float:
    """The chance that a bound is wrong, at a look with this many seeds.

    These add up to more than the budget. But looks share their seeds, and so tend to err together: the chance that
    any errs is 4.6%, by simulation, whatever the deviation.
    """
    return _FIRST_LOOK * (LEAST_SEEDS / max(seeds, LEAST_SEEDS)) ** _DECAY


@dataclass(frozen=True)
class LossDifference:
    """An arm's loss minus the baseline's. Leading axes hold separate comparisons."""

    by_seed: np.ndarray  # [..., seed]
    sentence_deviation: np.ndarray  # [...]: of the mean, from the choice of sentences
    sentences: int

    @property
    def seeds(self) -> int:
        return self.by_seed.shape[-1]

    @property
    def mean(self) -> np.ndarray:
        return self.by_seed.mean(-1)

    def sentence_part(self, error: float = _FIRST_LOOK) -> np.ndarray:
        """Added seeds see the same sentences, so they are no new look at those."""
        return t_quantile(max(1, self.sentences - 1), error) * self.sentence_deviation

    def half_width(self, seeds: int) -> np.ndarray:
        """At a look with that many seeds."""
        return half_width(self.by_seed.std(-1, ddof=1), seeds, error_at(seeds), self.sentence_part())

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean - self.half_width(self.seeds), self.mean + self.half_width(self.seeds)


def loss_difference(differences: np.ndarray, tokens: np.ndarray) -> LossDifference:
    """From the differences in each sentence's summed loss [..., seed, sentence], and the sentences' lengths."""
    seeds, sentences = differences.shape[-2:]
    by_seed = differences.sum(-1) / tokens.sum()
    # The loss is a ratio of two sums over sentences. These are its linear terms, as in the delta method.
    residuals = (differences - by_seed[..., None] * tokens) / tokens.sum()
    variance = np.square(residuals).sum((-2, -1))
    if seeds > 1:  # only what the seeds share counts, since the rest is already in their spread
        variance = (np.square(residuals.sum(-2)).sum(-1) - variance) / (seeds * (seeds - 1))
    return LossDifference(by_seed, np.sqrt(variance.clip(0) * sentences / max(1, sentences - 1)), sentences)


def across_samples(by_seed: Sequence[LossDifference]) -> LossDifference:
    """Of seeds that were scored on different examples. We cannot tell how far those overlap, so all of them count."""
    deviation = np.sqrt(np.mean([np.square(each.sentence_deviation) for each in by_seed]))
    least = min(each.sentences for each in by_seed)
    return LossDifference(np.concatenate([each.by_seed for each in by_seed]), deviation, least)


def verdict_of(low: float, high: float, margin: float) -> str:
    return "no_worse" if high <= margin else "worse" if low > margin else "inconclusive"
