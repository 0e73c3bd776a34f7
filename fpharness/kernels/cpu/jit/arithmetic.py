"""Math functions for kernels. The elementwise ones propagate NaN, so that an overflow still causes a skip."""

import math
from collections.abc import Callable
from typing import Any

from fpharness.kernels.cpu.jit.language import Type, Value, broadcast, emit, intrinsic, shuffle, where

_ROUNDER = 1.5 * 2**23  # adding this rounds a float to an integer, and leaves that integer in the low bits
# The leading bits of ln 2. There are so few of them that multiplying by a small integer is exact in FP32.
_LN2_HIGH = 0.693359375


def _elementwise(name: str) -> Callable[..., Value]:
    def call(*arguments: Any) -> Value:
        values = broadcast(*arguments)
        return intrinsic(f"{name}.{values[0].type.suffix}", values[0].type, *values)

    return call


fma, sqrt, floor = map(_elementwise, ("fma", "sqrt", "floor"))


def at_most(value: Value, bound: Any) -> Value:
    return where(value > bound, bound, value)


def at_least(value: Value, bound: Any) -> Value:
    return where(value < bound, bound, value)


def floor_to_power_of_two(values: Value) -> Value:
    return (values.bits_as("i32") & 0x7F800000).bits_as("float")  # only the exponent's bits are kept


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Split x into n ln 2 + r. Return 2^n, and e^r - 1 from its Taylor series."""
    rounded = fma(x, math.log2(math.e), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    series = fma(r, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in (5, 4, 3, 2):
        series = fma(series, r, 1 / math.factorial(power))
    return ((rounded.bits_as("i32") + 127) << 23).bits_as("float"), fma(series, r * r, r)


def exp(x: Value) -> Value:
    """Return e^x, for x up to 88. Results below FP32's normal range are flushed to zero."""
    power, expm1_r = _exp_parts(at_least(x, -88.0))
    return fma(power, expm1_r, power)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(at_most(0 - x, 88.0)))


def tanh(x: Value) -> Value:
    """Compute tanh from e^2x - 1, which stays accurate near zero."""
    power, expm1_r = _exp_parts(at_most(at_least(x + x, -40.0), 40.0))
    expm1 = fma(power, expm1_r, power - 1)
    return expm1 / (expm1 + 2)


def _reduce_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while (half := vector.type.lanes // 2) >= 1:
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return emit(Type(vector.type.element), f"extractelement {vector}, i32 0")


def sum_lanes(vector: Value) -> Value:
    return _reduce_lanes(Value.__add__, vector)


def max_lanes(vector: Value) -> Value:
    return _reduce_lanes(at_least, vector)


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square matrix that has one vector for each row, by interleaving its halves log2(size) times."""
    size, half = len(rows), len(rows) // 2
    low, high = ([lane + side * size for lane in range(start, start + half) for side in (0, 1)] for start in (0, half))
    for _ in range(size.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + half], order) for row in range(half) for order in (low, high)]
    return rows
