"""The back end for large FP32 products on an AMD CPU with AVX-512, where our own kernels are off.

torch sends them to MKL, which leaves those units idle. oneDNN, which torch also ships, is twice as fast there.
"""

import torch
from torch import Tensor

from fpharness.kernels.backends import native
from fpharness.kernels.backends.hardware import CPU_FEATURES, CPU_IS_AMD
from fpharness.numerics.operands import Operand, with_scales
from fpharness.torch_compat import onednn_linear

MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's cost per call outweighs its gain
BLOCK_VALUES = 2**21  # oneDNN cannot add in place, so a large sum takes its products a block at a time
IS_FASTER = bool(CPU_IS_AMD and CPU_FEATURES.get("avx512_f") and onednn_linear is not None)


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    if not IS_FASTER or torch.compiler.is_compiling():  # a compiler chooses for itself
        return False
    large = left.elements.numel() * right.elements.shape[1] >= MIN_MULTIPLICATIONS
    in_fp32 = dtype == torch.float32 or not native.on_units(left, right, dtype)
    return large and in_fp32 and left.elements.is_cpu and bool(torch.backends.mkldnn.enabled)


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous() and right.numel() < left.numel():
        return _product(right.T.contiguous(), left.T, None).T  # the left one must be copied, so make it the smaller
    right = right if right.T.is_contiguous() else right.contiguous()
    return onednn_linear(left.contiguous(), right.T, bias, "none", [], "")


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if left.scales is not None or right.scales is not None:
        sums = with_scales(_product(left.elements.float(), right.elements.float(), None), left, right)
        return (sums if bias is None else sums.add_(bias)).to(dtype)
    return _product(left.values(), right.values(), None if bias is None else bias.float()).to(dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    rows, columns = max(1, BLOCK_VALUES // right.elements.shape[1]), right.values()
    for sums, block in zip(total.split(rows), left.values().split(rows), strict=True):
        sums.add_(_product(block, columns, None))
