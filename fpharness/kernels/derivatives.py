"""Gradients that a hand-written backward pass cannot give: those that torch goes on to differentiate, or to batch.

For these, an autograd function runs its plain reference again, and autograd takes the gradients of that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.availability import is_transformed
from fpharness.numerics.nested import map_floats
from fpharness.numerics.tensors import upcast
from fpharness.torch_compat import is_batched_by_autograd, is_batched_by_vmap


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many, as under ``is_grads_batched`` or vmap."""
    return not torch.compiler.is_compiling() and (is_batched_by_autograd(gradient) or is_batched_by_vmap(gradient))


def needs_reference(grad_outputs: Sequence[Tensor]) -> bool:
    """For a backward pass, in which only ``create_graph`` enables gradients."""
    if torch.is_grad_enabled():
        return True
    return not torch.compiler.is_compiling() and (is_transformed() or any(map(is_batched, grad_outputs)))


def reference_gradients(
    ctx: Any, reference: Callable[..., Any], operands: Sequence[Any], grad_outputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """What ``backward`` returns, given the first arguments of ``forward``. ``reference`` gets them in at least FP32."""
    with torch.enable_grad():
        # One operand may descend from another, as an LSTM's state does from its weight. Autograd would follow that path
        # here, and again once we return. No path leads from one of these views to another.
        views = map_floats(lambda operand: operand.view_as(operand), operands)
        results = reference(*map_floats(upcast, views))
    wanted = [view for view, needed in zip(views, ctx.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(results, wanted, grad_outputs, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
