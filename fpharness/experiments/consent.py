"""Which model classes a comparison may run: those that the user has just named, and all with ``--trust-code``."""

from collections.abc import Iterable
from pathlib import Path

from fpharness.recipe.schema import Recipe
from fpharness.run.folder import RunFolder
from fpharness.run.translator import require_consent


def _code_of(recipe: Recipe) -> tuple[bytes | str, str]:
    """A file counts by its content, since each run holds a copy."""
    home, _, name = recipe.model.arch.rpartition(":")
    return Path(home).read_bytes() if home.endswith(".py") and Path(home).is_file() else home, name


class Consent:
    def __init__(self, trust_code: bool, named: Iterable[Recipe]) -> None:
        self._trust_code = trust_code
        self._named = {_code_of(recipe) for recipe in named if recipe.model.is_users_class}

    def require(self, recipe: Recipe, home: Path) -> None:
        """For a recipe that was found in ``home``, and for the run that it starts from."""
        self._require(recipe, RunFolder(home))
        if recipe.train.init_from and (origin := RunFolder(Path(recipe.train.init_from))).info_path.exists():
            self._require(origin.recipe(), origin)

    def _require(self, recipe: Recipe, home: RunFolder) -> None:
        require_consent(recipe, home, self._trust_code or bool(self._named and _code_of(recipe) in self._named))
