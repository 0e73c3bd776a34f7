"""The L2 norm of a gradient, accumulated in FP32 without making an FP32 copy."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most, fma, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, ceil_div, vectors

_CHUNK = 4096


@Kernel
def _squares(chunk: Value, out: Array, values: Array, count: Value) -> None:
    sums = Variable(0)
    for index, remaining in vectors(at_most(count - chunk * _CHUNK, _CHUNK)):
        vector = values.load(chunk * _CHUNK + index, remaining)
        sums.value = fma(vector, vector, sums.value)
    out[chunk] = sum_lanes(sums.value)


def euclidean_norm(values: Tensor) -> Tensor:
    squares = values.new_empty(ceil_div(values.numel(), _CHUNK), dtype=torch.float32)
    _squares(len(squares), _CHUNK, squares, values.contiguous(), values.numel())
    return squares.sum().sqrt_()
