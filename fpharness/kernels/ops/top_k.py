"""Finds the most likely tokens in each row of logits."""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu import search as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.scope import as_written
from fpharness.numerics.tensors import upcast

_GROUP_SIZE = 32
_MAX_KERNEL_K = 64  # the kernel uses insertion sort, which is slow for a larger k


def _top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return ``values.topk(k)``.

    To save time on a CPU, the columns are split into groups. Only the k groups with the largest maxima are searched.
    """
    rows, columns = values.shape
    groups = columns // _GROUP_SIZE
    if not values.is_cpu or groups < 8 * k:
        return values.topk(k)
    # Group g consists of the columns g, g + groups, g + 2 * groups, and so on.
    maxima = values[:, : groups * _GROUP_SIZE].unflatten(1, (_GROUP_SIZE, groups)).amax(1)
    candidates = (maxima.topk(k, sorted=False).indices[:, :, None] + groups * torch.arange(_GROUP_SIZE)).flatten(1)
    candidates = torch.cat([candidates, torch.arange(groups * _GROUP_SIZE, columns).expand(rows, -1)], 1)
    best, indices = values.gather(1, candidates).topk(k)
    return best, candidates.gather(1, indices)


def top_k_tokens(logits: Tensor, banned: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k highest log-probabilities and their token ids, best first.

    A token is left out if the mask ``banned`` is True for it, or if its id is beyond the end of that mask.
    """
    with as_written(logits.device):
        if fusable(logits) and 0 < k <= _MAX_KERNEL_K and not logits.requires_grad:
            return kernel.top_k_tokens(logits, banned, k)
        return _top(upcast(logits).log_softmax(1)[:, : len(banned)].masked_fill_(banned, -math.inf), k)
