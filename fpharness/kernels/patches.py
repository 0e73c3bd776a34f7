"""The changes that we make to torch itself. Each is made when it is first needed, and undone by the last ``unwrap``."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

_undo = ExitStack()
_applied: set[Callable[[ExitStack], None]] = set()


def patch(apply: Callable[[ExitStack], None]) -> Callable[[], None]:
    """Decorate a function that changes torch, and puts the way to undo that on the stack that it is given."""

    @wraps(apply)
    def once() -> None:
        if apply not in _applied:
            _applied.add(apply)
            apply(_undo)

    return once


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and name not in vars(owner):  # it is inherited
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, vars(owner)[name] if name in vars(owner) else getattr(owner, name))
    setattr(owner, name, value)


def undo_patches() -> None:
    _applied.clear()
    _undo.close()
