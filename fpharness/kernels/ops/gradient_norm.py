"""The norms of gradients, computed in at least FP32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.cpu import gradient_norm as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.numerics.tensors import upcast
from fpharness.torch_compat import foreach_norm

_MIN_KERNEL_ELEMENTS = 2**14  # for a smaller tensor, our kernel's call overhead makes torch faster


def _norm(gradient: Tensor, p: float) -> Tensor:
    if p == 2 and gradient.numel() >= _MIN_KERNEL_ELEMENTS and gradient.is_contiguous() and fusable(gradient):
        return kernel.euclidean_norm(gradient)
    return torch.linalg.vector_norm(upcast(gradient), p)


def norms(gradients: list[Tensor], p: float, exact: bool = False) -> Sequence[Tensor]:
    """Return the p-norm of each gradient. ``exact`` computes in FP64, so that the squares cannot overflow."""
    if exact or p not in (1, 2, math.inf):
        return [torch.linalg.vector_norm(upcast(g), p, dtype=None if g.is_mps else torch.float64) for g in gradients]
    fit_in_fp32 = not any(gradient.element_size() > 4 or gradient.is_complex() for gradient in gradients)
    if gradients and fit_in_fp32 and is_accelerator(gradients[0].device):
        return foreach_norm(gradients, p, dtype=torch.float32)
    return [_norm(gradient, p) for gradient in gradients]
