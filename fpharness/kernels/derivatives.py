"""Second derivatives and batched gradients for our autograd functions.

A hand-written backward pass gives only the first derivative, for one upstream gradient. When autograd needs more, the
function reruns its reference implementation in plain torch, and autograd differentiates that.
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
    """Return True if this is a batch of gradients, as under ``is_grads_batched`` or ``vmap``."""
    return not torch.compiler.is_compiling() and (is_batched_by_autograd(gradient) or is_batched_by_vmap(gradient))


def needs_reference(grad_outputs: Sequence[Tensor]) -> bool:
    """Return True if this backward pass must differentiate the reference implementation.

    Inside a backward pass, grad mode is on only if the caller asked for ``create_graph``.
    """
    if torch.is_grad_enabled():
        return True
    return not torch.compiler.is_compiling() and (is_transformed() or any(map(is_batched, grad_outputs)))


def reference_gradients(
    ctx: Any, reference: Callable[..., Any], operands: Sequence[Any], grad_outputs: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """Return the result of ``backward`` by differentiating ``reference``, which runs in at least FP32.

    ``operands`` must start with the arguments of ``forward`` that need a gradient, in their original positions.
    """
    with torch.enable_grad():
        # One operand may be computed from another, as an LSTM's state is from its weight. Autograd would then count
        # that path twice: here, and again after we return. Fresh views have no path between them.
        views = map_floats(lambda operand: operand.view_as(operand), operands)
        results = reference(*map_floats(upcast, views))
    wanted = [view for view, needed in zip(views, ctx.needs_input_grad, strict=False) if needed]
    gradients = iter(torch.autograd.grad(results, wanted, grad_outputs, create_graph=torch.is_grad_enabled()))
    return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)
