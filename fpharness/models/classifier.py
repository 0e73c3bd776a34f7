"""The output layer, and the label-smoothed loss fused with it."""

from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.product import Linear, add_product, product
from fpharness.kernels.routing import compute_type, operand
from fpharness.numerics.tensors import widen

# Logits in one chunk. On a CPU they stay in the cache between passes; on a GPU, few launches matter more.
CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}
MIN_CHUNK_ROWS = 256  # fewer rows would make a large classifier wait for its weights


def _scratch(states: Tensor, weight: Tensor, rows: int) -> Tensor:
    """Room for two chunks in full precision. Fresh ones, freed between the kept logits, would fragment the heap."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return states.new_empty(2, min(rows, len(states)), len(weight), dtype=dtype)


class _FusedLoss(torch.autograd.Function):
    """The sums of -log p(label) and of the mean -log p, keeping one copy of the logits where torch keeps three.

    The logit gradient is formed in the backward pass, once the loss scale is known, and is rounded to ``dtype``.
    So it underflows exactly where an unfused loss would.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        states, weight = operand(states, dtype), operand(weight, dtype)
        bias = None if bias is None else operand(bias, dtype)
        ctx.dtype = dtype
        ctx.rows = max(MIN_CHUNK_ROWS, CHUNK_VALUES[states.device.type] // len(weight))
        kept, sums, scratch = [], [], _scratch(states, weight, ctx.rows)
        for chunk, wanted in zip(states.split(ctx.rows), labels.split(ctx.rows), strict=True):
            wide, log_p = scratch[:, : len(chunk)]
            logits = product(chunk, weight.T, bias, room=wide if chunk.dtype != dtype else None).to(dtype)
            torch.log_softmax(logits if dtype == wide.dtype else wide.copy_(logits), 1, out=log_p)
            sums.append(torch.stack([log_p.gather(1, wanted[:, None]).sum(), log_p.sum() / len(weight)]))
            if any(ctx.needs_input_grad):
                kept.append(logits)
        ctx.save_for_backward(states, weight, labels, *kept)
        likelihood, smoothing = -torch.stack(sums).sum(0)
        return likelihood.clone(), smoothing.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, labels, *kept = ctx.saved_tensors
        d_likelihood, d_smoothing = upstream
        d_states, d_weight = torch.empty_like(states), widen(torch.zeros_like(weight))
        d_bias = d_weight.new_zeros(len(weight))
        chunks = (states.split(ctx.rows), labels.split(ctx.rows), d_states.split(ctx.rows), kept)
        scratch = _scratch(states, weight, ctx.rows)
        with torch.autocast(states.device.type, enabled=False):
            for chunk, wanted, d_chunk, logits in zip(*chunks, strict=True):
                wide, d_logits = scratch[:, : len(chunk)]
                torch.softmax(logits if logits.dtype == wide.dtype else wide.copy_(logits), 1, out=d_logits)
                d_logits.mul_(d_likelihood + d_smoothing).sub_(d_smoothing / len(weight))
                d_logits.scatter_add_(1, wanted[:, None], (-d_likelihood).expand(len(wanted), 1))
                rounded = d_logits.to(ctx.dtype)
                d_logits = rounded if rounded.dtype == weight.dtype else d_logits.copy_(rounded)
                d_chunk.copy_(product(d_logits, weight))
                add_product(d_weight, d_logits.T, chunk)
                d_bias.add_(d_logits.sum(0, dtype=d_bias.dtype))
        d_inputs = [gradient.to(ctx.dtype) for gradient in (d_states, d_weight, d_bias)]
        return (*(d if needed else None for d, needed in zip(d_inputs, ctx.needs_input_grad, strict=False)), None, None)


class Classifier(Linear):
    """Maps decoder states to logits or, given the labels, straight to the two summed terms of the loss."""

    def forward(self, states: Tensor, labels: Tensor | None = None) -> Any:
        if labels is None:
            return super().forward(states)
        self.computed_in = compute_type(states, self.weight)
        with torch.autocast(states.device.type, enabled=False):
            return _FusedLoss.apply(states, self.weight, self.bias, labels, self.computed_in)
