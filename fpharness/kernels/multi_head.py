"""The Transformer's attention. Its softmax is in FP32."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fpharness.kernels.cpu import attention as kernel
from fpharness.kernels.cpu.target import fusable
from fpharness.kernels.product import Product
from fpharness.kernels.scope import as_written, current_mode, mode_for
from fpharness.kernels.units import is_accelerator

# cuDNN's, which Hopper prefers, builds a graph for each of our many shapes.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        ctx.settings = settings
        return kernel.attend((queries, keys, values), *settings)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        padding, heads, causal = ctx.settings
        with as_written(upstream[0].device):
            return *kernel.attend(ctx.saved_tensors, padding, heads, causal, upstream[0]), None, None, None


def multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    padding: Tensor | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """From ``queries`` [B, T, H], and ``keys`` and ``values`` [B, S, H] with their ``padding`` [B, S], to [B, T, H]."""
    operands, mode = (queries, keys, values), current_mode()
    if not dropout and fusable(*operands):
        product = Product(mode_for(mode, operands), queries.device)
        with as_written(queries.device):
            if max(queries.shape[1], keys.shape[1], queries.shape[2] // heads) <= kernel.LONGEST:
                return _Attention.apply(
                    *(product.result(each).contiguous() for each in operands), padding, heads, causal
                )
    queries, keys, values = (operand.unflatten(2, (heads, -1)).transpose(1, 2) for operand in operands)
    visible = None if padding is None else ~padding[:, None, None]
    with sdpa_kernel(_WITHOUT_CUDNN) if is_accelerator(queries.device) else nullcontext():
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, dropout, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)
