"""What the recipe in a run folder may ask for. The folder may be someone else's, and then so is the recipe."""

import os
from operator import attrgetter
from pathlib import Path

from fpharness.errors import InputError
from fpharness.recipe.files import changed
from fpharness.recipe.limits import MODEL_SIZES, check_limits
from fpharness.recipe.schema import Recipe
from fpharness.run.folder import RunFolder, is_inside


def home_of(file: Path) -> RunFolder | None:
    """The run or the comparison that a recipe came with, if any. A run that has lost its ``run.json`` still counts."""
    for path in (file, Path(os.path.realpath(file))):
        for depth, name in ((1, "recipe"), (2, "arms")):  # where a comparison keeps its recipes
            above = path.absolute().parents
            if len(above) > depth and above[depth - 1].name == name and os.path.lexists(above[depth] / "plan.json"):
                (comparison := RunFolder(above[depth])).check_entries(path)
                return comparison
        run = RunFolder(path.parent)
        signs = (run.info_path, *([run.events_path, run.summary_path] if path == run.recipe_path else []))
        if any(map(os.path.lexists, signs)):
            run.check_entries(path)
            return run
    return None


def comparison_of(file: Path) -> Path | None:
    """The comparison that keeps this recipe, as ``recipe/NAME.toml`` or as ``arms/LABEL/NAME.toml``, if any."""
    for path in (file.absolute(), Path(os.path.realpath(file))):
        for folder in path.parents[:2]:
            if folder.name in ("recipe", "arms") and os.path.lexists(folder.with_name("plan.json")):
                return folder.parent
    return None


def require_consent(recipe: Recipe, run: RunFolder, trust_code: bool) -> None:
    if recipe.model.is_users_class and not trust_code:
        raise InputError(
            f"{run.path} uses the model class {recipe.model.arch}, and opening it would run that code. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    run.intact(run.model_path)


def check_model_size(recipe: Recipe, run: RunFolder) -> None:
    """A stored model may be beyond the limits only if the folder has weights of its size, to show that it was built."""
    sizes = (path.stat().st_size for path in run.checkpoints_path.glob("attempt-*/weights.safetensors"))
    if not any(size >= 4 * recipe.model.parameter_count(0) for size in sizes):
        check_limits(recipe, MODEL_SIZES)


def kept_inside(recipe: Recipe, run: RunFolder, key: str, trusted: bool) -> Recipe:
    """``recipe``, with the run's own copy in place of the path at ``train.init_from`` or ``tokenizer.model``."""
    named = attrgetter(key)(recipe)
    if named is None:
        return recipe
    copy = run.initial_path if key == "train.init_from" else run.tokenizer_path
    if run.info_path.exists() and copy.exists() and named == attrgetter(key)(run.last_used_recipe()):
        return changed(recipe, {key: str(run.intact(copy).absolute())})
    if not (trusted or is_inside(Path(named), run.path)):
        raise InputError(
            f"The recipe in {run.path} sets {key} to {named}, which is outside that folder. "
            "To let it be read, add --trust-code."
        )
    return recipe
