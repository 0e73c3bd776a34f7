"""Rounding an operand to a narrow format, by the fused kernel or by its reference."""

from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.backends.hardware import has_half_hardware
from fpharness.kernels.context import Context
from fpharness.kernels.cpu import quantization as kernel
from fpharness.kernels.cpu.availability import available, fusable
from fpharness.numerics import scaling as reference
from fpharness.numerics.delayed_scaling import DelayedScales
from fpharness.numerics.formats import Format
from fpharness.numerics.modes import Mode
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import Noise, round_to, uniform_noise


def quantized(
    values: Tensor, mode: Mode, role: str, axis: int, context: Context, delayed: DelayedScales | None = None
) -> Operand:
    """``role`` is inputs, weights or gradients, and ``axis`` the one that the product sums over."""
    if not values.numel():  # it has no largest value to be scaled by
        return Operand(values)
    roles, plain = mode.roles, values.detach()
    element: Format = getattr(roles, role)
    assert roles.scaling is not None
    square, by_row = role == "weights" and roles.square_weights, role == "inputs" and roles.by_row
    stochastic = role == "gradients" and roles.stochastic_gradients
    key = context.generator.key() if stochastic and context.generator is not None else None
    amax = None if delayed is None else delayed.amax_for(role, plain)
    never_saturates = roles.scaling.rule in ("exact", "power of two") and amax is None
    saturated: list[Tensor] | None = None if context.statistics is None else [plain.new_zeros((), dtype=torch.long)]
    if (context.statistics is None or never_saturates) and fusable(values):  # only the reference counts saturation
        how = kernel.Quantizer(element, roles.scaling, by_row, square, axis)
        operand = kernel.scaled(plain, how, key) if amax is None else kernel.scaled_by(amax, plain, element)
    else:
        noise: Noise | None = (
            None if not stochastic else torch.rand_like if key is None else partial(uniform_noise, key)
        )
        options: dict[str, Any] = {"square": square, "by_row": by_row, "amax": amax}
        for_bf16_units = roles.scaling.group == "tensor" and has_half_hardware("cpu", torch.bfloat16)
        options["widened"] = values.is_cpu and not (torch.compiler.is_compiling() or available() or for_bf16_units)
        operand = reference.scaled(plain, element, roles.scaling, axis, noise=noise, saturated=saturated, **options)
    if context.statistics is not None and saturated:
        context.statistics.add(mode, role, values, operand.values(), reduce(torch.add, saturated))
    return _passing_gradients(operand, values)


def rounded(values: Tensor, element: Format) -> Operand:
    """For a format without scales."""
    if element.native:
        return Operand(round_to(values, element))
    return _passing_gradients(Operand(round_to(values.detach(), element)), values)


def _passing_gradients(operand: Operand, values: Tensor) -> Operand:
    """A gradient's gradient passes straight through a rounding."""
    if torch.is_grad_enabled() and values.requires_grad:
        return Operand(operand.values() + (values - values.detach()))
    return operand


def rotated(values: Tensor) -> Tensor:
    if not values.numel():
        return F.pad(values.float(), (0, 0, 0, -len(values) % len(reference.ROTATION_SIGNS)))
    followed = torch.is_grad_enabled() and values.requires_grad
    return kernel.rotate(values) if fusable(values) and not followed else reference.rotate(values)
