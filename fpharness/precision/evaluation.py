"""From the gradients of a whole batch on this process to their norm and their verdict, equal on all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fpharness.numerics.tensors import non_finite, upcast
from fpharness.optim.balancer import GradBalancer, loss_weights
from fpharness.precision.ranks import Gradients, Ranks


@dataclass
class Evaluation:
    """One evaluation of a whole batch. ``gradients`` are still times ``scale``, and the norms are not."""

    gradients: Gradients
    scale: float
    loss: float
    norm: float
    overflowed: list[str]
    loss_norms: dict[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


def add_gradients(total: Gradients, more: Mapping[str, Tensor]) -> Gradients:
    for name, gradient in more.items():
        total[name] = upcast(total[name]).add_(gradient) if name in total else gradient
    return total


def measure(
    ranks: Ranks, gradients: Gradients, loss: Tensor, scale: float, p: float, arrived: Gradients | None = None
) -> Evaluation:
    """``arrived`` has their norms from before the user's code could change them. An overflow there counts too."""
    flag = {"": 0 * torch.stack([norm.to(loss.device) for norm in arrived.values()]).sum()} if arrived else {}
    total_loss, norm = ranks.measure(gradients | flag, loss, p)
    overflowed = []
    if not math.isfinite(norm):
        overflowed = ranks.union(non_finite([*gradients.items(), *(arrived or {}).items()]))
        if not overflowed:  # every value is finite, and only their squares were too large
            _, norm = ranks.measure(gradients, loss, p, exact=True)
    return Evaluation(gradients, scale, total_loss, norm / scale, overflowed)


def add_balanced(
    total: Gradients, parts: dict[str, Evaluation], balancer: GradBalancer, grad_clip: float
) -> dict[str, float]:
    """Move each named loss's gradient into ``total`` with its weight, and return their norms."""
    norms = {name: part.norm for name, part in parts.items()}
    for name, weight in loss_weights(balancer, norms, grad_clip).items():
        # An overflowed part is added as it is, so that the sum shows the overflow and names the right parameters.
        weight = weight if math.isfinite(norms[name]) else 1.0
        add_gradients(total, {key: upcast(part).mul_(weight) for key, part in parts.pop(name).gradients.items()})
    return norms
