"""A linear layer that a search calls at every step, with all worked out beforehand but the number of rows."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.gemm import Cut, Epilogue, Factor, Packed, division, multiply_part
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import buffer, shaped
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
    cut: Cut,
    weight: Factor,
    epilogue: Epilogue,
    unit: torch.dtype,
    quantizer: Quantizer | None,
) -> None:
    height, _, depth, *_ = cut
    if quantizer is not None:  # no scale spans rows, so there are no peaks to keep
        row_scales = quantize_rows(team, elements, scales, scales, rows, depth, None, None, height, depth, quantizer)
        rows, epilogue = elements, epilogue._replace(row_scales=row_scales)
    for part in team.share(parts, wait=False):
        multiply_part(part, out, partial, Factor(rows, depth, True), weight, epilogue, cut, False, unit)


class PrepackedLinear:
    """For contiguous inputs of the type ``given``. With a ``quantizer``, it rounds each of their rows by itself."""

    def __init__(
        self, weight: Operand, bias: Tensor | None, given: torch.dtype, result: torch.dtype, quantizer: Quantizer | None
    ) -> None:
        packed = weight.packed
        assert isinstance(packed, Packed) and not (quantizer and quantizer.spans_rows)
        (self.depth, self._width), self._unit, self._result = packed.shape, packed.unit, result
        self._given = given
        self._carrier = weight.elements.dtype if quantizer else None
        scales = None if weight.scales is None else weight.scales.flatten().expand(self._width).contiguous()
        self._weight = Factor(packed.panels, 0, None)
        self._epilogue = Epilogue(None, scales, None if bias is None else buffer(shaped(bias, self._width)).clone())
        parts, cut = division(1, self._width, self.depth, self._unit, 1, True)
        self._one_block = cut.block_words * 4 >= self.depth * self._unit.itemsize
        types = (result, result if self._one_block else torch.float32, given, self._carrier or given, torch.float32)
        varying = (*(torch.empty(0, dtype=dtype) for dtype in types), parts, cut)
        self._run = _apply.bound(varying, (self._weight, self._epilogue, self._unit, quantizer))

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs, shape = buffer(inputs), inputs.shape
        if shape[-1] != self.depth or inputs.dtype != self._given:
            raise ValueError(
                f"This layer takes {self.depth} values of {self._given}, not {shape[-1]} of {inputs.dtype}"
            )
        height = inputs.numel() // self.depth
        out = partial = inputs.new_empty(*shape[:-1], self._width, dtype=self._result)
        if not self._one_block and self._result != torch.float32:
            partial = torch.empty_like(out, dtype=torch.float32)
        elements = scales = inputs
        if self._carrier is not None:
            elements, scales = torch.empty_like(inputs, dtype=self._carrier), out.new_empty(height, dtype=torch.float32)
        parts, cut = division(height, self._width, self.depth, self._unit, torch.get_num_threads(), True)
        places = (out.data_ptr(), partial.data_ptr(), inputs.data_ptr(), elements.data_ptr(), scales.data_ptr())
        self._run(parts > 1, *places, parts, *cut)
        return out
