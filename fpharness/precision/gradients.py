"""The update in progress: its micro-batches, and their gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.numerics.tensors import local, widen
from fpharness.optim.balancer import GradBalancer
from fpharness.precision.evaluation import Evaluation, add_balanced, add_gradients, measure
from fpharness.precision.masters import Master
from fpharness.precision.ranks import Gradients, ProcessLayout, Ranks
from fpharness.precision.slots import ScaledPass, Slot

_SEARCHES = 4  # of the first losses' graphs


@dataclass(eq=False)
class MicroBatch:
    loss: Tensor
    closure: Callable[[], Any] | None  # None where we were given a value
    backpropagated: bool = False


def _parameters_behind(loss: Tensor) -> list[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return [leaf for node in seen if isinstance(leaf := getattr(node, "variable", None), nn.Parameter)]


class Accumulator:
    """Gathers gradients, and notices when the user's ``zero_grad`` has dropped them."""

    def __init__(self, layout: ProcessLayout, norm_type: float, watched: bool) -> None:
        self._layout, self._norm_type = layout, norm_type
        self._ranks: Ranks | None = None
        self.slots: dict[str, Slot] = {}
        self.optimized: set[str] = set()  # the names that some optimizer holds
        self.scale_told: float | None = None  # a user who has read the scale may be applying it by hand
        self._drops: dict[str, int] = {}
        self._batches: list[MicroBatch] = []
        self._named: dict[str, Gradients] = {}  # by loss, under a balancer
        self._named_scale = 1.0
        self._strangers: list[Slot] = []
        self._searches_left = _SEARCHES if watched else 0

    def include(self, name: str, weight: Tensor, master: Tensor) -> None:
        if name not in self.slots:
            self.slots[name] = Slot.of(weight)
            self.slots[name].owners.add(self)
            self._drops[name] = self.slots[name].drops
        self.slots[name].link(master)

    def __getstate__(self) -> dict[str, Any]:
        return vars(Accumulator(self._layout, self._norm_type, True))  # a copy starts afresh, on the copied weights

    def release(self) -> None:
        self.clear()
        for slot in self.slots.values():
            slot.leave(self)
        self.slots, self._drops, self._strangers, self._searches_left = {}, {}, [], 0

    @property
    def ranks(self) -> Ranks:
        """Known from the first ``settle`` on."""
        assert self._ranks is not None
        return self._ranks

    def scaled(self, loss: Tensor, scale: float, batch: MicroBatch | None, exposed: bool) -> Tensor:
        """``loss`` times ``scale``. It counts from its backward pass on, since a ``zero_grad`` may come first."""

        def begin(gradient: Tensor) -> None:
            self.catch_up(scale)
            if batch is not None:
                batch.backpropagated = True
            ScaledPass(self, scale, exposed).announce()

        if self._searches_left and scale != 1:
            # A parameter outside the model gets a scaled gradient too. A slot stops a plain optimizer from using it.
            self._searches_left -= 1
            own = {side for slot in self.slots.values() for side in (slot.weight, slot.master)}
            outside = (p for p in _parameters_behind(loss) if p not in own and not Master.holding(p))
            self._strangers += [] if self._layout.sharded else map(Slot.of, outside)
        scaled = loss * scale
        if scaled.requires_grad:
            scaled.register_hook(begin)
        if batch is not None:
            self._batches.append(batch)
        return scaled

    def catch_up(self, scale: float) -> None:
        """Take in what has been done to the gradients since we last looked, and make them all carry ``scale``."""
        held = {name: gradient for name, slot in self.slots.items() if (gradient := slot.look()) is not None}
        if dropped := {name for name, slot in self.slots.items() if slot.drops != self._drops[name]}:
            self._drops = {name: slot.drops for name, slot in self.slots.items()}
            self._named = {
                loss: {n: g for n, g in part.items() if n not in dropped} for loss, part in self._named.items()
            }
            if not (held.keys() - dropped) & (self.optimized or held.keys()):
                self._batches = [batch for batch in self._batches if not batch.backpropagated]
                self._named = {}
        vouched = self._layout.joined or scale in (1, self.scale_told) or any(b.backpropagated for b in self._batches)
        for name, gradient in held.items():
            if gradient.layout != torch.strided:
                self.clear()
                raise ValueError(f"{name} has a sparse gradient, which is not supported; build it with sparse=False")
            if not vouched and self.slots[name].scale is None and local(gradient).any():
                self.clear()
                raise ValueError(
                    f"{name} has a gradient from a backward pass without the loss scale. Call "
                    "wrapper.scale(loss).backward() in place of loss.backward(), or drop it with zero_grad()."
                )
            self.slots[name].convert(scale)
        if self._named_scale != scale:
            for part in self._named.values():
                part.update({name: widen(gradient) * (scale / self._named_scale) for name, gradient in part.items()})
            self._named_scale = scale

    def _take(self) -> Gradients:
        return {name: gradient for name, slot in self.slots.items() if (gradient := slot.take()) is not None}

    @contextmanager
    def naming(self, scale: float, exposed: bool) -> Iterator[Callable[[str], None]]:
        """Gives a function that files what the last backward pass made under the name of its loss."""
        self.catch_up(scale)
        plain = self._take()

        def file_as(loss_name: str) -> None:
            self.catch_up(scale)
            add_gradients(self._named.setdefault(loss_name, {}), self._take())

        yield file_as
        for name in {name for part in self._named.values() for name in part} - plain.keys() if exposed else ():
            plain[name] = torch.zeros_like(self.slots[name].weight)  # for a zero_grad to leave its mark on
        for name, gradient in plain.items():
            self.slots[name].put(gradient, scale)

    def clear(self) -> None:
        self._take()
        self._drops = {name: slot.drops for name, slot in self.slots.items()}
        self._batches, self._named = [], {}

    def settle(
        self, scale: float, balancer: GradBalancer | None, grad_clip: float
    ) -> tuple[Evaluation, list[MicroBatch]]:
        """Combine what has been gathered across ranks, measure it, and start afresh."""
        self.catch_up(scale)
        gradients, named, batches = self._take(), self._named, self._batches
        self.clear()
        params = {name: slot.weight for name, slot in self.slots.items()}
        if self._ranks is None:
            self._ranks = self._layout.meet(params, scale, bool(batches), bool(gradients))
        loss = sum((batch.loss.to(self._zero().device) for batch in batches), self._zero())

        def measured(own: Gradients) -> Evaluation:
            return measure(self.ranks, own, loss, scale, self._norm_type)

        gradients, norms = self.ranks.combine(gradients, params), {}
        if balancer is not None:
            parts = {n: measured(self.ranks.combine(named.pop(n, {}), params)) for n in self.ranks.union(list(named))}
            norms = add_balanced(gradients, parts, balancer, grad_clip)
        evaluation = measured(gradients)
        evaluation.loss_norms = norms
        return evaluation, batches

    def _zero(self) -> Tensor:
        return torch.zeros((), device=next(iter(self.slots.values())).weight.device)

    def euclidean_norm(self, evaluation: Evaluation, scale: float) -> float:
        if self._norm_type == 2:
            return evaluation.norm
        return measure(self.ranks, evaluation.gradients, self._zero(), scale, 2).norm

    def by_master(self, gradients: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        return {self.slots[name].master: gradient for name, gradient in gradients.items()}
