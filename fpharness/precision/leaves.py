"""Keeping the loss scale out of ``grad``, whoever runs the backward pass.

A ``Leaf`` is the first hook of a parameter, and unscales each gradient as it arrives. While no hook of the user's can
look, the gradients stay scaled until the pass ends, and are then unscaled together.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.gradient_norm import norms
from fpharness.numerics.tensors import HALF_TYPES, is_sharded, local, rounds_to_nearest, stored, upcast
from fpharness.precision.scaler import LossScaler
from fpharness.torch_compat import (
    at_end_of_backward,
    foreach_mul_,
    gradient_hooks,
    is_accumulating,
    version_of,
    without_function_modes,
)

_THREAD = threading.local()


@dataclass(eq=False)
class Clipping:
    """A wrapper's ``grad_clip``. The parameters keep it, since a plain loop need not keep the wrapper."""

    model: nn.Module
    norm_type: float
    limit: float = math.inf


class BackwardPass:
    """One that starts from ``wrapper.scale``. Its ``scale`` is None in a mode without loss scaling."""

    def __init__(self, scale: float | None, in_bulk: bool, end: Callable[[], None]) -> None:
        self.scale, self.in_bulk, self._end = scale, in_bulk, end

    def begin(self, leaves: Iterable["Leaf"]) -> None:
        """Call it from inside the pass. Only autograd keeps this object, so a pass that fails leaves nothing behind."""
        _THREAD.backward_pass = ref(self)  # for parameters that a reentrant checkpoint hides
        for leaf in leaves:
            leaf.claim = ref(self)
        at_end_of_backward(
            lambda: at_end_of_backward(self._finish)
        )  # last of all, when DDP and fully_shard have reduced

    def _finish(self) -> None:
        with without_function_modes():
            self._end()


def _no_pass() -> BackwardPass | None:
    return None


def _identity(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))


class Leaf:
    """What is known of one parameter's ``grad``. All the wrappers that meet the parameter share it."""

    __torch_unserializable__ = True

    def __init__(self, param: Any) -> None:
        self.param = param
        self.owners: WeakSet[Any] = WeakSet()
        self.needs_scale = False  # its mode has loss scaling
        self.needs_wrapper = False  # which combines the ranks' gradients
        self.chained_to: LossScaler | None = None  # a plain backward pass brings this scale along, as in a pipeline
        self.clipping: Clipping | None = None
        self.vet: Callable[[Any], None] | None = None  # checks for overflow before an optimizer's own step
        self.claim: Callable[[], BackwardPass | None] = _no_pass
        self.probes: list[Callable[[Tensor | None], None]] = []  # they see each gradient as it arrives, with the scale
        self.after_accumulating: list[Callable[[], None]] = []
        self.generation = 0
        self._forget()
        trainable, param.requires_grad = param.requires_grad, True  # a frozen one takes no hook, and may thaw
        self._handles = param.register_hook(self), param.register_post_accumulate_grad_hook(_after_accumulating)
        param.requires_grad = trainable
        for hooks in gradient_hooks(param):
            for key in list(hooks)[:-1]:  # the user's come after ours
                hooks[key] = hooks.pop(key)

    def _forget(self) -> None:
        self.generation += 1
        self.carried = 1.0  # the scale that is in grad now
        self.unchecked = False  # it may have overflowed, or be one rank's, so only a wrapper may apply it
        self.unannounced = False  # it needs the scale, and came from a plain backward pass
        self.norm: Tensor | None = None  # before the user's code could change it; not finite after any overflow
        self._seen: tuple[int, int] | None = None

    @staticmethod
    def on(param: Tensor) -> "Leaf | None":
        first = next(iter(gradient_hooks(param)[0].values()), None)
        return first if isinstance(first, Leaf) else None

    @staticmethod
    def of(param: Tensor) -> "Leaf":
        return Leaf.on(param) or Leaf(param)

    def leave(self, owner: Any) -> None:
        self.owners.discard(owner)
        self.needs_scale = self.needs_wrapper = False
        self.chained_to = self.clipping = None
        for handle in () if self.owners else self._handles:
            handle.remove()

    @property
    def watched(self) -> bool:
        """Whether the user has a hook on the parameter."""
        return sum(map(len, gradient_hooks(self.param))) > len(self._handles)

    def _running(self) -> BackwardPass | None:
        return self.claim() or getattr(_THREAD, "backward_pass", _no_pass)()

    def __call__(self, arriving: Tensor | None) -> Tensor | None:
        with without_function_modes():  # a scope would cost more than the work
            return self._arrive(arriving)

    def _arrive(self, arriving: Tensor | None) -> Tensor | None:
        for probe in self.probes:
            probe(arriving)
        claim = self.claim()
        if (claim is not None and claim.in_bulk) or arriving is None or not is_accumulating():
            return None
        self.notice_drop()
        carry([self], 1.0)
        half_sum = self.param.grad is not None and self.param.grad.dtype in HALF_TYPES
        if self.owners and half_sum and not rounds_to_nearest(self.param):
            self.hold(upcast(self.param.grad))  # a sum is formed in FP32
        source = self._running() or self.chained_to
        if source is None or source.scale is None:
            return None
        true = arriving / source.scale
        self.note(norms([stored(true.detach())], 2)[0])
        return true

    def accumulated(self) -> None:
        running = self._running()
        scaled = running is not None and running.scale is not None
        foreign_shard = is_sharded(self.param) and self.claim() is None  # fully_shard calls only the later hook
        self.unannounced |= (self.needs_scale and running is None) or (scaled and foreign_shard)
        self.unchecked |= scaled or self.unannounced or self.needs_wrapper
        if running or self.unchecked or self._seen:  # a plain loop without loss scaling is none of our business
            self.look()
        for listener in self.after_accumulating:
            listener()

    def note(self, norm: Tensor) -> None:
        self.norm = norm if self.norm is None else norm + 0 * self.norm

    def look(self) -> None:
        self._seen = _identity(self.param.grad)

    @property
    def accumulating(self) -> bool:
        """Whether a backward pass has added to ``grad`` since the last update."""
        return self._seen is not None

    @property
    def touched(self) -> bool:
        """Whether the user has changed ``grad`` since we looked."""
        return self._seen is not None and self._seen != _identity(self.param.grad)

    @property
    def dropped(self) -> bool:
        """Whether the user has cleared this gradient since the last backward pass, or set all of it to zero."""
        gradient = self.param.grad
        if gradient is None or not self.touched:
            return self.touched
        return not stored(gradient).any()

    def notice_drop(self) -> None:
        if self.dropped:
            self._forget()

    def hold(self, gradient: Tensor | None) -> None:
        """An FP16 weight's ``grad`` is FP32, since it would underflow without the scale. Only a scaled one is half."""
        self.param.grad = None
        if self.needs_scale and self.param.dtype in HALF_TYPES:
            self.param.grad_dtype = torch.float32 if gradient is None else gradient.dtype
        elif self.param.dtype in HALF_TYPES and self.param.requires_grad and not rounds_to_nearest(self.param):
            self.param.grad_dtype = None  # any: half as it arrives, and FP32 once it is a sum
        self.param.grad = gradient
        self.look()

    def clear(self) -> None:
        self.hold(None)
        self._forget()


def _after_accumulating(param: Tensor) -> None:
    """No method, since the garbage collector cannot see through this kind of hook."""
    with without_function_modes():  # a scope would cost more than the work
        Leaf.of(param).accumulated()


def carry(leaves: Iterable[Leaf], scale: float) -> None:
    """Make each ``grad`` carry ``scale``, in a few launches however many they are."""
    by_factor: dict[float, list[Leaf]] = {}
    for leaf in leaves:
        if leaf.carried != scale and leaf.param.grad is not None:
            if leaf.needs_scale and leaf.param.grad.dtype in HALF_TYPES:
                leaf.hold(upcast(leaf.param.grad))
            by_factor.setdefault(scale / leaf.carried, []).append(leaf)
        leaf.carried = scale
    for factor, group in by_factor.items():
        foreach_mul_([local(leaf.param.grad) for leaf in group], factor)
        for leaf in group:
            leaf.look()


def reveal(leaves: Collection[Leaf]) -> None:
    """Unscale them for the user's code, and note any overflow before that can clamp it away."""
    carry(leaves, 1.0)
    held = [leaf for leaf in leaves if leaf.param.grad is not None]
    for leaf, norm in zip(held, norms([stored(leaf.param.grad).detach() for leaf in held], 2), strict=True):
        leaf.note(norm)
