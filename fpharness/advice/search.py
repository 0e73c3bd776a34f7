"""Measures each layer in each mode, chooses the cheapest plan, and then measures that plan as a whole.

For a horizon, each layer's forward and backward passes are chosen separately. That search is repeated for each length
of a final phase in BF16, since a longer phase costs more time and allows more harm before it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from fpharness.advice.answer import answer_to, caveat_for
from fpharness.advice.cost_model import (
    MODEL_ERROR,
    Sensitivity,
    bits_of,
    cheapest,
    cheapest_of_few_kinds,
    learning_slope,
)
from fpharness.advice.horizon import Outlook, outlooks
from fpharness.advice.layers import Group, layer_modes
from fpharness.advice.question import PASS_SHARES, Choice, Question
from fpharness.advice.result import Advice, AdvisedPlan, LayerAdvice, Prediction
from fpharness.advice.sensitivity import SensitivityMeter, Subject
from fpharness.numerics.modes import FP32, UNQUANTIZED, Mode
from fpharness.numerics.plans import Plan
from fpharness.observer import Observer
from fpharness.precision.linear_layers import linear_shape

_AIM = 1 / MODEL_ERROR[1]  # aim below this share of the margin, to leave room for the cost model's error

Table = dict[Group | None, dict[str, Sensitivity]]  # by group and mode. The group None is the whole model
Candidate = tuple[Choice, AdvisedPlan]
Options = dict[Mode, tuple[float, float]]  # each mode's price and harm


class Predictor:
    """Measures plans on one sample of batches, and predicts their cost."""

    def __init__(self, subject: Subject, batches: Sequence[Any], training_losses: Sequence[float]) -> None:
        meter = SensitivityMeter(subject, batches)
        self.measure, self.loss = cache(meter.measure), meter.loss
        self.slope = learning_slope(training_losses, meter.loss)

    def __call__(self, measured: Sensitivity, outlook: Outlook) -> Prediction:
        low, high = outlook.interval(measured, self.slope)
        return Prediction(
            predicted_difference=outlook.rise(measured, self.slope),
            low=low,
            high=high,
            forward_loss=measured.forward,
            gradient_error=math.sqrt(measured.noise),
            gradient_bias=math.sqrt(measured.bias),
        )


def _backward_only(plan: Plan) -> Plan:
    layers = tuple((pattern, FP32.with_backward(mode.backward)) for pattern, mode in plan.layers)
    return Plan(FP32.with_backward(plan.mode.backward), layers)


def _sensitivity(question: Question, predict: Predictor, plan: Plan) -> Sensitivity:
    """Measure the plan. For a horizon, also measure the two values that the extrapolation needs."""
    measured = predict.measure(plan)
    if not question.horizon:
        return measured
    coarseness = sum(
        share * 4.0 ** -min(operands.inputs.mantissa_bits, operands.weights.mantissa_bits)
        for group, share in question.shares.items()
        if (operands := plan.mode_of(group.names[0]).forward.operands)
    )
    backward = predict.measure(_backward_only(plan))
    return replace(measured, backward_noise=backward.noise, coarseness=abs(predict.loss) * coarseness)


def _measure(question: Question, predict: Predictor, observer: Observer) -> tuple[Table, Table]:
    """Measure each group in each mode: in both passes, and for a horizon also in the backward pass alone.

    The other groups run in FP32, so that BF16's rounding is not counted in every row.
    """
    both: Table = {group: {} for group in (*question.groups, None)}
    backward: Table = {group: {} for group in both}
    cells = [(group, mode) for group, mode in product(both, question.modes) if group is None or mode in group.modes]
    for done, (group, mode) in enumerate(cells, 1):
        choice = {each: mode if group in (each, None) and mode in each.modes else "fp32" for each in question.groups}
        plan = Plan.parse("fp32" if group else UNQUANTIZED.name, layer_modes(choice), modes=question.own_modes)
        both[group][mode] = _sensitivity(question, predict, plan)
        if question.horizon:
            backward[group][mode] = _sensitivity(question, predict, _backward_only(plan))
        observer.progress("Measuring", done, len(cells))
    return both, backward


def _options(question: Question, tables: tuple[Table, Table], slope: float, outlook: Outlook) -> list[Options]:
    """Return the options of each group. For a horizon, each has two entries: its forward and its backward pass."""

    def priced(share: float, harms: dict[str, float]) -> Options:
        by_mode = {UNQUANTIZED: 0.0} | {question.modes[name]: harm for name, harm in harms.items()}
        return {mode: (share * question.price(mode), harm) for mode, harm in by_mode.items()}

    options = []
    for group, share in question.shares.items():
        both, backward = ({mode: outlook.rise(each, slope) for mode, each in table[group].items()} for table in tables)
        if question.horizon:
            forward = {mode: abs(both[mode] - backward[mode]) for mode in both}  # only noise makes it negative
            options += [priced(share * PASS_SHARES[0], forward), priced(share * PASS_SHARES[1], backward)]
        else:
            options.append(priced(share, both))
    return options


def _plan_of(question: Question, choice: Choice) -> Plan:
    """Return the choice as a plan.

    For a horizon, the most used mode becomes the plan's default, if that leaves every layer's mode unchanged.
    """
    layers = layer_modes({group: mode.name for group, mode in choice.items()})
    default = layers.pop("", (FP32 if FP32 in choice.values() else UNQUANTIZED).name)
    plan = Plan.parse(default, layers, modes=question.own_modes)
    if not question.horizon:
        return plan
    usual = max(choice.values(), key=lambda mode: sum(group.work for group in choice if choice[group] == mode))
    short = Plan(usual, tuple(entry for entry in plan.layers if entry[1] != usual))
    names = [name for group in choice for name in group.names]
    # Include the linear layers that the sampled batches never called.
    names += [name for name, module in question.modules if linear_shape(module)]
    return short if all(short.mode_of(name) == plan.mode_of(name) for name in names) else plan


def _choose(question: Question, options: list[Options], check: Predictor, outlook: Outlook) -> Candidate:
    """Return the cheapest plan whose upper bound is within the margin. Fall back to FP32.

    The knapsack search adds up the layers' predictions, but together they can do more harm than that sum. So we
    measure each chosen plan as a whole, and search again with a smaller budget until one passes.
    """

    def checked(modes: Sequence[Mode]) -> Candidate:
        choice = dict(zip(question.groups, modes, strict=True))
        tail = outlook.tail if any(mode.quantized for mode in modes) else 0.0
        measured = _sensitivity(question, check, _plan_of(question, choice))
        return choice, _advised(question, choice, tail, check(measured, replace(outlook, tail=tail)))

    budget = _AIM * question.margin
    search = cheapest_of_few_kinds if question.target else cheapest  # each further mode is more work to deploy
    while True:
        chosen = search(options, budget)
        choice, plan = checked([*map(Mode.with_backward, chosen[::2], chosen[1::2])] if question.horizon else chosen)
        if plan.forecast.high <= question.margin:
            return choice, plan
        spent = sum(choices[mode][1] for choices, mode in zip(options, chosen, strict=True))
        if not spent:  # no smaller budget would change the plan
            return checked([FP32] * len(question.groups))
        budget = spent * float(np.clip(question.margin / plan.forecast.high, 0.5, 0.95))


def _advised(question: Question, choice: Choice, tail: float, prediction: Prediction) -> AdvisedPlan:
    """Return the record of a plan that spends the share ``tail`` of its updates in BF16, after a switch."""
    plan, shares = _plan_of(question, choice), question.flop_shares(choice, tail)
    by_bits = defaultdict[int, float](float)
    for mode, share in shares:
        by_bits[bits_of(mode)] += share
    return AdvisedPlan(
        mode=plan.mode.forward.name,
        backward=plan.mode.backward.name if plan.mode.pair else None,
        layers=plan.layer_modes,
        modes={name: dict(definition) for name, definition in plan.own_modes.items()},
        switch_at=1 - tail if tail else None,
        switch_to=UNQUANTIZED.name if tail else None,
        target=question.target.name if question.target else None,
        average_bits=round(sum(bits * share for bits, share in by_bits.items()), 6),
        share_by_bits=dict(sorted(by_bits.items(), reverse=True)),
        matmul_time=round(sum(question.price(mode) * share for mode, share in shares) / question.price(UNQUANTIZED), 6),
        forecast=prediction,
    )


def advice_for(question: Question, observer: Observer) -> Advice:
    """Return the cheapest plan that is expected to stay within the margin, together with all the measurements."""
    # The search favors measurements that were low by chance, so the plan is checked on other batches.
    predict, check = (Predictor(question.subject, batches, question.training_losses) for batches in question.samples)
    both, backward = tables = _measure(question, predict, observer)
    runs = outlooks(question.updates, question.horizon)
    candidates = [_choose(question, _options(question, tables, predict.slope, run), check, run) for run in runs]
    choice, plan = min(candidates, key=lambda candidate: candidate[1].matmul_time)

    def predictions(row: dict[str, Sensitivity]) -> dict[str, Prediction]:
        return {mode: predict(measured, runs[0]) for mode, measured in row.items()}

    layers = {
        group.label: LayerAdvice(
            modules=list(group.names),
            share=share,
            mode=choice[group].name,
            modes=predictions(both[group]),
            backward_modes=predictions(backward[group]),
        )
        for group, share in question.shares.items()
    }
    return Advice(
        run=question.run,
        update=question.updates,
        horizon=question.horizon,
        loss_margin=question.margin,
        aim=_AIM * question.margin,
        learning_slope=predict.slope,
        layers=layers,
        modes=predictions(both[None]),
        backward_modes=predictions(backward[None]),
        plan=plan,
        answer=answer_to(question, choice, plan),
        caveat=caveat_for(question),
    )
