"""Monkey patches of torch. Each is applied when first needed, and all are undone when the last model is unwrapped."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

_undo = ExitStack()
_applied: set[Callable[[ExitStack], None]] = set()


def patch(apply: Callable[[ExitStack], None]) -> Callable[[], None]:
    """Decorate a function that patches torch, so that it runs only once.

    The function receives an ``ExitStack``, on which it registers the callbacks that undo its patch.
    """

    @wraps(apply)
    def once() -> None:
        if apply not in _applied:
            _applied.add(apply)
            apply(_undo)

    return once


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute, and register a callback on ``undo`` that restores it."""
    if isinstance(owner, type) and name not in vars(owner):  # it is inherited
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, vars(owner)[name] if name in vars(owner) else getattr(owner, name))
    setattr(owner, name, value)


def undo_patches() -> None:
    _applied.clear()
    _undo.close()
