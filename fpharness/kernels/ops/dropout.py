"""Dropout with cheap masks. A mask depends on the seed and the shape alone, so all precisions see the same one."""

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
from fpharness.numerics.hashing import hashed_int16
from fpharness.numerics.rounding import random_int16

_FEWEST_DRAWN = 2**13  # values. With fewer, torch is done before we have begun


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
    """With ``hashed``, a CPU draws only a key from torch's generator, which is slow and has one thread."""
    device, threshold, scale = values.device, min(round(p * 2**16), 2**16 - 1) - 2**15, 1 / (1 - p)
    with as_written(device):
        if is_accelerator(device):  # torch's kernel for a masked product: one launch each way
            return torch.ops.aten.native_dropout_backward(values, random_int16(values) >= threshold, scale)
        if not hashed:
            return _masked(values, random_int16(values), threshold, scale)
        return _hashed(
            values, torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device), threshold, scale
        )


@cache
def _draws_as_torch_does() -> bool:
    """Some builds of torch hand their masks to a library, which has a generator of its own."""
    if len(torch.get_rng_state()) != twister.STATE_BYTES:
        return False
    ones, drawn = torch.ones(701, device="cpu"), []
    for draw in (lambda: F.dropout(ones, 0.3), lambda: twister.noise_like(ones, 0.7)):
        with torch.random.fork_rng([]):
            drawn.append(torch.cat([draw(), torch.rand(9, device="cpu")]))
    return torch.equal(*drawn)


def torchs_noise(like: Tensor, p: float) -> Tensor:
    """What ``F.dropout`` would multiply contiguous values by, to the bit."""
    if like.numel() >= _FEWEST_DRAWN and _draws_as_torch_does():
        return twister.noise_like(like, 1 - p)
    return torch.empty_like(like).bernoulli_(1 - p).div_(1 - p)


def torchs_dropout(values: Tensor, p: float) -> Tensor | None:
    """``F.dropout``, where we may draw its mask faster."""
    worth_it = 0 < p < 1 and values.is_cpu and fusable(values) and values.numel() >= _FEWEST_DRAWN
    return (
        values * torchs_noise(values, p) if worth_it and values.is_floating_point() and values.is_contiguous() else None
    )
