"""The confidence interval on an arm's difference from the baseline, and the verdict that it gives.

We estimate the mean difference in held-out loss over all seeds and all examples that could have been drawn. Each
seed gives one paired difference, and these are assumed to be about normal. ``alpha`` is always one-sided: it is the
probability that the true value lies beyond one end of the interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

ALPHA = 0.05  # the highest probability of a false no_worse that we allow, and likewise of a false worse
CONFIDENCE = 0.95  # the confidence level of the two-sided intervals for BLEU, speed and memory
LEAST_SEEDS = 3  # with fewer seeds, we give no interval on the loss
_FIRST_ALPHA, _ALPHA_DECAY = 0.03, 2.1


@cache
def t_quantile(degrees: int, alpha: float) -> float:
    """Return the value that Student's t exceeds with probability ``alpha``, as ``scipy.stats.t.isf`` does.

    Substituting t = sqrt(degrees) tan(a) gives the angle a the density cos(a)^(degrees - 1) on a finite range. We
    integrate that numerically, from the tail inwards, so that scipy need not be installed.
    """
    angles = np.linspace(min(math.pi / 2, 12 / math.sqrt(degrees)), 0, 2**17)
    tail = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(2 * alpha * tail[-1], tail, angles[1:]))


def half_width(seed_sd: Any, seeds: int, alpha: float = (1 - CONFIDENCE) / 2, example_half_width: Any = 0.0) -> Any:
    """Return the half width of the interval on a mean over seeds.

    The seeds contribute Student's t interval, t * sd / sqrt(seeds). That is added in quadrature to the half width from
    the choice of examples. This is Banerjee's (1961) interval, which keeps its confidence level whichever of the two
    sources of noise is larger.
    """
    return np.hypot(t_quantile(seeds - 1, alpha) * seed_sd / math.sqrt(seeds), example_half_width)


def alpha_at(seeds: int) -> float:
    """Return the alpha for an interval from this many seeds: 3% for three, and less for each further seed.

    The user may look at the verdict after every seed, and stop on a good one. With a fixed alpha, each look would be
    another chance of a false verdict, so we spend alpha over the looks, as a group sequential test does. These values
    add up to more than ``ALPHA``. But the looks share most of their seeds, and tend to be wrong together: in
    simulation, the probability that any of them is wrong is 4.6%, whatever the standard deviation.
    """
    return _FIRST_ALPHA * (LEAST_SEEDS / max(seeds, LEAST_SEEDS)) ** _ALPHA_DECAY


def how_to_get_seeds(seeds: int) -> str:
    """Return the remedy for too few seeds. It covers both ``compare`` and ``report``, since both show it."""
    return f"Use compare --seeds {seeds}, or give more runs to report."


class Difference(Protocol):
    """A mean difference in loss or in BLEU, whose interval covers the noise of the seeds and of the examples."""

    @property
    def seeds(self) -> int: ...
    def half_width(self, seeds: int) -> Any: ...
    def example_half_width(self) -> Any: ...


def seeds_to_settle(difference: Difference, room: float, max_seeds: int) -> int | None:
    """Return the fewest seeds that would give a half width under ``room``, or None if ``max_seeds`` would not."""
    return next((n for n in range(difference.seeds + 1, max_seeds + 1) if difference.half_width(n) < room), None)


def how_to_settle(difference: Difference, seeds_needed: int | None, examples: str, split: str) -> str:
    """Return the remedy for an interval that crosses the margin."""
    if seeds_needed:
        remedy = how_to_get_seeds(seeds_needed)
        return f"If the mean and the spread stay as they are, {seeds_needed} seeds would settle it. {remedy}"
    if difference.example_half_width() > difference.half_width(difference.seeds) / 2**0.5:
        return f"The choice of {examples} causes most of the interval's width, so a larger {split} set would help most."
    # A few seeds give only a rough mean, so we do not claim that more seeds would be useless.
    return f"The mean of these {difference.seeds} seeds is too near the margin to tell how many more would settle it."


@dataclass(frozen=True)
class LossDifference:
    """An arm's held-out loss minus the baseline's. Leading axes, if there are any, hold separate comparisons."""

    by_seed: np.ndarray  # [..., seed]
    example_stderr: np.ndarray  # [...], the standard error of the mean that is due to the choice of examples
    examples: int

    @property
    def seeds(self) -> int:
        return self.by_seed.shape[-1]

    @property
    def mean(self) -> np.ndarray:
        return self.by_seed.mean(-1)

    def example_half_width(self, alpha: float = _FIRST_ALPHA) -> np.ndarray:
        # Added seeds are scored on the same examples, so this alpha need not shrink with the number of seeds.
        return t_quantile(max(1, self.examples - 1), alpha) * self.example_stderr

    def half_width(self, seeds: int) -> np.ndarray:
        """Return the half width that this many seeds would give, with the standard deviation seen so far."""
        return half_width(self.by_seed.std(-1, ddof=1), seeds, alpha_at(seeds), self.example_half_width())

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean - self.half_width(self.seeds), self.mean + self.half_width(self.seeds)


def loss_difference(differences: np.ndarray, tokens: np.ndarray) -> LossDifference:
    """Return the difference in loss per token, given the differences in summed loss [..., seed, example].

    The loss per token is a ratio of two sums over the examples. By the delta method, its variance is the sum of the
    squared residuals, where a residual is (difference - ratio * tokens) / total tokens.

    With several seeds, the noise that varies from seed to seed is already in the seeds' standard deviation, so we must
    count only the noise that they share. We replace each square with the mean product of two different seeds'
    residuals, which estimates their covariance.
    """
    seeds, examples = differences.shape[-2:]
    by_seed = differences.sum(-1) / tokens.sum()
    residuals = (differences - by_seed[..., None] * tokens) / tokens.sum()
    variance = np.square(residuals).sum((-2, -1))
    if seeds > 1:
        variance = (np.square(residuals.sum(-2)).sum(-1) - variance) / (seeds * (seeds - 1))
    return LossDifference(by_seed, np.sqrt(variance.clip(0) * examples / max(1, examples - 1)), examples)


def combine_seeds(by_seed: Sequence[LossDifference]) -> LossDifference:
    """Combine seeds that were each scored on examples of their own.

    We cannot tell how much those examples overlap, so we assume the worst: their noise does not average out.
    """
    stderr = np.sqrt(np.mean([np.square(each.example_stderr) for each in by_seed]))
    examples = min(each.examples for each in by_seed)
    return LossDifference(np.concatenate([each.by_seed for each in by_seed]), stderr, examples)


def verdict_of(low: float, high: float, margin: float) -> str:
    """Apply a non-inferiority test: an arm is no worse only if its whole interval is at or below the margin."""
    return "no_worse" if high <= margin else "worse" if low > margin else "inconclusive"
