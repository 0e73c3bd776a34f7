"""The back end that serves any device: torch's own matrix product."""

import torch
from torch import Tensor

from fpharness.kernels.backends.hardware import unit_type
from fpharness.numerics.operands import Operand, with_scales


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    return True


def on_units(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    """Whether the device multiplies these as they are, and gives ``dtype``."""
    if left.scales is not None or right.scales is not None:
        return False
    return left.elements.dtype == right.elements.dtype == dtype == unit_type(left.elements.device.type, dtype)


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if left.scales is not None or right.scales is not None:
        sums = with_scales(left.elements.float() @ right.elements.float(), left, right)
        return (sums if bias is None else sums.add_(bias)).to(dtype)
    first, second = (left.elements, right.elements) if on_units(left, right, dtype) else (left.values(), right.values())
    return (first @ second if bias is None else torch.addmm(bias.to(first.dtype), first, second)).to(dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    if left.elements.dtype != total.dtype and on_units(left, right, left.elements.dtype):
        total.add_(left.elements @ right.elements)
    else:
        total.addmm_(left.values(), right.values())
