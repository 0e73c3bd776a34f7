"""Builds ``comparison.json``: each arm's measurements and verdicts, from the records of its runs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from fpharness.advice.terms import Terms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.forecast.judging import Forecaster, can_be_forecast
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.answer import (
    about_missing_trends,
    answer_for_single_runs,
    answer_of,
    horizon_command,
    scope_of,
    warnings_of,
)
from fpharness.compare.results.pairing import changes_from, explain_unpaired
from fpharness.compare.results.records import (
    Groups,
    RunRecord,
    are_scripts,
    baseline_of,
    is_low_precision,
    is_quantized,
    paired,
    scored_pairs,
)
from fpharness.compare.results.result import (
    ArmMetrics,
    BatchMetrics,
    ComparisonResult,
    Forecast,
    HeldOutLoss,
    Quality,
    Spread,
)
from fpharness.compare.sweep import doubts_about
from fpharness.compare.verdicts.bleu import bleu_verdict, describe_bleu, paired_difference
from fpharness.compare.verdicts.held_out import IS_BASELINE, HeldOut, ScorableUpdates, bare_verdict, describe_divergence
from fpharness.compare.verdicts.one_experiment import unpaired_because
from fpharness.compare.verdicts.speed_and_memory import Cost, cost_of, hardware_note, is_emulated, shared_cores
from fpharness.compare.verdicts.statistics import CONFIDENCE
from fpharness.compare.verdicts.trend import trend_of
from fpharness.run.alerts import LOW_BLEU

_LOSS_TOLERANCE = 1.01  # without this slack, a run as good as the baseline would often never reach its final loss
_UNDERFLOW_TO_REPORT = 0.05  # as a share of the gradient's values
_NOT_MEASURED = BatchMetrics(bytes_per_parameter=None, gradient_error=None, underflow_share=None)
_Verdict = TypeVar("_Verdict", Quality, HeldOutLoss)


@dataclass(frozen=True)
class ComparedRuns:
    """A comparison's runs, and the facts about them that their own folders do not hold."""

    groups: Groups
    margin: float  # in BLEU
    loss_margin: float
    # The folder and the plan are None if `report` was given separate runs, and not a comparison.
    folder: ComparisonFolder | None = None
    plan: ComparisonPlan | None = None
    added: Groups = field(default_factory=dict)  # the runs that were made for a forecast
    absent: Mapping[str, str] = field(default_factory=dict)  # by arm, why it lacks runs
    measured: Mapping[str, BatchMetrics] = field(default_factory=dict)
    # Returns the updates for which a run has a checkpoint. It is set once the checkpoints have been scored.
    in_store: ScorableUpdates | None = None

    @property
    def records(self) -> list[RunRecord]:
        return [record for records in self.groups.values() for record in records]


def _spread(values: Iterable[float | None]) -> Spread | None:
    found = [value for value in values if value is not None]
    if not found:
        return None
    return Spread(mean=float(np.mean(found)), sd=float(np.std(found, ddof=1)) if len(found) > 1 else None, values=found)


def _without_difference(verdict: str, reason: str) -> Quality:
    return Quality(verdict=verdict, reason=reason, difference=None, interval=None)


def _judge_bleu(records: Sequence[RunRecord], baseline: Sequence[RunRecord], margin: float) -> Quality:
    if divergence := describe_divergence(records):
        return _without_difference("diverged", divergence)
    if records is baseline:
        return _without_difference("baseline", IS_BASELINE)
    if are_scripts(baseline):
        return _without_difference("inconclusive", "These runs have no BLEU score. The verdict is in held_out_loss.")
    if not (pairs := scored_pairs(baseline, records)):
        reason = "It has no finished run with the same seed and test set as a finished run of the baseline."
        return _without_difference("inconclusive", reason)
    difference = paired_difference(np.stack([a.counts for a, _ in pairs]), np.stack([b.counts for _, b in pairs]))
    verdict, reason = bleu_verdict(difference, margin), describe_bleu(difference, margin)
    if verdict == "equivalent" and max(a.scores.bleu for a, _ in pairs if a.scores) < LOW_BLEU:
        verdict = "inconclusive"
        reason = "The baseline has learned almost nothing, so a lower precision has nothing to lose. Train for longer."
    return Quality(verdict=verdict, reason=reason, difference=difference.mean, interval=difference.interval)


def _underflow_remark(records: Sequence[RunRecord], share: float | None) -> str:
    if (share or 0) < _UNDERFLOW_TO_REPORT or not (scale := _spread(r.metrics.loss_scale for r in records)):
        return ""
    setup = records[0].setup
    lost = f"{share:.0%} of the values that are nonzero in FP32 come out as zero."
    if not setup.plan.scaled:
        return f" Its gradients underflow: {lost}"
    is_static = setup.settings.get("precision.policy") == "static"
    remedy = "Use a dynamic scale." if is_static else "Raise precision.max_scale."
    return f" Its gradients underflow: at a loss scale of {scale.mean:.3g}, {lost} {remedy}"


def _pairing_remark(baseline: Sequence[RunRecord], records: Sequence[RunRecord], loss: HeldOutLoss) -> str | None:
    if loss.withheld and loss.difference is None:  # the reason for withholding the verdict already says more
        return None
    if cause := unpaired_because(baseline, records):
        # The arm's own keys or arguments are the cause, so there is no remedy to suggest.
        if not are_scripts(records) or records[0].setup.settings.get("script.args"):
            return explain_unpaired(cause)
        return f"{explain_unpaired(cause)} To pair them, draw the weights and batches inside the Run, from its seed."
    if not are_scripts(baseline):
        return None
    for a, b in paired(baseline, records):
        if a.scored_at and b.scored_at and a.scored_at.update != b.scored_at.update:
            skips = ", since batches were skipped" if a.scored_at.attempt == b.scored_at.attempt else ""
            theirs, ours = a.scored_at.update, b.scored_at.update
            return f"It was scored after {ours:,} updates, and the baseline after {theirs:,}{skips}."
    return None


def _with_remark(verdict: _Verdict, remark: str) -> _Verdict:
    return verdict.model_copy(update={"reason": verdict.reason + remark})


def _verdicts(compared: ComparedRuns, label: str, loss: HeldOutLoss) -> tuple[Quality, HeldOutLoss]:
    """Return the arm's verdicts by BLEU and by loss. Their reasons also mention underflow and missing runs."""
    records, baseline = compared.groups[label], baseline_of(compared.groups)
    absence = compared.absent.get(label)
    if absence and not records:
        reason = f"Not run. {absence}"
        loss = bare_verdict("inconclusive", reason, withheld="none of its runs finished")
        return _without_difference("inconclusive", reason), loss
    bleu = _judge_bleu(records, baseline, compared.margin)
    underflow = _underflow_remark(records, compared.measured.get(label, _NOT_MEASURED).underflow_share)
    favorable = bleu.verdict in ("equivalent", "better")
    if loss.withheld and bleu.verdict != "diverged" and (favorable or loss.difference is None):
        bleu = _without_difference("inconclusive", loss.reason)  # the objection applies to BLEU too
    elif bleu.verdict != "equivalent":
        bleu = _with_remark(bleu, underflow)
    if loss.verdict != "no_worse":
        loss = _with_remark(loss, underflow)
    return (_with_remark(bleu, f" {absence}"), _with_remark(loss, f" {absence}")) if absence else (bleu, loss)


def _forecast(compared: ComparedRuns, label: str, loss: HeldOutLoss) -> Forecast | None:
    if not (compared.plan and compared.plan.horizon) or label == next(iter(compared.groups)):
        return None
    forecaster = Forecaster(compared.plan, compared.groups, compared.added, compared.folder, compared.loss_margin)
    return forecaster.of(label, loss)


def _arm_metrics(compared: ComparedRuns, label: str, loss: HeldOutLoss) -> ArmMetrics:
    records, (name, baseline) = compared.groups[label], next(iter(compared.groups.items()))
    bleu, loss = _verdicts(compared, label, loss)
    pairs = [(a, b) for a, b in paired(baseline, records) if len(a.loss_curve)]
    times = [b.seconds_to(a.loss_curve[-1] * _LOSS_TOLERANCE) for a, b in pairs]
    cost = Cost() if records is baseline else cost_of(baseline, records, name)
    home = compared.folder.path if compared.folder else Path()
    speed = _spread(record.speed for record in records)
    coverage = _spread(record.evidence.coverage.share for record in records if record.evidence)
    script = are_scripts(compared.records)
    figures = dict.fromkeys(name for record in records for name in record.figures)
    return ArmMetrics(
        **bleu.model_dump(),
        **compared.measured.get(label, _NOT_MEASURED).model_dump(),
        seeds=[record.setup.seed for record in records],
        bleu=_spread(record.scores.bleu for record in records if record.scores),
        chrf=_spread(record.scores.chrf for record in records if record.scores),
        tokens_per_second=None if script else speed,
        updates_per_second=speed if script else None,
        figures={name: _spread(record.figures.get(name) for record in records) for name in figures},
        seconds_to_baseline_loss=None if None in times else _spread(times),
        validation_loss=_spread(record.metrics.validation_loss for record in records),
        peak_memory_bytes=_spread(record.summary.peak_memory_bytes or None for record in records if record.summary),
        skipped=_spread(record.metrics.skipped for record in records),
        scale_changes=_spread(record.metrics.scale_changes for record in records),
        loss_scale=_spread(record.metrics.loss_scale for record in records),
        cost=cost.sentence,
        runs=[Path(os.path.relpath(record.run.path, home)).as_posix() for record in records],
        held_out_loss=loss,
        speed_ratio=cost.speed,
        memory_ratio=cost.memory,
        shared_cores=[record.setup.seed for record in records if shared_cores(record)],
        emulated=any(map(is_emulated, records)) if records else None,
        changes=changes_from(baseline[0].setup, records[0].setup) if baseline and records else None,
        unpaired=_pairing_remark(baseline, records, loss),
        coverage=min(1.0, coverage.mean) if coverage else None,
        trend=trend_of(label, compared.groups, compared.folder, loss.loss),
        forecast=_forecast(compared, label, loss),
    )


def _answer(compared: ComparedRuns, modes: Mapping[str, ArmMetrics], terms: Terms, update: int | None) -> str:
    """Return the answer in one sentence. If there is a forecast, the answer gives its verdicts."""
    groups, margin, losses = compared.groups, compared.loss_margin, _losses_of(modes)
    if not compared.folder and (answer := answer_for_single_runs(groups)):
        return answer
    coverage = {label: modes[label].coverage for label in groups if is_low_precision(groups[label])}
    if forecasts := {label: arm.forecast for label, arm in modes.items() if arm.forecast}:
        length = f" in the forecast for {next(iter(forecasts.values())).updates:,} updates"
        return answer_of({**losses, **forecasts}, margin, terms, coverage, length)
    growing = [label for label, arm in modes.items() if arm.trend == "growing"]
    return answer_of(losses, margin, terms, coverage, f" over {update:,} updates" if update else "", growing)


def _losses_of(modes: Mapping[str, ArmMetrics]) -> dict[str, HeldOutLoss]:
    return {label: arm.held_out_loss for label, arm in modes.items() if arm.held_out_loss}


def compare_groups(compared: ComparedRuns) -> ComparisonResult:
    """Judge every arm, and return the content of ``comparison.json``."""
    groups, all_runs, plan, folder = compared.groups, compared.records, compared.plan, compared.folder
    first, script = all_runs[0] if all_runs else None, are_scripts(all_runs)
    sweep, horizon = (plan.sweep, plan.horizon) if plan else (None, None)
    held_out = HeldOut(groups, folder, compared.in_store)
    modes = {label: _arm_metrics(compared, label, held_out.of(label, compared.loss_margin)) for label in groups}
    losses = _losses_of(modes)

    update = held_out.update if any(loss.difference is not None for loss in losses.values()) else None
    if update is not None and script:
        ends = [record.validations[-1][0] for record in all_runs if record.finished and record.validations]
        update = min(ends, default=0)  # skips, or the script itself, may have shortened a run
    scope = scope_of(baseline_of(groups), update, held_out.examples, held_out.terms, horizon)
    if scope and sweep:
        scope += f" Each arm ran at its own best {sweep.key}, which was chosen on a seed that the verdict does not use."

    command, passed = None, [label for label in losses if losses[label].verdict == "no_worse"]
    # A quantized arm's gap may grow later even if its trend is flat, because the model may be on a plateau.
    may_not_last = any(modes[label].trend == "growing" or is_quantized(groups[label]) for label in passed)
    if may_not_last and plan and folder and update and not horizon:
        command = horizon_command(plan, folder, plan.updates or update)

    warnings = [*warnings_of(groups, losses, update, compared.loss_margin), *(doubts_about(sweep) if sweep else ())]
    if folder:
        unknown = [label for label in losses if modes[label].trend == "unknown" and can_be_forecast(losses[label])]
        warnings += about_missing_trends(groups, unknown, folder)
    return ComparisonResult(
        format_version=1,
        recipe=first.run.info().name if first else None,
        synthetic=bool(first and first.setup.synthetic),
        script=script,
        scored_on=first.run.final_split if first and not script else None,
        baseline=next(iter(groups)),
        margin=compared.margin,
        confidence=CONFIDENCE,
        modes=modes,
        signatures=next((record.scores.signatures for record in all_runs if record.scores), None),
        hardware=next((record.summary.hardware for record in all_runs if record.summary), None),
        hardware_note=hardware_note(groups),
        loss_margin=compared.loss_margin,
        scored_update=update,
        answer=_answer(compared, modes, held_out.terms, update),
        scope=scope,
        horizon=horizon,
        horizon_command=command,
        warnings=warnings,
        sweep=sweep,
    )
