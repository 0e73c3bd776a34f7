"""The scope: a ``TorchFunctionMode`` that makes unmodified torch code compute in a precision mode.

While a scope is active, torch sends it every call of a torch function or tensor method. The scope looks up the
function's kind in ``kinds.py``, such as "linear" or "loss", and calls the handler for that kind. The handler casts or
quantizes the arguments and does the work. A function that has no handler runs unchanged. ``computing.py`` chooses
the handlers for each mode. Our own operators read the active mode with ``current_mode``. The scope holds that mode, and
we find the scope on torch's stack of function modes. That stack is per thread, carries over into the backward pass, and
can be traced by ``torch.compile``.

torch turns a function mode off inside each call that it intercepts, so a scope sees only the outermost call. It does
not see inside TorchScript or a C++ extension, nor autograd's built-in backward operators. It runs a call that passes
``out=`` or ``out_dtype=`` without a handler.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fpharness.kernels.context import current_context
from fpharness.kernels.dispatch.compiling import keep_casts, traceable
from fpharness.kernels.dispatch.half_copies import cast_parameters
from fpharness.kernels.dispatch.kinds import kind_of
from fpharness.kernels.dispatch.lineage import is_from_input, track_inputs, track_weights
from fpharness.numerics.modes import FP32, FP64, MODES, Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.torch_compat import (
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
    traced_only_inline,
    with_function_modes,
)

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[["Scope", Any, Args, Kwargs], Any]  # the second argument is the intercepted function
_MODE_BY_DTYPE = {dtype_of(mode.compute): mode for mode in (FP64, FP32, MODES["fp16"], MODES["bf16"])}


class Scope(TorchFunctionMode):
    """Runs each torch function through the handler for its kind.

    ``inputs`` are the model's inputs, if the tensors computed from them must be tracked. See ``lineage.py``.
    """

    def __init__(self, mode: Mode | None, handlers: Mapping[str, Handler], inputs: Sequence[Tensor] = ()) -> None:
        self.mode, self.handlers, self.inputs = mode, handlers, inputs
        self._quantizes = mode is not None and mode.operands is not None

    @traced_only_inline
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, target = kwargs or {}, func
        if is_dynamo_compiling():
            keep_casts()
            target = traceable(func)
            if self.mode is not None and self.mode.half_weights:
                args = cast_parameters(func, args, kwargs, dtype_of(self.mode.storage))
        elif (copies := current_context().copies) is not None:
            args = copies.redirect_to_master(func, args)

        kind = kind_of(func)
        if kind in self.handlers and kwargs.get("out") is None and kwargs.get("out_dtype") is None:
            result = self.handlers[kind](self, target, args, kwargs)
        else:
            result = target(*args, **kwargs)

        if self._quantizes:
            return track_weights(result, func, args, kwargs)
        return track_inputs(result, func, args, kwargs) if self.inputs else result


def current_scope() -> Scope | None:
    for index in range(function_mode_count()):
        if isinstance(entry := function_mode_at(index), Scope):
            return entry
    return None


def current_mode() -> Mode | None:
    return None if (scope := current_scope()) is None else scope.mode


def scope_is_alone() -> bool:
    """Return True if a scope is the only active function mode."""
    return function_mode_count() == 1 and type(function_mode_at(0)) is Scope


def through_the_scope() -> AbstractContextManager[Any]:
    """Turn the scope back on for a block.

    Our own models run with the scope off, but a few of their calls need one of its handlers.
    """
    return with_function_modes() if not torch.compiler.is_compiling() and scope_is_alone() else nullcontext()


def call_in_scope(scope: Scope, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Call ``func`` with the scope active inside it. On older versions of torch, ``func`` runs without the scope."""
    if not hasattr(torch.overrides, "redispatch_function"):
        return func(*args, **kwargs)
    with scope:
        return torch.overrides.redispatch_function(func, (), tuple(args), kwargs)


@contextmanager
def using_scope(scope: Scope | None) -> Iterator[None]:
    """Replace the active scope with ``scope`` for a block. All other function modes stay active."""
    outer = [function_mode_at(index) for index in range(function_mode_count())]
    inner = [entry for entry in outer if not isinstance(entry, Scope)] + ([] if scope is None else [scope])
    _replace_function_modes(outer, inner)
    try:
        yield
    finally:
        _replace_function_modes(inner, outer)


def _replace_function_modes(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        pop_function_mode()
    for entry in new:
        push_function_mode(entry)


@contextmanager
def _without_scope_or_autocast(device: torch.device) -> Iterator[None]:
    with using_scope(None), torch.autocast(device.type, enabled=False):
        yield


class _Unscoped:
    """A faster ``_without_scope_or_autocast``, for eager code in which the scope is the only function mode."""

    def __init__(self, scoped: bool, autocasting_on: str | None) -> None:
        self._scoped, self._device_type = scoped, autocasting_on

    def __enter__(self) -> None:
        self._scope = pop_function_mode() if self._scoped else None
        if self._device_type:
            torch.set_autocast_enabled(self._device_type, False)

    def __exit__(self, *_: object) -> None:
        if self._device_type:
            torch.set_autocast_enabled(self._device_type, True)
        if self._scoped:
            push_function_mode(self._scope)


def as_written(device: torch.device) -> AbstractContextManager[Any]:
    """Turn off the scope and autocast for a block, so that a kernel's arithmetic runs in the dtypes that it chose."""
    autocasting = torch.is_autocast_enabled(device.type)
    depth = function_mode_count()
    if not torch.compiler.is_compiling() and (not depth or scope_is_alone()):
        return _Unscoped(bool(depth), device.type if autocasting else None)
    if depth:
        return _without_scope_or_autocast(device) if autocasting else using_scope(None)
    return torch.autocast(device.type, enabled=False) if autocasting else nullcontext()


def mode_for(mode: Mode | None, operands: Sequence[Tensor]) -> Mode:
    """Return the mode in which to multiply ``operands``: the given ``mode``, unless the model chose a dtype itself.

    A model can choose a dtype by opening its own autocast block. In a mode with half-precision weights, it can also
    choose one by casting every operand. Such a matmul runs in the dtype that torch would give it, and so does any
    matmul of an unwrapped model.
    """
    dtypes, device_type = [operand.dtype for operand in operands], operands[0].device.type
    if all(dtype == torch.float64 for dtype in dtypes):
        return FP64
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        return mode if mode is not None and dtype_of(mode.compute) == dtype else _MODE_BY_DTYPE[dtype]
    if mode is not None and not mode.half:
        return mode
    if mode is not None and mode.half_weights:
        not_all_cast = dtype_of(mode.compute) in dtypes or any(map(is_from_input, operands))
        if not_all_cast:
            return mode
    for dtype in (torch.float16, torch.bfloat16):
        if dtype in dtypes:
            return _MODE_BY_DTYPE[dtype]
    return FP32
