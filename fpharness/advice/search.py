"""Measures each layer in each mode, chooses the plan with the fewest bits, and then measures that plan as a whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fpharness.advice.cost_model import (
    MODEL_ERROR,
    bits_of,
    cheapest,
    cheapest_of_few_kinds,
    learning_slope,
    predicted_rise,
    rise_interval,
)
from fpharness.advice.layers import Group, layer_modes
from fpharness.advice.result import Advice, AdvisedPlan, LayerAdvice, Prediction, rounded
from fpharness.advice.sensitivity import SensitivityMeter, Subject
from fpharness.advice.terms import Terms
from fpharness.errors import counted
from fpharness.numerics.modes import MODES, UNQUANTIZED
from fpharness.numerics.plans import Plan
from fpharness.numerics.targets import SMALL_LAYER, Target
from fpharness.observer import Observer
from fpharness.precision.linear_layers import linear_shape

_AIM = 1 / MODEL_ERROR[1]  # aim below this share of the margin, to leave room for the cost model's error
_CAVEAT = "This is a prediction, from a few batches at the run's last weights. Train under the plan to confirm it."

Choice = dict[Group, str]
Table = dict[Group | None, dict[str, Prediction]]  # by group and mode. The group None is the whole model


@dataclass(frozen=True)
class Question:
    run: str
    subject: Subject
    training_losses: Sequence[float]
    groups: Sequence[Group]
    samples: tuple[Sequence[Any], Sequence[Any]]  # the batches that choose the plan, and those that check it
    modes: Sequence[str]
    margin: float
    terms: Terms
    target: Target | None


class Predictor:
    """Predicts the cost of a plan, from one sample of batches."""

    def __init__(self, subject: Subject, batches: Sequence[Any], training_losses: Sequence[float]) -> None:
        self.meter = SensitivityMeter(subject, batches)
        self.slope = learning_slope(training_losses, self.meter.loss)

    def __call__(self, plan: Plan) -> Prediction:
        sensitivity = self.meter.measure(plan)
        low, high = rise_interval(sensitivity, self.slope)
        return Prediction(
            predicted_difference=predicted_rise(sensitivity, self.slope),
            low=low,
            high=high,
            forward_loss=sensitivity.forward,
            gradient_error=math.sqrt(sensitivity.noise),
            gradient_bias=math.sqrt(sensitivity.bias),
        )


def _measure(groups: Sequence[Group], modes: Sequence[str], predict: Predictor, observer: Observer) -> Table:
    """Measure each group in each mode. The rest run in FP32, so that BF16's rounding is not counted in every row."""
    table: Table = {group: {} for group in (*groups, None)}
    cells = [(group, mode) for group, mode in product(table, modes) if group is None or mode in group.modes]
    for done, (group, mode) in enumerate(cells, 1):
        choice = {each: mode if group in (each, None) and mode in each.modes else "fp32" for each in groups}
        table[group][mode] = predict(Plan.parse("fp32" if group else UNQUANTIZED.name, layer_modes(choice)))
        observer.progress("Measuring", done, len(cells))
    return table


def _choose(
    table: Table, shares: Mapping[Group, float], margin: float, check: Predictor, target: Target | None
) -> tuple[Choice, Prediction]:
    """Return the cheapest plan whose upper bound is within ``margin``, and its prediction. Fall back to FP32.

    The knapsack search adds up the layers' predictions, but together they can do more harm than that sum. So we
    measure each chosen plan as a whole, and search again with a smaller budget until one passes.
    """
    options = []
    for group, share in shares.items():
        harms = {UNQUANTIZED.name: 0.0} | {mode: each.predicted_difference for mode, each in table[group].items()}
        options.append({mode: (share * bits_of(MODES[mode]), harm) for mode, harm in harms.items()})
    budget = _AIM * margin
    search = cheapest_of_few_kinds if target else cheapest  # on a target, each further mode is more work to deploy
    while True:
        choice = dict(zip(shares, search(options, budget), strict=True))
        if (whole := check(Plan.parse(UNQUANTIZED.name, layer_modes(choice)))).high <= margin:
            return choice, whole
        spent = sum(choices[mode][1] for choices, mode in zip(options, choice.values(), strict=True))
        if not spent:  # no smaller budget would change the plan
            return dict.fromkeys(shares, "fp32"), check(Plan.parse("fp32"))
        budget = spent * float(np.clip(margin / whole.high, 0.5, 0.95))


def _advised(choice: Choice, whole: Prediction, shares: Mapping[Group, float], target: Target | None) -> AdvisedPlan:
    widths, layers = {group: bits_of(MODES[mode]) for group, mode in choice.items()}, layer_modes(choice)
    by_bits = {
        bits: sum(share for group, share in shares.items() if widths[group] == bits)
        for bits in sorted(set(widths.values()), reverse=True)
    }
    return AdvisedPlan(
        mode=layers.pop("", "fp32" if "fp32" in choice.values() else UNQUANTIZED.name),
        layers=layers,
        target=target.name if target else None,
        average_bits=round(sum(bits * share for bits, share in by_bits.items()), 6),
        share_by_bits=by_bits,
        forecast=whole,
    )


def _answer(plan: AdvisedPlan, margin: float, terms: Terms) -> str:
    if plan.mode == "fp32":
        return f"Even {UNQUANTIZED.name} may exceed a margin of {margin:g}{terms.unit}. Keep fp32."
    shares = ", ".join(f"{share:.1%} at {bits} bits" for bits, share in plan.share_by_bits.items())
    whole = plan.forecast
    rise, low, high = (rounded(value, margin) for value in (whole.predicted_difference, whole.low, whole.high))
    return (
        f"The plan's matmuls average {plan.average_bits:.2f} bits: {shares}. Compared with fp32, training under it is "
        f"predicted to raise the held-out loss by about {rise}{terms.unit} ({low} to {high}). That interval is within "
        f"the margin of {margin:g}. It covers the noise of the batches and the prediction's usual error."
    )


def _about_length(updates: int) -> str:
    length = f"of {counted(updates, 'update')}" if updates else "as long as the one that trained these weights"
    return (
        f" This holds for a run {length}. Low precision usually costs a longer run more, and "
        "`fpharness compare ... --horizon N` forecasts the cost for N updates."
    )


def _about_speed(question: Question, choice: Choice) -> str:
    quantized = {name for group, mode in choice.items() if MODES[mode].operands for name in group.names}
    modules = (item for wrapper in question.subject.wrappers for item in wrapper.model.named_modules())
    shapes = [shape for name, module in modules if name in quantized and (shape := linear_shape(module))]
    small = sum(outputs <= SMALL_LAYER[0] or inputs <= SMALL_LAYER[1] for outputs, inputs in shapes)
    if not (question.target and small):
        return ""
    return (
        f" {small} of its {len(shapes)} quantized layers are too small to run faster on {question.target.name}: on an "
        f"H100, torchao finds FP8 no faster unless a layer has over {SMALL_LAYER[0]:,} outputs and "
        f"{SMALL_LAYER[1]:,} inputs."
    )


def advice_for(question: Question, observer: Observer) -> Advice:
    """Return the plan with the fewest bits that is expected to stay within the margin, and all measurements."""
    groups, margin, updates = question.groups, question.margin, len(question.training_losses)
    shares = {group: group.work / sum(each.work for each in groups) for group in groups}
    # The search favors measurements that were low by chance, so the plan is checked on other batches.
    predict, check = (Predictor(question.subject, batches, question.training_losses) for batches in question.samples)
    table = _measure(groups, question.modes, predict, observer)
    choice, whole = _choose(table, shares, margin, check, question.target)
    plan = _advised(choice, whole, shares, question.target)
    return Advice(
        run=question.run,
        update=updates,
        loss_margin=margin,
        aim=_AIM * margin,
        learning_slope=predict.slope,
        layers={
            group.label: LayerAdvice(modules=list(group.names), share=share, mode=choice[group], modes=table[group])
            for group, share in shares.items()
        },
        modes=table[None],
        plan=plan,
        answer=_answer(plan, margin, question.terms) + _about_length(updates) + _about_speed(question, choice),
        caveat=_CAVEAT,
    )
