"""The R-Drop loss (Liang et al., 2021). The two halves of the logits come from two forward passes over one batch."""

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
    """Yield the FP32 log-probabilities of ``logits`` [2, N, V], a few rows of both passes at a time."""
    size = max(1, _CHUNK_VALUES["cpu" if logits.is_cpu else "cuda"] // logits.shape[2])
    for start in range(0, logits.shape[1], size):
        rows = slice(start, start + size)
        yield rows, upcast(logits[:, rows]).log_softmax(2)


class _ChunkedLoss(torch.autograd.Function):
    """The loss in plain torch. It saves only the logits, and computes their gradient in FP32 before casting it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(logits, labels)
        logits, labels, sums = _by_pass(logits), _by_pass(labels[:, None]), []
        for rows, log_p in _chunks(logits):
            likelihood, smoothing = -log_p.gather(2, labels[:, rows]).sum(), -log_p.mean(2).sum()
            log_ratio, p = log_p[0] - log_p[1], log_p.exp_()
            sums.append(torch.stack([likelihood, smoothing, log_ratio.mul_(p[0].sub_(p[1])).sum() / 2]))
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
                log_ratio, p = log_p - log_p.flip(0), log_p.exp()
                log_ratio.sub_((p * log_ratio).sum(2, keepdim=True))  # subtract the KL divergence from the other pass
                d_chunk = log_ratio.mul_(p).add_(p).sub_(p.flip(0)).mul_(d_divergence / 2)
                d_chunk.addcmul_(p, d_likelihood + d_smoothing).sub_(d_smoothing / logits.shape[2])
                d_logits[:, rows] = d_chunk.scatter_add_(2, labels[:, rows], (-d_likelihood).expand_as(labels[:, rows]))
        return d_logits.flatten(0, 1), None


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        maxima, exp_sums, sums = softmax.statistics(logits).unbind(1)
        normalizers, label_logits = maxima + exp_sums.log(), logits.gather(1, labels[:, None])[:, 0]
        divergences = kernel.divergences(logits, normalizers)
        ctx.save_for_backward(logits, normalizers, divergences, labels)
        return (normalizers - label_logits).sum(), (normalizers - sums / logits.shape[1]).sum(), divergences.sum() / 2

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        logits, normalizers, divergences, labels = ctx.saved_tensors
        with as_written(logits.device):
            if needs_reference(grad_outputs):
                return reference_gradients(ctx, _reference, (logits, labels), grad_outputs)
            return kernel.gradient(logits, normalizers, divergences, labels, torch.stack(grad_outputs)), None


def r_drop_terms(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Return the summed NLL, the summed label-smoothing term, and the symmetric KL divergence of the two passes."""
    with as_written(logits.device):
        if len(logits) % 2 or labels.shape != logits.shape[:1]:
            raise ValueError(f"Expected two passes, but got {len(logits)} rows of logits and {len(labels)} labels")
        if fusable(logits):
            return _FusedLoss.apply(logits.contiguous(), labels)
        return _ChunkedLoss.apply(logits, labels) if logits.numel() else _reference(logits, labels)
