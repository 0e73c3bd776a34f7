"""How a run was set up, as far as an analysis needs to know, and whether two runs are paired."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fpharness.errors import abridge
from fpharness.numerics.plans import Plan
from fpharness.run.files.info import ScriptSettings

CONTROL = "control"
# The settings of a script's run that can change its model, its data or its optimizer.
DECLARED_BY_SCRIPTS = ("script.args", "script.sweep")


@dataclass(frozen=True)
class Setup:
    seed: int
    plan: Plan
    settings: Mapping[str, Any]  # all that can change a result, but the seed
    unpairing: Collection[str]  # the keys of those that change the initial weights, the batches or the dropout masks
    static_scale: bool = False
    is_control: bool = False  # its initial weights were nudged
    synthetic: bool = False
    is_script: bool = False


def script_setup(settings: ScriptSettings, name: str) -> Setup:
    """Its settings have the names of the recipe keys that an arm would set."""
    keys: dict[str, Any] = {"script": name, "precision.mode": settings.precision, "train.nudge": settings.nudge}
    keys |= {f"precision.layers.{pattern}": mode for pattern, mode in settings.layers.items()}
    keys |= {f"precision.{name}": value for name, value in settings.scaler.items()}
    keys |= {"precision.target": settings.target, "optimizer.moments": settings.moments}
    keys |= {"script.args": settings.args or None, "script.sweep": settings.swept}
    return Setup(settings.seed, settings.plan, keys, {"script"}, is_control=bool(settings.nudge), is_script=True)


def is_numerics_key(key: str) -> bool:
    """Return True if a key changes nothing but how the numbers are rounded."""
    return key.startswith("precision.") or key in ("optimizer.moments", "train.nudge")


def changes_from(baseline: Setup, setup: Setup) -> dict[str, Any]:
    """The keys in which it trains differently, with its values. None is a key that it leaves unset."""
    before, after = baseline.settings, setup.settings
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def why_unpaired(baseline: Setup, setup: Setup, same_training_data: bool) -> str | None:
    causes = [key for key in changes_from(baseline, setup) if key in baseline.unpairing or key in setup.unpairing]
    causes += [] if same_training_data else ["the training data"]
    return f"it changes {abridge(causes)}" if causes else None


def explain_unpaired(cause: str) -> str:
    return f"It is not paired with the baseline, because {cause}. So its difference has the noise of different seeds."
