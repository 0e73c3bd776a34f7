"""The back end for per-tensor FP8 on a CPU with BF16 instructions, when our own kernels are off.

BF16 holds FP8 values exactly, and ``addmm``'s ``alpha`` applies the scales to the FP32 sums before they are rounded.
"""

import torch
from torch import Tensor

from fpharness.kernels.backends.hardware import has_half_hardware
from fpharness.kernels.dispatch.passive import under_foreign_mode
from fpharness.numerics.formats import FLOAT32
from fpharness.numerics.operands import Operand


def _alpha(left: Operand, right: Operand) -> float:
    assert left.scales is not None and right.scales is not None
    return float(left.scales) * float(right.scales)


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    if torch.compiler.is_compiling() or under_foreign_mode() or not left.elements.is_cpu:
        return False
    in_bf16 = left.elements.dtype == right.elements.dtype == dtype == torch.bfloat16 and has_half_hardware("cpu", dtype)
    one_scale = all(side.scales is not None and side.scales.numel() == 1 for side in (left, right))
    return in_bf16 and one_scale and FLOAT32.smallest_normal <= _alpha(left, right) <= FLOAT32.largest


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    offset = left.elements.new_empty(()) if bias is None else bias.to(dtype)
    return torch.addmm(offset, left.elements, right.elements, beta=float(bias is not None), alpha=_alpha(left, right))


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    total.addmm_(left.values(), right.values())
