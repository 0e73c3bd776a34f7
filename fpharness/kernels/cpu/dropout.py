"""Dropout in one pass. The mask is a hash of a key and the position, so the backward pass can recompute it."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import FLOATS, Value, as_type, ceil_div, loop, where
from fpharness.kernels.cpu.jit.target import LANES

_CHUNK = 1024


@Kernel
def _drop(chunk: Value, out: Array, values: Array, key: Array, count: Value, threshold: Value, scale: Value) -> None:
    key_words = key[0], key[1]
    for index in loop(chunk * _CHUNK, at_most((chunk + 1) * _CHUNK, count), LANES):
        mask = where(hashed_int16(index, *key_words) >= threshold, as_type(scale, FLOATS), 0)
        out.store(index, values.load(index, count - index) * mask, count - index)


def drop(values: Tensor, key: Tensor, threshold: int, scale: float) -> Tensor:
    values, count = values.contiguous(), values.numel()
    out = torch.empty_like(values)
    _drop(ceil_div(count, _CHUNK), _CHUNK, Checked(out), values, require_shape(key, 2), count, threshold, scale)
    return out
