"""Stochastic rounding, which keeps small updates to half-precision values right on average."""

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000
_DROPPED_BITS = 13  # FP32 has this many more mantissa bits than FP16


def random_int16(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Uniform 16-bit integers in the shape of ``like``. Four come from each draw, which is the slow part on a CPU."""
    words = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.int16)[: like.numel()].view(like.shape)


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round FP32 ``values`` to one of their two neighbours in ``dtype``, the nearer one more often."""
    limits = torch.finfo(dtype)
    power = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacing = power.clamp_(min=limits.smallest_normal).mul_(limits.eps)
    noise = random_int16(values, generator).bitwise_and_(2**_DROPPED_BITS - 1)
    return (values / spacing).add_(noise, alpha=2.0**-_DROPPED_BITS).floor_().mul_(spacing).to(dtype)
