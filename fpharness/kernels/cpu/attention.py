"""Multi-head attention for short sequences, forward and backward.

One work item is one head of one sentence. Sentences are short enough that the item's whole [T, S] score matrix stays in
the cache, so no tiling is needed. The kernel copies the operands into FP32 scratch matrices, and computes there. The
backward pass recomputes the attention weights.

Below, ``length`` is T, ``span`` is S and ``size`` is D, the head size.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.counting.counter import active_counter, dtype_name
from fpharness.kernels.cpu.jit.arithmetic import at_least, at_most, exp, fma, max_lanes, sum_lanes, transposed
from fpharness.kernels.cpu.jit.arrays import Array, lane_mask
from fpharness.kernels.cpu.jit.buffers import Checked, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel, Routine
from fpharness.kernels.cpu.jit.language import Value, Variable, ceil_div, lane_indices, loop, vectors, where
from fpharness.kernels.cpu.jit.target import LANES

LONGEST = 128  # the limit on T, S and D
_ROWS = 8


def _pitch(count: Value) -> Value:
    """Return the row stride of a scratch matrix. Its padding holds garbage, which never reaches a result."""
    return ceil_div(count, LANES) * LANES


def _matrix() -> Array:
    return Array.scratch(LONGEST * LONGEST)


@Routine
def _copy(out: Array, out_stride: Value, source: Array, stride: Value, rows: Value, width: Value, scale: Value) -> None:
    for row in loop(0, rows):
        for column, remaining in vectors(width):
            out.store(row * out_stride + column, source.load(row * stride + column, remaining) * scale, remaining)


@Routine
def _transpose(out: Array, source: Array, stride: Value, rows: Value, width: Value) -> None:
    for row in loop(0, rows, LANES):
        for column, remaining in vectors(width):
            square = [source.load(at_most(row + i, rows - 1) * stride + column, remaining) for i in range(LANES)]
            for i, vector in enumerate(transposed(square)):
                out.store((column + i) * _pitch(rows) + row, vector)


@Routine
def _matmul(
    out: Array, a: Array, row_stride: Value, step: Value, b: Array, rows: Value, depth: Value, width: Value
) -> None:
    """Multiply ``a`` [rows, depth] by ``b`` [depth, width]. Swapping the two strides of ``a`` transposes it."""
    pitch = _pitch(width)
    for row in loop(0, rows, _ROWS):
        for column in loop(0, width, LANES):
            sums, lines = [Variable(0) for _ in range(_ROWS)], [a + (row + i) * row_stride for i in range(_ROWS)]
            for k in loop(0, depth):
                vector = b.load(k * pitch + column)
                for line, part in zip(lines, sums, strict=True):
                    part.value = fma(line[k * step], vector, part.value)
            for i, part in enumerate(sums):
                out.store((row + i) * pitch + column, part.value)


def softmax(scores: Array, count: Value) -> None:
    """Apply softmax in place, to a row padded with -inf. As in torch's attention, a fully masked row gets zeros."""
    maxima, exp_sums = Variable(torch.finfo(torch.float32).min), Variable(0)
    for column in loop(0, count, LANES):
        maxima.value = at_least(maxima.value, scores.load(column))
    maximum = max_lanes(maxima.value)
    for column in loop(0, count, LANES):
        scores.store(column, value := exp(scores.load(column) - maximum))
        exp_sums.value += value
    factor = 1 / at_least(sum_lanes(exp_sums.value), 1)
    for column in loop(0, count, LANES):
        scores.store(column, scores.load(column) * factor)


@Routine
def _masked_softmax(
    scores: Array, padding: Array | None, bias: Array | None, length: Value, span: Value, causal: bool
) -> None:
    for query in loop(0, length):
        row = scores + query * _pitch(span)
        for key, remaining in vectors(span):
            visible = lane_mask(remaining)
            visible = visible if padding is None else visible & padding.load(key, remaining).equals(0)
            visible = visible & (lane_indices() + key <= query) if causal else visible
            score = row.load(key) if bias is None else row.load(key) + bias.load(query * span + key, remaining)
            row.store(key, where(visible, score, -math.inf))
        softmax(row, span)


def _apply_dropout(out: Array, weights: Array, mask: Array | None, length: Value, span: Value) -> Array:
    if mask is None:
        return weights
    for query in loop(0, length):
        for key, remaining in vectors(span):
            place = query * _pitch(span) + key
            out.store(place, weights.load(place) * mask.load(query * span + key, remaining))
    return out


@Kernel
def _attend(
    item: Value,
    queries: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    mask: Array | None,
    padding: Array | None,
    outputs: Array,  # in the backward pass, this holds the outputs' gradient
    d_queries: Array | None,
    d_keys: Array | None,
    d_values: Array | None,
    d_bias: Array | None,
    heads: Value,
    size: Value,
    length: Value,
    span: Value,
    scale: Value,
    causal: bool,
) -> None:
    sentence, stride, d_pitch, s_pitch = item // heads, heads * size, _pitch(size), _pitch(span)
    at_queries, at_keys = (sentence * count * stride + item % heads * size for count in (length, span))
    one = scale / scale
    scaled_q, operand, weights, result = (_matrix() for _ in range(4))
    bias, mask, d_bias = (each and each + item * length * span for each in (bias, mask, d_bias))
    _copy(scaled_q, d_pitch, queries + at_queries, stride, length, size, scale)
    _transpose(operand, keys + at_keys, stride, span, size)
    _matmul(weights, scaled_q, d_pitch, 1, operand, length, size, span)  # scores = (scale Q) K^T
    _masked_softmax(weights, padding and padding + sentence * span, bias, length, span, causal)
    if d_queries is None or d_keys is None or d_values is None:  # the forward pass
        _copy(operand, d_pitch, values + at_keys, stride, span, size, one)
        _matmul(result, _apply_dropout(weights, weights, mask, length, span), s_pitch, 1, operand, length, span, size)
        _copy(outputs + at_queries, stride, result, d_pitch, length, size, one)
        return

    grad_output, d_scores = _matrix(), _matrix()
    _copy(grad_output, d_pitch, outputs + at_queries, stride, length, size, one)
    _matmul(result, _apply_dropout(d_scores, weights, mask, length, span), 1, s_pitch, grad_output, span, length, size)
    _copy(d_values + at_keys, stride, result, d_pitch, span, size, one)  # dV = weights^T dO
    _transpose(operand, values + at_keys, stride, span, size)
    _matmul(d_scores, grad_output, d_pitch, 1, operand, length, size, span)  # d_weights = dO V^T
    _apply_dropout(d_scores, d_scores, mask, length, span)
    for row in loop(0, length * s_pitch, s_pitch):  # backpropagate through the softmax
        mean = Variable(0)
        for place in loop(row, row + span, LANES):
            mean.value = fma(weights.load(place), d_scores.load(place), mean.value)
        center = sum_lanes(mean.value)
        for place in loop(row, row + span, LANES):
            d_scores.store(place, weights.load(place) * (d_scores.load(place) - center))
    if d_bias is not None:
        _copy(d_bias, span, d_scores, s_pitch, length, span, one)
    _matmul(result, d_scores, 1, s_pitch, scaled_q, span, length, size)  # dK = d_scores^T (scale Q)
    _copy(d_keys + at_keys, stride, result, d_pitch, span, size, one)
    _copy(operand, d_pitch, keys + at_keys, stride, span, size, one)
    _matmul(result, d_scores, s_pitch, 1, operand, length, span, size)  # dQ = scale d_scores K
    _copy(d_queries + at_queries, stride, result, d_pitch, length, size, scale)


def head_size(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"A width of {width} cannot be split into {heads} heads")
    return width // heads


class Form(NamedTuple):
    heads: int
    causal: bool
    scale: float


def attend(operands: Sequence[Any], form: Form, grad_output: Tensor | None = None) -> list[Any]:
    """Return [outputs] or, given ``grad_output``, the gradients of the queries, keys, values and bias.

    The operands are queries [B, T, H], keys and values [B, S, H], and three that may be None: a bias on the scores and
    a scaled dropout mask, both [B, heads, T, S], and padding [B, S].
    """
    queries, keys, values, bias, mask, padding = operands
    (batch, length, width), span, heads = queries.shape, keys.shape[1], form.heads
    size = head_size(width, heads)
    if max(length, span, size) > LONGEST:
        raise ValueError(f"The kernel takes sequence lengths and head sizes of at most {LONGEST}")
    inputs = [queries.contiguous(), *(require_shape(operand, batch, span, width) for operand in (keys, values))]
    inputs += [each if each is None else require_shape(each, batch, heads, length, span) for each in (bias, mask)]
    if grad_output is None:
        results: list[Any] = [torch.empty_like(inputs[0])]
        arrays: list[Any] = [Checked(results[0]), None, None, None, None]
    else:
        results = [each if each is None else torch.empty_like(each) for each in inputs[:4]]
        gradients = [each if each is None else Checked(each) for each in results]
        arrays = [require_shape(grad_output, batch, length, width), *gradients]
    padding = None if padding is None else padding.bool().expand(batch, span).contiguous()
    sizes = (heads, size, length, span, float(form.scale))
    if counter := active_counter():
        counter.add(dtype_name(queries), (4 if grad_output is None else 8) * queries.numel() * span)
    _attend(batch * heads, 4 * (length + span) * size, *inputs, padding, *arrays, *sizes, form.causal)
    return results
