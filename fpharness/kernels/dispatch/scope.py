"""The mode in force, and how a kernel learns it.

It lives on torch's stack of function modes, which is per thread, follows the backward pass, and is traced by
``torch.compile``.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fpharness.kernels.context import current_context
from fpharness.kernels.dispatch.compiling import keep_casts, traceable, traced_only_inline
from fpharness.kernels.dispatch.half_copies import cast_parameters
from fpharness.kernels.dispatch.kinds import kind_of
from fpharness.kernels.dispatch.lineage import following_inputs, following_weights, is_from_input
from fpharness.numerics.modes import FP32, FP64, MODES, Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.torch_compat import (
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
    with_function_modes,
)

Handler = Callable[["Scope", Any, Sequence[Any], dict[str, Any]], Any]
_PLAIN_MODES = {dtype_of(mode.compute): mode for mode in (FP64, FP32, MODES["fp16"], MODES["bf16"])}


class Scope(TorchFunctionMode):
    """While it is in force, each torch function whose kind has a rule is run by that rule.

    ``inputs`` are those of the model whose lineage it follows.
    """

    def __init__(self, mode: Mode | None, rules: Mapping[str, Handler], inputs: Sequence[Tensor] = ()) -> None:
        self.mode, self.rules, self.inputs = mode, rules, inputs
        self._narrow = mode is not None and mode.operands is not None

    @traced_only_inline
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            keep_casts()
            if self.mode is not None and self.mode.half_weights:
                args = cast_parameters(func, args, kwargs, dtype_of(self.mode.storage))
        elif (copies := current_context().copies) is not None:
            args = copies.redirected(func, args)
        if self._narrow:
            return following_weights(self._call, func, args, kwargs)
        return following_inputs(self._call, func, args, kwargs) if self.inputs else self._call(func, args, kwargs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = kind_of(func)
        if is_dynamo_compiling():
            func = traceable(func)
        if kind not in self.rules or kwargs.get("out") is not None or kwargs.get("out_dtype") is not None:
            return func(*args, **kwargs)
        return self.rules[kind](self, func, args, kwargs)


def current_scope() -> Scope | None:
    for place in range(function_mode_count()):
        if isinstance(entry := function_mode_at(place), Scope):
            return entry
    return None


def current_mode() -> Mode | None:
    return None if (scope := current_scope()) is None else scope.mode


def scope_is_alone() -> bool:
    """Whether a scope is the only function mode."""
    return function_mode_count() == 1 and type(function_mode_at(0)) is Scope


def through_the_scope() -> AbstractContextManager[Any]:
    """For a kernel's call of torch that needs the scope. Inside our own models, it hears nothing else."""
    return with_function_modes() if not torch.compiler.is_compiling() and scope_is_alone() else nullcontext()


@contextmanager
def only(scope: Scope | None) -> Iterator[None]:
    """Put ``scope`` in place of the one in force. Other people's function modes stay."""
    outer = [function_mode_at(place) for place in range(function_mode_count())]
    inner = [entry for entry in outer if not isinstance(entry, Scope)] + ([] if scope is None else [scope])
    _replace(outer, inner)
    try:
        yield
    finally:
        _replace(inner, outer)


def _replace(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        pop_function_mode()
    for entry in new:
        push_function_mode(entry)


@contextmanager
def _without_scope_or_autocast(device: torch.device) -> Iterator[None]:
    with only(None), torch.autocast(device.type, enabled=False):
        yield


class _Unscoped:
    """The same, where no function mode is someone else's, at a fraction of the cost."""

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
    """For a kernel's own arithmetic, whose types neither a scope nor autocast may change."""
    autocasting = torch.is_autocast_enabled(device.type)
    depth = function_mode_count()
    if not torch.compiler.is_compiling() and (not depth or scope_is_alone()):
        return _Unscoped(bool(depth), device.type if autocasting else None)
    if depth:
        return _without_scope_or_autocast(device) if autocasting else only(None)
    return torch.autocast(device.type, enabled=False) if autocasting else nullcontext()


def mode_for(mode: Mode | None, operands: Sequence[Tensor]) -> Mode:
    """The mode of a product: ``mode``, the layer's, unless the model's own code has chosen a type.

    It chooses by opening an autocast block of its own or, in a half model, by casting every operand. Such a product,
    and any in a model that has no wrapper, runs in the type that torch would give it.
    """
    dtypes, device_type = [operand.dtype for operand in operands], operands[0].device.type
    if all(dtype == torch.float64 for dtype in dtypes):
        return FP64
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        return mode if mode is not None and dtype_of(mode.compute) == dtype else _PLAIN_MODES[dtype]
    if mode is not None and not mode.half:
        return mode
    if (
        mode is not None
        and mode.half_weights
        and (dtype_of(mode.compute) in dtypes or any(map(is_from_input, operands)))
    ):
        return mode
    for dtype in (torch.float16, torch.bfloat16):
        if dtype in dtypes:
            return _PLAIN_MODES[dtype]
    return FP32
