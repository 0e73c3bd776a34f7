"""Whether a difference in BLEU is real, given the noise of seeds and the noise of a finite test set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sacrebleu.metrics import BLEU
from scipy.special import stdtrit

CONFIDENCE = 0.95
RESAMPLES = 1000
_NORMAL_QUANTILE = 1.959964
_MOST_SEEDS = 50


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str], tokenize: str) -> np.ndarray:
    """[sentence, 10]: the two lengths, then the matching and the total n-grams of each order."""
    metric = BLEU(tokenize=tokenize, effective_order=True)
    scores = (metric.sentence_score(h, [r]) for h, r in zip(hypotheses, references, strict=True))
    return np.array([[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores], float)


def _bleu(totals: np.ndarray) -> np.ndarray:
    """Corpus BLEU of summed counts [..., 10]."""
    rows = totals.reshape(-1, 10).astype(int).tolist()
    scores = [BLEU.compute_bleu(row[2:6], row[6:], row[0], row[1], smooth_method="exp").score for row in rows]
    return np.array(scores).reshape(totals.shape[:-1])


def student_quantile(freedom: int) -> float:
    """For a two-sided interval."""
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


@dataclass(frozen=True)
class Difference:
    """The mean over seeds of a mode's BLEU minus the baseline's."""

    mean: float
    seeds: int
    seed_deviation: float  # of one seed's difference
    test_deviation: float  # of the mean, from the choice of test sentences

    def half_width(self, seeds: int) -> float:
        """Banerjee's (1961) interval, which keeps its coverage however the two noises compare."""
        seed_part = student_quantile(seeds - 1) * self.seed_deviation / math.sqrt(seeds)
        return math.hypot(seed_part, _NORMAL_QUANTILE * self.test_deviation)

    @property
    def interval(self) -> tuple[float, float] | None:
        return (
            (self.mean - self.half_width(self.seeds), self.mean + self.half_width(self.seeds))
            if self.seeds > 1
            else None
        )


def paired_difference(baseline: np.ndarray, other: np.ndarray, resamples: int = RESAMPLES) -> Difference:
    """From the counts [seed, sentence, 10] of two modes, with the same seeds and sentences."""
    seeds, sentences, _ = baseline.shape
    observed = _bleu(other.sum(1)) - _bleu(baseline.sum(1))
    if seeds == 1:
        return Difference(float(observed[0]), 1, math.nan, math.nan)
    draws = np.random.default_rng(0).multinomial(sentences, np.full(sentences, 1 / sentences), resamples)
    resampled = _bleu(draws @ other) - _bleu(draws @ baseline)  # [seed, resample]
    # What the seeds' resampled differences share is the test set's noise. The rest is already in their spread.
    covariance = np.cov(resampled)
    shared = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
    return Difference(float(observed.mean()), seeds, float(observed.std(ddof=1)), math.sqrt(max(0.0, shared)))


def decide(difference: Difference, margin: float) -> tuple[str, str]:
    """The verdict, and a sentence that explains it."""
    if difference.interval is None:
        return "inconclusive", "One seed cannot show how much runs vary. Use at least three: --seeds 3."
    low, high = difference.interval
    found = (
        f"The difference is {difference.mean:+.2f} BLEU, and its {CONFIDENCE:.0%} interval, {low:+.2f} to {high:+.2f},"
    )
    if -margin <= low and high <= margin:
        return "equivalent", f"{found} lies within the margin of {margin:g}."
    if high < -margin or low > margin:
        return "worse" if high < 0 else "better", f"{found} lies wholly beyond the margin of {margin:g}."
    return "inconclusive", f"{found} crosses the margin of {margin:g}. {_what_would_settle(difference, margin)}"


def _what_would_settle(difference: Difference, margin: float) -> str:
    room = abs(margin - abs(difference.mean))
    for seeds in range(difference.seeds + 1, _MOST_SEEDS + 1):
        if difference.half_width(seeds) < room:
            return f"If the figures hold, --seeds {seeds} would settle it."
    if room and (test_part := _NORMAL_QUANTILE * difference.test_deviation) > room / 2:
        times = (2 * test_part / room) ** 2
        return f"It would take more seeds and a test set about {times:,.0f} times as large, or another --margin."
    return f"At this margin, even {_MOST_SEEDS} seeds would not settle it. Choose another --margin."
