"""R-Drop's divergence between two rows of logits x and y, whose softmaxes are p and q, and the loss's gradient."""

from collections.abc import Iterator

from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import exp, total
from fpharness.kernels.cpu.jit.arrays import Array, within
from fpharness.kernels.cpu.jit.buffers import indices, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, counting, vectors, where


def _both(
    logits: Array, normalisers: Array, rows: tuple[Value, Value], width: Value
) -> Iterator[tuple[Value, Value, Value, list[Value]]]:
    """Each column, how many are left, log p - log q, and p and q."""
    for column, left in vectors(width):
        logs = [logits.load(row * width + column, left) - normalisers[row] for row in rows]
        yield column, left, logs[0] - logs[1], [where(within(left), exp(each), 0) for each in logs]


@Kernel
def _divergences(row: Value, out: Array, logits: Array, normalisers: Array, count: Value, width: Value) -> None:
    forward, backward = Variable(0), Variable(0)
    for _, _, gap, (p, q) in _both(logits, normalisers, (row, row + count), width):
        forward.value, backward.value = forward.value + p * gap, backward.value - q * gap
    out[row], out[row + count] = total(forward.value), total(backward.value)


@Kernel
def _gradient(
    row: Value,
    out: Array,
    logits: Array,
    normalisers: Array,
    divergences: Array,
    labels: Array,
    grad_output: Array,
    count: Value,
    width: Value,
) -> None:
    rows, d_likelihood, d_smoothing, half = (row, row + count), grad_output[0], grad_output[1], grad_output[2] * 0.5
    share = d_smoothing / width.to("float")
    for column, left, gap, (p, q) in _both(logits, normalisers, rows, width):
        for own, mine, other, excess in zip(rows, (p, q), (q, p), (gap, 0 - gap), strict=True):
            value = (mine * (excess - divergences[own]) + (mine - other)) * half + mine * (d_likelihood + d_smoothing)
            at_label = counting().equals(labels[own] - column)
            out.store(own * width + column, where(at_label, value - share - d_likelihood, value - share), left)


def divergences(logits: Tensor, normalisers: Tensor) -> Tensor:
    """KL(p || q) for each row of the first half of ``logits``, and KL(q || p) for each of the second."""
    height, width = logits.shape
    out = normalisers.new_empty(height)
    _divergences(height // 2, 2 * width, out, logits.contiguous(), shaped(normalisers, height), height // 2, width)
    return out


def gradient(logits: Tensor, normalisers: Tensor, divergences: Tensor, labels: Tensor, grad_output: Tensor) -> Tensor:
    """``normalisers`` is the log of each row's sum of exponentials."""
    height, width = logits.shape
    out = logits.new_empty(height, width)
    by_row = shaped(normalisers, height), shaped(divergences, height), indices(labels, width, height)
    _gradient(height // 2, 2 * width, out, logits.contiguous(), *by_row, shaped(grad_output, 3), height // 2, width)
    return out
