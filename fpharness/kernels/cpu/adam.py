"""Adam's step, fused into one pass over memory.

For each block of 64 values, the kernel decodes the moments m and v to FP32, updates them and the weights, and encodes
them again. It mirrors ``decode`` and ``encode`` in ``numerics/moments.py``, which explains the formats and r, s and k.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.hashing import as_uniform, hashed_int16
from fpharness.kernels.cpu.jit.arithmetic import at_least, at_most, floor, floor_to_power_of_two, fma, max_lanes, sqrt
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import require_size
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, ceil_div, loop, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.numerics.moments import BLOCK, HALF, MAX_V, MIN_AMAX, Stored
from fpharness.numerics.rounding import stochastic_grid

_CHUNK = 64 * BLOCK
RandomBits = Callable[[int, Value], Value]  # takes a stream (0: weight, 1: m, 2: v) and a position


class Coefficients(NamedTuple):
    """The scalars of one step. Inside the kernel, each float is a ``Value``."""

    factor: Any  # multiplies the gradient, to unscale and clip it
    shrink: Any  # multiplies the weight, for decoupled weight decay; or None
    decay: Any  # L2 weight decay, which is added to the gradient; or None
    m_rate: Any  # 1 - beta1
    beta2: Any
    v_rate: Any  # 1 - beta2
    v_bias: Any  # the bias correction, 1 - beta2^step
    eps: Any
    eps_inside_sqrt: bool
    step_size: Any


def _round_stochastically(values: Value, dtype: torch.dtype, bits: Value) -> Value:
    min_power, eps, dropped = stochastic_grid(dtype)
    spacing = at_least(floor_to_power_of_two(values), min_power) * eps
    return floor(fma((bits & (2**dropped - 1)).to("float"), 2.0**-dropped, values / spacing)) * spacing


def _decode(stored: Stored, block: Value, index: Value, remaining: Value) -> tuple[Value, Value]:
    layout, first, second, scale = stored
    if layout.bits is None:
        m, v = first.load(index, remaining), second.load(index, remaining)
        if layout is not HALF:
            return m, v
        unscale = 1 / scale
        m, rms = m * unscale, v * unscale
        return m, rms * rms
    codes = first.load_bits(index, remaining).to("i32")
    low = codes & (2**layout.bits - 1)
    k = (low + layout.levels[0]).to("float")
    square = k * k
    count, root = (codes - low).to("float") * 2.0**-layout.bits, square * second[2 * block]
    return square * count * second[2 * block + 1], root * root


def _block_max(vectors: list[Value]) -> Value:
    return at_least(max_lanes(reduce(at_least, vectors)), MIN_AMAX)


def _encode_block(
    stored: Stored, block: Value, places: list[tuple[Value, Value]], ms: list[Value], vs: list[Value], bits: RandomBits
) -> None:
    levels = stored.format.levels
    max_count = len(levels) // 2 - 1
    vs = [at_most(v, MAX_V) for v in vs]
    r = sqrt(_block_max(vs)) / levels[-1] ** 2
    ks, inverse_r2 = [], 1 / (r * r)
    for v, (index, _) in zip(vs, places, strict=True):
        k = at_most(at_least(floor(sqrt(sqrt(k4 := v * inverse_r2))), levels[0]), levels[-2])
        below, above = ((square := each * each) * square for each in (k, k + 1))
        ks.append(where(k4 - below > (above - below) * as_uniform(bits(2, index)), k + 1, k))
    counts = [m / (k * k) for m, k in zip(ms, ks, strict=True)]
    s = _block_max([*map(abs, counts)]) / max_count
    inverse_s = 1 / s
    for count, k, (index, remaining) in zip(counts, ks, places, strict=True):
        count = at_most(at_least(floor(count * inverse_s + as_uniform(bits(1, index))), -max_count), max_count)
        stored.first.store(index, (count * len(levels) + k - levels[0]).to("i32"), remaining)
    stored.second[2 * block], stored.second[2 * block + 1] = r, s


@Kernel
def _adam(
    chunk: Value,
    weights: Array,
    gradients: Array,
    before: Stored,
    after: Stored,
    rule: Coefficients,
    keys: Array | None,
    count: Value,
) -> None:
    key_words = [(keys[2 * stream], keys[2 * stream + 1]) for stream in range(3)] if keys is not None else []
    correction = 1 / (rule.v_bias if rule.eps_inside_sqrt else sqrt(rule.v_bias))

    def bits(stream: int, index: Value) -> Value:
        return hashed_int16(index, *key_words[stream]).to("i32")

    for start in loop(chunk * _CHUNK, at_most((chunk + 1) * _CHUNK, count), BLOCK):
        places = [(start + offset, count - start - offset) for offset in range(0, BLOCK, LANES)]
        ms, vs = [], []
        for index, remaining in places:
            weight, gradient = weights.load(index, remaining), gradients.load(index, remaining) * rule.factor
            weight = weight if rule.shrink is None else weight * rule.shrink
            gradient = gradient if rule.decay is None else fma(weight, rule.decay, gradient)
            m, v = _decode(before, start // BLOCK, index, remaining)
            ms.append(m := fma(gradient - m, rule.m_rate, m))
            vs.append(v := fma(gradient * rule.v_rate, gradient, v * rule.beta2))
            root = sqrt(fma(v, correction, rule.eps)) if rule.eps_inside_sqrt else fma(sqrt(v), correction, rule.eps)
            weight = weight - m * rule.step_size / root
            if weights.dtype != torch.float32:
                weight = _round_stochastically(weight, weights.dtype, bits(0, index))
            weights.store(index, weight, remaining)
            if after.format is HALF:
                rms = sqrt(v)
                m = _round_stochastically(m * after.scale, HALF.dtype, bits(1, index))
                v = _round_stochastically(rms * after.scale, HALF.dtype, bits(2, index))
            if after.format.bits is None:
                after.first.store(index, m, remaining)
                after.second.store(index, v, remaining)
        if after.format.bits is not None:
            _encode_block(after, start // BLOCK, places, ms, vs, bits)


def step(
    weight: Tensor, gradient: Tensor, before: Stored, after: Stored, rule: Coefficients, keys: Tensor | None
) -> None:
    """Update ``weight`` in place, and write the moments to ``after``. Only stochastic rounding needs ``keys``."""
    count = weight.numel()
    before, after = (
        Stored(fmt, require_size(m, count), require_size(v, 2 * ceil_div(count, BLOCK) if fmt.bits else count), scale)
        for fmt, m, v, scale in (before, after)
    )
    _adam(ceil_div(count, _CHUNK), 4 * _CHUNK, weight, require_size(gradient, count), before, after, rule, keys, count)
    torch.autograd.graph.increment_version(weight)
