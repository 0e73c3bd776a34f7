"""The classifier's product, fused with the label-smoothed loss."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.product import Product, linear
from fpharness.kernels.scope import as_written, current_mode, mode_for
from fpharness.numerics.modes import Mode
from fpharness.numerics.tensors import widen

# Logits in one chunk. On a CPU they stay in the cache between passes; on a GPU, few launches matter more.
CHUNK_VALUES = {"cpu": 2**21, "cuda": 2**27}
MIN_CHUNK_ROWS = 256  # fewer rows would make a large classifier wait for its weights


def _buffers(states: Tensor, weight: Tensor, rows: int) -> Tensor:
    """Memory for two chunks in full precision. Fresh ones, freed between the kept logits, would fragment the heap."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return states.new_empty(2, min(rows, len(states)), len(weight), dtype=dtype)


def _logit_gradients(ctx: Any, saved: Sequence[Tensor], upstream: Sequence[Tensor]) -> Iterator[Tensor]:
    """Each chunk's, as an operand. The next one takes its memory."""
    (states, weight, labels, *kept), (d_likelihood, d_smoothing) = saved, upstream
    product, buffers = Product(ctx.mode, states.device), _buffers(states, weight, ctx.rows)
    for wanted, logits in zip(labels.split(ctx.rows), kept, strict=True):
        wide, d_logits = buffers[:, : len(wanted)]
        torch.softmax(logits if logits.dtype == wide.dtype else wide.copy_(logits), 1, out=d_logits)
        d_logits.mul_(d_likelihood + d_smoothing).sub_(d_smoothing / len(weight))
        d_logits.scatter_add_(1, wanted[:, None], (-d_likelihood).expand(len(wanted), 1))
        yield product.gradients(d_logits, buffer=d_logits)


class _FusedLoss(torch.autograd.Function):
    """It keeps one copy of the logits, where torch keeps three.

    The logit gradient is formed in the backward pass, once the loss scale is known, and is rounded then. So it
    underflows exactly where an unfused loss would.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, mode: Mode
    ) -> tuple[Tensor, Tensor]:
        product = Product(mode, states.device)
        states, weight = product.inputs(states), product.weights(weight)
        bias = None if bias is None else product.activations(bias)
        ctx.mode = mode
        ctx.rows = max(MIN_CHUNK_ROWS, CHUNK_VALUES[states.device.type] // len(weight))
        kept, sums, buffers = [], [], _buffers(states, weight, ctx.rows)
        for chunk, wanted in zip(states.split(ctx.rows), labels.split(ctx.rows), strict=True):
            wide, log_p = buffers[:, : len(chunk)]
            logits = product.multiply(chunk, weight.T, bias, wide)
            torch.log_softmax(logits if logits.dtype == wide.dtype else wide.copy_(logits), 1, out=log_p)
            sums.append(torch.stack([log_p.gather(1, wanted[:, None]).sum(), log_p.sum() / len(weight)]))
            if any(ctx.needs_input_grad):
                kept.append(logits)
        ctx.save_for_backward(states, weight, labels, *kept)
        likelihood, smoothing = -torch.stack(sums).sum(0)
        return likelihood.clone(), smoothing.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, *_ = saved = ctx.saved_tensors
        product = Product(ctx.mode, states.device)
        with as_written(states.device):
            d_states, d_weight = [], widen(torch.zeros_like(weight))
            d_bias = d_weight.new_zeros(len(weight))
            for chunk, d_logits in zip(states.split(ctx.rows), _logit_gradients(ctx, saved, upstream), strict=True):
                d_states.append(product.multiply(d_logits, weight))
                product.accumulate(d_weight, d_logits.T, chunk)
                if ctx.needs_input_grad[2]:
                    d_bias.add_(d_logits.sum(0, dtype=d_bias.dtype))
            d_inputs = (torch.cat(d_states), product.result(d_weight), product.result(d_bias))
        return (*(d if needed else None for d, needed in zip(d_inputs, ctx.needs_input_grad, strict=False)), None, None)


def loss_terms(states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows of ``states``, the sums of -log p(label) and of the mean -log p. Both are FP32."""
    mode = mode_for(current_mode(), (states, weight))
    with as_written(states.device):
        if mode.operands is None:
            return _FusedLoss.apply(states, weight, bias, labels, mode)
        # A narrow format's scales span the rows, so chunks would change the result.
        log_p = linear(states, weight, bias, mode).float().log_softmax(1)
        return -log_p.gather(1, labels[:, None]).sum(), -log_p.sum() / len(weight)


def logit_gradient_overflows(node: Any, upstream: Sequence[Tensor | None]) -> bool:
    """For a diagnosis: whether this autograd node is the fused loss, and is about to overflow in the logit gradient."""
    if getattr(node, "_forward_cls", None) is not _FusedLoss:
        return False
    saved = node.saved_tensors
    terms = [saved[0].new_zeros((), dtype=torch.float32) if term is None else term for term in upstream]
    with as_written(saved[0].device):
        return not all(chunk.isfinite().all() for chunk in _logit_gradients(node, saved, terms))
