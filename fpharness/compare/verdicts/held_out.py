"""Each arm's loss on the validation set against the baseline's: at one update, on the same sentences."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from fpharness.advice.limits import MOST_SEEDS
from fpharness.advice.terms import BY_BATCH, NATS, Terms, perplexity_of
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, paired
from fpharness.compare.results.result import HeldOutLoss, LossMetrics
from fpharness.compare.verdicts.objections import Objection, objection_to
from fpharness.compare.verdicts.statistics import (
    LEAST_SEEDS,
    LossDifference,
    across_samples,
    error_at,
    loss_difference,
    seeds_to_settle,
    verdict_of,
)
from fpharness.compare.verdicts.wording import describe_interval, terms_for, what_would_settle
from fpharness.errors import InputError, abridge
from fpharness.run.files.example_losses import ExampleLosses

_SEEDS_TO_GIVE_UP = 20
Available = Callable[[RunRecord], Collection[int]]  # the updates at which a run can be scored


def comparable(groups: Groups) -> dict[str, list[RunRecord]]:
    """The finished runs that were validated on the baseline's sentences and tokens, in arms that did not diverge."""
    name, baseline = next(iter(groups.items()))
    validation_identity = next((record.validation_identity for record in baseline if record.finished), None)
    return {
        label: [record for record in records if record.finished and record.validation_identity == validation_identity]
        for label, records in groups.items()
        if label == name or not any(record.diverged for record in records)
    }


def _common(records: Sequence[RunRecord], available: Available) -> set[int]:
    return set.intersection(*(set(available(record)) for record in records)) if records else set()


def shared_update(groups: Groups, available: Available) -> int | None:
    """The last update that all arms share. An arm that shares none with those before it does not spoil the rest."""
    baseline, *others = (_common(records, available) for records in comparable(groups).values())
    for updates in others:
        baseline = baseline & updates or baseline
    return max(baseline, default=None)


def undecided(verdict: str, reason: str, loss: float | None = None, terms: Terms = NATS) -> HeldOutLoss:
    perplexity = perplexity_of(loss) if loss is not None and terms.is_nats else None
    nothing = dict.fromkeys(("difference", "low", "high", "level", "perplexity_ratio"))
    return HeldOutLoss(verdict=verdict, reason=reason, loss=loss, perplexity=perplexity, **nothing)


def divergence_of(records: Sequence[RunRecord]) -> str | None:
    errors = [record.summary.error for record in records if record.summary and record.diverged]
    return f"{len(errors)} of {len(records)} runs diverged. {errors[0]}." if errors else None


def _mean_loss(losses: Sequence[ExampleLosses], kind: str) -> float:
    """NaN if it is unknown."""
    return float(np.mean([np.sum(getattr(each, kind) or math.nan) / sum(each.tokens) for each in losses]))


def _against(
    baseline: Sequence[ExampleLosses], losses: Sequence[ExampleLosses], kind: str, terms: Terms
) -> tuple[LossMetrics, LossDifference] | None:
    """None if a loss is unknown, or not finite."""
    if not (math.isfinite(_mean_loss(baseline, kind)) and math.isfinite(loss := _mean_loss(losses, kind))):
        return None
    rises = [
        np.subtract(getattr(ours, kind), getattr(theirs, kind)) for theirs, ours in zip(baseline, losses, strict=True)
    ]
    if len({each.examples for each in losses}) == 1:
        difference = loss_difference(np.array(rises), np.array(losses[0].tokens))
    else:
        parts = zip(rises, losses, strict=True)
        difference = across_samples([loss_difference(own[None], np.array(each.tokens)) for own, each in parts])
    enough = difference.seeds >= LEAST_SEEDS and (difference.sentences > 1 or not terms.is_nats)  # a script's one mean
    low, high = map(float, difference.bounds()) if enough else (None, None)
    return LossMetrics(loss=loss, difference=float(difference.mean), low=low, high=high), difference


def _too_few(difference: LossDifference, terms: Terms) -> str:
    found = f"Its loss differs by {terms.amount(float(difference.mean))}."
    if difference.seeds >= LEAST_SEEDS:
        return f"{found} One validation sentence cannot show how much sentences vary. Give more with --val."
    seeds = "One seed" if difference.seeds == 1 else "Two seeds"
    return f"{found} {seeds} cannot show how much runs vary, and there is no verdict below three: use --seeds 3."


def _where_the_harm_is(wide: LossMetrics | None, margin: float, terms: Terms) -> str:
    if wide is None or wide.difference is None or wide.high is None or wide.low is None:
        return ""
    found = f" With its weights run in FP32 the difference is {terms.number(wide.difference)}"
    return {
        "no_worse": f"{found}, within the margin, so the weights are no worse, and the doubt is about inference.",
        "worse": f"{found}, beyond the margin, so harm was done in training.",
        "inconclusive": f"{found}.",
    }[verdict_of(wide.low, wide.high, margin)]


def judge_losses(
    baseline: Sequence[ExampleLosses], losses: Sequence[ExampleLosses], margin: float, terms: Terms = NATS
) -> HeldOutLoss:
    """From the losses of two arms, with the same seeds in the same order."""
    wide = found[0] if (found := _against(baseline, losses, "in_fp32", terms)) else None
    if not (found := _against(baseline, losses, "own_precision", terms)):
        if math.isfinite(_mean_loss(losses, "own_precision")):
            return undecided("inconclusive", "The baseline's loss on the validation set is not finite.")
        sound = " With its weights run in FP32 it is finite, so it overflows at inference." if wide else ""
        broken = undecided("diverged", f"Its loss on the validation set is not finite.{sound}")
        return broken.model_copy(update={"in_fp32": wide})
    own, difference = found
    mean, verdict, reason = float(difference.mean), "inconclusive", _too_few(difference, terms)
    needed = None
    if own.low is not None and own.high is not None:
        verdict = verdict_of(own.low, own.high, margin)
        reason = describe_interval(mean, own.low, own.high, margin, terms)
        reason += "" if verdict == "no_worse" else _where_the_harm_is(wide, margin, terms)
        if verdict == "inconclusive":
            needed = seeds_to_settle(difference, abs(margin - mean), MOST_SEEDS)
            reason += f" {what_would_settle(difference, needed, terms)}"
    return HeldOutLoss(
        **own.model_dump(),
        verdict=verdict,
        reason=reason,
        level=None if own.low is None else 1 - error_at(difference.seeds),
        perplexity=perplexity_of(_mean_loss(losses, "own_precision")) if terms.is_nats else None,
        perplexity_ratio=perplexity_of(mean) if terms.is_nats else None,
        seeds_needed=needed,
        by_seed=difference.by_seed.tolist(),
        in_fp32=wide,
    )


def _withheld(loss: HeldOutLoss, objection: Objection) -> HeldOutLoss:
    """Take the verdict away. Where the difference is still the arm's own doing, it stays, and so does ``worse``."""
    if loss.verdict == "diverged" or (loss.verdict == "worse" and objection.comparable):
        return loss.model_copy(update={"reason": f"{loss.reason} Besides, {objection.cause}."})
    numbers = ["low", "high", "level", "seeds_needed", "in_fp32"]
    numbers += [] if objection.comparable else ["difference", "perplexity_ratio", "by_seed"]
    reason = f"There is no verdict, because {objection.cause}. {objection.remedy}"
    return loss.model_copy(
        update=dict.fromkeys(numbers) | {"verdict": "inconclusive", "reason": reason, "withheld": objection.cause}
    )


def more_seeds_help(loss: HeldOutLoss, seeds: int) -> bool:
    """Not if the arm could not be measured at all, or if many seeds have put it right at the margin."""
    measured = loss.difference is not None and (loss.low is not None or seeds < LEAST_SEEDS)
    hopeless = seeds >= (MOST_SEEDS if loss.seeds_needed else _SEEDS_TO_GIVE_UP)
    return loss.verdict == "inconclusive" and measured and not (hopeless or loss.withheld)


def last_loss(record: RunRecord) -> float:
    """NaN if the run diverged."""
    files = record.loss_files(None)
    return _mean_loss([ExampleLosses.read(files[max(files)])], "own_precision") if record.finished else math.nan


class HeldOut:
    """Judges the arms from the losses that their folders hold. ``in_store`` also knows of weights not yet scored."""

    def __init__(self, groups: Groups, folder: ComparisonFolder | None, in_store: Available | None = None) -> None:
        self._groups, self._folder, self._in_store = groups, folder, in_store
        self._name, self._sound = next(iter(groups)), comparable(groups)
        self.update = shared_update(groups, lambda record: record.loss_files(folder))
        self.examples: int | None = None
        self.terms = terms_for(are_scripts(groups))

    def _losses(self, records: Sequence[RunRecord]) -> list[ExampleLosses] | None:
        paths = [record.loss_files(self._folder).get(self.update or 0) for record in records]
        if not paths or None in paths:
            return None
        losses = [ExampleLosses.read(path) for path in paths if path]
        self.examples = self.examples or len(losses[0].tokens)
        self.terms = BY_BATCH if losses[0].by_batch else self.terms
        sizes = {path: len(each.tokens) for path, each in zip(paths, losses, strict=True) if each.examples is None}
        if odd := [path for path, size in sizes.items() if size != self.examples]:
            raise InputError(f"{odd[0]} is of other sentences than the other runs' losses. Remove it.")
        return losses

    def of(self, label: str, margin: float) -> HeldOutLoss:
        if divergence := divergence_of(self._groups[label]):
            return undecided("diverged", divergence)
        if label == self._name:
            return self._of_baseline()
        loss = self._measured(label, margin)
        return _withheld(loss, objection) if (objection := objection_to(label, self._groups)) else loss

    def _measured(self, label: str, margin: float) -> HeldOutLoss:
        if not (pairs := paired(self._sound[self._name], self._sound[label])):
            finished = any(a.finished and b.finished for a, b in paired(self._groups[self._name], self._groups[label]))
            return undecided(
                "inconclusive",
                "Its tokenizer or its validation set is not the baseline's, so their losses cannot be compared."
                if finished
                else "No finished run shares its seed with a finished run of the baseline.",
            )
        baseline, losses = (self._losses(side) for side in zip(*pairs, strict=True))
        if baseline is None or losses is None:
            return undecided("inconclusive", self._why_unscored(label))
        if any(theirs.examples != ours.examples for theirs, ours in zip(baseline, losses, strict=True)):
            return undecided(
                "inconclusive", "It was scored on other examples.", _mean_loss(losses, "own_precision"), self.terms
            )
        return judge_losses(baseline, losses, margin, self.terms)

    def _of_baseline(self) -> HeldOutLoss:
        reason = "The other arms are measured against this one."
        if (losses := self._losses(self._sound[self._name])) is None:
            return undecided("baseline", reason)
        wide = LossMetrics(loss=_mean_loss(losses, "in_fp32"), difference=None, low=None, high=None)
        own = undecided("baseline", reason, _mean_loss(losses, "own_precision"), self.terms)
        return own.model_copy(update={"in_fp32": wide})

    def _why_unscored(self, label: str) -> str:
        records = [*self._sound[self._name], *self._sound[label]]
        if are_scripts(self._groups):
            return "A run never called run.validate, whose last call gives the verdict."
        if self._in_store is None and not all(record.loss_files(self._folder) for record in records):
            if self._folder:
                return f"Its weights are not scored yet. To score them: fpharness compare --out {self._folder.quoted}"
            return "These runs kept no loss for each validation sentence, as those of `fpharness compare` do."
        available = self._in_store or (lambda record: record.loss_files(self._folder))
        first_of_each = {tuple(sorted(available(record))): record.run.path.name for record in reversed(records)}
        held = (f"{name} has {abridge(updates[::-1]) or 'none'}" for updates, name in reversed(first_of_each.items()))
        return (
            f"The runs kept no weights of a common update ({'; '.join(list(held)[:4])}), and losses of different "
            "updates cannot be compared. Train them again, with another --out."
        )
