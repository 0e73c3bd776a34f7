"""Multi-head attention for sentences, which are so short that one head's whole work stays in the nearest cache.

Everything between the operands and the results is FP32. The backward pass computes the weights again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.counting.counter import active_counter, dtype_name
from fpharness.kernels.cpu.jit.arithmetic import across, at_least, at_most, exp, fma, total, transposed
from fpharness.kernels.cpu.jit.arrays import Array, within
from fpharness.kernels.cpu.jit.buffers import Checked, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel, Routine
from fpharness.kernels.cpu.jit.language import Value, Variable, counting, loop, vectors, where
from fpharness.kernels.cpu.jit.target import LANES

LONGEST = 128  # the most queries, keys, or values in a head
_ROWS = 8


def _pitch(count: Value) -> Value:
    return (count + LANES - 1) // LANES * LANES


def _matrix() -> Array:
    """Its rows are a whole number of vectors apart. What lies past its edges is computed with, and never used."""
    return Array.scratch(LONGEST * LONGEST)


@Routine
def _copy(out: Array, out_stride: Value, source: Array, stride: Value, rows: Value, width: Value, scale: Value) -> None:
    for row in loop(0, rows):
        for column, left in vectors(width):
            out.store(row * out_stride + column, source.load(row * stride + column, left) * scale, left)


@Routine
def _transpose(out: Array, source: Array, stride: Value, rows: Value, width: Value) -> None:
    for row in loop(0, rows, LANES):
        for column, left in vectors(width):
            square = [source.load(at_most(row + i, rows - 1) * stride + column, left) for i in range(LANES)]
            for i, vector in enumerate(transposed(square)):
                out.store((column + i) * _pitch(rows) + row, vector)


@Routine
def _product(
    out: Array, left: Array, row_stride: Value, step: Value, right: Array, rows: Value, depth: Value, width: Value
) -> None:
    pitch = _pitch(width)
    for row in loop(0, rows, _ROWS):
        for column in loop(0, width, LANES):
            sums, lines = [Variable(0) for _ in range(_ROWS)], [left + (row + i) * row_stride for i in range(_ROWS)]
            for k in loop(0, depth):
                vector = right.load(k * pitch + column)
                for line, part in zip(lines, sums, strict=True):
                    part.value = fma(line[k * step], vector, part.value)
            for i, part in enumerate(sums):
                out.store((row + i) * pitch + column, part.value)


def softmax(scores: Array, count: Value) -> None:
    """In place, for whole vectors. As in torch's attention, a row that is all masked gets zeros."""
    peaks, masses = Variable(torch.finfo(torch.float32).min), Variable(0)
    for column in loop(0, count, LANES):
        peaks.value = at_least(peaks.value, scores.load(column))
    peak = across(at_least, peaks.value)
    for column in loop(0, count, LANES):
        scores.store(column, mass := exp(scores.load(column) - peak))
        masses.value += mass
    factor = 1 / at_least(total(masses.value), 1)
    for column in loop(0, count, LANES):
        scores.store(column, scores.load(column) * factor)


@Routine
def _weights(
    scores: Array, padding: Array | None, bias: Array | None, length: Value, span: Value, causal: bool
) -> None:
    for query in loop(0, length):
        row = scores + query * _pitch(span)
        for key, left in vectors(span):
            visible = within(left) if padding is None else within(left) & padding.load(key, left).equals(0)
            visible = visible & (counting() + key <= query) if causal else visible
            score = row.load(key) if bias is None else row.load(key) + bias.load(query * span + key, left)
            row.store(key, where(visible, score, -math.inf))
        softmax(row, span)


def _dropped(out: Array, weights: Array, noise: Array | None, length: Value, span: Value) -> Array:
    if noise is None:
        return weights
    for query in loop(0, length):
        for key, left in vectors(span):
            place = query * _pitch(span) + key
            out.store(place, weights.load(place) * noise.load(query * span + key, left))
    return out


@Kernel
def _attend(
    item: Value,
    queries: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    noise: Array | None,
    padding: Array | None,
    outputs: Array,  # or, in the backward pass, their gradient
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
    sentence, stride, wide, long = item // heads, heads * size, _pitch(size), _pitch(span)
    at_queries, at_keys = (sentence * count * stride + item % heads * size for count in (length, span))
    one, scaled, other, weights, result = scale / scale, *(_matrix() for _ in range(4))
    bias, noise, d_bias = (each and each + item * length * span for each in (bias, noise, d_bias))
    _copy(scaled, wide, queries + at_queries, stride, length, size, scale)
    _transpose(other, keys + at_keys, stride, span, size)
    _product(weights, scaled, wide, 1, other, length, size, span)
    _weights(weights, padding and padding + sentence * span, bias, length, span, causal)
    if d_queries is None or d_keys is None or d_values is None:
        _copy(other, wide, values + at_keys, stride, span, size, one)
        _product(result, _dropped(weights, weights, noise, length, span), long, 1, other, length, span, size)
        _copy(outputs + at_queries, stride, result, wide, length, size, one)
        return

    grad_output, d_scores = _matrix(), _matrix()
    _copy(grad_output, wide, outputs + at_queries, stride, length, size, one)
    _product(result, _dropped(d_scores, weights, noise, length, span), 1, long, grad_output, span, length, size)
    _copy(d_values + at_keys, stride, result, wide, span, size, one)
    _transpose(other, values + at_keys, stride, span, size)
    _product(d_scores, grad_output, wide, 1, other, length, size, span)
    _dropped(d_scores, d_scores, noise, length, span)
    for row in loop(0, length * long, long):
        mean = Variable(0)
        for place in loop(row, row + span, LANES):
            mean.value = fma(weights.load(place), d_scores.load(place), mean.value)
        centre = total(mean.value)
        for place in loop(row, row + span, LANES):
            d_scores.store(place, weights.load(place) * (d_scores.load(place) - centre))
    if d_bias is not None:
        _copy(d_bias, span, d_scores, long, length, span, one)
    _product(result, d_scores, 1, long, scaled, span, length, size)
    _copy(d_keys + at_keys, stride, result, wide, span, size, one)
    _copy(other, wide, keys + at_keys, stride, span, size, one)
    _product(result, d_scores, long, 1, other, length, span, size)
    _copy(d_queries + at_queries, stride, result, wide, length, size, scale)


def head_size(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"A width of {width} cannot be split into {heads} heads")
    return width // heads


class Form(NamedTuple):
    heads: int
    causal: bool
    scale: float


def attend(operands: Sequence[Any], form: Form, grad_output: Tensor | None = None) -> list[Any]:
    """The outputs or, given their gradient, the gradients of the first four operands.

    These are the queries, keys and values, and then any bias of the scores, noise on the weights, and padding.
    """
    queries, keys, values, bias, noise, padding = operands
    (batch, length, width), span, heads = queries.shape, keys.shape[1], form.heads
    size = head_size(width, heads)
    if max(length, span, size) > LONGEST:
        raise ValueError(f"The kernel takes at most {LONGEST} queries, keys, or values in a head")
    given = [queries.contiguous(), *(shaped(operand, batch, span, width) for operand in (keys, values))]
    given += [each if each is None else shaped(each, batch, heads, length, span) for each in (bias, noise)]
    results = [each if each is None else torch.empty_like(each) for each in given[: 1 if grad_output is None else 4]]
    made = [each if each is None else Checked(each) for each in results]
    arrays = [*made, *[None] * 4] if grad_output is None else [shaped(grad_output, batch, length, width), *made]
    padding = None if padding is None else padding.bool().expand(batch, span).contiguous()
    sizes = (heads, size, length, span, float(form.scale))
    if counter := active_counter():
        counter.add(dtype_name(queries), (4 if grad_output is None else 8) * queries.numel() * span)
    _attend(batch * heads, 4 * (length + span) * size, *given, padding, *arrays, *sizes, form.causal)
    return results
