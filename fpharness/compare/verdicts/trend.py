"""Tests whether an arm's loss gap to the baseline is still growing, in which case a ``no_worse`` may not last.

The gap itself is too noisy to show that. Instead, the baseline's weights are scored in the arm's precision, early in
the run and at its end. If that precision raises the loss more at the end, the model is still growing more sensitive to
the format. That test misses errors in the optimizer, such as those from quantized moments. To find such errors, we
compare the training losses instead.
"""

import math
from collections.abc import Sequence

import numpy as np

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.pairing import CONTROL, differs_only_in_matmuls
from fpharness.compare.results.records import Groups, Pairs, baseline_of, paired
from fpharness.compare.verdicts.statistics import LEAST_SEEDS, half_width
from fpharness.run.files.format_costs import FormatCost

_STANDARD_ERRORS = 3
_NEGLIGIBLE = 2e-4  # a rise below this share of the loss may be only rounding noise
_LEAST_GROWTH = 1.25
_ALPHA = 0.01


def _costs_of(label: str, groups: Groups, folder: ComparisonFolder | None) -> list[tuple[FormatCost, FormatCost]]:
    """Return the early and the final rise in loss in the arm's precision, from each baseline run that has them."""
    measured = (record.format_costs(folder).by_arm.get(label) for record in baseline_of(groups) if folder)
    # A stderr of 0 means that the script scored a copy of its model, whose precision we could not change.
    return [each for each in measured if each and all(0 < cost.stderr < math.inf for cost in each)]


def growth_exponent(label: str, groups: Groups, folder: ComparisonFolder | None) -> float:
    """Return p such that the model's sensitivity to the format grew as update**p, or 0 if it was not measured."""
    costs = _costs_of(label, groups, folder)
    exponents = [2 * math.log(late.stderr / early.stderr, late.update / early.update) for early, late in costs]
    return float(np.mean(exponents)) if exponents else 0.0


def trend_of(label: str, groups: Groups, folder: ComparisonFolder | None, loss: float | None) -> str:
    """Return growing, flat or unknown."""
    baseline = baseline_of(groups)
    if groups[label] is baseline or label == CONTROL:
        return "flat"
    pairs = [(a, b) for a, b in paired(baseline, groups[label]) if a.finished and b.finished]
    if not (pairs and loss is not None):
        return "unknown"
    own, setup = (record.setup for record in pairs[0])
    if costs := _costs_of(label, groups, folder):
        early, late = zip(*costs, strict=True)
        quantized = any(mode.forward.operands for mode in setup.plan.entries)
        # The costs come from forward passes alone, so they cannot show that a less precise backward pass is harmless.
        covered = all(mode.backward.is_as_precise_as(mode.forward) for mode in setup.plan.entries)
        if _cost_rises(early, late, loss) or (quantized and _squared_change_rises(early, late)):
            return "growing"
        if covered and differs_only_in_matmuls(own, setup) and not (quantized and _training_gap_rises(pairs)):
            return "flat"
    return "growing" if _training_gap_rises(pairs) else "unknown"


def _cost_rises(early: Sequence[FormatCost], late: Sequence[FormatCost], loss: float) -> bool:
    before, after = (np.mean([cost.rise for cost in costs]) for costs in (early, late))
    stderr = math.hypot(*(cost.stderr for cost in (*early, *late))) / len(late)
    return bool(after > max(before + _STANDARD_ERRORS * stderr, _NEGLIGIBLE * abs(loss)))


def _squared_change_rises(early: Sequence[FormatCost], late: Sequence[FormatCost]) -> bool:
    """Return True if the mean squared change in the per-example loss has grown.

    For a log-likelihood, the expected rise in loss is proportional to that mean square, which is much less noisy.
    """
    before, after = (sum(cost.stderr**2 for cost in costs) for costs in (early, late))
    noise_of_log_ratio = 2 / math.sqrt(sum(cost.examples for cost in late))
    return after / before > max(_LEAST_GROWTH, math.exp(2 * noise_of_log_ratio))


def _training_gap_rises(pairs: Pairs) -> bool:
    """Return True if the gap in training loss is significantly larger in the run's last quarter than in its second."""
    rises, ends = [], []
    for a, b in pairs:
        bins = min(len(a.history.loss), len(b.history.loss))
        if bins < 4 or a.history.width != b.history.width:
            return False
        own, other = (record.history.loss[:bins] / record.history.updates[:bins] for record in (a, b))
        _, second, _, last = (quarter.mean() for quarter in np.array_split(other - own, 4))
        rises.append(last - second)
        ends.append(last)
    if len(rises) < LEAST_SEEDS:
        return False
    return bool(min(ends) > 0 and np.mean(rises) > half_width(np.std(rises, ddof=1), len(rises), _ALPHA))
