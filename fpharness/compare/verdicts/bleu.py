"""The second verdict on a translation arm, by its difference in corpus BLEU from the baseline.

Like the interval on the loss, this one covers the noise of the seeds and of the test sentences. But it is a two-sided
95% interval, and makes no allowance for a user who adds seeds until the verdict changes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers import tokenizer_spm

from fpharness.compare.verdicts.statistics import (
    CONFIDENCE,
    LEAST_SEEDS,
    half_width,
    how_to_get_seeds,
    how_to_settle,
    seeds_to_settle,
)
from fpharness.errors import InputError, RunError

_RESAMPLES = 1000
_NORMAL_QUANTILE = 1.959964  # for a two-sided 95% interval
_MAX_SUGGESTED_SEEDS = 50


def bleu_with(tokenize: str, **options: Any) -> BLEU:
    """Return sacrebleu's BLEU. If the tokenizer lacks its package or its model, the error says how to get that."""
    if tokenize not in BLEU.TOKENIZERS:
        raise InputError(f"This sacrebleu has no tokenizer {tokenize}. Upgrade it with: pip install -U sacrebleu")
    try:
        return BLEU(tokenize="flores101" if tokenize == "spm" else tokenize, force=True, **options)  # spm was renamed
    except (RuntimeError, OSError, SystemExit) as error:  # sacrebleu exits after an SSL error
        if model := tokenizer_spm.SPM_MODELS.get(tokenize):
            path = Path(tokenizer_spm.SACREBLEU_DIR, "models", Path(model["url"]).name)
            raise RunError(
                f"Cannot load the model of the {tokenize} tokenizer: {error}. Download {model['url']} to {path}, "
                "or choose another score.tokenize."
            ) from error
        extra = tokenize.removesuffix("-mecab")
        raise InputError(
            f"The {tokenize} tokenizer needs MeCab. Install it with: pip install 'sacrebleu[{extra}]'"
        ) from error


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str], tokenize: str) -> np.ndarray:
    """Return BLEU's statistics [sentence, 10]: the two lengths, 4 counts of matching n-grams, and 4 of all n-grams."""
    metric = bleu_with(tokenize, effective_order=True)
    scores = (metric.sentence_score(h, [r]) for h, r in zip(hypotheses, references, strict=True))
    return np.array([[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores], float)


def _bleu(totals: np.ndarray) -> np.ndarray:
    """Return corpus BLEU [...], given the statistics summed over sentences [..., 10]."""
    rows = totals.reshape(-1, 10).astype(int).tolist()
    scores = [BLEU.compute_bleu(row[2:6], row[6:], row[0], row[1], smooth_method="exp").score for row in rows]
    return np.array(scores).reshape(totals.shape[:-1])


@dataclass(frozen=True)
class BleuDifference:
    """An arm's BLEU minus the baseline's."""

    mean: float  # over the seeds
    seeds: int
    seed_sd: float
    sentence_stderr: float  # the standard error of the mean that is due to the choice of test sentences

    def example_half_width(self) -> float:
        return _NORMAL_QUANTILE * self.sentence_stderr

    def half_width(self, seeds: int) -> float:
        return float(half_width(self.seed_sd, seeds, example_half_width=self.example_half_width()))

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.seeds == 1:
            return None
        return self.mean - self.half_width(self.seeds), self.mean + self.half_width(self.seeds)


def paired_difference(baseline: np.ndarray, arm: np.ndarray, resamples: int = _RESAMPLES) -> BleuDifference:
    """Return the difference in BLEU, given two arms' statistics [seed, sentence, 10] for the same seeds and sentences.

    BLEU is not a mean over sentences, so we measure the noise of the test set with a paired bootstrap, in which every
    run is scored on the same resampled test sets. Noise that varies from seed to seed is already in the seeds' standard
    deviation, so only the covariance between different seeds counts as the test set's variance.
    """
    seeds, sentences, _ = baseline.shape
    observed = _bleu(arm.sum(1)) - _bleu(baseline.sum(1))
    if seeds == 1:
        return BleuDifference(float(observed[0]), 1, math.nan, math.nan)
    draws = np.random.default_rng(0).multinomial(sentences, np.full(sentences, 1 / sentences), resamples)
    resampled = _bleu(draws @ arm) - _bleu(draws @ baseline)  # [seed, resample]
    covariance = np.cov(resampled)
    variance = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
    return BleuDifference(float(observed.mean()), seeds, float(observed.std(ddof=1)), math.sqrt(max(0.0, variance)))


def bleu_verdict(difference: BleuDifference, margin: float) -> str:
    if difference.interval is None:
        return "inconclusive"
    low, high = difference.interval
    if -margin <= low and high <= margin:
        return "equivalent"
    return "worse" if high < -margin else "better" if low > margin else "inconclusive"


def describe_bleu(difference: BleuDifference, margin: float) -> str:
    if difference.interval is None:
        return (
            f"BLEU differs by {difference.mean:+.2f}, but one seed cannot show how much runs vary. "
            f"{how_to_get_seeds(LEAST_SEEDS)} To test just these two models, use `fpharness evaluate RUN RUN`."
        )
    low, high = difference.interval
    opening = f"BLEU differs by {difference.mean:+.2f} ({CONFIDENCE:.0%} interval {low:+.2f} to {high:+.2f})."
    if (verdict := bleu_verdict(difference, margin)) == "inconclusive":
        room = abs(margin - abs(difference.mean))
        seeds_needed = seeds_to_settle(difference, room, _MAX_SUGGESTED_SEEDS)
        remedy = how_to_settle(difference, seeds_needed, "sentences", "test")
        return f"{opening} The interval crosses the margin of {margin:g}. {remedy}"
    position = "within" if verdict == "equivalent" else "beyond"
    return f"{opening} The whole interval is {position} the margin of {margin:g}."
