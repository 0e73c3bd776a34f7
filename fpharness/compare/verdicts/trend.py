"""Whether an arm's gap is still growing at the end of its runs, in which case a ``no_worse`` may not last.

The gap itself is too noisy to show that. Instead, the baseline's weights are scored in the arm's precision, early in
the run and at its end. If that costs more at the end, the model is still becoming more sensitive to the format. Harm
that is done by the optimizer, as with quantized moments, does not show there. For it we have only the training losses.
"""

import math
from collections.abc import Sequence

import numpy as np

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.pairing import CONTROL, differs_only_in_matmuls
from fpharness.compare.results.records import Groups, Pairs, paired
from fpharness.compare.verdicts.statistics import LEAST_SEEDS, half_width
from fpharness.run.files.format_costs import FormatCost

_STANDARD_ERRORS = 3
_NEGLIGIBLE = 2e-4  # a cost below this share of the loss is as likely to come from a lucky or unlucky rounding
_LEAST_GROWTH = 1.25
_ALPHA = 0.01


def _costs_of(label: str, groups: Groups, folder: ComparisonFolder | None) -> list[tuple[FormatCost, FormatCost]]:
    measured = (record.format_costs(folder).by_arm.get(label) for record in next(iter(groups.values())) if folder)
    # If the precision changed no loss at all, the script scores a copy of its model, which we cannot reach.
    return [each for each in measured if each and all(0 < cost.stderr < math.inf for cost in each)]


def growth_exponent(label: str, groups: Groups, folder: ComparisonFolder | None) -> float:
    """Return the power of the update's number at which the model became more sensitive, or 0 if that is not known."""
    costs = _costs_of(label, groups, folder)
    exponents = [2 * math.log(late.stderr / early.stderr, late.update / early.update) for early, late in costs]
    return float(np.mean(exponents)) if exponents else 0.0


def trend_of(label: str, groups: Groups, folder: ComparisonFolder | None, baseline_loss: float | None) -> str:
    """Return growing, flat or unknown."""
    baseline = next(iter(groups.values()))
    if groups[label] is baseline or label == CONTROL:
        return "flat"
    pairs = [(a, b) for a, b in paired(baseline, groups[label]) if a.finished and b.finished]
    if not (pairs and baseline_loss is not None):
        return "unknown"
    own, setup = (record.setup for record in pairs[0])
    if costs := _costs_of(label, groups, folder):
        early, late = zip(*costs, strict=True)
        quantized = any(mode.operands for mode in setup.plan.modes)
        if _cost_rises(early, late, baseline_loss) or (quantized and _disturbance_rises(early, late)):
            return "growing"
        if differs_only_in_matmuls(own, setup):
            return "flat"
    return "growing" if _training_gap_rises(pairs) else "unknown"


def _cost_rises(early: Sequence[FormatCost], late: Sequence[FormatCost], loss: float) -> bool:
    before, after = (np.mean([cost.rise for cost in costs]) for costs in (early, late))
    stderr = math.hypot(*(cost.stderr for cost in (*early, *late))) / len(late)
    return bool(after > max(before + _STANDARD_ERRORS * stderr, _NEGLIGIBLE * abs(loss)))


def _disturbance_rises(early: Sequence[FormatCost], late: Sequence[FormatCost]) -> bool:
    """Test the mean square of the change in each example's loss. For a log-likelihood, the expected cost is in
    proportion to that, and it can be measured long before the cost itself stands out from the noise.
    """
    before, after = (sum(cost.stderr**2 for cost in costs) for costs in (early, late))
    noise_of_log_ratio = 2 / math.sqrt(sum(cost.examples for cost in late))
    return after / before > max(_LEAST_GROWTH, math.exp(2 * noise_of_log_ratio))


def _training_gap_rises(pairs: Pairs) -> bool:
    """Compare the paired gap in the training loss over the last quarter of the run with that over the second."""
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
