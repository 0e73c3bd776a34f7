"""What ``torch.compile`` must be told for it to trace a scope, and to round as eager code does.

torch's public decorators for this would import the compiler, and cost every command a second or two.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor
from torch._C._dynamo import eval_frame

from fpharness.kernels.process_settings import emulate_casts_in_inductor

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``: it is really run, once, as the model is traced."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_only_inline(function: Function) -> Function:
    """After a graph break, a function mode would be compiled on its own, and one call's code reused for another."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@constant_when_compiled
def keep_casts() -> None:
    emulate_casts_in_inductor()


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
