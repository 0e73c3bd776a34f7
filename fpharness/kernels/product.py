"""The models' large matrix products, on whichever of torch's CPU libraries is faster.

torch sends FP32 products to MKL, which leaves the AVX-512 units of an AMD CPU idle. oneDNN, which torch also ships,
uses them, and is twice as fast there.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.routing import compute_type, has_half_units, operand

MIN_MULTIPLICATIONS = 2**22  # below this, oneDNN's cost per call outweighs its gain
BLOCK_VALUES = 2**21  # oneDNN cannot add in place, so a large sum takes its products a block at a time


@cache
def onednn_is_faster() -> bool:
    """It asks the CPU, because a timing would vary by run, and a resumed run must round as it did before."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    wide_amd = "AMD" in features.get("cpu_name", "") and features.get("avx512_f", False)
    return wide_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def limit_kernel_caches() -> None:
    """Keep 64 compiled kernels in each of oneDNN's two caches, unless the user has set their sizes.

    Nearly every batch has a new shape. The default of 1,024 is hardly faster, and its entries pin gigabytes of
    freed heap between them. The sizes are read once, at the process's first use of oneDNN.
    """
    if onednn_is_faster():
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "64")


def _suits_onednn(inputs: Tensor, columns: int) -> bool:
    large = inputs.numel() * columns >= MIN_MULTIPLICATIONS
    return large and inputs.is_cpu and onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, room: Tensor | None = None) -> Tensor:
    """``left @ right + bias`` for matrices, outside autograd and autocast. The result may be put in ``room``."""
    if left.dtype != torch.float32 or not _suits_onednn(left, right.shape[1]):
        return torch.mm(left, right, out=room) if bias is None else torch.addmm(bias, left, right, out=room)
    if bias is None and not left.is_contiguous() and right.numel() < left.numel():
        return product(right.T.contiguous(), left.T).T  # the left operand must be copied, so make it the smaller
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, bias, "none", [], "")


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where ``total`` may have a wider type."""
    if left.dtype != total.dtype:
        total.add_(left @ right)
    elif _suits_onednn(left, right.shape[1]):
        rows = max(1, BLOCK_VALUES // right.shape[1])
        for sums, block in zip(total.split(rows), left.split(rows), strict=True):
            sums.add_(product(block, right))
    else:
        total.addmm_(left, right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), d_outputs = ctx.saved_tensors, upstream[0].contiguous()
        with torch.autocast("cpu", enabled=False):
            d_bias = d_outputs.sum(0) if ctx.needs_input_grad[2] else None
            return product(d_outputs, weight), product(d_outputs.T, inputs), d_bias


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not _suits_onednn(inputs, self.out_features):
            return super().forward(inputs)
        dtype = compute_type(inputs, self.weight)
        if dtype != torch.float32 and has_half_units("cpu", dtype):
            return super().forward(inputs)
        rows, weight = operand(inputs, dtype).flatten(0, -2), operand(self.weight, dtype)
        with torch.autocast("cpu", enabled=False):
            outputs = _Linear.apply(rows, weight, None if self.bias is None else operand(self.bias, dtype))
        return outputs.to(dtype).unflatten(0, inputs.shape[:-1])
