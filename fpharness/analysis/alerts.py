"""Noticing that a run is going wrong, from its events alone."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fpharness.errors import abridge
from fpharness.numerics.histogram import LayerGradients
from fpharness.run.events import Alert, Event, Gradients, Scale, Step

SINKING = 64  # a scale this many times below its best gets an alert
_WINDOW = 10  # updates, all of whose losses must be high
_HALF_MAX = math.log2(65504)
_SUBNORMAL, _FEW_BITS = -14, -20  # powers of 2. Under the second, an FP16 value has four bits or fewer
_MOST_FLUSHED, _MOST_SATURATED = 0.9, 0.1  # shares of an operand's values


@dataclass(frozen=True)
class Remedies:
    sinking: str
    exploded: str
    underflow: str
    rounding: str


RECIPE_REMEDIES = Remedies(
    sinking="A replay of attempt {attempt} says why.",
    exploded="Lower optimizer.lr, lengthen schedule.warmup, or lower optimizer.grad_clip.",
    underflow="Set precision.policy to dynamic, or raise precision.init_scale and precision.max_scale.",
    rounding="Keep such layers wide, as with --layer {layer}=amp-bf16.",
)
SCRIPT_REMEDIES = Remedies(
    sinking="wrapper.diagnose says why.",
    exploded="Lower the learning rate, warm it up for longer, or clip with grad_clip=.",
    underflow="Use a dynamic loss scale, or raise loss_scale=.",
    rounding='Keep such layers wide, as with layers={{"{layer}": "amp-bf16"}}.',
)


def _peak(layer: LayerGradients) -> float:
    """Of its weights' scaled gradients, as a power of 2."""
    weights = layer.weights
    if weights is None or (weights.headroom is None and weights.zero < 1):
        return math.inf
    return -math.inf if weights.headroom is None else _HALF_MAX - weights.headroom


def underflowing(layers: dict[str, LayerGradients]) -> list[str]:
    """A gradient can be zero in any precision, as behind a layer that starts at zero. So others must be tiny too."""
    peaks = {name: _peak(layer) for name, layer in layers.items() if layer.dtype == "float16"}
    tiny = any(-math.inf < peak < _SUBNORMAL for peak in peaks.values()) or set(peaks.values()) == {-math.inf}
    return [name for name, peak in peaks.items() if tiny and peak < _FEW_BITS]


def _ruined_by_rounding(layers: dict[str, LayerGradients]) -> Iterator[tuple[str, str]]:
    for name, layer in layers.items():
        for role, rounding in (layer.rounding or {}).items():
            if rounding.flushed > _MOST_FLUSHED:
                yield name, f"flushes {rounding.flushed:.0%} of the {role} of {name or 'the model'} to zero"
            elif rounding.saturated > _MOST_SATURATED:
                yield name, f"saturates {rounding.saturated:.0%} of the {role} of {name or 'the model'}"


class _LossCurve:
    """It knows no unit. A loss has exploded when it has given back half of what it gained, and grown by half."""

    def __init__(self, first: float) -> None:
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self.best = self._first = first
        self._ceiling = first + abs(first) if first > 0 else math.inf

    def explodes_with(self, loss: float) -> bool:
        self.recent.append(loss)
        if len(self.recent) < _WINDOW:
            return False
        if (highest := max(self.recent)) < self.best:
            self.best = highest
            self._ceiling = highest + max(self._first - highest, abs(highest)) / 2
        return min(self.recent) > self._ceiling


class Watch:
    """Takes one model's events in their order. But for a sinking scale, it raises each kind of alert once."""

    def __init__(self, remedies: Remedies) -> None:
        self._remedies = remedies
        self._highest_scale = 0.0  # at which an update was applied
        self._curve: _LossCurve | None = None
        self._raised: set[str] = set()

    def alerts_after(self, event: Event) -> list[Alert]:
        alerts = []
        for kind, finding, layer in self._findings(event):
            if kind == "sinking" or kind not in self._raised:
                self._raised.add(kind)
                remedy = getattr(self._remedies, kind).format(attempt=event.attempt, layer=layer)
                alerts.append(Alert(f"{finding} {remedy}", kind))
        return [replace(alert, attempt=event.attempt, update=event.update) for alert in alerts]

    def _findings(self, event: Event) -> Iterator[tuple[str, str, str | None]]:
        match event:
            case Step():
                self._highest_scale = max(self._highest_scale, event.loss_scale)
                curve = self._curve = self._curve or _LossCurve(event.loss)
                if curve.explodes_with(event.loss):
                    now = statistics.median(curve.recent)
                    yield "exploded", f"The loss has exploded: it is {now:.3g}, up from {curve.best:.3g}.", None
            case Scale() if any(event.new <= level < event.old for level in (self._highest_scale / SINKING, 0.5)):
                before = f", down from {self._highest_scale:,.10g}" if self._highest_scale else ""
                found = f"The loss scale keeps sinking: it is {event.new:,.10g}{before}."
                yield "sinking", f"{found} Small gradients will underflow.", None
            case Gradients():
                if names := [name or "the model" for name in underflowing(event.layers)]:
                    found = f"At a loss scale of {event.loss_scale:,.10g}, the gradients of {abridge(names)} underflow."
                    yield "underflow", f"{found} They learn little or nothing.", None
                for name, harm in _ruined_by_rounding(event.layers):
                    yield "rounding", f"The narrow format {harm}.", name
