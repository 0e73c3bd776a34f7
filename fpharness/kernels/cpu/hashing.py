"""Random bits inside a kernel."""

from fpharness.kernels.cpu.jit.language import Value, counting
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.hashing import MIXING


def hashed_int16(first: Value, stride: Value, offset: Value, maybe_odd: bool = False) -> Value:
    """A vector of ``numerics.hashing.hashed_int16``'s values, from position ``first`` on."""
    positions = counting() + first if maybe_odd else counting(LANES // 2) * 2 + first
    words = (positions >> 1) * (stride | 1) + offset
    for shift, factor in MIXING:
        words = (words ^ (words >> shift)) * factor
    return (words >> (positions & 1) * 16).to("i16") if maybe_odd else words.bits_as("i16", LANES)
