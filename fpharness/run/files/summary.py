"""``summary.json``: how a run ended, and the figures computed from its log."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Literal

from fpharness.json_record import JsonRecord, Number
from fpharness.machine.hardware import Hardware, Versions
from fpharness.numerics.histogram import LayerGradients
from fpharness.numerics.plans import describe_plan
from fpharness.run.files.events import Event, Gradients, Scale, Skip, Start, Step, Switch, Validation
from fpharness.run.files.info import Versioned


def metric_name(metric: str) -> str:
    """Return the metric's usual spelling, which is short enough for a table."""
    return {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++"}.get(metric, metric.replace("bleu", "BLEU"))


class Scores(JsonRecord):
    """The scores of a model's translations. If ``score.metrics`` names it, ``chrf++`` is an extra key."""

    bleu: float
    chrf: float
    bleu_moses_lc: float | None = None  # these three are present only if score.metrics names them
    bleu_intl_lc: float | None = None
    bleu_moses_split: float | None = None
    signatures: dict[str, str]  # sacrebleu's signature for each metric that was computed
    directions: dict[str, "Scores"] | None = None  # by language tag, if the sources have more than one
    sentences: int | None = None  # only in the scores of a direction

    def of(self, metric: str) -> float:
        return getattr(self, metric)


class BestValidation(JsonRecord):
    update: int
    loss: Number
    nll: Number
    bleu: float | None


class GradientShares(JsonRecord):
    """The fractions of weight gradients that were zero or subnormal in one probe, and the lowest headroom."""

    zero: float
    subnormal: float
    headroom: float | None


class LogMetrics(JsonRecord):
    """The figures that are computed from the log alone, so that an unfinished run has them too."""

    precisions_used: list[str]
    precision_history: str | None = None  # only if a resume changed the plan, as in "fp32, after update 9 in bf16"
    attempts: int
    updates: int
    skipped: int
    skipped_calibrating: int
    skipped_later: int
    tokens_lost: int
    scale_changes: int
    loss_scale: float | None
    epochs: float | None
    tokens: int
    tokens_per_second: float | None
    train_seconds: float
    validation_loss: float | None  # the last one, if it was finite
    best_validation: BestValidation | None
    gradients: GradientShares | None  # this and the next field come from the last probe
    compute_types: dict[str, str | None] | None


class BeforeTraining(JsonRecord):
    """The scores of a pretrained model, or of another run's, before the first update."""

    validation_loss: Number
    scores: Scores | None  # on the same set as the final test; None if the model's output was not finite
    same_tokens: bool = False  # whether the loss is known to be over the same tokens as the run's later ones


class Outcome(JsonRecord):
    status: Literal["finished", "diverged", "failed", "stopped"]  # "failed" and "stopped" are only for scripts
    error: str | None = None  # only if it did not finish
    weights_sha256: str | None
    test: Scores | None
    val: Scores | None  # only if there is no test set
    scored_weights: str | None = None  # only if it was scored

    def scores_on(self, split: str) -> Scores | None:
        return self.test if split == "test" else self.val


class Fingerprints(JsonRecord):
    """Hashes of how a script's run began, with which a comparison checks that its runs are paired."""

    initial_weights: str  # a hash of their signs, which rounding does not change
    first_batch: str | None  # a hash of the model's inputs, or None if the model was compiled


class Summary(LogMetrics, Outcome, Versioned):
    recipe: str
    precision: str  # the mode of the last resume, if there was one
    seed: int
    parameters: int
    peak_memory_bytes: int
    before_training: BeforeTraining | None = None  # only for a run that began from a trained model
    fingerprints: Fingerprints | None = None  # this and the next two are only for a script
    figures: dict[str, Number] | None = None  # the last value of each figure given to run.log
    validated_update: int | None = None  # the update after which it last validated
    versions: Versions
    hardware: Hardware


class PrecisionHistory:
    """The plans that a run's updates used. A planned switch changes the plan, and so can a resume."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._starts: list[Start] = []
        self._plans: dict[int, str] = {}  # by the number of updates before the plan took effect
        self._updates = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case Step(model=0):
                self._updates = event.update
            case Start(model=0):
                self._starts.append(event)
                self._plans[event.update - 1] = _plan_of(event)
            case Switch(model=0) if self._starts:
                self._plans[event.update] = describe_plan(event.precision, event.layer_modes, self._starts[-1].target)

    def _changes(self) -> dict[int, str]:
        steps = pairwise(sorted(self._plans.items()))
        return {done: plan for (_, before), (done, plan) in steps if plan != before and done < self._updates}

    @property
    def changed_by_resume(self) -> int | None:
        """The last update after which a resume changed the plan, or None if no resume did."""
        resumes = [new.update - 1 for old, new in pairwise(self._starts) if _plan_of(old) != _plan_of(new)]
        unplanned = [done for done in self._changes() if done != self._starts[-1].switch_at]
        return max(resumes + unplanned, default=None)

    def __str__(self) -> str:
        later = (f", after update {done:,} in {plan}" for done, plan in self._changes().items())
        return next(iter(self._plans.values()), "") + "".join(later)


def _plan_of(start: Start) -> str:
    return describe_plan(start.precision, start.layer_modes, start.target)


def _gradient_shares(layers: Mapping[str, LayerGradients]) -> GradientShares:
    weights = [layer.weights for layer in layers.values() if layer.weights]
    values = sum(histogram.values for histogram in weights) or 1
    headrooms = (h.headroom for layer in layers.values() for h in layer.histograms() if h.headroom is not None)
    return GradientShares(
        zero=sum(h.zero * h.values for h in weights) / values,
        subnormal=sum(h.subnormal * h.values for h in weights) / values,
        headroom=min(headrooms, default=None),
    )


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def summarize_log(events: Iterable[Event]) -> LogMetrics:
    """Compute the metrics in one pass, with memory that does not grow with the log."""
    updates = skipped = calibrating = scale_changes = tokens = tokens_lost = 0
    step_seconds = skip_seconds = 0.0
    scale = validation_loss = math.nan
    precisions: list[str] = []
    layers: dict[str, LayerGradients] = {}
    epochs, best, history = None, None, PrecisionHistory()
    for event in events:
        history.add(event)
        match event:
            case Step():
                updates += 1
                tokens += event.tokens
                step_seconds += event.seconds
                scale, epochs = event.loss_scale, event.epoch
            case Skip():
                skipped += 1
                calibrating += event.calibrating
                tokens_lost += event.tokens_lost
                skip_seconds += event.seconds
                scale = event.loss_scale
            case Scale():
                scale_changes += 1
                scale = event.new
            case Gradients():
                layers = layers | event.named_layers()
            case Validation():
                validation_loss = event.loss
                if event.best:
                    best = BestValidation(update=event.update, loss=event.loss, nll=event.nll, bleu=event.bleu)
            case Start() if precisions[-1:] != [event.precision]:
                precisions.append(event.precision)
    metrics = LogMetrics(
        precisions_used=precisions,
        attempts=updates + skipped,
        updates=updates,
        skipped=skipped,
        skipped_calibrating=calibrating,
        skipped_later=skipped - calibrating,
        tokens_lost=tokens_lost,
        scale_changes=scale_changes,
        loss_scale=_if_finite(scale),
        epochs=epochs,
        tokens=tokens,
        tokens_per_second=tokens / step_seconds if tokens and step_seconds else None,
        train_seconds=step_seconds + skip_seconds,
        validation_loss=_if_finite(validation_loss),
        best_validation=best,
        gradients=_gradient_shares(layers) if layers else None,
        compute_types={name: layer.dtype for name, layer in layers.items()} or None,
    )
    if history.changed_by_resume is None:
        return metrics
    return metrics.model_copy(update={"precision_history": str(history)})
