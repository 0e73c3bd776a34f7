"""Picks the back end for a matmul. A back end only multiplies: ``kernels/matmul.py`` has rounded the operands."""

from typing import Protocol

import torch
from torch import Tensor

from fpharness.kernels.backends import cpu_gemm, native, onednn, scaled_bf16, tensor_cores
from fpharness.numerics.operands import Operand


class Backend(Protocol):
    """A module with these three functions. They need not be differentiable."""

    def suits(self, left: Operand, right: Operand, dtype: torch.dtype) -> bool:
        """Return True to take this matmul. The back ends are asked in the order of ``BACKENDS``."""

    def matmul(self, left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return ``left @ right + bias``, accumulated in at least FP32, and rounded once to ``dtype``."""

    def add_matmul(self, total: Tensor, left: Operand, right: Operand) -> None:
        """Add ``left @ right`` to ``total``, which is at least FP32."""


BACKENDS: tuple[Backend, ...] = (cpu_gemm, tensor_cores, scaled_bf16, onednn, native)


def backend_for(left: Operand, right: Operand, dtype: torch.dtype) -> Backend:
    if not (torch.is_grad_enabled() and (left.elements.requires_grad or right.elements.requires_grad)):
        for backend in BACKENDS:
            if backend.suits(left, right, dtype):
                return backend
    return native  # the only one that autograd can differentiate, as a double backward needs
