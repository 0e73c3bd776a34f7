"""The CPU matmul, [M, K] @ [K, N], blocked for the caches as in Goto and van de Geijn (2008).

The output is divided into rectangular *parts*, one for each thread. A thread walks over its part in *blocks* that fit
its cache, and first copies each block of the operands into scratch memory (see ``packing.py``). The microkernel then
accumulates one *tile*, of 6 rows by one panel of columns, in registers. Operands are upcast while they are packed.
The *epilogue* applies the scales and the bias, and rounds the result, while it writes the output. That saves extra
passes over memory.

We have our own matmul because shapes change with every batch. A library either compiles a kernel for each shape or
skips AVX-512 on AMD CPUs, and half-precision operands must be upcast for it first. In our matmul, a row of the result
depends neither on the other rows nor on the number of threads.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu import packing
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, materialize
from fpharness.kernels.cpu.jit.compiler import TASK_COST, Kernel, Routine
from fpharness.kernels.cpu.jit.language import INDEX, WORDS, Value, Variable, as_type, ceil_div, loop, vectors, when
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.kernels.cpu.packing import BLOCK_ROWS, BLOCK_WORDS, PANEL, values_per_word, words_in
from fpharness.kernels.cpu.sums import column_sums

_TILE_ROWS = 6  # the accumulators of a tile then fill three quarters of the vector registers
_BLOCK_COLUMNS = 256
_MAX_SLICES = 4
# This many multiplications take about as long as an elementwise kernel spends on one value.
_MULTIPLIES_PER_VALUE = 32


class Matrix(NamedTuple):
    """An operand. Its fields are a tensor and an ``int`` outside a kernel, and an ``Array`` and a ``Value`` inside."""

    values: Any
    stride: Any  # of the axis that is not contiguous
    k_major: bool | None  # whether K is the contiguous axis, or None if the operand is prepacked


class Epilogue(NamedTuple):
    row_scales: Any = None
    column_scales: Any = None
    bias: Any = None

    def starting_at(self, row: Value, column: Value) -> "Epilogue":
        return Epilogue(*(array and array + start for array, start in zip(self, (row, column, column), strict=True)))


class Blocking(NamedTuple):
    """The matmul's shape, the size of a thread's part, and the length of a block along K."""

    m: Any
    n: Any
    k: Any
    part_m: Any
    part_n: Any
    block_words: Any


@Routine
def _microkernel(
    sums: Array,
    destination: Array,
    destination_stride: Value,
    left: Array,
    k_major: bool,
    panels: Array,
    panel_stride: Value,
    columns: Value,
    words: Value,
    rows: tuple[int, ...],
    dtype: torch.dtype,
) -> None:
    """Multiply a few packed rows by each panel, into ``sums`` [rows, _BLOCK_COLUMNS]. Prefetch ``destination``."""
    starts = range(0, PANEL, LANES)
    row_stride, word_stride = packing.left_strides(k_major)
    for column in loop(0, columns, PANEL):
        panel = panels + column // PANEL * panel_stride
        for row in rows:
            for start in range(0, PANEL, 64 // destination.dtype.itemsize):
                destination.prefetch(column + destination_stride * row + start)
        tile = {(row, start): Variable(panel.load(start).bits_as("float")) for row in rows for start in starts}
        for word in loop(0, words):
            right = {start: panel.load((word + 1) * PANEL + start) for start in starts}
            if not k_major:  # then each word is in a different cache line
                left.prefetch((word + 8) * word_stride + _TILE_ROWS // 2, level=1)
            for row in rows:
                left_word = as_type((left + word * word_stride)[row_stride * row], WORDS)
                for start in starts:
                    total = tile[row, start]
                    total.value = packing.multiply_add(total.value, left_word, right[start], dtype)
        for (row, start), part in tile.items():
            value = part.value.bits_as("i32").to("float") if dtype == torch.int8 else part.value
            sums.store(column + (row * _BLOCK_COLUMNS + start), value)


@Routine
def _store_sums(
    out: Array, earlier: Array | None, sums: Array, stride: Value, rows: Value, columns: Value, epilogue: Epilogue
) -> None:
    row_scales, column_scales, bias = epilogue
    for row in loop(0, rows):
        for column, remaining in vectors(columns):
            value = sums.load(row * _BLOCK_COLUMNS + column)
            if earlier is not None:
                value = value + earlier.load(row * stride + column, remaining)
            if row_scales is not None:
                value = value * row_scales[row]
            if column_scales is not None:
                value = value * column_scales.load(column, remaining)
            if bias is not None:
                value = value + bias.load(column, remaining)
            out.store(row * stride + column, value, remaining)


@Routine
def multiply_part(
    part: Value,
    out: Array,
    partial: Array,
    left: Matrix,
    right: Matrix,
    epilogue: Epilogue,
    blocking: Blocking,
    accumulate: bool,
    dtype: torch.dtype,
) -> None:
    """Compute one thread's part of the output. ``partial`` [M, N] keeps the FP32 sums between blocks of K."""
    m, n, k, part_m, part_n, block_words = blocking
    parts_across = ceil_div(n, part_n)
    block_k = block_words * values_per_word(dtype)
    top, left_edge = part // parts_across * part_m, part % parts_across * part_n
    bottom, right_edge = at_most(top + part_m, m), at_most(left_edge + part_n, n)
    panel_size, blocks = (block_words + 1) * PANEL, ceil_div(k, block_k)
    block, sums = Array.scratch(BLOCK_ROWS * BLOCK_WORDS, torch.int32), Array.scratch(_TILE_ROWS * _BLOCK_COLUMNS)
    for column in loop(left_edge, right_edge, _BLOCK_COLUMNS):
        columns = at_most(right_edge - column, _BLOCK_COLUMNS)
        for start in loop(0, k, block_k):
            length = at_most(k - start, block_k)
            if right.k_major is None:  # it is prepacked, as [panels, blocks, panel_size]
                panels, spacing = right.values + (column // PANEL * blocks + start // block_k) * panel_size, blocks
            else:
                panels, spacing = Array.scratch((BLOCK_WORDS + 1) * _BLOCK_COLUMNS, torch.int32), as_type(1, INDEX)
                for first in loop(0, columns, PANEL):
                    source = _block_start(right, column + first, start)
                    panel = panels + first // PANEL * panel_size
                    packing.pack_right(panel, source, right.stride, columns - first, length, right.k_major, dtype)
            for block_top in loop(top, bottom, BLOCK_ROWS):
                block_rows = at_most(bottom - block_top, BLOCK_ROWS)
                source = _block_start(left, block_top, start)
                packing.pack_left(block, source, left.stride, block_rows, length, left.k_major, dtype)
                for offset in loop(0, block_rows, _TILE_ROWS):
                    rows, row = at_most(block_rows - offset, _TILE_ROWS), block_top + offset
                    at, area = row * n + column, (sums, n, rows, columns)
                    packed_rows = block + offset * packing.left_strides(left.k_major)[0]
                    operands = (packed_rows, left.k_major, panels, panel_size * spacing)
                    for size in range(2, _TILE_ROWS + 1, 2):  # one microkernel is compiled for each even height
                        with when((rows + (rows & 1)).equals(size)):
                            target, words = partial + at, words_in(length, dtype)
                            _microkernel(sums, target, n, *operands, columns, words, tuple(range(size)), dtype)
                    # The first block of K has no earlier sums to add, unless we accumulate into the output. Only the
                    # last block runs the epilogue.
                    for earlier in (partial + at,) if accumulate else (None, partial + at):
                        applies = start >= 0 if accumulate else start.equals(0) if earlier is None else start > 0
                        with when(applies & (start + length < k)):
                            _store_sums(partial + at, earlier, *area, Epilogue())
                        with when(applies & (start + length).equals(k)):
                            _store_sums(out + at, earlier, *area, epilogue.starting_at(row, column))


@Kernel
def _multiply(part: Value, *arguments: Any) -> None:
    multiply_part(part, *arguments)


@Kernel
def _multiply_split_k(
    item: Value, sums: Array, a: Matrix, b: Matrix, blocking: Blocking, k: Value, parts: Value, dtype: torch.dtype
) -> None:
    """Split-K: compute one part of one slice of K, into ``sums`` [slices, M, N]. Neither operand may be K-major."""
    index = item // parts
    out, start = sums + index * blocking.m * blocking.n, index * blocking.k
    left, right = (matrix._replace(values=matrix.values + start * matrix.stride) for matrix in (a, b))
    blocking = blocking._replace(k=at_most(k - start, blocking.k))
    multiply_part(item % parts, out, out, left, right, Epilogue(), blocking, False, dtype)


def _block_start(matrix: Matrix, line: Value, start: Value) -> Array:
    return matrix.values + (line * matrix.stride + start if matrix.k_major else start * matrix.stride + line)


@Kernel
def _pack(
    item: Value, packed: Array, right: Matrix, n: Value, k: Value, block_words: Value, dtype: torch.dtype
) -> None:
    block_k = block_words * values_per_word(dtype)
    blocks = ceil_div(k, block_k)
    column, start = item // blocks * PANEL, item % blocks * block_k
    source, length = _block_start(right, column, start), at_most(k - start, block_k)
    panel = packed + item * (block_words + 1) * PANEL
    packing.pack_right(panel, source, right.stride, n - column, length, right.k_major, dtype)


@dataclass(frozen=True)
class Packed:
    """A right operand that is packed in advance, for use in many matmuls."""

    panels: Tensor
    shape: torch.Size
    dtype: torch.dtype


def _part_size(count: int, parts: int, multiple: int) -> int:
    return ceil_div(count, parts * multiple) * multiple


def _block_words(k: int, dtype: torch.dtype) -> int:
    words = words_in(k, dtype)
    return _part_size(words, ceil_div(words, BLOCK_WORDS), LANES)


@lru_cache(maxsize=4096)
def partition(m: int, n: int, k: int, dtype: torch.dtype, threads: int, packed: bool) -> tuple[int, Blocking]:
    """Divide the output among the threads. Return the number of parts, and their blocking."""
    parts = max(1, min(threads, m * n * k // (_MULTIPLIES_PER_VALUE * TASK_COST)))
    sizes = [(_part_size(m, down, 2), _part_size(n, parts // down, PANEL)) for down in range(parts, 0, -1)]
    # Each part packs its own operands, so its cost is its area plus a margin for packing.
    # Parts of full rows are favored, because the next kernel will divide its work by rows.
    rows, columns = min(sizes, key=lambda s: (s[0] + (2 if packed else 12)) * (s[1] + 8) * (1 if s[1] >= n else 1.05))
    blocking = Blocking(m, n, k, rows, columns, _block_words(k, dtype))
    return ceil_div(m, rows) * ceil_div(n, columns), blocking


def _as_matrix(matrix: Tensor, summed_axis: int) -> Matrix:
    """Describe the matrix for the kernel. It is copied if neither axis is contiguous."""
    matrix = materialize(matrix)
    strides = matrix.stride()
    if strides[summed_axis] == 1:
        return Matrix(Checked(matrix), strides[1 - summed_axis], True)
    if strides[1 - summed_axis] == 1:
        return Matrix(Checked(matrix), strides[summed_axis], False)
    return _as_matrix(matrix.clone(memory_format=torch.contiguous_format), summed_axis)


def _broadcast(values: Tensor | None, count: int) -> Tensor | None:
    if values is None or (values.numel() == count and values.is_contiguous()):
        return values
    return values.reshape(-1).expand(count).contiguous()


def pack(right: Tensor, dtype: torch.dtype) -> Packed:
    k, n = right.shape
    words = _block_words(k, dtype)
    count = ceil_div(n, PANEL) * ceil_div(words_in(k, dtype), words)
    panels = torch.empty(count, words + 1, PANEL, dtype=torch.int32, device="cpu")
    _pack(count, words * PANEL, Checked(panels), _as_matrix(right, 0), n, k, words, dtype)
    return Packed(panels, right.shape, dtype)


def matmul(
    left: Tensor,
    right: Tensor | Packed,
    dtype: torch.dtype,
    result: torch.dtype | Tensor,
    bias: Tensor | None = None,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
) -> Tensor:
    """Return ``left @ right * row_scales * column_scales + bias``.

    ``result`` is the output's dtype, or an FP32 matrix to accumulate into. ``dtype`` chooses the multiply instruction.
    Both operands must have that type, unless it is FP32.
    """
    (m, k), n = left.shape, right.shape[1]
    threads = torch.get_num_threads()
    accumulate = isinstance(result, Tensor)
    out = result if isinstance(result, Tensor) else left.new_empty((m, n), dtype=result)
    if right.shape[0] != k or (accumulate and (out.shape != (m, n) or not out.is_contiguous())):
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied")
    a = _as_matrix(left, 1)
    b = Matrix(right.panels, 0, None) if isinstance(right, Packed) else _as_matrix(right, 0)
    no_epilogue = bias is None and row_scales is None and column_scales is None and not accumulate
    if no_epilogue and a.k_major is b.k_major is False and k >= 2 * _MAX_SLICES * max(m, n):
        # This is typically the gradient of a small weight, where K runs over the batch. Split K, so that each thread
        # sums the rows of the batch that are in its own cache.
        slice_k = _part_size(k, _MAX_SLICES, 2)
        sums = out.new_empty((ceil_div(k, slice_k), m * n), dtype=torch.float32)
        parts, blocking = partition(m, n, slice_k, dtype, ceil_div(threads, _MAX_SLICES), False)
        cost = m * n * slice_k // (_MULTIPLIES_PER_VALUE * parts)
        _multiply_split_k(len(sums) * parts, cost, Checked(sums), a, b, blocking, k, parts, dtype)
        return column_sums(sums, out.dtype).view(m, n)
    parts, blocking = partition(m, n, k, dtype, threads, b.k_major is None)
    one_block = words_in(k, dtype) <= blocking.block_words
    partial = out if one_block or out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    epilogue = Epilogue(_broadcast(row_scales, m), _broadcast(column_scales, n), _broadcast(bias, n))
    results = (out, partial) if accumulate else (Checked(out), Checked(partial))
    _multiply(parts, TASK_COST, *results, a, b, epilogue, blocking, accumulate, dtype)
    return out
