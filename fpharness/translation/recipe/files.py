"""Find, read and override recipes. The parts that are not specific to translation are in ``fpharness/keys.py``."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fpharness.errors import InputError
from fpharness.keys import LAYER as LAYER
from fpharness.keys import Keys, build, fields_of, flatten, is_known, merge, parse_assignment, parse_toml, read_toml
from fpharness.keys import to_toml as to_toml
from fpharness.precision.settings import parse_layers as parse_layers
from fpharness.run.files.summary import Summary
from fpharness.settings import Effect
from fpharness.translation.data.formats.files import MEMBER, split_member
from fpharness.translation.data.settings import FILE_KEYS, SPLITS
from fpharness.translation.recipe import fine_tuning
from fpharness.translation.recipe.limits import check_limits
from fpharness.translation.recipe.schema import ALTERNATIVES, Recipe
from fpharness.translation.recipe.shipped_corpus import without_replaced_corpus

FIELDS = fields_of(Recipe)
MASKS = "train.dropout_masks"
DECAY = "optimizer.weight_decay"
CORPUS_PATH_KEYS = ("data.dir", *(f"data.{key}" for key in FILE_KEYS))
_PATH_KEYS = (*CORPUS_PATH_KEYS, "tokenizer.model", "train.init_from", "model.arch", "model.pretrained")

_PACKAGE = Path(__file__).resolve().parents[2]
# The shipped recipes are inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def effects_of(key: str) -> set[Effect]:
    """Return what changing the key affects. A key that declares nothing inherits from its table or its section."""
    section, *rest = key.split(".")
    fields = FIELDS[".".join([section, *rest[:1]])], Recipe.model_fields[section]
    of_key, of_section = ({item for item in field.metadata if isinstance(item, Effect)} for field in fields)
    return of_key or of_section


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def shipped_summaries(name: str) -> list[Summary]:
    """Return the summaries of our own runs of a shipped recipe, one for each seed."""
    paths = [*SHIPPED.glob(f"{name}.summary.json"), *sorted(SHIPPED.glob(f"{name}.seed*.summary.json"))]
    return [Summary.read(path) for path in paths]


def find_recipe(name: str) -> Path:
    if name in shipped_names():
        return SHIPPED / f"{name}.toml"
    if not Path(name).exists() or Path(name).is_dir():
        hint = _suggest(get_close_matches(name, shipped_names()))
        raise InputError(
            f"There is no recipe or file {name}.{hint} The shipped recipes are {', '.join(shipped_names())}."
        )
    return Path(name)


def _suggest(matches: list[str]) -> str:
    return f" Did you mean {matches[0]}?" if matches else ""


def keys_of(recipe: Recipe) -> Keys:
    return flatten(recipe.model_dump(exclude_none=True))


def differences(old: Recipe, new: Recipe) -> dict[str, str]:
    """Return a phrase for each key that differs, such as "optimizer.lr from 0.1 to 0.2"."""
    before, after = keys_of(old), keys_of(new)
    return {
        key: f"{key} from {before.get(key, 'unset')} to {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def anchor_paths(keys: Keys, folder: Path) -> Keys:
    """Make each path absolute if it exists relative to ``folder``. Leave the others, which may name downloads."""
    listed = keys.get("data.downloads")
    downloads = [entry.get("name") for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    return {
        key: _anchored(value, key, folder, downloads) if key in _PATH_KEYS else value for key, value in keys.items()
    }


def _anchored(value: Any, key: str, folder: Path, downloads: list[Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_anchored(item, key, folder, downloads) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key == "model.arch":  # FILE.py:CLASS
        path, separator, rest = value.rpartition(":")
    else:  # a file, or a member of an archive
        path, rest = split_member(value)
        separator = MEMBER
    found = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
    if path in downloads or not found.exists() or (key == "model.arch" and found.suffix != ".py"):
        return value
    return f"{found.absolute()}{separator if rest else ''}{rest}"


def parse_keys(text: str, folder: Path) -> Keys:
    """Return the keys of a recipe that is stored in ``folder``, with its paths made absolute."""
    return anchor_paths(parse_toml(text, f"A recipe that is stored in {folder}"), folder)


def read_keys(path: Path) -> Keys:
    """Return the keys of a recipe file, with its paths made absolute."""
    try:
        return anchor_paths(read_toml(path), path.parent)
    except InputError as error:
        if path.suffix == ".toml":
            raise
        raise InputError(
            f"{error} It was read as a recipe. A corpus needs its own option, as in --train a.tsv --train b.tsv."
        ) from None


def as_stored(keys: Keys) -> Keys:
    """Add ``train.dropout_masks`` if a stored recipe lacks it. Releases before that key drew masks with torch."""
    return {MASKS: "torch"} | keys


def parse_assignments(assignments: Iterable[str]) -> Keys:
    """Return the recipe keys of the ``--set KEY=VALUE`` options. A later option overrides an earlier one."""
    keys: Keys = {}
    for assignment in assignments:
        keys = override(keys, parse_assignment(assignment, FIELDS), of_recipe=False)
    return keys


def names_training_files(keys: Keys) -> bool:
    return any(keys.get(f"data.train{side}") for side in ("", "_src", "_tgt"))


def override(keys: Keys, changes: Keys, of_recipe: bool = True) -> Keys:
    """Apply ``changes`` to ``keys``, and remove any old key that contradicts them.

    Pass ``of_recipe=False`` if ``keys`` come from the command line too. Only the pairs in ``ALTERNATIVES`` then replace
    each other, and any other contradiction is left for validation to report.
    """
    replaced = set()
    for pair in ALTERNATIVES:
        if any(changes.get(f"train.{name}") is not None for name in pair):
            replaced |= {f"train.{name}" for name in pair}
    if not of_recipe:
        return merge(_without(keys, replaced), changes)
    if "train.epochs" in replaced:  # the user asked for a length, so do not extend it
        replaced.add("train.min_updates")
    if any(changes.get(f"validation.{key}") is not None for key in ("metric", "patience", "average")):
        replaced.add("validation.use_last")  # each of those keys lets validation choose the final weights
    if note_on_lost_decay(keys, changes):
        replaced.add(DECAY)
    for split in SPLITS:
        one_file, two_files = {f"data.{split}"}, {f"data.{split}_src", f"data.{split}_tgt"}
        if changes.keys() & one_file:
            replaced |= two_files
        if changes.keys() & two_files:
            replaced |= one_file
    if names_training_files(changes):
        replaced.add("data.synthetic")
    return merge(_without(keys, replaced), changes)


def note_on_lost_decay(keys: Keys, changes: Keys) -> str | None:
    """Return a note for the user if ``changes`` switch from an optimizer with decoupled decay to one without it."""
    old, new, decay = keys.get("optimizer.name"), changes.get("optimizer.name"), keys.get(DECAY)
    if old not in ("adamw", "lamb") or new not in ("adam", "sgd") or DECAY in changes:
        return None
    return (
        f"{new} trains without {old}'s weight decay{f' of {decay}' if decay else ''}, which would be far too strong "
        f"as an L2 penalty. To add a penalty, set {DECAY}."
    )


def _without(keys: Keys, unwanted: set[str]) -> Keys:
    return {key: value for key, value in keys.items() if key not in unwanted}


def validate(keys: Keys) -> Recipe:
    for key in keys:
        if not is_known(key, FIELDS):
            in_other_sections = [known for known in FIELDS if known.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = _suggest(in_other_sections or get_close_matches(key, FIELDS))
            raise InputError(f"There is no recipe key {key}.{hint} `fpharness recipes demo --all` lists the keys.")
    return build(Recipe, keys)


def changed(recipe: Recipe, changes: Keys) -> Recipe:
    """Return the recipe with ``changes``. Check the limits only on new values, so that any stored run opens."""
    before = keys_of(recipe)
    result = validate(override(before, changes))
    check_limits(result, {key for key, value in keys_of(result).items() if value != before.get(key)})
    return result


def recipe_name(name: str | None, changes: Keys) -> str:
    """Return ``name``, or else the default recipe: ``small`` for the user's own corpus, and ``demo`` without one."""
    return name or ("small" if names_training_files(changes) else "demo")


def load_recipe(name: str | None, changes: Keys, keys: Keys | None = None) -> Recipe:
    """Load a shipped recipe or a recipe file, and apply the command line's ``changes``.

    If ``keys`` are given, they are used instead of the file's contents.
    """
    name = recipe_name(name, changes)
    keys = read_keys(find_recipe(name)) if keys is None else keys
    if (keys | changes).get("model.pretrained") is not None:
        keys = fine_tuning.keys_that_carry_over(keys, shipped=name in shipped_names())
        lora_defaults = fine_tuning.LORA_DEFAULTS if (keys | changes).get("train.lora") else {}
        keys = override(fine_tuning.DEFAULTS | lora_defaults, keys)
        if changes.get("model.pretrained") not in (None, keys.get("model.pretrained")):
            keys.pop("model.revision", None)  # that revision belongs to the model that was replaced
    shipped = map(read_toml, SHIPPED.glob("*.toml"))
    recipe = validate(without_replaced_corpus(keys, override(keys, changes), changes, shipped))
    check_limits(recipe, FIELDS)
    return recipe
