"""From a trained model's sensitivity to a plan, to the loss that training under it would cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import TypeVar

from fpharness.numerics.formats import Format
from fpharness.numerics.modes import Mode

Choice = TypeVar("Choice")

NOISE_COST, DRIFT_COST = 0.15, 0.7  # `scripts/benchmark prediction` fits them, and judges them on other models
_LEAST_SLOPE = 0.03  # of the loss. A flat curve may be a plateau, and does not make noise free
_PRICE_STEPS = 1000  # to a bit


@dataclass(frozen=True)
class Sensitivity:
    """Noise and bias are squared norms, over that of FP32's gradient, with each coordinate weighted as Adam steps."""

    forward: float  # the rise in loss, with the weights as they are
    noise: float  # the gradient's error
    bias: float  # the part of it that all batches share
    drift: float  # the rise in loss once that part has moved the weights


def learning_slope(losses: Sequence[float], loss: float) -> float:
    """How far the training loss falls when the run grows e times as long: its second quarter against its last half."""
    quarter, half = len(losses) // 4, len(losses) // 2
    slope = (fmean(losses[quarter:half]) - fmean(losses[half:])) / math.log(2) if half else 0
    return max(_LEAST_SLOPE * abs(loss), slope)  # a script's may be unknown, and a NaN loses here


def predicted_rise(
    sensitivity: Sensitivity, slope: float, noise_cost: float = NOISE_COST, drift_cost: float = DRIFT_COST
) -> float:
    """In the loss's own unit, and infinite if anything overflowed.

    The forward part stays, since the plan also scores the model. Noise adds to that of the batches, so the run learns
    as if from fewer examples, which costs by its ``slope``.
    """
    rise = sensitivity.forward + noise_cost * slope * math.log1p(sensitivity.noise) + drift_cost * sensitivity.drift
    return rise if math.isfinite(rise) else math.inf


def _width(number_format: Format) -> int:
    binades = number_format.largest_exponent - math.log2(number_format.smallest_normal) + 1
    return 1 + math.ceil(math.log2(binades + 1)) + number_format.mantissa_bits  # one more exponent is for subnormals


def bits_of(mode: Mode) -> int:
    """Of an operand's values, without their scales."""
    return _width(mode.roles.weights)


def cheapest(options: Sequence[Mapping[Choice, tuple[float, float]]], budget: float) -> list[Choice]:
    """One choice from each mapping to (price, harm), with the least total price whose total harm is within ``budget``.

    There may be none. Of equal prices, the least harm wins. It keeps only the partial plans that no other beats
    in both.
    """
    front: list[tuple[int, float, list[Choice]]] = [(0, 0.0, [])]
    for choices in options:
        longer = [
            (paid + round(price * _PRICE_STEPS), suffered + harm, [*chosen, choice])
            for paid, suffered, chosen in front
            for choice, (price, harm) in choices.items()
            if suffered + harm <= budget
        ]
        front = []
        for entry in sorted(longer, key=lambda entry: entry[:2]):
            if not front or entry[1] < front[-1][1]:
                front.append(entry)
    return front[0][2] if front else []


def cheapest_of_few_kinds(options: Sequence[Mapping[Choice, tuple[float, float]]], budget: float) -> list[Choice]:
    """The same price, from as few different choices as can reach it."""

    def totals(chosen: Sequence[Choice]) -> tuple[int, float]:
        own = [choices[choice] for choices, choice in zip(options, chosen, strict=True)]
        return sum(round(price * _PRICE_STEPS) for price, _ in own), sum(harm for _, harm in own)

    best, kinds = cheapest(options, budget), list({choice: None for choices in options for choice in choices})
    for count in range(1, len(set(best))):
        menus = ([{c: own[c] for c in some if c in own} for own in options] for some in combinations(kinds, count))
        plans = filter(None, (cheapest(menu, budget) for menu in menus))
        if as_cheap := [plan for plan in plans if totals(plan)[0] <= totals(best)[0]]:
            return min(as_cheap, key=totals)
    return best
