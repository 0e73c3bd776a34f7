"""Layer normalization over the last axis, forward and backward. All intermediate values are FP32."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most, fma, sqrt, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array, lane_mask
from fpharness.kernels.cpu.jit.buffers import Checked, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, ceil_div, loop, vectors, where

# The number of rows in each partial sum of the weight and bias gradients. It is fixed, so that results do not depend on
# the number of threads.
_ROWS = 64


@Kernel
def _forward(
    row: Value, out: Array, moments: Array, values: Array, weight: Array, bias: Array, width: Value, eps: Value
) -> None:
    values, sums, squares = values + row * width, Variable(0), Variable(0)
    for i, remaining in vectors(width):
        sums.value += values.load(i, remaining)
    mean = sum_lanes(sums.value) / width.to("float")
    for i, remaining in vectors(width):
        centered = where(lane_mask(remaining), values.load(i, remaining) - mean, 0)
        squares.value = fma(centered, centered, squares.value)
    rstd = 1 / sqrt(sum_lanes(squares.value) / width.to("float") + eps)
    moments[2 * row], moments[2 * row + 1] = mean, rstd
    for i, remaining in vectors(width):
        normal = (values.load(i, remaining) - mean) * rstd
        out.store(row * width + i, fma(normal, weight.load(i, remaining), bias.load(i, remaining)), remaining)


@Kernel
def _backward(
    block: Value,
    d_values: Array,
    partials: Array,
    grad_output: Array,
    moments: Array,
    values: Array,
    weight: Array,
    height: Value,
    width: Value,
) -> None:
    d_weight, d_bias = partials + block * 2 * width, partials + (block * 2 + 1) * width
    for row in loop(block * _ROWS, at_most((block + 1) * _ROWS, height)):
        start, mean, rstd = row * width, moments[2 * row], moments[2 * row + 1]
        d_sum, d_dot = Variable(0), Variable(0)  # the sums of d_normal and of d_normal * normal
        for i, remaining in vectors(width):
            normal = (values.load(start + i, remaining) - mean) * rstd
            d_out = grad_output.load(start + i, remaining)
            d_normal = d_out * weight.load(i, remaining)
            d_sum.value, d_dot.value = d_sum.value + d_normal, fma(d_normal, normal, d_dot.value)
            d_weight.store(i, fma(d_out, normal, d_weight.load(i, remaining)), remaining)
            d_bias.store(i, d_out + d_bias.load(i, remaining), remaining)
        shift, slope = (sum_lanes(part.value) / width.to("float") for part in (d_sum, d_dot))
        for i, remaining in vectors(width):
            normal = (values.load(start + i, remaining) - mean) * rstd
            d_out = grad_output.load(start + i, remaining)
            d_values.store(start + i, (d_out * weight.load(i, remaining) - shift - normal * slope) * rstd, remaining)


def forward(values: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the outputs in the weight's dtype, and [rows, 2] with each row's mean and 1 / standard deviation."""
    values, width = values.contiguous(), values.shape[-1]
    height = values.numel() // width
    out, moments = torch.empty_like(values, dtype=weight.dtype), values.new_empty(height, 2, dtype=torch.float32)
    inputs = values, require_shape(weight, width), require_shape(bias, width)
    _forward(height, 2 * width, Checked(out), Checked(moments), *inputs, width, eps)
    return out, moments


def backward(grad_output: Tensor, moments: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of the values, the weight and the bias."""
    values, width = values.contiguous(), values.shape[-1]
    height = values.numel() // width
    d_values, partials = torch.empty_like(values), moments.new_zeros(ceil_div(height, _ROWS), 2, width)
    grad_output = require_shape(grad_output, *values.shape)
    inputs = grad_output, require_shape(moments, height, 2), values, require_shape(weight, width)
    _backward(partials.shape[0], 4 * _ROWS * width, Checked(d_values), Checked(partials), *inputs, height, width)
    return d_values, *partials.sum(0)
