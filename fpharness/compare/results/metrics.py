"""The content of ``comparison.json``: each arm's figures and verdicts, from the records of its runs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fpharness.compare.folder import ComparisonFolder, Sharing
from fpharness.compare.results.answer import answer_of, scope_of, warnings_of
from fpharness.compare.results.pairing import changes_from, explain_unpaired
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, is_low_precision, paired, scored_pairs
from fpharness.compare.results.result import (
    ArmMetrics,
    BatchMetrics,
    ComparisonResult,
    HeldOutLoss,
    Quality,
    Spread,
)
from fpharness.compare.sweep import Sweep, doubts_about
from fpharness.compare.verdicts.bleu import bleu_verdict, paired_difference
from fpharness.compare.verdicts.bleu_wording import describe_bleu
from fpharness.compare.verdicts.held_out import Available, HeldOut, divergence_of, undecided
from fpharness.compare.verdicts.one_experiment import unpaired_because
from fpharness.compare.verdicts.speed_and_memory import Cost, cost_of, hardware_note, is_emulated, shared_cores
from fpharness.compare.verdicts.statistics import CONFIDENCE
from fpharness.run.alerts import LOW_BLEU

LOSS_TOLERANCE = 1.01  # two equally good runs end a little apart, and one would never reach the other
_NOT_MEASURED = BatchMetrics(bytes_per_parameter=None, gradient_error=None, underflow_share=None)


@dataclass(frozen=True)
class ComparedRuns:
    """The runs, and what is known beyond their folders."""

    groups: Groups
    margin: float  # in BLEU
    loss_margin: float
    sharing: Sharing
    folder: ComparisonFolder | None = None
    in_store: Available | None = None  # set once stored weights have been rescored
    measured: Mapping[str, BatchMetrics] = field(default_factory=dict)
    absent: Mapping[str, str] = field(default_factory=dict)  # why an arm lacks runs
    sweep: Sweep | None = None


def _spread(values: Iterable[float | None]) -> Spread | None:
    found = [value for value in values if value is not None]
    if not found:
        return None
    return Spread(mean=float(np.mean(found)), sd=float(np.std(found, ddof=1)) if len(found) > 1 else None, values=found)


def _without_difference(verdict: str, reason: str) -> Quality:
    return Quality(verdict=verdict, reason=reason, difference=None, interval=None)


def _quality(records: Sequence[RunRecord], baseline: Sequence[RunRecord], margin: float) -> Quality:
    if divergence := divergence_of(records):
        return _without_difference("diverged", divergence)
    if records is baseline:
        return _without_difference("baseline", "The other modes are measured against this one.")
    if any(record.setup.is_script for record in baseline):
        return _without_difference("inconclusive", "A script has only the verdict in held_out_loss.")
    if not (pairs := scored_pairs(baseline, records)):
        reason = "No finished run shares its seed and its test set with a finished run of the baseline."
        return _without_difference("inconclusive", reason)
    difference = paired_difference(np.stack([a.counts for a, _ in pairs]), np.stack([b.counts for _, b in pairs]))
    verdict, reason = bleu_verdict(difference, margin), describe_bleu(difference, margin)
    if verdict == "equivalent" and max(a.scores.bleu for a, _ in pairs if a.scores) < LOW_BLEU:
        verdict, reason = (
            "inconclusive",
            "The baseline has learnt next to nothing, so there is nothing to lose. Train for longer.",
        )
    return Quality(verdict=verdict, reason=reason, difference=difference.mean, interval=difference.interval)


def _loss_scale(records: Sequence[RunRecord]) -> Spread | None:
    return _spread(record.metrics.loss_scale for record in records)


def _underflow_remark(records: Sequence[RunRecord], share: float | None) -> str:
    if (share or 0) < 0.05 or not (scale := _loss_scale(records)):
        return ""
    setup = records[0].setup
    lost = f"{share:.0%} of those that FP32 finds come out as zero."
    if not setup.plan.scaled:
        return f" Its gradients underflow: {lost}"
    remedy = "Use a dynamic scale." if setup.static_scale else "Raise precision.max_scale."
    return f" Its gradients underflow: at a loss scale of {scale.mean:.3g}, {lost} {remedy}"


def _pairing_remark(baseline: Sequence[RunRecord], records: Sequence[RunRecord], loss: HeldOutLoss) -> str | None:
    if loss.withheld and loss.difference is None:  # its reason says more
        return None
    if cause := unpaired_because(baseline, records):
        by_chance = records[0].setup.is_script and not records[0].setup.settings.get("script.args")
        return explain_unpaired(cause) + " To pair them, draw both inside the Run, from its seed." * by_chance
    for a, b in paired(baseline, records):
        if a.setup.is_script and a.scored_at and b.scored_at and a.scored_at.update != b.scored_at.update:
            skips = ", since batches were skipped" if a.scored_at.attempt == b.scored_at.attempt else ""
            theirs, ours = a.scored_at.update, b.scored_at.update
            return f"It was scored after {ours:,} updates, and the baseline after {theirs:,}{skips}."
    return None


def _coverage(records: Sequence[RunRecord]) -> float | None:
    shares = [record.evidence.coverage.share for record in records if record.evidence]
    return min(1.0, float(np.mean(shares))) if shares else None


def _arm_metrics(compared: ComparedRuns, label: str, loss: HeldOutLoss) -> ArmMetrics:
    records, (name, baseline) = compared.groups[label], next(iter(compared.groups.items()))
    batch, absence = compared.measured.get(label, _NOT_MEASURED), compared.absent.get(label)
    quality = _quality(records, baseline, compared.margin)
    underflow = _underflow_remark(records, batch.underflow_share)
    verdict, reason = quality.verdict, quality.reason + underflow * (quality.verdict != "equivalent")
    loss_reason = loss.reason + underflow * (loss.verdict != "no_worse")
    if loss.withheld and (verdict in ("equivalent", "better") or loss.difference is None) and verdict != "diverged":
        quality = _without_difference("inconclusive", loss.reason)
        verdict, reason = quality.verdict, quality.reason
    if absence and not records:
        verdict, reason = "inconclusive", f"Not run. {absence}"
        loss, loss_reason = undecided(verdict, reason).model_copy(update={"withheld": "no run of it finished"}), reason
    elif absence:
        reason, loss_reason = f"{reason} {absence}", f"{loss_reason} {absence}"
    times = [b.seconds_to(a.loss_curve[-1] * LOSS_TOLERANCE) for a, b in paired(baseline, records) if len(a.loss_curve)]
    cost = Cost() if records is baseline else cost_of(baseline, records, name, compared.sharing)
    home = compared.folder.path if compared.folder else Path()
    speed, script = _spread(record.speed for record in records), are_scripts(compared.groups)
    figures = dict.fromkeys(name for record in records for name in record.figures)
    return ArmMetrics(
        verdict=verdict,
        reason=reason,
        difference=quality.difference,
        interval=quality.interval,
        **batch.model_dump(),
        seeds=[record.setup.seed for record in records],
        bleu=_spread(record.scores.bleu for record in records if record.scores),
        chrf=_spread(record.scores.chrf for record in records if record.scores),
        tokens_per_second=None if script else speed,
        updates_per_second=speed if script else None,
        figures={name: _spread(record.figures.get(name) for record in records) for name in figures},
        seconds_to_baseline_loss=None if None in times else _spread(times),
        validation_loss=_spread(record.metrics.validation_loss for record in records),
        peak_memory_bytes=_spread(record.summary.peak_memory_bytes for record in records if record.summary),
        skipped=_spread(record.metrics.skipped for record in records),
        scale_changes=_spread(record.metrics.scale_changes for record in records),
        loss_scale=_loss_scale(records),
        cost=cost.sentence,
        runs=[Path(os.path.relpath(record.run.path, home)).as_posix() for record in records],
        held_out_loss=loss.model_copy(update={"reason": loss_reason}),
        speed_ratio=cost.speed,
        memory_ratio=cost.memory,
        shared_cores=[record.setup.seed for record in records if shared_cores(record, compared.sharing)],
        emulated=any(map(is_emulated, records)) if records else None,
        changes=changes_from(baseline[0].setup, records[0].setup) if baseline and records else None,
        unpaired=_pairing_remark(baseline, records, loss),
        coverage=_coverage(records),
    )


def compare_groups(compared: ComparedRuns) -> ComparisonResult:
    groups = compared.groups
    everything = [record for records in groups.values() for record in records]
    first = everything[0] if everything else None
    name = first.run.info().name if first else None
    held_out = HeldOut(groups, compared.folder, compared.in_store)
    modes = {label: _arm_metrics(compared, label, held_out.of(label, compared.loss_margin)) for label in groups}
    losses = {label: metrics.held_out_loss for label, metrics in modes.items() if metrics.held_out_loss}
    update = held_out.update if any(loss.difference is not None for loss in losses.values()) else None
    if (script := are_scripts(groups)) and update is not None:
        ends = [record.validations[-1][0] for record in everything if record.finished and record.validations]
        update = min(ends, default=0)  # a skipped batch, or the script's own choice, may have shortened a run
    terms, sweep = held_out.terms, compared.sweep
    scope = scope_of(name, update, held_out.examples, terms)
    coverage = {label: modes[label].coverage for label in groups if is_low_precision(groups[label])}
    if scope and sweep:
        scope += f" Each arm ran at its own best {sweep.key}, which was chosen on a seed that the verdict does not use."
    return ComparisonResult(
        format_version=1,
        recipe=name,
        synthetic=bool(first and first.setup.synthetic),
        script=script,
        scored_on=first.run.final_split if first and not script else None,
        baseline=next(iter(groups)),
        margin=compared.margin,
        confidence=CONFIDENCE,
        modes=modes,
        signatures=next((record.scores.signatures for record in everything if record.scores), None),
        hardware=next((record.summary.hardware for record in everything if record.summary), None),
        hardware_note=hardware_note(groups),
        loss_margin=compared.loss_margin,
        scored_update=update,
        answer=answer_of(losses, compared.loss_margin, terms, coverage),
        scope=scope,
        warnings=[
            *warnings_of(groups, losses, update, compared.loss_margin),
            *(doubts_about(sweep) if sweep else ()),
        ],
        sweep=sweep,
    )
