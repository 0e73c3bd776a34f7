"""The random bits of ``numerics/rounding.py``, for use inside a kernel."""

from fpharness.kernels.cpu.jit.language import Value, lane_indices
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.rounding import MIXING


def hashed_int16(first: Value, stride: Value, offset: Value, maybe_odd: bool = False) -> Value:
    """Return the random values at positions ``first`` and up, for the key (``stride``, ``offset``).

    Each 32-bit hash gives two values, so only half as many hashes as lanes are needed. That shortcut needs an even
    ``first``, so ``maybe_odd`` turns it off.
    """
    positions = lane_indices() + first if maybe_odd else lane_indices(LANES // 2) * 2 + first
    words = (positions >> 1) * (stride | 1) + offset
    for shift, factor in MIXING:
        words = (words ^ (words >> shift)) * factor
    return (words >> (positions & 1) * 16).to("i16") if maybe_odd else words.bits_as("i16", LANES)


def as_uniform(bits: Value) -> Value:
    """Map signed 16-bit integers to floats between 0 and 1."""
    return (bits.to("float") + (2**15 + 0.5)) * 2.0**-16
