"""Copying blocks of a product's operands into the order, and the type, in which a tile reads them.

A *word* is 32 bits of consecutive values along the summed axis: one FP32, two BF16 or four INT8, as one instruction
multiplies them. An operand lies *along* that axis if its memory is contiguous there. A *panel* is the words of
``PANEL`` columns of the right operand, word after word.
"""

from typing import Any

import torch

from fpharness.kernels.cpu.jit.arithmetic import fma, transposed
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.compiler import Routine
from fpharness.kernels.cpu.jit.language import FLOATS, WORDS, Value, Variable, as_type, intrinsic, loop, where
from fpharness.kernels.cpu.jit.target import LANES

PANEL = 64 if LANES == 16 else 16
BLOCK_ROWS, BLOCK_WORDS = 48, 32 * LANES  # a CPU with wider vectors has a larger cache
_OFFSET = -0x7F7F7F80  # 128 in each byte. The INT8 instruction takes its left operand without a sign


def values_a_word(unit: torch.dtype) -> int:
    return 4 // unit.itemsize


def multiply_add(sums: Value, left: Value, right: Value, unit: torch.dtype) -> Value:
    """``sums`` plus the product of two words, in each lane. INT8 sums are integers, in the bits of a float."""
    if unit == torch.float32:
        return fma(left.bits_as("float"), right.bits_as("float"), sums)
    if unit == torch.bfloat16:
        pairs = (words.bits_as("bfloat", 2 * LANES) for words in (right, left))
        return intrinsic("x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return intrinsic("x86.avx512.vpdpbusd.512", WORDS, sums.bits_as("i32"), left, right).bits_as("float")


def _words_along(line: Array, word: Value, depth: Value, unit: torch.dtype) -> Value:
    """Consecutive words of one line."""
    start = word * values_a_word(unit)
    if unit == torch.float32:
        return line.load(start, depth - start).bits_as("i32")
    return line.load_bits(start, depth - start, LANES * values_a_word(unit)).bits_as("i32", LANES)


def _words_across(lines: Array, stride: Value, word: Value, left: Value, depth: Value, unit: torch.dtype) -> Value:
    """The same word of consecutive lines."""
    if unit == torch.float32:
        return lines.load(word * stride, left).bits_as("i32")
    words = as_type(0, WORDS)
    for part in range(values_a_word(unit)):
        index = word * values_a_word(unit) + part
        bits = lines.load_bits(index * stride, where(index < depth, left, 0))
        words = words | (bits.to("i32", signed=False) << 8 * unit.itemsize * part)
    return words


def words_in(depth: Any, unit: torch.dtype) -> Any:
    return (depth + values_a_word(unit) - 1) // values_a_word(unit)


def left_strides(along: bool | None) -> tuple[int, int]:
    """Between the rows, and between the words, of a packed block of the left operand."""
    return (BLOCK_WORDS, 1) if along else (1, BLOCK_ROWS)


@Routine
def pack_left(
    block: Array, left: Array, stride: Value, rows: Value, depth: Value, along: bool, unit: torch.dtype
) -> None:
    """Into [BLOCK_ROWS, BLOCK_WORDS] if it lies ``along``, and else into the transpose of that."""

    def unsigned(words: Value) -> Value:
        return words ^ _OFFSET if unit == torch.int8 else words

    if along:
        for row in loop(0, rows + (rows & 1)):  # a tile has an even number
            line, length = left + row * stride, where(row < rows, depth, 0)
            for word in loop(0, words_in(depth, unit), LANES):
                block.store(row * BLOCK_WORDS + word, unsigned(_words_along(line, word, length, unit)))
    else:
        for word in loop(0, words_in(depth, unit)):
            for ahead in (BLOCK_ROWS + 16, 2 * BLOCK_ROWS - 1) if unit == torch.float32 else ():  # the next block
                left.prefetch(word * stride + ahead)
            for first in range(0, BLOCK_ROWS, LANES):
                words = _words_across(left + first, stride, word, rows - first, depth, unit)
                block.store(word * BLOCK_ROWS + first, unsigned(words))


@Routine
def pack_right(
    panel: Array, right: Array, stride: Value, columns: Value, depth: Value, along: bool, unit: torch.dtype
) -> None:
    """One panel. Its first row is what the sums start from: zero or, in INT8, minus what the offset will add."""
    words, body = words_in(depth, unit), panel + PANEL
    if along:
        for first in loop(0, PANEL, LANES):
            for word in loop(0, words, LANES):
                square = [
                    _words_along(right + (first + i) * stride, word, where(first + i < columns, depth, 0), unit)
                    for i in range(LANES)
                ]
                for offset, vector in enumerate(transposed(square)):
                    body.store((word + offset) * PANEL + first, vector)
    else:
        for word in loop(0, words):
            for start in range(0, PANEL, LANES):
                vector = _words_across(right + start, stride, word, columns - start, depth, unit)
                body.store(word * PANEL + start, vector)
    for first in loop(0, PANEL, LANES):
        excess = Variable(0)
        for word in loop(0, words) if unit == torch.int8 else ():
            excess.value = multiply_add(excess.value, as_type(_OFFSET, WORDS), body.load(word * PANEL + first), unit)
        panel.store(first, 0 - excess.value.bits_as("i32"))
