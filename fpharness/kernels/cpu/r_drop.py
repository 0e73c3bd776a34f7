"""The KL divergences of R-Drop's loss, and the gradient of the whole loss.

The logits are [2N, V]. Rows i and N + i are the same token under two dropout masks, and their softmaxes are p and q.
"""

from collections.abc import Iterator

from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import exp, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array, lane_mask
from fpharness.kernels.cpu.jit.buffers import require_indices, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, Variable, lane_indices, vectors, where


def _probabilities(
    logits: Array, logsumexp: Array, rows: tuple[Value, Value], width: Value
) -> Iterator[tuple[Value, Value, Value, list[Value]]]:
    """Loop over a pair of rows like ``vectors``, and also yield log p - log q and [p, q]."""
    for column, remaining in vectors(width):
        logs = [logits.load(row * width + column, remaining) - logsumexp[row] for row in rows]
        yield column, remaining, logs[0] - logs[1], [where(lane_mask(remaining), exp(each), 0) for each in logs]


@Kernel
def _divergences(row: Value, out: Array, logits: Array, logsumexp: Array, pairs: Value, width: Value) -> None:
    kl_pq, kl_qp = Variable(0), Variable(0)
    for _, _, log_ratio, (p, q) in _probabilities(logits, logsumexp, (row, row + pairs), width):
        kl_pq.value, kl_qp.value = kl_pq.value + p * log_ratio, kl_qp.value - q * log_ratio
    out[row], out[row + pairs] = sum_lanes(kl_pq.value), sum_lanes(kl_qp.value)


@Kernel
def _gradient(
    row: Value,
    out: Array,
    logits: Array,
    logsumexp: Array,
    divergences: Array,
    labels: Array,
    grad_output: Array,
    pairs: Value,
    width: Value,
) -> None:
    rows = row, row + pairs
    d_likelihood, d_smoothing, d_kl = grad_output[0], grad_output[1], grad_output[2] * 0.5
    uniform = d_smoothing / width.to("float")
    for column, remaining, log_ratio, (p, q) in _probabilities(logits, logsumexp, rows, width):
        for own, p_own, p_other, own_ratio in zip(rows, (p, q), (q, p), (log_ratio, 0 - log_ratio), strict=True):
            from_kl = (p_own * (own_ratio - divergences[own]) + (p_own - p_other)) * d_kl
            value = from_kl + p_own * (d_likelihood + d_smoothing)
            at_label = lane_indices().equals(labels[own] - column)
            out.store(own * width + column, where(at_label, value - uniform - d_likelihood, value - uniform), remaining)


def divergences(logits: Tensor, logsumexp: Tensor) -> Tensor:
    """Return [2N]: KL(p || q) for the first N rows, and KL(q || p) for the others."""
    height, width = logits.shape
    out, pairs = logsumexp.new_empty(height), height // 2
    _divergences(pairs, 2 * width, out, logits.contiguous(), require_shape(logsumexp, height), pairs, width)
    return out


def gradient(logits: Tensor, logsumexp: Tensor, divergences: Tensor, labels: Tensor, grad_output: Tensor) -> Tensor:
    """Return the logits' gradient, given those of the likelihood, smoothing and divergence terms."""
    height, width = logits.shape
    out, pairs = logits.new_empty(height, width), height // 2
    labels = require_indices(labels, width, height)
    by_row = require_shape(logsumexp, height), require_shape(divergences, height), labels
    _gradient(pairs, 2 * width, out, logits.contiguous(), *by_row, require_shape(grad_output, 3), pairs, width)
    return out
