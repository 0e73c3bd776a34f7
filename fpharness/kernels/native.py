"""The back end that serves any device: torch's own matrix product."""

import torch
from torch import Tensor


def suits(left: Tensor, columns: int, dtype: torch.dtype) -> bool:
    return True


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
