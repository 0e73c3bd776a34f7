"""The keys that ``compare`` can set in a script's run, and their conversion to and from ``ScriptSettings``.

The keys have the same names as in a recipe. The ``precision.*`` keys are those of ``precision/settings.py``.
"""

from collections.abc import Iterable

from fpharness.compare.results.pairing import Setup
from fpharness.compare.script.command import ARGS
from fpharness.errors import InputError
from fpharness.keys import Keys, build, check_ranges, fields_of, flatten, is_known, merge, parse_assignment
from fpharness.precision.settings import PLAN_KEYS, PRECISION_LIMITS, SCALER_KEYS, MomentFormat, PrecisionSettings
from fpharness.run.files.info import ScriptSettings
from fpharness.settings import Seed, Settings, Share


class _Train(Settings):
    nudge: Share | None = None


class _Optimizer(Settings):
    moments: MomentFormat = "fp32"


class _Schema(Settings):
    seed: Seed = 1
    train: _Train = _Train()
    optimizer: _Optimizer = _Optimizer()
    precision: PrecisionSettings = PrecisionSettings()


FIELDS = fields_of(_Schema)


def parse_assignments(assignments: Iterable[str]) -> Keys:
    keys: Keys = {}
    for assignment in assignments:
        keys = merge(keys, parse_assignment(assignment, FIELDS))
    return keys


def settings_from(keys: Keys, seed: int, updates: int | None) -> ScriptSettings:
    """Check the keys, and return the settings for a script's ``Run``. Unset keys keep the script's own values."""
    for key in keys:
        if key == "seed" or not is_known(key, FIELDS):
            raise InputError(
                f"{key} means nothing to a script, which has its own model, data and optimizer. It takes "
                f"{', '.join(f'precision.{name}' for name in PLAN_KEYS)}, optimizer.moments, and the keys of the loss "
                f"scale: {', '.join(SCALER_KEYS)}. An arm's file can also add arguments to the command, with {ARGS}."
            )
    checked = build(_Schema, keys | {"seed": seed})
    check_ranges(checked, PRECISION_LIMITS, keys)
    plan = checked.precision.model_dump(include=set(PLAN_KEYS))
    checked.precision.plan.over(updates)  # raises if a switch is at a fraction of an unknown length
    return ScriptSettings(
        seed=checked.seed,
        precision=plan.pop("mode"),
        **plan,
        updates=updates,
        scaler=checked.precision.model_dump(include=set(SCALER_KEYS), exclude_unset=True),
        nudge=checked.train.nudge,
        moments=keys.get("optimizer.moments"),
    )


def setup_of(settings: ScriptSettings, name: str) -> Setup:
    """Return the setup of a run of the script ``name``, with its stored settings turned back into keys."""
    plan = {key: getattr(settings, key, None) for key in PLAN_KEYS if key != "mode"}
    keys: Keys = {"script": name, "precision.mode": settings.precision, "train.nudge": settings.nudge}
    keys |= flatten({"layers": plan.pop("layers"), **settings.scaler, **plan}, "precision.")
    keys |= {"optimizer.moments": settings.moments, ARGS: settings.args or None, "script.sweep": settings.swept}
    return Setup(settings.seed, settings.plan, keys, {"script"}, updates=settings.updates)
