"""Fused quantization of a matrix. It gives the same bits as ``numerics/scaling.py``, which explains the scheme.

Quantizing takes two passes over a group of values: one finds its amax, the largest magnitude, and one divides by the
scale and rounds. The group is the whole matrix, a row, a column, or a *block* of fixed size. A block's scale is
multiplied back into its elements. Any other scale is returned, for the matmul to apply. NVFP4 has both kinds.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import as_uniform, hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import at_least, at_most, floor, floor_to_power_of_two, max_lanes
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked
from fpharness.kernels.cpu.jit.compiler import Kernel, Program, Team
from fpharness.kernels.cpu.jit.language import FLOATS, WORDS, Value, Variable, as_type, ceil_div, loop, vectors, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.formats import E4M3, FLOAT32, Format
from fpharness.numerics.operands import Operand
from fpharness.numerics.scaling import ROTATION_SIGNS, Quantizer

_BAND = 16  # for per-column scales, the rows that one work item reduces


def _abs_bits(values: Value) -> Value:
    """Return the bits of the absolute values. Compared as integers, a NaN is the largest, so it is not lost."""
    return values.bits_as("i32") & 0x7FFFFFFF


def _round(values: Value, element: Format, noise: Value | None = None) -> Value:
    values = at_most(at_least(values, -element.largest), element.largest)
    power, eps = as_type(element.smallest_normal, values.type), 2.0**-element.mantissa_bits
    if element.largest > element.smallest_normal:  # false for INT8, whose values are evenly spaced
        power = at_least(floor_to_power_of_two(values), power)
    if noise is not None:
        return floor(values / (power * eps) + noise) * (power * eps)
    rounder = power * (eps * 1.5 * 2**23)  # adding this makes FP32 round at the format's last bit
    return values + rounder - rounder


def _scale(amax: Value, element: Format, rule: str, outer: Value | None = None) -> Value:
    """Return a group's scale. Under an ``outer`` scale, return the E4M3 scale that is relative to it."""
    scale = amax / element.largest
    if outer is not None:
        return _round(at_least(scale / outer, E4M3.smallest_normal), E4M3)
    if rule == "power of two":
        lower = floor_to_power_of_two(scale)
        scale = where(lower < scale, lower * 2, lower)
    elif rule == "ocp":
        scale = floor_to_power_of_two(amax) / 2.0**element.largest_exponent
    return at_least(scale, FLOAT32.smallest_normal)


def _row_amax(row: Array, width: Value) -> Value:
    amaxes = Variable(0, WORDS)
    for column, remaining in vectors(width):
        amaxes.value = at_least(amaxes.value, _abs_bits(row.load(column, remaining)))
    return max_lanes(amaxes.value).bits_as("float")


def _outer_scale(amax: Value, spec: Quantizer) -> Value:
    if spec.block is None:
        return _scale(amax, spec.element, spec.scaling.rule)
    return at_least(amax / spec.element.largest / E4M3.largest, FLOAT32.smallest_normal / E4M3.smallest_normal)


def _quantize_row(out: Array, values: Array, scales: Array | Value, width: Value, element: Format) -> None:
    """Quantize with one scale, or one for each column. INT8 turns NaN into 0, but its scale stays non-finite."""
    for column, remaining in vectors(width):
        scale = scales.load(column, remaining) if isinstance(scales, Array) else scales
        result = _round(values.load(column, remaining) / scale, element)
        out.store(column, where(result.equals(result), result, 0) if out.dtype == torch.int8 else result, remaining)


def _quantize_blocks(
    out: Array,
    values: Array,
    stride: Value,
    outer: Value | None,
    key: Array | None,
    rows: tuple[Value, Value],
    width: Value,
    spec: Quantizer,
) -> None:
    """Quantize the blocks in ``range(*rows)``. If a block is one column wide, each lane has its own scale."""
    assert spec.block is not None
    size = spec.block[1]
    step, pitch = max(size, LANES), ceil_div(width, size) * size  # the reference pads rows before it draws noise
    for first in loop(0, width, step):
        columns, amaxes = [first + start for start in range(0, step, LANES)], Variable(0, WORDS)
        for row in loop(*rows) if spec.block[0] > 1 else rows[:1]:
            for column in columns:
                amaxes.value = at_least(amaxes.value, _abs_bits(values.load(row * stride + column, width - column)))
        amax = amaxes.value if size == 1 else max_lanes(amaxes.value)
        scale = _scale(amax.bits_as("float"), spec.element, spec.scaling.rule, outer)
        factor = as_type(1 / scale if outer is None else at_least(scale * outer, FLOAT32.smallest_normal), FLOATS)
        for row in loop(*rows) if spec.block[0] > 1 else rows[:1]:
            for column in columns:
                vector, noise = values.load(row * stride + column, width - column), None
                if key is not None:
                    noise = as_uniform(hashed_int16(row * pitch + column, key[0], key[1], maybe_odd=size == 1))
                result = _round(vector * factor if outer is None else vector / factor, spec.element, noise) * scale
                out.store(row * width + column, result, width - column)


def quantize_rows(
    team: Team,
    out: Array,
    scales: Array,
    amaxes: Array,
    values: Array,
    stride: Value,
    padding: Array | None,
    key: Array | None,
    height: Value,
    width: Value,
    spec: Quantizer,
) -> Array | None:
    """Quantize by tensor, row or block. Return ``scales``, with one entry for each row of blocks, or None if unused.

    Rows marked in ``padding`` do not count toward a global scale.
    """
    rows, scale = spec.block[0] if spec.block else 1, None
    if spec.has_global_scale:
        for row in team.parallel_for(height):
            amax = _row_amax(values + row * stride, width)
            amaxes[row] = amax if padding is None else where(padding[row].equals(0), amax, 0)
        scale = _outer_scale(_row_amax(amaxes, height), spec)
    for band in team.parallel_for(ceil_div(height, rows)):
        if spec.has_scales:
            scale = scale if spec.has_global_scale else _outer_scale(_row_amax(values + band * stride, width), spec)
            assert scale is not None
            scales[band] = scale
        if scale is not None and spec.block is None:
            _quantize_row(out + band * width, values + band * stride, scale, width, spec.element)
        else:
            bounds = band * rows, at_most((band + 1) * rows, height)
            _quantize_blocks(out, values, stride, scale, key, bounds, width, spec)
    return scales if spec.has_scales else None


@Program
def _quantize(team: Team, *arguments: Any) -> None:
    quantize_rows(team, *arguments)


@Program
def _quantize_columns(
    team: Team, out: Array, scales: Array, amaxes: Array, values: Array, height: Value, width: Value, spec: Quantizer
) -> None:
    bands = ceil_div(height, _BAND)
    for band in team.parallel_for(bands):
        for column, remaining in vectors(width):
            amax = Variable(0, WORDS)
            for row in loop(band * _BAND, at_most((band + 1) * _BAND, height)):
                amax.value = at_least(amax.value, _abs_bits(values.load(row * width + column, remaining)))
            amaxes.store(band * width + column, amax.value.bits_as("float"), remaining)
    for strip in team.parallel_for(ceil_div(width, LANES)):
        column, amax = strip * LANES, Variable(0, WORDS)
        for band in loop(0, bands):
            amax.value = at_least(amax.value, _abs_bits(amaxes.load(band * width + column, width - column)))
        scales.store(column, _outer_scale(amax.value.bits_as("float"), spec), width - column)
    for row in team.parallel_for(height, barrier=False):
        _quantize_row(out + row * width, values + row * width, scales, width, spec.element)


def scaled(values: Tensor, spec: Quantizer, key: Tensor | None) -> Operand:
    """Quantize a matrix. A ``key`` turns on stochastic rounding, which only block formats support."""
    values, (height, width), cost = values.contiguous(), values.shape, 4 * values.numel()
    out = torch.empty_like(values, dtype=spec.dtype)
    new = partial(values.new_empty, dtype=torch.float32)
    if spec.scaling.group == "axis" and not spec.axis:
        scales = new((1, width))
        amaxes = new(ceil_div(height, _BAND) * width)
        _quantize_columns(cost, *map(Checked, (out, scales, amaxes)), values, height, width, spec)
    else:
        scales = new((height, 1))
        amaxes = new(height) if spec.has_global_scale else scales
        _quantize(cost, *map(Checked, (out, scales, amaxes)), values, width, None, key, height, width, spec)
        scales = scales[:1] if spec.has_global_scale else scales
    return Operand(out, scales if spec.has_scales else None, None if spec.block else spec.element)


@Kernel
def _quantize_with_amax(row: Value, out: Array, values: Array, scales: Array, width: Value, element: Format) -> None:
    _quantize_row(out + row * width, values + row * width, scales[0], width, element)


def scaled_by(amax: Tensor, values: Tensor, element: Format) -> Operand:
    """Quantize with a single scale that comes from ``amax``, as delayed scaling does."""
    height, width = values.shape
    out = values.new_empty(height, width, dtype=torch.bfloat16)
    scale = (amax / element.largest).view(1, 1).clamp_(min=FLOAT32.smallest_normal)
    _quantize_with_amax(height, 4 * width, Checked(out), values.contiguous(), scale, width, element)
    return Operand(out, scale, element)


@Kernel
def _rotate(band: Value, out: Array, values: Array, height: Value, width: Value) -> None:
    size = len(ROTATION_SIGNS)
    for column, remaining in vectors(width):
        places = [(band * size + row) * width + column for row in range(size)]
        rows = [
            values.load(place, where(band * size + row < height, remaining, 0)) * (sign / size**0.5)
            for row, (place, sign) in enumerate(zip(places, ROTATION_SIGNS, strict=True))
        ]
        for gap in (2**power for power in range(size.bit_length() - 1)):  # the fast Hadamard transform's butterflies
            rows = [rows[row - gap] - rows[row] if row & gap else rows[row] + rows[row + gap] for row in range(size)]
        for place, vector in zip(places, rows, strict=True):
            out.store(place, vector, remaining)


def rotate(values: Tensor) -> Tensor:
    (height, width), size = values.shape, len(ROTATION_SIGNS)
    out = values.new_empty(ceil_div(height, size) * size, width, dtype=torch.float32)
    _rotate(len(out) // size, 2 * size * width, Checked(out), values.contiguous(), height, width)
    return out
