"""A script's runs are paired only if the script lets them be. These checks say when it has not, and what to change."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from fpharness.analysis.records import Pairs, RunRecord
from fpharness.run.example_losses import ExampleLosses

_WIDER = "The interval holds, but is wider than it need be."
_FIRST_UPDATES = 20


def _are_one_run(a: RunRecord, b: RunRecord) -> bool:
    """A GPU may round a repeated run differently, so the same beginning counts too."""
    if not (a.summary and b.summary and a.summary.fingerprints and a.summary.fingerprints == b.summary.fingerprints):
        return False
    first, second = a.history.loss[:_FIRST_UPDATES], b.history.loss[:_FIRST_UPDATES]
    began_alike = len(first) == len(second) == _FIRST_UPDATES and np.allclose(first, second, rtol=1e-4, atol=0)
    return began_alike or a.summary.weights_sha256 == b.summary.weights_sha256


def why_no_verdict(pairs: Pairs, baseline: Sequence[ExampleLosses], losses: Sequence[ExampleLosses]) -> str | None:
    first, arm = pairs[0]
    narrowed = any(layer.rounding for layer in arm.probed_layers.values())
    none_fit = arm.start and arm.start.target and not any(own.shape for own in arm.start.layer_plans.values())
    if any(mode.operands for mode in arm.setup.plan.modes) and (none_fit or (arm.probed_layers and not narrowed)):
        return "None of its products could be narrowed, so it ran in BF16, and there is no verdict on its format."
    if not arm.setup.is_script:
        return None
    for (record, _), theirs, ours in zip(pairs, baseline, losses, strict=True):
        if theirs.examples != ours.examples:
            return (
                f"With seed {record.setup.seed}, it was scored on different examples than the baseline, so there is no "
                "verdict. Give run.validate the same batches in every run: choose them by a fixed seed, or by run.seed."
            )
    for (a, _), (b, _) in combinations(pairs, 2):
        if _are_one_run(a, b):
            return (
                f"Seeds {a.setup.seed} and {b.setup.seed} gave the same run, so an interval would be falsely narrow, "
                "and there is no verdict. If the script seeds itself, take that out, or use run.seed. If it draws "
                "nothing at random, shuffle its batches."
            )
    alike = all(theirs.own_precision == ours.own_precision for theirs, ours in zip(baseline, losses, strict=True))
    if alike and (arm.setup.plan != first.setup.plan or arm.setup.is_control):
        return (
            "Its losses are the baseline's to the last bit, so the arm changed nothing, and there is no verdict. "
            "Train and validate the model that run.wrap got, by calling it or its modules."
        )
    return None


def how_unpaired(baseline: RunRecord, record: RunRecord) -> str | None:
    """Of two runs with one seed."""
    if not (baseline.finished and record.finished and baseline.summary and record.summary):
        return None
    if not ((theirs := baseline.summary.fingerprints) and (ours := record.summary.fingerprints)):
        return None
    start = f"It is not paired with the baseline: with seed {record.setup.seed},"
    if theirs.initial_weights != ours.initial_weights:
        return (
            f"{start} they start from different weights. {_WIDER} Build the model inside `with Run(...)`, which seeds "
            "torch, seed nothing by the clock, and load no checkpoint that another run wrote."
        )
    if theirs.first_batch and ours.first_batch and theirs.first_batch != ours.first_batch:
        return f"{start} they train on different batches. {_WIDER} Seed the generator of the batches with run.seed."
    if not (baseline.validations and record.validations):
        return None
    before, after = baseline.validations[-1][0], record.validations[-1][0]
    if before != after:
        cause = "skipped batches" if baseline.metrics.skipped != record.metrics.skipped else "the script's own choice"
        return f"It was scored after {after:,} updates, and the baseline after {before:,}, by {cause}."
    return None
