"""GNMT's attention. It computes the softmax in FP32, and also returns the weights, for the coverage penalty."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import fp32_on_cpu_matmul
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.tensors import upcast

CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**27}


def _activations(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield tanh(q + k) [b, T, S, H] for b sentences at a time.

    All the chunks share one buffer, to avoid fragmenting the heap.
    """
    size = max(1, CHUNK_VALUES["cpu" if queries.is_cpu else "cuda"] // (queries.shape[1] * keys[0].numel()))
    buffer = queries.new_empty(min(size, len(queries)), queries.shape[1], *keys.shape[1:])
    for start in range(0, len(queries), size):
        rows = slice(start, start + size)
        yield rows, torch.add(queries[rows, :, None], keys[rows, None], out=buffer[: len(queries) - start]).tanh_()


def _reference(queries: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    return (queries[:, :, None] + keys[:, None]).tanh() @ v


class _AdditiveScores(torch.autograd.Function):
    """The scores v · tanh(q + k). Both passes compute them in chunks, so the [B, T, S, H] tensor is never stored."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, v: Tensor, mode: Mode) -> Tensor:
        ctx.save_for_backward(queries, keys, v)
        ctx.mode, matmul = mode, fp32_on_cpu_matmul(mode, v.device)
        return torch.cat([matmul.call_torch(torch.matmul, (part, v), {}) for _, part in _activations(queries, keys)])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, v = ctx.saved_tensors
        matmul = fp32_on_cpu_matmul(ctx.mode, v.device)
        with as_written(v.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (queries, keys, v), grad_outputs)
            d_queries, d_keys, d_v = torch.empty_like(queries), torch.empty_like(keys), upcast(torch.zeros_like(v))
            for rows, part in _activations(queries, keys):
                d_scores = grad_outputs[0][rows]
                d_v += matmul.for_torch(d_scores).flatten() @ matmul.for_torch(part).flatten(0, 2)
                # mul_ is ten times faster than square_ in half precision.
                d_sums = torch.addcmul(v, part.mul_(part), v, value=-1).mul_(d_scores[..., None])
                torch.sum(d_sums, 2, out=d_queries[rows])
                torch.sum(d_sums, 1, out=d_keys[rows])
            return d_queries, d_keys, matmul.result(d_v), None


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor, additive: tuple[Tensor, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Return the contexts [B, T, H] and the attention weights [B, T, S], which are zero at ``padding`` [B, S].

    The score is the scaled dot product. With ``additive`` = (v, gain, bias), it is normalized Bahdanau attention, which
    is gain * (v / |v|) · tanh(q + k + bias).
    """
    mode = mode_for(current_mode(), (queries, keys, values, *additive))
    matmul = fp32_on_cpu_matmul(mode, queries.device)
    with as_written(queries.device):
        if additive:
            v, gain, bias = additive
            operands = (queries + bias, keys, gain * F.normalize(upcast(v), dim=0))
            operands = map_floats(matmul.result, operands)
            empty = not (queries.numel() and keys.numel())
            scores = _reference(*operands) if empty else _AdditiveScores.apply(*operands, mode)
        else:
            scores = matmul.call_torch(torch.matmul, (queries * queries.shape[-1] ** -0.5, keys.transpose(1, 2)), {})
        scores = upcast(scores)
        # Masking with -inf would turn a row that is all padding into NaN.
        weights = scores.masked_fill(padding[:, None], torch.finfo(scores.dtype).min).softmax(2)
        return matmul.call_torch(torch.matmul, (weights, values), {}), weights
