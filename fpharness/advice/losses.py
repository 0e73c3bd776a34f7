"""A user's function from a batch to its losses."""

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


class BatchLosses(NamedTuple):
    sums: Tensor  # of each example's losses
    counts: Tensor  # what each sum is over
    # A mean has been weighed by its batch's size. A bare mean could not be, since the batch does not show one.
    form: Literal["examples", "pair", "mean", "bare mean"]
    whole_batch: bool  # whether its one entry stands for several examples


def _lengths(batch: Any) -> set[int]:
    if isinstance(batch, Tensor | np.ndarray):
        return set(batch.shape[:1])
    fields = batch if isinstance(batch, Mapping) else vars(batch) if is_dataclass(batch) else {}
    return {size for part in (batch if isinstance(batch, list | tuple) else fields.values()) for size in _lengths(part)}


def _is_pair(result: Any, size: int | None) -> bool:
    """Tell sums and counts from the losses of two examples, and raise an error where they could be either."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        return False
    first, second = map(torch.as_tensor, result)
    could_be_counts = bool(((second >= 0) & (second == second.long()) & ((second > 0) | (first == 0))).all())
    alike = first.is_floating_point() == second.is_floating_point()
    could_be_losses = isinstance(result, list) and size in (2, None) and alike
    if could_be_counts and could_be_losses:
        raise InputError(
            "losses(batch) gave a list of two, which could be two losses, or a sum and a count. Give each example's "
            "loss in one tensor, or sums and counts in a tuple."
        )
    if not (could_be_counts or could_be_losses):
        raise InputError(
            "losses(batch) gave a pair whose second part is no count. Give each example's loss in one tensor, or sums "
            "and whole counts in a tuple. Give any other figure, such as an accuracy, to run.log."
        )
    return could_be_counts


def batch_losses(losses: LossFunction, batch: Any) -> BatchLosses:
    """Call the user's function. A batch's size is the first dimension that its tensors share."""
    size = lengths.pop() if len(lengths := _lengths(batch)) == 1 else None
    result = losses(own_copy(batch))
    try:
        is_pair = _is_pair(result, size)
        sums, counts = map(torch.as_tensor, result if is_pair else (result, 1))
        counts = counts.to(sums.device).expand_as(sums)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "losses(batch) must give each example's loss, or a pair of sums and counts of one shape, or one mean. "
            f"It gave a {type(result).__name__}."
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
