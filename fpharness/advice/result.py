"""The result of ``advise``: the record that ``--json`` prints, its tables, and the plan as a TOML file."""

import math

import tomli_w

from fpharness.json_record import JsonRecord, Number


class Prediction(JsonRecord):
    """The prediction for one mode in one layer, or for a whole plan. If it overflowed, the values are not finite."""

    predicted_difference: Number  # the held-out loss after training under it, minus FP32's
    forward_loss: Number  # the rise in loss from running the present weights under it
    gradient_error: Number  # the norm of the gradient's error, relative to the gradient's norm
    gradient_bias: Number  # the same, for the part of the error that all batches share


class LayerAdvice(JsonRecord):
    modules: list[str]
    share: float  # of the model's multiplications
    mode: str  # the mode that the plan gives it
    modes: dict[str, Prediction]  # each measured with the other layers in FP32


class AdvisedPlan(JsonRecord):
    mode: str
    layers: dict[str, str]  # by pattern
    target: str | None = None
    average_bits: float
    share_by_bits: dict[int, float]
    forecast: Prediction  # for the whole plan, measured on batches that were not used to choose it


class Advice(JsonRecord):
    run: str
    update: int
    loss_margin: float
    aim: float  # the highest predicted difference that the plan may have
    sentences: int | None = None  # for a translation run, the training pairs in each of the two samples
    learning_slope: float
    layers: dict[str, LayerAdvice]  # by label
    modes: dict[str, Prediction]  # each mode applied to all layers at once
    plan: AdvisedPlan
    answer: str
    caveat: str
    output: str | None = None
    command: str | None = None


def _loss_cell(value: float, margin: float) -> str:
    """Format a loss with enough decimal places to show a hundredth of the margin."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(margin)))}f}" if math.isfinite(value) else "overflow"


def prediction_rows(advice: Advice) -> list[list[str]]:
    def cells(predictions: dict[str, Prediction]) -> list[str]:
        texts = {mode: _loss_cell(each.predicted_difference, advice.loss_margin) for mode, each in predictions.items()}
        return [texts.get(mode, "-") for mode in advice.modes]

    rows = [[label, f"{layer.share:.1%}", *cells(layer.modes), layer.mode] for label, layer in advice.layers.items()]
    return [["Layer", "FLOPs", *advice.modes, "Plan"], *rows, ["All layers", "100.0%", *cells(advice.modes), ""]]


def plan_rows(advice: Advice) -> list[list[str]]:
    def cells(prediction: Prediction) -> list[str]:
        forward = _loss_cell(prediction.forward_loss, advice.loss_margin)
        predicted = _loss_cell(prediction.predicted_difference, advice.loss_margin)
        return [forward, f"{prediction.gradient_error:.1%}", f"{prediction.gradient_bias:.1%}", predicted]

    quantized = {label: layer for label, layer in advice.layers.items() if layer.mode in layer.modes}
    rows = [[label, layer.mode, *cells(layer.modes[layer.mode])] for label, layer in quantized.items()]
    header = ["Layer", "Plan", "Forward loss", "Gradient error", "Gradient bias", "Predicted"]
    return [header, *rows, ["The whole plan", "", *cells(advice.plan.forecast)]]


def plan_text(advice: Advice) -> str:
    plan = advice.plan
    keys = {"mode": plan.mode, "target": plan.target, "layers": plan.layers}
    return (
        f"# Advised by fpharness: {plan.average_bits:.2f} bits on average, for a margin of {advice.loss_margin:g}.\n"
        "# It is a prediction. To test it, name this file as an arm of `fpharness compare`.\n\n"
        + tomli_w.dumps({"precision": {key: value for key, value in keys.items() if value}})
    )
