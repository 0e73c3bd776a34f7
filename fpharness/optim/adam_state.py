"""One parameter's entry in Adam's state, in whichever format its moments are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from fpharness.numerics.moments import BLOCK, FULL, HALF, MOMENT_FORMATS, MomentFormat, Stored, decode
from fpharness.numerics.tensors import is_sharded, local

SMALLEST_IN_BLOCKS = 4096  # values. Biases and norms weigh nothing, and keep FP32 moments
HALF_SCALING = ("moment_scale", "moment_streak")


def stored_in(state: Mapping[str, Any]) -> Stored | None:
    """None before the first step, and for an optimizer without these moments."""
    for row in MOMENT_FORMATS.values():
        if all(key in state for key in row.keys):
            return Stored(row, state[row.keys[0]], state[row.keys[1]], state["moment_scale"] if row is HALF else 1.0)
    return None


def full_moments(state: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """m and v in full precision. Blocks must not be sharded."""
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
    sizes = {True: 0, False: 0}
    for param, state in (entry for optimizer in optimizers for entry in optimizer.state.items()):
        if isinstance(param, Tensor) and isinstance(state, Mapping):
            sizes[(stored := stored_in(state)) is not None and stored.format.bits is not None] += param.numel()
    return sizes[True] / (sum(sizes.values()) or 1)


def without_moments(state: Mapping[str, Any]) -> dict[str, Any]:
    theirs = {*HALF_SCALING, *(key for row in MOMENT_FORMATS.values() for key in row.keys)}
    return {key: value for key, value in state.items() if key not in theirs}


def widened(state: Mapping[str, Any]) -> dict[str, Any]:
    """As torch's Adam has it."""
    if stored_in(state) is None:
        return dict(state)
    return without_moments(state) | dict(zip(FULL.keys, full_moments(state), strict=True))


def _blocks_fill_rows(param: Tensor) -> bool:
    """Then they are the same however the rows are sharded."""
    return param.shape[1:].numel() % BLOCK == 0 and local(param).shape[1:] == param.shape[1:]


def format_for(param: Tensor, asked: str, half: bool) -> MomentFormat:
    if (row := MOMENT_FORMATS[asked]).bits is None:
        return HALF if half else row
    suits = param.numel() >= SMALLEST_IN_BLOCKS and (_blocks_fill_rows(param) or not is_sharded(param))
    return row if suits else FULL


def dtype_for(row: MomentFormat, param: Tensor) -> torch.dtype:
    return param.dtype if row is FULL and param.element_size() > 4 else row.dtype


def zeros(row: MomentFormat, param: Tensor) -> Stored:
    """Contiguous, and sharded as ``param`` is."""

    def like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)

    first = like(param, dtype_for(row, param))
    if row.bits is None:
        return Stored(row, first, like(first, first.dtype))
    if _blocks_fill_rows(param):
        return Stored(row, first, like(first.flatten(1)[:, : 2 * param.shape[1:].numel() // BLOCK], torch.float32))
    return Stored(row, first, first.new_zeros(2 * -(-param.numel() // BLOCK), dtype=torch.float32))
