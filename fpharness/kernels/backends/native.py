"""The back end of last resort: torch's own matmul, on any device."""

import torch
from torch import Tensor

from fpharness.kernels.backends.hardware import unit_type
from fpharness.numerics.operands import Operand, apply_scales


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    return True


def is_direct(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    """Return True if the device can multiply the operands into ``dtype`` with no cast and no scales."""
    if left.scales is not None or right.scales is not None:
        return False
    return left.elements.dtype == right.elements.dtype == dtype == unit_type(left.elements.device.type, dtype)


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if left.scales is not None or right.scales is not None:
        return apply_scales(left.elements.float() @ right.elements.float(), left, right, bias).to(dtype)
    a, b = (left.elements, right.elements) if is_direct(left, right, dtype) else (left.values(), right.values())
    return (a @ b if bias is None else torch.addmm(bias.to(a.dtype), a, b)).to(dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    if left.elements.dtype != total.dtype and is_direct(left, right, left.elements.dtype):
        total.add_(left.elements @ right.elements)
    else:
        total.addmm_(left.values(), right.values())
