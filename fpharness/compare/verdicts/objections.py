"""Checks that an arm's runs are evidence enough for a verdict.

A verdict makes five claims: the scored weights come from the run itself, all runs are one experiment, the score is a
loss, the format really ran, and no seed is missing. Each check below yields a cause and a remedy for every problem
that it finds, and ``objection_to`` returns the first. ``run/files/evidence.py`` lists the facts that the checks read.
A run from a release that recorded no evidence gets only the checks that its log and its summary allow.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fpharness.advice.terms import percent
from fpharness.compare.results.pairing import BRANCH, SWITCH_AT, changes_from
from fpharness.compare.results.records import Groups, RunRecord, are_scripts, baseline_of, is_low_precision, paired
from fpharness.compare.verdicts.one_experiment import USE_OWN_FOLDER, Problems, one_experiment
from fpharness.errors import abridge
from fpharness.run.files.evidence import Weights

_MIN_WEIGHT_SHARE = 0.5  # the share of the weight FLOPs planned for the format that must really run in it
_MIN_COVERAGE = 0.05  # the share of all matmul FLOPs that must run in the format
_SCORE_LAST_WEIGHTS = "Call run.validate on the weights of the last update, before you restore earlier ones."
_LENGTH_TOLERANCE = 0.05
# These prefixes cover the keys that choose the modes. Every other precision.* key is about loss scaling.
_PLAN_KEYS = ("precision.mode", "precision.backward", "precision.layers", "precision.target", "precision.switch")


@dataclass(frozen=True)
class Objection:
    cause: str  # a clause that can follow "because"
    remedy: str
    comparable: bool  # if True, the measured difference is still valid, so the arm can be worse but not no_worse
    final: bool  # more seeds could not lead to a verdict


def objection_to(label: str, groups: Groups) -> Objection | None:
    """Return the reason why that arm can have no verdict, or None. This works on an unfinished comparison too."""
    all_runs = [record for records in groups.values() for record in records if record.finished]
    baseline_runs, arm_runs = baseline_of(groups), groups[label]
    baseline, arm = ([record for record in records if record.finished] for records in (baseline_runs, arm_runs))
    # A change to the loss scale may have had no effect so far, and still matter in a later seed that overflows.
    changes = _changed_keys(baseline, arm)
    only_loss_scale = changes and all(
        key.startswith("precision.") and not key.startswith(_PLAN_KEYS) for key in changes
    )
    checks = (  # each row has a check's problems, and the values of Objection.comparable and Objection.final
        (_own_weights([*baseline, *arm], all_runs), False, True),
        (one_experiment(baseline, arm, all_runs), False, True),
        (_score_is_a_loss(baseline), False, True),
        (_length_as_told([*baseline, *arm]), False, True),
        (_format_ran(baseline, "the baseline's", 0), False, True),
        (_format_ran(arm, "its", _MIN_COVERAGE * (1 - SWITCH_AT if BRANCH in label else 1)), True, True),
        (_switch_happened([*baseline, *arm]), True, True),
        (_change_took_effect(baseline, arm), True, not only_loss_scale),
        (_no_hidden_overflow([*baseline, *arm]), True, False),
        (_no_seed_missing(baseline_runs, arm_runs), True, False),
    )
    for problems, comparable, final in checks:
        for cause, remedy in problems:
            return Objection(cause, remedy, comparable, final)
    return None


def _small_share(share: float) -> str:
    return f"only {percent(share)}" if share >= 0.005 else "almost none" if share else "none"


def _changed_keys(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> list[str]:
    return list(changes_from(baseline[0].setup, arm[0].setup)) if baseline and arm else []


def _resumed_from(ours: Weights, theirs: Weights) -> bool:
    """Return True if the run with the weights ``ours`` started from weights that the other run had trained.

    This is a sign test. For each sampled weight, we ask which initial value is closer to their final value: ours or
    theirs. If our run was initialized independently, ours is closer for at most half of the weights. We require the
    count to exceed half by five standard deviations.
    """
    our_start, their_start, their_end = np.unique([ours.initial, theirs.initial, theirs.last], axis=1)
    signs = np.sign(np.abs(their_end - their_start) - np.abs(their_end - our_start))
    return bool(np.nansum(signs) > 5 * np.sqrt(np.count_nonzero(signs)))


def _own_weights(records: Sequence[RunRecord], all_runs: Sequence[RunRecord]) -> Problems:
    for record in records:
        if not record.script:
            continue
        ours = record.script.weights
        if ours.scored and not np.isfinite(np.array(ours.scored, float)).any() and np.isfinite(ours.last).all():
            yield (
                f"{record.name} was scored on a model that has none of its trained weights, nor copies of them",
                "Validate before you merge an adapter, or prune or convert the model.",
            )
        if (switch := record.setup.plan.switch) and ours.restored_from and ours.restored_from <= switch.at:
            yield (
                f"{record.name} was scored on its weights of update {ours.restored_from:,}, from before the switch",
                _SCORE_LAST_WEIGHTS,
            )
        for other in all_runs:
            if other is record or not other.script:
                continue
            theirs = other.script.weights
            if not ours.last or len(theirs.last) != len(ours.last):
                continue
            if record.script.training_began > other.script.training_began and _resumed_from(ours, theirs):
                yield f"{record.name} started from weights that {other.name} had trained", USE_OWN_FOLDER
            borrowed = ours.scored == theirs.scored and ours.last != theirs.last and not ours.scored_are_last
            if borrowed and record.script.ended > other.script.training_began:
                # Runs of one seed have the same checkpoints until one of them switches its precision.
                branched = record.setup.seed == other.setup.seed and (switch or other.setup.plan.switch)
                remedy = _SCORE_LAST_WEIGHTS if branched else USE_OWN_FOLDER
                yield f"{record.name} was scored on the same weights as {other.name}", remedy
        if ours.replaced_at is not None:
            yield (
                f"after update {ours.replaced_at:,}, {record.name} had weights that its own training did not produce",
                f"Score the trained weights, a checkpoint of the same run, or an average of those. {USE_OWN_FOLDER}",
            )
        if ours.overwritten:
            yield from _no_foreign_checkpoint(record, all_runs)


def _no_foreign_checkpoint(record: RunRecord, all_runs: Sequence[RunRecord]) -> Problems:
    """Check that the run did not load another run's checkpoint.

    This compares the files' modification times, because the weights of two runs can be too close to tell apart.
    """
    files = record.evidence.files if record.evidence else {}
    others = [(other.name, other.script) for other in all_runs if other.script and other is not record]
    for name, file in files.items():
        for saver, script in others:
            if file.from_torch and script.training_began < file.modified < script.ended:
                yield f"{record.name} read {name}, which {saver} had saved, and overwrote its weights", USE_OWN_FOLDER


def _score_is_a_loss(baseline: Sequence[RunRecord]) -> Problems:
    """Check that perturbing the trained weights raises the score in most of the baseline's runs.

    The other arms are not checked, since perturbing a model that is already ruined may not make it worse.
    """
    scripts = [record.script for record in baseline if record.script and record.scored_at]
    failed = [script for script in scripts if script.perturbed_score != "rises"]
    if not failed or 2 * len(failed) < len(scripts):
        return
    yield {
        "falls": (
            "the baseline's score falls when the weights are perturbed, so it is no loss function",
            "Give run.validate a loss, for which lower is better. Give an accuracy to run.log.",
        ),
        "unmoved": (
            "the baseline's score does not rise when the trained weights are perturbed",
            "Give run.validate a function that computes a loss with the trained model, and train until the model has "
            "learned something. Finish the Run before you convert the model.",
        ),
        "unknown": (
            "the baseline's score could not be computed on perturbed weights "
            f"({failed[0].perturbation_error or 'no update'})",
            "The function given to run.validate is called again as the Run ends, so keep its model and data usable.",
        ),
    }[failed[0].perturbed_score]


def _length_as_told(records: Sequence[RunRecord]) -> Problems:
    for record in records:
        told, scored_at = record.setup.updates, record.scored_at
        if told and scored_at and min(abs(count - told) for count in scored_at) > 1 + told * _LENGTH_TOLERANCE:
            yield (
                f"{record.name} was told to make {told:,} updates, and was scored after {scored_at.update:,}",
                "Make {updates} set the number of optimizer steps, and call run.validate after the last one.",
            )


def _switch_happened(records: Sequence[RunRecord]) -> Problems:
    for record in records:
        if (switch := record.setup.plan.switch) and record.scored_at and switch.at >= record.scored_at.update:
            yield (
                f"{record.name} was scored before it made any update in {switch.to.mode.name}",
                f"Set precision.switch_at below {record.scored_at.update:,}, or give it as a fraction.",
            )


def _format_ran(records: Sequence[RunRecord], whose: str, min_coverage: float) -> Problems:
    for record in records:
        if not (evidence := record.evidence):
            if _quantized_nothing(record):
                yield f"none of {whose} matmuls could be quantized", "Its model needs linear layers or an LSTM."
            continue
        coverage = evidence.coverage
        if coverage.missed and coverage.weight_share < _MIN_WEIGHT_SHARE:
            formats = " and ".join(dict.fromkeys(coverage.missed.values()))
            yield (
                f"{_small_share(coverage.weight_share)} of {whose} weight FLOPs ran in its format, and the matmuls "
                f"with {abridge(list(coverage.missed))} ran in {formats}",
                "Wrap the whole model, and turn off any autocast of your own. If a matmul runs outside the model's "
                "forward pass, put it inside `with wrapper.compute():`. Convolutions and GRUs are never quantized: to "
                "judge only the other layers, give these the mode amp-bf16, with --layer or Run(layers=).",
            )
        if is_low_precision([record]) and coverage.share < min_coverage:
            yield (
                f"{_small_share(coverage.share)} of its matmul FLOPs ran in its format",
                "That is too little to say anything about the format. Run more of the model's layers in it.",
            )
        moments = record.setup.settings.get("optimizer.moments")
        if moments not in (None, "fp32") and evidence.quantized_moments < _MIN_WEIGHT_SHARE:
            yield (
                f"{_small_share(evidence.quantized_moments)} of {whose} trained values had {moments} moments",
                "A tensor of under 4,096 values keeps its Adam moments in FP32, so compare on a larger model.",
            )


def _quantized_nothing(record: RunRecord) -> bool:
    """Return True if the log shows that no layer was quantized. This is for old runs that counted no FLOPs."""
    if not any(mode.operands for mode in record.setup.plan.modes):
        return False
    if record.start and record.start.target and not any(plan.shape for plan in record.start.layer_plans.values()):
        return True  # no layer fits the target
    return bool(record.probed_layers) and not any(layer.rounding for layer in record.probed_layers.values())


def _change_took_effect(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> Problems:
    pairs, changes = paired(baseline, arm), _changed_keys(baseline, arm)
    if not pairs or any(key.startswith(("search.", "score.", "validation.")) for key in changes):
        return  # those keys affect only BLEU, and never the weights
    for a, b in pairs:
        # An old run without evidence is checked only if it is a script's, and its precision is not the baseline's.
        checked = b.evidence or (are_scripts(arm) and a.setup.plan != b.setup.plan)
        if not (checked and a.summary and b.summary and a.summary.weights_sha256 == b.summary.weights_sha256):
            return
    remedy = f"Changing {abridge(changes)} had no effect on the training." if changes else "Make it change a setting."
    yield "it ended with the same weights as the baseline, to the last bit", remedy


def _no_hidden_overflow(records: Sequence[RunRecord]) -> Problems:
    for record in records:
        if "overflow" in record.notices.values():
            yield (
                f"a value overflowed FP16 in {record.name}, and the model turned it into a finite one",
                "Keep the layer that the warning names in FP32, or use bf16.",
            )


def _unfinished_seeds(records: Sequence[RunRecord]) -> Iterator[int]:
    """Yield the arm's seeds that were started and have no result, including those with no readable run folder."""
    yield from (record.setup.seed for record in records if not (record.finished or record.diverged))
    if records and (match := re.fullmatch(r"(.+)-seed[0-9]+", records[0].name)):
        yield from records[0].parent.unfinished_seeds(match[1])


def _no_seed_missing(baseline: Sequence[RunRecord], arm: Sequence[RunRecord]) -> Problems:
    ours, theirs = ({record.setup.seed for record in records} for records in (arm, baseline))
    # Seeds above the arm's last are not missing: the baseline may have been given them to settle another arm.
    skipped = {seed for seed in theirs - ours if ours and seed < max(ours)}
    remedy = "The seeds that did finish may be the lucky ones. Fix what stopped the run, and run it again."
    if missing := sorted(skipped.union(_unfinished_seeds(arm))):
        yield f"its run with seed {abridge(missing)} did not finish", remedy
    if missing := sorted(seed for seed in _unfinished_seeds(baseline) if seed <= max(ours, default=seed)):
        yield f"the baseline's run with seed {abridge(missing)} did not finish", remedy
