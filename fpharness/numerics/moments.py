"""The formats in which Adam's moments m and v are stored between steps. Those below FP32 round stochastically.

To the nearest, v would stall, since a step moves it by about a thousandth.

``fp16`` keeps m and the root of v, which has the range of a gradient, both times one scale for the tensor.

``int8`` and ``int4`` cut the tensor into blocks. A value has one of 2^bits *levels* k, and a signed *count* c, which
share an integer. With its block's two scales, v = (r k^2)^2 and m = s c k^2. So m is held in proportion to the root of
v, and the step m / sqrt(v) is as exact for a rare value as for a common one beside it. The lowest levels would lie too
far apart, and are left out: a value that is rarer still gets too large a v, and so takes smaller steps, never larger.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.numerics.rounding import round_stochastically, uniform_noise

BLOCK = 64
LEAST_PEAK = 2.0**-90  # of a block, so that nothing in it is subnormal
MOST_V = 2.0**126  # an infinity would spoil its whole block


@dataclass(frozen=True)
class MomentFormat:
    name: str
    keys: tuple[str, str]  # of its two tensors in an optimizer's state
    dtype: torch.dtype  # of the first
    bits: int | None = None  # of each moment, in a format with blocks
    levels: range = range(0)


FULL = MomentFormat("fp32", ("exp_avg", "exp_avg_sq"), torch.float32)
HALF = MomentFormat("fp16", ("exp_avg", "exp_avg_rms"), torch.float16)
MOMENT_FORMATS = {
    row.name: row
    for row in (
        FULL,
        HALF,
        MomentFormat("int8", ("int8_codes", "block_scales"), torch.int16, 8, range(6, 262)),
        MomentFormat("int4", ("int4_codes", "block_scales"), torch.int8, 4, range(3, 19)),
    )
}


class Stored(NamedTuple):
    """Moments in a format: as tensors, or as their stand-ins inside a kernel."""

    format: MomentFormat
    first: Any  # m, or the codes
    second: Any  # v, its root, or r and s for each block in turn
    scale: Any = 1.0  # of half moments


def decode(stored: Stored) -> tuple[Tensor, Tensor]:
    """m and v. Blocks must be whole."""
    row, first, second, scale = stored
    if row is HALF:
        return first.float().div_(scale), second.float().div_(scale).square_()
    if row.bits is None:
        return first, second
    codes, (r, s) = first.view(-1, BLOCK), second.view(-1, 2, 1).unbind(1)
    squares = (codes & (2**row.bits - 1)).float().add_(row.levels[0]).square_()
    return (squares * (codes >> row.bits)).mul_(s).view(first.shape), squares.mul_(r).square_().view(first.shape)


def encode(m: Tensor, v: Tensor, row: MomentFormat, scale: float, keys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The format's two tensors, for flat moments in whole blocks. Each of the two ``keys`` gives random bits."""
    if row is HALF:
        scaled = m.float() * scale, v.float().sqrt().mul_(scale)
        return round_stochastically(scaled[0], row.dtype, keys[0]), round_stochastically(scaled[1], row.dtype, keys[1])
    if row.bits is None:
        return m, v
    lowest, highest, most = row.levels[0], row.levels[-1], 2 ** (row.bits - 1) - 1
    m, v = m.float().view(-1, BLOCK), v.float().clamp(max=MOST_V).view(-1, BLOCK)
    r = v.amax(1, keepdim=True).clamp_(min=LEAST_PEAK).sqrt_().div_(highest**2)
    fourths = v * r.square().reciprocal_()
    k = fourths.sqrt().sqrt_().floor_().clamp_(lowest, highest - 1)
    below, above = k.square().square_(), (k + 1).square_().square_()
    k += fourths.sub_(below) > above.sub_(below).mul_(uniform_noise(keys[1], v))  # right on average in v itself
    counts = m / k.square()
    s = counts.abs().amax(1, keepdim=True).clamp_(min=LEAST_PEAK).div_(most)
    counts.mul_(s.reciprocal()).add_(uniform_noise(keys[0], m)).floor_().clamp_(-most, most)
    codes = counts.mul_(2**row.bits).add_(k).sub_(lowest)
    return codes.to(row.dtype).flatten(), torch.cat([r, s], 1).flatten()
