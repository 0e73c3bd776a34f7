"""The commands that ``advise`` suggests: one tests its plan with real training runs, and one trains under it."""

import shlex
from pathlib import Path

from fpharness.advice.result import BASELINE, Advice, compare_options
from fpharness.compare.plan import check_name
from fpharness.compare.results.pairing import CONTROL
from fpharness.errors import InputError
from fpharness.keys import BACKWARD, NO_SWITCH, Keys, set_options
from fpharness.run.files.folder import RunFolder
from fpharness.translation.experiments.compare.preparation import keys_for_length
from fpharness.translation.stored.opening import recipe_of


def check_plan_file(path: Path) -> None:
    """Refuse a path that ``compare --precision`` would not accept as an arm."""
    if path.suffix.casefold() != ".toml" or "," in str(path) or path.stem.casefold() in (BASELINE, CONTROL):
        raise InputError(
            f"compare could not take {path} as an arm. Give --output a path without commas that ends in .toml, and a "
            f"name other than {BASELINE} or {CONTROL}."
        )
    check_name(path.stem, "the label of an arm")


def training_command(run: RunFolder, plan: Path, advice: Advice, changes: Keys, trust_code: bool) -> str:
    """Return the command that trains the run's recipe under ``plan``, for the length that the advice is for."""
    keys = changes | (keys_for_length(recipe_of(run), advice.horizon) if advice.horizon else {})
    words = ["fpharness", "train", str(run.recipe_path), "--precision", str(plan), *set_options(keys)]
    return shlex.join([*words, *(["--trust-code"] if trust_code else [])])


def verifying_command(run: RunFolder, plan: Path, advice: Advice, changes: Keys, trust_code: bool) -> str:
    """Return the command that compares ``plan`` with FP32 on the run's recipe. ``changes`` say where the data is."""
    recipe, keys = recipe_of(run), dict(changes)
    if not recipe.train.evaluate:
        keys["train.evaluate"] = True
    if recipe.precision.layers:  # the run's own layer modes would apply to both arms
        keys["precision.layers"] = None
    keys |= {BACKWARD: None} if recipe.precision.backward else {}
    keys |= NO_SWITCH if recipe.precision.plan.switch else {}
    words = ["fpharness", "compare", str(run.recipe_path), *compare_options(advice, str(plan))]
    return shlex.join([*words, *set_options(keys), *(["--trust-code"] if trust_code else [])])
