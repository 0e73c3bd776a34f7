"""What a comparison may run, and read outside its folder: what the user has just named, or all with --trust-code."""

from collections.abc import Iterable
from pathlib import Path

from fpharness.errors import InputError
from fpharness.recipe.files import Keys
from fpharness.recipe.schema import Recipe
from fpharness.run.folder import RunFolder, is_inside
from fpharness.training.stored.trust import check_model_size, require_consent


def _code_of(arch: str) -> tuple[bytes | str, str]:
    """A file counts by its content, since each run holds a copy."""
    home, _, name = arch.rpartition(":")
    return Path(home).read_bytes() if home.endswith(".py") and Path(home).is_file() else home, name


def file_read_by(recipe: Recipe) -> str | None:
    """What a new run reads besides its corpus."""
    return recipe.train.init_from or recipe.tokenizer.model


def needs_trust(recipe: Recipe) -> bool:
    return recipe.model.is_users_class or file_read_by(recipe) is not None


class Consent:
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
        """This also covers the run that it starts from."""
        self.require_for_model(recipe, home)
        file = file_read_by(recipe)
        if file and not (self._trust_code or file in self._files or is_inside(Path(file), self._folder)):
            raise InputError(
                f"A recipe in {home.path} names {file}, which is outside the comparison's folder. "
                "To let it be read, add --trust-code."
            )
        if recipe.train.init_from:
            origin = RunFolder.open(recipe.train.init_from)
            self.require_for_model(origin.recipe(), origin)
            check_model_size(origin.recipe(), origin)
