"""The result of ``advise``: the record that ``--json`` prints, its tables, and the plan as a TOML file."""

import math
from decimal import Decimal
from typing import Any

import tomli_w

from fpharness.advice.limits import DEFAULT_LOSS_MARGIN, LEAST_UPDATES, USUAL_REACH
from fpharness.advice.terms import percent
from fpharness.errors import counted
from fpharness.json_record import JsonRecord, Number

BASELINE = "fp32"  # every prediction is relative to this mode


class Prediction(JsonRecord):
    """The prediction for one mode in one layer, or for a whole plan. If it overflowed, the values are not finite."""

    predicted_difference: Number  # the held-out loss after training in that mode or plan, minus FP32's
    # The ends of the prediction's interval, which covers the noise of the batches and the cost model's usual error.
    low: Number
    high: Number
    forward_loss: Number  # the rise in loss from running the current weights in that mode or plan
    gradient_error: Number  # the norm of the gradient's error, relative to the gradient's norm
    gradient_bias: Number  # the same, for the part of the error that all batches share


class LayerAdvice(JsonRecord):
    modules: list[str]
    share: float  # of the model's multiplications
    mode: str  # the mode that the plan gives it
    modes: dict[str, Prediction]  # each measured with the other layers in FP32
    backward_modes: dict[str, Prediction]  # with only the backward pass quantized; empty without a horizon


class AdvisedPlan(JsonRecord):
    mode: str
    backward: str | None
    switch_at: float | None  # as a fraction of the run
    switch_to: str | None
    target: str | None
    layers: dict[str, str]  # by pattern
    modes: dict[str, dict[str, Any]]  # the definitions of the user's own modes that it uses
    average_bits: float
    share_by_bits: dict[int, float]  # of the whole run's weight-matmul FLOPs
    matmul_time: float  # an estimate, relative to BF16. See Question.price
    forecast: Prediction  # for the whole plan, measured on batches that were not used to choose it


class Advice(JsonRecord):
    run: str
    update: int  # the updates that the measured weights were trained for
    horizon: int | None  # the length of the run that the plan is for, or None if that is ``update``
    loss_margin: float
    aim: float  # the highest predicted difference that the plan may have. Its interval must also end within the margin
    sentences: int | None = None  # for a translation run, the training pairs in each of the two samples
    learning_slope: float
    layers: dict[str, LayerAdvice]  # by label
    modes: dict[str, Prediction]  # each mode applied to all layers at once
    backward_modes: dict[str, Prediction]
    plan: AdvisedPlan
    answer: str
    caveat: str
    output: str | None = None
    command: str | None = None  # the comparison that tests the plan
    train_command: str | None = None


def rounded(value: float, margin: float) -> str:
    """Format a loss with one significant digit, as its interval is wide. Drop digits below about 1% of the margin."""
    if not math.isfinite(value):
        return "overflow"
    places = min(2 - math.floor(math.log10(margin)), -math.floor(math.log10(value or margin)))
    return f"{Decimal(str(round(value, places))).normalize():f}"


def _interval_cell(prediction: Prediction, margin: float) -> str:
    low, high = rounded(prediction.low, margin), rounded(prediction.high, margin)
    return high if low == high else f"<{high}" if low == "0" else f"{low}-{high}"


def _prediction_rows(advice: Advice, field: str) -> list[list[str]]:
    def cells(measured: Advice | LayerAdvice) -> list[str]:
        texts = {mode: _interval_cell(each, advice.loss_margin) for mode, each in getattr(measured, field).items()}
        return [texts.get(mode, "-") for mode in advice.modes]

    rows = [[label, f"{layer.share:.1%}", *cells(layer), layer.mode] for label, layer in advice.layers.items()]
    return [["Layer", "FLOPs", *advice.modes, "Plan"], *rows, ["All layers", "100.0%", *cells(advice), ""]]


def prediction_tables(advice: Advice, unit: str = "") -> dict[str, list[list[str]]]:
    """Return the rows of each table, by its title."""
    length = f" after {counted(advice.horizon, 'update')}" if advice.horizon else ""
    title = f"The predicted rise in held-out loss{length}, {unit}from training one layer in each mode"
    tables = {title: _prediction_rows(advice, "modes")}
    if advice.horizon:
        tables["The same, if only its backward pass is in that mode"] = _prediction_rows(advice, "backward_modes")
    return tables


def plan_rows(advice: Advice) -> list[list[str]]:
    def cells(prediction: Prediction) -> list[str]:
        forward = rounded(prediction.forward_loss, advice.loss_margin)
        shares = percent(prediction.gradient_error), percent(prediction.gradient_bias)
        return [forward, *shares, _interval_cell(prediction, advice.loss_margin)]

    quantized = {label: layer for label, layer in advice.layers.items() if layer.mode in layer.modes}
    rows = [[label, layer.mode, *cells(layer.modes[layer.mode])] for label, layer in quantized.items()]
    header = ["Layer", "Plan", "Forward loss", "Gradient error", "Gradient bias", "Predicted"]
    return [header, *rows, ["The whole plan", "", *cells(advice.plan.forecast)]]


def plan_text(advice: Advice) -> str:
    plan = advice.plan
    keys = plan.model_dump(include={"mode", "backward", "switch_at", "switch_to", "target", "layers", "modes"})
    length = f" in a run of {counted(advice.horizon, 'update')}" if advice.horizon else ""
    updates = ",\n# with --updates, since switch_at is a fraction of the run" if plan.switch_at else ""
    return (
        f"# Advised by fpharness: {plan.average_bits:.2f} bits on average, for a margin of {advice.loss_margin:g}"
        f"{length}.\n# It is a prediction, made at update {advice.update:,}. To test it, name this file as an arm of "
        f"`fpharness compare`{updates}.\n\n"
        + tomli_w.dumps({"precision": {key: value for key, value in keys.items() if value}})
    )


def compare_options(advice: Advice, plan_file: str) -> list[str]:
    """Return the options with which ``compare`` checks the plan. For a distant horizon, they ask for a forecast."""
    words = ["--precision", f"{BASELINE},{plan_file}"]
    if advice.loss_margin != DEFAULT_LOSS_MARGIN:
        words += ["--loss-margin", repr(advice.loss_margin)]
    if advice.horizon:
        short = max(advice.update, advice.horizon // USUAL_REACH)
        forecasts = LEAST_UPDATES <= short <= advice.horizon / USUAL_REACH * 2  # a nearer horizon is run in full
        words += ["--updates", *([str(short), "--horizon"] if forecasts else []), str(advice.horizon)]
    return words
