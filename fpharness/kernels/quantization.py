"""Quantizes a matmul's operand, with the fused CPU kernel where possible and with plain torch otherwise."""

from functools import partial, reduce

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
from fpharness.numerics.rounding import Noise, RoundingGenerator, hashed_int16, round_to, uniform_noise


def quantized(
    values: Tensor, mode: Mode, role: str, axis: int, context: Context, delayed: DelayedScales | None = None
) -> Operand:
    """Quantize ``values`` for a matmul that sums over ``axis``. ``role`` is "inputs", "weights" or "gradients"."""
    if not values.numel():  # an empty tensor has no maximum to take a scale from
        return Operand(values)
    spec, detached = reference.Quantizer.of(mode.roles, role, axis), values.detach()
    stochastic = spec.rounding in ("stochastic", "eden")
    key = context.generator.key() if stochastic and context.generator is not None else None
    amax = None if delayed is None else delayed.amax_for(role, detached)
    never_saturates = spec.scaling.rule in ("exact", "power of two") and amax is None
    saturated: list[Tensor] | None = None if context.statistics is None else [detached.new_zeros((), dtype=torch.long)]
    # Only the reference can count the saturated values.
    counts_saturation = context.statistics is not None and not never_saturates
    if not counts_saturation and fusable(values) and kernel.supports(spec):
        operand = kernel.scaled(detached, spec, key) if amax is None else kernel.scaled_by(amax, detached, spec)
    else:
        noise: Noise | None = None
        if stochastic:
            noise = torch.rand_like if key is None else partial(uniform_noise, key)
        multiplies_in_bf16 = spec.scaling.group == "tensor" and has_half_hardware("cpu", torch.bfloat16)
        in_fp32 = values.is_cpu and not (torch.compiler.is_compiling() or available() or multiplies_in_bf16)
        operand = reference.scaled(detached, spec, amax, noise, saturated, in_fp32)
    if context.statistics is not None and saturated:
        context.statistics.add(mode, role, values, operand.values(), reduce(torch.add, saturated))
    return _straight_through(operand, values)


def rounded(values: Tensor, element: Format) -> Operand:
    """Round ``values`` to a format that has no scales."""
    if element.native:
        return Operand(round_to(values, element))
    return _straight_through(Operand(round_to(values.detach(), element)), values)


def _straight_through(operand: Operand, values: Tensor) -> Operand:
    """Attach a straight-through gradient to ``operand``, so that second derivatives pass through the rounding."""
    if torch.is_grad_enabled() and values.requires_grad:
        return Operand(operand.values() + (values - values.detach()))
    return operand


def has_kernel(mode: Mode, role: str) -> bool:
    """Return True if the fused kernels can quantize this role, or if the role needs no quantizing."""
    return mode.roles.scaling is None or kernel.supports(reference.Quantizer.of(mode.roles, role))


def random_signs(generator: RoundingGenerator | None) -> Tensor:
    """Return new signs for EDEN's rotation.

    The generator does not advance, so recomputing a forward pass does not change later random draws.
    """
    like = torch.empty(reference.EDEN_ROTATION, dtype=torch.float32, device="cpu")
    draws = torch.randn_like(like) if generator is None else hashed_int16(like, generator.last_key())
    return (draws < 0).float() * 2 - 1


def rotated(values: Tensor, signs: Tensor | None = None) -> Tensor:
    """Apply a Hadamard transform to each group of ``len(signs)`` rows, padding the last group with zeros.

    ``signs`` defaults to the fixed signs of NVFP4's rotation.
    """
    signs = torch.tensor(reference.ROTATION_SIGNS, dtype=torch.float32, device="cpu") if signs is None else signs
    if not values.numel():
        return F.pad(values.float(), (0, 0, 0, -len(values) % len(signs)))
    needs_grad = torch.is_grad_enabled() and values.requires_grad
    return (kernel if fusable(values) and not needs_grad else reference).rotate(values, signs)
