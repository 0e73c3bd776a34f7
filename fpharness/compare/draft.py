"""Combining the command line's options with the plan that the folder already holds, before anything is written."""

import math
from dataclasses import dataclass

from fpharness.advice import limits
from fpharness.compare.arms import AnchorPaths, Arm, choose_arms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.sweep import Sweep, parse_sweep
from fpharness.errors import InputError
from fpharness.keys import to_toml
from fpharness.numerics.modes import MODES


@dataclass(frozen=True)
class Options:
    """The options of ``compare``. None means the value in the folder's plan, or the default if there is no plan."""

    modes: list[str] | None = None
    seeds: int | None = None
    margin: float | None = None
    loss_margin: float | None = None
    nproc: int | None = None
    sweep: str | None = None
    updates: int | None = None
    horizon: int | None = None
    jobs: int = 1
    settle: float | None = None  # in minutes


@dataclass(frozen=True)
class Draft:
    """A comparison that has been checked, but not started."""

    folder: ComparisonFolder
    stored: ComparisonPlan | None  # the plan in the folder, if this continues a comparison
    plan: ComparisonPlan
    arms: list[Arm]  # the baseline comes first
    options: Options
    first_seed: int = 1
    missing_consent: str | None = None  # if set, no job may start, and this message says why


def draft_comparison(
    name: str,
    folder: ComparisonFolder,
    stored: ComparisonPlan | None,
    options: Options,
    anchor_paths: AnchorPaths = lambda keys, _: keys,
) -> Draft:
    limits.check_count("--jobs", options.jobs, limits.MOST_JOBS)
    if options.settle is not None and not 0 < options.settle < math.inf:
        raise InputError(f"--settle takes a number of minutes above 0, not {options.settle:g}.")
    plan = stored or ComparisonPlan(
        name=name,
        modes=list(limits.DEFAULT_MODES),
        seeds=limits.DEFAULT_SEEDS,
        margin=limits.DEFAULT_MARGIN,
        loss_margin=limits.DEFAULT_LOSS_MARGIN,
    )
    arms = choose_arms(options.modes, plan, folder, anchor_paths)
    labels = [arm.label for arm in arms]
    # If the user leaves out an earlier arm, its runs stay in the folder, so the plan must keep its keys.
    arm_texts = {label: text for label, text in plan.arms.items() if label not in labels}
    arm_texts |= {arm.label: to_toml(arm.keys) for arm in arms if not arm.is_plain_mode}
    changes: dict[str, object] = {"modes": labels, "arms": arm_texts}
    changes["arm_files"] = plan.arm_files | {arm.label: str(arm.file) for arm in arms if arm.file}
    for field in ("seeds", "margin", "loss_margin", "nproc", "updates", "horizon"):
        if (value := getattr(options, field)) is not None:
            changes[field] = value
    if options.sweep is not None:
        changes["sweep"] = _choose_sweep(parse_sweep(options.sweep), stored, folder)
    plan = plan.model_copy(update=changes)
    plan.check()
    return Draft(folder, stored, plan, arms, options)


def _choose_sweep(asked: Sweep, stored: ComparisonPlan | None, folder: ComparisonFolder) -> Sweep:
    if stored is None:
        return asked
    if stored.sweep and (stored.sweep.key, stored.sweep.values) == (asked.key, asked.values):
        return stored.sweep  # it has the losses of the trials that are done
    if stored.sweep and stored.sweep.key != asked.key and any(folder.path.glob("*@*/run.json")):
        raise InputError(f"{folder.path} has runs of a sweep of {stored.sweep.key}. Choose another --out.")
    if any(map(folder.runs_of, [*stored.modes, *stored.arms, *MODES])):
        raise InputError(f"{folder.path} has runs without this --sweep. Choose another --out.")
    return asked
