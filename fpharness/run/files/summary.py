"""``summary.json``: how a run ended, and the figures computed from its log."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from fpharness.json_record import JsonRecord, Number
from fpharness.machine.hardware import Hardware, Versions
from fpharness.numerics.histogram import LayerGradients
from fpharness.run.files.events import Event, Gradients, Scale, Skip, Start, Step, Validation
from fpharness.run.files.info import Versioned


class Scores(JsonRecord):
    """Of a model that translates."""

    bleu: float
    chrf: float
    bleu_moses_lc: float | None = None  # these three only if score.metrics names them
    bleu_intl_lc: float | None = None
    bleu_moses_split: float | None = None
    signatures: dict[str, str]  # of each metric that was computed

    def of(self, metric: str) -> float:
        """The score by one of the metrics that were computed."""
        return getattr(self, metric)


class BestValidation(JsonRecord):
    update: int
    loss: Number
    nll: Number
    bleu: float | None


class GradientShares(JsonRecord):
    """Over one probe's layers: the zero and subnormal shares of weight gradients, and the least headroom."""

    zero: float
    subnormal: float
    headroom: float | None


class LogMetrics(JsonRecord):
    """What the log alone tells, also of a run that has not ended."""

    precisions_used: list[str]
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
    validation_loss: float | None  # the last, if it was finite
    best_validation: BestValidation | None
    gradients: GradientShares | None  # at the last probe, as are the types
    compute_types: dict[str, str | None] | None


class BeforeTraining(JsonRecord):
    """A pretrained model before the first update."""

    validation_loss: Number
    scores: Scores | None  # on the set of the final test; None if its output was not finite


class Outcome(JsonRecord):
    status: Literal["finished", "diverged", "failed", "stopped"]  # the last two only of a script
    error: str | None = None  # only if it did not finish
    weights_sha256: str | None
    test: Scores | None
    val: Scores | None  # only if there is no test set
    scored_weights: str | None = None  # only if it was scored

    def scores_on(self, split: str) -> Scores | None:
        return self.test if split == "test" else self.val


class Fingerprints(JsonRecord):
    """Of how a script began, so that a comparison can check that its runs are paired."""

    initial_weights: str  # their signs, which no rounding changes
    first_batch: str | None  # the model's inputs. None if it was compiled


class Summary(LogMetrics, Outcome, Versioned):
    recipe: str
    precision: str
    seed: int
    parameters: int
    peak_memory_bytes: int
    before_training: BeforeTraining | None = None  # only of a pretrained model
    fingerprints: Fingerprints | None = None  # only of a script, as are the next two
    figures: dict[str, Number] | None = None  # the last value of each that it logged
    validated_update: int | None = None  # of its last validation
    versions: Versions
    hardware: Hardware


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
    """In one pass, and in memory that does not grow with the log."""
    updates = skipped = calibrating = scale_changes = tokens = tokens_lost = 0
    step_seconds = skip_seconds = 0.0
    scale = validation_loss = math.nan
    precisions: list[str] = []
    layers: dict[str, LayerGradients] = {}
    epochs, best = None, None
    for event in events:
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
    return LogMetrics(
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
