"""What ``advise`` found: the record that ``--json`` prints, its table, and the plan as a file."""

import math

import tomli_w

from fpharness.json_record import JsonRecord, Number


class Forecast(JsonRecord):
    """Of one mode in one place, or of a whole plan. A figure is not finite if the mode overflowed."""

    predicted_difference: Number  # in held-out loss after training, above FP32
    forward_loss: Number  # the rise in loss with the weights as they are
    gradient_error: Number  # a share of the whole gradient's norm
    gradient_bias: Number  # likewise: the part that all batches share


class LayerAdvice(JsonRecord):
    modules: list[str]
    share: float  # of the multiplications
    mode: str  # the plan's
    modes: dict[str, Forecast]  # each with the other layers in FP32


class AdvisedPlan(JsonRecord):
    mode: str
    layers: dict[str, str]  # by pattern
    target: str | None = None
    average_bits: float
    share_by_bits: dict[int, float]
    forecast: Forecast  # from the whole plan, on other batches than it was chosen by


class Advice(JsonRecord):
    run: str
    update: int
    loss_margin: float
    aim: float  # the most that the plan's predicted difference may be
    sentences: int | None = None  # training pairs in each of the two samples, of a run of our trainer
    learning_slope: float
    layers: dict[str, LayerAdvice]  # by label
    modes: dict[str, Forecast]  # each in all layers
    plan: AdvisedPlan
    answer: str
    caveat: str
    output: str | None = None
    command: str | None = None


def figure(value: float, margin: float) -> str:
    """To a hundredth of the margin."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(margin)))}f}" if math.isfinite(value) else "overflow"


def prediction_rows(advice: Advice) -> list[list[str]]:
    def cells(forecasts: dict[str, Forecast]) -> list[str]:
        found = {mode: figure(own.predicted_difference, advice.loss_margin) for mode, own in forecasts.items()}
        return [found.get(mode, "-") for mode in advice.modes]

    rows = [[label, f"{own.share:.1%}", *cells(own.modes), own.mode] for label, own in advice.layers.items()]
    return [["Layer", "Products", *advice.modes, "Plan"], *rows, ["All layers", "100.0%", *cells(advice.modes), ""]]


def plan_rows(advice: Advice) -> list[list[str]]:
    def cells(forecast: Forecast) -> list[str]:
        shares = (f"{forecast.gradient_error:.1%}", f"{forecast.gradient_bias:.1%}")
        return [
            figure(forecast.forward_loss, advice.loss_margin),
            *shares,
            figure(forecast.predicted_difference, advice.loss_margin),
        ]

    rows = [
        [label, own.mode, *cells(own.modes[own.mode])] for label, own in advice.layers.items() if own.mode in own.modes
    ]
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
