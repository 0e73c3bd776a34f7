"""Functions of a kernel's values. A NaN goes through each of them, so that an overflow still reaches the skip."""

import math
from collections.abc import Callable
from typing import Any

from fpharness.kernels.cpu.jit.language import Type, Value, alike, emit, intrinsic, shuffle, where

_ROUNDER = 1.5 * 2**23  # a sum with it has no fraction, and holds its integer in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact


def _elementwise(name: str) -> Callable[..., Value]:
    def call(*arguments: Any) -> Value:
        values = alike(*arguments)
        return intrinsic(f"{name}.{values[0].type.suffix}", values[0].type, *values)

    return call


fma, sqrt, floor = map(_elementwise, ("fma", "sqrt", "floor"))


def at_most(value: Value, bound: Any) -> Value:
    return where(value > bound, bound, value)


def at_least(value: Value, bound: Any) -> Value:
    return where(value < bound, bound, value)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """2^n and e^r - 1, where x = n ln 2 + r."""
    rounded = fma(x, math.log2(math.e), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    series = fma(r, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in (5, 4, 3, 2):
        series = fma(series, r, 1 / math.factorial(power))
    return ((rounded.bits_as("i32") + 127) << 23).bits_as("float"), fma(series, r * r, r)


def exp(x: Value) -> Value:
    """For x of at most 88. Below FP32's normal range it gives zero."""
    power, excess = _exp_parts(at_least(x, -88.0))
    return fma(power, excess, power)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(at_most(0 - x, 88.0)))


def tanh(x: Value) -> Value:
    """From e^2x - 1, which keeps its relative precision near zero."""
    power, excess = _exp_parts(at_most(at_least(x + x, -40.0), 40.0))
    rise = fma(power, excess, power - 1)
    return rise / (rise + 2)


def across(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """The scalar that ``combine`` makes of all the lanes."""
    while (half := vector.type.lanes // 2) >= 1:
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return emit(Type(vector.type.element), f"extractelement {vector}, i32 0")


def total(vector: Value) -> Value:
    return across(Value.__add__, vector)


def transposed(rows: list[Value]) -> list[Value]:
    """Of a square of vectors."""
    size, half = len(rows), len(rows) // 2
    low, high = ([lane + side * size for lane in range(start, start + half) for side in (0, 1)] for start in (0, half))
    for _ in range(size.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + half], order) for row in range(half) for order in (low, high)]
    return rows
