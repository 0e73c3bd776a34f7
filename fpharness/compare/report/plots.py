"""The report's plots, each an SVG image."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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

from fpharness.compare.results.records import Groups, RunRecord, are_scripts, paired
from fpharness.compare.sweep import Sweep

# After Okabe and Ito.
_COLOURS = ("#444444", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294")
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

Curve = tuple[np.ndarray, np.ndarray]  # updates, and a value at each


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes
    wide: bool


def colours_of(labels: Iterable[str]) -> dict[str, str]:
    return dict(zip(labels, cycle(_COLOURS)))


def _each(groups: Groups) -> Iterator[tuple[Sequence[RunRecord], dict[str, Any]]]:
    for (label, colour), dash in zip(colours_of(groups).items(), cycle(_DASHES)):
        if records := [record for record in groups[label] if record.metrics.attempts]:
            # matplotlib leaves a label out of the legend if it begins with an underscore
            yield records, {"label": f" {label}", "color": colour, "linestyle": dash, "linewidth": 1.6}


def _line(axes: Axes, curves: Sequence[Curve], style: dict[str, Any]) -> None:
    """The mean over seeds, inside a band from the least to the greatest. Each seed counts as far as it has come."""
    if curves := [(updates, values) for updates, values in curves if len(updates)]:
        first, last = min(updates[0] for updates, _ in curves), max(updates[-1] for updates, _ in curves)
        at = np.unique(np.linspace(first, last, _MOST_POINTS).round())
        values = np.ma.masked_invalid([np.interp(at, *curve, right=np.nan) for curve in curves])
        axes.plot(at, values.mean(0), **style)
        axes.fill_between(at, values.min(0), values.max(0), color=style["color"], alpha=0.12, linewidth=0)


def extremes(updates: np.ndarray, values: np.ndarray, highest: bool = True) -> Curve:
    """Few enough points to draw, each the extreme of its stretch, so that thinning drops no spike."""
    stretches = np.array_split(np.arange(len(values)), min(_MOST_POINTS, len(values))) if len(values) else []
    ranked = np.nan_to_num(values if highest else -values, nan=-np.inf)
    chosen = np.array([stretch[ranked[stretch].argmax()] for stretch in stretches], int)
    return updates[chosen], values[chosen]


def _loss(axes: Axes, groups: Groups) -> None:
    for records, style in _each(groups):
        for history in (record.history for record in records):
            axes.plot(*extremes(history.ends, history.highest_loss), color=style["color"], linewidth=0.5, alpha=0.35)
        _line(axes, [(record.history.ends, record.loss_curve) for record in records], style | {"zorder": 3})
        if points := [point for record in records for point in record.validations]:
            axes.plot(*np.transpose(points), "o", color=style["color"], markersize=3, zorder=4)
    axes.set(xlabel="Update", ylabel="Loss" if are_scripts(groups) else "Loss per target token")


def _minus(baseline: RunRecord, record: RunRecord) -> Curve:
    if not len(baseline.loss_curve):
        return np.empty(0), np.empty(0)
    shared = record.history.ends <= baseline.history.ends[-1]
    updates = record.history.ends[shared]
    return updates, record.loss_curve[shared] - np.interp(updates, baseline.history.ends, baseline.loss_curve)


def _difference(axes: Axes, groups: Groups, margin: float) -> None:
    baseline = next(iter(groups.values()))
    for records, style in _each(groups):
        if records[0] not in baseline and np.isfinite(records[0].loss_curve).any():
            _line(axes, [_minus(a, b) for a, b in paired(baseline, records)], style)
    if np.abs(axes.get_ylim()).max() > 10 * margin:  # else a bad arm would flatten the rest
        axes.set_yscale("symlog", linthresh=margin)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.axhline(0, color=_COLOURS[0], linewidth=0.8)
    axes.set(xlabel="Update", ylabel="Loss minus the baseline's")


def skip_marks(records: Sequence[RunRecord]) -> np.ndarray:
    """[mark, 2]: an update and a power of 2 for every skip. Only those that would print as one mark are merged."""
    updates = np.concatenate([record.builder.skip_updates for record in records])
    powers = np.log2(np.concatenate([record.builder.skip_scales for record in records]))
    places = np.stack([updates * _MOST_POINTS // updates.max(initial=1), (powers * 8).round()], 1)
    return np.stack([updates, powers], 1)[np.unique(places, axis=0, return_index=True)[1]]


def _scale(axes: Axes, groups: Groups) -> None:
    for records, style in _each(groups):
        if records[0].setup.plan.scaled or any(record.metrics.skipped for record in records):
            history = records[0].history
            (lows, low), (highs, high) = (
                extremes(history.ends, history.lowest_scale, highest=False),
                extremes(history.ends, history.highest_scale),
            )
            updates, scales = np.concatenate([lows, highs]), np.concatenate([low, high])
            order = np.argsort(updates, kind="stable")
            axes.step(updates[order], np.log2(scales[order]), where="post", **style)
            axes.plot(*skip_marks(records).T, "x", color=style["color"], markersize=5)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Update", ylabel="Loss scale, as a power of 2")


def _exponents(axes: Axes, groups: Groups) -> None:
    any_in_fp16 = any(records[0].setup.plan.scaled for records, _ in _each(groups))
    for (record, *_), style in _each(groups) if any_in_fp16 else ():
        if histograms := [h for layer in record.probed_layers.values() for h in layer.histograms()]:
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
        window = int(records[0].history.updates.sum()) // 10
        histories = [record.history for record in records]
        curves = [(t.ends, t.smoothed(t.tokens, window) / t.smoothed(t.seconds, window)) for t in histories]
        warm = [(ends[ends > window], speeds[ends > window]) for ends, speeds in curves]  # the first update sets up
        _line(axes, warm, style)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
    axes.set(xlabel="Update", ylabel=f"{'Updates' if are_scripts(groups) else 'Tokens'} per second", ylim=(0, None))


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def image_of(figure: Figure, kind: str = "svg") -> bytes:
    """The same figure gives the same bytes."""
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=undated)
    return image.getvalue()


def _plot(title: str, caption: str, draw: Callable[[Axes], None], wide: bool = False) -> Iterator[Plot]:
    """Nothing, if there is nothing to show."""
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
        for label, losses in sweep.losses.items():
            order, colour = places.argsort(), colours_of(groups).get(label)
            axes.plot(places[order], np.array(losses)[order], "o-", label=f" {label}", color=colour)
        if numbers and min(numbers) > 0:
            axes.set_xscale("log")
        axes.set_xticks(places, sweep.values)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel=sweep.key, ylabel="Held-out loss")

    caption = "On the seed that chose each arm's value. A run that diverged has no point."
    return _plot(f"Loss against {sweep.key}", caption, draw, wide=True)


def draw_plots(groups: Groups, margin: float, shared_cores: bool) -> Iterator[Plot]:
    yield from _plot(
        "Paired difference over training",
        "The smoothed training loss minus that of the baseline's run with the same seed. A line is the mean over "
        "seeds, and its band their range.",
        partial(_difference, groups=groups, margin=margin),
        wide=True,
    )
    yield from _plot(
        "Loss",
        "Thick lines are smoothed, and thin ones follow each run's highest updates. Dots are validations.",
        partial(_loss, groups=groups),
    )
    yield from _plot(
        "Skips and the loss scale",
        "The scale of the first seed. A cross is a skipped attempt, in any seed.",
        partial(_scale, groups=groups),
    )
    yield from _plot(
        "Gradients against FP16's range",
        "Weight and activation gradients at the first seed's last probe. In FP16, a value left of the subnormal band "
        "becomes zero. An arm without loss scaling shows where gradients lie unscaled.",
        partial(_exponents, groups=groups),
    )
    doubt = " Some of these runs shared the cores, so this does not compare the arms." if shared_cores else ""
    yield from _plot("Speed", f"Smoothed, and without the time of validation.{doubt}", partial(_speed, groups=groups))
