"""The verdict on running one trained model in another precision or runtime, for ``evaluate`` and ``export``."""

import numpy as np

from fpharness.advice.terms import NATS, perplexity_of
from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.held_out import IS_BASELINE, bare_verdict, describe_interval
from fpharness.compare.verdicts.statistics import ALPHA, loss_difference, verdict_of

NOT_FINITE = bare_verdict(
    "diverged", "Its output is not finite. Use a higher precision, for the whole model or for the layers that overflow."
)


def judge_inference(baseline: np.ndarray, losses: np.ndarray, tokens: np.ndarray, margin: float) -> HeldOutLoss:
    """Return the verdict, given each sentence's summed loss in the baseline and in the mode to be judged.

    The weights are fixed, so there are no seeds, and the interval covers only the choice of sentences. The test is made
    only once, so it uses the full ``ALPHA``, and not ``alpha_at``.
    """
    loss = float(losses.sum() / tokens.sum())
    if not np.isfinite(loss):
        return NOT_FINITE
    if losses is baseline:
        return bare_verdict("baseline", IS_BASELINE, loss)
    if not np.isfinite(baseline).all():
        return bare_verdict("inconclusive", "The baseline's loss is not finite. Use a more precise baseline.", loss)
    difference = loss_difference((losses - baseline)[None], tokens)
    mean = float(difference.mean)
    fields = {"difference": mean, "perplexity_ratio": perplexity_of(mean)}
    if difference.examples < 2:
        reason = "One sentence cannot show how much sentences vary. Give more to evaluate, with --src and --ref."
        return bare_verdict("inconclusive", reason, loss, NATS, **fields)
    half_width = float(difference.example_half_width(ALPHA))
    low, high = mean - half_width, mean + half_width
    verdict, reason = verdict_of(low, high, margin), describe_interval(mean, low, high, margin)
    reason += " More sentences would narrow it." if verdict == "inconclusive" else ""
    return bare_verdict(verdict, reason, loss, NATS, low=low, high=high, level=1 - ALPHA, **fields)
