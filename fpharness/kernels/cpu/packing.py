"""Packing for ``gemm.py``: copying blocks of the operands into the order and type that its inner loop reads.

The inner loop works on *words*. A word is 32 bits of consecutive values along K, the summed axis: one FP32, two BF16 or
four INT8 values. Each type has an instruction for the dot product of two words, so one loop serves all three.
A *panel* holds ``PANEL`` columns of the right operand, as [words, PANEL]. An operand is *K-major* if K is contiguous.
"""

from typing import Any

import torch

from fpharness.kernels.cpu.jit.arithmetic import fma, transposed
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.compiler import Routine
from fpharness.kernels.cpu.jit.language import FLOATS, WORDS, Value, Variable, as_type, ceil_div, intrinsic, loop, where
from fpharness.kernels.cpu.jit.target import LANES

PANEL = 64 if LANES == 16 else 16
BLOCK_ROWS, BLOCK_WORDS = 48, 32 * LANES  # a CPU with wider vectors has a larger cache
_OFFSET = -0x7F7F7F80  # adds 128 to each byte, because the INT8 instruction needs an unsigned left operand


def values_per_word(dtype: torch.dtype) -> int:
    return 4 // dtype.itemsize


def multiply_add(sums: Value, left: Value, right: Value, dtype: torch.dtype) -> Value:
    """Add the dot product of two words to ``sums``, in each lane. INT8 sums are integers, bit-cast to float."""
    if dtype == torch.float32:
        return fma(left.bits_as("float"), right.bits_as("float"), sums)
    if dtype == torch.bfloat16:
        pairs = (words.bits_as("bfloat", 2 * LANES) for words in (right, left))
        return intrinsic("x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return intrinsic("x86.avx512.vpdpbusd.512", WORDS, sums.bits_as("i32"), left, right).bits_as("float")


def _load_k_major(line: Array, word: Value, k: Value, dtype: torch.dtype) -> Value:
    """Load a vector of consecutive words from one row or column of a K-major operand."""
    start = word * values_per_word(dtype)
    if dtype == torch.float32:
        return line.load(start, k - start).bits_as("i32")
    return line.load_bits(start, k - start, LANES * values_per_word(dtype)).bits_as("i32", LANES)


def _load_strided(lines: Array, stride: Value, word: Value, count: Value, k: Value, dtype: torch.dtype) -> Value:
    """Load the same word from ``count`` neighboring rows or columns of an operand that is not K-major."""
    if dtype == torch.float32:
        return lines.load(word * stride, count).bits_as("i32")
    words = as_type(0, WORDS)
    for part in range(values_per_word(dtype)):
        index = word * values_per_word(dtype) + part
        bits = lines.load_bits(index * stride, where(index < k, count, 0))
        words = words | (bits.to("i32", signed=False) << 8 * dtype.itemsize * part)
    return words


def words_in(k: Any, dtype: torch.dtype) -> Any:
    return ceil_div(k, values_per_word(dtype))


def left_strides(k_major: bool | None) -> tuple[int, int]:
    """Return the row stride and the word stride of a packed block of the left operand."""
    return (BLOCK_WORDS, 1) if k_major else (1, BLOCK_ROWS)


@Routine
def pack_left(
    block: Array, left: Array, stride: Value, rows: Value, k: Value, k_major: bool, dtype: torch.dtype
) -> None:
    """Pack a block as [BLOCK_ROWS, BLOCK_WORDS] if the operand is K-major, and otherwise as the transpose."""

    def unsigned(words: Value) -> Value:
        return words ^ _OFFSET if dtype == torch.int8 else words

    if k_major:
        for row in loop(0, rows + (rows & 1)):  # pad with zeros, since a tile has an even number of rows
            line, length = left + row * stride, where(row < rows, k, 0)
            for word in loop(0, words_in(k, dtype), LANES):
                block.store(row * BLOCK_WORDS + word, unsigned(_load_k_major(line, word, length, dtype)))
    else:
        for word in loop(0, words_in(k, dtype)):
            for ahead in (BLOCK_ROWS + 16, 2 * BLOCK_ROWS - 1) if dtype == torch.float32 else ():  # the next block
                left.prefetch(word * stride + ahead)
            for first in range(0, BLOCK_ROWS, LANES):
                words = _load_strided(left + first, stride, word, rows - first, k, dtype)
                block.store(word * BLOCK_ROWS + first, unsigned(words))


@Routine
def pack_right(
    panel: Array, right: Array, stride: Value, columns: Value, k: Value, k_major: bool, dtype: torch.dtype
) -> None:
    """Pack one panel, preceded by a row that holds the initial value of each column's sum.

    That row is zero, except in INT8, where it cancels what ``_OFFSET`` adds to the sums.
    """
    words, body = words_in(k, dtype), panel + PANEL
    if k_major:
        for first in loop(0, PANEL, LANES):
            for word in loop(0, words, LANES):
                square = [
                    _load_k_major(right + (first + i) * stride, word, where(first + i < columns, k, 0), dtype)
                    for i in range(LANES)
                ]
                for offset, vector in enumerate(transposed(square)):
                    body.store((word + offset) * PANEL + first, vector)
    else:
        for word in loop(0, words):
            for start in range(0, PANEL, LANES):
                vector = _load_strided(right + start, stride, word, columns - start, k, dtype)
                body.store(word * PANEL + start, vector)
    for first in loop(0, PANEL, LANES):
        excess = Variable(0)  # what _OFFSET will add to each column's sum
        for word in loop(0, words) if dtype == torch.int8 else ():
            excess.value = multiply_add(excess.value, as_type(_OFFSET, WORDS), body.load(word * PANEL + first), dtype)
        panel.store(first, 0 - excess.value.bits_as("i32"))
