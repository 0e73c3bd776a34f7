"""Rounding to a format: to the nearest value, or stochastically, which keeps small updates right on average."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fpharness.numerics.formats import E4M3, E5M2, FLOAT32, INT8, Format
from fpharness.numerics.hashing import hashed_int16

Noise = Callable[[Tensor], Tensor]  # uniform between 0 and 1, in the shape of a tensor

FP8_TYPES: dict[Format | None, torch.dtype] = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
EXPONENT_BITS = 0x7F800000


def dtype_of(number_format: Format) -> torch.dtype:
    return getattr(torch, number_format.dtype)


def power_at_most(values: Tensor) -> Tensor:
    """The largest power of two that is at most each FP32 magnitude."""
    return (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def _spacing(values: Tensor, smallest_normal: float, eps: float) -> Tensor:
    """The distance between a format's neighbours around each of the FP32 ``values``."""
    return power_at_most(values).clamp_(min=smallest_normal).mul_(eps)


def round_in_place(values: Tensor, number_format: Format, noise: Noise | None = None, in_range: bool = False) -> Tensor:
    """FP32 ``values`` to a format that torch lacks: to the nearest, ties to even, or stochastically.

    It saturates, which takes a pass that values ``in_range`` are spared.
    """
    if not in_range or noise is not None:
        values.clamp_(-number_format.largest, number_format.largest)
    eps = 2.0**-number_format.mantissa_bits
    if noise is None and number_format == INT8:
        return values.round_()
    if noise is None and not torch.compiler.is_compiling():  # a compiler would cancel the two sums
        power, shift = power_at_most(values).clamp_(min=number_format.smallest_normal), eps * 1.5 * 2**23
        return values.add_(power, alpha=shift).sub_(power, alpha=shift)  # the sum's last bit is one step of the format
    spacing = _spacing(values, number_format.smallest_normal, eps)
    steps = values.div_(spacing)
    return (steps.round_() if noise is None else steps.add_(noise(steps)).floor_()).mul_(spacing)


def round_to(values: Tensor, number_format: Format) -> Tensor:
    """The nearest values of the format, in the type that carries it. What was not finite stays so, for the skip."""
    if not number_format.native:
        values = torch.where(values.isfinite(), round_in_place(values.float().clone(), number_format), values)
    dtype = dtype_of(number_format)
    return values if values.dtype == dtype else values.to(dtype)


class RoundingGenerator:
    """Random bits that depend on the seed, the attempt and the draws within it, and leave torch's generator alone."""

    def __init__(self, seed: int = 0) -> None:
        self.begin(seed, 0)

    def begin(self, seed: int, attempt: int) -> None:
        self.seed, self.attempt, self._draws = seed, attempt, 0

    def key(self) -> Tensor:
        """For the next draw."""
        self._draws += 1
        return torch.tensor([hash((self.seed, self.attempt, self._draws))], device="cpu").view(torch.int32)


def uniform_noise(key: Tensor, like: Tensor) -> Tensor:
    return hashed_int16(like, key).float().add_(2**15 + 0.5).mul_(2.0**-16)


def random_int16(like: Tensor) -> Tensor:
    """Uniform 16-bit integers in the shape of ``like``. Four come from each draw, which is the slow part on a CPU."""
    words = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device)
    return words.random_(-(2**63), None).view(torch.int16)[: like.numel()].view(like.shape)


def stochastic_grid(dtype: torch.dtype) -> tuple[float, float, int]:
    """The least power and the eps that give a half type's spacing, and the mantissa bits that FP32 has more."""
    limits = torch.finfo(dtype)
    least = max(limits.smallest_normal, FLOAT32.smallest_normal / limits.eps)  # a subnormal spacing would be slow
    return least, limits.eps, FLOAT32.mantissa_bits + round(math.log2(limits.eps))


def round_stochastically(values: Tensor, dtype: torch.dtype, key: Tensor) -> Tensor:
    """Round FP32 ``values`` to one of their two neighbours in ``dtype``, the nearer one more often."""
    least, eps, dropped = stochastic_grid(dtype)
    spacing, noise = _spacing(values, least, eps), hashed_int16(values, key).int().bitwise_and_(2**dropped - 1)
    return (values / spacing).add_(noise, alpha=2.0**-dropped).floor_().mul_(spacing).to(dtype)
