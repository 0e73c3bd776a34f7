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
from fpharness.kernels.surroundings import note_wide_product, surroundings
from fpharness.kernels.units import unit_type
from fpharness.numerics.formats import Format
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.rounding import dtype_of, round_to
from fpharness.numerics.scaling import narrow, rotate


class Product:
    """A mode's arithmetic on one device, for code that runs ``as_written``.

    A kernel makes each operand once, for its role, and may multiply it many times.
    """

    def __init__(self, mode: Mode, device: torch.device, unit: torch.dtype | None = None) -> None:
        self.mode, self._roles = mode, mode.roles
        self.unit = unit or unit_type(device.type, dtype_of(mode.compute))
        if (scaling := self._roles.scaling) is not None:
            self._surroundings = surroundings()
            exact_in_half = scaling.rule in ("power of two", "ocp")
            self._narrow_unit = self.unit if exact_in_half else torch.float32

    def _operand(self, values: Tensor, role: Format, buffer: Tensor | None = None) -> Tensor:
        rounded = round_to(values, role)
        if rounded.dtype == self.unit:
            return rounded
        return rounded.to(self.unit) if buffer is None else buffer.copy_(rounded)

    def _scaled(self, values: Tensor, role: str, element: Format, axis: int, **options: Any) -> Tensor:
        assert self._roles.scaling is not None
        tally = self._surroundings.tally
        saturated: list[Tensor] = []
        options["saturated"] = None if tally is None else saturated
        rounded = narrow(values.detach(), element, self._roles.scaling, axis, **options)
        if tally is not None:
            tally.add(self.mode, role, values, rounded, saturated[0])
        if torch.is_grad_enabled() and values.requires_grad:  # a gradient's gradient passes straight through
            rounded = rounded + (values - values.detach())
        return rounded.to(self._narrow_unit)

    def inputs(self, values: Tensor, axis: int = 1) -> Tensor:
        """``axis`` is the one that the product sums over, along which a narrow format's groups lie."""
        if self._roles.scaling is None:
            return self._operand(values, self._roles.inputs)
        return self._scaled(values, "inputs", self._roles.inputs, axis, by_row=self._roles.by_row)

    def weights(self, values: Tensor, axis: int = 1) -> Tensor:
        if self._roles.scaling is None:
            return self._operand(values, self._roles.weights)
        kept = self._surroundings.rounded_weights if self._roles.by_row and isinstance(values, nn.Parameter) else None
        if kept is None or values.is_inference():
            return self._scaled(values, "weights", self._roles.weights, axis, square=self._roles.square_weights)
        if (key := (id(values), values._version, self.mode.name)) not in kept:  # a search meets it at every step
            kept[key] = values, self.weights(values.detach(), axis)
        return kept[key][1]

    def gradients(self, values: Tensor, axis: int = 1, buffer: Tensor | None = None) -> Tensor:
        """``buffer`` is FP32 memory that the operand may take."""
        if self._roles.scaling is None:
            return self._operand(values, self._roles.gradients, buffer)
        dice = self._surroundings.dice
        noise = (torch.rand_like if dice is None else dice.noise) if self._roles.stochastic_gradients else None
        return self._scaled(values, "gradients", self._roles.gradients, axis, noise=noise)

    def activations(self, values: Tensor) -> Tensor:
        """An operand of no weight product, or a bias. These are never narrower than a result."""
        return self._operand(values, self.mode.compute)

    def weight_gradient(self, d_outputs: Tensor, rows: Tensor) -> Tensor:
        """dW = dy' x, from values that are no operands yet."""
        if self._roles.rotated:
            d_outputs, rows = rotate(d_outputs), rotate(rows)
        return self.multiply(self.gradients(d_outputs, 0).T, self.inputs(rows, 0))

    def result(self, sums: Tensor) -> Tensor:
        return round_to(sums, self.mode.compute)

    def _backend(self, left: Tensor, right: Tensor) -> Backend:
        recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)  # a gradient's gradient
        return native if recorded else backend_for(left, right.shape[1], left.dtype)

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None, buffer: Tensor | None = None) -> Tensor:
        """``left @ right + bias`` for operands, rounded. ``buffer`` is FP32 memory for sums that are yet to be."""
        out = buffer if self.unit != dtype_of(self.mode.compute) else None
        bias = bias if bias is None or bias.dtype == left.dtype else bias.to(left.dtype)
        return self.result(self._backend(left, right).matmul(left, right, bias, out))

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """``total += left @ right``, for a sum that comes in chunks. It is rounded once, by ``result``."""
        self._backend(left, right).add_matmul(total, left, right)

    def through(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let one of torch's functions do the multiplying. Autograd mirrors the casts, and so rounds the gradients."""
        args, kwargs = map_floats(self.activations, (args, kwargs))
        return map_floats(self.result, function(*args, **kwargs))


def compound_product(mode: Mode, device: torch.device) -> Product:
    """For torch's recurrent and attention kernels. On a CPU, the half ones are slow or missing, whatever its units."""
    return Product(mode, device, torch.float32 if device.type == "cpu" and mode.half else None)


class _Linear(torch.autograd.Function):
    """y = x W' + b, dx = dy W and dW = dy' x. It keeps x and W as it got them, not widened."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.product = product
        bias = None if bias is None else product.activations(bias)
        return product.multiply(product.inputs(rows), product.weights(weight).T, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        product = ctx.product
        with as_written(rows.device):
            wide = product.activations(upstream[0])
            if product.mode.operands is None:  # one operand serves both products
                d_rows = product.multiply(wide, product.weights(weight)) if needed[0] else None
                d_weight = product.multiply(wide.T, product.inputs(rows)) if needed[1] else None
            else:
                d_rows = product.multiply(product.gradients(wide), product.weights(weight, 0)) if needed[0] else None
                d_weight = product.weight_gradient(wide, rows) if needed[1] else None
            return d_rows, d_weight, product.result(wide.sum(0)) if needed[2] else None, None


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
            if mode.operands is not None and inputs.numel():
                note_wide_product()
            return product.through(F.linear, (inputs, weight, bias), {})
        rows = inputs.reshape(-1, inputs.shape[-1])
        if mode.operands is None:  # a narrow format is rounded to straight from the wider values
            rows, weight, bias = map_floats(product.result, (rows, weight, bias))
        outputs = _Linear.apply(rows, weight, bias, product)
        return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], len(weight))
