"""The one product: round the operands, multiply on the fastest unit, round the result.

A tensor core reads narrow operands, accumulates in FP32 and rounds the result. Most CPUs have no such unit, and
torch's half products are many times slower there than FP32. Widening the rounded operands, calling the FP32 kernel
and rounding the result is the same arithmetic.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.backends import cpu_gemm
from fpharness.kernels.backends.choice import backend_for
from fpharness.kernels.backends.hardware import unit_type
from fpharness.kernels.context import current_context, note_high_precision_matmul
from fpharness.kernels.counting.counter import active_counter, format_of
from fpharness.kernels.cpu import sums
from fpharness.kernels.cpu.availability import fusable, is_transformed
from fpharness.kernels.derivatives import is_batched
from fpharness.kernels.dispatch.compiling import note_compiled
from fpharness.kernels.dispatch.scope import as_written
from fpharness.kernels.quantization import quantized, rotated, rounded
from fpharness.numerics.delayed_scaling import DelayedScales
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import dtype_of
from fpharness.torch_compat import version_of

_DENSE = (Tensor, nn.Parameter)
_LARGEST_KEPT = 2**22  # values. Packing a larger weight costs little more than reading it, and a copy costs memory


class Matmul:
    """A mode's arithmetic on one device, for code that runs ``as_written``.

    A kernel makes each operand once, for its role, and may multiply it many times.
    """

    def __init__(self, mode: Mode, device: torch.device, unit: torch.dtype | None = None) -> None:
        self.mode, self._roles, self.context = mode, mode.roles, current_context()
        self.dtype = dtype_of(mode.compute)
        self.unit = unit or unit_type(device.type, self.dtype)  # in which torch's own functions are to multiply
        layer = self.context.delayed_layer
        self._delayed = DelayedScales(*layer) if layer and mode.delayed else None
        self._counter = active_counter()
        self._weight: Tensor | None = None  # for the counter: the weight that is about to be multiplied
        if torch.compiler.is_compiling():
            note_compiled()

    def counted(self, flops: int) -> AbstractContextManager[None]:
        """Report the matmuls of a block as this mode's, so that the counter does not count them again inside torch."""
        if self._counter is None:
            return nullcontext()
        self._counter.add(format_of(self.mode), flops, [self._weight])
        return self._counter.pause()

    def _note_weight(self, weight: Tensor) -> None:
        if self._counter is not None:
            self._weight = self._counter.parameter_behind(weight)

    def _operand(self, values: Tensor, role: str, axis: int) -> Operand:
        if self.dtype == torch.float32 and values.dtype == torch.float16 and self.mode.operands is None:
            return Operand(values)  # a back end widens it as it reads
        if self._roles.scaling is None:
            return rounded(values, getattr(self._roles, role))
        return quantized(values, self.mode, role, axis, self.context, self._delayed)

    def inputs(self, values: Tensor, axis: int = 1) -> Operand:
        """``axis`` is the one that the product sums over, along which a narrow format's groups lie."""
        return self._operand(values, "inputs", axis)

    def weights(self, values: Tensor, axis: int = 1) -> Operand:
        self._note_weight(values)
        return self._operand(values, "weights", axis)

    def gradients(self, values: Tensor | Operand, axis: int = 1) -> Operand:
        return values if isinstance(values, Operand) else self._operand(values, "gradients", axis)

    def for_both_gradients(self, d_outputs: Tensor) -> Tensor | Operand:
        """dy for dx and for dW. One scale for the whole tensor rounds it alike for both, and so only once."""
        scaling = self._roles.scaling
        return self.gradients(d_outputs) if scaling and scaling.group == "tensor" else d_outputs

    def reused_weights(self, values: Tensor, axis: int) -> Operand:
        """As the right operand of many products."""
        self._note_weight(values)
        kept = self.kept_weights(values)
        if kept is not None and (key := (id(values), version_of(values), self.mode.name, axis)) in kept:
            return kept[key][1]
        operand = self._operand(values.detach(), "weights", axis)
        operand = cpu_gemm.prepared(operand.T if axis else operand)
        if kept is not None:
            kept[key] = values, operand
        return operand

    def kept_weights(self, weight: Tensor) -> dict[Any, tuple[Tensor, Operand]] | None:
        """Where to keep this one, if a search will meet it at every step."""
        worth_it = self._roles.by_row or (self.context.prepacked_layers is not None and weight.numel() <= _LARGEST_KEPT)
        lasting = worth_it and isinstance(weight, nn.Parameter) and not weight.is_inference()
        return self.context.rounded_weights if lasting else None

    def activations(self, values: Tensor) -> Tensor:
        """For one of torch's functions: rounded as a result is, and in the unit's type."""
        rounded = self.result(values)
        return rounded if rounded.dtype == self.unit else rounded.to(self.unit)

    def result(self, sums: Tensor) -> Tensor:
        return sums if sums.dtype == self.dtype else sums.to(self.dtype)

    def multiply(
        self, left: Operand, right: Operand, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """``left @ right + bias``, rounded as a result is, or else to ``dtype``."""
        dtype = dtype or self.dtype
        with self.counted(_flops(left, right)) if self._counter else nullcontext():
            return backend_for(left, right, dtype).matmul(left, right, bias, dtype)

    def input_gradient(self, d_outputs: Tensor | Operand, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """dx = dy W."""
        return self.multiply(self.gradients(d_outputs), self.weights(weight, 0), None, dtype)

    def _weight_gradient_operands(self, d_outputs: Tensor | Operand, rows: Tensor) -> tuple[Operand, Operand]:
        if self._roles.rotated and isinstance(d_outputs, Tensor):
            d_outputs, rows = rotated(d_outputs), rotated(rows)
        return self.gradients(d_outputs, 0).T, self.inputs(rows, 0)

    def weight_gradient(self, d_outputs: Tensor | Operand, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """dW = dy' x."""
        return self.multiply(*self._weight_gradient_operands(d_outputs, rows), None, dtype)

    def add_weight_gradient(self, total: Tensor, d_outputs: Tensor | Operand, rows: Tensor) -> None:
        """For a sum that comes in chunks. It is rounded once, by ``result``."""
        left, right = self._weight_gradient_operands(d_outputs, rows)
        with self.counted(_flops(left, right)):
            backend_for(left, right, self.dtype).add_matmul(total, left, right)

    def through(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let one of torch's functions do the multiplying. Autograd mirrors the casts, and so rounds the gradients."""
        args, kwargs = map_floats(self.activations, (args, kwargs))
        with self._counter.emulating(self.mode.compute.name) if self._counter else nullcontext():
            return map_floats(self.result, function(*args, **kwargs))


def _flops(left: Operand, right: Operand) -> int:
    return 2 * left.elements.numel() * right.elements.shape[1]


def compound_matmul(mode: Mode, device: torch.device) -> Matmul:
    """For torch's recurrent and attention kernels. On a CPU, the half ones are slow or missing, whatever its units."""
    return Matmul(mode, device, torch.float32 if device.type == "cpu" and mode.half else None)


def column_sums(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Added up in at least FP32, and rounded once."""
    if fusable(values) and not (torch.is_grad_enabled() and values.requires_grad):
        return sums.column_sums(values, dtype)
    return values.sum(0, dtype=torch.promote_types(dtype, values.dtype)).to(dtype)


class _Linear(torch.autograd.Function):
    """y = x W' + b, dx = dy W and dW = dy' x. It keeps x and W as it got them, not widened."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, product: Matmul) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.product = product
        outputs = product.multiply(product.inputs(inputs), product.weights(weight).T, bias)
        # Compiled by torch 2.11, an output that is also an intermediate value would get a gradient of zeros.
        return outputs.clone() if torch.compiler.is_compiling() else outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed, product = ctx.saved_tensors, ctx.needs_input_grad, ctx.product
        if product.mode.operands and is_batched(grad_outputs[0]):  # torch hides the bits that we would round
            product = Matmul(replace(product.mode, operands=None), rows.device)
        with as_written(rows.device):
            dy = product.for_both_gradients(grad_outputs[0]) if needed[0] and needed[1] else grad_outputs[0]
            return (
                product.input_gradient(dy, weight) if needed[0] else None,
                product.weight_gradient(dy, rows) if needed[1] else None,
                column_sums(grad_outputs[0], product.dtype) if needed[2] else None,
                None,
            )


def _needs_torchs_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call is more than dense rows times a matrix, or is being transformed, as by vmap."""
    if is_transformed() or not (bias is None or type(bias) in _DENSE):
        return True
    if not (type(inputs) in _DENSE and type(weight) in _DENSE and inputs.layout == weight.layout == torch.strided):
        return True
    if inputs.is_nested or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return True
    return inputs.shape[-1:] != weight.shape[1:] or not inputs.numel()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Tensor:
    """``F.linear`` in ``mode``."""
    with as_written(device := inputs.device):
        product = Matmul(mode, device)
        on_units = mode.operands is None and product.unit == product.dtype
        if _needs_torchs_linear(inputs, weight, bias) or (
            on_units and (not inputs.is_cpu or torch.compiler.is_compiling())
        ):
            if mode.operands is not None and inputs.numel():
                note_high_precision_matmul()
            return product.through(F.linear, (inputs, weight, bias), {})
        rows, bias = inputs.reshape(-1, inputs.shape[-1]), None if bias is None else product.result(bias)
        if not torch.is_grad_enabled() and product.kept_weights(weight) is not None:
            outputs = product.multiply(product.inputs(rows), product.reused_weights(weight, 1), bias)
        else:
            if mode.operands is None:  # a narrow format is rounded to straight from the wider values
                rows, weight = product.result(rows), product.result(weight)
            outputs = _Linear.apply(rows, weight, bias, product)
        return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[1])
