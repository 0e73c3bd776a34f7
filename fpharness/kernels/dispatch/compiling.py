"""What ``torch.compile`` must be told for it to trace a scope, and to round as eager code does."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor

from fpharness.kernels.patches import assign, patch
from fpharness.torch_compat import mark_as_constant, never_compile_alone, settings_for_precision_casts

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``: it is really run, once, as the model is traced."""
    mark_as_constant(function)
    return function


def traced_only_inline(function: Function) -> Function:
    """After a graph break, a function mode would be compiled on its own, and one call's code reused for another."""
    never_compile_alone(function)
    return function


@patch
def _emulate_casts(undo: ExitStack) -> None:
    for setting in settings_for_precision_casts():
        assign(undo, *setting)


@constant_when_compiled
def keep_casts() -> None:
    """Inductor keeps half values in FP32 between the operations that it fuses, and so would hide their overflow.

    The setting stays, because a backward pass is compiled later than its forward pass.
    """
    _emulate_casts()


_compiled = False


@constant_when_compiled
def note_compiled() -> None:
    global _compiled
    _compiled = True


def was_compiled() -> bool:
    """Return True if ``torch.compile`` has traced any part of a wrapped model in this process."""
    return _compiled


@constant_when_compiled
def _python_method(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if isinstance(function, FunctionType) and getattr(Tensor, name, None) is function else ""


def _call_method(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def traceable(function: Any) -> Any:
    """The compiler knows ``x.unflatten(...)``, but would step into ``Tensor.unflatten(x, ...)`` and fail there."""
    name = _python_method(function)
    return partial(_call_method, name) if name else function
