"""When a loop calls ``optimizer.step()`` itself, the step is clipped as was asked, or refused if it is unsafe."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from fpharness.kernels.patches import patch
from fpharness.numerics.tensors import HALF_TYPES, rounds_to_nearest
from fpharness.optim.rules import rule_for
from fpharness.precision.leaves import Leaf

_BY_A_WRAPPER = ContextVar("by_a_wrapper", default=False)


@contextmanager
def stepping_by_wrapper() -> Iterator[None]:
    token = _BY_A_WRAPPER.set(True)
    try:
        yield
    finally:
        _BY_A_WRAPPER.reset(token)


def wrapper_is_stepping() -> bool:
    return _BY_A_WRAPPER.get()


def _refuse_if_unsafe(leaf: Leaf, optimizer: Optimizer) -> None:
    if leaf.unchecked and not leaf.dropped:
        raise ValueError(
            "optimizer.step() bypasses the loss scale's check for overflow, or the exchange between ranks. Call "
            "wrapper.step(loss, optimizer), or wrapper.update(optimizer), in its place. Both take a list, so that all "
            "the optimizers whose parameters the loss reaches can step together."
        )
    half = leaf.param.dtype in HALF_TYPES and leaf.param.grad is not None and not rounds_to_nearest(leaf.param)
    if half and leaf.owners and not rule_for(optimizer).updates_half_weights:
        raise ValueError(
            f"{type(optimizer).__name__} would round each step of these half weights to the nearest, and lose the "
            "small ones. Use fpharness.Adam, or a mode with master weights."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _BY_A_WRAPPER.get():
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    leaves = list(filter(None, map(Leaf.on, params)))
    for vet in {leaf.vet: None for leaf in leaves}:
        if vet is not None:
            vet(optimizer)
    for leaf in leaves:
        _refuse_if_unsafe(leaf, optimizer)
    for clipping in {leaf.clipping: None for leaf in leaves}:
        if clipping is not None and clipping.limit < math.inf:
            if any(map(callable, (*args[1:], *kwargs.values()))):
                raise ValueError("grad_clip cannot reach the gradients of a closure. Use wrapper.step(closure, ...).")
            outsiders = [param for param in params if not (own := Leaf.on(param)) or own.clipping is None]
            scale = getattr(optimizer, "grad_scale", None)  # a GradScaler leaves the unscaling to a fused optimizer
            limit = clipping.limit * (1 if scale is None else float(scale))
            nn.utils.clip_grad_norm_([*clipping.model.parameters(), *outsiders], limit, clipping.norm_type)


@patch
def watch_plain_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))
