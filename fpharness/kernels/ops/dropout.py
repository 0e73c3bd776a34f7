"""Dropout with masks that are cheap to draw. A mask depends only on the seed and the shape, not on the precision."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.cpu import twister
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.cpu.dropout import drop
from fpharness.kernels.dispatch.scope import as_written
from fpharness.numerics.rounding import hashed_int16, random_int16

_MIN_KERNEL_ELEMENTS = 2**13  # for a smaller tensor, our kernel's call overhead makes torch faster


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *mask: Any) -> Tensor:
        ctx.mask = mask
        return drop(values, *mask)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        with as_written(grad_outputs[0].device):
            return _hashed(grad_outputs[0], *ctx.mask), None, None, None


def _masked(values: Tensor, bits: Tensor, threshold: int, scale: float) -> Tensor:
    return (values * bits.ge_(threshold).to(torch.uint8)).mul_(scale)


def _hashed(values: Tensor, key: Tensor, threshold: int, scale: float) -> Tensor:
    if fusable(values):
        return _Dropout.apply(values, key, threshold, scale)
    return _masked(values, hashed_int16(values, key), threshold, scale)


def dropout(values: Tensor, p: float, hashed: bool = True) -> Tensor:
    """Apply dropout.

    torch's generator is slow on a CPU. So with ``hashed``, a CPU draws only one random key, and hashes it to make the
    mask.
    """
    device, scale = values.device, 1 / (1 - p)
    threshold = min(round(p * 2**16), 2**16 - 1) - 2**15  # an element is kept if its random int16 is at least this
    with as_written(device):
        if is_accelerator(device):  # despite its name, this operator just masks and scales, in one kernel launch
            return torch.ops.aten.native_dropout_backward(values, random_int16(values) >= threshold, scale)
        if not hashed:
            return _masked(values, random_int16(values), threshold, scale)
        key = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)
        return _hashed(values, key, threshold, scale)


@cache
def _draws_as_torch_does() -> bool:
    """Return True if our kernel reproduces torch's masks, which fails if torch was built with another generator."""
    if len(torch.get_rng_state()) != twister.STATE_BYTES:
        return False
    ones, drawn = torch.ones(701, device="cpu"), []
    for draw in (lambda: F.dropout(ones, 0.3), lambda: twister.noise_like(ones, 0.7)):
        with torch.random.fork_rng([]):
            drawn.append(torch.cat([draw(), torch.rand(9, device="cpu")]))
    return torch.equal(*drawn)


def torch_dropout_mask(like: Tensor, p: float) -> Tensor:
    """Return exactly the scaled mask that ``F.dropout`` would multiply a contiguous tensor by."""
    if like.numel() >= _MIN_KERNEL_ELEMENTS and _draws_as_torch_does():
        return twister.noise_like(like, 1 - p)
    return torch.empty_like(like).bernoulli_(1 - p).div_(1 - p)


def fast_torch_dropout(values: Tensor, p: float) -> Tensor | None:
    """Return the same result as ``F.dropout`` but faster, or None if our kernel does not apply."""
    worth_it = 0 < p < 1 and values.is_cpu and fusable(values) and values.numel() >= _MIN_KERNEL_ELEMENTS
    if worth_it and values.is_floating_point() and values.is_contiguous():
        return values * torch_dropout_mask(values, p)
    return None
