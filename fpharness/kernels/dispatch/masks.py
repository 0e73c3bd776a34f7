"""Masks such as -1e9, which FP16 cannot hold. As -inf, they would turn a row that is all masked into NaN."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fpharness.numerics.formats import FLOAT16

MASK = -1e8  # a tensor's value below this is a mask, and no activation
_HALF_MASK = -49152.0  # it absorbs a score as -1e9 does in FP32, and leaves room for the score to be negative


def _out_of_range(value: Any) -> bool:
    return isinstance(value, int | float) and FLOAT16.largest < abs(value) < math.inf


def any_out_of_range(values: Iterable[Any]) -> bool:
    return any(map(_out_of_range, values))


def fitted_to_fp16(value: Any, sign: int = 1) -> Any:
    """A constant or a wider tensor, with its finite masks in FP16's range. ``sign`` is -1 if it is to be subtracted."""
    if isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64, torch.bfloat16):
        limit = MASK if value.dim() else -FLOAT16.largest
        return value.masked_fill((sign * value < limit) & value.isfinite(), sign * _HALF_MASK)
    return sign * _HALF_MASK if _out_of_range(value) and sign * value < 0 else value
