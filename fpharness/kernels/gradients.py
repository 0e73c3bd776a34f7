"""Measuring and unscaling one gradient, in at least FP32."""

import torch
from torch import Tensor

from fpharness.kernels.cpu import gradients as kernel
from fpharness.kernels.cpu.target import fusable
from fpharness.numerics.tensors import HALF_TYPES, widen

_SMALLEST_FUSED = 2**14  # values. Below it, torch's calls take less time than ours


def is_fused(gradient: Tensor) -> bool:
    large = gradient.dtype in HALF_TYPES and gradient.numel() >= _SMALLEST_FUSED
    return large and gradient.is_contiguous() and fusable(gradient)


def vector_norm(gradient: Tensor, p: float) -> Tensor:
    if p == 2 and is_fused(gradient):
        return kernel.euclidean_norm(gradient)
    return torch.linalg.vector_norm(widen(gradient), p)


def unscaled(gradient: Tensor, factor: float) -> Tensor:
    return kernel.widened(gradient, factor) if is_fused(gradient) else widen(gradient) * factor
