"""The public wrappers. Each takes the same positional arguments as the class of the same name in NVIDIA's GNMT."""

import math
from typing import Any

from torch import nn

from fpharness.numerics.modes import OwnModes, find_mode
from fpharness.numerics.plans import Layers, Plan
from fpharness.precision.planning import plan_for
from fpharness.precision.ranks import find_ddp
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord
from fpharness.precision.update import Wrapper


def default_max_scale(plan: Plan, init_scale: float) -> float:
    return 2.0**24 if all(mode.autocast for mode in plan.modes if mode.scaled) else max(8192.0, init_scale)


class _NamedWrapper(Wrapper):
    """Builds a wrapper from the names of modes, and from the loss-scale arguments of NVIDIA's classes."""

    def __init__(
        self,
        model: nn.Module,
        precision: str,
        grad_clip: float | None = None,
        loss_scale: float = 8192,
        dls_downscale: float = 2,
        dls_upscale: float = 2,
        dls_upscale_interval: int = 128,
        *,
        scaler: LossScaler | None = None,
        backward: str | None = None,
        layers: Layers | None = None,
        modes: OwnModes | None = None,
        target: str | None = None,
        switch_at: int | None = None,
        switch_to: str | None = None,
        switch_layers: Layers | None = None,
        **options: Any,
    ) -> None:
        plan = Plan.parse(precision, layers, target, backward, modes)
        plan = plan.switching(switch_at, switch_to, switch_layers, modes).over(None)
        plan = plan_for(model if (ddp := find_ddp(model)) is None else ddp.module, plan)
        if plan.scaled and not dls_downscale >= 1:
            raise ValueError(f"dls_downscale divides the scale, so it must be at least 1, not {dls_downscale}")
        if plan.scaled and scaler is None:
            scaler = LossScaler(
                init_scale=loss_scale,
                backoff_factor=1 / dls_downscale,
                growth_factor=dls_upscale,
                growth_interval=dls_upscale_interval,
                max_scale=default_max_scale(plan, loss_scale),
            )
        super().__init__(model, plan, grad_clip, SkipRecord(scaler if plan.scaled else None), **options)


class FP32Optimizer(_NamedWrapper):
    """Trains in FP32 throughout, with TF32 off. It still skips a batch whose loss or gradients are not finite."""

    def __init__(self, model: nn.Module, grad_clip: float | None = None, **options: Any) -> None:
        super().__init__(model, "fp32", grad_clip, **options)


class FP16Optimizer(_NamedWrapper):
    """Trains with FP16 weights and arithmetic, FP32 master weights, and a dynamic loss scale."""

    def __init__(
        self,
        model: nn.Module,
        grad_clip: float | None = math.inf,
        loss_scale: float = 8192,
        dls_downscale: float = 2,
        dls_upscale: float = 2,
        dls_upscale_interval: int = 128,
        **options: Any,
    ) -> None:
        scaling = (loss_scale, dls_downscale, dls_upscale, dls_upscale_interval)
        super().__init__(model, "fp16", grad_clip, *scaling, **options)


class AMPOptimizer(_NamedWrapper):
    """Trains with FP32 weights, autocast to FP16, and a dynamic loss scale."""

    def __init__(
        self,
        model: nn.Module,
        grad_clip: float | None = None,
        loss_scale: float = 8192,
        dls_upscale_interval: int = 128,
        *,
        dls_downscale: float = 2,
        dls_upscale: float = 2,
        **options: Any,
    ) -> None:
        scaling = (loss_scale, dls_downscale, dls_upscale, dls_upscale_interval)
        super().__init__(model, "amp", grad_clip, *scaling, **options)


_CLASSES: dict[str, Any] = {"fp32": FP32Optimizer, "fp16": FP16Optimizer, "amp": AMPOptimizer}


def wrap(model: nn.Module, precision: str, **options: Any) -> Wrapper:
    """Return a wrapper that trains ``model`` in the named mode. Modes without loss scaling ignore the scale options."""
    name = find_mode(precision, options.get("modes")).name
    return _CLASSES[name](model, **options) if name in _CLASSES else _NamedWrapper(model, name, **options)
