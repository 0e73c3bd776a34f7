"""``values.sum(0)``, accumulated in FP32. It gives a bias's gradient, and adds up the slices of a split-K matmul."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, ceil_div, loop
from fpharness.kernels.cpu.jit.target import LANES

_COLUMNS, _ROWS = 4 * LANES, 128


@Kernel
def _add_up(item: Value, out: Array, values: Array, height: Value, width: Value) -> None:
    strips = ceil_div(width, _COLUMNS)
    band = item // strips
    sums = [(item % strips * _COLUMNS + start, Variable(0)) for start in range(0, _COLUMNS, LANES)]
    for row in loop(band * _ROWS, at_most((band + 1) * _ROWS, height)):
        for column, total in sums:
            total.value += values.load(row * width + column, width - column)
    for column, total in sums:
        out.store(band * width + column, total.value, width - column)


def column_sums(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum each band of rows, and then add up those sums, so that each thread reads rows that are in its own cache."""
    height, width = values.shape
    bands = ceil_div(height, _ROWS)
    out = values.new_empty((bands, width), dtype=torch.float32) if bands > 1 else values.new_empty(width, dtype=dtype)
    strips = ceil_div(width, _COLUMNS)
    _add_up(bands * strips, min(height, _ROWS) * _COLUMNS, Checked(out), values.contiguous(), height, width)
    return column_sums(out, dtype) if bands > 1 else out
