"""GNMT's attention, which gives its weights for the coverage penalty. Its softmax is in FP32."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import compound_matmul
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.tensors import upcast

CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**27}


def _activations(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """tanh(q + k) [b, T, S, H], for a few sentences at a time. They share one buffer, or the heap would fragment."""
    size = max(1, CHUNK_VALUES[queries.device.type] // (queries.shape[1] * keys[0].numel()))
    buffer = queries.new_empty(min(size, len(queries)), queries.shape[1], *keys.shape[1:])
    for start in range(0, len(queries), size):
        rows = slice(start, start + size)
        yield rows, torch.add(queries[rows, :, None], keys[rows, None], out=buffer[: len(queries) - start]).tanh_()


def _reference(queries: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    return (queries[:, :, None] + keys[:, None]).tanh() @ v


class _AdditiveScores(torch.autograd.Function):
    """v . tanh(q + k) for every pair, recomputed in the backward pass so that [B, T, S, H] never exists whole."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, v: Tensor, mode: Mode) -> Tensor:
        ctx.save_for_backward(queries, keys, v)
        ctx.mode, product = mode, compound_matmul(mode, v.device)
        return torch.cat([product.through(torch.matmul, (part, v), {}) for _, part in _activations(queries, keys)])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, v = ctx.saved_tensors
        product = compound_matmul(ctx.mode, v.device)
        with as_written(v.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (queries, keys, v), grad_outputs)
            d_queries, d_keys, d_v = torch.empty_like(queries), torch.empty_like(keys), upcast(torch.zeros_like(v))
            for rows, part in _activations(queries, keys):
                d_scores = grad_outputs[0][rows]
                d_v += product.activations(d_scores).flatten() @ product.activations(part).flatten(0, 2)
                # square_ would be ten times slower on half values
                d_sums = torch.addcmul(v, part.mul_(part), v, value=-1).mul_(d_scores[..., None])
                torch.sum(d_sums, 2, out=d_queries[rows])
                torch.sum(d_sums, 1, out=d_keys[rows])
            return d_queries, d_keys, product.result(d_v), None


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor, additive: tuple[Tensor, ...] = ()
) -> tuple[Tensor, Tensor]:
    """The contexts [B, T, H] and the weights [B, T, S], where ``padding`` [B, S] gets none.

    The score is the scaled dot product or, given ``additive`` = (v, gain, bias), gain v / |v| . tanh(q + k + bias).
    """
    mode = mode_for(current_mode(), (queries, keys, values, *additive))
    product = compound_matmul(mode, queries.device)
    with as_written(queries.device):
        if additive:
            v, gain, bias = additive
            operands = (queries + bias, keys, gain * F.normalize(upcast(v), dim=0))
            operands = map_floats(product.result, operands)
            scores = (
                _AdditiveScores.apply(*operands, mode) if queries.numel() and keys.numel() else _reference(*operands)
            )
        else:
            scores = product.through(torch.matmul, (queries * queries.shape[-1] ** -0.5, keys.transpose(1, 2)), {})
        scores = upcast(scores)
        # A finite constant keeps even a row that is all padding finite.
        weights = scores.masked_fill(padding[:, None], torch.finfo(scores.dtype).min).softmax(2)
        return product.through(torch.matmul, (weights, values), {}), weights
