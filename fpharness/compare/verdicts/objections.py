"""Deciding whether an arm's runs are evidence enough for a verdict.

A verdict makes five claims: the scored weights come from the run itself, all runs are one experiment, the score is a
loss, the format really ran, and no seed is missing. ``objection_to`` returns the first that the runs do not support.
A run from a release that recorded no evidence is held only to what its log and its summary show.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.pairing import changes_from
from fpharness.compare.results.records import Groups, RunRecord, is_low_precision, paired
from fpharness.compare.verdicts.one_experiment import Gaps, one_experiment
from fpharness.compare.verdicts.wording import percent
from fpharness.errors import abridge
from fpharness.run.files.evidence import Weights

LEAST_WEIGHT_SHARE = 0.5  # of the weight FLOPs that the plan means to run in the format
LEAST_SHARE = 0.05  # of all matmul FLOPs
_OWN_FOLDER = (
    "Keep each run's checkpoints in a folder of its own: under compare, put {out} into the command, as in "
    "--output-dir {out}."
)


@dataclass(frozen=True)
class Objection:
    cause: str  # a clause that follows "because"
    remedy: str
    comparable: bool  # the arm's difference is still its own doing, so it can be worse, and only no_worse is ruled out
    final: bool  # more seeds could not lead to a verdict


def objection_to(label: str, groups: Groups) -> Objection | None:
    """Return why that arm can have no verdict. It needs only the runs that have ended so far."""
    everyone = [record for records in groups.values() for record in records if record.finished]
    all_baseline = next(iter(groups.values()))
    baseline, arm = ([record for record in records if record.finished] for records in (all_baseline, groups[label]))
    only_the_scale = all(map(_concerns_the_loss_scale, _changes(baseline, arm) or ["nothing"]))
    claims = (  # each with whether the difference is comparable without it, and whether its lack is final
        (_own_weights([*baseline, *arm], everyone), False, True),
        (one_experiment(baseline, arm, everyone), False, True),
        (_score_is_a_loss(baseline), False, True),
        (_format_ran(baseline, is_baseline=True), False, True),
        (_format_ran(arm, is_baseline=False), True, True),
        (_change_took_effect(baseline, arm), True, not only_the_scale),  # another seed may overflow
        (_no_hidden_overflow([*baseline, *arm]), True, False),
        (_no_seed_missing(all_baseline, groups[label]), True, False),
    )
    found = (Objection(*gap, comparable, final) for gaps, comparable, final in claims for gap in gaps)
    return next(found, None)


def _only(share: float) -> str:
    return f"only {percent(share)}" if share >= 0.005 else "almost none" if share else "none"


def _changes(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> list[str]:
    return list(changes_from(baseline[0].setup, arm[0].setup)) if baseline and arm else []


def _concerns_the_loss_scale(key: str) -> bool:
    return key.startswith("precision.") and not key.startswith(
        ("precision.mode", "precision.layers", "precision.target")
    )


def _continues(ours: Weights, theirs: Weights) -> bool:
    """Return True if our initial weights are nearer to their last than their own initial ones were.

    For an independent start that holds of at most half of the values, and this asks for five deviations more.
    """
    start, their_start, their_end = np.unique([ours.initial, theirs.initial, theirs.last], axis=1)
    gains = np.sign(np.abs(their_end - their_start) - np.abs(their_end - start))
    return bool(np.nansum(gains) > 5 * np.sqrt(np.count_nonzero(gains)))


def _own_weights(records: Sequence[RunRecord], everyone: Sequence[RunRecord]) -> Gaps:
    for record, script in ((record, record.script) for record in records if record.script):
        ours = script.weights
        if ours.scored and not np.isfinite(np.array(ours.scored, float)).any() and np.isfinite(ours.last).all():
            yield (
                f"the model that scored {record.name} has none of its trained weights, nor copies of them",
                "Validate before you merge an adapter, or prune or convert the model.",
            )
        for other, their_script in ((other, other.script) for other in everyone if other.script):
            theirs = their_script.weights
            if other is record or not ours.last or len(theirs.last) != len(ours.last):
                continue
            if script.training_began > their_script.training_began and _continues(ours, theirs):
                yield f"{record.name} started from weights that {other.name} had trained", _OWN_FOLDER
            borrowed = ours.scored == theirs.scored and ours.last != theirs.last and not ours.scored_are_last
            if borrowed and script.ended > their_script.training_began:
                yield f"{record.name} was scored on the same weights as {other.name}", _OWN_FOLDER
        if ours.replaced_at is not None:
            yield (
                f"after update {ours.replaced_at:,}, {record.name} had weights that its own training did not produce",
                f"Score the trained weights, a checkpoint of the same run, or an average of those. {_OWN_FOLDER}",
            )
        if ours.overwritten:
            yield from _foreign_checkpoints(record, everyone)


def _foreign_checkpoints(record: RunRecord, everyone: Sequence[RunRecord]) -> Gaps:
    """Another arm's weights may be too like a run's own for the sample to tell them apart."""
    for name, file in record.evidence.files.items() if record.evidence else ():
        for other in everyone if file.from_torch else ():
            if (
                other is not record
                and other.script
                and other.script.training_began < file.modified < other.script.ended
            ):
                yield f"{record.name} read {name}, which {other.name} had saved, and overwrote its weights", _OWN_FOLDER


def _score_is_a_loss(baseline: Sequence[RunRecord]) -> Gaps:
    """The baseline shows it for all arms, since a ruined model may have nothing left to lose."""
    scripts = [record.script for record in baseline if record.script and record.scored_at]
    doubts = [script for script in scripts if script.perturbed_score != "rises"]
    if not doubts or 2 * len(doubts) < len(scripts):
        return
    yield {
        "falls": (
            "the baseline's score falls when the weights are perturbed, and so is no loss",
            "Give run.validate a loss, for which lower is better. Give an accuracy to run.log.",
        ),
        "unmoved": (
            "the baseline's score does not rise when the trained weights are perturbed",
            "Give run.validate a loss that it computes with the trained model, and train until that has learnt. "
            "Finish the Run before you convert the model.",
        ),
        "unknown": (
            "the baseline's score could not be tried on perturbed weights "
            f"({doubts[0].perturbation_error or 'no update'})",
            "The function that run.validate got is called again as the Run ends, so keep its model and data usable.",
        ),
    }[doubts[0].perturbed_score]


def _format_ran(records: Sequence[RunRecord], is_baseline: bool) -> Gaps:
    for record in records:
        subject = "the baseline's" if is_baseline else "its"
        if not (evidence := record.evidence):
            if _quantized_nothing(record):
                yield f"none of {subject} matmuls could be quantized", "Its model needs linear layers or an LSTM."
            continue
        coverage, must_run = evidence.coverage, is_low_precision([record]) and not is_baseline
        if coverage.missed and coverage.weight_share < LEAST_WEIGHT_SHARE:
            formats = " and ".join(dict.fromkeys(coverage.missed.values()))
            yield (
                f"{_only(coverage.weight_share)} of {subject} weight FLOPs ran in its format, and the matmuls "
                f"with {abridge(list(coverage.missed))} ran in {formats}",
                "Wrap the whole model, turn off any autocast of your own, and put matmuls outside its forward pass "
                "inside `with wrapper.compute():`. Convolutions and GRUs are never quantized: to judge the other "
                "layers alone, keep those in amp-bf16 with --layer.",
            )
        if must_run and coverage.share < LEAST_SHARE:
            yield (
                f"{_only(coverage.share)} of its matmul FLOPs ran in its format",
                "A verdict on so little would say nothing of the format. Put more of the model's layers into it.",
            )
        moments = record.setup.settings.get("optimizer.moments")
        if moments not in (None, "fp32") and evidence.quantized_moments < LEAST_WEIGHT_SHARE:
            yield (
                f"{_only(evidence.quantized_moments)} of {subject} trained values had {moments} moments",
                "A tensor of under 4,096 values keeps its moments in FP32, so compare on a larger model.",
            )


def _quantized_nothing(record: RunRecord) -> bool:
    """Read that from the probes of a run that counted no FLOPs."""
    quantized = any(layer.rounding for layer in record.probed_layers.values())
    start = record.start
    none_fit = start is not None and start.target and not any(own.shape for own in start.layer_plans.values())
    asked = any(mode.operands for mode in record.setup.plan.modes)
    return asked and bool(none_fit or (record.probed_layers and not quantized))


def _change_took_effect(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> Gaps:
    pairs, changes = paired(baseline, arm), _changes(baseline, arm)
    if any(key.startswith(("search.", "score.", "validation.")) for key in changes):  # those show in BLEU alone
        return
    checked = all(b.evidence or (b.setup.is_script and a.setup.plan != b.setup.plan) for a, b in pairs)
    if (
        pairs
        and checked
        and all(a.summary and b.summary and a.summary.weights_sha256 == b.summary.weights_sha256 for a, b in pairs)
    ):
        yield (
            "it ended with the baseline's weights to the last bit",
            f"Its change of {abridge(changes)} had no effect on the training."
            if changes
            else "Let it change something.",
        )


def _no_hidden_overflow(records: Sequence[RunRecord]) -> Gaps:
    for record in records:
        if "overflow" in record.notices.values():
            yield (
                f"a value overflowed FP16 in {record.name}, and the model hid that",
                "Keep the layer that the warning names in FP32, or use bf16.",
            )


def _unfinished_seeds(records: Sequence[RunRecord]) -> Iterator[int]:
    yield from (record.setup.seed for record in records if not (record.finished or record.diverged))
    for record in records[:1]:
        if match := re.fullmatch(r"(.+)-seed[0-9]+", record.name):
            yield from ComparisonFolder(record.run.path.resolve().parent).unfinished_seeds(match[1])


def _no_seed_missing(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> Gaps:
    """The baseline may have further seeds, which were added to settle another arm."""
    ours, theirs = ({record.setup.seed for record in records} for records in (arm, baseline))
    gaps = {seed for seed in theirs - ours if ours and min(theirs) <= seed < max(ours)}
    remedy = "The seeds that survive may be the lucky ones. Mend what stopped it, and run it again."
    if missing := sorted(gaps.union(_unfinished_seeds(arm))):
        yield f"its run with seed {abridge(missing)} did not finish", remedy
    if missing := sorted(seed for seed in _unfinished_seeds(baseline) if seed <= max(ours, default=seed)):
        yield f"the baseline's run with seed {abridge(missing)} did not finish", remedy
