"""Whether a difference in BLEU is real, given the noise of seeds and the noise of a finite test set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sacrebleu.metrics import BLEU

from fpharness.compare.verdicts.statistics import half_width

RESAMPLES = 1000
_NORMAL_QUANTILE = 1.959964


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


@dataclass(frozen=True)
class BleuDifference:
    """The mean over seeds of a mode's BLEU minus the baseline's."""

    mean: float
    seeds: int
    seed_deviation: float  # of one seed's difference
    test_deviation: float  # of the mean, from the choice of test sentences

    @property
    def test_part(self) -> float:
        return _NORMAL_QUANTILE * self.test_deviation

    def half_width(self, seeds: int) -> float:
        return float(half_width(self.seed_deviation, seeds, sample_part=self.test_part))

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.seeds == 1:
            return None
        return self.mean - self.half_width(self.seeds), self.mean + self.half_width(self.seeds)


def paired_difference(baseline: np.ndarray, other: np.ndarray, resamples: int = RESAMPLES) -> BleuDifference:
    """From the counts [seed, sentence, 10] of two modes, with the same seeds and sentences."""
    seeds, sentences, _ = baseline.shape
    observed = _bleu(other.sum(1)) - _bleu(baseline.sum(1))
    if seeds == 1:
        return BleuDifference(float(observed[0]), 1, math.nan, math.nan)
    draws = np.random.default_rng(0).multinomial(sentences, np.full(sentences, 1 / sentences), resamples)
    resampled = _bleu(draws @ other) - _bleu(draws @ baseline)  # [seed, resample]
    # What the seeds' resampled differences share is the test set's noise. The rest is already in their spread.
    covariance = np.cov(resampled)
    shared = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
    return BleuDifference(float(observed.mean()), seeds, float(observed.std(ddof=1)), math.sqrt(max(0.0, shared)))


def bleu_verdict(difference: BleuDifference, margin: float) -> str:
    if difference.interval is None:
        return "inconclusive"
    low, high = difference.interval
    if -margin <= low and high <= margin:
        return "equivalent"
    return "worse" if high < -margin else "better" if low > margin else "inconclusive"
