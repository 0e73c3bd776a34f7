"""The formats in which Adam's moments m and v are stored between steps.

Formats below FP32 round stochastically. A step changes v by about 0.1%, which rounding to nearest would discard.
``fp16`` stores m and sqrt(v), which has the range of a gradient. Both are multiplied by one scale for the tensor.

``int8`` and ``int4`` split the tensor into blocks, each with two scales r and s. Each value is one integer that packs a
*level* k and a signed *count* c, with sqrt(v) = r k^2 and m = s c k^2. So m is stored relative to sqrt(v). As a result,
the step m / sqrt(v) is as accurate for a weight with tiny gradients as for the other weights in its block. The lowest
levels would be too coarse, and are left out. A v below the first level is rounded up to it, which can only make that
weight's steps smaller.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.numerics.rounding import round_stochastically, uniform_noise

BLOCK = 64
MIN_AMAX = 2.0**-90  # a floor on a block's maximum, which keeps its scales from being subnormal
MAX_V = 2.0**126  # v is clipped to this, because an infinity would ruin its whole block


@dataclass(frozen=True)
class MomentFormat:
    name: str
    keys: tuple[str, str]  # the names of its two tensors in the optimizer's state
    dtype: torch.dtype  # the dtype of the first tensor
    bits: int | None = None  # bits for each moment, in the block formats
    levels: range = range(0)


FULL = MomentFormat("fp32", ("exp_avg", "exp_avg_sq"), torch.float32)
HALF = MomentFormat("fp16", ("exp_avg", "exp_avg_rms"), torch.float16)
MOMENT_FORMATS = {
    layout.name: layout
    for layout in (
        FULL,
        HALF,
        MomentFormat("int8", ("int8_codes", "block_scales"), torch.int16, 8, range(6, 262)),
        MomentFormat("int4", ("int4_codes", "block_scales"), torch.int8, 4, range(3, 19)),
    )
}


class Stored(NamedTuple):
    """A parameter's encoded moments. Inside a CPU kernel, each tensor is an ``Array``."""

    format: MomentFormat
    first: Any  # m, or the packed integers
    second: Any  # v, or sqrt(v), or the scales r and s as flat [blocks, 2]
    scale: Any = 1.0  # used only by the fp16 format


def decode(stored: Stored) -> tuple[Tensor, Tensor]:
    """Return m and v. In a block format, the length must be a multiple of ``BLOCK``."""
    layout, first, second, scale = stored
    if layout is HALF:
        return first.float().div_(scale), second.float().div_(scale).square_()
    if layout.bits is None:
        return first, second
    codes, (r, s) = first.view(-1, BLOCK), second.view(-1, 2, 1).unbind(1)
    squares = (codes & (2**layout.bits - 1)).float().add_(layout.levels[0]).square_()
    return (squares * (codes >> layout.bits)).mul_(s).view(first.shape), squares.mul_(r).square_().view(first.shape)


def encode(m: Tensor, v: Tensor, layout: MomentFormat, scale: float, keys: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Encode flat moments, padded to whole blocks. The two ``keys`` seed the rounding of m and of v."""
    if layout is HALF:
        m, rms = m.float() * scale, v.float().sqrt().mul_(scale)
        return round_stochastically(m, layout.dtype, keys[0]), round_stochastically(rms, layout.dtype, keys[1])
    if layout.bits is None:
        return m, v
    lowest, highest, max_count = layout.levels[0], layout.levels[-1], 2 ** (layout.bits - 1) - 1
    m, v = m.float().view(-1, BLOCK), v.float().clamp(max=MAX_V).view(-1, BLOCK)
    r = v.amax(1, keepdim=True).clamp_(min=MIN_AMAX).sqrt_().div_(highest**2)
    k4 = v * r.square().reciprocal_()
    k = k4.sqrt().sqrt_().floor_().clamp_(lowest, highest - 1)
    below, above = k.square().square_(), (k + 1).square_().square_()
    # Round k up or down at random, with odds that make the decoded v unbiased, rather than k itself.
    k += k4.sub_(below) > above.sub_(below).mul_(uniform_noise(keys[1], v))
    counts = m / k.square()
    s = counts.abs().amax(1, keepdim=True).clamp_(min=MIN_AMAX).div_(max_count)
    counts.mul_(s.reciprocal()).add_(uniform_noise(keys[0], m)).floor_().clamp_(-max_count, max_count)
    codes = counts.mul_(2**layout.bits).add_(k).sub_(lowest)
    return codes.to(layout.dtype).flatten(), torch.cat([r, s], 1).flatten()
