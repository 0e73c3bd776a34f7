"""Where each arm's interval lies on the report's first figure, in percent of its width."""

from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from fpharness.analysis.comparison_result import ComparisonResult, LossMetrics
from fpharness.analysis.pairing import CONTROL
from fpharness.analysis.wording import terms_for

_FARTHEST = 4  # in margins; an arm beyond gets an arrow, so that the rest stay legible


@dataclass(frozen=True)
class Bar:
    low: float
    mean: float
    high: float
    beyond: int  # -1 or 1 if the mean is off the scale on that side
    difference: str
    bounds: str | None


@dataclass(frozen=True)
class Intervals:
    zero: float
    margin: float
    ticks: list[tuple[float, str]]
    control: Bar | None
    bars: dict[str, tuple[Bar | None, Bar | None]]  # by label: in its own precision, and run in FP32


def intervals_of(comparison: ComparisonResult) -> Intervals | None:
    margin = comparison.loss_margin
    number = terms_for(comparison.script).number
    losses = {label: f.held_out_loss for label, f in comparison.modes.items() if label != comparison.baseline}
    drawn = [each for loss in losses.values() if loss for each in (loss, loss.in_fp32) if each]
    values = [value for each in drawn for value in (each.low, each.difference, each.high) if value is not None]
    if not (values and margin):
        return None
    near = [value for value in values if abs(value) <= _FARTHEST * margin]
    left, right = min(-0.25 * margin, *near, 0), max(1.25 * margin, *near, 0)
    left, right = left - 0.05 * (right - left), right + 0.05 * (right - left)

    def place(value: float) -> float:
        return round(100 * min(1, max(0, (value - left) / (right - left))), 2)

    def bar(metrics: LossMetrics | None) -> Bar | None:
        if metrics is None or (mean := metrics.difference) is None:
            return None
        low, high = (mean if bound is None else bound for bound in (metrics.low, metrics.high))
        bounds = None if metrics.low is None else f"{number(low)} to {number(high)}"
        return Bar(place(low), place(mean), place(high), (mean > right) - (mean < left), number(mean), bounds)

    bars = {label: (bar(loss), bar(loss.in_fp32)) for label, loss in losses.items() if loss}
    ticks = [tick for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(left, right) if left <= tick <= right]
    labelled = [(place(tick), f"{round(tick, 12) + 0:g}") for tick in ticks]
    return Intervals(place(0), place(margin), labelled, bars.get(CONTROL, (None,))[0], bars)
