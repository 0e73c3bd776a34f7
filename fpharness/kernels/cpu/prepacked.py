"""Matmuls with a prepacked weight. One kernel both quantizes the input and multiplies it by that weight.

They serve an LSTM's recurrent matmul, and linear layers during decoding. In decoding, each matmul is so small that the
Python around it would take most of the time. So ``PrepackedLinear`` checks its weight once, and not at every call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.gemm import Blocking, Epilogue, Matrix, Packed, multiply_part, partition
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import buffer, require_shape
from fpharness.kernels.cpu.jit.compiler import Program, Team
from fpharness.kernels.cpu.jit.language import Value
from fpharness.kernels.cpu.quantization import quantize_rows
from fpharness.numerics.operands import Operand
from fpharness.numerics.scaling import Quantizer


class PrepackedMatmul(NamedTuple):
    """The buffers and settings of one such matmul. Inside a kernel, each tensor is an ``Array``."""

    out: Any
    partial: Any  # the FP32 sums between blocks of K
    elements: Any  # the quantized input
    scales: Any  # the input's scales
    parts: Any
    blocking: Blocking
    panels: Any  # the weight
    weight_scales: Any
    bias: Any
    dtype: torch.dtype
    quantizer: Quantizer | None
    amaxes: Any = None  # needed only if all rows share a scale

    def run(
        self, team: Team, rows: Array, stride: Value, padding: Array | None, key: Array | None, barrier: bool = True
    ) -> None:
        """Quantize ``rows`` if there is a quantizer, and multiply them into ``out``."""
        m, k, scales = self.blocking.m, self.blocking.k, None
        if self.quantizer is not None:
            buffers = self.elements, self.scales, self.amaxes
            scales = quantize_rows(team, *buffers, rows, stride, padding, key, m, k, self.quantizer)
            rows, stride = self.elements, k
        operands = Matrix(rows, stride, True), Matrix(self.panels, 0, None)
        epilogue = Epilogue(scales, self.weight_scales, self.bias)
        for part in team.parallel_for(self.parts, barrier):
            multiply_part(part, self.out, self.partial, *operands, epilogue, self.blocking, False, self.dtype)


@Program
def _apply(team: Team, rows: Array, *fields: Any) -> None:
    matmul = PrepackedMatmul(*fields)
    matmul.run(team, rows, matmul.blocking.k, None, None, barrier=False)


class PrepackedLinear:
    """A linear layer that takes contiguous inputs of dtype ``given``, and returns outputs of ``dtype``.

    With a ``quantizer``, it first quantizes each row of the input.
    """

    def __init__(
        self, weight: Operand, bias: Tensor | None, given: torch.dtype, dtype: torch.dtype, quantizer: Quantizer | None
    ) -> None:
        packed = weight.packed
        assert isinstance(packed, Packed) and not (quantizer and quantizer.has_global_scale)
        self._k, self._n = packed.shape
        self._input_type, self._multiply_type, self._output_type = given, packed.dtype, dtype
        self._quantized_type = weight.elements.dtype if quantizer else None
        scales = None if weight.scales is None else weight.scales.flatten().expand(self._n).contiguous()
        bias = None if bias is None else buffer(require_shape(bias, self._n)).clone()
        self._bound_tensors = packed.panels, scales, bias  # the kernel has only their addresses, so keep them alive
        parts, blocking = partition(1, self._n, self._k, self._multiply_type, 1, True)
        self._one_block = blocking.block_words * 4 >= self._k * self._multiply_type.itemsize
        partial_type = dtype if self._one_block else torch.float32
        # These are the dtypes of _apply's first five arrays: rows, out, partial, elements and scales.
        types = (given, dtype, partial_type, self._quantized_type or given, torch.float32)
        varying = (*(torch.empty(0, dtype=each) for each in types), parts, blocking)
        self._run = _apply.bound(varying, (*self._bound_tensors, self._multiply_type, quantizer))

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs, shape = buffer(inputs), inputs.shape
        if shape[-1] != self._k or inputs.dtype != self._input_type:
            raise ValueError(f"Expected {self._k} features of {self._input_type}, not {shape[-1]} of {inputs.dtype}")
        m = inputs.numel() // self._k
        out = partial = inputs.new_empty(*shape[:-1], self._n, dtype=self._output_type)
        if not self._one_block and self._output_type != torch.float32:
            partial = torch.empty_like(out, dtype=torch.float32)
        elements = scales = inputs
        if self._quantized_type is not None:
            elements = torch.empty_like(inputs, dtype=self._quantized_type)
            scales = out.new_empty(m, dtype=torch.float32)
        parts, blocking = partition(m, self._n, self._k, self._multiply_type, torch.get_num_threads(), True)
        addresses = (inputs.data_ptr(), out.data_ptr(), partial.data_ptr(), elements.data_ptr(), scales.data_ptr())
        self._run(parts > 1, *addresses, parts, *blocking)
        return out
