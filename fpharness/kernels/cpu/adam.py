"""Adam's step in one pass over memory. ``numerics/moments.py`` describes the formats."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import across, at_least, at_most, floor, fma, sqrt
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, loop, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.moments import BLOCK, HALF, LEAST_PEAK, MOST_V, Stored
from fpharness.numerics.rounding import EXPONENT_BITS, stochastic_grid

_PIECE = 64 * BLOCK
Bits = Callable[[int, Value], Value]  # 16 random ones in each lane: for the weight, m or v, at a position


class Coefficients(NamedTuple):
    """Of one step: as numbers, or as their stand-ins inside the kernel."""

    factor: Any  # of the gradient
    shrink: Any  # of the weight, by decoupled decay; or None
    decay: Any  # that is added to the gradient; or None
    m_rate: Any
    beta2: Any
    v_rate: Any
    v_bias: Any
    eps: Any
    eps_inside_sqrt: bool
    step_size: Any


def _rounded(values: Value, dtype: torch.dtype, bits: Value) -> Value:
    """As ``round_stochastically`` does."""
    least, eps, dropped = stochastic_grid(dtype)
    spacing = at_least((values.bits_as("i32") & EXPONENT_BITS).bits_as("float"), least) * eps
    return floor(fma((bits & (2**dropped - 1)).to("float"), 2.0**-dropped, values / spacing)) * spacing


def _uniform(bits: Value) -> Value:
    return (bits.to("float") + (2**15 + 0.5)) * 2.0**-16


def _decoded(stored: Stored, block: Value, index: Value, left: Value) -> tuple[Value, Value]:
    row, first, second, scale = stored
    if row.bits is None:
        m, v = first.load(index, left), second.load(index, left)
        return (m * (shrink := 1 / scale), (root := v * shrink) * root) if row is HALF else (m, v)
    codes = first.load_bits(index, left).to("i32")
    low = codes & (2**row.bits - 1)
    square = (k := (low + row.levels[0]).to("float")) * k
    count, root = (codes - low).to("float") * 2.0**-row.bits, square * second[2 * block]
    return square * count * second[2 * block + 1], root * root


def _peak(vectors: list[Value]) -> Value:
    return at_least(across(at_least, reduce(at_least, vectors)), LEAST_PEAK)


def _store_block(
    stored: Stored, block: Value, places: list[tuple[Value, Value]], ms: list[Value], vs: list[Value], bits: Bits
) -> None:
    levels = stored.format.levels
    most = len(levels) // 2 - 1
    vs = [at_most(v, MOST_V) for v in vs]
    r = sqrt(_peak(vs)) / levels[-1] ** 2
    ks, per_fourth = [], 1 / (r * r)
    for v, (index, _) in zip(vs, places, strict=True):
        k = at_most(at_least(floor(sqrt(sqrt(fourth := v * per_fourth))), levels[0]), levels[-2])
        below, above = ((square := each * each) * square for each in (k, k + 1))
        ks.append(where(fourth - below > (above - below) * _uniform(bits(2, index)), k + 1, k))
    counts = [m / (k * k) for m, k in zip(ms, ks, strict=True)]
    s = _peak([*map(abs, counts)]) / most
    per_count = 1 / s
    for count, k, (index, left) in zip(counts, ks, places, strict=True):
        count = at_most(at_least(floor(count * per_count + _uniform(bits(1, index))), -most), most)
        stored.first.store(index, (count * len(levels) + k - levels[0]).to("i32"), left)
    stored.second[2 * block], stored.second[2 * block + 1] = r, s


@Kernel
def _adam(
    piece: Value,
    weights: Array,
    gradients: Array,
    before: Stored,
    after: Stored,
    rule: Coefficients,
    keys: Array,
    count: Value,
) -> None:
    words = [(keys[2 * draw], keys[2 * draw + 1]) for draw in range(3)]
    unbiasing = 1 / (rule.v_bias if rule.eps_inside_sqrt else sqrt(rule.v_bias))

    def bits(draw: int, index: Value) -> Value:
        return hashed_int16(index, *words[draw]).to("i32")

    for start in loop(piece * _PIECE, at_most((piece + 1) * _PIECE, count), BLOCK):
        places, ms, vs = [(start + offset, count - start - offset) for offset in range(0, BLOCK, LANES)], [], []
        for index, left in places:
            weight, gradient = weights.load(index, left), gradients.load(index, left) * rule.factor
            weight = weight if rule.shrink is None else weight * rule.shrink
            gradient = gradient if rule.decay is None else fma(weight, rule.decay, gradient)
            m, v = _decoded(before, start // BLOCK, index, left)
            ms.append(m := fma(gradient - m, rule.m_rate, m))
            vs.append(v := fma(gradient * rule.v_rate, gradient, v * rule.beta2))
            root = sqrt(fma(v, unbiasing, rule.eps)) if rule.eps_inside_sqrt else fma(sqrt(v), unbiasing, rule.eps)
            weight = weight - m * rule.step_size / root
            if weights.dtype != torch.float32:
                weight = _rounded(weight, weights.dtype, bits(0, index))
            weights.store(index, weight, left)
            if after.format is HALF:
                m, v = (_rounded(x * after.scale, HALF.dtype, bits(i, index)) for i, x in ((1, m), (2, sqrt(v))))
            if after.format.bits is None:
                after.first.store(index, m, left)
                after.second.store(index, v, left)
        if after.format.bits is not None:
            _store_block(after, start // BLOCK, places, ms, vs, bits)


def step(weight: Tensor, gradient: Tensor, before: Stored, after: Stored, rule: Coefficients, keys: Tensor) -> None:
    """On flat tensors, in place."""
    count = len(weight)
    for stored in (before, after):
        shaped(stored.first, count)
        shaped(stored.second, 2 * -(-count // BLOCK) if stored.format.bits else count)
    _adam(-(-count // _PIECE), 4 * _PIECE, weight, shaped(gradient, count), before, after, rule, keys, count)
    torch.autograd.graph.increment_version(weight)
