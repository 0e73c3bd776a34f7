"""Calls the user's ``losses(batch)`` function, and turns what it returns into a sum and a count for each example."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpharness.errors import InputError
from fpharness.numerics.tensors import upcast

LossFunction = Callable[[Any], Any]


def own_copy(batch: Any) -> Any:
    """Copy a batch that will be used again, since the user's function may pop its labels or change it in place."""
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


class BatchLosses(NamedTuple):
    sums: Tensor  # each example's summed loss
    counts: Tensor  # the number of terms in each sum, such as tokens
    # What the function returned. A "mean" is weighted by the batch size. A "bare mean" is one whose batch size is
    # unknown.
    form: Literal["examples", "pair", "mean", "bare mean"]
    whole_batch: bool  # True if there is one entry for the whole batch, and not one for each example


def _first_dimensions(batch: Any) -> set[int]:
    if isinstance(batch, Tensor | np.ndarray):
        return set(batch.shape[:1])
    fields = batch if isinstance(batch, Mapping) else vars(batch) if is_dataclass(batch) else {}
    parts = batch if isinstance(batch, list | tuple) else fields.values()
    return {size for part in parts for size in _first_dimensions(part)}


def _is_pair(result: Any, size: int | None) -> bool:
    """Return True if the result is (sums, counts) and not two examples' losses. Raise an error if that is unclear."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        return False
    first, second = map(torch.as_tensor, result)
    could_be_counts = bool(((second >= 0) & (second == second.long()) & ((second > 0) | (first == 0))).all())
    alike = first.is_floating_point() == second.is_floating_point()
    could_be_losses = isinstance(result, list) and size in (2, None) and alike
    if could_be_counts and could_be_losses:
        raise InputError(
            "losses(batch) returned a list of two values, which could be two losses, or a sum and a count. Return each "
            "example's loss in one tensor, or sums and counts in a tuple."
        )
    if not (could_be_counts or could_be_losses):
        raise InputError(
            "losses(batch) returned a pair that has no count as its second item. Return each example's loss in one "
            "tensor, or sums and integer counts in a tuple. Give any other metric, such as an accuracy, to run.log."
        )
    return could_be_counts


def batch_losses(losses: LossFunction, batch: Any) -> BatchLosses:
    """Call the user's function on a copy of the batch, and return its losses as sums and counts."""
    sizes = _first_dimensions(batch)
    size = sizes.pop() if len(sizes) == 1 else None  # the batch size is known only if all tensors agree on it
    result = losses(own_copy(batch))
    try:
        is_pair = _is_pair(result, size)
        sums, counts = map(torch.as_tensor, result if is_pair else (result, 1))
        counts = counts.to(sums.device).expand_as(sums)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "losses(batch) must return each example's loss, or sums and counts of the same shape, or one mean. "
            f"It returned a {type(result).__name__}."
        ) from None
    rows, is_scalar = len(sums) if sums.dim() else 1, not sums.dim()
    is_mean = not is_pair and sums.numel() == 1 and (size or 0) > 1
    sums, counts = upcast(sums).reshape(rows, -1).sum(1), upcast(counts).reshape(rows, -1).sum(1)
    if is_pair:
        return BatchLosses(sums, counts, "pair", rows == 1 and size != 1)
    if is_mean:
        return BatchLosses(sums * (size or 1), counts * (size or 1), "mean", True)
    is_bare = is_scalar and size is None
    return BatchLosses(sums, counts, "bare mean" if is_bare else "examples", is_bare)
