"""Finding and replacing the tensors in nested arguments and outputs. ``torch.compile`` must be able to trace this."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]
_TORCH_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_LEAF_TYPES = (int, bool, float, str, slice, type(None), FunctionType, *_TORCH_OPTIONS)


def map_floats(change: Change, value: Any) -> Any:
    """Apply ``change`` to every floating-point tensor in ``value``. A container is copied only if something changed."""
    return _mapped(change, value)[0]


def _mapped(change: Change, value: Any) -> tuple[Any, bool]:
    """Return the new value, and whether it differs from the old object."""
    if isinstance(value, Tensor):
        new = change(value) if value.is_floating_point() else value
        return new, new is not value
    if type(value) in _LEAF_TYPES:
        return value, False
    if isinstance(value, tuple | list):
        items, changed = [], False
        for item in value:
            new, is_new = _mapped(change, item)
            items.append(new)
            changed = changed or is_new
        if not changed:
            return value, False
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
    parts = [(key, *_mapped(change, part)) for key, part in _parts(value).items()]
    changes = {key: new for key, new, is_new in parts if is_new}
    return (_with_changes(value, changes), True) if changes else (value, False)


def _parts(value: Any) -> dict[Any, Any]:
    if type(value) is dict:
        return value
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_changes(value: Any, changes: dict[Any, Any]) -> Any:
    if type(value) is dict:
        return {**value, **changes}
    result = copy.copy(value)
    if isinstance(value, MutableMapping):
        for key, new in (_parts(value) | changes).items():  # under torch.compile, the copy may be empty
            result[key] = new
    else:
        for key, new in changes.items():
            object.__setattr__(result, key, new)  # the dataclass may be frozen
    return result


def floats_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    found = []
    for part in value if isinstance(value, (tuple, list)) else _parts(value).values():
        if type(part) in _LEAF_TYPES:  # skip the recursive call, since this runs for every operation of a model
            continue
        if not isinstance(part, Tensor):
            found += floats_in(part)
        elif part.is_floating_point():
            found.append(part)
    return found
