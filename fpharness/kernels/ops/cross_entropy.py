"""The classifier's product, fused with the label-smoothed loss."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu import softmax as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for
from fpharness.kernels.matmul import Matmul, column_sums, linear
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.operands import Operand
from fpharness.numerics.tensors import in_cache, upcast

# Logits in one chunk. On a CPU they stay in the cache between passes; on a GPU, few launches matter more.
CHUNK_VALUES = {"cpu": 2**23, "cuda": 2**27}
MIN_CHUNK_ROWS = 256  # fewer rows would make a large classifier wait for its weights


def plain_terms(log_p: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows, the sums of -log p(label) and of the mean -log p."""
    return -log_p.gather(1, labels[:, None]).sum(), -log_p.sum() / log_p.shape[1]


def _reference(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, mode: Mode
) -> tuple[Tensor, Tensor]:
    return plain_terms(upcast(linear(states, weight, bias, mode)).log_softmax(1), labels)


def _wide_type(logits: Tensor) -> torch.dtype:
    """Given this, a GPU's softmax widens as it reads."""
    return torch.promote_types(logits.dtype, torch.float32)


def _terms(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    """A chunk's two sums of -log p, and whatever else the kernel wants back for their gradient."""
    if not fusable(logits):
        pieces = ((part.log_softmax(1, dtype=_wide_type(part)), own) for part, own in in_cache(logits, labels))
        return reduce(torch.add, (torch.stack(plain_terms(*piece)) for piece in pieces)), None
    peaks, masses, sums = (statistics := kernel.statistics(logits)).unbind(1)
    chosen = torch.stack([logits.gather(1, labels[:, None])[:, 0].float(), sums / logits.shape[1]])
    return (peaks - chosen + masses.log()).sum(1), statistics


def _gradient(
    logits: Tensor, statistics: Tensor | None, labels: Tensor, grad_outputs: Tensor, spare: Tensor | None
) -> Tensor:
    if statistics is not None and fusable(logits, grad_outputs):
        return kernel.gradient(logits, statistics, labels, grad_outputs, spare)
    d_logits, (at_label, everywhere), total = torch.empty_like(logits), -grad_outputs, grad_outputs.sum()
    for part, own, result in in_cache(logits, labels[:, None], d_logits):
        p = part.softmax(1, dtype=_wide_type(part))
        chosen = torch.addcmul(offset := everywhere / p.shape[1], p.gather(1, own), total) + at_label
        torch.addcmul(offset, p, total, out=result).scatter_(1, own, chosen.to(result.dtype))
    return d_logits


def _logits(product: Matmul, states: Tensor, columns: Operand, bias: Tensor | None) -> Tensor:
    return product.multiply(product.inputs(states), columns, None if bias is None else product.result(bias))


def _logit_gradients(ctx: Any, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Each may overwrite the last, or the heap would fragment."""
    (states, weight, bias, labels, *kept), both, last = saved, torch.stack(list(grad_outputs)), None
    chunks = zip(states.split(ctx.rows), labels.split(ctx.rows), kept[::2], kept[1::2], strict=True)
    for chunk, wanted, own, statistics in chunks:
        logits = _logits(ctx.product, chunk, ctx.product.weights(weight).T, bias) if own is None else own
        yield (last := _gradient(logits, statistics, wanted, both, last))


class _FusedLoss(torch.autograd.Function):
    """It keeps one copy of the logits, where torch keeps three.

    The logit gradient is formed in the backward pass, once the loss scale is known, and is rounded then. So it
    underflows exactly where an unfused loss would.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, product: Matmul
    ) -> tuple[Tensor, Tensor]:
        ctx.product, ctx.mode = product, product.mode
        ctx.rows = max(MIN_CHUNK_ROWS, CHUNK_VALUES[states.device.type] // len(weight))
        if product.mode.roles.scaling is not None:  # its scales span the rows, so chunks would change the result
            ctx.rows = max(1, len(states))
        kept, sums, columns = [], [], product.weights(weight).T
        recomputed = product.context.recompute_logits and len(states) > ctx.rows
        for chunk, wanted in zip(states.split(ctx.rows), labels.split(ctx.rows), strict=True):
            logits = _logits(product, chunk, columns, bias)
            terms, statistics = _terms(logits, wanted)
            sums.append(terms)
            if any(ctx.needs_input_grad):
                kept += [None if recomputed else logits, statistics]
        ctx.save_for_backward(states, weight, bias, labels, *kept)
        likelihood, smoothing = torch.stack(sums).sum(0)
        return likelihood.clone(), smoothing.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, labels, *_ = saved = ctx.saved_tensors
        product, needed = ctx.product, ctx.needs_input_grad
        with as_written(states.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (states, weight, bias, labels, ctx.mode), grad_outputs)
            gradients = zip(states.split(ctx.rows), _logit_gradients(ctx, saved, grad_outputs), strict=True)
            wide, several = torch.promote_types(weight.dtype, torch.float32), len(states) > ctx.rows
            d_states, d_bias = [], weight.new_zeros(len(weight), dtype=wide)
            d_weight = weight.new_zeros(weight.shape, dtype=wide) if several and needed[1] else None
            for chunk, d_logits in gradients:
                d_states.append(product.input_gradient(dy := product.for_both_gradients(d_logits), weight))
                if d_weight is not None:
                    product.add_weight_gradient(d_weight, dy, chunk)
                elif needed[1]:
                    d_weight = product.weight_gradient(dy, chunk)
                if needed[2]:
                    d_bias.add_(column_sums(d_logits, wide))
            d_inputs = map_floats(product.result, (torch.cat(d_states) if several else d_states[0], d_weight, d_bias))
        return (*(d if need else None for d, need in zip(d_inputs, needed, strict=False)), None, None)


def loss_terms(states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows of ``states``, the sums of -log p(label) and of the mean -log p. Both are FP32."""
    product = Matmul(mode_for(current_mode(), (states, weight)), states.device)
    with as_written(states.device):
        if len(labels) != len(states):
            raise ValueError(f"There are {len(states)} states and {len(labels)} labels")
        if product.mode.operands is None:
            states, weight = map_floats(product.result, (states, weight))
        return _FusedLoss.apply(states, weight, bias, labels, product)


def logit_gradient_overflows(node: Any, grad_outputs: Sequence[Tensor | None]) -> bool:
    """For a diagnosis: whether this autograd node is the fused loss, and is about to overflow in the logit gradient."""
    if getattr(node, "_forward_cls", None) is not _FusedLoss:
        return False
    saved = node.saved_tensors
    terms = [saved[0].new_zeros((), dtype=torch.float32) if term is None else term for term in grad_outputs]
    with as_written(saved[0].device):
        return not all(chunk.isfinite().all() for chunk in _logit_gradients(node, saved, terms))
