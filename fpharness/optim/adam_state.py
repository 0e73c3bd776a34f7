"""Reading and creating one parameter's Adam state, whose moments may be in FP32, FP16, or blocks of 8 or 4 bits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from fpharness.numerics.moments import BLOCK, FULL, HALF, MOMENT_FORMATS, MomentFormat, Stored, decode
from fpharness.numerics.tensors import is_sharded, local

_MIN_QUANTIZED_SIZE = 4096  # smaller tensors, such as biases, take little memory and keep FP32 moments
HALF_SCALING = ("moment_scale", "moment_streak")
_MOMENT_KEYS = {*HALF_SCALING, *(key for fmt in MOMENT_FORMATS.values() for key in fmt.keys)}


def stored_in(state: Mapping[str, Any]) -> Stored | None:
    """Return the moments in this state, or None before the first step or for another kind of optimizer."""
    for fmt in MOMENT_FORMATS.values():
        if all(key in state for key in fmt.keys):
            return Stored(fmt, state[fmt.keys[0]], state[fmt.keys[1]], state["moment_scale"] if fmt is HALF else 1.0)
    return None


def full_moments(state: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return m and v in full precision. This does not support moments that are both quantized and sharded."""
    stored = stored_in(state)
    assert stored is not None
    if stored.format.bits is None:
        return decode(stored)
    shape = stored.first.shape
    m, v = decode(stored._replace(first=F.pad(stored.first.flatten(), (0, -shape.numel() % BLOCK))))
    return m[: shape.numel()].view(shape), v[: shape.numel()].view(shape)


def second_moments(states: Mapping[Any, Mapping[str, Any]]) -> dict[Any, Tensor]:
    return {key: full_moments(state)[1] for key, state in states.items() if stored_in(state)}


def quantized_share(optimizers: Iterable[Optimizer]) -> float:
    """Return the share of the trained values whose moments are held in 8 or 4 bits."""
    quantized = total = 0
    for param, state in (entry for optimizer in optimizers for entry in optimizer.state.items()):
        if isinstance(param, Tensor) and isinstance(state, Mapping):
            total += param.numel()
            if (stored := stored_in(state)) and stored.format.bits:
                quantized += param.numel()
    return quantized / (total or 1)


def without_moments(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in _MOMENT_KEYS}


def with_full_moments(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state with full-precision moments, under the keys that torch's Adam uses."""
    if stored_in(state) is None:
        return dict(state)
    return without_moments(state) | dict(zip(FULL.keys, full_moments(state), strict=True))


def _blocks_fill_rows(param: Tensor) -> bool:
    """Return True if each row is a whole number of blocks, so that sharding the rows does not change the blocks."""
    return param.shape[1:].numel() % BLOCK == 0 and local(param).shape[1:] == param.shape[1:]


def format_for(param: Tensor, asked: str, half: bool) -> MomentFormat:
    if (fmt := MOMENT_FORMATS[asked]).bits is None:
        return HALF if half else fmt
    can_quantize = param.numel() >= _MIN_QUANTIZED_SIZE and (_blocks_fill_rows(param) or not is_sharded(param))
    return fmt if can_quantize else FULL


def dtype_for(fmt: MomentFormat, param: Tensor) -> torch.dtype:
    return param.dtype if fmt is FULL and param.element_size() > 4 else fmt.dtype


def zeros(fmt: MomentFormat, param: Tensor) -> Stored:
    """Return zero moments that are contiguous, and sharded as ``param`` is."""

    def like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)

    first = like(param, dtype_for(fmt, param))
    if fmt.bits is None:
        return Stored(fmt, first, like(first, first.dtype))
    if _blocks_fill_rows(param):  # quantized moments have two scales for each block
        return Stored(fmt, first, like(first.flatten(1)[:, : 2 * param.shape[1:].numel() // BLOCK], torch.float32))
    return Stored(fmt, first, first.new_zeros(2 * -(-param.numel() // BLOCK), dtype=torch.float32))
