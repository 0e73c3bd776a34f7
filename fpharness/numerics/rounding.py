"""Rounding to a format, either to nearest or stochastically. Stochastic rounding keeps small updates unbiased."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fpharness.numerics.formats import E4M3, E5M2, FLOAT32, INT8, Format

Noise = Callable[[Tensor], Tensor]  # returns uniform values between 0 and 1, in the shape of its argument

FP8_TYPES: dict[Format | None, torch.dtype] = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
MIXING = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))  # shifts and factors, from Chris Wellons's hash prospector


def dtype_of(number_format: Format) -> torch.dtype:
    return getattr(torch, number_format.dtype)


def floor_to_power_of_two(values: Tensor) -> Tensor:
    """Round the magnitude of each FP32 value down to a power of two, by keeping only the exponent's bits."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)


def _spacing(values: Tensor, smallest_normal: float, eps: float) -> Tensor:
    """Return the format's ULP at each FP32 value: the gap between its two representable neighbors."""
    return floor_to_power_of_two(values).clamp_(min=smallest_normal).mul_(eps)


def round_in_place(values: Tensor, number_format: Format, noise: Noise | None = None, in_range: bool = False) -> Tensor:
    """Round FP32 ``values`` to the format: to nearest even or, given ``noise``, stochastically.

    Values beyond the format's range are clipped. ``in_range`` promises that there are none, which saves a pass.
    """
    if not in_range or noise is not None:
        values.clamp_(-number_format.largest, number_format.largest)
    eps = 2.0**-number_format.mantissa_bits
    if noise is None and number_format == INT8:
        return values.round_()
    if noise is None and not torch.compiler.is_compiling():  # torch.compile would cancel the add and the sub
        power, shift = floor_to_power_of_two(values).clamp_(min=number_format.smallest_normal), eps * 1.5 * 2**23
        # The sum is so large that FP32 rounds it at the format's last bit. Subtracting again leaves the rounded value.
        return values.add_(power, alpha=shift).sub_(power, alpha=shift)
    spacing = _spacing(values, number_format.smallest_normal, eps)
    steps = values.div_(spacing)
    return (steps.round_() if noise is None else steps.add_(noise(steps)).floor_()).mul_(spacing)


def round_to(values: Tensor, number_format: Format) -> Tensor:
    """Round to nearest, and cast to the format's dtype. Inf and NaN are kept, so an overflow still causes a skip."""
    if not number_format.native:
        values = torch.where(values.isfinite(), round_in_place(values.float().clone(), number_format), values)
    dtype = dtype_of(number_format)
    return values if values.dtype == dtype else values.to(dtype)


class RoundingGenerator:
    """Makes keys for stochastic rounding from the seed, the attempt and a counter, without using torch's generator."""

    def __init__(self, seed: int = 0) -> None:
        self.begin(seed, 0)

    def begin(self, seed: int, attempt: int, draws: int = 0) -> None:
        self.seed, self.attempt, self.draws = seed, attempt, draws

    def key(self) -> Tensor:
        self.draws += 1
        return self.last_key()

    def last_key(self) -> Tensor:
        return torch.tensor([hash((self.seed, self.attempt, self.draws))], device="cpu").view(torch.int32)


def hashed_int16(like: Tensor, key: Tensor) -> Tensor:
    """Return uniform 16-bit integers in the shape of ``like``. ``key`` holds two 32-bit integers.

    Each value is a hash of the key and its position, so any thread can draw it, or draw it again.
    """
    words = torch.arange((like.numel() + 1) // 2, dtype=torch.int32, device=like.device).mul_(key[0] | 1).add_(key[1])
    for shift, factor in MIXING:
        words.bitwise_xor_((words >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return words.view(torch.int16)[: like.numel()].view(like.shape)


def uniform_noise(key: Tensor, like: Tensor) -> Tensor:
    return hashed_int16(like, key).float().add_(2**15 + 0.5).mul_(2.0**-16)


def random_int16(like: Tensor) -> Tensor:
    """Return uniform 16-bit integers from torch's generator.

    The generator is slow on a CPU, so each 64-bit draw is split into four values.
    """
    words = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device)
    return words.random_(-(2**63), None).view(torch.int16)[: like.numel()].view(like.shape)


def stochastic_grid(dtype: torch.dtype) -> tuple[float, float, int]:
    """Return the arguments of ``_spacing`` for a half type, and how many fewer mantissa bits it has than FP32."""
    limits = torch.finfo(dtype)
    min_power = max(limits.smallest_normal, FLOAT32.smallest_normal / limits.eps)  # a subnormal spacing would be slow
    return min_power, limits.eps, FLOAT32.mantissa_bits + round(math.log2(limits.eps))


def round_stochastically(values: Tensor, dtype: torch.dtype, key: Tensor) -> Tensor:
    """Round FP32 ``values`` to one of their two neighbors in ``dtype``, at random and without bias."""
    min_power, eps, dropped = stochastic_grid(dtype)
    spacing, noise = _spacing(values, min_power, eps), hashed_int16(values, key).int().bitwise_and_(2**dropped - 1)
    return (values / spacing).add_(noise, alpha=2.0**-dropped).floor_().mul_(spacing).to(dtype)
