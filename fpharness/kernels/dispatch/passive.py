"""The base class for our dispatch modes that only observe. Fused kernels stay on under them, so no result changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fpharness.torch_compat import (
    DispatchMode,
    dispatch_mode_at,
    dispatch_mode_count,
    in_compiled_function,
    pop_dispatch_mode,
    push_dispatch_mode,
)


class PassiveMode(DispatchMode):
    supports_higher_order_operators = True
    # A removed mode can still be on another thread's stack, or on a stack that a backward pass restores. So removing a
    # mode also marks it as idle, which tells it to ignore the operators that it sees.
    idle = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch would stop compiling the functions that it meets under this mode

    def install(self) -> None:
        """Put this mode at the bottom of torch's stack, so that it need not nest with the user's own modes."""
        self.idle = False
        _rearrange(lambda modes: [self, *(mode for mode in modes if mode is not self)])

    def remove(self) -> None:
        self.idle = True
        remove_idle_modes()

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.install()
        try:
            yield
        finally:
            self.remove()


def remove_idle_modes() -> None:
    """Take the removed modes off torch's stack, unless the current block will restore the dispatch keys.

    If such a block ends with fewer modes than it began with, every later call of torch fails.
    """
    idle = [mode for mode in map(dispatch_mode_at, range(dispatch_mode_count())) if _is_idle(mode)]
    if idle and not (in_compiled_function() or torch.is_inference_mode_enabled()):
        _rearrange(lambda modes: [mode for mode in modes if not _is_idle(mode)])


def _is_idle(mode: Any) -> bool:
    return isinstance(mode, PassiveMode) and mode.idle


def _rearrange(change: Callable[[list[Any]], list[Any]]) -> None:
    for mode in change([pop_dispatch_mode(None) for _ in range(dispatch_mode_count())][::-1]):
        push_dispatch_mode(mode)


def under_foreign_mode() -> bool:
    """Return True if someone else's dispatch mode is active. It must see every operator, so no kernel may bypass it."""
    count = dispatch_mode_count()
    return count > 0 and not all(isinstance(dispatch_mode_at(index), PassiveMode) for index in range(count))
