"""An embedding lookup for a half-precision table. It sums a repeated token's gradients in FP32, as a GPU does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.dispatch.scope import as_written
from fpharness.numerics.tensors import upcast


class _LookUp(torch.autograd.Function):
    """The backward pass keeps FP32 sums only for the rows that were used, not for the whole table."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, Tensor]:
        (ids,) = ctx.saved_tensors
        rows = grad_outputs[0].reshape(ids.numel(), ctx.shape[1])
        with as_written(rows.device):
            used, positions = ids.flatten().long().unique(return_inverse=True)
            sums = torch.ops.aten.embedding_dense_backward(upcast(rows), positions, len(used), -1, False)
            return None, rows.new_zeros(ctx.shape).index_copy_(0, used, sums.to(rows.dtype))


look_up = _LookUp.apply
