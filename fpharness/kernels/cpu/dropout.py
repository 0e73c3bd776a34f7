"""Dropout in one pass. Its mask is never stored, since the backward pass draws it again."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import FLOATS, Value, as_type, loop, where
from fpharness.kernels.cpu.jit.target import LANES

_PIECE = 1024


@Kernel
def _drop(piece: Value, out: Array, values: Array, key: Array, count: Value, threshold: Value, scale: Value) -> None:
    words = key[0], key[1]
    for index in loop(piece * _PIECE, at_most((piece + 1) * _PIECE, count), LANES):
        factor = where(hashed_int16(index, *words) >= threshold, as_type(scale, FLOATS), 0)
        out.store(index, values.load(index, count - index) * factor, count - index)


def drop(values: Tensor, key: Tensor, threshold: int, scale: float) -> Tensor:
    values, count = values.contiguous(), values.numel()
    out = torch.empty_like(values)
    _drop(-(-count // _PIECE), _PIECE, Checked(out), values, shaped(key, 2), count, threshold, scale)
    return out
