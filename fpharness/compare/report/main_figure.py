"""The report's main figure: each arm's interval against the margin, or its forecast if there is one."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fpharness.advice.terms import Terms
from fpharness.compare.report.table import status_of, verdict_shown
from fpharness.compare.results.result import ComparisonResult, Forecast, HeldOutLoss, JudgedLoss
from fpharness.errors import counted

_VERDICT_COLORS = {"no_worse": "#0b7a41", "worse": "#b3261e", "diverged": "#b3261e"}
_UNSETTLED_COLOR = "#9a7000"
_MOST_COLUMNS = 3


def _draw_forecast(axes: Axes, label: str, forecast: Forecast, whole: HeldOutLoss, margin: float, terms: Terms) -> None:
    color = _VERDICT_COLORS.get(forecast.verdict, _UNSETTLED_COLOR)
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
    axes.axhline(margin, color=_VERDICT_COLORS["worse"], linestyle=":", linewidth=1.4)
    place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    axes.annotate("margin", (1, margin), (3, -3), color=_VERDICT_COLORS["worse"], size=9, **place)  # type: ignore[arg-type]
    axes.set_xscale("log")
    axes.set_xticks(ticks := [*lengths, updates[-1]], [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    verdict = "no verdict" if forecast.withheld else forecast.verdict.replace("_", " ")
    axes.set_title(f"{label}: {terms.number(means[-1])}, {verdict}", color=color, weight="bold", loc="left", size=11)


def _forecast_figure(comparison: ComparisonResult) -> Figure | None:
    """Return a panel for each arm that has a forecast, or None if none has."""
    arms = [
        (label, arm.forecast, arm.held_out_loss)
        for label, arm in comparison.modes.items()
        if arm.forecast and arm.forecast.path and arm.held_out_loss
    ]
    if not (arms and comparison.loss_margin):
        return None
    rows, terms = math.ceil(len(arms) / _MOST_COLUMNS), comparison.terms
    figure = Figure(figsize=(10.3, 0.5 + 2.7 * rows), layout="constrained")
    for number, arm in enumerate(arms, 1):
        axes = figure.add_subplot(rows, math.ceil(len(arms) / rows), number)
        _draw_forecast(axes, *arm, comparison.loss_margin, terms)
    figure.supxlabel("Length of the run, in updates", size=10)
    figure.supylabel(f"Held-out loss minus {comparison.baseline}'s", size=10)
    return figure


def _draw_interval(axes: Axes, metrics: JudgedLoss | None, row: float, color: str, hollow: bool) -> None:
    if metrics is not None and metrics.difference is not None:
        if metrics.low is not None and metrics.high is not None:
            axes.plot([metrics.low, metrics.high], [row, row], color=color, linewidth=1 if hollow else 3)
        face = "white" if hollow else color
        axes.plot(metrics.difference, row, "o", color=color, markerfacecolor=face, markersize=4.5 if hollow else 7)


def _set_axis(axes: Axes, losses: list[HeldOutLoss], margin: float) -> None:
    """Make the axis linear up to the margin and logarithmic beyond it, so that a bad arm fits beside a good one."""
    drawn = [each for loss in losses for each in (loss, loss.in_fp32) if each]
    ends = [end for each in drawn for end in (each.low, each.difference, each.high) if end is not None]
    left, right = min(-0.3 * margin, 1.3 * min(ends)), max(2 * margin, 1.3 * max(ends))
    decades = math.ceil(math.log10(max(-left, right) / margin))
    steps = [0.5, 1, 2, 5] if decades <= 1 else [*10.0 ** np.arange(0, decades + 1, math.ceil(decades / 4))]
    ticks = [tick for step in steps for tick in (-step * margin, step * margin) if left <= tick <= right]
    axes.set_xscale("symlog", linthresh=margin, linscale=max(1, decades / 3))
    axes.set_xticks([0, *ticks], [f"{tick:.3g}" for tick in (0, *ticks)])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(left, right)
    axes.axvspan(margin, right, color=_VERDICT_COLORS["worse"], alpha=0.06, linewidth=0)


def main_figure(comparison: ComparisonResult) -> Figure | None:
    """Return the figure, or None if no arm has a measured difference from the baseline."""
    if figure := _forecast_figure(comparison):
        return figure
    arms = {label: metrics for label, metrics in comparison.modes.items() if label != comparison.baseline}
    losses = [metrics.held_out_loss for metrics in arms.values() if metrics.held_out_loss]
    margin, terms = comparison.loss_margin, comparison.terms
    if not margin or all(loss.difference is None for loss in losses):
        return None
    figure = Figure(figsize=(10.3, 0.95 + 0.42 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for row, (metrics, loss) in enumerate(zip(arms.values(), losses, strict=True)):
        color = _VERDICT_COLORS.get(status_of(metrics), _UNSETTLED_COLOR)
        _draw_interval(axes, loss, row - 0.1, color, hollow=False)
        _draw_interval(axes, loss.in_fp32, row + 0.2, color, hollow=True)
        beside = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points", "va": "center"}
        axes.annotate(verdict_shown(metrics), (1, row), (10, 0), color=color, weight="bold", **beside)  # type: ignore[arg-type]
        if loss.difference is not None:
            seeds = len(loss.by_seed or ())
            trend = ", growing" if metrics.trend == "growing" else ""
            text = f"{terms.number(loss.difference)}, {counted(seeds, 'seed')}{trend}"
            axes.annotate(text, (1, row), (90, 0), **beside)  # type: ignore[arg-type]
    _set_axis(axes, losses, margin)
    for place, name, color, dash in ((0, comparison.baseline, "#444444", "-"), (margin, "margin", "#b3261e", "--")):
        axes.axvline(place, color=color, linestyle=dash, linewidth=1)
        axes.text(place, 1.01, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color=color)
    axes.set_yticks(range(len(arms)), list(arms), weight="bold")
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(f"Held-out loss minus {comparison.baseline}'s" + (f", in{terms.unit}" if terms.unit else ""))
    return figure
