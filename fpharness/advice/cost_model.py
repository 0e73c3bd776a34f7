"""Predicts how much training under a plan would raise the held-out loss, and finds the cheapest plan within a budget.

    predicted rise = forward + NOISE_COST * slope * ln(1 + noise) + DRIFT_COST * drift

- ``forward`` is the rise in loss from running the trained weights under the plan. It counts in full, since the
  finished model is scored under the plan too.
- ``noise`` is the gradient's relative squared error. It adds to the noise of the batches, so the run learns as if it
  were shorter. A shorter run costs more if the loss is still falling, and ``slope`` measures how fast it falls.
- ``drift`` is the rise in loss after the gradient's bias has pushed the weights away from their optimum.

A plan for a horizon chooses the backward pass's mode separately, so the noise from that pass is measured separately
too. That noise is independent from batch to batch, and costs nearly as much as the noise of a smaller batch would. Its
coefficient is ``BACKWARD_NOISE_COST``.

This is a heuristic. Its constants are fitted, and ``docs/advise.md`` shows how far its predictions can be off.
So each prediction has an interval, which covers that error and the noise of the sample of batches.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import TypeVar

import torch

from fpharness.numerics.modes import Mode

Choice = TypeVar("Choice")

NOISE_COST, DRIFT_COST = 0.15, 0.7  # `scripts/benchmark prediction` fits them, and tests them on other models
# This value is fitted to benchmarks/fp4.py. The same noise from a smaller batch would have a cost of 1.
BACKWARD_NOISE_COST = 0.8
# In `scripts/benchmark prediction`, most measured rises were from a third to twice the predicted one.
MODEL_ERROR = (3.0, 2.0)
# An interval's half width, in standard errors. This is about Student's t for 95% confidence and four batches.
_STANDARD_ERRORS = 3
_MIN_SLOPE = 0.03  # as a share of the loss. A flat curve may be only a plateau, so noise is never free
_PRICE_STEPS = 1000  # prices are rounded to a thousandth of a bit, which keeps the Pareto front small


@dataclass(frozen=True)
class Sensitivity:
    """What a plan does to a trained model, compared with FP32. ``sensitivity.py`` says how each value is measured."""

    forward: float
    noise: float
    bias: float  # the part of the noise that is the same in all batches
    drift: float
    # The standard errors, over draws of the batches.
    forward_se: float = 0.0
    noise_se: float = 0.0
    drift_se: float = 0.0
    # Only advice for a horizon fills in these two.
    backward_noise: float = 0.0  # the part of the noise that comes from the backward pass
    coarseness: float = 0.0  # loss / 4^m for a format with m mantissa bits, averaged over the forward FLOPs


def learning_slope(losses: Sequence[float], loss: float) -> float:
    """Return -d(loss) / d(ln updates).

    We compare the mean loss in the run's second quarter with that in its last half, which is twice as far into the run.
    """
    quarter, half = len(losses) // 4, len(losses) // 2
    slope = (fmean(losses[quarter:half]) - fmean(losses[half:])) / math.log(2) if half else 0
    # A script that logs no loss has a NaN slope, which max ignores only if it is the second argument.
    return max(_MIN_SLOPE * abs(loss), slope)


def predicted_rise(
    sensitivity: Sensitivity, slope: float, noise_cost: float = NOISE_COST, drift_cost: float = DRIFT_COST
) -> float:
    """Return the predicted rise in the loss's own unit, or infinity if anything overflowed."""
    rise = sensitivity.forward + noise_cost * slope * math.log1p(sensitivity.noise) + drift_cost * sensitivity.drift
    rise += (BACKWARD_NOISE_COST - noise_cost) * slope * math.log1p(sensitivity.backward_noise)
    return rise if math.isfinite(rise) else math.inf


def _variance_bounds(variance: float, se: float) -> tuple[float, float]:
    """Return the chi-squared 95% interval of an estimated variance.

    The interval is not symmetric, because a small sample can give an estimate that is far too low.
    """
    if not se:
        return variance, variance
    half_degrees = torch.tensor(max((variance / se) ** 2, 0.5))
    ratios = torch.logspace(-4, 1, 1000)  # the estimate divided by the true variance
    shares = torch.special.gammainc(half_degrees, half_degrees * ratios)
    return variance / float(ratios[shares >= 0.975][0]), variance / float(ratios[shares >= 0.025][0])


def rise_interval(
    sensitivity: Sensitivity, slope: float, model_error: tuple[float, float] = MODEL_ERROR
) -> tuple[float, float]:
    """Return bounds on the rise. ``model_error`` has the factors by which the cost model may be too high and too low.

    The sampling errors of the forward, noise and drift terms are independent, so they add in quadrature. Their total is
    then combined with the model error in the same way, on a log scale.
    """
    if (rise := predicted_rise(sensitivity, slope)) in (0, math.inf):
        return rise, rise
    noise_se = NOISE_COST * slope * sensitivity.noise_se / (1 + sensitivity.noise)
    of_gradients = _STANDARD_ERRORS * math.hypot(noise_se, DRIFT_COST * sensitivity.drift_se)
    bounds = _variance_bounds(sensitivity.forward, sensitivity.forward_se)
    below, above = (math.hypot(bound - sensitivity.forward, of_gradients) / rise for bound in bounds)
    down = math.hypot(math.log1p(-below) if below < 1 else math.inf, math.log(model_error[0]))
    up = math.hypot(math.log1p(above), math.log(model_error[1]))
    return rise * math.exp(-down), rise * math.exp(up)


def bits_of(mode: Mode) -> int:
    """Return the bits in each value of the mode's widest operand, not counting the scale factors."""
    return max(mode.roles.inputs.bits, mode.roles.weights.bits, mode.roles.gradients.bits)


def cheapest(options: Sequence[Mapping[Choice, tuple[float, float]]], budget: float) -> list[Choice]:
    """Return one choice for each layer, with the lowest total price whose total harm is within ``budget``.

    Each layer maps its choices to (price, harm). Ties go to the lower harm, and if no plan fits, the list is empty.
    This is a multiple-choice knapsack problem. We add one layer at a time, and keep the Pareto front: the partial
    plans that no other beats in both price and harm.
    """
    front: list[tuple[int, float, list[Choice]]] = [(0, 0.0, [])]
    for choices in options:
        longer = [
            (total_price + round(price * _PRICE_STEPS), total_harm + harm, [*chosen, choice])
            for total_price, total_harm, chosen in front
            for choice, (price, harm) in choices.items()
            if total_harm + harm <= budget
        ]
        front = []
        for entry in sorted(longer, key=lambda entry: entry[:2]):
            if not front or entry[1] < front[-1][1]:
                front.append(entry)
    return front[0][2] if front else []


def cheapest_of_few_kinds(options: Sequence[Mapping[Choice, tuple[float, float]]], budget: float) -> list[Choice]:
    """Return a plan that is as cheap as that of ``cheapest``, and uses as few different choices as possible."""

    def totals(chosen: Sequence[Choice]) -> tuple[int, float]:
        picked = [choices[choice] for choices, choice in zip(options, chosen, strict=True)]
        return sum(round(price * _PRICE_STEPS) for price, _ in picked), sum(harm for _, harm in picked)

    best, kinds = cheapest(options, budget), list({choice: None for choices in options for choice in choices})
    for count in range(1, len(set(best))):
        subsets = combinations(kinds, count)
        restricted = ([{c: choices[c] for c in subset if c in choices} for choices in options] for subset in subsets)
        plans = filter(None, (cheapest(fewer_options, budget) for fewer_options in restricted))
        if as_cheap := [plan for plan in plans if totals(plan)[0] <= totals(best)[0]]:
            return min(as_cheap, key=totals)
    return best
