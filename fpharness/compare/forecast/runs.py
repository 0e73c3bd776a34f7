"""The runs that a forecast adds to a comparison. Each kind is an arm with a label of its own, such as fp8+branch500."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fpharness.advice.limits import LEAST_UPDATES, USUAL_REACH
from fpharness.compare.arms import Arm
from fpharness.compare.plan import ComparisonPlan, check_name
from fpharness.compare.results.pairing import BRANCH, SWITCH_AT, differs_only_in_matmuls
from fpharness.compare.results.records import Groups, baseline_of
from fpharness.errors import InputError
from fpharness.keys import OWN_MODES, flatten
from fpharness.numerics.plans import Plan
from fpharness.observer import Observer

MOST_REACH = 32


def with_length(plan: ComparisonPlan, lengths: Collection[int], observer: Observer) -> ComparisonPlan:
    """Check the horizon against the runs' length, and store that length. A 0 in ``lengths`` means unknown."""
    if len(lengths) > 1:
        raise InputError(
            "A forecast needs all arms to have the same length. Give it with --updates, and not in an arm."
        )
    horizon, updates = plan.horizon or 0, min(lengths) or plan.updates or 0
    usual = f"--updates {max(LEAST_UPDATES, horizon // USUAL_REACH)}"
    if horizon <= updates:
        raise InputError(
            f"--horizon {horizon} is no longer than the runs themselves, which make {updates:,} updates. Give {usual} "
            "to forecast from shorter runs, or leave out --horizon."
        )
    if updates < LEAST_UPDATES:
        raise InputError(f"Runs of {updates} updates are too short to forecast from. Give {usual}.")
    if horizon > MOST_REACH * updates:
        observer.note(
            f"Warning: {horizon:,} updates is too far beyond {updates:,} for a verdict. To get a verdict, give {usual}."
        )
    return plan.model_copy(update={"updates": updates})


def whole_label(label: str, updates: int, plan: ComparisonPlan) -> str:
    """Return the label of the runs of this length that use the arm's precision throughout."""
    return label if updates == plan.updates else f"{label}+whole{updates}"


def branch_label(label: str, updates: int) -> str:
    return f"{label}{BRANCH}{updates}"


def lengths_of(plan: ComparisonPlan) -> tuple[int, int, int]:
    full = plan.updates or 0
    return full // 4, full // 2, full


def added_labels(plan: ComparisonPlan) -> list[str]:
    """Return the labels of all the arms that the plan's forecast may add."""
    if not plan.horizon:
        return []
    quarter, half, full = lengths_of(plan)
    wholes = [whole_label(label, updates, plan) for label in plan.modes for updates in (quarter, half)]
    return [*wholes, *(branch_label(label, updates) for label in plan.modes for updates in (half, full))]


def uses_branches(label: str, groups: Groups) -> bool:
    return differs_only_in_matmuls(baseline_of(groups)[0].setup, groups[label][0].setup)


@dataclass(frozen=True)
class AddedArm:
    arm: Arm
    # The keys are the labels of the arms that need these runs. A value is True if that arm can do with one seed fewer.
    serves: dict[str, bool]

    def seeds(self, plan: ComparisonPlan) -> int:
        """Return the number of seeds to run. Branches are less noisy, so they get one fewer if the arm has over two."""
        counts = ((plan.seeds_of(label), fewer) for label, fewer in self.serves.items())
        return max(count - (fewer and count > 2) for count, fewer in counts)


def _branch_of(baseline: Arm, label: str, to: Plan, updates: int, plan: ComparisonPlan) -> Arm:
    keys = {
        "precision.switch_at": round(SWITCH_AT * updates),
        "precision.switch_to": to.mode.name,
        "precision.switch_layers": shlex.join(f"{pattern}={mode}" for pattern, mode in to.layer_modes.items()),
        "precision.target": to.target and to.target.name,
        **flatten(to.own_modes, OWN_MODES),
    }
    return replace(
        baseline,
        label=branch_label(label, updates),
        keys=baseline.keys | keys,
        updates=None if updates == plan.updates else updates,
        trunk=whole_label(baseline.label, updates, plan),
    )


def arms_to_add(plan: ComparisonPlan, baseline: Arm, arms: Sequence[Arm], groups: Groups) -> list[AddedArm]:
    """Return the arms to run, in order. ``groups`` has the finished whole runs, which show what each arm changes."""
    quarter, half, full = lengths_of(plan)
    branching = {arm.label: uses_branches(arm.label, groups) for arm in arms}

    def shorter(arm: Arm, updates: int) -> Arm:
        return replace(arm, label=whole_label(arm.label, updates, plan), updates=updates)

    added = [
        AddedArm(shorter(baseline, half), branching),
        AddedArm(shorter(baseline, quarter), dict.fromkeys(branching, True)),
    ]
    for updates in (full, half):
        for arm in arms:
            if branching[arm.label]:
                branch = _branch_of(baseline, arm.label, groups[arm.label][0].setup.plan, updates, plan)
                added.append(AddedArm(branch, {arm.label: True}))
            elif updates == half:
                added.append(AddedArm(shorter(arm, half), {arm.label: False}))
    for each in added:
        if check_name(each.arm.label, "the label of a forecast's run") in plan.modes:
            raise InputError(f"The forecast needs the label {each.arm.label} for its own runs. Rename that arm's file.")
    return added
