"""The matmul that every layer uses: round or quantize the operands, multiply them, and round the result.

A tensor core reads low-precision operands, accumulates in FP32, and rounds the result once. ``Matmul`` does the same
on any device. Its methods ``inputs``, ``weights`` and ``gradients`` turn a tensor into an ``Operand`` in the format
that the mode gives that role, and ``multiply`` hands two operands to the fastest back end. If the hardware lacks the
format, as most CPUs do, the back end upcasts the rounded operands and multiplies in FP32. That is the same arithmetic,
and many times faster than torch's half-precision matmul on such a CPU.

``linear`` builds a layer's three matmuls from this: y = x Wᵀ + b, dx = dy W and dW = dyᵀ x. Only dense matrices are
quantized. Convolutions, attention, sparse or nested tensors and calls under ``vmap`` go through ``Matmul.call_torch``,
which rounds to the mode's compute format (FP16, BF16 or FP32) and lets torch multiply.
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
from fpharness.kernels.counting.counter import active_counter
from fpharness.kernels.cpu import sums
from fpharness.kernels.cpu.availability import fusable, is_transformed
from fpharness.kernels.derivatives import is_batched
from fpharness.kernels.dispatch.compiling import note_compiled
from fpharness.kernels.dispatch.scope import as_written
from fpharness.kernels.quantization import quantized, random_signs, rotated, rounded
from fpharness.numerics.delayed_scaling import DelayedScales
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import dtype_of
from fpharness.torch_compat import version_of

_DENSE = (Tensor, nn.Parameter)
# Larger weights are not cached in a search. Packing one takes little longer than reading it, and a copy costs memory.
_MAX_CACHED_ELEMENTS = 2**22


class Matmul:
    """The matmul of one mode on one device. Call its methods inside ``as_written``.

    Preparing an operand is separate from multiplying, so that a kernel can quantize once and multiply many times.
    """

    def __init__(
        self, mode: Mode, device: torch.device, hardware_dtype: torch.dtype | None = None, backward_only: bool = False
    ) -> None:
        self.mode, self._roles, self.context = mode, mode.roles, current_context()
        self._backward = Matmul(mode.backward, device, backward_only=True) if mode.pair else None
        self._backward_only = backward_only
        self._signs = random_signs(self.context.generator) if self._roles.rounding == "eden" else None
        self.dtype = dtype_of(mode.compute)
        self.hardware_dtype = hardware_dtype or unit_type(device.type, self.dtype)  # what call_torch multiplies in
        layer = self.context.delayed_layer
        self._delayed = DelayedScales(*layer) if layer and mode.delayed and mode.forward.delayed else None
        self._counter = active_counter()
        self._weight: Tensor | None = None  # the parameter to which the FLOP counter attributes the next matmul
        if torch.compiler.is_compiling():
            note_compiled()

    def for_backward(self) -> "Matmul":
        """Begin the backward pass, and return the ``Matmul`` for dx and dW. Only a pair has a separate one."""
        matmul = self._backward or self
        for delayed in filter(None, (self._delayed, matmul._delayed)):
            delayed.begin_backward()
        return matmul

    def counted(self, flops: int) -> AbstractContextManager[None]:
        """Count ``flops`` under this mode's format, and return a context that pauses the counter.

        The caller multiplies inside that context, so that the counter does not see the same FLOPs a second time.
        """
        if self._counter is None:
            return nullcontext()
        self._counter.add(self.mode.format, flops, [self._weight])
        return self._counter.pause()

    def _operand(self, values: Tensor, role: str, axis: int) -> Operand:
        if self.mode.operands is None:
            upcast_by_backend = self.dtype == torch.float32 and values.dtype == torch.float16
            return Operand(values if upcast_by_backend else self.result(values))
        if self._roles.scaling is None:
            return rounded(values, getattr(self._roles, role))
        if self._signs is not None and (role == "gradients" or axis == 0):
            return self._eden_operand(values, role, axis)
        return quantized(values, self.mode, role, axis, self.context, self._delayed)

    def _eden_operand(self, values: Tensor, role: str, axis: int) -> Operand:
        """Rotate an operand of dx or dW along its summed axis, and quantize it.

        x and W start from the values that the forward pass multiplied, so the gradient is that of the quantized model.
        """
        if role != "gradients" and not self._backward_only:
            values = quantized(values, self.mode, role, 1, replace(self.context, statistics=None)).values()
        operand = quantized(rotated(values.T if axis else values, self._signs), self.mode, role, 0, self.context)
        return operand.T if axis else operand

    def inputs(self, values: Tensor, axis: int = 1) -> Operand:
        """Return ``values`` in the inputs' format. The matmul sums over ``axis``, and scaling groups lie along it."""
        return self._operand(values, "inputs", axis)

    def weights(self, values: Tensor, axis: int = 1) -> Operand:
        if self._counter is not None:
            self._weight = self._counter.parameter_behind(values)
        return self._operand(values, "weights", axis)

    def gradients(self, values: Tensor | Operand, axis: int = 1) -> Operand:
        return values if isinstance(values, Operand) else self._operand(values, "gradients", axis)

    def shared_gradient(self, d_outputs: Tensor) -> Tensor | Operand:
        """Return dy for use in both dx and dW.

        With per-tensor scaling, both matmuls would quantize dy in the same way, so it is quantized once here.
        """
        scaling = self._roles.scaling
        is_shared = scaling and scaling.group == "tensor" and not self._roles.rotation
        return self.gradients(d_outputs) if is_shared else d_outputs

    def packed_weights(self, values: Tensor, axis: int) -> Operand:
        """Return the weight packed as the right operand of many matmuls, from the cache if it is there."""
        if self._counter is not None:
            self._weight = self._counter.parameter_behind(values)
        cache = self.weight_cache(values)
        if cache is not None and (key := (id(values), version_of(values), self.mode.name, axis)) in cache:
            return cache[key][1]
        operand = self._operand(values.detach(), "weights", axis)
        operand = cpu_gemm.prepared(operand.T if axis else operand)
        if cache is not None:
            cache[key] = values, operand  # holding the weight keeps its id from being reused
        return operand

    def weight_cache(self, weight: Tensor) -> dict[Any, tuple[Tensor, Operand]] | None:
        """Return the cache for this weight, or None. Caching pays off in decoding, where every step uses the weight."""
        in_search = self.context.prepacked_layers is not None
        worth_it = self._roles.by_row or (in_search and weight.numel() <= _MAX_CACHED_ELEMENTS)
        cacheable = worth_it and isinstance(weight, nn.Parameter) and not weight.is_inference()
        return self.context.rounded_weights if cacheable else None

    def for_torch(self, values: Tensor) -> Tensor:
        """Round ``values`` to the compute format, and return them in the dtype that the hardware multiplies fastest."""
        rounded = self.result(values)
        return rounded if rounded.dtype == self.hardware_dtype else rounded.to(self.hardware_dtype)

    def result(self, sums: Tensor) -> Tensor:
        """Round to the mode's compute format."""
        return sums if sums.dtype == self.dtype else sums.to(self.dtype)

    def multiply(
        self,
        left: Operand,
        right: Operand,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        depth: int = 0,
    ) -> Tensor:
        """Return ``left @ right + bias``, rounded to ``dtype``, which is the compute format by default.

        ``depth`` is the length of the summed axis before any rotation padded it. It keeps the padding out of the FLOP
        count.
        """
        dtype = dtype or self.dtype
        with self.counted(_flops(left, right, depth)) if self._counter else nullcontext():
            return backend_for(left, right, dtype).matmul(left, right, bias, dtype)

    def input_gradient(self, d_outputs: Tensor | Operand, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return dx = dy W."""
        return self.multiply(self.gradients(d_outputs), self.weights(weight, 0), None, dtype, len(weight))

    def _weight_gradient_operands(self, d_outputs: Tensor | Operand, rows: Tensor) -> tuple[Operand, Operand]:
        if self._roles.rotation and isinstance(d_outputs, Tensor):
            d_outputs, rows = rotated(d_outputs), rotated(rows)
        return self.gradients(d_outputs, 0).T, self.inputs(rows, 0)

    def weight_gradient(self, d_outputs: Tensor | Operand, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return dW = dyᵀ x, where ``rows`` is x."""
        return self.multiply(*self._weight_gradient_operands(d_outputs, rows), None, dtype, len(rows))

    def add_weight_gradient(self, total: Tensor, d_outputs: Tensor | Operand, rows: Tensor) -> None:
        """Add one chunk's dW to ``total`` without rounding. The caller rounds the finished sum with ``result``."""
        left, right = self._weight_gradient_operands(d_outputs, rows)
        with self.counted(_flops(left, right, len(rows))):
            backend_for(left, right, self.dtype).add_matmul(total, left, right)

    def call_torch(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a torch function with rounded operands, and round its result. Autograd rounds the gradients likewise."""
        args, kwargs = map_floats(self.for_torch, (args, kwargs))
        with self._counter.emulating(self.mode.compute.name) if self._counter else nullcontext():
            return map_floats(self.result, function(*args, **kwargs))


def _flops(left: Operand, right: Operand, depth: int) -> int:
    return 2 * len(left.elements) * (depth or left.elements.shape[1]) * right.elements.shape[1]


def fp32_on_cpu_matmul(mode: Mode, device: torch.device) -> Matmul:
    """Return a ``Matmul`` for torch's recurrent and attention kernels, whose half versions are slow on every CPU."""
    return Matmul(mode, device, torch.float32 if device.type == "cpu" and mode.half else None)


def column_sums(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum each column in at least FP32, and round once to ``dtype``."""
    if fusable(values) and not (torch.is_grad_enabled() and values.requires_grad):
        return sums.column_sums(values, dtype)
    return values.sum(0, dtype=torch.promote_types(dtype, values.dtype)).to(dtype)


class _Linear(torch.autograd.Function):
    """A linear layer's three matmuls. It saves x and W as it received them, because upcast copies would cost memory."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.matmul = matmul
        outputs = matmul.multiply(matmul.inputs(inputs), matmul.weights(weight).T, bias)
        # When torch 2.11 compiles this, an output that is also an intermediate value gets a gradient of zeros.
        return outputs.clone() if torch.compiler.is_compiling() else outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed, matmul = ctx.saved_tensors, ctx.needs_input_grad, ctx.matmul.for_backward()
        if matmul.mode.operands and is_batched(grad_outputs[0]):  # quantizing needs the raw bits, which vmap hides
            matmul = Matmul(replace(matmul.mode, operands=None), rows.device)
        with as_written(rows.device):
            dy = matmul.shared_gradient(grad_outputs[0]) if needed[0] and needed[1] else grad_outputs[0]
            return (
                matmul.input_gradient(dy, weight) if needed[0] else None,
                matmul.weight_gradient(dy, rows) if needed[1] else None,
                column_sums(grad_outputs[0], ctx.matmul.dtype) if needed[2] else None,
                None,
            )


def _needs_torch_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return True if our matmul cannot run this call. It needs plain, dense, non-empty tensors, and no ``vmap``."""
    if is_transformed() or not (bias is None or type(bias) in _DENSE):
        return True
    if not (type(inputs) in _DENSE and type(weight) in _DENSE and inputs.layout == weight.layout == torch.strided):
        return True
    if inputs.is_nested or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return True
    return inputs.shape[-1:] != weight.shape[1:] or not inputs.numel()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> Tensor:
    """Return ``F.linear(inputs, weight, bias)``, computed in ``mode``."""
    with as_written(device := inputs.device):
        matmul = Matmul(mode, device)
        native = mode.operands is None and matmul.hardware_dtype == matmul.dtype
        torch_is_faster = native and (not inputs.is_cpu or torch.compiler.is_compiling())
        if _needs_torch_linear(inputs, weight, bias) or torch_is_faster:
            if mode.operands is not None and inputs.numel():
                note_high_precision_matmul()
            return matmul.call_torch(F.linear, (inputs, weight, bias), {})
        rows = inputs.reshape(-1, inputs.shape[-1])
        bias = None if bias is None else matmul.result(bias)
        if not torch.is_grad_enabled() and matmul.weight_cache(weight) is not None:
            outputs = matmul.multiply(matmul.inputs(rows), matmul.packed_weights(weight, 1), bias)
        else:
            if mode.operands is None:  # a quantized mode starts from the original values, to avoid rounding twice
                rows, weight = matmul.result(rows), matmul.result(weight)
            outputs = _Linear.apply(rows, weight, bias, matmul)
        return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], outputs.shape[1])
