"""GNMT's attention over the encoder's output."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.product import Linear
from fpharness.kernels.routing import compute_type, operand
from fpharness.numerics.tensors import widen

CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**27}


def _activations(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """tanh(q + k) [b, T, S, H], for a few sentences at a time."""
    size = max(1, CHUNK_VALUES[queries.device.type] // (queries.shape[1] * keys[0].numel()))
    for start in range(0, len(queries), size):
        rows = slice(start, start + size)
        yield rows, (queries[rows, :, None] + keys[rows, None]).tanh_()


class _AdditiveScores(torch.autograd.Function):
    """v . tanh(q + k) for every pair, recomputed in the backward pass so that [B, T, S, H] never exists whole."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys, v)
        wide_v = operand(v, v.dtype)
        return torch.cat([operand(part, v.dtype) @ wide_v for _, part in _activations(queries, keys)]).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, v = ctx.saved_tensors
        d_queries, d_keys, d_v = torch.empty_like(queries), torch.empty_like(keys), widen(torch.zeros_like(v))
        with torch.autocast(v.device.type, enabled=False):
            for rows, part in _activations(queries, keys):
                d_scores = upstream[0][rows]
                d_v += operand(d_scores, v.dtype).flatten() @ operand(part, v.dtype).flatten(0, 2)
                # square_ would be ten times slower on half values
                d_sums = torch.addcmul(v, part.mul_(part), v, value=-1).mul_(d_scores[..., None])
                torch.sum(d_sums, 2, out=d_queries[rows])
                torch.sum(d_sums, 1, out=d_keys[rows])
        return d_queries, d_keys, d_v.to(v.dtype)


class Attention(nn.Module):
    """Normalised additive attention, as in GNMT v2, or scaled dot-product attention."""

    def __init__(self, size: int, additive: bool) -> None:
        super().__init__()
        self.additive = additive
        self.query = Linear(size, size, bias=False)
        self.key = Linear(size, size, bias=False)
        if additive:
            self.v = nn.Parameter(torch.empty(size).uniform_(-0.1, 0.1))
            self.gain = nn.Parameter(torch.full((1,), size**-0.5))
            self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, queries: Tensor, keys: Tensor, memory: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """The contexts [B, T, H] and the weights [B, T, S]. ``keys`` is ``self.key(memory)``, computed once."""
        queries = self.query(queries)
        if self.additive:
            dtype = compute_type(queries, keys)
            v = self.gain * F.normalize(widen(self.v), dim=0)
            with torch.autocast(queries.device.type, enabled=False):
                scores = _AdditiveScores.apply((queries + self.bias).to(dtype), keys.to(dtype), v.to(dtype))
        else:
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(1, 2)
        scores = widen(scores)
        # A finite constant keeps even a row that is all padding finite.
        weights = scores.masked_fill(padding[:, None], torch.finfo(scores.dtype).min).softmax(2)
        return weights.to(memory.dtype) @ memory, weights
