"""Find the model that a command names, which is a run or a pretrained model, and the recipe that it translates with."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from fpharness.errors import InputError, RunError
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.hub import ADAPTER_CONFIG, locate_config
from fpharness.translation.recipe.files import Keys, changed, load_recipe
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.training.pretrained.loading import pinned

PRETRAINED_KEYS = ("data.source_prefix", "tokenizer.source_language", "tokenizer.target_language", "model.revision")
READING_KEYS = ("data.encoding", "data.format", "data.columns", "data.header", "data.quoting")
_HUB_NAME = re.compile(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class PretrainedModel:
    """A Hugging Face model that has no run. ``path`` is its folder, or its name on the Hub."""

    path: Path


Model = RunFolder | PretrainedModel


def find_model(path: Path) -> Model:
    """Return the run or the pretrained model. The Hub is asked only about a name that does not look like a folder."""
    if os.path.lexists(path):
        has_config = any(os.path.lexists(path / file) for file in ("config.json", ADAPTER_CONFIG))
        if not has_config or os.path.lexists(RunFolder(path).info_path):
            return RunFolder.open(path)
        if any(path.glob("*.onnx")) or (path / "model.bin").exists():
            raise InputError(
                f"{path} is an export for another runtime. Name the run that it came from. To score the export, use "
                "`fpharness evaluate RUN --precision fp32,FOLDER`."
            )
        return PretrainedModel(path)
    if not _HUB_NAME.fullmatch(path.as_posix()) or os.path.lexists(path.parent):
        raise InputError(
            f"There is no run in {path}.{_similar_folder(path)} Name a folder that `fpharness train` wrote, a "
            "pretrained model's folder, or its full name on the Hugging Face Hub, such as google-t5/t5-small."
        )
    try:
        locate_config(path.as_posix(), None)
    except (InputError, RunError) as error:
        cause = f"could not be reached. {error}" if isinstance(error, RunError) else f"gave no model. {error}"
        raise InputError(f"There is no run in {path}. Check the path. The Hugging Face Hub {cause}") from error
    return PretrainedModel(path)


def _similar_folder(path: Path) -> str:
    runs = [file.parent.name for file in path.parent.glob("*/run.json")]
    return "".join(f" Did you mean {path.parent / name}?" for name in get_close_matches(path.name, runs, 1))


def recipe_for(model: Model, changes: Keys, reading_keys: tuple[str, ...] = READING_KEYS) -> Recipe:
    """Return the recipe that the model translates with, after the ``changes`` that ``--set`` asks for.

    ``reading_keys`` are the keys that the command accepts for reading its input.
    """
    is_run = isinstance(model, RunFolder)
    allowed = (*reading_keys, *(() if is_run else PRETRAINED_KEYS), "search.*", "score.*")
    if other := [key for key in changes if not key.startswith(tuple(name.rstrip("*") for name in allowed))]:
        problem = "cannot change after training" if is_run else "does not apply to a pretrained model's translations"
        problem = "does not apply to this command" if other[0] in READING_KEYS else problem
        raise InputError(f"{other[0]} {problem}. Here, --set takes {', '.join(allowed[:-1])} and {allowed[-1]}.")
    if isinstance(model, RunFolder):  # how the training corpus was stored says nothing about new text
        return changed(recipe_of(model), dict.fromkeys(READING_KEYS) | changes)
    return pinned(load_recipe(None, {"model.pretrained": model.path.as_posix()} | changes, keys={}))
