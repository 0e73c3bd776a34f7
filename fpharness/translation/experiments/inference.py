"""Compares one trained model's losses and translations in several precisions or runtimes, on the same sentences."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fpharness.compare.report.table import loss_rows, number_cell
from fpharness.compare.results.answer import answer_of
from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.inference import NOT_FINITE, judge_inference
from fpharness.errors import RunError
from fpharness.json_record import JsonRecord, Number
from fpharness.kernels.backends.hardware import check_device
from fpharness.machine.devices import choose_device
from fpharness.numerics.modes import is_mode
from fpharness.numerics.plans import Plan
from fpharness.observer import SILENT, Observer
from fpharness.translation.experiments.systems import EvaluationSet
from fpharness.translation.export.served import format_of, open_export, runtime_of, weights_of
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.likelihood import encode_pairs, pair_losses
from fpharness.translation.search.scoring import score
from fpharness.translation.search.settings import ScoreSettings


class InferenceMetrics(JsonRecord):
    held_out_loss: HeldOutLoss
    bleu: float | None  # this and the next two fields are None if the model's output was not finite
    chrf: float | None
    changed: int | None  # the number of translations that differ from the baseline's


class InferenceResult(JsonRecord):
    baseline: str
    loss_margin: Number
    sentences: int
    modes: dict[str, InferenceMetrics]
    signatures: dict[str, str] | None
    answer: str


@dataclass(frozen=True)
class Trial:
    """The losses and the translations from one precision or runtime."""

    losses: np.ndarray  # [source], summed over its references
    tokens: np.ndarray  # [source], likewise
    hypotheses: list[str] | None  # None if the model's output was not finite


def run_trials(
    entries: list[str],
    load: Callable[[str], tuple[Engine, str]],
    recipe: Recipe,
    test: EvaluationSet,
    device: str | None,
    observer: Observer,
) -> dict[str, Trial]:
    """Translate and score ``test`` once per entry, which is a mode's name or an export's folder.

    ``load(mode)`` returns the run's model in that mode, and a description of its weights.
    """
    formats = {entry: format_of(Path(entry)) for entry in entries if not is_mode(entry, recipe.precision.modes)}
    for entry in entries:  # refuse an unsupported mode before any slow work starts
        if entry not in formats:
            check_device(Plan.parse(entry, modes=recipe.precision.modes), choose_device(device))
    trials = {}
    for entry in entries:
        engine, weights = load("fp32" if entry in formats else entry)
        hypotheses: list[str] | None
        if entry in formats:
            observer.note(f"Scoring the export {entry} in {formats[entry]} on {test}.")
            if (exported := weights_of(Path(entry))) not in (None, weights):
                observer.note(
                    f"Warning: {entry} has {exported}, but the run is scored with {weights}. So its verdict also "
                    "covers that difference. To judge the export alone, name its run and its --checkpoint."
                )
            with runtime_of(formats[entry], bool(recipe.model.pretrained), f"Cannot run {entry}"):
                served, pairs = open_export(Path(entry), engine, recipe), encode_pairs(engine, test.pairs, SILENT)
                by_pair = served.losses(pairs), np.array([len(target) - 1 for _, target in pairs])
                hypotheses = served.translate(test.sources, observer)
        else:
            observer.note(f"Scoring {weights} in {engine.precision} on {test}.")
            by_pair, hypotheses = pair_losses(engine, test.pairs, SILENT), None
            with suppress(RunError):  # its output is not finite
                hypotheses = engine.translate(test.sources, observer)
        losses, tokens = (values.reshape(len(test.references), -1).sum(0) for values in by_pair)
        trials[entry] = Trial(losses, tokens, hypotheses)
    return trials


def compare_trials(
    trials: dict[str, Trial], references: Sequence[Sequence[str]], settings: ScoreSettings, margin: float
) -> InferenceResult:
    """Judge each trial against the first, which is the baseline."""
    name, baseline = next(iter(trials.items()))
    modes, signatures = {}, None
    for label, trial in trials.items():
        scores = score(trial.hypotheses, references, settings) if trial.hypotheses else None
        signatures = signatures or (scores.signatures if scores else None)
        loss, changed = NOT_FINITE, None
        if trial.hypotheses is not None:
            loss = judge_inference(baseline.losses, trial.losses, trial.tokens, margin)
        if trial.hypotheses and baseline.hypotheses:
            changed = sum(ours != theirs for ours, theirs in zip(trial.hypotheses, baseline.hypotheses, strict=True))
        modes[label] = InferenceMetrics(
            held_out_loss=loss,
            bleu=scores.bleu if scores else None,
            chrf=scores.chrf if scores else None,
            changed=changed,
        )
    return InferenceResult(
        baseline=name,
        loss_margin=margin,
        sentences=len(baseline.tokens),
        modes=modes,
        signatures=signatures,
        answer=answer_of({label: metrics.held_out_loss for label, metrics in modes.items()}, margin),
    )


def inference_rows(result: InferenceResult) -> list[list[str]]:
    modes = result.modes.values()
    return [
        ["", *result.modes],
        ["Verdict", *(mode.held_out_loss.verdict for mode in modes)],
        *loss_rows([mode.held_out_loss for mode in modes]),
        ["BLEU", *(number_cell(mode.bleu, ".2f") for mode in modes)],
        ["chrF", *(number_cell(mode.chrf, ".2f") for mode in modes)],
        ["Translations changed", *(number_cell(mode.changed, ",") for mode in modes)],
    ]
