"""The verdict on a trained model's loss at inference, in another precision or another runtime."""

import numpy as np

from fpharness.advice.terms import perplexity_of
from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.held_out import undecided
from fpharness.compare.verdicts.statistics import ERROR_BUDGET, loss_difference, verdict_of
from fpharness.compare.verdicts.wording import describe_interval

NOT_FINITE = undecided("diverged", "Its output is not finite. Use a wider precision, or --layer for some modules.")


def judge_inference(baseline: np.ndarray, losses: np.ndarray, tokens: np.ndarray, margin: float) -> HeldOutLoss:
    """From each sentence's summed loss. The weights are given, so only the choice of sentences is uncertain."""
    loss = float(losses.sum() / tokens.sum())
    if not np.isfinite(loss):
        return NOT_FINITE
    if losses is baseline:
        return undecided("baseline", "The other modes are measured against this one.", loss)
    if not np.isfinite(baseline).all():
        return undecided("inconclusive", "The baseline's loss is not finite. Name another mode first.", loss)
    difference = loss_difference((losses - baseline)[None], tokens)
    mean = float(difference.mean)
    found = {"difference": mean, "perplexity_ratio": perplexity_of(mean)}
    if difference.sentences < 2:
        reason = "One sentence cannot show how much sentences vary. Give more with --src and --ref."
        return undecided("inconclusive", reason, loss).model_copy(update=found)
    half = float(difference.sentence_part(ERROR_BUDGET))  # there is only this one look
    low, high = mean - half, mean + half
    verdict, reason = verdict_of(low, high, margin), describe_interval(mean, low, high, margin)
    reason += " More sentences would narrow it." if verdict == "inconclusive" else ""
    found |= {"low": low, "high": high, "level": 1 - ERROR_BUDGET}
    return undecided(verdict, reason, loss).model_copy(update=found)
