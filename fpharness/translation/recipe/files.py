"""Reading, overriding and writing recipes. In between, a recipe is a flat mapping of dotted keys."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from fpharness.errors import InputError
from fpharness.numerics.modes import find_mode
from fpharness.settings import Effect, Settings
from fpharness.translation.data.formats.files import MEMBER, lines_of, split_member
from fpharness.translation.data.settings import FILE_KEYS, SPLITS
from fpharness.translation.recipe import fine_tuning
from fpharness.translation.recipe.limits import check_limits
from fpharness.translation.recipe.schema import ALTERNATIVES, Recipe

Keys = dict[str, Any]

MASKS = "train.dropout_masks"
LAYER = "precision.layers."  # a pattern follows, which may have dots of its own

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
_PATH_KEYS = (
    *(f"data.{key}" for key in FILE_KEYS),
    "data.dir",
    "tokenizer.model",
    "train.init_from",
    "model.arch",
    "model.pretrained",
)
# TOML cannot hold the bytes of a file name that is not UTF-8, so private-use characters stand in for them.
_STAND_INS = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}


def _fields() -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, field in Recipe.model_fields.items():
        if isinstance(field.default, Settings):
            fields |= {f"{name}.{key}": inner for key, inner in type(field.default).model_fields.items()}
        else:
            fields[name] = field
    return fields


FIELDS = _fields()


def effects_of(key: str) -> set[Effect]:
    """As the key declares them, or else its section. A pattern under ``precision.layers`` has those of the table."""
    section, *rest = key.split(".")
    fields = FIELDS[".".join([section, *rest[:1]])], Recipe.model_fields[section]
    own, shared = ({item for item in field.metadata if isinstance(item, Effect)} for field in fields)
    return own or shared


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def find_recipe(name: str) -> Path:
    if name in shipped_names():
        return SHIPPED / f"{name}.toml"
    if not Path(name).exists() or Path(name).is_dir():
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, shipped_names(), n=1))
        raise InputError(
            f"There is no recipe or file {name}.{hint} The shipped recipes are {', '.join(shipped_names())}."
        )
    return Path(name)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Keys:
    keys: Keys = {}
    for name, value in table.items():
        keys |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return keys


def keys_of(recipe: Recipe) -> Keys:
    return flatten(recipe.model_dump(exclude_none=True))


def differences(old: Recipe, new: Recipe) -> dict[str, str]:
    before, after = keys_of(old), keys_of(new)
    return {
        key: f"{key} from {before.get(key, 'unset')} to {after.get(key, 'unset')}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def nest(keys: Keys) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, name = key.split(".", 2 if key.startswith(LAYER) else -1)
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
        if value is not None:
            inner[name] = value
    return table


def _anchored(value: Any, key: str, folder: Path, downloads: list[Any]) -> Any:
    """A path made absolute if it leads to something from ``folder``. Other names may be downloads."""
    if isinstance(value, list | tuple):
        return [_anchored(item, key, folder, downloads) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key == "model.arch":
        path, separator, rest = value.rpartition(":")
    else:
        (path, rest), separator = split_member(value), MEMBER
    found = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
    if path in downloads or not found.exists() or (key == "model.arch" and found.suffix != ".py"):
        return value
    return f"{found.absolute()}{separator if rest else ''}{rest}"


def anchor_paths(keys: Keys, folder: Path) -> Keys:
    listed = keys.get("data.downloads")
    downloads = [entry.get("name") for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    return {
        key: _anchored(value, key, folder, downloads) if key in _PATH_KEYS else value for key, value in keys.items()
    }


def parse_toml(text: str, name: str) -> Keys:
    try:
        return flatten(tomllib.loads(text))
    except (ValueError, RecursionError) as error:  # also a number of thousands of digits, or as many brackets
        raise InputError(f"{name} is not valid TOML: {error}.") from None


def parse_keys(text: str, folder: Path, name: str | None = None) -> Keys:
    """The keys of a recipe that was found in ``folder``, with its paths made absolute."""
    keys = parse_toml(text, name or f"A recipe that is stored in {folder}")
    return anchor_paths(_translated(keys, {new: old for old, new in _STAND_INS.items()}), folder)


def _translated(value: Any, table: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key: _translated(item, table) for key, item in value.items()}
    if isinstance(value, list):
        return [_translated(item, table) for item in value]
    return value.translate(table) if isinstance(value, str) else value


def read_keys(path: Path) -> Keys:
    return parse_keys("\n".join(lines_of(str(path), remedy="")), path.parent, str(path))


def as_stored(keys: Keys) -> Keys:
    """A run or a comparison that does not say how its dropout masks are drawn is from before the choice."""
    return {MASKS: "torch"} | keys


def parse_assignments(assignments: Iterable[str]) -> Keys:
    """The keys of ``--set KEY=VALUE``. A value is TOML or plain text, and ``none`` clears an optional key."""
    keys: Keys = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, as in --set optimizer.lr=0.001, not {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            value = text
        optional = key in FIELDS and (FIELDS[key].default == () or type(None) in get_args(FIELDS[key].annotation))
        if key.startswith(LAYER):
            key, value = LAYER + key.removeprefix(LAYER).strip("\"'"), None if text == "none" else value
        elif key == LAYER[:-1]:  # a whole table replaces the recipe's
            keys = override(keys, {key: None})
            value = {} if text == "none" else value
        keys = override(keys, flatten({key: None if optional and text == "none" else value}), of_recipe=False)
    return keys


def parse_layers(assignments: Iterable[str]) -> Keys:
    """The keys of ``--layer PATTERN=MODE``. The mode ``none`` takes a pattern out of the recipe."""
    keys: Keys = {}
    for assignment in assignments:
        pattern, _, mode = (part.strip() for part in assignment.rpartition("="))
        if not (pattern and mode):
            raise InputError(f"--layer takes PATTERN=MODE, as in --layer decoder.attention=fp32, not {assignment!r}.")
        keys = override(keys, {LAYER + pattern: None if mode == "none" else find_mode(mode).name})
    return keys


def names_training_files(keys: Keys) -> bool:
    return any(keys.get(f"data.train{side}") for side in ("", "_src", "_tgt"))


def override(keys: Keys, changes: Keys, of_recipe: bool = True) -> Keys:
    """``keys`` with ``changes``, and without the keys that those stand in for. A recipe gives up more than flags do."""
    # The last pattern wins, so one that is given again goes to the end.
    replaced = {key for key in keys if key.startswith(LAYER) and (key in changes or LAYER[:-1] in changes)}
    for pair in ALTERNATIVES:
        if any(changes.get(f"train.{key}") is not None for key in pair):
            replaced |= {f"train.{key}" for key in pair}
    if of_recipe and "train.epochs" in replaced:  # a length that is asked for holds, however short
        replaced.add("train.min_updates")
    if of_recipe and any(changes.get(f"validation.{key}") is not None for key in ("metric", "patience", "average")):
        replaced.add("validation.use_last")  # each of those asks for weights that validation chooses
    for split in SPLITS if of_recipe else ():
        table, sides = {f"data.{split}"}, {f"data.{split}_src", f"data.{split}_tgt"}
        if changes.keys() & table:
            replaced |= sides
        if changes.keys() & sides:
            replaced |= table
    if of_recipe and names_training_files(changes):
        replaced.add("data.synthetic")
    return {key: value for key, value in keys.items() if key not in replaced} | changes


def _unknown(key: str) -> str:
    same_name = [known for known in FIELDS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = "".join(f" Did you mean {match}?" for match in (same_name or get_close_matches(key, FIELDS))[:1])
    return f"There is no recipe key {key}.{hint} `fpharness recipes demo --all` lists the keys."


def _explain(error: Any) -> str:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    if len(error["loc"]) < 2 and ".".join(error["loc"]) not in FIELDS:
        return f"The recipe cannot run: {message}."
    key = ".".join(map(str, error["loc"] if {"downloads", "layers"} & {*error["loc"]} else error["loc"][:2]))
    return f"{key} cannot be {error['input']!r}: {message[0].lower()}{message[1:]}."


def validate(keys: Keys) -> Recipe:
    for key in keys:
        if key not in FIELDS and not key.startswith(("model.options.", LAYER)):
            raise InputError(_unknown(key))
    try:
        return Recipe.model_validate(nest(keys))
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None


def changed(recipe: Recipe, changes: Keys) -> Recipe:
    """The limits hold for the values that change. The others may be a stored run's."""
    before = keys_of(recipe)
    result = validate(override(before, changes))
    check_limits(result, {key for key, value in keys_of(result).items() if value != before.get(key)})
    return result


def recipe_name(name: str | None, changes: Keys) -> str:
    return name or ("small" if names_training_files(changes) else "demo")


def load_recipe(name: str | None, changes: Keys) -> Recipe:
    """A shipped recipe or a file, with the command line's ``changes``."""
    name = recipe_name(name, changes)
    keys = read_keys(find_recipe(name))
    if (keys | changes).get("model.pretrained") is not None:
        keys = fine_tuning.keys_that_carry_over(keys, shipped=name in shipped_names())
        own = fine_tuning.LORA_DEFAULTS if (keys | changes).get("train.lora") else {}
        keys = override(fine_tuning.DEFAULTS | own, keys)
        if changes.get("model.pretrained") not in (None, keys.get("model.pretrained")):
            keys.pop("model.revision", None)  # it is another model's
    recipe = validate(override(keys, changes))
    check_limits(recipe, FIELDS)
    return recipe


def to_toml(keys: Keys) -> str:
    return tomli_w.dumps(nest({key: value for key, value in keys.items() if value not in ((), [])})).translate(
        _STAND_INS
    )
