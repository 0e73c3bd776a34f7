"""Layer normalisation, in FP32 between its operands and its results."""

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most, fma, sqrt, total
from fpharness.kernels.cpu.jit.arrays import Array, within
from fpharness.kernels.cpu.jit.buffers import Checked, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, loop, vectors, where

_ROWS = 64  # that add up their weights' gradients together


@Kernel
def _normalise(
    row: Value, out: Array, moments: Array, values: Array, weight: Array, bias: Array, width: Value, eps: Value
) -> None:
    values, sums, squares = values + row * width, Variable(0), Variable(0)
    for column, left in vectors(width):
        sums.value += values.load(column, left)
    mean = total(sums.value) / width.to("float")
    for column, left in vectors(width):
        centred = where(within(left), values.load(column, left) - mean, 0)
        squares.value = fma(centred, centred, squares.value)
    factor = 1 / sqrt(total(squares.value) / width.to("float") + eps)
    moments[2 * row], moments[2 * row + 1] = mean, factor
    for column, left in vectors(width):
        normal = (values.load(column, left) - mean) * factor
        out.store(row * width + column, fma(normal, weight.load(column, left), bias.load(column, left)), left)


@Kernel
def _normalise_back(
    block: Value,
    d_values: Array,
    parts: Array,
    grad_output: Array,
    moments: Array,
    values: Array,
    weight: Array,
    height: Value,
    width: Value,
) -> None:
    d_weight, d_bias = parts + block * 2 * width, parts + (block * 2 + 1) * width
    for row in loop(block * _ROWS, at_most((block + 1) * _ROWS, height)):
        start, mean, factor, plain, aligned = (
            row * width,
            moments[2 * row],
            moments[2 * row + 1],
            Variable(0),
            Variable(0),
        )
        for column, left in vectors(width):
            normal, d_out = (values.load(start + column, left) - mean) * factor, grad_output.load(start + column, left)
            d_normal = d_out * weight.load(column, left)
            plain.value, aligned.value = plain.value + d_normal, fma(d_normal, normal, aligned.value)
            d_weight.store(column, fma(d_out, normal, d_weight.load(column, left)), left)
            d_bias.store(column, d_out + d_bias.load(column, left), left)
        shift, slope = (total(part.value) / width.to("float") for part in (plain, aligned))
        for column, left in vectors(width):
            normal, d_out = (values.load(start + column, left) - mean) * factor, grad_output.load(start + column, left)
            d_values.store(start + column, (d_out * weight.load(column, left) - shift - normal * slope) * factor, left)


def normalise(values: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The outputs, and each row's mean and factor."""
    values, width = values.contiguous(), values.shape[-1]
    height = values.numel() // width
    out, moments = torch.empty_like(values, dtype=dtype), values.new_empty(height, 2, dtype=torch.float32)
    given = values, shaped(weight, width), shaped(bias, width)
    _normalise(height, 2 * width, Checked(out), Checked(moments), *given, width, eps)
    return out, moments


def normalise_back(grad_output: Tensor, moments: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the values, the weight and the bias."""
    values, width = values.contiguous(), values.shape[-1]
    height = values.numel() // width
    d_values, parts = torch.empty_like(values), moments.new_zeros(-(-height // _ROWS), 2, width)
    given = shaped(grad_output, *values.shape), shaped(moments, height, 2), values, shaped(weight, width)
    _normalise_back(parts.shape[0], 4 * _ROWS * width, Checked(d_values), Checked(parts), *given, height, width)
    return d_values, *parts.sum(0)
