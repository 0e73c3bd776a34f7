"""Which back end gets a matrix product. A back end only multiplies: product.py rounds its operands."""

from typing import Protocol

import torch
from torch import Tensor

from fpharness.kernels.backends import cpu_gemm, native, onednn, scaled_bf16, tensor_cores
from fpharness.numerics.operands import Operand


class Backend(Protocol):
    """A module with these three functions. Autograd need not be able to follow them."""

    def suits(self, left: Operand, right: Operand, dtype: torch.dtype) -> bool:
        """Whether it is the fastest for this product, with a result of that type."""

    def matmul(self, left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """``left @ right + bias``, summed in at least FP32, and rounded once to ``dtype``."""

    def add_matmul(self, total: Tensor, left: Operand, right: Operand) -> None:
        """``total += left @ right``, where ``total`` has full precision."""


BACKENDS: tuple[Backend, ...] = (cpu_gemm, tensor_cores, scaled_bf16, onednn, native)


def backend_for(left: Operand, right: Operand, dtype: torch.dtype) -> Backend:
    if not (torch.is_grad_enabled() and (left.elements.requires_grad or right.elements.requires_grad)):
        for backend in BACKENDS:
            if backend.suits(left, right, dtype):
                return backend
    return native  # for a gradient's gradient
