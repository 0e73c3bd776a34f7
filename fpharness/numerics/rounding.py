"""Rounding to a format: to the nearest value, or stochastically, which keeps small updates right on average."""

import torch
from torch import Tensor

from fpharness.numerics.formats import Format

_EXPONENT_BITS = 0x7F800000
_DROPPED_BITS = 13  # FP32 has this many more mantissa bits than FP16


def dtype_of(number_format: Format) -> torch.dtype:
    return getattr(torch, number_format.dtype)


def _spacing(values: Tensor, smallest_normal: float, eps: float) -> Tensor:
    """The distance between a format's neighbours around each of the FP32 ``values``."""
    power = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power.clamp_(min=smallest_normal).mul_(eps)


def round_to(values: Tensor, number_format: Format) -> Tensor:
    """The nearest values of the format, with ties to even, in the type that carries it.

    A format that torch lacks has no infinity, so it saturates. What was not finite stays so, for the skip check.
    """
    if not number_format.native:
        wide, largest = values.float(), number_format.largest
        spacing = _spacing(wide, number_format.smallest_normal, 2.0**-number_format.mantissa_bits)
        values = torch.where(wide.isfinite(), (wide / spacing).round_().mul_(spacing).clamp_(-largest, largest), wide)
    dtype = dtype_of(number_format)
    return values if values.dtype == dtype else values.to(dtype)


def random_int16(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Uniform 16-bit integers in the shape of ``like``. Four come from each draw, which is the slow part on a CPU."""
    words = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.int16)[: like.numel()].view(like.shape)


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round FP32 ``values`` to one of their two neighbours in ``dtype``, the nearer one more often."""
    limits = torch.finfo(dtype)
    spacing = _spacing(values, limits.smallest_normal, limits.eps)
    noise = random_int16(values, generator).bitwise_and_(2**_DROPPED_BITS - 1)
    return (values / spacing).add_(noise, alpha=2.0**-_DROPPED_BITS).floor_().mul_(spacing).to(dtype)
