"""Two kernels for a decoding step: attention over the KV cache, and the top k tokens of each row of logits."""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu.attention import head_size, softmax
from fpharness.kernels.cpu.jit.arithmetic import fma, sum_lanes
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, require_indices, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import FLOAT, FLOATS, Value, Variable, as_type, loop, vectors, when, where
from fpharness.kernels.cpu.jit.target import LANES
from fpharness.kernels.cpu.softmax import row_statistics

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
        query_start = hypothesis * width + head
        for step in loop(0, steps):
            key, sums = keys + (cache_indices[step] * width + head), Variable(0)
            for column, remaining in vectors(size):
                sums.value = fma(queries.load(query_start + column, remaining), key.load(column, remaining), sums.value)
            scores[step] = sum_lanes(sums.value) * scale
        scores.store(steps, as_type(-math.inf, FLOATS))  # softmax reads full vectors
        softmax(scores, steps)
        for column, remaining in vectors(size):
            sums = Variable(0)
            for step in loop(0, steps):
                weight, start = scores[step], cache_indices[step] * width + head
                sums.value = fma(weight, values.load(start + column, remaining), sums.value)
            out.store(query_start + column, sums.value, remaining)


def attend(queries: Tensor, cache: Tensor, heads: int, cache_indices: Tensor) -> Tensor:
    """Attend from ``queries`` [N, H] to the rows ``cache_indices`` [N, steps] of the keys and values [2, rows, H]."""
    (count, width), steps, rows = queries.shape, cache_indices.shape[1], cache.shape[1]
    if steps > MOST_STEPS:
        raise ValueError(f"The kernel takes at most {MOST_STEPS} steps")
    out, size = queries.new_empty(count, width), head_size(width, heads)
    keys, values = (require_shape(part, rows, width) for part in cache.unbind())
    arrays = (Checked(out), queries.contiguous(), keys, values, require_indices(cache_indices, rows, count, steps))
    _attend(count, 4 * steps * width, *arrays, steps, width, size, size**-0.5)
    return out


@Kernel
def _top_k(
    row: Value,
    best: Array,
    ids: Array,
    exp_sums: Array,
    logits: Array,
    banned: Array,
    width: Value,
    size: Value,
    k: Value,
) -> None:
    """Keep ``best`` sorted by insertion. Skip a SIMD vector if none of its logits beats the k-th best."""
    logits, best, ids, worst = logits + row * width, best + row * k, ids + row * k, Variable(-math.inf, FLOAT)
    maximum, exp_sums[row], _ = row_statistics(logits, width)
    for first, remaining in vectors(size):
        with when((logits.load(first, remaining) > worst.value).bits_as(f"i{LANES}", 0).differs(0)):
            for token in loop(first, first + where(remaining < LANES, remaining, LANES)):
                with when((logits[token] > worst.value) & banned[token].equals(0)):
                    best[k - 1], ids[k - 1] = logits[token], token
                    for rank in loop(1, k):
                        upper, lower = k - rank - 1, k - rank
                        with when(best[lower] > best[upper]):
                            best[upper], best[lower] = best[lower], best[upper]
                            ids[upper], ids[lower] = ids[lower], ids[upper]
                    worst.value = best[k - 1]
    for rank in loop(0, k):
        best[rank] = best[rank] - maximum


def top_k_tokens(logits: Tensor, banned: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k best log-probabilities and their ids. An id must be below ``len(banned)``, and not banned."""
    if k < 1:
        raise ValueError(f"The kernel finds at least one token, not {k}")
    rows, width = logits.shape
    banned = require_shape(banned, banned.numel())
    best = logits.new_full((rows, k), -math.inf, dtype=torch.float32)
    exp_sums = logits.new_empty(rows, 1, dtype=torch.float32)
    ids = torch.zeros_like(best, dtype=torch.long)
    results = map(Checked, (best, ids, exp_sums))
    _top_k(rows, 2 * width, *results, logits.contiguous(), banned, width, min(len(banned), width), k)
    return best.sub_(exp_sums.log_()), ids
