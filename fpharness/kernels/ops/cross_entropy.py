"""The classifier's matmul, fused with label-smoothed cross-entropy and computed in chunks of rows."""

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

# The number of logits in a chunk. On a CPU, a chunk should fit in the cache. On a GPU, fewer launches matter more.
CHUNK_VALUES = {"cpu": 2**23, "cuda": 2**27}
MIN_CHUNK_ROWS = 256  # with fewer rows, reading a large classifier's weights would dominate the time


def plain_terms(log_p: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the negative log-likelihood and the label-smoothing term (the mean of -log p), each summed over rows."""
    return -log_p.gather(1, labels[:, None]).sum(), -log_p.sum() / log_p.shape[1]


def _reference(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, mode: Mode
) -> tuple[Tensor, Tensor]:
    return plain_terms(upcast(linear(states, weight, bias, mode)).log_softmax(1), labels)


def _softmax_dtype(logits: Tensor) -> torch.dtype:
    """Return the ``dtype`` to pass to softmax, so that a GPU upcasts the logits as it reads them, without a copy."""
    return torch.promote_types(logits.dtype, torch.float32)


def _terms(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return a chunk's two loss terms, and the softmax statistics that the CPU kernel needs for their gradient."""
    if not fusable(logits):
        pieces = ((part.log_softmax(1, dtype=_softmax_dtype(part)), ids) for part, ids in in_cache(logits, labels))
        return reduce(torch.add, (torch.stack(plain_terms(*piece)) for piece in pieces)), None
    statistics = kernel.statistics(logits)
    maxima, exp_sums, logit_sums = statistics.unbind(1)
    label_and_mean = torch.stack([logits.gather(1, labels[:, None])[:, 0].float(), logit_sums / logits.shape[1]])
    return (maxima - label_and_mean + exp_sums.log()).sum(1), statistics


def _gradient(
    logits: Tensor, statistics: Tensor | None, labels: Tensor, grad_outputs: Tensor, reusable: Tensor | None
) -> Tensor:
    if statistics is not None and fusable(logits, grad_outputs):
        return kernel.gradient(logits, statistics, labels, grad_outputs, reusable)
    d_logits = torch.empty_like(logits)
    (at_label, everywhere), total = -grad_outputs, grad_outputs.sum()
    for part, ids, result in in_cache(logits, labels[:, None], d_logits):
        p = part.softmax(1, dtype=_softmax_dtype(part))
        offset = everywhere / p.shape[1]
        d_label = torch.addcmul(offset, p.gather(1, ids), total) + at_label
        torch.addcmul(offset, p, total, out=result).scatter_(1, ids, d_label.to(result.dtype))
    return d_logits


def _logits(matmul: Matmul, states: Tensor, columns: Operand, bias: Tensor | None) -> Tensor:
    return matmul.multiply(matmul.inputs(states), columns, None if bias is None else matmul.result(bias))


def _logit_gradients(ctx: Any, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the gradient of each chunk's logits. The chunks may share one buffer, to avoid fragmenting the heap."""
    states, weight, bias, labels, *kept = saved
    d_terms, d_logits = torch.stack(list(grad_outputs)), None
    chunks = zip(states.split(ctx.rows), labels.split(ctx.rows), kept[::2], kept[1::2], strict=True)
    for chunk, chunk_labels, logits, statistics in chunks:
        if logits is None:
            logits = _logits(ctx.matmul, chunk, ctx.matmul.weights(weight).T, bias)
        d_logits = _gradient(logits, statistics, chunk_labels, d_terms, d_logits)
        yield d_logits


class _FusedLoss(torch.autograd.Function):
    """The classifier and its loss. It saves one copy of the logits, where torch would save three.

    The gradient of the logits is computed and rounded in the backward pass, once the loss scale is known. So it
    underflows in exactly the same places as it would in an unfused loss.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, matmul: Matmul
    ) -> tuple[Tensor, Tensor]:
        ctx.matmul, ctx.mode = matmul, matmul.mode
        ctx.rows = max(MIN_CHUNK_ROWS, CHUNK_VALUES["cpu" if states.is_cpu else "cuda"] // len(weight))
        if matmul.mode.quantized:  # scales can span rows, so chunking would change the result
            ctx.rows = max(1, len(states))
        kept, sums, columns = [], [], matmul.weights(weight).T
        recomputed = matmul.context.recompute_logits and len(states) > ctx.rows
        for chunk, chunk_labels in zip(states.split(ctx.rows), labels.split(ctx.rows), strict=True):
            logits = _logits(matmul, chunk, columns, bias)
            terms, statistics = _terms(logits, chunk_labels)
            sums.append(terms)
            if any(ctx.needs_input_grad):
                kept += [None if recomputed else logits, statistics]
        ctx.save_for_backward(states, weight, bias, labels, *kept)
        likelihood, smoothing = torch.stack(sums).sum(0)
        return likelihood.clone(), smoothing.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, labels, *_ = saved = ctx.saved_tensors
        matmul, needed = ctx.matmul.for_backward(), ctx.needs_input_grad
        with as_written(states.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (states, weight, bias, labels, ctx.mode), grad_outputs)
            gradients = zip(states.split(ctx.rows), _logit_gradients(ctx, saved, grad_outputs), strict=True)
            sum_dtype = torch.promote_types(weight.dtype, torch.float32)
            chunked = len(states) > ctx.rows
            d_states, d_bias = [], weight.new_zeros(len(weight), dtype=sum_dtype)
            d_weight = weight.new_zeros(weight.shape, dtype=sum_dtype) if chunked and needed[1] else None
            for chunk, d_logits in gradients:
                dy = matmul.shared_gradient(d_logits)
                d_states.append(matmul.input_gradient(dy, weight))
                if d_weight is not None:
                    matmul.add_weight_gradient(d_weight, dy, chunk)
                elif needed[1]:
                    d_weight = matmul.weight_gradient(dy, chunk)
                if needed[2]:
                    d_bias.add_(column_sums(d_logits, sum_dtype))
            d_inputs = map_floats(matmul.result, (torch.cat(d_states) if chunked else d_states[0], d_weight, d_bias))
        return (*(d if need else None for d, need in zip(d_inputs, needed, strict=False)), None, None)


def loss_terms(states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the classifier to ``states`` [N, H], and return the summed NLL and label-smoothing term in FP32."""
    matmul = Matmul(mode_for(current_mode(), (states, weight)), states.device)
    with as_written(states.device):
        if len(labels) != len(states):
            raise ValueError(f"There are {len(states)} states and {len(labels)} labels")
        if matmul.mode.operands is None:
            states, weight = map_floats(matmul.result, (states, weight))
        return _FusedLoss.apply(states, weight, bias, labels, matmul)


def logit_gradient_overflows(node: Any, grad_outputs: Sequence[Tensor | None]) -> bool:
    """Return True if this autograd node is the fused loss, and the gradient of its logits would overflow."""
    if getattr(node, "_forward_cls", None) is not _FusedLoss:
        return False
    saved = node.saved_tensors
    terms = [saved[0].new_zeros((), dtype=torch.float32) if term is None else term for term in grad_outputs]
    with as_written(saved[0].device):
        return not all(chunk.isfinite().all() for chunk in _logit_gradients(node, saved, terms))
