"""The settings of a run that matter to a verdict, and whether two runs are paired.

Two runs are paired if they have the same initial weights, batches and dropout masks. The difference in their losses
then has far less noise than that of two runs with different seeds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fpharness.errors import abridge
from fpharness.numerics.plans import Plan

CONTROL = "control"  # the label of the arm that repeats the baseline with slightly perturbed initial weights
BRANCH = "+branch"  # this is in the label of each branch that a forecast adds; see compare/forecast
SWITCH_AT = 0.8  # a branch trains like the baseline for this fraction of its updates
# A script's runs that differ in one of these keys are allowed to differ in their model, data or optimizer.
DECLARED_BY_SCRIPTS = ("script.args", "script.sweep")


@dataclass(frozen=True)
class Setup:
    seed: int
    plan: Plan
    # Every key that can change a result, except the seed. A script's run also has the key "script", with its name.
    settings: Mapping[str, Any]
    unpairing: Collection[str]  # the keys in settings that change the initial weights, batches or dropout masks
    synthetic: bool = False  # whether it trained on the generated demo corpus
    updates: int | None = None  # the length that a script was told to train for


def is_numerics_key(key: str) -> bool:
    """Return True if a key changes nothing but how the numbers are rounded."""
    return key.startswith("precision.") or key in ("optimizer.moments", "train.nudge")


def differs_only_in_matmuls(baseline: Setup, setup: Setup) -> bool:
    """Return True if an arm differs only in its layers' modes, so that a baseline run can switch to those modes."""
    plans = baseline.plan, setup.plan
    # A target has no effect on a plan that quantizes nothing.
    quantizes = any(mode.operands for mode in baseline.plan.modes)
    free_keys = (
        "precision.mode",
        "precision.backward",
        "precision.layers",
        *(() if quantizes else ("precision.target",)),
    )
    only_modes = all(key.startswith(free_keys) for key in changes_from(baseline, setup))
    # The switch is impossible if the two plans define different modes under the same name.
    clash = any(baseline.plan.own_modes.get(name, own) != own for name, own in setup.plan.own_modes.items())
    return only_modes and not clash and not any(plan.masterless or plan.switch for plan in plans)


def has_format_cost(plan: Plan, baseline: Plan) -> bool:
    """Return True if a script's baseline can score its own weights under ``plan``, which measures that arm's trend."""
    return plan != baseline and not plan.mode.cast


def changes_from(baseline: Setup, setup: Setup) -> dict[str, Any]:
    """Return the keys in which ``setup`` differs from the baseline, each with its value in ``setup`` or None."""
    before, after = baseline.settings, setup.settings
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def why_unpaired(baseline: Setup, setup: Setup, same_training_data: bool) -> str | None:
    """Return why an arm is not paired with the baseline, as a clause to follow "because". Return None if paired."""
    causes = [key for key in changes_from(baseline, setup) if key in baseline.unpairing or key in setup.unpairing]
    if not same_training_data:
        causes.append("the training data")
    return f"it changes {abridge(causes)}" if causes else None


def explain_unpaired(cause: str) -> str:
    return f"It is not paired with the baseline, because {cause}. So its difference has the noise of different seeds."
