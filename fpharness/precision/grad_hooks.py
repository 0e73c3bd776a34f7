"""The hooks that keep the loss scale out of ``grad`` wherever user code can see it.

Each parameter of a wrapped model gets two autograd hooks, which run before any of the user's. The first, the
``GradHook`` itself, sees a gradient before autograd adds it to ``grad``. The second runs after that, and records where
the gradient came from, so that a backward pass or a step that bypasses the wrapper can be refused.

When a scaled backward pass starts, ``gradients.py`` chooses one of two ways to unscale:

- If user code can see a gradient during the pass, as from a hook of its own, the first hook divides each gradient by
  the scale as it arrives.
- Otherwise ``grad`` stays scaled, which is faster. All the gradients are unscaled together when the pass ends, or by
  the update if that follows at once.

Either way, we take a gradient's norm before user code sees it, so that clipping by hand cannot hide an overflow.
``zero_grad`` has no hook, so we detect it afterward: ``grad`` is None, or it has changed and is all zero.

The hooks leave ``torch.autograd.grad`` alone, and they do not unscale the gradients of activations.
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
    """A wrapper's ``grad_clip``. The hooks hold it too, because the user may keep no reference to the wrapper."""

    model: nn.Module
    norm_type: float
    limit: float = math.inf


@dataclass(eq=False)
class BackwardPass:
    """A backward pass from a loss that a wrapper has scaled."""

    scale: float | None  # None in a mode without loss scaling
    stays_scaled: bool  # if False, each gradient is unscaled as it arrives
    on_end: Callable[[], None]

    def start(self, hooks: Iterable["GradHook"]) -> None:
        """Register this pass with the hooks. Call it from inside the backward pass.

        The hooks get weak references, and only autograd has a strong one, so a pass that fails leaves nothing behind.
        """
        _THREAD.backward_pass = ref(self)  # for the parameters that a reentrant checkpoint hides from the graph
        for hook in hooks:
            hook.backward_pass = ref(self)
        # Queuing the callback from another callback makes it run after DDP and fully_shard have reduced.
        at_end_of_backward(lambda: at_end_of_backward(self.on_end))


def _no_pass() -> BackwardPass | None:
    return None


class GradHook:
    """A parameter's first gradient hook. It also tracks the state of ``grad``, such as whether it is scaled.

    All wrappers of the parameter share it. A frozen parameter gets one too, because the user may unfreeze it later.
    """

    __torch_unserializable__ = True

    def __init__(self, param: Any) -> None:
        self.param = param
        self.owners: WeakSet[Any] = WeakSet()
        self.needs_scale = False  # the parameter's mode has loss scaling
        self.needs_reduction = False  # only a wrapper's update reduces this gradient across ranks
        # In a pipeline, gradients arrive from the next stage already multiplied by this scaler's loss scale.
        self.pipeline_scaler: LossScaler | None = None
        self.clipping: Clipping | None = None
        self.before_plain_step: Callable[[Any], None] | None = None  # a Run's check for overflow
        self.after_plain_step: Callable[[Any], None] | None = None  # counts the updates until a plan's switch
        self.backward_pass: Callable[[], BackwardPass | None] = _no_pass  # a weak reference
        self.probes: list[Callable[[Tensor | None], None]] = []  # they see each gradient as it arrives, still scaled
        self.after_accumulating: list[Callable[[], None]] = []
        self.resets = 0
        self._reset()
        trainable, param.requires_grad = param.requires_grad, True  # torch refuses to hook a frozen tensor
        self._handles = param.register_hook(self), param.register_post_accumulate_grad_hook(_after_accumulating)
        param.requires_grad = trainable
        for hooks in gradient_hooks(param):
            for key in list(hooks)[:-1]:  # move the user's hooks behind ours
                hooks[key] = hooks.pop(key)

    def _reset(self) -> None:
        self.resets += 1
        self.scale = 1.0  # grad is currently the true gradient times this
        self.unchecked = False  # grad may have overflowed, or be unreduced, so only a wrapper may apply it
        self.missed_scale = False  # grad came from a backward pass without the loss scale that it needs
        self.original_norm: Tensor | None = None  # grad's norm before user code saw it; not finite after an overflow
        self.last_seen: tuple[int, int] | None = None  # the grad_state after the last write that was not the user's

    @staticmethod
    def find(param: Tensor) -> "GradHook | None":
        first = next(iter(gradient_hooks(param)[0].values()), None)
        return first if isinstance(first, GradHook) else None

    def release(self, owner: Any) -> None:
        self.owners.discard(owner)
        self.needs_scale = self.needs_reduction = False
        self.pipeline_scaler = self.clipping = self.after_plain_step = None
        if not self.owners:
            for handle in self._handles:
                handle.remove()

    @property
    def has_user_hooks(self) -> bool:
        return sum(map(len, gradient_hooks(self.param))) > len(self._handles)

    def running_pass(self) -> BackwardPass | None:
        return self.backward_pass() or getattr(_THREAD, "backward_pass", _no_pass)()

    def __call__(self, arriving: Tensor | None) -> Tensor | None:
        """Return the arriving gradient unscaled, or None to leave it as it is."""
        with without_function_modes():  # going through the TorchFunctionMode would cost more than the work itself
            for probe in self.probes:
                probe(arriving)
            own_pass = self.backward_pass()
            if (own_pass is not None and own_pass.stays_scaled) or arriving is None or not is_accumulating():
                return None
            self.reset_if_cleared()
            rescale([self], 1.0)
            grad = self.param.grad
            if self.owners and grad is not None and grad.dtype in HALF_TYPES and not rounds_to_nearest(self.param):
                self.set_grad(upcast(grad))  # micro-batches are summed in FP32
            source = self.running_pass() or self.pipeline_scaler
            if source is None or source.scale is None:
                return None
            unscaled = arriving / source.scale
            self.record_norm(norms([stored(unscaled.detach())], 2)[0])
            return unscaled

    def record_norm(self, norm: Tensor) -> None:
        # If the earlier norm overflowed, 0 times it is NaN. That preserves the overflow without a GPU sync.
        self.original_norm = norm if self.original_norm is None else norm + 0 * self.original_norm

    @property
    def grad_state(self) -> tuple[int, int] | None:
        """The id and version of ``grad``, one of which changes with every write."""
        grad = self.param.grad
        return None if grad is None else (id(grad), version_of(grad))

    def remember_grad(self) -> None:
        self.last_seen = self.grad_state

    @property
    def changed_by_user(self) -> bool:
        return self.last_seen is not None and self.last_seen != self.grad_state

    @property
    def cleared_by_user(self) -> bool:
        """True if the user has set ``grad`` to None, or to all zeros, since the last backward pass."""
        return self.changed_by_user and (self.param.grad is None or not stored(self.param.grad).any())

    def reset_if_cleared(self) -> None:
        if self.cleared_by_user:
            self._reset()

    def set_grad(self, gradient: Tensor | None) -> None:
        """Assign ``grad``. It may be FP32 even for a half-precision weight, as unscaled FP16 would underflow."""
        self.param.grad = None
        if self.needs_scale and self.param.dtype in HALF_TYPES:
            self.param.grad_dtype = torch.float32 if gradient is None else gradient.dtype
        elif self.param.dtype in HALF_TYPES and self.param.requires_grad and not rounds_to_nearest(self.param):
            self.param.grad_dtype = None  # allow any dtype: one gradient is half, and a sum of several is FP32
        if gradient is None:
            self.last_seen = None
        else:
            self.param.grad = gradient
            self.remember_grad()

    def clear(self) -> None:
        self.set_grad(None)
        self._reset()


def hook_for(param: Tensor) -> GradHook:
    """Return the parameter's hook, and install one if it has none."""
    return GradHook.find(param) or GradHook(param)


def hooks_on(params: Iterable[Tensor]) -> list[GradHook]:
    return [hook for hook in map(GradHook.find, params) if hook is not None]


def _after_accumulating(param: Tensor) -> None:
    # This is a function because a bound method would leak: the garbage collector cannot see a cycle through this hook.
    with without_function_modes():
        hook = hook_for(param)
        running = hook.running_pass()
        scaled = running is not None and running.scale is not None
        # fully_shard skips the first hook. So if a shard was not registered with this pass, nothing has unscaled it.
        unexpected_shard = is_sharded(param) and hook.backward_pass() is None
        hook.missed_scale |= (hook.needs_scale and running is None) or (scaled and unexpected_shard)
        hook.unchecked |= scaled or hook.missed_scale or hook.needs_reduction
        if running or hook.unchecked or hook.last_seen:  # a plain loop without loss scaling needs no tracking
            hook.remember_grad()
        for callback in hook.after_accumulating:
            callback()


def rescale(hooks: Iterable[GradHook], scale: float) -> None:
    """Make each ``grad`` the true gradient times ``scale``. This uses foreach operations, to save kernel launches."""
    by_factor: dict[float, list[GradHook]] = {}
    for hook in hooks:
        if hook.scale != scale and hook.param.grad is not None:
            if hook.needs_scale and hook.param.grad.dtype in HALF_TYPES:
                hook.set_grad(upcast(hook.param.grad))
            by_factor.setdefault(scale / hook.scale, []).append(hook)
        hook.scale = scale
    for factor, group in by_factor.items():
        foreach_mul_([local(hook.param.grad) for hook in group], factor)
        for hook in group:
            hook.remember_grad()


def unscale(hooks: Collection[GradHook]) -> None:
    """Unscale each ``grad`` for user code to see, and record its norm before that code can hide an overflow."""
    rescale(hooks, 1.0)
    with_grad = [hook for hook in hooks if hook.param.grad is not None]
    for hook, norm in zip(with_grad, norms([stored(hook.param.grad).detach() for hook in with_grad], 2), strict=True):
        hook.record_norm(norm)
