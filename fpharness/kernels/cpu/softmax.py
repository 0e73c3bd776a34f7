"""Label-smoothed cross-entropy over a large vocabulary, without storing the softmax.

The forward pass reduces each row of logits to three statistics, from which the backward pass recomputes probabilities.
"""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_least, exp, max_lanes, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array, lane_mask
from fpharness.kernels.cpu.jit.buffers import require_indices, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, vectors, where


def row_statistics(row: Array, width: Value) -> tuple[Value, Value, Value]:
    maxima, exp_sums, sums = Variable(-math.inf), Variable(0), Variable(0)
    for column, remaining in vectors(width):
        values = row.load(column, remaining)
        running_max = at_least(maxima.value, where(lane_mask(remaining), values, -math.inf))
        maxima.value, sums.value = running_max, sums.value + values
    maximum = max_lanes(maxima.value)
    for column, remaining in vectors(width):
        exp_sums.value += where(lane_mask(remaining), exp(row.load(column, remaining) - maximum), 0)
    return maximum, sum_lanes(exp_sums.value), sum_lanes(sums.value)


@Kernel
def _statistics(row: Value, out: Array, logits: Array, width: Value) -> None:
    for index, value in enumerate(row_statistics(logits + row * width, width)):
        out[row * 3 + index] = value


@Kernel
def _gradient(
    row: Value, out: Array, logits: Array, statistics: Array, labels: Array, grad_output: Array, width: Value
) -> None:
    maximum, d_likelihood, d_smoothing = statistics[row * 3], grad_output[0], grad_output[1]
    factor, uniform = (d_likelihood + d_smoothing) / statistics[row * 3 + 1], d_smoothing / width.to("float")
    out, logits = out + row * width, logits + row * width
    for column, remaining in vectors(width):
        out.store(column, exp(logits.load(column, remaining) - maximum) * factor - uniform, remaining)
    out[labels[row]] = exp(logits[labels[row]] - maximum) * factor - uniform - d_likelihood


def statistics(logits: Tensor) -> Tensor:
    """Return [rows, 3]: the largest logit, the sum of exp(logit - largest), and the sum of the logits."""
    height, width = logits.shape
    out = logits.new_empty(height, 3, dtype=torch.float32)
    _statistics(height, width, out, logits.contiguous(), width)
    return out


def gradient(logits: Tensor, statistics: Tensor, labels: Tensor, grad_output: Tensor, reuse: Tensor | None) -> Tensor:
    """Return the logits' gradient, given those of the likelihood and smoothing terms. It may overwrite ``reuse``."""
    height, width = logits.shape
    logits = logits.contiguous()
    out = torch.empty_like(logits) if reuse is None else require_shape(reuse[:height], height, width)
    statistics, labels = require_shape(statistics, height, 3), require_indices(labels, width, height)
    _gradient(height, width, out, logits, statistics, labels, require_shape(grad_output, 2), width)
    return out
