"""Letting a module that holds master weights compute with their half copies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.compiling import traced_only_inline
from fpharness.kernels.dispatch.half_copies import Copies
from fpharness.kernels.dispatch.kinds import concerns_the_parameter, kind_of
from fpharness.kernels.patches import patch
from fpharness.numerics.tensors import is_sharded
from fpharness.torch_compat import parameter_table, without_function_modes


def _needs_copy(param: Tensor | None, dtype: torch.dtype) -> bool:
    with without_function_modes():
        return param is not None and param.dtype != dtype and param.is_floating_point() and not is_sharded(param)


class HalfParameters(dict[str, Any]):
    """A module's ``_parameters``. During a pass, ``module.weight`` is the copy in ``dtype``.

    Whatever lists the parameters, as ``parameters()`` and ``state_dict()`` do, always gets the masters.
    """

    def __init__(self, params: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(params)
        self.dtype = dtype

    @traced_only_inline
    def __getitem__(self, name: str) -> Any:
        param, copies = super().__getitem__(name), current_context().copies
        return copies.of(param, self.dtype) if copies is not None and _needs_copy(param, self.dtype) else param

    @traced_only_inline
    def __setitem__(self, name: str, param: Any) -> None:
        copies = current_context().copies
        super().__setitem__(name, param if copies is None else copies.master_of(param))


def copy_types(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """Each parameter that has a stand-in, with the type of that."""
    held = (params for module in model.modules() if isinstance(params := parameter_table(module), HalfParameters))
    return {param: params.dtype for params in held for param in params.values() if _needs_copy(param, params.dtype)}


def _forget_copies(*_: Any) -> None:
    if (copies := current_context().copies) is not None:
        copies.forget()


@patch
def _follow_optimizers(undo: ExitStack) -> None:
    """For a step in the middle of a pass. A fused optimizer changes the masters without a trace."""
    undo.enter_context(register_optimizer_step_post_hook(_forget_copies))


@contextmanager
def using_half_copies() -> Iterator[Copies]:
    """A pass. One inside another shares its copies."""
    _follow_optimizers()
    outer = current_context().copies
    copies = outer or Copies()
    try:
        with context_with(copies=copies):
            yield copies
    finally:
        copies.take_up_writes()
        if outer is None:
            copies.forget()


def cast_parameters(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> Sequence[Any]:
    """Compiled code keeps no copies, and could not follow a write to one. There each function gets its own."""
    renormalises = kind_of(function) == "embedding" and kwargs.get("max_norm") is not None
    if renormalises or concerns_the_parameter(function) or kind_of(function) == "running statistics":
        return args
    return [arg.to(dtype) if isinstance(arg, nn.Parameter) and arg.is_floating_point() else arg for arg in args]
