"""Which back end gets a matrix product. A back end only multiplies: all rounding is in product.py."""

from typing import Protocol

import torch
from torch import Tensor

from fpharness.kernels import native, onednn


class Backend(Protocol):
    """A module with these three functions. Autograd need not be able to follow them."""

    def suits(self, left: Tensor, columns: int, dtype: torch.dtype) -> bool:
        """Whether it is the fastest for ``left`` times that many columns, multiplied in ``dtype``."""

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        """``left @ right + bias``. It may use the buffer ``out``."""

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """``total += left @ right``, where ``total`` may have a wider type."""


BACKENDS: tuple[Backend, ...] = (onednn, native)


def backend_for(left: Tensor, columns: int, dtype: torch.dtype) -> Backend:
    return next(backend for backend in BACKENDS if backend.suits(left, columns, dtype))
