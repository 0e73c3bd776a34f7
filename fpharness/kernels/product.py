"""The one product: round the operands, multiply on the fastest unit, round the result.

A tensor core reads narrow operands, accumulates in FP32 and rounds the result. Most CPUs have no such unit, and
torch's half products are many times slower there than FP32. Widening the rounded operands, calling the FP32 kernel
and rounding the result is the same arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from fpharness.kernels import native
from fpharness.kernels.backends import Backend, backend_for
from fpharness.kernels.scope import as_written
from fpharness.kernels.units import unit_type
from fpharness.numerics.formats import Format
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.rounding import dtype_of, round_to


class Product:
    """A mode's arithmetic on one device, for code that runs ``as_written``.

    A kernel makes each operand once, for its role, and may multiply it many times.
    """

    def __init__(self, mode: Mode, device: torch.device, unit: torch.dtype | None = None) -> None:
        self.mode = mode
        self.unit = unit or unit_type(device.type, dtype_of(mode.compute))

    def _operand(self, values: Tensor, role: Format, buffer: Tensor | None = None) -> Tensor:
        rounded = round_to(values, role)
        if rounded.dtype == self.unit:
            return rounded
        return rounded.to(self.unit) if buffer is None else buffer.copy_(rounded)

    def inputs(self, values: Tensor) -> Tensor:
        return self._operand(values, self.mode.roles.inputs)

    def weights(self, values: Tensor) -> Tensor:
        return self._operand(values, self.mode.roles.weights)

    def gradients(self, values: Tensor, buffer: Tensor | None = None) -> Tensor:
        """``buffer`` is FP32 memory that the operand may take."""
        return self._operand(values, self.mode.roles.gradients, buffer)

    def activations(self, values: Tensor) -> Tensor:
        """An operand of no weight product, or a bias. These are never narrower than a result."""
        return self._operand(values, self.mode.compute)

    def result(self, sums: Tensor) -> Tensor:
        return round_to(sums, self.mode.compute)

    def _backend(self, left: Tensor, right: Tensor) -> Backend:
        recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)  # a gradient's gradient
        return native if recorded else backend_for(left, right.shape[1], self.unit)

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None, buffer: Tensor | None = None) -> Tensor:
        """``left @ right + bias`` for operands, rounded. ``buffer`` is FP32 memory for sums that are yet to be."""
        out = buffer if self.unit != dtype_of(self.mode.compute) else None
        return self.result(self._backend(left, right).matmul(left, right, bias, out))

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """``total += left @ right``, for a sum that comes in chunks. It is rounded once, by ``result``."""
        self._backend(left, right).add_matmul(total, left, right)

    def through(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let one of torch's functions do the multiplying. Autograd mirrors the casts, and so rounds the gradients."""
        args, kwargs = map_floats(self.activations, (args, kwargs))
        return map_floats(self.result, function(*args, **kwargs))


def _outputs(product: Product, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else product.activations(bias)
    return product.multiply(product.inputs(rows), product.weights(weight).T, bias)


class _Linear(torch.autograd.Function):
    """y = x W' + b, dx = dy W and dW = dy' x. It keeps x and W as it got them, not widened."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.mode = mode
        return _outputs(Product(mode, rows.device), rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        product = Product(ctx.mode, rows.device)
        with as_written(rows.device):
            wide = product.activations(upstream[0])
            d_outputs = wide if ctx.mode.operands is None else product.gradients(upstream[0])
            return (
                product.multiply(d_outputs, product.weights(weight)) if needed[0] else None,
                product.multiply(d_outputs.T, product.inputs(rows)) if needed[1] else None,
                product.result(wide.sum(0)) if needed[2] else None,
                None,
            )


def _needs_torchs_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call is more than dense rows times a matrix, or is being transformed, as by vmap."""
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    dense = all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in (inputs, weight))
    if not dense or inputs.is_nested or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return True
    return inputs.shape[-1:] != weight.shape[1:] or not inputs.numel()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Tensor:
    """``F.linear`` in ``mode``."""
    product = Product(mode, inputs.device)
    on_units = mode.operands is None and product.unit == dtype_of(mode.compute)
    with as_written(inputs.device):
        if (on_units and backend_for(inputs, len(weight), product.unit) is native) or _needs_torchs_linear(
            inputs, weight, bias
        ):
            return product.through(F.linear, (inputs, weight, bias), {})
        rows, weight, bias = map_floats(product.result, (inputs.reshape(-1, inputs.shape[-1]), weight, bias))
        outputs = _Linear.apply(rows, weight, bias, mode)
        return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], len(weight))
