"""Scaling a matrix in groups and rounding it to a narrow format, to the same bits as ``numerics/scaling.py``."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import across, at_least, at_most, floor
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked
from fpharness.kernels.cpu.jit.compiler import Kernel, Program, Team
from fpharness.kernels.cpu.jit.language import FLOATS, WORDS, Value, Variable, as_type, loop, vectors, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.formats import E4M3, FLOAT32, Format
from fpharness.numerics.modes import Scaling
from fpharness.numerics.operands import Operand
from fpharness.numerics.scaling import ROTATION_SIGNS, carrier_of

_BAND = 16  # rows whose peaks are found together


@dataclass(frozen=True)
class Quantizer:
    element: Format
    scaling: Scaling
    by_row: bool = False
    square: bool = False
    axis: int = 1

    @property
    def block(self) -> tuple[int, int] | None:
        """The rows and columns of a group, if it has a fixed size."""
        if not isinstance(size := self.scaling.group, int):
            return None
        return size if self.square or not self.axis else 1, size if self.square or self.axis else 1

    @property
    def spans_rows(self) -> bool:
        """Whether there is one scale for the whole matrix."""
        return not self.by_row and (self.scaling.group == "tensor" or self.scaling.rule == "e4m3")

    @property
    def has_scales(self) -> bool:
        """Besides those that the elements hold."""
        return self.block is None or self.scaling.rule == "e4m3"


def _magnitude(values: Value) -> Value:
    """As an integer, so that a NaN counts as the largest."""
    return values.bits_as("i32") & 0x7FFFFFFF


def _power_at_most(values: Value) -> Value:
    return (values.bits_as("i32") & 0x7F800000).bits_as("float")


def _rounded(values: Value, element: Format, noise: Value | None = None) -> Value:
    values = at_most(at_least(values, -element.largest), element.largest)
    power, eps = as_type(element.smallest_normal, values.type), 2.0**-element.mantissa_bits
    if element.largest > element.smallest_normal:  # or else it is evenly spaced
        power = at_least(_power_at_most(values), power)
    if noise is not None:
        return floor(values / (power * eps) + noise) * (power * eps)
    rounder = power * (eps * 1.5 * 2**23)  # the sum's last bit is worth one step of the format
    return values + rounder - rounder


def _scale(peak: Value, element: Format, rule: str, outer: Value | None = None) -> Value:
    """For ``e4m3``, without the ``outer`` one."""
    scale = peak / element.largest
    if outer is not None:
        return _rounded(at_least(scale / outer, E4M3.smallest_normal), E4M3)
    if rule == "power of two":
        lower = _power_at_most(scale)
        scale = where(lower < scale, lower * 2, lower)
    elif rule == "ocp":
        scale = _power_at_most(peak) / 2.0**element.largest_exponent
    return at_least(scale, FLOAT32.smallest_normal)


def _row_peak(row: Array, width: Value) -> Value:
    peaks = Variable(0, WORDS)
    for column, left in vectors(width):
        peaks.value = at_least(peaks.value, _magnitude(row.load(column, left)))
    return across(at_least, peaks.value).bits_as("float")


def _outer_scale(peak: Value, how: Quantizer) -> Value:
    if how.block is None:
        return _scale(peak, how.element, how.scaling.rule)
    return at_least(peak / how.element.largest / E4M3.largest, FLOAT32.smallest_normal / E4M3.smallest_normal)


def _round_line(out: Array, values: Array, scales: Array | Value, width: Value, element: Format) -> None:
    for column, left in vectors(width):
        scale = scales.load(column, left) if isinstance(scales, Array) else scales
        result = _rounded(values.load(column, left) / scale, element)
        out.store(column, where(result.equals(result), result, 0) if out.dtype == torch.int8 else result, left)


def _round_band(
    out: Array,
    values: Array,
    stride: Value,
    outer: Value | None,
    key: Array | None,
    rows: Any,
    width: Value,
    how: Quantizer,
) -> None:
    """The blocks in one band of ``rows``. With a single column to a block, each lane has a scale of its own."""
    assert how.block is not None
    size = how.block[1]
    step, pitch = max(size, LANES), (width + size - 1) // size * size  # the noise is drawn for whole groups
    for first in loop(0, width, step):
        columns, peaks = [first + start for start in range(0, step, LANES)], Variable(0, WORDS)
        for row in loop(*rows) if how.block[0] > 1 else rows[:1]:
            for column in columns:
                peaks.value = at_least(peaks.value, _magnitude(values.load(row * stride + column, width - column)))
        peak = peaks.value if size == 1 else across(at_least, peaks.value)
        scale = _scale(peak.bits_as("float"), how.element, how.scaling.rule, outer)
        factor = as_type(1 / scale if outer is None else at_least(scale * outer, FLOAT32.smallest_normal), FLOATS)
        for row in loop(*rows) if how.block[0] > 1 else rows[:1]:
            for column in columns:
                wide, noise = values.load(row * stride + column, width - column), None
                if key is not None:
                    bits = hashed_int16(row * pitch + column, key[0], key[1], maybe_odd=size == 1)
                    noise = (bits.to("float") + 32768.5) * 2.0**-16
                result = _rounded(wide * factor if outer is None else wide / factor, how.element, noise) * scale
                out.store(row * width + column, result, width - column)


def quantize_rows(
    team: Team,
    out: Array,
    scales: Array,
    peaks: Array,
    values: Array,
    stride: Value,
    padding: Array | None,
    key: Array | None,
    height: Value,
    width: Value,
    how: Quantizer,
) -> Array | None:
    """For any scale but a column's. It gives ``scales``, one for each band, if there are any."""
    rows, scale = how.block[0] if how.block else 1, None
    if how.spans_rows:
        for row in team.share(height):
            peak = _row_peak(values + row * stride, width)
            peaks[row] = peak if padding is None else where(padding[row].equals(0), peak, 0)
        scale = _outer_scale(_row_peak(peaks, height), how)
    for band in team.share((height + rows - 1) // rows):
        if how.has_scales:
            scale = scale if how.spans_rows else _outer_scale(_row_peak(values + band * stride, width), how)
            assert scale is not None
            scales[band] = scale
        if scale is not None and how.block is None:
            _round_line(out + band * width, values + band * stride, scale, width, how.element)
        else:
            _round_band(out, values, stride, scale, key, (band * rows, at_most((band + 1) * rows, height)), width, how)
    return scales if how.has_scales else None


@Program
def _narrow(team: Team, *arguments: Any) -> None:
    quantize_rows(team, *arguments)


@Program
def _narrow_columns(
    team: Team, out: Array, scales: Array, peaks: Array, values: Array, height: Value, width: Value, how: Quantizer
) -> None:
    bands = (height + _BAND - 1) // _BAND
    for band in team.share(bands):
        for column, left in vectors(width):
            peak = Variable(0, WORDS)
            for row in loop(band * _BAND, at_most((band + 1) * _BAND, height)):
                peak.value = at_least(peak.value, _magnitude(values.load(row * width + column, left)))
            peaks.store(band * width + column, peak.value.bits_as("float"), left)
    for strip in team.share((width + LANES - 1) // LANES):
        column, peak = strip * LANES, Variable(0, WORDS)
        for band in loop(0, bands):
            peak.value = at_least(peak.value, _magnitude(peaks.load(band * width + column, width - column)))
        scales.store(column, _outer_scale(peak.value.bits_as("float"), how), width - column)
    for row in team.share(height, wait=False):
        _round_line(out + row * width, values + row * width, scales, width, how.element)


def scaled(values: Tensor, how: Quantizer, key: Tensor | None) -> Operand:
    """``key`` draws the noise of a stochastic rounding, in groups of a fixed size."""
    values, (height, width), cost = values.contiguous(), values.shape, 4 * values.numel()
    out = torch.empty_like(values, dtype=carrier_of(how.element, how.scaling))
    new = partial(values.new_empty, dtype=torch.float32)
    if how.scaling.group == "axis" and not how.axis:
        scales = new((1, width))
        peaks = new(-(-height // _BAND) * width)
        _narrow_columns(cost, *map(Checked, (out, scales, peaks)), values, height, width, how)
    else:
        scales = new((height, 1))
        peaks = new(height) if how.spans_rows else scales
        _narrow(cost, *map(Checked, (out, scales, peaks)), values, width, None, key, height, width, how)
        scales = scales[:1] if how.spans_rows else scales
    return Operand(out, scales if how.has_scales else None, None if how.block else how.element)


@Kernel
def _narrow_by_amax(row: Value, out: Array, values: Array, scales: Array, width: Value, element: Format) -> None:
    _round_line(out + row * width, values + row * width, scales[0], width, element)


def scaled_by(amax: Tensor, values: Tensor, element: Format) -> Operand:
    """With one scale, from a largest magnitude that is given."""
    values, (height, width) = values.contiguous(), values.shape
    out, scale = torch.empty_like(values, dtype=torch.bfloat16), (amax / element.largest).view(1, 1)
    _narrow_by_amax(height, 4 * width, Checked(out), values, scale.clamp_(min=FLOAT32.smallest_normal), width, element)
    return Operand(out, scale, element)


@Kernel
def _rotate(band: Value, out: Array, values: Array, height: Value, width: Value) -> None:
    size = len(ROTATION_SIGNS)
    for column, left in vectors(width):
        places = [(band * size + row) * width + column for row in range(size)]
        rows = [
            values.load(place, where(band * size + row < height, left, 0)) * (sign / size**0.5)
            for row, (place, sign) in enumerate(zip(places, ROTATION_SIGNS, strict=True))
        ]
        for gap in (2**power for power in range(size.bit_length() - 1)):
            rows = [rows[row - gap] - rows[row] if row & gap else rows[row] + rows[row + gap] for row in range(size)]
        for place, vector in zip(places, rows, strict=True):
            out.store(place, vector, left)


def rotate(values: Tensor) -> Tensor:
    (height, width), size = values.shape, len(ROTATION_SIGNS)
    out = values.new_empty(-(-height // size) * size, width, dtype=torch.float32)
    _rotate(len(out) // size, 2 * size * width, Checked(out), values.contiguous(), height, width)
    return out
