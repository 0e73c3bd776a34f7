"""A user's function from a batch to its losses."""

import copy
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpharness.errors import InputError
from fpharness.numerics.tensors import widen

LossFunction = Callable[[Any], Any]


def own_copy(batch: Any) -> Any:
    """For a batch that is used again. The function may pop its labels, or scale its inputs in place."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if isinstance(batch, list | tuple):
        return getattr(type(batch), "_make", type(batch))(map(own_copy, batch))
    if is_dataclass(batch) and hasattr(batch, "__dict__"):
        batch = copy.copy(batch)
        vars(batch).update(own_copy(vars(batch)))
    if hasattr(batch, "items") and hasattr(batch, "__setitem__"):
        batch = copy.copy(batch)
        for key, value in list(batch.items()):
            batch[key] = own_copy(value)
    return batch


def sums_and_counts(result: Any) -> tuple[Tensor, Tensor]:
    """For each example, its summed loss and what that is a sum over. One mean stands for one example."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    try:
        sums, counts = map(torch.as_tensor, result if is_pair else (result, 1))
        counts = counts.to(sums.device).expand_as(sums)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "losses(batch) must give each example's loss, or a pair of sums and counts of one shape, or one mean. "
            f"It gave a {type(result).__name__}."
        ) from None
    if not (counts >= 0).all() or (not counts.dim() and 0 < counts < 1):
        raise InputError("losses(batch) gave a pair whose second part is no count. Give an accuracy to run.log.")
    rows = len(sums) if sums.dim() else 1
    return widen(sums).reshape(rows, -1).sum(1), widen(counts).reshape(rows, -1).sum(1)
