"""The back end for large FP32 products on an AMD CPU with AVX-512.

torch sends them to MKL, which leaves those units idle. oneDNN, which torch also ships, is twice as fast there.
"""

import torch
from torch import Tensor

from fpharness.kernels.units import CPU_FEATURES

MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's cost per call outweighs its gain
BLOCK_VALUES = 2**21  # oneDNN cannot add in place, so a large sum takes its products a block at a time
IS_FASTER = bool(
    "AMD" in CPU_FEATURES.get("cpu_name", "")
    and CPU_FEATURES.get("avx512_f")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def suits(left: Tensor, columns: int, dtype: torch.dtype) -> bool:
    if not IS_FASTER or torch.compiler.is_compiling():  # a compiler chooses for itself
        return False
    large = left.numel() * columns >= MIN_MULTIPLICATIONS
    return large and left.is_cpu and dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous() and right.numel() < left.numel():
        return matmul(right.T.contiguous(), left.T, None, None).T  # the left one must be copied, so make it the smaller
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, bias, "none", [], "")


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    rows = max(1, BLOCK_VALUES // right.shape[1])
    for sums, block in zip(total.split(rows), left.split(rows), strict=True):
        sums.add_(matmul(block, right, None, None))
