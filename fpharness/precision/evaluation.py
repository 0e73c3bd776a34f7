"""Reducing, measuring, unscaling and clipping one batch's gradients, before the optimizer gets them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fpharness.numerics.tensors import local, non_finite, rounds_to_nearest, upcast
from fpharness.optim.balancer import GradBalancer, loss_weights
from fpharness.optim.rules import StepInputs, UpdateRule
from fpharness.precision.ranks import Gradients, Ranks
from fpharness.torch_compat import foreach_mul_

Losses = Tensor | Mapping[str, Tensor]


def total_of(loss: Losses) -> Tensor:
    """Return the loss, or the sum of the named losses, in at least FP32."""
    parts = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"The loss must be a tensor or a mapping of named tensors, not {loss!r}")
    return sum(map(upcast, parts[1:]), upcast(parts[0]))


def add_gradients(total: Gradients, more: Mapping[str, Tensor]) -> None:
    for name, gradient in more.items():
        total[name] = upcast(total[name]).add_(gradient) if name in total else gradient


@dataclass(eq=False)
class MicroBatch:
    loss: Tensor
    closure: Callable[[], Any] | None  # None if the user passed the loss itself
    backpropagated: bool = False


@dataclass
class Evaluation:
    """The loss and the gradients of one batch. The gradients still include the loss ``scale``; the norms do not."""

    scale: float
    ranks: Ranks = field(default_factory=Ranks)
    grad_clip: float = math.inf
    norm_type: float = 2.0
    batches: Sequence[MicroBatch] = ()
    local_loss: Tensor = field(default_factory=lambda: torch.zeros(()))  # summed over this rank's micro-batches
    params: Mapping[str, Tensor] = field(default_factory=dict)
    gradients: Gradients = field(default_factory=dict)
    gradients_by_loss: dict[str, Gradients] = field(default_factory=dict)  # only under a balancer
    # Each gradient's norm, measured before the user's code could change grad.
    original_norms: Gradients = field(default_factory=dict)
    reduced_by_ddp: Collection[Tensor] = ()
    # These are set by measure, and are equal on all ranks.
    finite: bool = False
    loss: float = 0.0
    norm: float = 0.0
    overflowed: list[str] = field(default_factory=list)  # the names of the parameters
    loss_norms: dict[str, float] = field(default_factory=dict)  # the gradient norm of each named loss

    def reduce_across_ranks(self) -> None:
        """Reduce the gradients across ranks, except for those that DDP has already reduced."""
        ranks, gradients = self.ranks, self.gradients
        if ranks.group is None:
            return
        # Check that DDP really reduced each gradient: its norm must then be the same on all ranks.
        done = ranks.with_equal_norms(gradients, {n: p for n, p in self.params.items() if p in self.reduced_by_ddp})
        rest = {name: param for name, param in self.params.items() if name not in done}
        self.gradients = {name: gradients[name] for name in gradients if name in done} | ranks.reduce(gradients, rest)

    def measure(self, balancer: GradBalancer | None) -> None:
        """Compute the loss and the gradient norm over all ranks, and find out whether anything overflowed."""
        if balancer is not None:
            self._add_balanced_losses(balancer)
        self.loss, self.norm, self.overflowed = self._measure(self.gradients, self.norm_type, self.original_norms)
        self.finite = math.isfinite(self.loss) and math.isfinite(self.norm)

    def _measure(self, gradients: Gradients, p: float, original_norms: Gradients) -> tuple[float, float, list[str]]:
        """Return the loss, the unscaled p-norm of ``gradients``, and the names of those that overflowed."""
        measured = dict(gradients)
        if original_norms:  # this adds 0 to the norm, or NaN if any of them overflowed
            measured[""] = 0 * torch.stack([norm.to(self.local_loss.device) for norm in original_norms.values()]).sum()
        loss, norm = self.ranks.loss_and_norm(measured, self.local_loss, p)
        overflowed = []
        if not math.isfinite(norm):
            overflowed = self.ranks.union(non_finite([*gradients.items(), *original_norms.items()]))
            if not overflowed:  # the gradients are finite, and only their squares overflowed FP32
                _, norm = self.ranks.loss_and_norm(gradients, self.local_loss, p, exact=True)
        return loss, norm / self.scale, overflowed

    def _add_balanced_losses(self, balancer: GradBalancer) -> None:
        """Reduce each named loss's gradients across ranks, and add them to ``gradients`` with the balancer's weight."""
        by_loss = self.gradients_by_loss
        for name in self.ranks.union(list(by_loss)):
            by_loss[name] = self.ranks.reduce(by_loss.get(name, {}), self.params)
            _, self.loss_norms[name], _ = self._measure(by_loss[name], self.norm_type, {})
        for name, weight in loss_weights(balancer, self.loss_norms, self.grad_clip).items():
            # Gradients that overflowed are added as they are, so that the skip names the right parameters.
            weight = weight if math.isfinite(self.loss_norms[name]) else 1.0
            add_gradients(self.gradients, {key: upcast(part).mul_(weight) for key, part in by_loss.pop(name).items()})

    def euclidean_norm(self) -> float:
        """Return the unscaled 2-norm, whichever norm is used for clipping. Every rank must call this."""
        return self.norm if self.norm_type == 2 else self._measure(self.gradients, 2, {})[1]

    def by_parameter(self) -> dict[Tensor, Tensor]:
        return {self.params[name]: gradient for name, gradient in self.gradients.items()}

    def unscale_and_clip(self, rules: Sequence[UpdateRule], half_moments: Collection[Tensor] = ()) -> StepInputs:
        """Leave the unscaled, clipped gradients in ``grad``, and return whatever else the ``rules`` need to step."""
        clip_factor = min(1.0, self.grad_clip / (self.norm + 1e-6))
        clipped_norm = self.euclidean_norm() * clip_factor if any(rule.needs_global_norm for rule in rules) else None
        self.move_to_grad(clip_factor / self.scale)
        return StepInputs(self.by_parameter(), clip_factor / self.scale, half_moments, clipped_norm)

    def move_to_grad(self, factor: float) -> None:
        """Multiply the gradients by ``factor``, and put them in ``grad``.

        The gradients of half-precision weights stay in ``self.gradients``, still scaled, because unscaling could make
        them underflow. Under ``bf16-cast``, they are moved to ``grad`` like the others.
        """
        moved = []
        for name in list(self.gradients):
            param = self.params[name]
            if param.element_size() >= 4 or rounds_to_nearest(param):
                param.grad = self.gradients.pop(name).to(param.dtype)
                moved.append(local(param.grad))
        if moved and factor != 1:
            foreach_mul_(moved, factor)
