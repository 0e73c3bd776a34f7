"""The report's plots, each an SVG image."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from fpharness.compare.results.records import Groups, RunRecord, are_scripts, baseline_of, paired
from fpharness.compare.sweep import Sweep

# These colors follow Okabe and Ito's palette for color-blind readers.
_COLORS = ("#444444", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294")
_DASHES = ("-", "--", ":", "-.")  # the arms' curves often lie on top of each other
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # a label can be a folder name with a $ in it
    "svg.hashsalt": "fpharness",
}
_MAX_POINTS = 600

Curve = tuple[np.ndarray, np.ndarray]  # updates, and a value at each


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes
    wide: bool


def _styled_arms(groups: Groups) -> Iterator[tuple[Sequence[RunRecord], dict[str, Any]]]:
    """Yield each arm's runs that have started, and the arm's line style."""
    for label, color, dash in zip(groups, cycle(_COLORS), cycle(_DASHES)):
        if records := [record for record in groups[label] if record.metrics.attempts]:
            # The space is there because matplotlib's legend omits labels that begin with an underscore.
            yield records, {"label": f" {label}", "color": color, "linestyle": dash, "linewidth": 1.6}


def _draw_line(axes: Axes, curves: Sequence[Curve], style: dict[str, Any]) -> None:
    """Draw the mean of the seeds' curves, with a band for their range. A shorter curve counts only up to its end."""
    if curves := [(updates, values) for updates, values in curves if len(updates)]:
        first, last = min(updates[0] for updates, _ in curves), max(updates[-1] for updates, _ in curves)
        at = np.unique(np.linspace(first, last, _MAX_POINTS).round())
        values = np.ma.masked_invalid([np.interp(at, *curve, right=np.nan) for curve in curves])
        axes.plot(at, values.mean(0), **style)
        axes.fill_between(at, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0)


def extremes(updates: np.ndarray, values: np.ndarray, highest: bool = True) -> Curve:
    """Downsample a curve for drawing. Keep the highest or lowest point of each stretch, so that no spike is lost."""
    stretches = np.array_split(np.arange(len(values)), min(_MAX_POINTS, len(values))) if len(values) else []
    ranked = np.nan_to_num(values if highest else -values, nan=-np.inf)
    chosen = np.array([stretch[ranked[stretch].argmax()] for stretch in stretches], int)
    return updates[chosen], values[chosen]


def _draw_loss(axes: Axes, groups: Groups) -> None:
    for records, style in _styled_arms(groups):
        for history in (record.history for record in records):
            axes.plot(*extremes(history.ends, history.highest_loss), color=style["color"], linewidth=0.5, alpha=0.35)
        _draw_line(axes, [(record.history.ends, record.loss_curve) for record in records], style | {"zorder": 3})
        if points := [point for record in records for point in record.validations]:
            axes.plot(*np.transpose(points), "o", color=style["color"], markersize=3, zorder=4)
    axes.set(xlabel="Update", ylabel="Loss" if are_scripts(*groups.values()) else "Loss per target token")


def _loss_gap(baseline: RunRecord, record: RunRecord) -> Curve:
    if not len(baseline.loss_curve):
        return np.empty(0), np.empty(0)
    shared = record.history.ends <= baseline.history.ends[-1]
    updates = record.history.ends[shared]
    return updates, record.loss_curve[shared] - np.interp(updates, baseline.history.ends, baseline.loss_curve)


def _draw_difference(axes: Axes, groups: Groups, margin: float) -> None:
    baseline = baseline_of(groups)
    for records, style in _styled_arms(groups):
        if records[0] not in baseline and np.isfinite(records[0].loss_curve).any():
            _draw_line(axes, [_loss_gap(a, b) for a, b in paired(baseline, records)], style)
    if np.abs(axes.get_ylim()).max() > 10 * margin:  # on a linear axis, one bad arm would flatten the rest
        axes.set_yscale("symlog", linthresh=margin)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.axhline(0, color=_COLORS[0], linewidth=0.8)
    axes.set(xlabel="Update", ylabel="Loss minus the baseline's")


def skip_marks(records: Sequence[RunRecord]) -> np.ndarray:
    """Return (update, log2 of the loss scale) for each skip. Merge skips that would be drawn on the same spot."""
    updates = np.concatenate([record.builder.skip_updates for record in records])
    powers = np.log2(np.concatenate([record.builder.skip_scales for record in records]))
    places = np.stack([updates * _MAX_POINTS // updates.max(initial=1), (powers * 8).round()], 1)
    return np.stack([updates, powers], 1)[np.unique(places, axis=0, return_index=True)[1]]


def _draw_scale(axes: Axes, groups: Groups) -> None:
    for records, style in _styled_arms(groups):
        if records[0].setup.plan.scaled or any(record.metrics.skipped for record in records):
            history = records[0].history
            lows = extremes(history.ends, history.lowest_scale, highest=False)
            highs = extremes(history.ends, history.highest_scale)
            updates, scales = np.concatenate([lows, highs], 1)
            order = np.argsort(updates, kind="stable")
            axes.step(updates[order], np.log2(scales[order]), where="post", **style)
            axes.plot(*skip_marks(records).T, "x", color=style["color"], markersize=5)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Update", ylabel="Loss scale, as a power of 2")


def _draw_exponents(axes: Axes, groups: Groups) -> None:
    any_in_fp16 = any(records[0].setup.plan.scaled for records, _ in _styled_arms(groups))
    for (record, *_), style in _styled_arms(groups) if any_in_fp16 else ():
        if histograms := [h for layer in record.probed_layers.values() for h in layer.histograms()]:
            counts: Counter[int] = Counter()
            for histogram in histograms:
                counts.update(dict(enumerate(histogram.counts, histogram.lowest_exponent)))
            total, span = sum(histogram.values for histogram in histograms), range(-44, 20)
            style["label"] += f" ({1 - counts.total() / total:.1%} zero)"
            axes.step(span, [100 * counts[exponent] / total for exponent in span], where="post", **style)
    bands = (-44, -24, "lost", "#d55e00"), (-24, -14, "subnormal", "#e69f00"), (16, 20, "inf", "#d55e00")
    above = axes.get_xaxis_transform()
    for start, end, label, color in bands:
        axes.axvspan(start, end, color=color, alpha=0.1, linewidth=0)
        axes.text((start + end) / 2, 1.01, label, transform=above, ha="center", va="bottom", size=8)
    axes.set(xlabel="Scaled gradient, as a power of 2", ylabel="Share of values (%)", xlim=(-44, 20))


def _draw_speed(axes: Axes, groups: Groups) -> None:
    for records, style in _styled_arms(groups):
        window = int(records[0].history.updates.sum()) // 10
        histories = [record.history for record in records]
        curves = [(h.ends, h.smoothed(h.tokens, window) / h.smoothed(h.seconds, window)) for h in histories]
        # The first window is left out, since it includes the slow first update.
        warm = [(ends[ends > window], speeds[ends > window]) for ends, speeds in curves]
        _draw_line(axes, warm, style)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
    unit = "Updates" if are_scripts(*groups.values()) else "Tokens"
    axes.set(xlabel="Update", ylabel=f"{unit} per second", ylim=(0, None))


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def image_of(figure: Figure, kind: str = "svg") -> bytes:
    """Return the figure as an image file with no date in it, so that the same figure always gives the same bytes."""
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=undated)
    return image.getvalue()


def _plot(title: str, caption: str, draw: Callable[[Axes], None], wide: bool = False) -> Iterator[Plot]:
    """Yield the plot, unless ``draw`` drew no labeled curve."""
    figure = Figure(figsize=(10.3, 3.2) if wide else (5, 3.3), layout="constrained")
    draw(axes := figure.subplots())
    if axes.get_xlabel() == "Update":
        axes.xaxis.set_major_locator(MaxNLocator(10 if wide else 5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if labels := axes.get_legend_handles_labels()[1]:
        columns = (120 if wide else 56) // (max(map(len, labels)) + 6)
        figure.legend(loc="outside lower center", ncols=max(1, columns))
        yield Plot(title, caption, image_of(figure), wide)


def draw_sweep(sweep: Sweep, groups: Groups) -> Iterator[Plot]:
    def draw(axes: Axes) -> None:
        numbers = sweep.numbers()
        places = np.array(numbers or range(len(sweep.values)))
        order, colors = places.argsort(), dict(zip(groups, cycle(_COLORS)))
        for label, losses in sweep.losses.items():
            axes.plot(places[order], np.array(losses)[order], "o-", label=f" {label}", color=colors.get(label))
        if numbers and min(numbers) > 0:
            axes.set_xscale("log")
        axes.set_xticks(places, sweep.values)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel=sweep.key, ylabel="Held-out loss")

    caption = "These runs use a separate seed, and choose each arm's value. A run that diverged is not plotted."
    return _plot(f"Loss against {sweep.key}", caption, draw, wide=True)


def draw_plots(groups: Groups, margin: float, shared_cores: bool) -> Iterator[Plot]:
    yield from _plot(
        "Paired difference over training",
        "Each arm's smoothed training loss minus the baseline's, for the same seed. A line is the mean over the "
        "seeds, and its band is their range.",
        partial(_draw_difference, groups=groups, margin=margin),
        wide=True,
    )
    yield from _plot(
        "Loss",
        "Thick lines are the smoothed training loss, and thin ones follow each run's peaks. Dots are validations.",
        partial(_draw_loss, groups=groups),
    )
    yield from _plot(
        "Skips and the loss scale",
        "Lines are the loss scale in the first seed. A cross marks a skipped attempt in any seed.",
        partial(_draw_scale, groups=groups),
    )
    yield from _plot(
        "Gradients against FP16's range",
        "Weight and activation gradients at the first seed's last probe. In FP16, a value left of the subnormal band "
        "becomes zero. An arm without loss scaling shows where gradients lie unscaled.",
        partial(_draw_exponents, groups=groups),
    )
    caption = "Training speed, smoothed. It does not count the time spent on validation."
    caption += " Some of these runs shared the cores, so do not compare the arms by it." if shared_cores else ""
    yield from _plot("Speed", caption, partial(_draw_speed, groups=groups))
