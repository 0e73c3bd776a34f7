"""Fused quantization of a matrix. It gives the same bits as ``numerics/scaling.py``, which explains the scheme.

Quantizing takes two passes over a group of values: one finds its amax, the largest magnitude, and one divides by the
scale and rounds. The group is the whole matrix, a row, a column, or a *block* of fixed size. A block's scale is
multiplied back into its elements. Any other scale is returned, for the matmul to apply. NVFP4 has both kinds.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import as_uniform, hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import at_least, at_most, floor, floor_to_power_of_two, max_lanes, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked
from fpharness.kernels.cpu.jit.compiler import Kernel, Program, Team
from fpharness.kernels.cpu.jit.language import FLOATS, WORDS, Value, Variable, as_type, ceil_div, loop, vectors, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.formats import E4M3, FLOAT32, Format
from fpharness.numerics.operands import Operand
from fpharness.numerics.scaling import TIE_MARGIN, Quantizer

# With per-column scales, each work item finds the amaxes of this many rows.
_BAND = 16
_BLOCK_SIZES = range(16, 257, 16)  # a block must fill whole vectors, and its loop is unrolled


def supports(spec: Quantizer) -> bool:
    """Return True if the kernels can quantize like this. Otherwise only the reference can."""
    if spec.block is None:
        return spec.rounding == "nearest"
    return spec.scaling.group in _BLOCK_SIZES and spec.rounding != "eden"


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


def _scale(amax: Value, element: Format, rule: str) -> Value:
    scale = amax / element.largest
    if rule == "power of two":
        lower = floor_to_power_of_two(scale)
        scale = where(lower < scale, lower * 2, lower)
    elif rule == "ocp":
        scale = floor_to_power_of_two(amax) / 2.0**element.largest_exponent
    return at_least(scale, FLOAT32.smallest_normal)


def _divisor(inner: Value, outer: Value) -> Value:
    return as_type(at_least(inner * outer, FLOAT32.smallest_normal), FLOATS)


def _inner_scale(amax: Value, outer: Value, block: Callable[[], Iterator[Any]], spec: Quantizer) -> Value:
    """Return a block's E4M3 scale, which is relative to ``outer``. ``block`` is as in ``_quantize_blocks``."""

    def squared_error(inner: Value) -> Value:
        total, divisor = Variable(0, FLOATS), _divisor(inner, outer)
        for _, _, vector in block():
            error = _round(steps := vector / divisor, spec.element) - steps
            total.value = total.value + error * error
        return sum_lanes(total.value) * (inner * inner)

    exact = amax / spec.element.largest / outer
    six = _round(at_least(exact, E4M3.smallest_normal), E4M3)
    if spec.rounding != "four over six":
        return six
    four = _round(at_least(exact * 1.5, E4M3.smallest_normal), E4M3)
    return where(squared_error(four) < squared_error(six) * TIE_MARGIN, four, six)


def _row_amax(row: Array, width: Value) -> Value:
    amaxes = Variable(0, WORDS)
    for column, remaining in vectors(width):
        amaxes.value = at_least(amaxes.value, _abs_bits(row.load(column, remaining)))
    return max_lanes(amaxes.value).bits_as("float")


def _outer_scale(amax: Value, spec: Quantizer) -> Value:
    if spec.block is None:
        return _scale(amax, spec.element, spec.scaling.rule)
    return at_least(
        amax / spec.element.largest / spec.largest_inner_scale, FLOAT32.smallest_normal / E4M3.smallest_normal
    )


def _quantize_row(out: Array, values: Array, scales: Array | Value, width: Value, element: Format) -> None:
    """Quantize a row with one scale, or with a scale for each column.

    INT8 stores a NaN as 0. The overflow is not lost, because the scale is still not finite.
    """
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
    height, size = spec.block
    step, pitch = max(size, LANES), ceil_div(width, size) * size  # the reference pads rows before it draws noise

    def vectors_from(first: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yield the row, the column and the values of each vector in the block that starts at column ``first``."""
        for row in loop(*rows) if height > 1 else rows[:1]:
            for column in (first + start for start in range(0, step, LANES)):
                yield row, column, values.load(row * stride + column, width - column)

    for first in loop(0, width, step):
        block, amaxes = partial(vectors_from, first), Variable(0, WORDS)
        for _, _, vector in block():
            amaxes.value = at_least(amaxes.value, _abs_bits(vector))
        amax = (amaxes.value if size == 1 else max_lanes(amaxes.value)).bits_as("float")
        # The reciprocal of a power of two is exact, and multiplying by it is faster than dividing.
        by_reciprocal = spec.scaling.rule in ("power of two", "ocp")
        if outer is None:
            scale = _scale(amax, spec.element, spec.scaling.rule)
            factor = as_type(1 / scale if by_reciprocal else scale, FLOATS)
        else:
            scale = _inner_scale(amax, outer, block, spec)
            factor = _divisor(scale, outer)
        for row, column, vector in block():
            noise = None
            if key is not None:
                noise = as_uniform(hashed_int16(row * pitch + column, key[0], key[1], maybe_odd=size == 1))
            result = _round(vector * factor if by_reciprocal else vector / factor, spec.element, noise) * scale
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


def scaled_by(amax: Tensor, values: Tensor, spec: Quantizer) -> Operand:
    """Quantize with a single scale that comes from ``amax``, as delayed scaling does."""
    (height, width), element = values.shape, spec.element
    out = values.new_empty(height, width, dtype=spec.dtype)
    scale = (amax / element.largest).view(1, 1).clamp_(min=FLOAT32.smallest_normal)
    _quantize_with_amax(height, 4 * width, Checked(out), values.contiguous(), scale, width, element)
    return Operand(out, scale, element)


@Kernel
def _rotate(band: Value, out: Array, values: Array, factors: Array, height: Value, width: Value, group: range) -> None:
    size = len(group)  # a range is a compile-time constant, which an int is not
    for column, remaining in vectors(width):
        places = [(band * size + row) * width + column for row in range(size)]
        rows = [
            values.load(place, where(band * size + row < height, remaining, 0)) * factors[row]
            for row, place in enumerate(places)
        ]
        for gap in (2**power for power in range(size.bit_length() - 1)):  # the fast Hadamard transform's butterflies
            rows = [rows[row - gap] - rows[row] if row & gap else rows[row] + rows[row + gap] for row in range(size)]
        for place, vector in zip(places, rows, strict=True):
            out.store(place, vector, remaining)


def rotate(values: Tensor, signs: Tensor) -> Tensor:
    (height, width), size = values.shape, len(signs)
    out, factors = values.new_empty(ceil_div(height, size) * size, width, dtype=torch.float32), signs * size**-0.5
    _rotate(len(out) // size, 2 * size * width, Checked(out), values.contiguous(), factors, height, width, range(size))
    return out
