"""The comparison that puts an advised plan to the test."""

import json
import shlex
from pathlib import Path

from fpharness.advice.limits import DEFAULT_LOSS_MARGIN
from fpharness.compare.arms import CONTROL
from fpharness.compare.plan import check_name
from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder
from fpharness.translation.recipe.files import Keys
from fpharness.translation.stored.opening import recipe_of

BASELINE = "fp32"


def check_plan_file(path: Path) -> None:
    """It must be fit to name as an arm."""
    if path.suffix.casefold() != ".toml" or "," in str(path) or path.stem.casefold() in (BASELINE, CONTROL):
        raise InputError(
            f"compare could not take {path} as an arm. Give --output a path without commas that ends in .toml, and a "
            f"name other than {BASELINE} or {CONTROL}."
        )
    check_name(path.stem, "the label of an arm")


def verifying_command(run: RunFolder, plan: Path, margin: float, changes: Keys, trust_code: bool) -> str:
    """``changes`` say where the data is."""
    recipe = recipe_of(run)
    words = ["fpharness", "compare", str(run.recipe_path), "--precision", f"{BASELINE},{plan}"]
    words += ["--loss-margin", repr(margin)] * (margin != DEFAULT_LOSS_MARGIN)
    keys = {key: "none" if value is None else json.dumps(value, ensure_ascii=False) for key, value in changes.items()}
    keys |= {} if recipe.train.evaluate else {"train.evaluate": "true"}
    keys |= {"precision.layers": "none"} if recipe.precision.layers else {}
    words += [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    return shlex.join(words + ["--trust-code"] * trust_code)
