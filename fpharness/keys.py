"""Settings as a flat mapping of dotted keys, such as ``{"optimizer.lr": 0.001}``, and their TOML form.

Recipes, the arms of a comparison and ``--set`` all use this form, because it is easy to merge. A value of None clears
a key, so that it gets its default. ``build`` turns the keys into a ``Settings`` object, and checks them.
"""

import json
import math
import tomllib
from collections.abc import Container, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from fpharness.errors import InputError
from fpharness.settings import Settings

Keys = dict[str, Any]
Fields = Mapping[str, FieldInfo]  # by dotted key
# Each key's minimum and maximum. Where the minimum is 0, the key's own type sets the real lower bound.
Limits = dict[str, tuple[float, float]]
S = TypeVar("S", bound=Settings)

LAYERS = "precision.layers"
LAYER = f"{LAYERS}."  # followed by a pattern of module names, which may contain dots
_ENTRY_KEYS = {"mode", "backward"}  # a layer's entry may be a table of these, which is stored as MODE+BACKWARD
BACKWARD = "precision.backward"
OWN_MODES = "precision.modes."  # followed by a mode's name, and by a key of its definition
SWITCH_KEYS = ("switch_at", "switch_to", "switch_layers")
SWITCH_TO = "precision.switch_to"
NO_SWITCH: Keys = {f"precision.{key}": None for key in SWITCH_KEYS}

_MAX_FILE_BYTES = 2**24
# Python decodes the bytes of a file name that is not UTF-8 as surrogates. TOML forbids those, so we store private-use
# characters in their place.
_ESCAPES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_UNESCAPES = {escape: surrogate for surrogate, escape in _ESCAPES.items()}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Keys:
    keys: Keys = {}
    for name, value in table.items():
        if (prefix + name).startswith(LAYER) and isinstance(value, dict) and value and value.keys() <= _ENTRY_KEYS:
            value = "+".join(map(str, [value.get("mode", ""), *([value["backward"]] if "backward" in value else [])]))
        keys |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return keys


def nest(keys: Keys) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, name = key.split(".", 2 if key.startswith(LAYER) else -1)
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
            if not isinstance(inner, dict):
                raise InputError(f"{key} cannot be set, because {section} is set to {inner!r}, and is not a table.")
        if value is not None:
            inner[name] = value
    return table


def merge(keys: Keys, changes: Keys) -> Keys:
    """Return ``keys`` with ``changes`` applied. A change to ``precision.layers`` itself drops all earlier patterns."""
    # The last matching pattern wins, so a pattern that is given again must move to the end.
    replaced = {key for key in keys if key.startswith(LAYER) and (key in changes or LAYERS in changes)}
    return {key: value for key, value in keys.items() if key not in replaced} | changes


def parse_toml(text: str, name: str) -> Keys:
    """Return the keys in ``text``. ``name`` says in an error message where the text came from."""
    try:
        return flatten(tomllib.loads(text.translate(_UNESCAPES)))
    except (ValueError, RecursionError) as error:  # thousands of digits or nested brackets also end up here
        raise InputError(f"{name} is not valid TOML: {error}.") from None


def read_toml(path: Path) -> Keys:
    """Return the keys in a file, which may be UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        text = content.decode(json.detect_encoding(content))
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check its path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8.") from None
    if len(content) == _MAX_FILE_BYTES:
        raise InputError(f"{path} is too large to be a file of settings. Check that you named the right file.")
    return parse_toml(text.replace("\r\n", "\n").replace("\r", "\n"), str(path))


def to_toml(keys: Keys) -> str:
    without_empty_lists = {key: value for key, value in keys.items() if value not in ((), [])}
    return tomli_w.dumps(nest(without_empty_lists)).translate(_ESCAPES)


def parse_assignment(assignment: str, fields: Fields) -> Keys:
    """Return the keys of one ``--set KEY=VALUE``. VALUE is TOML or plain text, and ``none`` clears an optional key."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, as in --set optimizer.lr=0.001, not {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        value = text
    if key.startswith(LAYER):
        key = LAYER + key.removeprefix(LAYER).strip("\"'")
    if text == "none" and (key == LAYERS or key.startswith(LAYER) or _is_optional(fields.get(key))):
        value = None
    keys = flatten({key: value})
    return {LAYERS: None} | keys if key == LAYERS else keys  # a whole table replaces the earlier patterns


def _is_optional(field: FieldInfo | None) -> bool:
    return field is not None and (field.default == () or type(None) in get_args(field.annotation))


def set_options(keys: Keys) -> list[str]:
    """Return the ``--set KEY=VALUE`` arguments that ``parse_assignment`` would turn back into these keys."""
    arguments = []
    for key, value in keys.items():
        text = "none" if value is None else "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)
        arguments += ["--set", f"{key}={text}"]
    return arguments


def fields_of(schema: type[Settings]) -> Fields:
    fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Settings):
            fields |= {f"{name}.{key}": inner for key, inner in type(field.default).model_fields.items()}
        else:
            fields[name] = field
    return fields


def is_known(key: str, fields: Fields) -> bool:
    """Return True if the key is a field, or an entry of a field that is a table, such as ``precision.layers``."""
    table = fields.get(".".join(key.split(".")[:2]))
    return key in fields or (table is not None and get_origin(table.annotation) is dict)


def build(schema: type[S], keys: Keys) -> S:
    """Return the settings that ``keys`` describe, or raise an InputError that names the first bad value."""
    try:
        return schema.model_validate(nest(keys))
    except ValidationError as errors:
        error = errors.errors()[0]
    path = [str(part) for part in error["loc"]]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    if path == ["precision", "modes"] and error["type"] == "value_error":  # the message names the mode and the key
        raise InputError(f"{message}.")
    if ".".join(path[:2]) not in fields_of(schema):  # each value is valid, but not their combination
        raise InputError(f"The settings are not valid: {message}.")
    key = ".".join(path if {"downloads", "layers", "modes"} & set(path) else path[:2])  # name a table's entry
    raise InputError(f"{key} cannot be {error['input']!r}: {message[0].lower()}{message[1:]}.")


def check_ranges(settings: Settings, limits: Limits, keys: Container[str]) -> None:
    """Refuse any of ``keys`` whose value is beyond its limits. Infinity is checked by the key's type, not here."""
    for key, (least, most) in limits.items():
        value = attrgetter(key)(settings)
        if key in keys and value not in (None, math.inf) and not least <= value <= most:
            allowed = f"at most {most:,}" if value > most else f"at least {least}"
            raise InputError(f"{key} cannot be {value}: the limit is {allowed}. Choose a value within it.")
