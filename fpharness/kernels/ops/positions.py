"""Sinusoidal position encodings (Vaswani et al., 2017)."""

import math

import torch
from torch import Tensor


def add_positions(embedded: Tensor, steps: Tensor) -> Tensor:
    """Add the encodings of ``steps`` to ``embedded`` [B, T, H]. The angles need FP32's precision in every mode."""
    size = embedded.shape[2]
    half = (size + 1) // 2
    angles = steps[:, None] * torch.exp(torch.arange(half, device=steps.device) * -math.log(10000) / max(1, half - 1))
    return embedded + torch.cat([angles.sin(), angles.cos()], 1)[:, :size].to(embedded.dtype)
