"""What a plan does to a trained model's losses and gradients, against FP32 on the same batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpharness.advice.cost_model import Sensitivity
from fpharness.advice.losses import LossFunction, batch_losses
from fpharness.errors import InputError
from fpharness.kernels.context import context_with
from fpharness.machine.generators import generators_kept, seed_all
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.precision.forward import Passes
from fpharness.precision.update import Wrapper

_COORDINATES = 2**20  # of the gradient that are kept, so that memory does not grow with the model
_NEW_GRADIENTS = 0.02  # their part in the second moment, which may be zero for a rare token
_LEAST_MOMENT = 1e-8  # of the mean one
_JITTER, _JITTERS = 0.02, 4  # a share of each weight, about what FP8 moves it by; and how often


@dataclass(frozen=True)
class Subject:
    """One or more trained models, and their loss."""

    wrappers: Sequence[Wrapper]
    losses: LossFunction
    moments: Mapping[Any, Tensor]  # Adam's second ones, by parameter, if there are any

    @property
    def params(self) -> list[Tensor]:
        return list(
            {p: None for wrapper in self.wrappers for p in wrapper.parameters() if p.requires_grad and p.numel()}
        )

    @contextmanager
    def following(self, plan: Plan) -> Iterator[list[Passes]]:
        """It leaves the generators and the running statistics as they were."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            for buffer in (buffer for wrapper in self.wrappers for buffer in wrapper.model.buffers()):
                stack.callback(buffer.data.copy_, buffer.clone())
            stack.enter_context(context_with(generator=RoundingGenerator(), rounded_weights={}))
            yield [stack.enter_context(wrapper.following(plan)) for wrapper in self.wrappers]

    def scores(self, batches: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's sums and counts, with the same dropout whenever it is asked."""
        for seed, batch in enumerate(batches):
            seed_all(seed)
            yield batch_losses(self.losses, batch)[:2]


class SensitivityMeter:
    """Measures plans on two or more ``batches``."""

    def __init__(self, subject: Subject, batches: Sequence[Any]) -> None:
        self._subject, self._batches, self._params = subject, batches, subject.params
        share = min(1.0, _COORDINATES / sum(param.numel() for param in self._params))
        generator = torch.Generator().manual_seed(0)
        self._kept = [
            torch.randint(size, (math.ceil(share * size),), generator=generator) if share < 1 else torch.arange(size)
            for size in (param.numel() for param in self._params)
        ]
        self._sums, self._counts, self._gradients = self._passes_in(Plan(FP32))
        squares = self._gradients.square().mean(0)
        second = torch.ones_like(squares)
        if subject.moments:
            stored = self._sampled([subject.moments.get(p, torch.zeros_like(p)) for p in self._params])
            second = stored / stored.mean() + _NEW_GRADIENTS * squares / squares.mean() + _LEAST_MOMENT
        self._second_moments = second * squares.mean()
        self._weights = second.rsqrt() / (second.rsqrt() @ squares)
        rows = [len(p) / len(kept) if p.dim() > 1 else 0.0 for p, kept in zip(self._params, self._kept, strict=True)]
        self._rows = torch.tensor(rows).double().repeat_interleave(torch.tensor([*map(len, self._kept)]))
        if not self._weights.isfinite().all():
            raise InputError("The model's gradients are zero or not finite, even in fp32. Advice needs a sound run.")
        self.loss = float(self._sums.sum() / self._counts.sum())
        self._temperature = self._measure_temperature()

    def _sampled(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = (tensor.to_dense().flatten()[kept].cpu() for tensor, kept in zip(tensors, self._kept, strict=True))
        return torch.cat(list(parts)).double()

    def _passes_in(self, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
        """Each example's sum and count, and the gradients [batch, coordinate], which have about one norm."""
        found = []
        with self._subject.following(plan) as (passes, *_), torch.enable_grad():
            for sums, counts in self._subject.scores(self._batches):
                if not sums.requires_grad:
                    raise InputError("advise needs the gradients of losses(batch), so that cannot run under no_grad.")
                with passes.backward():
                    loss = sums.sum() / counts.sum().sqrt()
                    gradients = self._sampled(torch.autograd.grad(loss, self._params, materialize_grads=True))
                found.append((sums.detach().double().cpu(), counts.double().cpu(), gradients[None]))
        sums, counts, gradients = map(torch.cat, zip(*found, strict=True))
        return sums, counts, gradients

    def _variance(self, changes: Tensor) -> float:
        """Of the change in the loss of one count, from that of each example's sum."""
        scatter = changes - self._counts * changes.sum() / self._counts.sum()
        return float(scatter.square().sum() / self._counts.sum()) * len(changes) / (len(changes) - 1)

    @torch.no_grad()
    def _jittered_sums(self, size: float, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        with self._subject.following(Plan(FP32)):  # which also puts the weights back
            for param in (param for param in self._params if param.dim() > 1):
                param.data = param * (1 + size * torch.randn(param.shape, generator=generator).to(param))
            return torch.cat([sums.double().cpu() for sums, _ in self._subject.scores(self._batches)])

    def _measure_temperature(self) -> float:
        """The T with which noise that scatters the losses with a variance V raises their mean by V / 2T.

        It is 1 for a well calibrated log-likelihood, and twice the loss for a squared error. The rise itself would
        drown in that scatter, but for noise that is tried with both signs, whose scatter then cancels.
        """
        rise, variance, still = 0.0, 0.0, self._jittered_sums(0, 0)
        for seed in range(_JITTERS):
            up, down = self._jittered_sums(_JITTER, seed), self._jittered_sums(-_JITTER, seed)
            rise += float(((up + down) / 2 - still).sum() / self._counts.sum())
            variance += self._variance((up - down) / 2)
        return variance / (2 * rise) if rise > 0 and variance > 0 else abs(self.loss) or 1.0

    def measure(self, plan: Plan) -> Sensitivity:
        sums, _, gradients = self._passes_in(plan)
        errors, batches = gradients - self._gradients, len(gradients)
        squares = errors.square().mean(0)
        shared = (errors.sum(0).square() / batches - squares) / (batches - 1)  # the mean product of two batches'
        # A shared error b moves a matrix's row until the true gradient cancels it, which costs b^2 / 2H. The
        # curvature H is the second moment of one count's gradient, over the temperature.
        shifts = float(self._rows @ (shared / (self._second_moments + squares)))
        return Sensitivity(
            forward=self._variance(sums - self._sums) / (2 * self._temperature),
            noise=float(self._weights @ squares),
            bias=max(float(self._weights @ shared), 0.0),
            drift=max(shifts, 0.0) * self._temperature / 2 / (float(self._counts.sum()) / batches),
        )
