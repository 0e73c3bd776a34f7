"""The calls through which a ``Run`` follows a wrapper."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from fpharness.errors import DivergenceError
from fpharness.precision.skips import StepResult


class Listener:
    """Is told of each forward pass and each attempt at an update. This base class does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a wrapper gets a listener that does nothing, so that it does not write to the original's run."""
        return Listener, ()

    def around_pass(self, inputs: Any) -> AbstractContextManager[Any]:
        """Return a context to hold open during one forward pass of the model."""
        return nullcontext()

    def before_attempt(self, optimizers: list[Optimizer]) -> None:
        """The backward passes are done, and the wrapper is about to take their gradients out of ``grad``."""

    def after_attempt(self, result: StepResult) -> None:
        """The attempt has ended as an update or a skip."""

    def after_divergence(self, error: DivergenceError) -> None:
        """The attempt is about to raise ``error``, so ``after_attempt`` will not be called."""


def uncompiled_in_a_run(method: Callable[..., StepResult]) -> Callable[..., StepResult]:
    """Keep ``torch.compile`` out of a wrapper's method while a ``Run`` records it, if the user compiles the loop."""
    uncompiled = torch.compiler.disable(method)

    @wraps(method)
    def call(wrapper: Any, *args: Any) -> StepResult:
        return (method if type(wrapper._listener) is Listener else uncompiled)(wrapper, *args)

    return call
