"""Limit what a recipe from someone else's run or comparison folder can do.

Such a recipe could run code (a model class), read a file outside its folder (``train.init_from`` or
``tokenizer.model``), or ask for a huge model. The first two need ``--trust-code``, unless the user names the same thing
on the command line. Corpus files are not restricted.
"""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder, is_inside
from fpharness.translation.recipe.files import Keys, changed
from fpharness.translation.recipe.limits import MODEL_SIZES, check_limits
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import last_used_recipe, recipe_of


def require_consent(recipe: Recipe, run: RunFolder, trust_code: bool) -> None:
    """Raise an error if opening the run would execute a model class that the user has not agreed to run."""
    if recipe.model.is_users_class and not trust_code:
        raise InputError(
            f"{run.path} uses the model class {recipe.model.arch}, and opening it would run that code. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    run.intact(run.model_path)


def check_model_size(recipe: Recipe, run: RunFolder) -> None:
    """Apply the limits on model size, unless a checkpoint in the folder shows that the model really is that large."""
    sizes = (path.stat().st_size for path in run.checkpoints_path.glob("attempt-*/weights.safetensors"))
    if not any(size >= 4 * recipe.model.parameter_count(0) for size in sizes):
        check_limits(recipe, MODEL_SIZES)


def trusted_recipe(run: RunFolder, changes: Keys, trust_code: bool) -> Recipe:
    """Return the run's recipe with ``changes``, after checking that its model may be built."""
    recipe = changed(recipe_of(run), changes)
    require_consent(recipe, run, trust_code)
    check_model_size(recipe, run)
    return recipe


def kept_inside(recipe: Recipe, run: RunFolder, key: str, trusted: bool) -> Recipe:
    """Point ``key`` at the run's own copy of the file that it names.

    ``key`` is ``train.init_from`` or ``tokenizer.model``. If the run has no copy, a path outside its folder is allowed
    only if ``trusted`` is True.
    """
    named = attrgetter(key)(recipe)
    if named is None:
        return recipe
    copy = run.initial_path if key == "train.init_from" else run.tokenizer_path
    if run.info_path.exists() and copy.exists() and named == attrgetter(key)(last_used_recipe(run)):
        return changed(recipe, {key: str(run.intact(copy).absolute())})
    if not (trusted or is_inside(Path(named), run.path)):
        raise InputError(
            f"The recipe in {run.path} sets {key} to {named}, which is outside that folder. "
            "To let it be read, add --trust-code."
        )
    return recipe


def _code_of(arch: str) -> tuple[bytes | str, str]:
    """Identify a model class by its name and its file's content. Paths differ, since each run has its own copy."""
    home, _, name = arch.rpartition(":")
    return Path(home).read_bytes() if home.endswith(".py") and Path(home).is_file() else home, name


def file_read_by(recipe: Recipe) -> str | None:
    """Return the path that a new run of this recipe reads besides its corpus, if any."""
    return recipe.train.init_from or recipe.tokenizer.model


def needs_trust(recipe: Recipe) -> bool:
    return recipe.model.is_users_class or file_read_by(recipe) is not None


class Consent:
    """Limits a comparison to the code and outside files that the command line names, unless ``trust_code`` is set."""

    def __init__(self, trust_code: bool, folder: Path, named: Iterable[Keys]) -> None:
        self._trust_code, self._folder = trust_code, folder
        self._code, self._files = set(), set()
        for keys in named:
            self._code |= {_code_of(arch)} if ":" in (arch := str(keys.get("model.arch"))) else set()
            self._files |= {keys.get("train.init_from"), keys.get("tokenizer.model")}

    def require_for_model(self, recipe: Recipe, home: RunFolder) -> None:
        named = bool(self._code) and _code_of(recipe.model.arch) in self._code
        require_consent(recipe, home, self._trust_code or named)

    def require_for_training(self, recipe: Recipe, home: RunFolder) -> None:
        """Check the recipe's model class, the file that it reads, and the run that it is initialized from."""
        self.require_for_model(recipe, home)
        file = file_read_by(recipe)
        if file and not (self._trust_code or file in self._files or is_inside(Path(file), self._folder)):
            raise InputError(
                f"A recipe in {home.path} names {file}, which is outside the comparison's folder. "
                "To let it be read, add --trust-code."
            )
        if recipe.train.init_from:
            origin = RunFolder.open(recipe.train.init_from)
            self.require_for_model(recipe_of(origin), origin)
            check_model_size(recipe_of(origin), origin)
