"""The softmax of a large vocabulary, which is never written out: a row's statistics, and the loss's gradient."""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import across, at_least, exp, total
from fpharness.kernels.cpu.jit.arrays import Array, within
from fpharness.kernels.cpu.jit.buffers import indices, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, vectors, where


def peak_and_mass(row: Array, width: Value) -> tuple[Value, Value, Value]:
    """The largest logit, the sum of e^(logit - that), and the sum of the logits."""
    peaks, masses, sums = Variable(-math.inf), Variable(0), Variable(0)
    for column, left in vectors(width):
        values = row.load(column, left)
        peaks.value, sums.value = at_least(peaks.value, where(within(left), values, -math.inf)), sums.value + values
    peak = across(at_least, peaks.value)
    for column, left in vectors(width):
        masses.value += where(within(left), exp(row.load(column, left) - peak), 0)
    return peak, total(masses.value), total(sums.value)


@Kernel
def _statistics(row: Value, out: Array, logits: Array, width: Value) -> None:
    for place, value in enumerate(peak_and_mass(logits + row * width, width)):
        out[row * 3 + place] = value


@Kernel
def _gradient(
    row: Value, out: Array, logits: Array, statistics: Array, labels: Array, grad_output: Array, width: Value
) -> None:
    peak, d_likelihood, d_smoothing = statistics[row * 3], grad_output[0], grad_output[1]
    factor, share = (d_likelihood + d_smoothing) / statistics[row * 3 + 1], d_smoothing / width.to("float")
    out, logits = out + row * width, logits + row * width
    for column, left in vectors(width):
        out.store(column, exp(logits.load(column, left) - peak) * factor - share, left)
    out[labels[row]] = exp(logits[labels[row]] - peak) * factor - share - d_likelihood


def statistics(logits: Tensor) -> Tensor:
    """``peak_and_mass`` for each row."""
    height, width = logits.shape
    out = logits.new_empty(height, 3, dtype=torch.float32)
    _statistics(height, width, out, logits.contiguous(), width)
    return out


def gradient(logits: Tensor, statistics: Tensor, labels: Tensor, grad_output: Tensor, spare: Tensor | None) -> Tensor:
    """``spare`` is an earlier result, no smaller, to write over."""
    logits, (height, width) = logits.contiguous(), logits.shape
    out = torch.empty_like(logits) if spare is None else shaped(spare[:height], height, width)
    given = logits, shaped(statistics, height, 3), indices(labels, width, height), shaped(grad_output, 2)
    _gradient(height, width, out, *given, width)
    return out
