"""The back end for large FP32 matmuls on an AMD CPU with AVX-512, when our own kernels are off.

torch sends them to MKL, which does not use AVX-512 on AMD. oneDNN, which torch also ships, is twice as fast there.
"""

import torch
from torch import Tensor

from fpharness.kernels.backends import native
from fpharness.kernels.backends.hardware import CPU_FEATURES, CPU_IS_AMD
from fpharness.numerics.operands import Operand, apply_scales
from fpharness.torch_compat import onednn_linear

MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's cost per call outweighs its gain
BLOCK_VALUES = 2**21  # oneDNN cannot accumulate in place, so add_matmul works in blocks of this size
IS_FASTER = bool(CPU_IS_AMD and CPU_FEATURES.get("avx512_f") and onednn_linear is not None)


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    if not IS_FASTER or torch.compiler.is_compiling():  # torch.compile picks its own kernels
        return False
    large = left.elements.numel() * right.elements.shape[1] >= MIN_MULTIPLICATIONS
    in_fp32 = dtype == torch.float32 or not native.is_direct(left, right, dtype)
    return large and in_fp32 and left.elements.is_cpu and bool(torch.backends.mkldnn.enabled)


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous() and right.numel() < left.numel():
        return _matmul(right.T.contiguous(), left.T, None).T  # transpose, so that we copy the smaller operand
    right = right if right.T.is_contiguous() else right.contiguous()
    return onednn_linear(left.contiguous(), right.T, bias, "none", [], "")


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if left.scales is not None or right.scales is not None:
        return apply_scales(_matmul(left.elements.float(), right.elements.float(), None), left, right, bias).to(dtype)
    return _matmul(left.values(), right.values(), None if bias is None else bias.float()).to(dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    rows, columns = max(1, BLOCK_VALUES // right.elements.shape[1]), right.values()
    for sums, block in zip(total.split(rows), left.values().split(rows), strict=True):
        sums.add_(_matmul(block, columns, None))
