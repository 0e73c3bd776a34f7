"""Whether an arm's held-out loss is within a margin of the baseline's, given the noise of seeds and of sentences."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fpharness.analysis.limits import MOST_SEEDS

ERROR_BUDGET = 0.05
LEAST_SEEDS = 3
_FIRST_LOOK = 0.035


def error_at(seeds: int) -> float:
    """The share of the budget that a look with this many seeds may spend.

    After the first, the looks get 0.3%, 0.2%, 0.14% and so on. Since 4 / (n (n + 1)) sums to 1 from n = 4, all looks
    together stay within the budget, however many there are and whenever one stops.
    """
    if seeds <= LEAST_SEEDS:
        return _FIRST_LOOK
    return (ERROR_BUDGET - _FIRST_LOOK) * (LEAST_SEEDS + 1) / (seeds * (seeds + 1))


@dataclass(frozen=True)
class LossDifference:
    """An arm's loss minus the baseline's, in nats a token. Leading axes hold separate comparisons."""

    by_seed: np.ndarray  # [..., seed]
    sentence_deviation: np.ndarray  # [...]: of the mean, from the choice of sentences
    sentences: int

    @property
    def seeds(self) -> int:
        return self.by_seed.shape[-1]

    @property
    def mean(self) -> np.ndarray:
        return self.by_seed.mean(-1)

    def sentence_part(self, error: float) -> np.ndarray:
        return stdtrit(self.sentences - 1, 1 - error) * self.sentence_deviation

    def half_width(self, seeds: int) -> np.ndarray:
        """At a look with that many seeds. Banerjee's (1961) sum keeps its level however the two noises compare."""
        error = error_at(seeds)
        seed_part = stdtrit(seeds - 1, 1 - error) * self.by_seed.std(-1, ddof=1) / math.sqrt(seeds)
        return np.hypot(seed_part, self.sentence_part(error))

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


def verdict_of(low: float, high: float, margin: float) -> str:
    return "no_worse" if high <= margin else "worse" if low > margin else "inconclusive"


def describe_interval(mean: float, low: float, high: float, margin: float) -> str:
    found = (
        f"Its loss differs by {nats(mean)} nats a token ({nats(low)} to {nats(high)}), "
        f"or {in_perplexity(mean)} in perplexity."
    )
    place = {
        "no_worse": "The upper end is within",
        "worse": "Even the lower end is beyond",
        "inconclusive": "The interval crosses",
    }[verdict_of(low, high, margin)]
    return f"{found} {place} the margin of {margin:g}."


def what_would_settle(difference: LossDifference, margin: float) -> str:
    room = abs(margin - float(difference.mean))
    for seeds in range(difference.seeds + 1, MOST_SEEDS + 1):
        if difference.half_width(seeds) < room:
            return f"If the figures hold, --seeds {seeds} would settle it."
    if difference.sentence_part(error_at(MOST_SEEDS)) > room / 2:
        return "More seeds alone would not settle it: that takes a larger validation set."
    return f"It lies so near the margin that even {MOST_SEEDS} seeds would not settle it."


def nats(value: float) -> str:
    """With two significant digits or more, down to a millionth."""
    digits = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:+z.{min(6, max(3, digits))}f}"


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def in_perplexity(difference: float) -> str:
    if (ratio := perplexity_of(difference)) >= 10:
        return f"×{float(f'{ratio:.3g}'):,.0f}" if ratio < 1e9 else f"×{ratio:.3g}"
    return f"{ratio - 1:+z.{3 if abs(difference) < 1e-3 else 2 if ratio < 1.1 else 0}%}"
