"""The two parts of a search's step that are no matrix product: attention to the past, and the choice of tokens."""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu.attention import head_size, softmax
from fpharness.kernels.cpu.jit.arithmetic import fma, total
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, indices, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import FLOAT, FLOATS, Value, Variable, as_type, loop, vectors, when, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.kernels.cpu.softmax import peak_and_mass

MOST_STEPS = 4096


@Kernel
def _attend(
    hypothesis: Value,
    out: Array,
    queries: Array,
    keys: Array,
    values: Array,
    cache_indices: Array,
    steps: Value,
    width: Value,
    size: Value,
    scale: Value,
) -> None:
    scores, cache_indices = Array.scratch(MOST_STEPS + LANES), cache_indices + hypothesis * steps
    for head in loop(0, width, size):
        here = hypothesis * width + head
        for step in loop(0, steps):
            key, sums = keys + (cache_indices[step] * width + head), Variable(0)
            for column, left in vectors(size):
                sums.value = fma(queries.load(here + column, left), key.load(column, left), sums.value)
            scores[step] = total(sums.value) * scale
        scores.store(steps, as_type(-math.inf, FLOATS))
        softmax(scores, steps)
        for column, left in vectors(size):
            sums = Variable(0)
            for step in loop(0, steps):
                sums.value = fma(
                    scores[step], values.load(cache_indices[step] * width + head + column, left), sums.value
                )
            out.store(here + column, sums.value, left)


def attend(queries: Tensor, rows: Tensor, heads: int, cache_indices: Tensor) -> Tensor:
    """``rows`` is the keys and the values, [2, count, H]."""
    (count, width), steps, known = queries.shape, cache_indices.shape[1], rows.shape[1]
    if steps > MOST_STEPS:
        raise ValueError(f"The kernel takes at most {MOST_STEPS} steps")
    out, size = queries.new_empty(count, width), head_size(width, heads)
    keys, values = (shaped(part, known, width) for part in rows.unbind())
    arrays = (Checked(out), queries.contiguous(), keys, values, indices(cache_indices, known, count, steps))
    _attend(count, 4 * steps * width, *arrays, steps, width, size, size**-0.5)
    return out


@Kernel
def _top_k(
    row: Value,
    best: Array,
    ids: Array,
    masses: Array,
    logits: Array,
    banned: Array,
    width: Value,
    size: Value,
    k: Value,
) -> None:
    logits, best, ids, worst = logits + row * width, best + row * k, ids + row * k, Variable(-math.inf, FLOAT)
    peak, masses[row], _ = peak_and_mass(logits, width)
    for first, left in vectors(size):
        with when((logits.load(first, left) > worst.value).bits_as(f"i{LANES}", 0).differs(0)):
            for token in loop(first, first + where(left < LANES, left, LANES)):
                with when((logits[token] > worst.value) & banned[token].equals(0)):
                    best[k - 1], ids[k - 1] = logits[token], token
                    for rank in loop(1, k):  # it rises to its place
                        upper, lower = k - rank - 1, k - rank
                        with when(best[lower] > best[upper]):
                            best[upper], best[lower] = best[lower], best[upper]
                            ids[upper], ids[lower] = ids[lower], ids[upper]
                    worst.value = best[k - 1]
    for rank in loop(0, k):
        best[rank] = best[rank] - peak


def top_k_tokens(logits: Tensor, banned: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if k < 1:
        raise ValueError(f"The kernel finds at least one token, not {k}")
    (rows, width), banned = logits.shape, shaped(banned, covered := banned.numel())
    best, masses = (
        logits.new_full((rows, k), -math.inf, dtype=torch.float32),
        logits.new_empty(rows, 1, dtype=torch.float32),
    )
    ids = torch.zeros_like(best, dtype=torch.long)
    results = map(Checked, (best, ids, masses))
    _top_k(rows, 2 * width, *results, logits.contiguous(), banned, width, min(covered, width), k)
    return best.sub_(masses.log_()), ids
