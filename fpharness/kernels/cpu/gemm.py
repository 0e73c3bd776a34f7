"""The matrix product, blocked as by Goto and van de Geijn (2008), for shapes that change with every batch.

A library compiles a kernel for each shape, or leaves AMD's wide units idle, and wants half operands widened first. This
one widens as it packs, and scales, adds the bias and rounds as it writes. A row's result depends neither on the other
rows nor on the threads.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, readable
from fpharness.kernels.cpu.jit.compiler import TASK_COST, Kernel, Routine
from fpharness.kernels.cpu.jit.language import INDEX, WORDS, Value, Variable, as_type, loop, vectors, when
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.kernels.cpu.packing import (
    BLOCK_ROWS,
    BLOCK_WORDS,
    PANEL,
    left_strides,
    multiply_add,
    pack_left,
    pack_right,
    words_in,
)
from fpharness.kernels.cpu.sums import column_sums

_TILE_ROWS = 6  # by a panel's width, its sums fill three quarters of the registers
_BLOCK_COLUMNS = 256
_MOST_SLICES = 4
_PRODUCTS_A_VALUE = 32  # that take as long as an elementwise kernel takes for a value


class Factor(NamedTuple):
    """An operand: as a tensor and a number when a kernel is started, and as their stand-ins inside it."""

    values: Any
    stride: Any  # between its lines
    along: bool | None  # whether its lines lie along the summed axis; neither, if it is packed already


class Epilogue(NamedTuple):
    """What is applied to the sums as they are written."""

    row_scales: Any = None
    column_scales: Any = None
    bias: Any = None


class Cut(NamedTuple):
    """The product's shape, and how it is divided into parts for the threads and into blocks for the cache."""

    height: Any
    width: Any
    depth: Any
    part_height: Any
    part_width: Any
    block_words: Any


@Routine
def _strip(
    sums: Array,
    destination: Array,
    destination_stride: Value,
    left: Array,
    along: bool,
    panels: Array,
    panel_stride: Value,
    columns: Value,
    words: Value,
    rows: tuple[int, ...],
    unit: torch.dtype,
) -> None:
    """A few ``rows`` of a packed block times some panels, into ``sums`` [rows, _BLOCK_COLUMNS]."""
    starts, (row_stride, word_stride) = range(0, PANEL, LANES), left_strides(along)
    for column in loop(0, columns, PANEL):
        panel = panels + column // PANEL * panel_stride
        for row in rows:
            for start in range(0, PANEL, 64 // destination.dtype.itemsize):
                destination.prefetch(column + destination_stride * row + start)
        tile = {(row, start): Variable(panel.load(start).bits_as("float")) for row in rows for start in starts}
        for word in loop(0, words):
            right = {start: panel.load((word + 1) * PANEL + start) for start in starts}
            if not along:  # each word is in another line of the cache
                left.prefetch((word + 8) * word_stride + _TILE_ROWS // 2, level=1)
            for row in rows:
                factor = as_type((left + word * word_stride)[row_stride * row], WORDS)
                for start in starts:
                    tile[row, start].value = multiply_add(tile[row, start].value, factor, right[start], unit)
        for (row, start), part in tile.items():
            value = part.value.bits_as("i32").to("float") if unit == torch.int8 else part.value
            sums.store(column + (row * _BLOCK_COLUMNS + start), value)


@Routine
def _write(
    out: Array,
    earlier: Array | None,
    sums: Array,
    stride: Value,
    rows: Value,
    columns: Value,
    row_scales: Array | None = None,
    column_scales: Array | None = None,
    bias: Array | None = None,
) -> None:
    for row in loop(0, rows):
        for column, left in vectors(columns):
            value = sums.load(row * _BLOCK_COLUMNS + column)
            if earlier is not None:
                value = value + earlier.load(row * stride + column, left)
            if row_scales is not None:
                value = value * row_scales[row]
            if column_scales is not None:
                value = value * column_scales.load(column, left)
            if bias is not None:
                value = value + bias.load(column, left)
            out.store(row * stride + column, value, left)


@Routine
def multiply_part(
    part: Value,
    out: Array,
    partial: Array,
    left: Factor,
    right: Factor,
    epilogue: Epilogue,
    cut: Cut,
    adding: bool,
    unit: torch.dtype,
) -> None:
    """One thread's rectangle of the result. ``partial`` holds its sums between blocks of the summed axis."""
    height, width, depth, part_height, part_width, block_words = cut
    row_scales, column_scales, bias = epilogue
    parts_across = (width + part_width - 1) // part_width
    block_depth = block_words * (4 // unit.itemsize)
    top, edge = part // parts_across * part_height, part % parts_across * part_width
    bottom, end = at_most(top + part_height, height), at_most(edge + part_width, width)
    panel_size, blocks = (block_words + 1) * PANEL, (depth + block_depth - 1) // block_depth
    block, sums = Array.scratch(BLOCK_ROWS * BLOCK_WORDS, torch.int32), Array.scratch(_TILE_ROWS * _BLOCK_COLUMNS)
    for column in loop(edge, end, _BLOCK_COLUMNS):
        columns = at_most(end - column, _BLOCK_COLUMNS)
        for start in loop(0, depth, block_depth):
            length = at_most(depth - start, block_depth)
            if right.along is None:
                panels, spacing = right.values + (column // PANEL * blocks + start // block_depth) * panel_size, blocks
            else:
                panels, spacing = Array.scratch((BLOCK_WORDS + 1) * _BLOCK_COLUMNS, torch.int32), as_type(1, INDEX)
                for first in loop(0, columns, PANEL):
                    source = _corner(right, column + first, start)
                    panel = panels + first // PANEL * panel_size
                    pack_right(panel, source, right.stride, columns - first, length, right.along, unit)
            for block_top in loop(top, bottom, BLOCK_ROWS):
                block_rows = at_most(bottom - block_top, BLOCK_ROWS)
                source = _corner(left, block_top, start)
                pack_left(block, source, left.stride, block_rows, length, left.along, unit)
                for offset in loop(0, block_rows, _TILE_ROWS):
                    rows, row = at_most(block_rows - offset, _TILE_ROWS), block_top + offset
                    place, area = row * width + column, (sums, width, rows, columns)
                    operands = (block + offset * left_strides(left.along)[0], left.along, panels, panel_size * spacing)
                    for size in range(2, _TILE_ROWS + 1, 2):
                        with when((rows + (rows & 1)).equals(size)):
                            _strip(
                                sums,
                                partial + place,
                                width,
                                *operands,
                                columns,
                                words_in(length, unit),
                                tuple(range(size)),
                                unit,
                            )
                    scales = (row_scales and row_scales + row, column_scales and column_scales + column)
                    for earlier in (partial + place,) if adding else (None, partial + place):
                        applies = start >= 0 if adding else start.equals(0) if earlier is None else start > 0
                        with when(applies & (start + length < depth)):
                            _write(partial + place, earlier, *area)
                        with when(applies & (start + length).equals(depth)):
                            _write(out + place, earlier, *area, *scales, bias and bias + column)


@Kernel
def _multiply(part: Value, *arguments: Any) -> None:
    multiply_part(part, *arguments)


@Kernel
def _multiply_slices(
    item: Value, sums: Array, left: Factor, right: Factor, cut: Cut, whole_depth: Value, parts: Value, unit: torch.dtype
) -> None:
    """A part of one slice of the summed axis, along which neither operand lies. ``cut`` is that of a full slice."""
    number = item // parts
    out, start = sums + number * cut.height * cut.width, number * cut.depth
    left, right = (factor._replace(values=factor.values + start * factor.stride) for factor in (left, right))
    cut = cut._replace(depth=at_most(whole_depth - start, cut.depth))
    multiply_part(item % parts, out, out, left, right, Epilogue(), cut, False, unit)


def _corner(factor: Factor, line: Value, start: Value) -> Array:
    return factor.values + (line * factor.stride + start if factor.along else start * factor.stride + line)


@Kernel
def _pack(
    item: Value, packed: Array, right: Factor, width: Value, depth: Value, block_words: Value, unit: torch.dtype
) -> None:
    block_depth = block_words * (4 // unit.itemsize)
    blocks = (depth + block_depth - 1) // block_depth
    column, start = item // blocks * PANEL, item % blocks * block_depth
    source, length = _corner(right, column, start), at_most(depth - start, block_depth)
    pack_right(
        packed + item * (block_words + 1) * PANEL, source, right.stride, width - column, length, right.along, unit
    )


@dataclass(frozen=True)
class Packed:
    """A right operand that is ready for many products."""

    panels: Tensor
    shape: torch.Size
    unit: torch.dtype


def _ceiling(count: int, parts: int, multiple: int = 1) -> int:
    return -(-count // (parts * multiple)) * multiple


def _block_words(depth: int, unit: torch.dtype) -> int:
    words = words_in(depth, unit)
    return _ceiling(words, _ceiling(words, BLOCK_WORDS), LANES)


@lru_cache(maxsize=4096)
def division(height: int, width: int, depth: int, unit: torch.dtype, threads: int, packed: bool) -> tuple[int, Cut]:
    """The number of parts, and the cut. Each part packs what it needs itself."""
    parts = max(1, min(threads, height * width * depth // (_PRODUCTS_A_VALUE * TASK_COST)))
    sizes = [(_ceiling(height, down, 2), _ceiling(width, parts // down, PANEL)) for down in range(parts, 0, -1)]
    # Whole rows are preferred, since the next kernel shares its work out by rows.
    rows, columns = min(
        sizes, key=lambda s: (s[0] + (2 if packed else 12)) * (s[1] + 8) * (1 if s[1] >= width else 1.05)
    )
    cut = Cut(height, width, depth, rows, columns, _block_words(depth, unit))
    return _ceiling(height, rows) * _ceiling(width, columns), cut


def _lines(matrix: Tensor, summed_axis: int) -> Factor:
    """The matrix is copied if neither of its axes is contiguous."""
    matrix = readable(matrix)
    strides = matrix.stride()
    if strides[summed_axis] == 1:
        return Factor(Checked(matrix), strides[1 - summed_axis], True)
    if strides[1 - summed_axis] == 1:
        return Factor(Checked(matrix), strides[summed_axis], False)
    return _lines(matrix.clone(memory_format=torch.contiguous_format), summed_axis)


def _spread(values: Tensor | None, count: int) -> Tensor | None:
    if values is None or (values.numel() == count and values.is_contiguous()):
        return values
    return values.reshape(-1).expand(count).contiguous()


def pack(right: Tensor, unit: torch.dtype) -> Packed:
    depth, width = right.shape
    words = _block_words(depth, unit)
    count = _ceiling(width, PANEL) * _ceiling(words_in(depth, unit), words)
    panels = torch.empty(count, words + 1, PANEL, dtype=torch.int32, device="cpu")
    _pack(count, words * PANEL, Checked(panels), _lines(right, 0), width, depth, words, unit)
    return Packed(panels, right.shape, unit)


def matmul(
    left: Tensor,
    right: Tensor | Packed,
    unit: torch.dtype,
    result: torch.dtype | Tensor,
    bias: Tensor | None = None,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
) -> Tensor:
    """``left @ right``, times the scales, plus ``bias``: in the type ``result``, or added to that FP32 matrix.

    Unless ``unit`` is FP32, both operands have that type.
    """
    (height, depth), width = left.shape, right.shape[1]
    threads = torch.get_num_threads()
    adding = isinstance(result, Tensor)
    out = result if isinstance(result, Tensor) else left.new_empty((height, width), dtype=result)
    if right.shape[0] != depth or (adding and (out.shape != (height, width) or not out.is_contiguous())):
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied")
    first = _lines(left, 1)
    second = Factor(right.panels, 0, None) if isinstance(right, Packed) else _lines(right, 0)
    plain = bias is None and row_scales is None and column_scales is None and not adding
    if plain and first.along is second.along is False and depth >= 2 * _MOST_SLICES * max(height, width):
        # A small weight's gradient. Each thread sums over its own rows of the batch, which its cache holds.
        slice_depth = _ceiling(depth, _MOST_SLICES, 2)
        sums = out.new_empty((_ceiling(depth, slice_depth), height * width), dtype=torch.float32)
        parts, cut = division(height, width, slice_depth, unit, _ceiling(threads, _MOST_SLICES), False)
        cost = height * width * slice_depth // (_PRODUCTS_A_VALUE * parts)
        _multiply_slices(len(sums) * parts, cost, Checked(sums), first, second, cut, depth, parts, unit)
        return column_sums(sums, out.dtype).view(height, width)
    parts, cut = division(height, width, depth, unit, threads, second.along is None)
    one_block = words_in(depth, unit) <= cut.block_words
    partial = out if one_block or out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    epilogue = Epilogue(_spread(row_scales, height), _spread(column_scales, width), _spread(bias, width))
    results = (out, partial) if adding else (Checked(out), Checked(partial))
    _multiply(parts, TASK_COST, *results, first, second, epilogue, cut, adding, unit)
    return out
