"""The content of ``comparison.json``: each mode's figures, its verdict on quality, and a sentence on its cost."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fpharness.experiments.comparison_result import BatchFigures, ComparisonResult, ModeFigures, Quality, Spread
from fpharness.experiments.records import RunRecord
from fpharness.experiments.verdict import CONFIDENCE, decide, paired_difference

Groups = Mapping[str, Sequence[RunRecord]]
LOSS_TOLERANCE = 1.01  # two equally good runs end a little apart, and one would never reach the other
_LOW_BLEU = 1.0
_NOT_MEASURED = BatchFigures(bytes_per_parameter=None, gradient_error=None, underflow_share=None)


def _spread(values: Iterable[float | None]) -> Spread | None:
    found = [value for value in values if value is not None]
    if not found:
        return None
    return Spread(mean=statistics.fmean(found), sd=statistics.stdev(found) if len(found) > 1 else None, values=found)


def paired(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> list[tuple[RunRecord, RunRecord]]:
    by_seed = {record.recipe.seed: record for record in baseline}
    return [(by_seed[record.recipe.seed], record) for record in records if record.recipe.seed in by_seed]


def scored_pairs(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> list[tuple[RunRecord, RunRecord]]:
    return [(a, b) for a, b in paired(baseline, records) if a.scores and b.scores and a.text("ref") == b.text("ref")]


def _without_difference(verdict: str, reason: str) -> Quality:
    return Quality(verdict=verdict, reason=reason, difference=None, interval=None)


def _quality(records: Sequence[RunRecord], baseline: Sequence[RunRecord], margin: float) -> Quality:
    if diverged := [r.summary for r in records if r.summary and r.summary.status == "diverged"]:
        return _without_difference("diverged", f"{len(diverged)} of {len(records)} runs diverged. {diverged[0].error}.")
    if records is baseline:
        return _without_difference("baseline", "The other modes are measured against this one.")
    if not (pairs := scored_pairs(baseline, records)):
        reason = "No finished run shares its seed and its test set with a finished run of the baseline."
        return _without_difference("inconclusive", reason)
    difference = paired_difference(np.stack([a.counts for a, _ in pairs]), np.stack([b.counts for _, b in pairs]))
    verdict, reason = decide(difference, margin)
    if verdict == "equivalent" and max(a.scores.bleu for a, _ in pairs if a.scores) < _LOW_BLEU:
        verdict, reason = (
            "inconclusive",
            "The baseline has learnt next to nothing, so there is nothing to lose. Train for longer.",
        )
    return Quality(verdict=verdict, reason=reason, difference=difference.mean, interval=difference.interval)


def _loss_scale(records: Sequence[RunRecord]) -> Spread | None:
    return _spread(record.figures.loss_scale for record in records)


def _speed(records: Sequence[RunRecord]) -> Spread | None:
    return _spread(record.tokens_per_second for record in records)


def _peak_memory(records: Sequence[RunRecord]) -> Spread | None:
    return _spread(record.summary.peak_memory_bytes for record in records if record.summary)


def _underflow_remark(records: Sequence[RunRecord], verdict: str, share: float | None) -> str:
    if verdict == "equivalent" or (share or 0) < 0.05 or not (scale := _loss_scale(records)):
        return ""
    return (
        f" Its gradients underflow: at a loss scale of {scale.mean:.3g}, "
        f"{share:.0%} of those that FP32 finds come out as zero. "
        + ("Use a dynamic scale." if records[0].recipe.precision.policy == "static" else "Raise precision.max_scale.")
    )


def _ratio(figure: Spread | None, baseline: Spread | None) -> float | None:
    return figure.mean / baseline.mean if figure and baseline and baseline.mean else None


def _cost(records: Sequence[RunRecord], baseline: Sequence[RunRecord], name: str) -> str | None:
    speed, memory = (_ratio(figure(records), figure(baseline)) for figure in (_speed, _peak_memory))
    if records is baseline or speed is None:
        return None
    with_memory = "" if memory is None else f", with {memory:.2f} times its peak memory"
    return f"It trained at {speed:.2f} times the speed of {name}{with_memory}."


def _mode_figures(
    groups: Groups, label: str, margin: float, folder: Path, batch: BatchFigures, absence: str | None
) -> ModeFigures:
    records, (name, baseline) = groups[label], next(iter(groups.items()))
    quality = _quality(records, baseline, margin)
    verdict, reason = quality.verdict, quality.reason
    reason += _underflow_remark(records, verdict, batch.underflow_share)
    if absence and not records:
        verdict, reason = "inconclusive", f"Not run. {absence}"
    elif absence:
        reason += f" Not every seed ran. {absence}"
    times = [b.seconds_to(a.loss_curve[-1] * LOSS_TOLERANCE) for a, b in paired(baseline, records) if len(a.loss_curve)]
    return ModeFigures(
        verdict=verdict,
        reason=reason,
        difference=quality.difference,
        interval=quality.interval,
        **batch.model_dump(),
        seeds=[record.recipe.seed for record in records],
        bleu=_spread(record.scores.bleu for record in records if record.scores),
        chrf=_spread(record.scores.chrf for record in records if record.scores),
        tokens_per_second=_speed(records),
        seconds_to_baseline_loss=None if None in times else _spread(times),
        validation_loss=_spread(record.figures.validation_loss for record in records),
        peak_memory_bytes=_peak_memory(records),
        skipped=_spread(record.figures.skipped for record in records),
        scale_changes=_spread(record.figures.scale_changes for record in records),
        loss_scale=_loss_scale(records),
        cost=_cost(records, baseline, name),
        runs=[Path(os.path.relpath(record.run.path, folder)).as_posix() for record in records],
    )


def _hardware_note(records: Sequence[RunRecord]) -> str | None:
    for record in records:
        units = record.summary.hardware.half_units if record.summary else {}
        if any(units.get(mode.compute.name) is False for mode in record.recipe.precision.plan.modes):
            return (
                "This CPU has no half-precision matrix units, so half products are widened and rounded. "
                "The numerics carry over to a GPU. The speed and the peak memory do not."
            )
    return None


def compare_groups(
    groups: Groups, margin: float, folder: Path, measured: Mapping[str, BatchFigures], absent: Mapping[str, str]
) -> ComparisonResult:
    """The first group is the baseline. ``measured`` adds figures by mode, and ``absent`` says why a mode lacks runs."""
    everything = [record for records in groups.values() for record in records]
    first = everything[0] if everything else None
    return ComparisonResult(
        format_version=1,
        recipe=first.run.info().name if first else None,
        synthetic=bool(first and first.recipe.data.synthetic),
        scored_on=first.run.final_split if first else None,
        baseline=next(iter(groups)),
        margin=margin,
        confidence=CONFIDENCE,
        modes={
            label: _mode_figures(groups, label, margin, folder, measured.get(label, _NOT_MEASURED), absent.get(label))
            for label in groups
        },
        signatures=next((record.scores.signatures for record in everything if record.scores), None),
        hardware=next((record.summary.hardware for record in everything if record.summary), None),
        hardware_note=_hardware_note(everything),
    )
