"""Where one weight's gradient collects, whoever runs the backward pass.

It stays in ``grad``, on the weight and on its master alike, so that ``zero_grad`` on either side drops it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod, WeakSet, WeakValueDictionary, finalize

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fpharness.numerics.tensors import local, widen
from fpharness.precision.misuse import guard, unguard

_BY_WEIGHT: WeakValueDictionary[int, "Slot"] = WeakValueDictionary()
_PASSES: dict[int, list["ScaledPass"]] = {}  # by autograd's id of each backward pass under way


class ScaledPass:
    """A backward pass from a loss times ``scale``. It may reach the weights of other wrappers, as in a GAN."""

    def __init__(self, owner: Any, scale: float, exposed: bool) -> None:
        self.owner, self.scale = owner, scale
        self.exposed = exposed  # the caller gets control again before the update

    def announce(self) -> None:
        """Call it from inside the pass."""
        task = torch._C._current_graph_task_id()
        _PASSES.setdefault(task, []).append(self)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _PASSES.pop(task, None))  # type: ignore[arg-type]


def _set_grad(param: Tensor, gradient: Tensor | None) -> None:
    """torch wants a ``grad`` of the parameter's own type, and checks that only as it is assigned."""
    if gradient is None or gradient.dtype == param.dtype:
        param.grad = gradient
        return
    if gradient.layout != torch.strided:  # it only has to last until the accumulator refuses it
        param.grad = gradient.to(param.dtype)
        return
    data, gradient.data = gradient.data, param.data
    param.grad, gradient.data = gradient, data


class Slot:
    """A lone half gradient stays half, and any sum is formed in FP32. All wrappers of a weight share its slot."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self._sides = weight, [weight]
        self.owners: WeakSet[Any] = WeakSet()
        self.scale: float | None = None  # that the gradient carries, if the pass that made it said so
        self.drops = 0  # how often the user has dropped the gradient
        self._held: Tensor | None = None
        self._version = 0  # of that, as last seen
        self._arriving: ScaledPass | None = None
        self._hooks: list[RemovableHandle] = []
        finalize(self, _remove, self._hooks)
        self._watch(weight)

    @staticmethod
    def of(weight: Tensor) -> "Slot":
        return _BY_WEIGHT.get(id(weight)) or _BY_WEIGHT.setdefault(id(weight), Slot(weight))

    @property
    def master(self) -> Tensor:
        return self._sides[-1]

    def link(self, master: Tensor) -> None:
        """A penalty may be computed on the master itself, so its gradients collect here too."""
        if master is not self.master:
            held = self.look()
            self._sides = [self.weight, master]
            self._watch(master)
            self._hold(held)

    def leave(self, owner: Any) -> None:
        self.owners.discard(owner)
        if not self.owners:
            _remove(self._hooks)
            _BY_WEIGHT.pop(id(self.weight), None)

    def _watch(self, param: Tensor) -> None:
        if param.is_floating_point() and param.is_leaf and not param.is_inference():
            trainable, param.requires_grad = param.requires_grad, True  # a frozen one takes no hook, and may thaw
            self._hooks.append(
                param.register_hook(_hook(self._before_weight if param is self.weight else self._before))
            )
            self._hooks.append(param.register_post_accumulate_grad_hook(_hook(self._after)))
            param.requires_grad = trainable

    def _hold(self, gradient: Tensor | None) -> None:
        for side in self._sides:
            if side.grad is not gradient:
                _set_grad(side, gradient)
        self._held, self._version = gradient, 0 if gradient is None else gradient._version

    def look(self) -> Tensor | None:
        """The gradient, after what the user has done to ``grad`` on either side."""
        before = unguard(self._held)
        gradient = next((side.grad for side in self._sides if side.grad is not before), before)
        if gradient is not before or (gradient is not None and gradient._version != self._version):
            if before is not None and (gradient is None or not local(gradient).any()):
                self.drops, self.scale = self.drops + 1, None
            self._hold(gradient)
        return gradient

    def convert(self, scale: float) -> None:
        """Make the gradient carry ``scale``."""
        gradient = self.look()
        if gradient is not None and self.scale not in (None, scale):
            self._hold(widen(gradient) * (scale / (self.scale or 1)))
        self.scale = scale if gradient is not None else None

    def _before(self, arriving: Tensor) -> None:
        passes = _PASSES.get(torch._C._current_graph_task_id(), [])
        self._arriving = next((each for each in passes if each.owner in self.owners), passes[-1] if passes else None)
        if (gradient := self.look()) is not None:
            if gradient.element_size() < 4:
                self._hold(widen(gradient))
            if self._arriving is not None:
                self.scale = self.scale or 1
                self.convert(self._arriving.scale)

    def _before_weight(self, arriving: Tensor) -> Tensor:
        """Autograd never reaches the master, so we call the hooks that the user has put on it."""
        self._before(arriving)
        theirs = self.master._backward_hooks if self.master is not self.weight else None
        for key, hook in (theirs or {}).items():
            if all(key != ours.id for ours in self._hooks) and (changed := hook(widen(arriving))) is not None:
                arriving = changed.to(arriving.dtype)
        return arriving

    def _after(self, param: Tensor) -> None:
        self._hold(param.grad)
        if (arrived := self._arriving) is not None:
            self.scale = arrived.scale
        if arrived is None or arrived.exposed or arrived.owner not in self.owners:
            guard(self._held, self.scale or 1, len(self._sides) > 1, arrived and arrived.owner)

    def take(self) -> Tensor | None:
        gradient, self.scale = self.look(), None
        self._hold(None)
        return gradient.detach() if gradient is not None and gradient.requires_grad else gradient

    def put(self, gradient: Tensor, scale: float) -> None:
        self._hold(gradient)
        self.scale = scale


def _hook(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """The garbage collector cannot see through a tensor's hooks, so a strong reference would keep the model forever."""
    reference = WeakMethod(method)
    return unserializable_hook(lambda tensor: found(tensor) if (found := reference()) else None)


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
