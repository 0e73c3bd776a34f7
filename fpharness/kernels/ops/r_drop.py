"""The loss of R-Drop (Liang et al., 2021), over logits whose two halves are two passes over the same labels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.cpu import r_drop as kernel
from fpharness.kernels.cpu import softmax
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written
from fpharness.kernels.ops.cross_entropy import plain_terms
from fpharness.numerics.tensors import upcast

_CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**26}


def _reference(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    log_p = upcast(logits).log_softmax(1)
    first, second = _by_pass(log_p)
    return *plain_terms(log_p, labels), ((first - second) * (first.exp() - second.exp())).sum() / 2


def _by_pass(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (2, len(rows) // 2))


def _chunks(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """From [2, N, V], a few rows of both passes at a time, as log-probabilities in FP32."""
    size = max(1, _CHUNK_VALUES[logits.device.type] // logits.shape[2])
    for start in range(0, logits.shape[1], size):
        rows = slice(start, start + size)
        yield rows, upcast(logits[:, rows]).log_softmax(2)


class _TwinLoss(torch.autograd.Function):
    """It keeps only the logits, as they are. Their gradient is formed in FP32, with its scale, and rounded once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(logits, labels)
        logits, labels, sums = _by_pass(logits), _by_pass(labels[:, None]), []
        for rows, log_p in _chunks(logits):
            likelihood, smoothing = -log_p.gather(2, labels[:, rows]).sum(), -log_p.mean(2).sum()
            gap, p = log_p[0] - log_p[1], log_p.exp_()
            sums.append(torch.stack([likelihood, smoothing, gap.mul_(p[0].sub_(p[1])).sum() / 2]))
        return tuple(term.clone() for term in torch.stack(sums).sum(0))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (logits, labels), (d_likelihood, d_smoothing, d_divergence) = ctx.saved_tensors, grad_outputs
        with as_written(logits.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (logits, labels), grad_outputs)
            logits, labels = _by_pass(logits), _by_pass(labels[:, None])
            d_logits = torch.empty_like(logits)
            for rows, log_p in _chunks(logits):
                gap, p = log_p - log_p.flip(0), log_p.exp()
                gap.sub_((p * gap).sum(2, keepdim=True))  # less the divergence from the other pass
                wide = gap.mul_(p).add_(p).sub_(p.flip(0)).mul_(d_divergence / 2)
                wide.addcmul_(p, d_likelihood + d_smoothing).sub_(d_smoothing / logits.shape[2])
                d_logits[:, rows] = wide.scatter_add_(2, labels[:, rows], (-d_likelihood).expand_as(labels[:, rows]))
        return d_logits.flatten(0, 1), None


class _FusedTwinLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        peaks, masses, sums = softmax.statistics(logits).unbind(1)
        normalisers, chosen = peaks + masses.log(), logits.gather(1, labels[:, None])[:, 0]
        divergences = kernel.divergences(logits, normalisers)
        ctx.save_for_backward(logits, normalisers, divergences, labels)
        return (normalisers - chosen).sum(), (normalisers - sums / logits.shape[1]).sum(), divergences.sum() / 2

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        logits, normalisers, divergences, labels = ctx.saved_tensors
        with as_written(logits.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (logits, labels), grad_outputs)
            return kernel.gradient(logits, normalisers, divergences, labels, torch.stack(grad_outputs)), None


def r_drop_terms(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """The two sums of ``loss_terms``, and over the pairs of rows, that of the mean of their two KL divergences."""
    with as_written(logits.device):
        if len(logits) % 2 or labels.shape != logits.shape[:1]:
            raise ValueError(f"{len(logits)} rows of logits and {len(labels)} labels are not two passes")
        if fusable(logits):
            return _FusedTwinLoss.apply(logits.contiguous(), labels)
        return _TwinLoss.apply(logits, labels) if logits.numel() else _reference(logits, labels)
