"""The public wrappers. Their positional arguments are those of the classes of the same names in NVIDIA's GNMT."""

import math
from typing import Any

from torch import nn

from fpharness.numerics.modes import MODES, Mode, find_mode
from fpharness.precision.scaler import LossScaler
from fpharness.precision.update import Wrapper

_SCALE_OPTIONS = ("loss_scale", "dls_downscale", "dls_upscale", "dls_upscale_interval", "scaler")


def default_max_scale(mode: Mode, init_scale: float) -> float:
    return 2.0**24 if mode.autocast else max(8192.0, init_scale)


def _scaler(
    mode: Mode,
    loss_scale: float = 8192,
    dls_downscale: float = 2,
    dls_upscale: float = 2,
    dls_upscale_interval: int = 128,
    scaler: LossScaler | None = None,
) -> LossScaler:
    if not mode.scaled:
        return LossScaler(init_scale=1, policy="static")
    if not dls_downscale >= 1:
        raise ValueError(f"dls_downscale divides the scale, so it must be at least 1, not {dls_downscale}")
    return scaler or LossScaler(
        init_scale=loss_scale,
        backoff_factor=1 / dls_downscale,
        growth_factor=dls_upscale,
        growth_interval=dls_upscale_interval,
        max_scale=default_max_scale(mode, loss_scale),
    )


class FP32Optimizer(Wrapper):
    """FP32 throughout, with TF32 off. It still skips a batch whose loss or gradients are not finite."""

    def __init__(self, model: nn.Module, grad_clip: float | None = None, **options: Any) -> None:
        mode = MODES["fp32"]
        super().__init__(model, mode, grad_clip, _scaler(mode, scaler=options.pop("scaler", None)), **options)


class FP16Optimizer(Wrapper):
    """FP16 weights and arithmetic, FP32 master weights, and a dynamic loss scale."""

    def __init__(
        self,
        model: nn.Module,
        grad_clip: float | None = math.inf,
        loss_scale: float = 8192,
        dls_downscale: float = 2,
        dls_upscale: float = 2,
        dls_upscale_interval: int = 128,
        *,
        scaler: LossScaler | None = None,
        **options: Any,
    ) -> None:
        mode = MODES["fp16"]
        scaler = _scaler(mode, loss_scale, dls_downscale, dls_upscale, dls_upscale_interval, scaler)
        super().__init__(model, mode, grad_clip, scaler, **options)


class AMPOptimizer(Wrapper):
    """FP32 weights, autocast to FP16, and a dynamic loss scale."""

    def __init__(
        self,
        model: nn.Module,
        grad_clip: float | None = None,
        loss_scale: float = 8192,
        dls_upscale_interval: int = 128,
        *,
        dls_downscale: float = 2,
        dls_upscale: float = 2,
        scaler: LossScaler | None = None,
        **options: Any,
    ) -> None:
        mode = MODES["amp"]
        scaler = _scaler(mode, loss_scale, dls_downscale, dls_upscale, dls_upscale_interval, scaler)
        super().__init__(model, mode, grad_clip, scaler, **options)


_CLASSES: dict[str, Any] = {"fp32": FP32Optimizer, "fp16": FP16Optimizer, "amp": AMPOptimizer}


def wrap(model: nn.Module, precision: str, **options: Any) -> Wrapper:
    """The wrapper for any ``--precision`` name. Modes without loss scaling ignore the scale options."""
    mode = find_mode(precision)
    scaler = _scaler(mode, **{name: options.pop(name) for name in _SCALE_OPTIONS if name in options})
    grad_clip = options.pop("grad_clip", None)
    if mode.name in _CLASSES:
        return _CLASSES[mode.name](model, grad_clip, scaler=scaler, **options)
    return Wrapper(model, mode, grad_clip, scaler, **options)
