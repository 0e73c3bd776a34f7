"""The main figure of a report with a forecast: each arm's measured gaps, their extrapolation, and the margin."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fpharness.advice.terms import Terms
from fpharness.compare.results.result import ComparisonResult, Forecast, HeldOutLoss
from fpharness.compare.results.traits import traits_of_result

VERDICT_COLORS = {"no_worse": "#0b7a41", "worse": "#b3261e", "diverged": "#b3261e"}
UNSETTLED_COLOR = "#9a7000"
_MOST_COLUMNS = 3


def _draw_arm(axes: Axes, label: str, forecast: Forecast, whole: HeldOutLoss, margin: float, terms: Terms) -> None:
    color = VERDICT_COLORS.get(forecast.verdict, UNSETTLED_COLOR)
    lengths, gaps = zip(*((p.updates, p.difference) for p in forecast.measured or ()), strict=True)
    updates, means, lows, highs = zip(
        *((p.updates, p.difference, p.low, p.high) for p in forecast.path or ()), strict=True
    )
    axes.fill_between(updates, lows, highs, color=color, alpha=0.15, linewidth=0)
    axes.plot(updates, means, "--", color=color, linewidth=1.8)
    axes.plot(updates[-1], means[-1], "D", color=color, clip_on=False)
    axes.plot(lengths, gaps, "o-", color="#1c2026", markerfacecolor="#1c2026" if forecast.from_branches else "white")
    if forecast.from_branches and whole.difference is not None:
        axes.plot(lengths[-1], whole.difference, "o", color="#1c2026", markerfacecolor="white")
    axes.axhline(0, color="#444444", linewidth=0.8)
    axes.axhline(margin, color=VERDICT_COLORS["worse"], linestyle=":", linewidth=1.4)
    place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    axes.annotate("margin", (1, margin), (3, -3), color=VERDICT_COLORS["worse"], size=9, **place)  # type: ignore[arg-type]
    axes.set_xscale("log")
    axes.set_xticks(ticks := [*lengths, updates[-1]], [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    verdict = "no verdict" if forecast.withheld else forecast.verdict.replace("_", " ")
    axes.set_title(f"{label}: {terms.number(means[-1])}, {verdict}", color=color, weight="bold", loc="left", size=11)


def forecast_figure(comparison: ComparisonResult) -> Figure | None:
    """Return a panel for each arm that has a forecast, or None if none has."""
    arms = [
        (label, arm.forecast, arm.held_out_loss)
        for label, arm in comparison.modes.items()
        if arm.forecast and arm.forecast.path and arm.held_out_loss
    ]
    if not (arms and comparison.loss_margin):
        return None
    rows, terms = math.ceil(len(arms) / _MOST_COLUMNS), traits_of_result(comparison).terms
    figure = Figure(figsize=(10.3, 0.5 + 2.7 * rows), layout="constrained")
    for number, arm in enumerate(arms, 1):
        _draw_arm(figure.add_subplot(rows, math.ceil(len(arms) / rows), number), *arm, comparison.loss_margin, terms)
    figure.supxlabel("Length of the run, in updates", size=10)
    figure.supylabel(f"Held-out loss minus {comparison.baseline}'s", size=10)
    return figure
