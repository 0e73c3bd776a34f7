"""The norm of a gradient, without a widened copy."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most, fma, total
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, vectors

_PIECE = 4096


@Kernel
def _squares(piece: Value, out: Array, values: Array, count: Value) -> None:
    sums = Variable(0)
    for index, left in vectors(at_most(count - piece * _PIECE, _PIECE)):
        vector = values.load(piece * _PIECE + index, left)
        sums.value = fma(vector, vector, sums.value)
    out[piece] = total(sums.value)


def euclidean_norm(values: Tensor) -> Tensor:
    squares = values.new_empty(-(-values.numel() // _PIECE), dtype=torch.float32)
    _squares(len(squares), _PIECE, squares, values.contiguous(), values.numel())
    return squares.sum().sqrt_()
