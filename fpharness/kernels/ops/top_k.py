"""The likeliest tokens of each row of logits."""

import math

import torch
from torch import Tensor

from fpharness.kernels.cpu import search as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.dispatch.scope import as_written
from fpharness.numerics.tensors import upcast

_GROUP = 32
_MOST_BY_INSERTION = 64


def _top(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``values.topk(k)``. On a CPU that is slow, so we first find the k groups of columns that can hold a winner."""
    rows, columns = values.shape
    groups = columns // _GROUP
    if not values.is_cpu or groups < 8 * k:
        return values.topk(k)
    peaks = values[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1)  # group g is columns g, g + groups, ...
    candidates = (peaks.topk(k, sorted=False).indices[:, :, None] + groups * torch.arange(_GROUP)).flatten(1)
    candidates = torch.cat([candidates, torch.arange(groups * _GROUP, columns).expand(rows, -1)], 1)
    best, places = values.gather(1, candidates).topk(k)
    return best, candidates.gather(1, places)


def top_k_tokens(logits: Tensor, banned: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best log-probabilities and their ids, best first, among the ids that ``banned`` covers and spares."""
    with as_written(logits.device):
        if fusable(logits) and 0 < k <= _MOST_BY_INSERTION and not logits.requires_grad:
            return kernel.top_k_tokens(logits, banned, k)
        return _top(upcast(logits).log_softmax(1)[:, : len(banned)].masked_fill_(banned, -math.inf), k)
