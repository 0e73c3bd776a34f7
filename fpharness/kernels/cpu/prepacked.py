"""A linear layer for decoding, where each matmul is so small that the Python around it would take most of the time.

The weight is packed and checked once. Each call then launches one kernel, which quantizes the input and multiplies.
"""

import torch
from torch import Tensor

from fpharness.kernels.cpu.gemm import Blocking, Epilogue, Matrix, Packed, multiply_part, partition
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import buffer, require_shape
from fpharness.kernels.cpu.jit.compiler import Program, Team
from fpharness.kernels.cpu.jit.language import Value
from fpharness.kernels.cpu.quantization import Quantizer, quantize_rows
from fpharness.numerics.operands import Operand


@Program
def _apply(
    team: Team,
    out: Array,
    partial: Array,
    rows: Array,
    elements: Array,
    scales: Array,
    parts: Value,
    blocking: Blocking,
    weight: Matrix,
    epilogue: Epilogue,
    dtype: torch.dtype,
    quantizer: Quantizer | None,
) -> None:
    m, _, k, *_ = blocking
    if quantizer is not None:  # each row has its own scale, so the buffer for the rows' maxima is unused
        row_scales = quantize_rows(team, elements, scales, scales, rows, k, None, None, m, k, quantizer)
        rows, epilogue = elements, epilogue._replace(row_scales=row_scales)
    for part in team.parallel_for(parts, barrier=False):
        multiply_part(part, out, partial, Matrix(rows, k, True), weight, epilogue, blocking, False, dtype)


class PrepackedLinear:
    """Maps contiguous inputs of type ``given`` to ``dtype``. With a ``quantizer``, it quantizes each row first."""

    def __init__(
        self, weight: Operand, bias: Tensor | None, given: torch.dtype, dtype: torch.dtype, quantizer: Quantizer | None
    ) -> None:
        packed = weight.packed
        assert isinstance(packed, Packed) and not (quantizer and quantizer.has_global_scale)
        self._k, self._n = packed.shape
        self._input_type, self._multiply_type, self._output_type = given, packed.dtype, dtype
        self._quantized_type = weight.elements.dtype if quantizer else None
        scales = None if weight.scales is None else weight.scales.flatten().expand(self._n).contiguous()
        # The bound kernel has only the addresses of these two, so we keep them alive.
        self._weight = Matrix(packed.panels, 0, None)
        self._epilogue = Epilogue(None, scales, None if bias is None else buffer(require_shape(bias, self._n)).clone())
        parts, blocking = partition(1, self._n, self._k, self._multiply_type, 1, True)
        self._one_block = blocking.block_words * 4 >= self._k * self._multiply_type.itemsize
        partial_type = dtype if self._one_block else torch.float32
        types = (dtype, partial_type, given, self._quantized_type or given, torch.float32)  # of _apply's five arrays
        varying = (*(torch.empty(0, dtype=each) for each in types), parts, blocking)
        self._run = _apply.bound(varying, (self._weight, self._epilogue, self._multiply_type, quantizer))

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
        addresses = (out.data_ptr(), partial.data_ptr(), inputs.data_ptr(), elements.data_ptr(), scales.data_ptr())
        self._run(parts > 1, *addresses, parts, *blocking)
        return out
