"""The report's plots, each an SVG image."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from fpharness.experiments.figures import Groups, paired
from fpharness.experiments.records import RunRecord, smoothed

_COLOURS = (
    "#444444",
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7b3294",
)  # after Okabe and Ito
_DASHES = ("-", "--", ":", "-.")  # modes often lie on top of each other
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # labels can be folder names
    "svg.hashsalt": "fpharness",
}
_MOST_POINTS = 600


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes


def _each(groups: Groups) -> Iterator[tuple[Sequence[RunRecord], dict[str, Any]]]:
    for (label, records), colour, dash in zip(groups.items(), cycle(_COLOURS), cycle(_DASHES)):
        if records := [record for record in records if record.steps or record.skips]:
            yield records, {"label": label, "color": colour, "linestyle": dash, "linewidth": 1.6}


def _line(axes: Axes, curves: Sequence[np.ndarray], style: dict[str, Any]) -> None:
    """The mean over seeds, inside a band from the least to the greatest."""
    if length := min(map(len, curves), default=0):
        at = np.unique(np.linspace(0, length - 1, _MOST_POINTS).astype(int))
        values = np.stack([curve[at] for curve in curves])
        axes.plot(at + 1, values.mean(0), **style)
        axes.fill_between(at + 1, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0)


def _loss(axes: Axes, groups: Groups) -> None:
    for records, style in _each(groups):
        _line(axes, [record.loss_curve for record in records], style)
    axes.set(xlabel="Update", ylabel="Loss per target token")


def _difference(axes: Axes, groups: Groups) -> None:
    name, baseline = next(iter(groups.items()))
    for records, style in _each(groups):
        if style["label"] != name:
            pairs = [(a.loss_curve, b.loss_curve) for a, b in paired(baseline, records)]
            _line(axes, [b[: len(a)] - a[: len(b)] for a, b in pairs], style)
    axes.axhline(0, color=_COLOURS[0], linewidth=0.8)
    axes.set(xlabel="Update", ylabel="Loss minus the baseline's")


def _scale(axes: Axes, groups: Groups) -> None:
    for (record, *_), style in _each(groups):
        if record.recipe.precision.plan.scaled or record.skips:
            attempts = sorted((event.attempt, np.log2(event.loss_scale)) for event in record.attempts)
            axes.step(*zip(*attempts, strict=True), where="post", **style)
            skips = record.skips
            axes.plot([s.attempt for s in skips], np.log2([s.loss_scale for s in skips]), "x", color=style["color"])
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Attempt", ylabel="Loss scale, as a power of 2")


def _exponents(axes: Axes, groups: Groups) -> None:
    for (record, *_), style in _each(groups):
        if record.last_probe:
            histograms = [h for layer in record.last_probe.layers.values() for h in layer.histograms()]
            counts: Counter[int] = Counter()
            for histogram in histograms:
                counts.update(dict(enumerate(histogram.counts, histogram.lowest_exponent)))
            total, span = sum(histogram.values for histogram in histograms), range(-44, 20)
            style["label"] += f" ({1 - counts.total() / total:.1%} zero)"
            axes.step(span, [100 * counts[exponent] / total for exponent in span], where="post", **style)
    for start, end, label, colour in (
        (-44, -24, "lost", "#d55e00"),
        (-24, -14, "subnormal", "#e69f00"),
        (16, 20, "inf", "#d55e00"),
    ):
        axes.axvspan(start, end, color=colour, alpha=0.1, linewidth=0)
        axes.text(
            (start + end) / 2, 1.01, label, transform=axes.get_xaxis_transform(), ha="center", va="bottom", size=8
        )
    axes.set(xlabel="Scaled gradient, as a power of 2", ylabel="Share of values (%)", xlim=(-44, 20))


def _speed(axes: Axes, groups: Groups) -> None:
    for records, style in _each(groups):
        window = max(1, len(records[0].steps) // 10)
        _line(axes, [smoothed(r.step_tokens, window) / smoothed(r.step_seconds, window) for r in records], style)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set(xlabel="Update", ylabel="Tokens per second", ylim=(0, None))


_PLOTS: tuple[tuple[str, str, Callable[[Axes, Groups], None]], ...] = (
    ("Training loss", "Smoothed. A line is the mean over seeds, and its band their range.", _loss),
    (
        "Difference from the baseline",
        "Between runs of the same seed, which in a comparison see the same batches.",
        _difference,
    ),
    ("Loss scale", "The first seed. A cross is a skipped attempt.", _scale),
    (
        "Gradients against FP16's range",
        "Weight and activation gradients at the first seed's last probe. In FP16, a value left of the subnormal band "
        "becomes zero. A mode without loss scaling shows where gradients lie unscaled.",
        _exponents,
    ),
    ("Speed", "Unpadded source and target tokens, smoothed.", _speed),
)


def draw_plots(groups: Groups) -> list[Plot]:
    """Each plot that has something to show."""
    plots = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for title, caption, draw in _PLOTS:
            figure, image = Figure(figsize=(5, 3.3), layout="constrained"), io.BytesIO()
            draw(axes := figure.subplots(), groups)
            if labels := axes.get_legend_handles_labels()[1]:
                figure.legend(loc="outside lower center", ncols=max(1, 50 // (max(map(len, labels)) + 8)))
                figure.savefig(image, format="svg", metadata={"Date": None})
                plots.append(Plot(title, caption, image.getvalue()))
    return plots
