"""Measures what a plan does to a trained model's losses and gradients, against FP32 on the same batches and dropout.

- **Forward loss.** On a few batches, the mean change in loss is drowned by its scatter. So we measure the variance V
  of the change instead. To second order, the mean rises by V / 2T, where T is the loss's *temperature*. If the
  loss function gives only each batch's mean, V rests on too few values, so the mean change is used as well.
- **Noise** is the squared norm of the gradient's error, divided by that of the FP32 gradient. Both norms weight each
  coordinate by 1 / sqrt(v), where v is Adam's second moment, because Adam scales its steps that way.
- **Bias** is the same ratio for the part of the error that all batches share. The mean product of two different
  batches' errors estimates its square, since their independent parts cancel.
- **Drift.** A bias b moves a weight until the true gradient cancels it, which raises the loss by b^2 / 2H. We take the
  curvature H from the Fisher approximation: the second moment of one token's gradient, divided by T.

A *token* here is whatever the loss function counts. Nothing needs logits, so any loss will do.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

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

_COORDINATES = 2**20  # only this many gradient coordinates are sampled, so that memory does not grow with the model
# Adam's second moment may be 0 for a rare token, so we add the squares of the measured gradients with this weight.
_NEW_GRADIENTS = 0.02
_MIN_MOMENT = 1e-8  # relative to the mean second moment
# To measure T, we add noise of this relative size to the weights. It is about as large as FP8's rounding error.
_JITTER = 0.02
_JITTER_DRAWS = 4
_JITTER_DRAWS_BY_BATCH = 12  # a draw says less about T if there is only one loss for each batch


@contextmanager
def _differentiable(rnn: nn.RNNBase) -> Iterator[None]:
    """Run an RNN that is in eval mode as if it were training without dropout. cuDNN has no backward in eval mode.

    This uses hooks, because the user's loss function may itself call ``eval()``.
    """
    saved = []

    def before(*_: Any) -> None:
        saved.append((rnn.training, rnn.dropout))
        rnn.training, rnn.dropout = True, rnn.dropout * rnn.training

    def after(*_: Any) -> None:
        if saved:
            rnn.training, rnn.dropout = saved.pop()

    with rnn.register_forward_pre_hook(before), rnn.register_forward_hook(after, always_call=True):
        yield


@dataclass(frozen=True)
class Subject:
    """The trained models that are to be measured, and their loss function."""

    wrappers: Sequence[Wrapper]
    losses: LossFunction
    moments: Mapping[Any, Tensor]  # Adam's second moments by parameter, or empty with another optimizer

    @property
    def params(self) -> list[Tensor]:
        unique = dict.fromkeys(param for wrapper in self.wrappers for param in wrapper.parameters())
        return [param for param in unique if param.requires_grad and param.numel()]

    @contextmanager
    def following(self, plan: Plan) -> Iterator[list[Passes]]:
        """Run the models under ``plan``. Afterwards, restore the random generators and the models' buffers."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            for buffer in (buffer for wrapper in self.wrappers for buffer in wrapper.model.buffers()):
                stack.callback(buffer.data.copy_, buffer.clone())
            for module in {module for wrapper in self.wrappers for module in wrapper.model.modules()}:
                if isinstance(module, nn.RNNBase):
                    stack.enter_context(_differentiable(module))
            stack.enter_context(context_with(generator=RoundingGenerator(), rounded_weights={}))
            yield [stack.enter_context(wrapper.following(plan)) for wrapper in self.wrappers]

    def scores(self, batches: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's summed losses and counts. Every call uses the same dropout masks."""
        for seed, batch in enumerate(batches):
            seed_all(seed)
            yield batch_losses(self.losses, batch)[:2]


def _standard_error(values: Tensor) -> float:
    """Return the standard error of the mean of independent values."""
    return float(values.std()) / math.sqrt(len(values))


class SensitivityMeter:
    """Measures plans on two or more ``batches``."""

    def __init__(self, subject: Subject, batches: Sequence[Any]) -> None:
        self._subject, self._batches, self._params = subject, batches, subject.params
        share = min(1.0, _COORDINATES / sum(param.numel() for param in self._params))
        generator = torch.Generator().manual_seed(0)
        self._indices = [
            torch.randint(size, (math.ceil(share * size),), generator=generator) if share < 1 else torch.arange(size)
            for size in (param.numel() for param in self._params)
        ]
        self._sums, self._counts, self._gradients = self._losses_and_gradients(Plan(FP32))
        squares = self._gradients.square().mean(0)
        second = torch.ones_like(squares)
        if subject.moments:
            stored = self._sampled([subject.moments.get(p, torch.zeros_like(p)) for p in self._params])
            second = stored / stored.mean() + _NEW_GRADIENTS * squares / squares.mean() + _MIN_MOMENT
        self._second_moments = second * squares.mean()
        self._norm_weights = second.rsqrt() / (second.rsqrt() @ squares)
        # The drift assumes that the values in a matrix's row move together. So it sums over rows, and leaves out 1-D
        # parameters.
        rows = [
            len(p) / len(indices) if p.dim() > 1 else 0.0
            for p, indices in zip(self._params, self._indices, strict=True)
        ]
        self._drift_weights = torch.tensor(rows).double().repeat_interleave(torch.tensor([*map(len, self._indices)]))
        if not self._norm_weights.isfinite().all():
            raise InputError("The model's gradients are zero or not finite, even in fp32, so it cannot be measured.")
        self.loss = float(self._sums.sum() / self._counts.sum())
        self._by_batch = len(self._sums) == len(batches)
        self._temperature, self._temperature_error = self._measure_temperature()

    def _sampled(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = (
            tensor.to_dense().flatten()[indices].cpu() for tensor, indices in zip(tensors, self._indices, strict=True)
        )
        return torch.cat(list(parts)).double()

    def _losses_and_gradients(self, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
        """Return each example's summed loss and count under ``plan``, and the gradients [batch, coordinate]."""
        results = []
        with self._subject.following(plan) as (passes, *_), torch.enable_grad():
            for sums, counts in self._subject.scores(self._batches):
                if not sums.requires_grad:
                    raise InputError("advise needs the gradients of losses(batch), so it must not use no_grad.")
                with passes.backward():
                    loss = sums.sum() / counts.sum().sqrt()  # gives batches of any size about the same gradient norm
                    gradients = self._sampled(torch.autograd.grad(loss, self._params, materialize_grads=True))
                results.append((sums.detach().cpu().double(), counts.cpu().double(), gradients[None]))
        sums, counts, gradients = map(torch.cat, zip(*results, strict=True))
        return sums, counts, gradients

    def _squares(self, changes: Tensor) -> Tensor:
        """Return values whose mean is the variance of the per-token change, given each example's summed change."""
        scatter = changes - self._counts * changes.sum() / self._counts.sum()
        return scatter.square() / self._counts.mean() * len(changes) / (len(changes) - 1)

    @torch.no_grad()
    def _jittered_sums(self, size: float, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        with self._subject.following(Plan(FP32)):  # this restores the weights on exit
            for param in (param for param in self._params if param.dim() > 1):
                param.data = param * (1 + size * torch.randn(param.shape, generator=generator).to(param))
            return torch.cat([sums.cpu().double() for sums, _ in self._subject.scores(self._batches)])

    def _measure_temperature(self) -> tuple[float, float]:
        """Return T and its relative error. Noise that scatters the losses with variance V raises their mean by V / 2T.

        T is 1 for a well-calibrated log-likelihood, and twice the loss for a squared error. We add the same noise to
        the weights with both signs. The mean of the two losses then gives the rise, and half of their difference gives
        the scatter.
        """
        draws, unjittered = [], self._jittered_sums(0, 0)
        for seed in range(_JITTER_DRAWS_BY_BATCH if self._by_batch else _JITTER_DRAWS):
            up, down = self._jittered_sums(_JITTER, seed), self._jittered_sums(-_JITTER, seed)
            rise = ((up + down) / 2 - unjittered).sum() / self._counts.sum()
            draws.append((rise, self._squares((up - down) / 2).mean()))
        rises, variances = torch.tensor(draws).T
        if not (rises.mean() > 0 and variances.mean() > 0):
            return abs(self.loss) or 1.0, 1.0
        error = _standard_error(variances / variances.mean() - rises / rises.mean())
        return float(variances.mean() / (2 * rises.mean())), min(error, 1.0)

    def _forward_loss(self, changes: Tensor) -> tuple[float, float]:
        """Return the rise f in the mean loss and its standard error, given the change in each example's summed loss.

        The summed change of n tokens has mean nf and variance 2Tnf. For a whole batch the mean can stand out from the
        scatter, so we solve for the f that explains the mean square, which is the maximum-likelihood estimate.
        """
        temperature, counts = self._temperature, self._counts
        if self._by_batch:
            square, size = float(changes.square().sum() / counts.sum()), float(counts.square().sum() / counts.sum())
            rise = square / (temperature + math.sqrt(temperature**2 + size * square))
            gain = 1 + size * rise / temperature  # the Fisher information, relative to that of the scatter alone
            return rise, rise * math.hypot(math.sqrt(2 / len(changes) / gain), self._temperature_error / gain)
        rises = self._squares(changes) / (2 * temperature)
        rise = float(rises.mean())
        # The standard error is at least what normally distributed changes would give.
        se = max(_standard_error(rises), rise * math.sqrt(2 / (len(rises) - 1)))
        return rise, math.hypot(se, rise * self._temperature_error)

    def measure(self, plan: Plan) -> Sensitivity:
        sums, _, gradients = self._losses_and_gradients(plan)
        forward, forward_se = self._forward_loss(sums - self._sums)
        errors, batches = gradients - self._gradients, len(gradients)
        squares = errors.square()
        shared = errors * (errors.sum(0) - errors) / (batches - 1)  # each batch's estimate of the squared bias
        noises = squares @ self._norm_weights
        shifts = shared @ (self._drift_weights / (self._second_moments + squares.mean(0)))
        drifts = shifts * self._temperature / 2 / (float(self._counts.sum()) / batches)
        drift = max(float(drifts.mean()), 0.0)
        # The product of two batches' errors appears in both of their estimates, which doubles the standard error. With
        # only two batches there is just one product, and so no spread to measure.
        drift_se = 2 * _standard_error(drifts) if batches > 2 else abs(float(drifts[0])) / 2
        return Sensitivity(
            forward=forward,
            noise=float(noises.mean()),
            bias=max(float(shared.mean(0) @ self._norm_weights), 0.0),
            drift=drift,
            forward_se=forward_se,
            noise_se=_standard_error(noises),
            drift_se=math.hypot(drift_se, drift * self._temperature_error),
        )
