"""The main verdict: each arm's held-out loss against the baseline's, at the same update and on the same examples.

Each run is scored twice: in its own precision, which decides the verdict, and with the same weights run in FP32. A
difference that remains in FP32 comes from training, and one that disappears comes from inference.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fpharness.advice.limits import MOST_SEEDS
from fpharness.advice.terms import BY_BATCH, NATS, Terms, perplexity_of
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, paired, terms_of
from fpharness.compare.results.result import HeldOutLoss, JudgedLoss
from fpharness.compare.verdicts import statistics
from fpharness.compare.verdicts.objections import Objection, objection_to
from fpharness.compare.verdicts.statistics import LEAST_SEEDS, LossDifference, loss_difference, verdict_of
from fpharness.errors import InputError, abridge
from fpharness.run.files.example_losses import ExampleLosses

IS_BASELINE = "This is the baseline, which the others are compared with."
SEEDS_TO_GIVE_UP = 20
ScorableUpdates = Callable[[RunRecord], Collection[int]]  # returns the updates at which a run can be scored


def comparable(groups: Groups) -> dict[str, list[RunRecord]]:
    """Return each arm's finished runs that have the baseline's validation set and tokenizer.

    An arm with a diverged run is left out, unless it is the baseline.
    """
    name, baseline = next(iter(groups.items()))
    identity = next((record.validation_identity for record in baseline if record.finished), None)
    return {
        label: [record for record in records if record.finished and record.validation_identity == identity]
        for label, records in groups.items()
        if label == name or not any(record.diverged for record in records)
    }


def shared_update(groups: Groups, scorable: ScorableUpdates) -> int | None:
    """Return the last update at which all arms can be scored, ignoring any arm that has no update in common."""
    shared, *others = (
        set.intersection(*(set(scorable(record)) for record in records)) if records else set()
        for records in comparable(groups).values()
    )
    for updates in others:
        shared = shared & updates or shared
    return max(shared, default=None)


def bare_verdict(
    verdict: str, reason: str, loss: float | None = None, terms: Terms = NATS, **fields: Any
) -> HeldOutLoss:
    """Return a verdict that has no difference and no interval, unless ``fields`` gives them."""
    perplexity = perplexity_of(loss) if loss is not None and terms.is_nats else None
    fields = dict.fromkeys(("difference", "low", "high", "level", "perplexity_ratio")) | fields
    return HeldOutLoss(verdict=verdict, reason=reason, loss=loss, perplexity=perplexity, **fields)


def describe_divergence(records: Sequence[RunRecord]) -> str | None:
    errors = [record.summary.error for record in records if record.summary and record.diverged]
    return f"{len(errors)} of {len(records)} runs diverged. {errors[0]}." if errors else None


def _mean_loss(losses: Sequence[ExampleLosses], field: str = "own_precision") -> float:
    """Return the loss per token, averaged over the runs. It is NaN if a run lacks that field of ``ExampleLosses``."""
    return float(np.mean([np.sum(getattr(each, field) or math.nan) / sum(each.tokens) for each in losses]))


def _subtract(
    baseline: Sequence[ExampleLosses], arm: Sequence[ExampleLosses], field: str, margin: float, terms: Terms
) -> tuple[JudgedLoss, LossDifference] | None:
    """Return the arm's loss minus the baseline's, with its verdict. Return None if either is missing or not finite."""
    if not (math.isfinite(_mean_loss(baseline, field)) and math.isfinite(loss := _mean_loss(arm, field))):
        return None
    rises = [np.subtract(getattr(b, field), getattr(a, field)) for a, b in zip(baseline, arm, strict=True)]
    if len({each.examples for each in arm}) == 1:
        difference = loss_difference(np.array(rises), np.array(arm[0].tokens))
    else:
        by_seed = [loss_difference(rise[None], np.array(each.tokens)) for rise, each in zip(rises, arm, strict=True)]
        difference = statistics.combine_seeds(by_seed)
    # A script may report one mean for its whole held-out set. Its interval then covers the seeds alone.
    has_interval = difference.seeds >= LEAST_SEEDS and (difference.examples > 1 or not terms.is_nats)
    low, high = map(float, difference.bounds()) if has_interval else (None, None)
    verdict = "inconclusive" if low is None or high is None else verdict_of(low, high, margin)
    return JudgedLoss(loss=loss, difference=float(difference.mean), low=low, high=high, verdict=verdict), difference


def describe_interval(mean: float, low: float, high: float, margin: float, terms: Terms = NATS) -> str:
    difference = f"Its loss differs by {terms.with_unit(mean)} ({terms.number(low)} to {terms.number(high)})"
    difference += f", or {terms.effect(mean)}." if terms.is_nats else "."
    position = {
        "no_worse": "The whole interval is within",
        "worse": "The whole interval is beyond",
        "inconclusive": "The interval crosses",
    }[verdict_of(low, high, margin)]
    return f"{difference} {position} the margin of {margin:g}."


def _why_no_interval(difference: LossDifference, terms: Terms) -> str:
    opening = f"Its loss differs by {terms.with_unit(float(difference.mean))}."
    if difference.seeds >= LEAST_SEEDS:
        return f"{opening} One validation sentence cannot show how much sentences vary. Use a larger validation set."
    seeds = "One seed" if difference.seeds == 1 else "Two seeds"
    remedy = statistics.how_to_get_seeds(LEAST_SEEDS)
    return f"{opening} {seeds} cannot show how much runs vary, and a verdict needs at least three. {remedy}"


def _training_or_inference(in_fp32: JudgedLoss | None, terms: Terms) -> str:
    if in_fp32 is None or in_fp32.difference is None or in_fp32.low is None:
        return ""
    opening = f" With its weights run in FP32, the difference is {terms.number(in_fp32.difference)}"
    return {
        "no_worse": f"{opening}, which is within the margin. So it trained well, and any harm is done at inference.",
        "worse": f"{opening}, which is still beyond the margin, so harm was done in training.",
        "inconclusive": f"{opening}.",
    }[str(in_fp32.verdict)]


def judge_losses(
    baseline: Sequence[ExampleLosses], arm: Sequence[ExampleLosses], margin: float, terms: Terms = NATS
) -> HeldOutLoss:
    """Return the statistical verdict, before any objections. Both sequences have the same seeds in the same order."""
    in_fp32, _ = _subtract(baseline, arm, "in_fp32", margin, terms) or (None, None)
    if not (measured := _subtract(baseline, arm, "own_precision", margin, terms)):
        if math.isfinite(_mean_loss(arm)):
            return bare_verdict("inconclusive", "The baseline's loss on the validation set is not finite.")
        reason = "Its loss on the validation set is not finite."
        reason += " With its weights run in FP32 the loss is finite, so it overflows at inference." if in_fp32 else ""
        return bare_verdict("diverged", reason, in_fp32=in_fp32)
    metrics, difference = measured
    mean, seeds_needed = float(difference.mean), None
    if metrics.low is None or metrics.high is None:
        reason = _why_no_interval(difference, terms)
    else:
        reason = describe_interval(mean, metrics.low, metrics.high, margin, terms)
        reason += "" if metrics.verdict == "no_worse" else _training_or_inference(in_fp32, terms)
        if metrics.verdict == "inconclusive":
            seeds_needed = statistics.seeds_to_settle(difference, abs(margin - mean), MOST_SEEDS)
            reason += f" {statistics.how_to_settle(difference, seeds_needed, terms.examples, 'validation')}"
            reason += " With --settle MINUTES, compare adds seeds as they are needed." if seeds_needed else ""
    return HeldOutLoss(
        **metrics.model_dump(),
        reason=reason,
        level=None if metrics.low is None else 1 - statistics.alpha_at(difference.seeds),
        perplexity=perplexity_of(_mean_loss(arm)) if terms.is_nats else None,
        perplexity_ratio=perplexity_of(mean) if terms.is_nats else None,
        seeds_needed=seeds_needed,
        by_seed=difference.by_seed.tolist(),
        in_fp32=in_fp32,
    )


def _withhold(loss: HeldOutLoss, objection: Objection) -> HeldOutLoss:
    """Replace the verdict with the objection.

    A ``diverged`` verdict stays. If the runs are comparable, the measured difference and a ``worse`` verdict stay too.
    """
    if loss.verdict == "diverged" or (loss.verdict == "worse" and objection.comparable):
        return loss.model_copy(update={"reason": f"{loss.reason} In addition, {objection.cause}."})
    cleared = ["low", "high", "level", "seeds_needed", "in_fp32"]
    cleared += [] if objection.comparable else ["difference", "perplexity_ratio", "by_seed"]
    reason = f"There is no verdict, because {objection.cause}. {objection.remedy}"
    return loss.model_copy(
        update=dict.fromkeys(cleared) | {"verdict": "inconclusive", "reason": reason, "withheld": objection.cause}
    )


def more_seeds_help(loss: HeldOutLoss, seeds: int) -> bool:
    """Return True if more seeds could settle an inconclusive arm, and we have not yet given up on it."""
    measured = loss.difference is not None and (loss.low is not None or seeds < LEAST_SEEDS)
    give_up = seeds >= (MOST_SEEDS if loss.seeds_needed else SEEDS_TO_GIVE_UP)
    return loss.verdict == "inconclusive" and measured and not (give_up or loss.withheld)


def last_loss(record: RunRecord) -> float:
    """Return the run's last held-out loss, or NaN if it did not finish."""
    files = record.loss_files(None)
    return _mean_loss([ExampleLosses.read(files[max(files)])]) if record.finished else math.nan


class HeldOut:
    """Judges a comparison's arms from the per-example losses in their folders.

    ``in_store`` returns the updates for which a run has a checkpoint. It is used only to explain missing losses.
    """

    def __init__(
        self, groups: Groups, folder: ComparisonFolder | None, in_store: ScorableUpdates | None = None
    ) -> None:
        self._groups, self._folder, self._in_store = groups, folder, in_store
        self._baseline, self._comparable = next(iter(groups)), comparable(groups)
        self.update = shared_update(groups, lambda record: record.loss_files(folder))
        # _read_losses sets the number of examples. It also changes the terms if each example is a whole batch.
        self.examples: int | None = None
        self.terms = terms_of(groups)

    def of(self, label: str, margin: float) -> HeldOutLoss:
        if divergence := describe_divergence(self._groups[label]):
            return bare_verdict("diverged", divergence)
        if label == self._baseline:
            return self._baseline_loss()
        loss, objection = self._measure(label, margin), objection_to(label, self._groups)
        return _withhold(loss, objection) if objection else loss

    def _measure(self, label: str, margin: float) -> HeldOutLoss:
        if not (pairs := paired(self._comparable[self._baseline], self._comparable[label])):
            if any(a.finished and b.finished for a, b in paired(self._groups[self._baseline], self._groups[label])):
                reason = "Its tokenizer or validation set is not the baseline's, so their losses cannot be compared."
            else:
                reason = "It has no finished run with the same seed as a finished run of the baseline."
            return bare_verdict("inconclusive", reason)
        baseline, arm = (self._read_losses(records) for records in zip(*pairs, strict=True))
        if baseline is None or arm is None:
            return bare_verdict("inconclusive", self._why_unscored(label))
        if any(a.examples != b.examples for a, b in zip(baseline, arm, strict=True)):
            reason = "It was scored on different examples than the baseline."
            return bare_verdict("inconclusive", reason, _mean_loss(arm), self.terms)
        return judge_losses(baseline, arm, margin, self.terms)

    def _baseline_loss(self) -> HeldOutLoss:
        if (losses := self._read_losses(self._comparable[self._baseline])) is None:
            return bare_verdict("baseline", IS_BASELINE)
        in_fp32 = JudgedLoss(loss=_mean_loss(losses, "in_fp32"), difference=None, low=None, high=None)
        return bare_verdict("baseline", IS_BASELINE, _mean_loss(losses), self.terms, in_fp32=in_fp32)

    def _read_losses(self, records: Sequence[RunRecord]) -> list[ExampleLosses] | None:
        """Return each run's losses at the shared update, or None if any run lacks them."""
        paths = [record.loss_files(self._folder).get(self.update or 0) for record in records]
        if not paths or None in paths:
            return None
        losses = [ExampleLosses.read(path) for path in paths if path]
        self.examples = self.examples or len(losses[0].tokens)
        self.terms = BY_BATCH if losses[0].by_batch else self.terms
        for path, each in zip(paths, losses, strict=True):
            if each.examples is None and len(each.tokens) != self.examples:  # the file has no fingerprint to check
                raise InputError(f"{path} holds losses for other sentences than the other runs do. Remove it.")
        return losses

    def _why_unscored(self, label: str) -> str:
        records = [*self._comparable[self._baseline], *self._comparable[label]]
        if are_scripts(records):
            return "A run never called run.validate. The verdict comes from the last such call."
        if self._in_store is None and not all(record.loss_files(self._folder) for record in records):
            if self._folder:
                return f"Its weights are not scored yet. To score them: fpharness compare --out {self._folder.quoted}"
            return "These runs did not save the loss of each validation sentence. Runs of `fpharness compare` do."
        scorable = self._in_store or (lambda record: record.loss_files(self._folder))
        # For each distinct set of updates, name the first run that has it.
        names = {tuple(sorted(scorable(record))): record.run.path.name for record in reversed(records)}
        held = [f"{name} has {abridge(updates[::-1]) or 'none'}" for updates, name in reversed(names.items())]
        return (
            f"The runs kept no weights of a common update ({'; '.join(held[:4])}), and losses of different "
            "updates cannot be compared. Train them again, into a new folder."
        )
