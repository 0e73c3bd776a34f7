"""Raising alerts when a run's events show that its training is going wrong."""

import math
import statistics
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fpharness.errors import abridge
from fpharness.numerics.histogram import Histogram, LayerGradients
from fpharness.run.files.events import Alert, Event, Gradients, Scale, Step, Validation
from fpharness.run.files.summary import Scores

SINKING = 64  # a loss scale that has fallen by this factor from its highest value raises an alert
LOW_BLEU, _LOW_CHRF = 3.0, 30.0  # chrF is checked too, because BLEU is near zero for text without spaces
_LEAST_UPDATES = 50  # a shorter run is not expected to lower its loss
_WINDOW = 10  # the loss must be high for this many updates in a row to count as exploded
_TOLERANCE_FOR_GANS = 10  # when several models train, as in a GAN, the loss may rise this many times as far
# Alert if the validation loss ends above its best value by more than this fraction of that value, and also by more than
# this fraction of its earlier decrease.
_OVERFIT = 0.1
_HALF_MAX = math.log2(65504)
_SUBNORMAL, _FEW_BITS = -14, -20  # FP16 is subnormal below 2^-14, and keeps at most four bits below 2^-20
_MOST_FLUSHED, _MOST_SATURATED = 0.5, 0.1  # fractions of an operand's values


@dataclass(frozen=True)
class Remedies:
    """The advice that follows each kind of alert. It names recipe keys for a recipe, and arguments for a script."""

    sinking: str
    exploded: str
    underflow: str
    rounding: str
    not_learnt: str
    overfit: str


RECIPE_REMEDIES = Remedies(
    sinking="A replay of attempt {attempt} says why.",
    exploded="Lower optimizer.lr, lengthen schedule.warmup, or lower optimizer.grad_clip.",
    underflow="Set precision.policy to dynamic, or raise precision.init_scale and precision.max_scale.",
    rounding="Keep such layers in high precision, as with --layer {layer}=amp-bf16.",
    not_learnt="Train for longer, try another optimizer.lr, and see `fpharness check` on the corpus.",
    overfit="Compare the scores of --checkpoint best and last. Train for less long, or lower optimizer.lr.",
)
SCRIPT_REMEDIES = Remedies(
    sinking="wrapper.diagnose says why.",
    exploded="Lower the learning rate, warm it up for longer, or clip with grad_clip=.",
    underflow="Use a dynamic loss scale, or raise loss_scale=.",
    rounding='Keep such layers in high precision, as with layers={{"{layer}": "amp-bf16"}}.',
    not_learnt="Try another learning rate, and check that the optimizer holds this model's parameters.",
    overfit="Keep the best weights, train for less long, or lower the learning rate.",
)


def _peak(histogram: Histogram | None) -> float:
    """Return the base-2 logarithm of the largest scaled gradient, or infinity if it is unknown."""
    if histogram is None or (histogram.headroom is None and histogram.zero < 1):
        return math.inf
    return -math.inf if histogram.headroom is None else _HALF_MAX - histogram.headroom


def describe_underflow(probe: Gradients) -> str | None:
    """Return a sentence that names the layers whose FP16 gradients underflow, or None if there are none.

    A gradient can be zero in any precision, for example behind a layer that is initialized to zero. So a zero counts as
    underflow only if the probe has also seen flushed or subnormal values, or if every layer's gradient is zero.
    """
    # A layer's dtype is unknown (None) if the script calls that layer directly, and not through the model.
    in_fp16 = ("float16", None) if probe.flushed or probe.loss_scale != 1 else ("float16",)
    layers = {name: layer for name, layer in probe.layers.items() if layer.dtype in in_fp16}
    peaks = {name: _peak(layer.weights) for name, layer in layers.items()}
    subnormal = any(-math.inf < _peak(each) < _SUBNORMAL for layer in layers.values() for each in layer.histograms())
    has_evidence = probe.flushed or subnormal or {*peaks.values()} - {math.inf} == {-math.inf}
    if not (names := [name or "the model" for name, peak in peaks.items() if has_evidence and peak < _FEW_BITS]):
        return None
    return (
        f"At a loss scale of {probe.loss_scale:,.10g}, the gradients of {abridge(names)} underflow, "
        "so they learn little or nothing."
    )


def _ruined_by_rounding(layers: dict[str, LayerGradients]) -> Iterator[tuple[str, str]]:
    """Yield each layer in which quantization flushes or saturates many values, with a phrase that says so."""
    for name, layer in layers.items():
        subject = f"layer {name}" if name.isdigit() else name or "the model"
        for role, rounding in (layer.rounding or {}).items():
            if rounding.flushed > _MOST_FLUSHED:
                yield name, f"flushes {rounding.flushed:.0%} of the {role} of {subject} to zero"
            elif rounding.saturated > _MOST_SATURATED:
                yield name, f"saturates {rounding.saturated:.0%} of the {role} of {subject}"


class LossCurve:
    """Tracks a training loss, to tell whether it explodes or never falls. It makes no assumption about the unit."""

    def __init__(self) -> None:
        self._losses = array("d")
        self.best = self.ceiling = math.inf
        self.tolerance = 1.0  # a factor on the distance from the best loss to the ceiling

    def add(self, loss: float) -> None:
        """Add the loss of one update, and move the ceiling above which the loss counts as exploded.

        The ceiling starts at twice the first loss. Once the loss has fallen, the ceiling is ``best + max(first - best,
        |best|) / 2``.
        """
        self._losses.append(loss)
        first = self._losses[0]
        if len(self._losses) == 1:
            self.best, self.ceiling = first, 2 * first if first > 0 else 10 * max(1, -first)
        elif len(self._losses) >= _WINDOW and (level := max(self._losses[-_WINDOW:])) < self.best:
            self.best, self.ceiling = level, level + max(first - level, abs(level)) / 2

    @property
    def has_exploded(self) -> bool:
        return len(self._losses) >= _WINDOW and min(self._losses[-_WINDOW:]) > self.best + self.tolerance * (
            self.ceiling - self.best
        )

    def was_exploding(self, next_loss: float) -> bool:
        """Return True if the loss was exploding just before an overflow.

        An overflow cuts the explosion short, so this test is weaker than ``has_exploded``. It is enough that the recent
        loss is above the first one, and 50% above the lowest.
        """
        if next_loss > self.ceiling or len(self._losses) < _WINDOW // 2:
            return next_loss > self.ceiling
        level = statistics.median([*self._losses[1 - _WINDOW // 2 :], next_loss])
        return level > max(self._losses[0], self.lowest + abs(self.lowest) / 2)

    @property
    def lowest(self) -> float:
        return min(self._losses)

    @property
    def recent(self) -> float:
        return statistics.median(self._losses[-_WINDOW:])

    @property
    def never_fell(self) -> bool:
        """Return True if the last quarter of the run is no lower than its start, within the noise or 0.1%."""
        if len(losses := np.array(self._losses)) < _LEAST_UPDATES:
            return False
        end = losses[-len(losses) // 4 :]
        for start in (losses[: _WINDOW // 2], losses[: len(end)]):
            noise = end.std() * math.sqrt(1 / len(start) + 1 / len(end))
            if not start.mean() - end.mean() <= max(2 * noise, abs(start.mean()) / 1000):  # a NaN returns False too
                return False
        return True


class Watch:
    """Raises alerts from one model's events. Only the alert for a falling loss scale can be raised twice."""

    def __init__(self, remedies: Remedies) -> None:
        self._remedies = remedies
        self._highest_scale = 0.0  # the highest loss scale at which an update was applied
        self.curve = LossCurve()
        # The validation loss by update. If a script has several held-out sets, this keeps the lowest of their losses.
        self._validated: dict[int, float] = {}
        self._raised: set[str] = set()

    def _alert(self, kind: str, finding: str, **details: object) -> Iterator[Alert]:
        if kind == "sinking" or kind not in self._raised:
            self._raised.add(kind)
            yield Alert(f"{finding} {getattr(self._remedies, kind).format(**details)}", kind)

    def alerts_after(self, event: Event, several_models: bool = False) -> list[Alert]:
        self.curve.tolerance = _TOLERANCE_FOR_GANS if several_models else 1
        return [
            replace(alert, attempt=event.attempt, update=event.update, elapsed=event.elapsed, model=event.model)
            for alert in self._findings(event)
        ]

    def alerts_at_end(self, scores: Scores | None = None, initial_loss: float | None = None) -> Iterator[Alert]:
        """Yield the alerts that need the whole run, such as for overfitting.

        ``initial_loss`` is the validation loss before the first update, if the run began from a trained model.
        """
        if self._raised & {"exploded", "underflow"}:  # those alerts already name the cause
            return
        losses = ({0: initial_loss} if initial_loss and math.isfinite(initial_loss) else {}) | self._validated
        if history := [(loss, update) for update, loss in losses.items()]:
            (first, _), (best, update), (last, _) = history[0], min(history), history[-1]
            if last - best > _OVERFIT * max(abs(best), first - best):
                when = f"at update {update:,}" if update else "before training"
                yield from self._alert(
                    "overfit", f"The validation loss ended at {last:.3g}, up from {best:.3g} {when}."
                )
        if scores is None and self.curve.never_fell:
            yield from self._alert(
                "not_learnt", f"The run has not learnt: its loss stayed near {self.curve.recent:.3g}."
            )
        elif scores and scores.bleu < LOW_BLEU and scores.chrf < _LOW_CHRF:
            yield from self._alert("not_learnt", f"The run has not learnt to translate: its BLEU is {scores.bleu:.2f}.")

    def _findings(self, event: Event) -> Iterator[Alert]:
        match event:
            case Step():
                self._highest_scale = max(self._highest_scale, event.loss_scale)
                self.curve.add(event.loss)
                if self.curve.has_exploded:
                    found = f"The loss has exploded: it is {self.curve.recent:.3g}, up from {self.curve.best:.3g}."
                    yield from self._alert("exploded", found)
            case Scale() if any(event.new <= level < event.old for level in (self._highest_scale / SINKING, 0.5)):
                before = f", down from {self._highest_scale:,.10g}" if self._highest_scale else ""
                found = (
                    f"The loss scale keeps sinking: it is {event.new:,.10g}{before}. Small gradients will underflow."
                )
                yield from self._alert("sinking", found, attempt=event.attempt)
            case Validation() if math.isfinite(event.loss):
                self._validated[event.update] = min(event.loss, self._validated.get(event.update, math.inf))
            case Gradients():
                if underflow := describe_underflow(event):
                    yield from self._alert("underflow", underflow)
                for name, harm in _ruined_by_rounding(event.layers):
                    yield from self._alert("rounding", f"Quantization {harm}.", layer=name)
            case Alert() if event.kind in ("not_learnt", "overfit"):  # resuming a finished run must not repeat these
                self._raised.add(event.kind)
