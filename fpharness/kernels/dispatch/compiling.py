"""Helpers that let ``torch.compile`` trace a scope, and make compiled code round as eager code does."""

from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor

from fpharness.kernels.patches import assign, patch
from fpharness.torch_compat import constant_when_compiled, settings_for_precision_casts


@constant_when_compiled
@patch
def keep_casts(undo: ExitStack) -> None:
    """Make Inductor round to half precision between fused operations.

    By default, Inductor keeps those intermediate values in FP32, which hides overflows. The setting stays on, because
    the backward pass is compiled later than the forward pass.
    """
    for setting in settings_for_precision_casts():
        assign(undo, *setting)


_compiled = False


@constant_when_compiled
def note_compiled() -> None:
    global _compiled
    _compiled = True


def was_compiled() -> bool:
    """Return True if ``torch.compile`` has traced any part of a wrapped model in this process."""
    return _compiled


@constant_when_compiled
def _python_method_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if isinstance(function, FunctionType) and getattr(Tensor, name, None) is function else ""


def _call_method(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def traceable(function: Any) -> Any:
    """Return ``function`` in a form that the compiler can trace.

    The compiler can trace ``x.unflatten(...)``, but it steps into the Python code of ``Tensor.unflatten(x, ...)`` and
    fails there.
    """
    name = _python_method_name(function)
    return partial(_call_method, name) if name else function
