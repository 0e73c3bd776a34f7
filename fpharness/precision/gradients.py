"""The gradients of the update in progress: adding them up in FP32, and finding out whether they are finite."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from fpharness.numerics.tensors import local, widen
from fpharness.optim.balancer import GradBalancer, loss_weights
from fpharness.precision.ranks import Gradients, Ranks, find_layout


@dataclass
class Evaluation:
    """One evaluation of a whole batch. ``gradients`` still carry the loss scale, and the norms do not."""

    gradients: Gradients
    loss: float
    norm: float
    overflowed: list[str]
    loss_norms: dict[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


def _add(total: Gradients, more: Mapping[str, Tensor]) -> Gradients:
    for name, gradient in more.items():
        total[name] = widen(total[name]).add_(gradient) if name in total else gradient
    return total


class Accumulator:
    """Takes gradients off the working weights. A lone half gradient stays half; any sum is formed in FP32."""

    def __init__(
        self, params: Mapping[str, Any], masters: Mapping[str, Any], group: Any, tied: Collection[str], norm_type: float
    ) -> None:
        self.params, self._masters = dict(params), masters
        self._group, self._tied, self._norm_type = group, tied, norm_type
        self._ranks: Ranks | None = None
        self._plain: Gradients = {}
        self._named: dict[str, Gradients] = {}
        self._loss: Tensor | None = None
        if group is not None:  # an earlier pipeline stage runs its backward passes without calling us in between
            for name, param in self.params.items():
                if param.requires_grad and param.element_size() < 4:
                    param.register_hook(unserializable_hook(lambda _, name=name: self.set_aside([name])))

    @property
    def ranks(self) -> Ranks:
        """Known from the first ``settle`` on."""
        assert self._ranks is not None
        return self._ranks

    def _meet_ranks(self, scale: float) -> None:
        has_gradients = bool(self._plain) or any(param.grad is not None for param in self.params.values())
        ranks = find_layout(self._group, self.params, self._tied, self._loss is not None, has_gradients)
        if len(scales := set(ranks.share(scale))) > 1:
            raise ValueError(
                f"The ranks have the loss scales {sorted(scales)}, and must all have the same. Give them the same "
                "options, and if one has a layer in FP16, give all of them one."
            )
        self._ranks = ranks

    def master(self, name: str) -> Tensor:
        """What the optimizer holds for that gradient."""
        return self._masters.get(name, self.params[name])

    def _take(self, names: Collection[str]) -> Gradients:
        taken = {name: self.params[name].grad for name in names if self.params[name].grad is not None}
        if sparse := [name for name, gradient in taken.items() if gradient.layout != torch.strided]:
            self.clear()
            raise ValueError(f"{sparse[0]} has a sparse gradient, which is not supported; build it with sparse=False")
        for name in taken:
            self.params[name].grad = None
        taken = {name: gradient.detach() for name, gradient in taken.items()}
        for name in self._masters.keys() & names:  # a penalty may have been computed on the masters themselves
            if (master := self._masters[name]).grad is not None:
                _add(taken, {name: master.grad.detach()})
                master.grad = None
        return {name: taken[name] for name in names if name in taken}

    def set_aside(self, names: Collection[str] | None = None) -> None:
        """Move gradients out of the next backward pass's way: by default the half ones, which it would add in half."""
        if names is None:
            names = [name for name, param in self.params.items() if param.element_size() < 4]
        _add(self._plain, self._take(names))

    def set_aside_as(self, loss_name: str) -> None:
        _add(self._named.setdefault(loss_name, {}), self._take(self.params))

    def note_loss(self, loss: Tensor) -> None:
        loss = loss.detach().sum()
        self._loss = loss if self._loss is None else self._loss + loss

    def rescale(self, factor: float) -> None:
        self.set_aside(self.params)
        for gradients in (self._plain, *self._named.values()):
            gradients.update({name: widen(gradient) * factor for name, gradient in gradients.items()})

    def clear(self) -> None:
        for param in (*self.params.values(), *self._masters.values()):
            param.grad = None
        self._plain, self._named, self._loss = {}, {}, None

    def settle(self, scale: float, balancer: GradBalancer | None, grad_clip: float) -> Evaluation:
        """Combine what has been gathered across ranks, measure it, and start afresh."""
        if self._ranks is None:
            self._meet_ranks(scale)
        ranks, p = self.ranks, self._norm_type
        self.set_aside(self.params)
        gradients, named = self._plain, self._named
        loss = self._zero() if self._loss is None else self._loss.to(self._zero().device)
        self.clear()
        gradients = ranks.combine(gradients, self.params)
        if balancer is None:
            return self._measure(gradients, scale, p, loss)

        parts = {
            name: self._measure(ranks.combine(named.get(name, {}), self.params), scale, p, loss)
            for name in ranks.union(list(named))
        }
        norms = {name: part.norm for name, part in parts.items()}
        for name, weight in loss_weights(balancer, norms, grad_clip).items():
            # An overflowed part is added as it is, so that the sum shows the overflow and names the right parameters.
            weight = weight if math.isfinite(norms[name]) else 1.0
            _add(gradients, {key: widen(gradient).mul_(weight) for key, gradient in parts.pop(name).gradients.items()})
        evaluation = self._measure(gradients, scale, p, loss)
        evaluation.loss_norms = norms
        return evaluation

    def _zero(self) -> Tensor:
        return torch.zeros((), device=next(iter(self.params.values())).device)

    def euclidean_norm(self, evaluation: Evaluation, scale: float) -> float:
        return evaluation.norm if self._norm_type == 2 else self._measure(evaluation.gradients, scale, 2).norm

    def _measure(self, gradients: Gradients, scale: float, p: float, loss: Tensor | None = None) -> Evaluation:
        loss = self._zero() if loss is None else loss
        total_loss, norm = self.ranks.measure(gradients, loss, p)
        overflowed = []
        if not math.isfinite(norm):
            own = [name for name in self.params if name in gradients and not local(gradients[name]).isfinite().all()]
            overflowed = self.ranks.union(own)
            if not overflowed:  # every value is finite, and only their squares were too large
                _, norm = self.ranks.measure(gradients, loss, p, exact=True)
        return Evaluation(gradients, total_loss, norm / scale, overflowed)
