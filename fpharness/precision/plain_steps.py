"""Guarding a *plain loop*: one that calls ``optimizer.step()`` itself, and not through the wrapper.

A global optimizer hook runs before each such step, and applies the wrapper's ``grad_clip``. It raises an error if the
step would be wrong, for example if the gradients have not been checked for overflow.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any
from weakref import ref

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fpharness.kernels.patches import patch
from fpharness.numerics.tensors import HALF_TYPES, rounds_to_nearest
from fpharness.optim.rules import params_of, rule_for
from fpharness.precision.grad_hooks import GradHook, hooks_on
from fpharness.torch_compat import uncompiled

WRAPPER_IS_STEPPING = ContextVar("wrapper_is_stepping", default=False)


def _refuse_if_unsafe(hook: GradHook, optimizer: Optimizer) -> None:
    if hook.unchecked and not hook.cleared_by_user:
        raise ValueError(
            "optimizer.step() bypasses the loss scale's check for overflow, or the exchange between ranks. Call "
            "wrapper.step(loss, optimizer), or wrapper.update(optimizer), in its place. Both take a list, so that all "
            "the optimizers whose parameters the loss reaches can step together."
        )
    half = hook.param.dtype in HALF_TYPES and hook.param.grad is not None and not rounds_to_nearest(hook.param)
    if half and hook.owners and not rule_for(optimizer).updates_half_weights:
        raise ValueError(
            f"{type(optimizer).__name__} would update these weights in half precision, where small steps round to "
            "nothing. Use fpharness.Adam, or a mode with master weights."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if WRAPPER_IS_STEPPING.get():
        return
    params = params_of(optimizer)
    hooks = hooks_on(params)
    for check in dict.fromkeys(hook.before_plain_step for hook in hooks):
        if check is not None:
            check(optimizer)
    for hook in hooks:
        _refuse_if_unsafe(hook, optimizer)
    for clipping in dict.fromkeys(hook.clipping for hook in hooks):
        if clipping is not None and clipping.limit < math.inf:
            if any(map(callable, (*args[1:], *kwargs.values()))):
                raise ValueError("grad_clip cannot clip the gradients of a closure. Use wrapper.step(closure, ...).")
            wrapped = {hook.param for hook in hooks if hook.clipping is not None}
            outside = [param for param in params if param not in wrapped]
            scale = getattr(optimizer, "grad_scale", None)  # a GradScaler leaves the unscaling to a fused optimizer
            limit = clipping.limit * (1 if scale is None else float(scale))
            nn.utils.clip_grad_norm_([*clipping.model.parameters(), *outside], limit, clipping.norm_type)


@patch
def watch_plain_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(uncompiled(_before_step)))


class PlainStepCounter:
    """Counts a plain loop's updates, so that a plan can switch modes on time.

    If the loop has several optimizers, only the steps of the first one are counted.
    """

    def __init__(self, count_update: Callable[[], None]) -> None:
        self._count_update = count_update
        self._first: Callable[[], Optimizer | None] = lambda: None
        _report_plain_steps()

    def __call__(self, optimizer: Optimizer) -> None:
        if self._first() in (None, optimizer):
            self._first = ref(optimizer)
            self._count_update()


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not WRAPPER_IS_STEPPING.get():
        stepped = (param for param in params_of(optimizer) if param.grad is not None)
        for counter in filter(None, dict.fromkeys(hook.after_plain_step for hook in hooks_on(stepped))):
            counter(optimizer)


@patch
def _report_plain_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(uncompiled(_after_step)))
