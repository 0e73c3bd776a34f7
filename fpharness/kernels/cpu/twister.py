"""A vectorized copy of the way torch draws dropout masks on a CPU.

For each value, torch draws two 32-bit words from its Mersenne Twister (Matsumoto and Nishimura, 1998), one at a time.
This kernel runs the same generator on torch's state, and writes the state back. It gives exactly the same masks, so a
model sees the same dropout in every precision.
"""

import math
import struct

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit import language as ir
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import FLOATS, INDEX, Value, Variable, as_type, loop, vectors, when, where
from fpharness.kernels.cpu.jit.target import LANES

_WORDS, _LAG = 624, 397
# The state's header holds the seed, the number of words left plus one, a flag, and the index of the next word.
_HEADER = struct.Struct("QiiQ")
STATE_BYTES = 5056
_SIGN = -(2**31)


def _twist(ring: Array) -> None:
    """Compute the generator's next state, and store it right after the current one."""
    for index in loop(0, _WORDS, LANES):
        mixed = (ring.load(index) & _SIGN) | (ring.load(index + 1) & (2**31 - 1))
        ring.store(index + _WORDS, ring.load(index + _LAG) ^ (mixed >> 1) ^ ((0 - (mixed & 1)) & -0x66F74F21))


def _tempered(words: Value) -> Value:
    words = words ^ (words >> 11)
    words = words ^ ((words << 7) & -0x62D3A980)
    words = words ^ ((words << 15) & -0x103A0000)
    return words ^ (words >> 18)


@Kernel
def _draw(_: Value, out: Array, state: Array, used: Value, count: Value, high: Value, low: Value, scale: Value) -> None:
    """Fill ``out`` with a scaled dropout mask.

    Each value draws a 53-bit random number: 21 bits from one word, and 32 from the next. The value is kept if that
    number is below the threshold, whose upper and lower bits are ``high`` and ``low``.
    """
    ring = Array.scratch(2 * _WORDS + 2 * LANES, torch.int32)
    done, position = Variable(0, INDEX), Variable(used, INDEX)
    for index in loop(0, _WORDS, LANES):
        ring.store(index, state.load(index).to("i32"))
    for _ in loop(0, ir.ceil_div(used + 2 * count, _WORDS)):
        _twist(ring)  # a pair of words may straddle two states
        pairs = at_most((_WORDS + 1 - position.value) // 2, count - done.value)
        for index, remaining in vectors(pairs):
            one, other = (ring.load(position.value + 2 * index + half) for half in (0, LANES))
            first, second = (_tempered(ir.shuffle(one, other, range(i, 2 * LANES, 2))) for i in (0, 1))
            top = first & (2**21 - 1)
            kept = (top < high) | (top.equals(high) & ((second ^ _SIGN) < (low ^ _SIGN)))
            out.store(done.value + index, where(kept, as_type(scale, FLOATS), 0), remaining)
        done.value, position.value = done.value + pairs, position.value + 2 * pairs
        with when((position.value > _WORDS) | (done.value < count)):
            position.value -= _WORDS
            for index in loop(0, _WORDS, LANES):
                ring.store(index, ring.load(index + _WORDS))
    for index in loop(0, _WORDS, LANES):
        state.store(index, ring.load(index).to("i64", signed=False))


def noise_like(values: Tensor, keep: float) -> Tensor:
    """Return the same as ``empty_like(values).bernoulli_(keep).div_(keep)``, for contiguous values."""
    state = require_shape(torch.get_rng_state(), STATE_BYTES)
    count, limit = values.numel(), math.ceil(keep * 2**53)
    seed, left, seeded, _ = _HEADER.unpack_from(state.numpy().data)
    used, words = _WORDS + 1 - left, state[_HEADER.size :][: 8 * _WORDS].view(torch.int64)
    if not 0 <= used <= _WORDS:
        raise ValueError("The state of torch's generator is not as expected")
    out, scale = torch.empty_like(values), float(values.new_ones(()).div_(keep))
    _draw(1, 0, Checked(out), words, used, count, limit >> 32, limit & (2**32 - 1), scale)
    used = (used + 2 * count - 1) % _WORDS + 1
    _HEADER.pack_into(state.numpy().data, 0, seed, _WORDS + 1 - used, seeded, used)
    torch.set_rng_state(state)
    return out
