"""The back end for a GPU's FP8 and INT8 tensor cores. It takes scales per tensor, row or column, but not per block.

Under ``torch.compile``, Inductor fuses the casts, padding and scaling here with the quantization.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.backends.hardware import has_quantized_hardware
from fpharness.numerics.formats import E4M3, E5M2, INT8, Format
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import FP8_TYPES
from fpharness.torch_compat import int8_matmul, scaled_matmul

_TYPES: dict[Format | None, torch.dtype] = {INT8: torch.int8, **FP8_TYPES}
_PAIRS = {(INT8, INT8), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)}  # torch multiplies no others
_MULTIPLE = 32  # FP8 needs sizes that are multiples of 16, and INT8 needs more than 16 rows
_MAX_INT8_DEPTH = 2**31 // 127**2  # a longer sum could overflow the INT32 accumulator


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    if (left.format, right.format) not in _PAIRS:
        return False
    fits = left.format != INT8 or left.elements.shape[1] <= _MAX_INT8_DEPTH
    return fits and all(has_quantized_hardware(side.elements.device, side.format) for side in (left, right))


def _padded(operand: Operand) -> Tensor:
    elements, (height, width) = operand.elements.to(_TYPES[operand.format]), operand.elements.shape
    if any(padding := (0, -width % _MULTIPLE, 0, -height % _MULTIPLE)):
        elements = F.pad(elements.view(torch.int8), padding).view(elements.dtype)
    return elements.contiguous()


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Apply row and column scales after the matmul, because each GPU generation wants them in different shapes."""
    assert left.scales is not None and right.scales is not None
    first, second = _padded(left), _padded(right.T).T  # both must be contiguous along the summed axis
    height, width = len(left.elements), right.elements.shape[1]
    if left.format == INT8:
        sums = int8_matmul(first, second)
    elif left.scales.numel() == right.scales.numel() == 1 and dtype == torch.bfloat16:
        bias = None if bias is None else F.pad(bias.to(dtype), (0, second.shape[1] - width))
        scales = left.scales.view(()), right.scales.view(())
        return scaled_matmul(first, second, *scales, bias, out_dtype=dtype)[:height, :width].contiguous()
    else:
        one = left.scales.new_ones(())
        sums = scaled_matmul(first, second, one, one, out_dtype=torch.float32)
    sums = sums[:height, :width] * left.scales
    rounded = sums.new_empty(sums.shape, dtype=dtype)  # the last operation casts as it writes here
    if bias is None:
        return torch.mul(sums, right.scales, out=rounded)
    return torch.add(sums.mul_(right.scales), bias, out=rounded)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    total.add_(matmul(left, right, None, total.dtype))
