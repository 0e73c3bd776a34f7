"""Reaching the tensors inside a module's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """``value`` with every floating tensor changed. A container in which nothing changes is returned as it is."""
    if isinstance(value, Tensor):
        return change(value) if value.is_floating_point() else value
    if isinstance(value, tuple | list):
        items = [map_floats(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _with_changes(change, value, dict(value), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return _with_changes(change, value, fields, object.__setattr__)
    return value


def _with_changes(
    change: Callable[[Tensor], Tensor], value: Any, parts: dict[Any, Any], assign: Callable[[Any, Any, Any], None]
) -> Any:
    result = value
    for key, old in parts.items():
        if (new := map_floats(change, old)) is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result


def floats_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_floats(note, value)
    return found
