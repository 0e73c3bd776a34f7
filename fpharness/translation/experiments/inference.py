"""Compares one trained model's losses and translations in several precisions or runtimes, on the same sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fpharness.compare.report.table import loss_rows, number_cell
from fpharness.compare.results.answer import answer_of
from fpharness.compare.results.result import HeldOutLoss
from fpharness.compare.verdicts.inference import NOT_FINITE, judge_inference
from fpharness.json_record import JsonRecord, Number
from fpharness.translation.search.scoring import score
from fpharness.translation.search.settings import ScoreSettings


class InferenceMetrics(JsonRecord):
    held_out_loss: HeldOutLoss
    bleu: float | None  # these three are None if its output was not finite
    chrf: float | None
    changed: int | None  # the number of sentences that it translates differently from the baseline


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
