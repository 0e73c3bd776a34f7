"""Fits attention masks such as -1e9 into FP16. Rounded to -inf, they would turn a fully masked row into NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from fpharness.numerics.formats import FLOAT16

MASK = -1e8  # a value below this is taken for a mask, not an activation
# This is large enough to swamp an attention score, and leaves room in FP16's range to add a negative score to it.
_FP16_MASK = -49152.0


def overflows_fp16(value: Any) -> bool:
    return isinstance(value, int | float) and FLOAT16.largest < abs(value) < math.inf


def fit_masks_to_fp16(value: Any, sign: int = 1) -> Any:
    """Return a number or tensor with its finite mask values moved into FP16's range.

    ``sign`` is -1 if the value will be subtracted, in which case its masks are positive.
    """
    if isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64, torch.bfloat16):
        limit = MASK if value.dim() else -FLOAT16.largest
        return value.masked_fill((sign * value < limit) & value.isfinite(), sign * _FP16_MASK)
    return sign * _FP16_MASK if overflows_fp16(value) and sign * value < 0 else value
